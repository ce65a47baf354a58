"""The commands for files that are one sample each, such as recordings or images."""

import importlib
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import inlier
from inlier._features.patches import cache_patch_features
from inlier._io.options import format_count, format_quoted_list
from inlier._io.sample_files import (
    find_normal_samples,
    find_sample_split,
    follow_sample_files,
    get_sample_labels,
    get_sample_name,
    list_sample_files,
)
from inlier._io.writing import write_results as write_stream_results
from inlier._utils.files import locked, write_atomically
from inlier._utils.progress import show_progress_bar
from inlier._utils.typing import Array
from inlier.cli.files import (
    build_recipe,
    check_model_output,
    check_report_output,
    check_table_output,
    print_json,
    write_results,
)
from inlier.cli.terminal import format_percent, format_text_table, print_diagnostic, print_result
from inlier.monitoring.alarms import ALARM_CLEARED, ALARM_ON, ALARM_RAISED
from inlier.monitoring.sample_alarms import SampleAlarm
from inlier.persistence.sample_models import (
    SampleKind,
    build_sample_verdicts,
    compute_frame_verdicts,
    compute_sample_verdicts,
    split_inspections,
    summarize_sample_model,
)
from inlier.persistence.table_models import check_model_output_path

if TYPE_CHECKING:
    from inlier.evaluation.samples import SampleEvaluation

type ResultBlock = dict[str, Array]

_FILE_BATCH_SIZE = 32
_MAX_HEATMAP_SIDE = 1024
_TRAINING_OPTIONS = "data", "reject_rate", "normal", "set"
_SCORING_OPTIONS = "model", "data", "reject_rate", "explain"
_OPTIONS_BY_COMMAND = {
    "fit": (*_TRAINING_OPTIONS, "output"),
    "evaluate": (*_TRAINING_OPTIONS, "json", "report"),
    "predict": (*_SCORING_OPTIONS, "output"),
    "update": ("model", "data", "normal", "output"),
    "watch": (*_SCORING_OPTIONS, "output_format", "alarms_only", "no_follow", "new_only"),
    "info": ("model", "json"),
}


def run_sample_command(arguments: Namespace, kind: SampleKind) -> None:
    """Run the command in `arguments` on samples of `kind`, after refusing the options for tables."""
    commands = [name for name in _OPTIONS_BY_COMMAND if name != "update" or kind.is_updatable]
    if arguments.command not in commands:
        raise ValueError(f"This command does not take {kind.noun}s. Use {', '.join(commands)}.")
    for name, value in vars(arguments).items():
        if value and name not in ("command", *_OPTIONS_BY_COMMAND[arguments.command], *kind.options):
            raise ValueError(f"The option '{name.replace('_', '-')}' does not apply to {kind.noun}s.")
    handlers = {
        "fit": _run_fit,
        "evaluate": _run_evaluate,
        "predict": _run_predict,
        "update": _run_update,
        "watch": _run_watch,
        "info": _run_info,
    }
    handlers[arguments.command](arguments, kind)


def _get_given_options(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None))}


def _create_detector(arguments: Namespace, kind: SampleKind) -> Any:
    options = _get_given_options(arguments, "sample_rate", "reject_rate", "encoder", "device")
    return kind.create_detector().set_params(**options | dict(build_recipe(arguments, None).settings))


def _load_detector(arguments: Namespace) -> Any:
    detector = inlier.load(arguments.model).set_params(**_get_given_options(arguments, "sample_rate"))
    if options := _get_given_options(arguments, "encoder", "device"):
        detector = detector.with_encoder(**options)
    reject_rate = getattr(arguments, "reject_rate", None)
    return detector.with_reject_rate(reject_rate) if reject_rate else detector


def _list_training_files(arguments: Namespace, kind: SampleKind, output: str) -> list[Path]:
    """Return the normal samples of DATA, after checking that a model can be written to `output`."""
    source = Path(arguments.data)
    # A model may be written beside the samples, since it does not have their suffix.
    check_model_output(output, None if source.is_dir() else arguments.data)
    check_model_output_path(output, has_subjects=False)
    paths = list_sample_files(source, kind.suffixes)
    return list(compress(paths, find_normal_samples(paths, source, arguments.normal)))


def _run_fit(arguments: Namespace, kind: SampleKind) -> None:
    paths = _list_training_files(arguments, kind, arguments.output)
    with show_progress_bar("Fitting"):
        detector = _create_detector(arguments, kind).fit(paths)
    with locked(arguments.output):
        inlier.save(detector, arguments.output)
    print_diagnostic(*_describe_model(kind, detector), f"Wrote {arguments.output}")


def _run_update(arguments: Namespace, kind: SampleKind) -> None:
    if arguments.data is None:
        raise ValueError(f"Give DATA, the confirmed normal {kind.noun}s to add.")
    output = arguments.output or arguments.model
    paths = _list_training_files(arguments, kind, output)
    # The lock spans load and save, or the later of two concurrent updates would discard the earlier.
    with locked(output), show_progress_bar("Fitting"):
        detector = _load_detector(arguments).partial_fit(paths)
        inlier.save(detector, output)
    print_diagnostic(
        f"Added {format_count(len(paths), kind.noun)}.", *_describe_model(kind, detector), f"Wrote {output}"
    )


def _describe_model(kind: SampleKind, detector: Any) -> list[str]:
    low, high = detector.reject_rate_interval()
    properties = {
        name.replace("_", " "): f"{value:g}" if isinstance(value, float) else value
        for name, value in kind.get_properties(detector).items()
        if value is not None
    }
    return [
        f"{kind.detector_name}, fitted to {format_count(len(detector.training_scores_), kind.noun)}",
        *(f"  {name}: {value}" for name, value in properties.items()),
        f"Reject rate: {format_percent(detector.reject_rate_)} "
        f"(90% interval: {format_percent(low)} to {format_percent(high)})",
    ]


def _run_info(arguments: Namespace, kind: SampleKind) -> None:
    detector = inlier.load(arguments.model)
    summary = summarize_sample_model(kind, detector)
    if arguments.json:
        print_json(summary)
        return
    print_result(
        *_describe_model(kind, detector),
        f"Threshold: a score below {summary['threshold']:.6g} is an anomaly",
        f"Model id: {summary['id']}",
        f"Fitted: {summary['fitted_at']:%Y-%m-%d %H:%M:%S %Z}",
        f"The file holds the features of its training {kind.noun}s.",
    )


def _run_predict(arguments: Namespace, kind: SampleKind) -> None:
    source = Path(arguments.data)
    paths = list_sample_files(source, kind.suffixes)
    check_table_output(arguments.output, arguments.model, *map(str, paths))
    if arguments.heatmaps:
        _check_heatmap_directory(Path(arguments.heatmaps), source)
    detector = _load_detector(arguments)
    counts = Counter[str]()

    def iter_blocks() -> Iterator[ResultBlock]:
        batch_size = 1 if arguments.frames else _FILE_BATCH_SIZE
        with show_progress_bar("Scoring", quiet=arguments.output is None and sys.stdout.isatty()) as progress:
            for start in range(0, len(paths), batch_size):
                batch = paths[start : start + batch_size]
                names = [get_sample_name(path, source) for path in batch]
                if arguments.frames:
                    block = compute_frame_verdicts(detector, batch[0])
                    names *= len(block["score"])
                elif arguments.heatmaps:
                    inspections = detector.inspect(batch)
                    block = build_sample_verdicts(detector, *split_inspections(inspections))
                    for path, name, inspection in zip(batch, names, inspections, strict=True):
                        _write_heatmap(detector, path, inspection, Path(arguments.heatmaps, name))
                else:
                    block = compute_sample_verdicts(kind, detector, batch)
                counts.update(block["prediction"].tolist())
                yield {"file": np.array(names, object)} | block
                progress(start + len(batch), len(paths))

    write_results(iter_blocks(), arguments.output)
    _print_counts(counts, "frame" if arguments.frames else kind.noun)


def _check_heatmap_directory(directory: Path, source: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"--heatmaps {directory} is a file; expected a directory.")
    if directory.resolve().is_relative_to(source.resolve()):
        raise ValueError(
            f"--heatmaps {directory} is within {source}, where the heat maps would be read as input. "
            "Give a directory outside it."
        )


def _write_heatmap(detector: Any, path: Path, inspection: Any, output_stem: Path) -> None:
    """Write `output_stem`.heatmap.png. The stem keeps its suffix, so that a.jpg and a.png do not collide."""
    from inlier.plots.heatmaps import render_heatmap

    output_stem.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(f"{output_stem}.heatmap.png") as temporary_path:
        heatmap = render_heatmap(detector, path, inspection, _MAX_HEATMAP_SIDE)
        heatmap.save(temporary_path, "PNG", compress_level=1)


def _print_counts(counts: Counter[str], noun: str) -> None:
    parts = [
        f"{count:,} {prediction} ({format_percent(count / counts.total())})"
        for prediction, count in counts.most_common()
    ]
    print_diagnostic(f"{format_count(counts.total(), noun)}: {', '.join(parts)}".removesuffix(": "))


def _run_watch(arguments: Namespace, kind: SampleKind) -> None:
    source = Path(arguments.data)
    if not source.is_dir():
        raise ValueError(f"{arguments.data} is not a directory; expected a directory of {kind.noun}s.")
    detector = _load_detector(arguments)
    kind.warm_up(detector)  # a missing encoder must stop the command, and not count as a damaged file
    paths: Iterable[Path]
    if arguments.no_follow:
        paths = [] if arguments.new_only else list_sample_files(source, kind.suffixes)
    else:
        paths = follow_sample_files(source, kind.suffixes, skip_existing=arguments.new_only)
    alarm = SampleAlarm()
    counts = Counter[str]()

    def iter_blocks() -> Iterator[ResultBlock]:
        for path in paths:
            block = _score_file(kind, detector, path)
            prediction = block["prediction"][0]
            counts[prediction] += 1
            if prediction == "error":
                status = ALARM_ON if alarm.is_raised else ""
            else:
                status = alarm.add_verdict(prediction == "anomaly")
            if not arguments.alarms_only or prediction == "error" or status in (ALARM_RAISED, ALARM_CLEARED):
                name = np.array([get_sample_name(path, source)], object)
                yield {"file": name} | block | {"alarm": np.array([status], object)}
                sys.stdout.buffer.flush()

    try:
        write_stream_results(iter_blocks(), sys.stdout.buffer, f"results.{arguments.output_format}")
    finally:
        _print_counts(counts, kind.noun)


def _score_file(kind: SampleKind, detector: Any, path: Path) -> ResultBlock:
    """Return one result row. An unreadable file gives the prediction "error", so that watching continues."""
    try:
        return compute_sample_verdicts(kind, detector, [path])
    except (ValueError, OSError) as error:
        return {
            "prediction": np.array(["error"], object),
            "score": np.array([np.nan]),
            "p_value": np.array([np.nan]),
            "reasons": np.array([str(error).encode(errors="backslashreplace").decode()], object),
        }


def _run_evaluate(arguments: Namespace, kind: SampleKind) -> None:
    source = Path(arguments.data)
    check_report_output(arguments.report, arguments.data)
    with cache_patch_features():
        evaluation, test_directory = _evaluate_directory(arguments, kind)
        names = [get_sample_name(path, test_directory) for path in evaluation.samples]
        summary = {
            "method": kind.detector_name,
            **evaluation.compute_metrics(),
            "kinds": evaluation.compute_label_metrics(get_sample_labels(evaluation.samples, test_directory)),
            "missed": list(compress(names, ~evaluation.is_normal & ~evaluation.is_flagged)),
        }
        if arguments.json:
            print_json(summary)
        else:
            _print_evaluation(kind, summary, evaluation.describe_protocol())
        if arguments.report:
            write_report = importlib.import_module(kind.report_module).write_report
            write_report(arguments.report, source.resolve().name, evaluation, names)
            print_diagnostic(f"Wrote {arguments.report}")


def _evaluate_directory(arguments: Namespace, kind: SampleKind) -> tuple[SampleEvaluation, Path]:
    """Use DATA's train and test subdirectories, or else folds. Also return the tested samples' directory."""
    from inlier.evaluation.samples import evaluate_samples, evaluate_split

    source = Path(arguments.data)
    detector = _create_detector(arguments, kind)
    with show_progress_bar("Evaluating") as progress:
        # `--normal train` asks for folds of that subdirectory, with the others as anomalies.
        has_split = not any(fnmatchcase("train", pattern) for pattern in arguments.normal)
        if has_split and (split := find_sample_split(source, kind.suffixes, arguments.normal)):
            is_normal = np.array(split.is_normal)
            return evaluate_split(
                detector, split.training_paths, split.test_paths, is_normal
            ), source / "test"
        paths = list_sample_files(source, kind.suffixes)
        is_normal = np.array(find_normal_samples(paths, source, arguments.normal))
        return evaluate_samples(detector, paths, is_normal, progress), source


def _print_evaluation(kind: SampleKind, summary: dict[str, Any], protocol: str) -> None:
    print_result(
        f"{kind.detector_name} at a reject rate of {format_percent(summary['reject_rate'])}, {protocol}",
        f"Normal {kind.noun}s flagged: {summary['false_rejections']:,} of {summary['normal_count']:,}",
    )
    if not summary["anomaly_count"]:
        return
    print_result(
        f"Anomalies flagged: {summary['detections']:,} of {summary['anomaly_count']:,}",
        f"ROC AUC: {summary['roc_auc']:.3f}",
    )
    if len(summary["kinds"]) > 1:
        rows = [
            [label, f"{metrics['detections']:,} of {metrics['anomaly_count']:,}", f"{metrics['roc_auc']:.3f}"]
            for label, metrics in summary["kinds"].items()
        ]
        print_result(*format_text_table(["kind", "flagged", "ROC AUC"], rows))
    if summary["missed"]:
        print_result(f"Missed: {format_quoted_list(summary['missed'])}")
