"""Builds the command lines that a report displays, for one method and an adjustable threshold."""

from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from inlier.cli.arguments import build_parser
from inlier.report.controls import CommandTemplate

# These options affect no metric. --prevalence would change the model in `fit`; the report adds it itself.
_OMITTED_OPTIONS = {"command", "data", "output", "report", "json", "dask", "prevalence"}
_THRESHOLD_OPTIONS = {
    "reject_rate": ("reject_rate", "alarms_per_day"),
    "alarms_per_day": ("reject_rate", "alarms_per_day"),
    "min_recall": ("min_recall",),
}
# The options whose `dest` is not their name.
_OPTION_BY_DEST = {
    "adaptation_window": "--adapt",
    "directions": "--direction",
    "angle_columns": "--angle",
    "limits": "--limit",
    "excluded_periods": "--exclude",
}


def build_evaluation_commands(
    arguments: Namespace, parameter: str, *, ignored_columns: Collection[str] = (), **changes: Any
) -> list[CommandTemplate]:
    """Build the `fit` and `evaluate` commands that reproduce an evaluation.

    `parameter` is controlled by the report's slider. `fit` also excludes the `ignored` columns.
    """
    options = vars(arguments) | changes
    model = (
        "model" if arguments.data == "-" else Path(arguments.data).name.split(".")[0].lstrip("-") or "model"
    )
    fit_options = options | {"ignore": [*arguments.ignore, *ignored_columns]}
    return [
        _build_command("To train this model", "fit", fit_options, parameter, "-o", f"{model}.inlier"),
        _build_command("To measure these figures", "evaluate", options, parameter),
    ]


def build_scan_commands(arguments: Namespace) -> list[CommandTemplate]:
    """Build the `scan` command that reproduces a ranking."""
    return [_build_command("To flag these rows", "scan", vars(arguments), "reject_rate")]


def _build_command(
    purpose: str, name: str, options: dict[str, Any], parameter: str, *output: str
) -> CommandTemplate:
    """Build the subcommand `name` from the `options` that it accepts and that differ from its defaults."""
    defaults = vars(build_parser().parse_args([name, "DATA", *(["-o", "MODEL"] if output else [])]))
    explicit_options = {
        key: options[key] for key in defaults if key in options and options[key] != defaults[key]
    }
    threshold = {
        key: explicit_options.pop(key) for key in _THRESHOLD_OPTIONS[parameter] if key in explicit_options
    }
    # --set overrides the dedicated option, and with --by also selects another model, so it is preserved.
    if threshold_settings := [
        text for text in explicit_options.get("set", ()) if parse_setting_name(text) == parameter
    ]:
        explicit_options["set"] = [text for text in explicit_options["set"] if text not in threshold_settings]
        threshold["set"] = threshold_settings
    option = ("--set", f"{parameter}={{}}") if threshold_settings else (_format_option_name(parameter), "{}")
    data = options["data"]
    data = f"./{data}" if data.startswith("-") and data != "-" else data
    words = [
        "inlier",
        name,
        data,
        *output,
        *_format_options({k: v for k, v in explicit_options.items() if k not in _OMITTED_OPTIONS}),
    ]
    unset = [] if parameter == "min_recall" else list(_format_options(threshold))
    return CommandTemplate(purpose, words, option, unset, takes_prevalence=name == "evaluate")


def parse_setting_name(text: str) -> str:
    """Return the parameter name in a --set NAME=VALUE argument."""
    return text.partition("=")[0].strip().replace("-", "_")


def _format_option_name(name: str) -> str:
    return _OPTION_BY_DEST.get(name, "--" + name.replace("_", "-"))


def _format_values(option_value: Any) -> list[str]:
    """Return one argument per occurrence of an option: KEY=VALUE for a mapping, and LOW:HIGH for bounds."""
    if isinstance(option_value, dict):
        return [f"{key}={_format_values(value)[0]}" for key, value in option_value.items()]
    if isinstance(option_value, tuple):
        return [":".join("" if bound is None else str(bound) for bound in option_value)]
    return list(map(str, option_value if isinstance(option_value, list) else [option_value]))


def _format_options(options: dict[str, Any]) -> Iterator[str]:
    for name, option_value in options.items():
        if isinstance(option_value, bool):
            yield _format_option_name(name if option_value else f"no_{name}")
            continue
        for value in _format_values(option_value):
            yield from (
                [f"{_format_option_name(name)}={value}"]
                if value.startswith("-")
                else [_format_option_name(name), value]
            )
