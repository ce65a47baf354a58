"""Progress bars on standard error, drawn only if it is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Timer
from typing import Any, Literal

_PROGRESS_DELAY_SECONDS = 0.5

# The rich display of the enclosing block. False inside a quiet block, and None outside any block.
_active_display: ContextVar[Any | Literal[False] | None] = ContextVar("active_display", default=None)


@contextmanager
def show_progress_bar(title: str, quiet: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yield a `(completed, total)` callback that draws a progress bar on a terminal after a short delay.

    A nested block adds a line to the enclosing block's display, and inherits `quiet`.
    """
    with _open_display(quiet) as display:
        if display is False:
            yield lambda completed, total: None
            return
        task = display.add_task(title, total=None)
        try:
            yield lambda completed, total: display.update(task, completed=completed, total=total or None)
        finally:
            display.remove_task(task)


@contextmanager
def _open_display(quiet: bool) -> Iterator[Any]:
    enclosing = False if quiet or sys.stderr is None or not sys.stderr.isatty() else _active_display.get()
    if enclosing is not None:
        with _active_display.set(enclosing):
            yield enclosing
        return
    from rich.console import Console
    from rich.progress import Progress

    display = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    timer = Timer(_PROGRESS_DELAY_SECONDS, display.start)
    timer.start()
    try:
        with _active_display.set(display):
            yield display
    finally:
        timer.cancel()
        timer.join()
        if display.live.is_started:
            display.stop()
