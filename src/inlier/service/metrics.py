"""The Prometheus metrics, aggregated over worker processes."""

import math
import os
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import prometheus_client as prometheus
import psutil
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from inlier.service.bodies import JsonRow
from inlier.service.loaded_model import LoadedModel, LoadedSampleModel
from inlier.tables.classifier_model import ClassifierModel
from inlier.tables.model import EXCLUDED_LABEL

_LATENCY_BUCKETS_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)


class ServiceMetrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()

        def create_gauge(
            name: str, documentation: str, *labels: str, mode: Any = "livemax"
        ) -> prometheus.Gauge:
            return prometheus.Gauge(name, documentation, labels, registry=registry, multiprocess_mode=mode)

        def create_counter(name: str, documentation: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, documentation, labels, registry=registry)

        latency = prometheus.Histogram(
            "inlier_request_seconds",
            "Time to answer.",
            ["route"],
            registry=registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )
        self._latency = cache(latency.labels)
        self._requests = cache(
            create_counter("inlier_requests", "Requests answered.", "route", "status").labels
        )
        self._rows = cache(create_counter("inlier_rows", "Rows scored.", "prediction").labels)
        self.reload_counter = create_counter(
            "inlier_reloads", "New model files, loaded or refused.", "outcome"
        )
        self._model = create_gauge("inlier_model", "1 for the model that is served.", "id")
        self._recent_rows = create_gauge("inlier_recent_rows", "Count of the latest rows.", mode="livesum")
        self._recent_rejected_rows = create_gauge(
            "inlier_recent_rejected_rows", "Count of the latest rows that were flagged.", mode="livesum"
        )
        self._window_lock = threading.Lock()
        self._expected_reject_rate = create_gauge(
            "inlier_promised_share", "Fraction of normal rows that the model expects to flag."
        )
        self._shifted = create_gauge(
            "inlier_column_shifted", "1 if the latest rows are unlike training.", "column"
        )
        self._active_gauges: list[prometheus.Gauge] = []

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._latency(route).observe(seconds)

    def record_verdicts(
        self, loaded_model: LoadedModel, rows: list[JsonRow], verdicts: list[JsonRow]
    ) -> None:
        """Count one request's verdicts. The window of recent rows omits throttled and excluded ones."""
        predictions = []
        has_row_verdicts = loaded_model.model.input_columns is loaded_model.model.columns
        with self._window_lock:
            for index, verdict in enumerate(verdicts):
                if "retry_after" in verdict and loaded_model.subjects_model is not None:
                    predictions.append("throttled")
                    continue
                predictions.append(verdict["prediction"])
                if loaded_model.is_monitor and verdict["prediction"] == EXCLUDED_LABEL:
                    continue
                if has_row_verdicts:  # a pivoted log's verdicts are for time steps
                    loaded_model.recent_rows.append(rows[index])
                loaded_model.recent_predictions.append(verdict["prediction"])
            self._update_window_gauges(loaded_model)
        for prediction, count in Counter(predictions).items():
            self._rows(prediction).inc(count)

    def record_upload_verdicts(self, loaded_model: LoadedSampleModel, verdicts: list[JsonRow]) -> None:
        predictions = [verdict["prediction"] for verdict in verdicts]
        with self._window_lock:
            loaded_model.recent_predictions.extend(predictions)
            self._update_window_gauges(loaded_model)
        for prediction, count in Counter(predictions).items():
            self._rows(prediction).inc(count)

    def _update_window_gauges(self, loaded_model: LoadedModel | LoadedSampleModel) -> None:
        model = loaded_model.model
        flagged_label = model.flagged_label if isinstance(model, ClassifierModel) else "anomaly"
        self._recent_rows.set(len(loaded_model.recent_predictions))
        self._recent_rejected_rows.set(loaded_model.recent_predictions.count(flagged_label))

    def refresh_gauges(self, loaded_model: LoadedModel | LoadedSampleModel) -> None:
        """Recompute the gauges, which is too slow to do for each request."""
        with self._window_lock:
            self._update_window_gauges(loaded_model)
        self._expected_reject_rate.set(loaded_model.expected_reject_rate or math.nan)
        shifts = self._find_shifted_columns(loaded_model) if isinstance(loaded_model, LoadedModel) else []
        # The initial id is used, since a label for each change of a store would have unbounded cardinality.
        active_gauges = [
            self._model.labels(loaded_model.initial_identity.id),
            *map(self._shifted.labels, shifts),
        ]
        for gauge in {*self._active_gauges, *active_gauges}:
            gauge.set(gauge in active_gauges)
        self._active_gauges = active_gauges

    def _find_shifted_columns(self, loaded_model: LoadedModel) -> list[str]:
        """Return the columns whose recent values differ from training, and create every column's gauge."""
        model = loaded_model.model
        try:
            shifts = model.detect_shifts(
                model.columns.align_table(loaded_model.row_parser.build_table(list(loaded_model.recent_rows)))
            )
        except ValueError:  # different callers used inconsistent number formats
            shifts = {}
        for name in model.columns.feature_names:
            self._shifted.labels(name)
        return list(shifts)

    def render_exposition(self, with_shifts: bool, streams: list[JsonRow] | None = None) -> bytes:
        """Render all metrics. `streams` holds a monitor's stream summaries."""
        families = [
            family
            for family in self._collect_families()
            if with_shifts or family.name != "inlier_column_shifted"
        ]
        if streams is not None:
            families += _build_stream_families(streams)
        return prometheus.generate_latest(_Snapshot([*families, _compute_rejected_fraction(families)]))

    def _collect_families(self) -> Iterable[prometheus.Metric]:
        """Collect this process's metrics or, in multiprocess mode, the aggregate of all workers."""
        if (directory := get_multiprocess_directory()) is None:
            return self._registry.collect()
        # uvicorn's supervisor has no hook for a worker's exit, so each scrape removes dead workers' gauges.
        for pid in {path.stem.rpartition("_")[2] for path in Path(directory).glob("gauge_live*.db")}:
            if not psutil.pid_exists(int(pid)):
                with suppress(FileNotFoundError):  # a concurrent scrape removed them
                    mark_process_dead(pid, directory)  # type: ignore[no-untyped-call]
        return list(MultiProcessCollector(None, directory).collect())  # type: ignore[no-untyped-call]


def get_multiprocess_directory() -> str | None:
    """Return the directory in which several workers share their metrics, or None for a single process."""
    return os.environ.get("PROMETHEUS_MULTIPROC_DIR")


@dataclass
class _Snapshot:
    """Collected metric families, in the form that `generate_latest` takes."""

    families: list[prometheus.Metric]

    def collect(self) -> list[prometheus.Metric]:
        return self.families


def _build_stream_families(streams: list[JsonRow]) -> list[prometheus.Metric]:
    """Build the stream gauges. They come from the state file, so every worker reports the same values."""
    alarms = GaugeMetricFamily("inlier_stream_alarm", "1 if the stream has an open alarm.", labels=["stream"])
    ages = GaugeMetricFamily(
        "inlier_stream_age_seconds", "Time since the stream last received a new row.", labels=["stream"]
    )
    for summary in streams:
        alarms.add_metric([summary["stream"]], summary["alarm"] is not None)
        if summary["age_seconds"] is not None:
            ages.add_metric([summary["stream"]], summary["age_seconds"])
    alarm_count = sum(summary["alarm"] is not None for summary in streams)
    return [GaugeMetricFamily("inlier_open_alarms", "Streams with an open alarm.", alarm_count), alarms, ages]


def _compute_rejected_fraction(families: list[prometheus.Metric]) -> prometheus.Metric:
    """Divide the counts after they are summed over workers, so that an idle worker has no effect."""
    totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
    row_count = totals["inlier_recent_rows"]
    return GaugeMetricFamily(
        "inlier_rejected_share",
        "Fraction of the latest rows that were flagged.",
        totals["inlier_recent_rejected_rows"] / row_count if row_count else math.nan,
    )
