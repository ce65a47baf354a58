"""The argument parser. It imports only the standard library, so that `--help` returns immediately."""

import argparse
import math
from typing import Any, NoReturn

import inlier

_EXAMPLES = {
    "inlier": """
  inlier fit normal.csv -o pump.inlier            fit a detector to normal rows
  inlier predict pump.inlier today.csv --explain  score new rows, with explanations
  inlier scan readings.csv --top 10               find the outliers in one file
  inlier evaluate history.csv --label state --normal ok --report report.html

Each command has its own help: inlier fit --help""",
    "fit": """
  inlier fit normal.csv -o pump.inlier --reject-rate 0.01
  inlier fit history.xlsx -o pump.inlier --label state --normal ok
  inlier fit typing.csv -o typists.inlier --by user --accept-rate 0.05
  inlier fit patients.csv -o screen.inlier --label diagnosis --min-recall 0.95
  inlier fit messages.csv -o inbox.inlier --text body
  inlier fit recordings/ -o bearing.inlier --reject-rate 0.01
  inlier fit good_photos/ -o tiles.inlier
  inlier fit normal.csv -o pump.inlier --method ocsvm --set nu=0.05""",
    "predict": """
  inlier predict pump.inlier today.csv -o verdicts.csv
  inlier predict pump.inlier today.csv --reject-rate 0.01 --explain
  inlier predict tiles.inlier new_photos/ --heatmaps heatmaps/
  zcat logs.csv.gz | inlier predict pump.inlier -""",
    "evaluate": """
  inlier evaluate history.csv --label state --normal ok --method auto knn ocsvm
  inlier evaluate normal.csv
  inlier evaluate typing.csv --by user --order date --train-first 15
  inlier evaluate patients.csv --label diagnosis --prevalence 0.01 --json""",
    "scan": """
  inlier scan readings.csv --top 10 --explain
  inlier scan log.csv --time timestamp
  inlier scan readings.csv -o ranked.csv --report report.html""",
    "update": """
  inlier update pump.inlier confirmed.csv
  inlier update typists.inlier new_samples.csv --replace""",
    "remove": """
  inlier remove typists.inlier ann""",
    "watch": """
  inlier watch pump.inlier readings.csv --explain
  inlier watch bearing.inlier snapshots/ --alarms-only
  gateway | inlier watch pump.inlier --format jsonl --alarms-only""",
    "serve": """
  inlier serve pump.inlier
  inlier serve typists.db --host 0.0.0.0 --token-file token.txt --workers 2""",
    "info": """
  inlier info pump.inlier""",
    "compile": """
  inlier compile
  inlier compile pump.inlier --portable    in an image build, for the service""",
}
_DATA_HELP = "table: CSV, Parquet, xlsx, JSON Lines, ARFF, LIBSVM, .npy and others; - for standard input"
_OUTPUT_HELP = "file to write instead of standard output: .csv, .tsv, .jsonl or .parquet"
_METHOD_HELP = (
    "auto (the default), knn, ocsvm, svdd and others that 'inlier info' lists; subsequence with --time"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee '{self.prog} --help'.\n")


class _StoreMappingItem(argparse.Action):
    """Collects the (key, value) pairs of a repeatable option in a dict."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        key, value = values
        mapping = getattr(namespace, self.dest)
        if key in mapping:
            raise argparse.ArgumentError(self, f"{key!r} is given twice")
        setattr(namespace, self.dest, mapping | {key: value})


def parse_direction(text: str) -> tuple[str, str]:
    """Parse COL=high or COL=low."""
    column, _, direction = (part.strip() for part in text.rpartition("="))
    if not column or direction.lower() not in ("high", "low"):
        raise argparse.ArgumentTypeError(f"{text!r} is not COL=high or COL=low")
    return column, direction.lower()


def parse_limits(text: str) -> tuple[str, tuple[float | None, float | None]]:
    """Parse COL=LOW:HIGH, where one of LOW and HIGH may be empty."""
    column, _, bounds_text = (part.strip() for part in text.rpartition("="))
    try:
        low, high = (float(part) if part.strip() else None for part in bounds_text.split(":"))
    except ValueError:
        low = high = None
    bounds = [bound for bound in (low, high) if bound is not None]
    if not (column and bounds and all(map(math.isfinite, bounds)) and bounds == sorted(bounds)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not COL=LOW:HIGH with LOW <= HIGH, such as heat=10:90.5 or heat=:90.5"
        )
    return column, (low, high)


def parse_window(text: str) -> int | str:
    """Parse a row count. Any other text is a duration, which the monitor validates."""
    return parse_positive_integer(text) if text.isdecimal() else text


def parse_fraction(text: str) -> float:
    """Parse a fraction in (0, 1), written as 0.05 or 5%."""
    try:
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = -1
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction between 0 and 1, such as 0.05 or 5%")
    return value


def parse_reject_rate(text: str) -> float | str:
    """Parse a fraction, or "own" for the method's intrinsic boundary."""
    return "own" if text.lower() in ("own", "none") else parse_fraction(text)


def parse_contamination(text: str) -> float | str:
    """Parse a fraction, or "auto" to estimate it."""
    return "auto" if text.lower() == "auto" else parse_fraction(text)


def parse_positive_integer(text: str) -> int:
    """Parse an integer >= 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least 1")
    return int(text)


def parse_port(text: str) -> int:
    """Parse a TCP port. 0 selects any free port."""
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def parse_positive_number(text: str) -> float:
    """Parse a finite number > 0."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = -1
    if not 0 < value < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return value


def build_parser() -> argparse.ArgumentParser:
    """Build the parser with all subcommands."""
    parser = _Parser(
        prog="inlier", **_build_help_options("inlier", "Learn what normal looks like, and flag the rest.")
    )
    parser.add_argument("--version", action="version", version=f"inlier {inlier.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, summary, add_arguments in [
        ("fit", "fit a model to a table", _add_fit_arguments),
        ("predict", "score and classify each row of a table", _add_predict_arguments),
        ("evaluate", "measure error rates, and compare methods", _add_evaluate_arguments),
        ("scan", "rank the rows of one table by anomaly score", _add_scan_arguments),
        ("update", "add confirmed rows to a model", _add_update_arguments),
        ("remove", "remove subjects and their training rows", _add_remove_arguments),
        ("watch", "score each row of a pipe or a growing file as it arrives", _add_watch_arguments),
        ("serve", "serve predictions and enroll subjects over HTTP", _add_serve_arguments),
        ("info", "describe a model, or list the methods", _add_info_arguments),
        ("compile", "compile the methods ahead of their first use", _add_compile_arguments),
    ]:
        add_arguments(
            commands.add_parser(name, help=summary, **_build_help_options(name, summary.capitalize() + "."))
        )
    return parser


def _build_help_options(name: str, description: str) -> dict[str, Any]:
    return {
        "description": description,
        "epilog": "examples:" + _EXAMPLES[name],
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "inlier fit DATA -o MODEL [options]"
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.add_argument("-o", "--output", metavar="MODEL", required=True, help="model file to write")
    _add_column_options(parser)
    add_argument = _add_method_options(parser)
    add_argument(
        "--accept-rate",
        type=parse_fraction,
        metavar="R",
        help="set the threshold to accept this fraction of anomalies",
    )
    _add_prevalence_option(add_argument)
    _add_training_options(parser, add_argument)
    _add_log_options(parser)
    _add_file_options(parser)


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "inlier predict MODEL DATA [options]"
    add_argument = parser.add_argument
    add_argument("model", metavar="MODEL", help="file that 'inlier fit' wrote")
    add_argument("data", metavar="DATA", help=_DATA_HELP + "; or a directory of such files")
    add_argument("-o", "--output", metavar="OUT", help=_OUTPUT_HELP)
    add_argument("--frames", action="store_true", help="recordings: give a verdict on each frame")
    add_argument("--heatmaps", metavar="DIRECTORY", help="images: write each one's heat map there")
    add_argument = _add_scoring_options(parser)
    add_argument("--identify", action="store_true", help="subjects: find each row's subject, or none")
    add_argument(
        "--fdr",
        type=parse_fraction,
        metavar="Q",
        help="target false discovery rate among the flagged rows",
    )
    _add_cluster_option(parser)
    _add_file_options(parser)


def _add_watch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "inlier watch MODEL [FILE] [options]"
    add_argument = parser.add_argument
    add_argument("model", metavar="MODEL", help="file that 'inlier fit' wrote")
    add_argument(
        "data",
        metavar="FILE",
        nargs="?",
        default="-",
        help="growing file, or directory of recordings or images; standard input by default",
    )
    add_argument(
        "--format", dest="output_format", choices=["csv", "jsonl"], default="csv", help="output format"
    )
    add_argument(
        "--alarms-only", action="store_true", help="write only the rows that raise or clear an alarm"
    )
    add_argument("--no-follow", action="store_true", help="stop at the end of FILE, and do not wait for more")
    add_argument("--new-only", action="store_true", help="skip the rows that FILE already holds")
    add_argument(
        "--state",
        metavar="FILE",
        help="where the offset and the open alarms are saved (default, when following FILE: beside MODEL)",
    )
    add_argument(
        "--max-silence",
        metavar="DURATION",
        help="log: alarm after this long without a row, such as 10min (default: from the training log)",
    )
    _add_scoring_options(parser)
    _add_file_options(parser)


def _add_scoring_options(parser: argparse.ArgumentParser) -> Any:
    """Add the options shared by predict and watch. Return the threshold group's `add_argument`."""
    parser.add_argument(
        "--explain", action="store_true", help="list the columns that contribute most to a prediction"
    )
    parser.add_argument("--id", metavar="COL", help="column that names the rows in the output")
    _add_exclude_option(parser.add_argument)
    _add_encoder_options(parser.add_argument)
    add_argument = parser.add_argument_group("another threshold, for this run").add_argument
    add_argument("--reject-rate", type=parse_fraction, metavar="R", help="fraction of normal rows to reject")
    add_argument(
        "--alarms-per-day",
        type=parse_positive_number,
        metavar="N",
        help="log: false alarms to allow in a day",
    )
    _add_decision_options(add_argument)
    _add_prevalence_option(add_argument)
    return add_argument


def _add_decision_options(add_argument: Any) -> None:
    add_argument(
        "--min-recall", type=parse_fraction, metavar="R", help="classifier: minimum recall of the rare class"
    )
    add_argument(
        "--miss-cost",
        type=parse_positive_number,
        metavar="C",
        help="classifier: a miss costs as much as C false alarms",
    )


def _add_prevalence_option(add_argument: Any) -> None:
    add_argument(
        "--prevalence",
        type=parse_fraction,
        metavar="P",
        help="classifier: fraction of the rare class in deployment",
    )


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "inlier evaluate DATA [--label COL [--normal VALUE]] [options]"
    add_argument = parser.add_argument
    add_argument("data", metavar="DATA", help=_DATA_HELP)
    add_argument("--json", action="store_true", help="print JSON instead of tables")
    add_argument("--report", metavar="FILE.html", help="write a page with curves and a threshold slider")
    add_argument(
        "--prevalence",
        type=parse_fraction,
        metavar="P",
        help="report precision at this fraction of anomalous rows",
    )
    add_argument("--rounds", type=parse_positive_integer, metavar="N", help="number of repeated splits")
    add_argument("--order", metavar="COL", help="test forward in time, in the order of this column")
    add_argument(
        "--train-first",
        type=parse_positive_integer,
        metavar="N",
        help="train on the first N normal rows of each subject",
    )
    _add_column_options(parser)
    _add_training_options(parser, _add_method_options(parser, allow_multiple=True))
    _add_log_options(parser)
    _add_file_options(parser)


def _add_scan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "inlier scan DATA [options]"
    add_argument = parser.add_argument
    add_argument("data", metavar="DATA", help=_DATA_HELP)
    add_argument("-o", "--output", metavar="OUT", help=_OUTPUT_HELP)
    add_argument(
        "--top", type=parse_positive_integer, metavar="N", help="keep only the N most anomalous rows"
    )
    add_argument("--explain", action="store_true", help="list the columns that contribute most to a score")
    add_argument(
        "--report",
        metavar="FILE.html",
        help="write a page with the most anomalous rows and their explanations",
    )
    add_argument("--time", metavar="COL", help="timestamp column; rank the stretches of a log, not its rows")
    _add_column_options(parser, has_labels=False)
    _add_method_options(parser)
    _add_layout_options(parser.add_argument_group("sensor logs, with --time").add_argument)
    _add_file_options(parser)


def _add_update_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "inlier update MODEL [DATA] [options]"
    add_argument = parser.add_argument
    add_argument("model", metavar="MODEL", help="file that 'inlier fit' wrote")
    add_argument("data", metavar="DATA", nargs="?", help=_DATA_HELP)
    add_argument("--relearn", action="store_true", help="refit the cohort model to the rows of all subjects")
    add_argument("-o", "--output", metavar="MODEL", help="write here, and leave the old model as it is")
    add_argument(
        "--replace", action="store_true", help="re-enroll the subjects in DATA, discarding their old rows"
    )
    add_argument("--anomalies", action="store_true", help="every row of DATA is a confirmed anomaly")
    add_argument("--keep", type=parse_positive_integer, metavar="N", help="retain only the newest N rows")
    add_argument(
        "--label", metavar="COL", help="column that says which rows are normal, if not as in training"
    )
    add_argument("--normal", metavar="VALUE", action="append", default=[], help="label of the rows to add")
    add_argument(
        "--ignore", metavar="COL", action="append", default=[], help="column that only looks like a label"
    )
    _add_exclude_option(add_argument)
    _add_encoder_options(add_argument)
    _add_file_options(parser)


def _add_remove_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("model", metavar="MODEL", help="model file or subject store that 'inlier fit --by' wrote")
    add_argument("subjects", metavar="SUBJECT", nargs="+", help="subject to remove, spelled as enrolled")
    add_argument("-o", "--output", metavar="MODEL", help="write here, and leave the old model as it is")


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("model", metavar="MODEL", help="model file or subject store")
    add_argument(
        "--host",
        metavar="H",
        default="127.0.0.1",
        help="address to listen on; any but loopback needs a token",
    )
    add_argument(
        "--port", type=parse_port, metavar="P", default=8000, help="port to listen on (default: 8000)"
    )
    add_argument("--token-file", metavar="FILE", help="file that holds the token, instead of INLIER_TOKEN")
    add_argument(
        "--workers",
        type=parse_positive_integer,
        metavar="N",
        default=1,
        help="processes to answer with (default: 1)",
    )
    add_argument(
        "--state",
        metavar="FILE",
        help="where streams and counts of rejections are kept (default: MODEL.state)",
    )
    add_argument(
        "--no-throttle",
        dest="throttle",
        action="store_false",
        help="never delay a subject after repeated rejections; for machines, not for logins",
    )
    _add_encoder_options(add_argument)


def _add_info_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="file that 'inlier fit' wrote")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="compile only what scoring this model uses")
    parser.add_argument(
        "--portable", action="store_true", help="compile for any processor of this architecture, not this one"
    )


def _add_column_options(parser: argparse.ArgumentParser, has_labels: bool = True) -> None:
    add_argument = parser.add_argument_group("column roles").add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    if has_labels:
        add_argument("--label", metavar="COL", help="column of classes; alone, it trains a classifier")
        add_argument(
            "--normal", metavar="VALUE", **repeatable, help="label of the normal rows, to train a detector"
        )
        add_argument("--by", metavar="COL", help="column of people or machines; each gets its own model")
        add_argument("--time", metavar="COL", help="timestamp column; each row is scored given earlier rows")
    add_argument(
        "--group", metavar="COL", help="column that groups dependent rows: a patient, a session, a run"
    )
    add_argument("--id", metavar="COL", help="column that names the rows in the output")
    add_argument(
        "--ignore", metavar="COL", **repeatable, help="column to leave out; repeat it, or list with commas"
    )
    add_argument(
        "--use", metavar="COL", **repeatable, help="column to keep though it looks like an id or a counter"
    )
    add_argument("--category", metavar="COL", **repeatable, help="column whose numbers are codes")
    add_argument("--text", metavar="COL", **repeatable, help="column of free text to learn from")


def _add_method_options(parser: argparse.ArgumentParser, allow_multiple: bool = False) -> Any:
    """Add the method options, and return their group's `add_argument`."""
    add_argument = parser.add_argument_group("the method").add_argument
    if allow_multiple:
        add_argument(
            "--method",
            metavar="NAME",
            action="extend",
            nargs="+",
            help=f"one or more of {_METHOD_HELP}, or all",
        )
    else:
        add_argument("--method", metavar="NAME", help=_METHOD_HELP)
    add_argument(
        "--set",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="a parameter of the method; repeatable",
    )
    add_argument(
        "--reject-rate",
        type=parse_reject_rate,
        metavar="R",
        help="fraction of normal rows to reject (default: 0.05)",
    )
    _add_encoder_options(add_argument, "text or images: pretrained model, by hub name or directory")
    return add_argument


def _add_encoder_options(
    add_argument: Any, encoder_help: str = "another location of the model's encoder, with the same weights"
) -> None:
    add_argument("--encoder", metavar="NAME", help=encoder_help)
    add_argument("--device", metavar="DEVICE", help="PyTorch device of the encoder, such as cuda")


def _add_training_options(parser: argparse.ArgumentParser, add_argument: Any) -> None:
    add_argument(
        "--contamination",
        type=parse_contamination,
        metavar="C",
        help="fraction of training rows to exclude as anomalies, or auto to estimate it",
    )
    add_argument(
        "--alarms-per-day",
        type=parse_positive_number,
        metavar="N",
        help="with --time: false alarms to allow in a day",
    )
    add_argument("--tune", action="store_true", help="search for the method's best parameters")
    _add_decision_options(add_argument)
    add_argument(
        "--open-set",
        action="store_true",
        help="classifier: predict 'unknown' for a row of none of the classes",
    )
    add_argument("--edit", action="store_true", help="classifier: drop rows that their neighbors misclassify")
    add_argument(
        "--condense", action="store_true", help="classifier: keep only the rows near the decision boundary"
    )
    _add_cluster_option(parser)


def _add_log_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("sensor logs, with --time").add_argument
    mapping: dict[str, Any] = {"action": _StoreMappingItem, "default": {}}
    add_argument(
        "--adapt",
        dest="adaptation_window",
        type=parse_window,
        metavar="WINDOW",
        help="let the baseline follow drift, over this many rows or a duration such as 6h",
    )
    add_argument(
        "--direction",
        dest="directions",
        type=parse_direction,
        metavar="COL=high|low",
        help="flag the column in this direction only; repeatable",
        **mapping,
    )
    add_argument(
        "--angle",
        dest="angle_columns",
        action="append",
        default=[],
        metavar="COL",
        help="column in degrees, where 359 is next to 0; repeatable",
    )
    add_argument(
        "--limit",
        dest="limits",
        type=parse_limits,
        metavar="COL=LOW:HIGH",
        help="always flag a value outside these limits, of which one may be empty; repeatable",
        **mapping,
    )
    _add_exclude_option(add_argument)
    add_argument("--time-zone", metavar="ZONE", help="local zone of Unix or UTC times, such as Europe/Berlin")
    _add_layout_options(add_argument)


def _add_layout_options(add_argument: Any) -> None:
    add_argument(
        "--pivot", metavar="TAG=VALUE", help="long format: the columns of each row's sensor and of its value"
    )
    add_argument(
        "--resample", metavar="DURATION", help="average over time steps of this length, such as 10min"
    )
    add_argument(
        "--max-age",
        metavar="DURATION",
        help="how long a tag's last value is carried forward (default: from its gaps in training)",
    )


def _add_exclude_option(add_argument: Any) -> None:
    add_argument(
        "--exclude",
        dest="excluded_periods",
        action="append",
        default=[],
        metavar="START/END",
        help="log: period, such as maintenance, that is neither trained on nor scored; repeatable",
    )


def _add_cluster_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dask", metavar="ADDRESS", help="work on the Dask cluster with this scheduler")


def _add_file_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("file format (detected by default)").add_argument
    add_argument("--sheet", metavar="NAME", help="sheet of a workbook, by name or position")
    add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first row holds column names"
    )
    add_argument("--skip", type=int, default=0, metavar="N", help="lines to skip at the top")
    add_argument("--delimiter", metavar="CHAR", help="character between cells, or 'tab'")
    add_argument("--decimal", choices=["point", "comma"], help="decimal mark, for numbers such as 1,234")
    add_argument(
        "--missing", metavar="VALUE", action="append", default=[], help="code for a missing value, or 'none'"
    )
    add_argument(
        "--sample-rate",
        type=parse_positive_number,
        metavar="HZ",
        help="recordings: the rate of files that do not state one, such as .npy",
    )
    add_argument("--encoding", metavar="NAME", help="text encoding, such as cp1251 or shift_jis")
