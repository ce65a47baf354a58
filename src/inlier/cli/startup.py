"""Start-up of a command: importing scikit-learn, and the compilation that a first run needs."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any, cast

from inlier.cli.terminal import print_diagnostic


def import_scikit_learn() -> None:
    """Import scikit-learn without pandas and `scipy.stats`, which take most of its time and are rarely used.

    Either can still be imported afterwards.
    """

    def get_statistics_attribute(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        remove_placeholders()
        return getattr(importlib.import_module("scipy.stats"), name)

    def remove_placeholders() -> None:
        for name, placeholder in placeholders.items():
            if name in sys.modules and sys.modules[name] is placeholder:
                del sys.modules[name]

    statistics = ModuleType("scipy.stats")
    vars(statistics)["__getattr__"] = get_statistics_attribute
    placeholders: dict[str, Any] = {"pandas": None, "scipy.stats": statistics}  # None raises ImportError
    for name, placeholder in placeholders.items():
        sys.modules.setdefault(name, placeholder)
    try:
        importlib.import_module("sklearn")
    finally:
        remove_placeholders()
    gc.freeze()


@contextmanager
def compile_in_background(task: str) -> Iterator[None]:
    """If the cache is empty, compile the later stages of a fit in a second process until the block ends."""
    from inlier._core.compile_cache import is_cache_empty

    if (os.process_cpu_count() or 1) == 1 or not is_cache_empty():
        yield
        return
    from subprocess import DEVNULL, Popen

    command = [sys.executable, "-P", "-m", "inlier.cli.compile", task]
    with Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def announce_compilation() -> AbstractContextManager[None]:
    """Print a notice at the first Numba compilation. The event fires only on a cache miss."""
    from numba.core import event

    class CompilationListener(event.Listener):  # type: ignore[misc]
        has_notified = False

        def on_start(self, _: object) -> None:
            if not self.has_notified:
                self.has_notified = True
                print_diagnostic(
                    "Compiling for this processor, which takes some seconds. Later runs skip this."
                )

        def on_end(self, _: object) -> None:
            pass

    return cast(AbstractContextManager[None], event.install_listener("numba:compile", CompilationListener()))
