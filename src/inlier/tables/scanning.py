"""Rank the rows of an unlabeled table by anomaly score."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from inlier._data.encoding import TableEncoding
from inlier._data.validation import fit_completeness_rule
from inlier._io.options import ColumnOptions, TableError, format_count
from inlier._io.table import Table
from inlier._utils.tags import get_estimator_tags
from inlier._utils.typing import Array
from inlier.detectors.scanning import Scan, scan
from inlier.detectors.text import TextDetector
from inlier.tables.column_roles import TEXT_ROLE
from inlier.tables.columns import ColumnSchema, prepare_training_table
from inlier.tables.model import PREDICTION_LABELS, prepend_id_column
from inlier.tables.reasons import NormalRanges, format_reasons
from inlier.tables.recipe import Recipe
from inlier.tables.samples import (
    TableSamples,
    build_estimator_input,
    build_table_encoding,
    infer_column_schema,
    read_samples,
)
from inlier.tables.text_models import adapt_recipe_to_text
from inlier.tables.text_scanning import TextScan

_MIN_ROW_COUNT = 3


@dataclass(frozen=True)
class Ranking:
    """A scanned table.

    Attributes
    ----------
    X : the detector's input.
    scan : each row's score and p-value, in the table's order.
    reject_rate : the p-value below which a row is an anomaly.
    unranked : the ids, or row numbers, of the rows that have too few values to be ranked.
    """

    table: Table
    columns: ColumnSchema
    encoding: TableEncoding
    samples: TableSamples
    X: Any
    scan: Scan
    reject_rate: float
    unranked: list[str]

    @property
    def is_anomaly(self) -> Array:
        """The anomaly mask, in the table's order."""
        return self.scan.p_values < self.reject_rate

    def results(self, top: int | None = None, *, explain: bool = False) -> dict[str, Array]:
        """Return the columns that `inlier scan` writes: the verdicts, then the input, lowest score first."""
        order = self.scan.order[:top]
        identifier = self.columns.find_by_role("id")
        results = [
            ("prediction", PREDICTION_LABELS[(~self.is_anomaly[order]).astype(np.intp)]),
            ("score", self.scan.scores[order]),
            ("p_value", self.scan.p_values[order]),
        ]
        if explain:
            results.append(("reasons", np.array(self.reasons(order), dtype=object)))
        if explain and get_estimator_tags(self.scan.detector).is_updatable:
            nearest = self.samples.get_row_names(self.scan.nearest_rows(order)[1])
            results.append(("nearest", np.array(["; ".join(names) for names in nearest], dtype=object)))
        ranked = self.table[order]
        results += [(name, cells.to_texts()) for name, cells in ranked.columns.items() if name != identifier]
        return prepend_id_column(ranked, identifier, results)

    def reasons(self, rows: Array) -> list[str]:
        """Return the reason strings of the rows at the indices `rows`."""
        values = self.samples[rows].values
        dates = self.columns.select_by_role("days")
        descriptions = self.scan.describe_texts(rows) if isinstance(self.scan, TextScan) else None
        return format_reasons(
            self.scan.explain(rows),
            values,
            self.encoding,
            self._ranges,
            dates,
            units=self.columns.units,
            text_descriptions=descriptions,
        )

    @cached_property
    def _ranges(self) -> NormalRanges:
        is_normal = self.scan.p_values >= min(self.reject_rate, self.scan.p_values.max())
        return NormalRanges.from_values(self.samples[is_normal].values, self.encoding)


def scan_table(data: Any, columns: ColumnOptions | None = None, recipe: Recipe | None = None) -> Ranking:
    """Rank the rows of a table, as `inlier scan` does.

    Parameters
    ----------
    data : data frame, mapping of columns or Table
        The rows to rank.
    columns : ColumnOptions, optional
        Column roles that override the inferred ones. A scan takes neither labels nor subjects.
    recipe : Recipe, optional
        The method and its settings; `AutoDetector` by default.

    Returns
    -------
    Ranking
        Its `results(top, explain=False)` are the columns that the command writes.

    Examples
    --------
    >>> import numpy as np
    >>> heat, load = np.random.default_rng(0).normal(50, 2, (2, 200))
    >>> from inlier.tables import scan_table
    >>> heat[16] = 90
    >>> scan_table({"heat": heat, "load": load}).results(1)["row"]
    array([17])
    """
    options = columns or ColumnOptions()
    table = prepare_training_table(data, options)
    if options.label or options.by:
        raise TableError("A scan takes neither labels nor subjects.")
    recipe = recipe or Recipe()
    detector = recipe.build_estimator("detector")
    if detector.reject_rate is None:
        raise TableError("A scan requires a --reject-rate between 0 and 1; got 'own'.")
    if len(table) < _MIN_ROW_COUNT:
        raise TableError(
            f"{table.source} has {format_count(len(table), 'row')}; a scan needs {_MIN_ROW_COUNT} or more."
        )
    schema = infer_column_schema(table, options, assume_normal=False)
    samples = read_samples(table, schema, None, ())
    detector = adapt_recipe_to_text(recipe, schema).build_estimator("detector")
    encoding = build_table_encoding(samples.values, schema.select_by_role(TEXT_ROLE))
    codes = encoding.encode_table(samples.values)
    # Mostly empty rows, as in an outage, would rank first and hide the rows with anomalous values.
    is_incomplete = fit_completeness_rule(codes).has_too_few_values(codes)
    if (row_count := len(table) - int(is_incomplete.sum())) < _MIN_ROW_COUNT:
        raise TableError(
            f"{table.source} has {format_count(row_count, 'row')}; a scan needs {_MIN_ROW_COUNT} or more."
        )
    unranked = samples.get_row_names(is_incomplete).tolist()
    if unranked:
        table = table[~is_incomplete]
        samples = samples[~is_incomplete]
    X = build_estimator_input(detector, encoding, samples.values, table.source, table.row_numbers)
    result = TextScan.from_values(X, detector) if isinstance(detector, TextDetector) else scan(X, detector)
    return Ranking(table, schema, encoding, samples, X, result, detector.reject_rate, unranked)
