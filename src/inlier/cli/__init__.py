"""The `inlier` command. Each subcommand is a `run_<command>` function in a module imported on demand."""

import atexit
import gc
import importlib
import io
import os
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from inlier.cli.arguments import build_parser
from inlier.cli.startup import announce_compilation, compile_in_background, import_scikit_learn
from inlier.cli.terminal import print_diagnostic

_MODULE_BY_COMMAND = {
    "fit": "training",
    "update": "training",
    "remove": "training",
    "info": "training",
    "predict": "predict",
    "evaluate": "evaluate",
    "scan": "evaluate",
    "watch": "watch",
    "serve": "serve",
}
_FITTING_COMMANDS = ("fit", "evaluate", "scan")
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv`, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:
        # Garbage collection over the libraries' long-lived objects would dominate a short run.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.print_help()
        return 0
    try:
        with _handle_termination_signals(), warnings.catch_warnings(), announce_compilation():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic(f"Warning: {message}")
            _run_command(options, owns_process=arguments is None)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_diagnostic("Stopped.")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        return _report_error(
            options.command, f"{error.filename}: {error.strerror}." if error.filename else error
        )
    except MemoryError:
        return _report_error(options.command, "there is not enough memory. Take a sample of the rows.")
    except ValueError as error:
        return _report_error(options.command, error)
    except TypeError as error:
        if not getattr(options, "set", None):
            raise
        return _report_error(options.command, f"a value of --set has the wrong type ({error}).")
    return 0


def _run_command(options: Namespace, owns_process: bool) -> None:
    if options.command == "compile":
        from inlier.cli.compile import run_compile

        run_compile(options)
    elif owns_process:
        has_classes = getattr(options, "label", None) and not getattr(options, "normal", None)
        task = "classifier" if has_classes else "detector"
        with compile_in_background(task) if options.command in _FITTING_COMMANDS else nullcontext():
            import_scikit_learn()
            _dispatch_command(options)
    else:
        _dispatch_command(options)


def _dispatch_command(options: Namespace) -> None:
    from inlier.cli.sample_dispatch import find_sample_kind

    if (kind := find_sample_kind(options)) is not None:
        from inlier.cli.samples import run_sample_command

        run_sample_command(options, kind)
    else:
        module = importlib.import_module(f"inlier.cli.{_MODULE_BY_COMMAND[options.command]}")
        getattr(module, f"run_{options.command}")(options)


def _report_error(command: str, cause: object) -> int:
    print_diagnostic(f"inlier {command}: {cause}")
    return _EXIT_BAD_INPUT


@contextmanager
def _handle_termination_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT or SIGTERM, so that partially written files are removed."""
    is_interrupted = False

    def raise_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    handled_signals = [
        signal_number
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    previous_handlers = {
        signal_number: signal.signal(signal_number, raise_interrupt) for signal_number in handled_signals
    }
    try:
        yield
    except Exception:
        if is_interrupted:  # DuckDB raises a different exception for an interrupted query
            raise KeyboardInterrupt from None
        raise
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
