"""`set_output`, and the HTML tables of evaluation results."""

from xml.etree import ElementTree

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

import inlier
from inlier.evaluation import evaluate_classifier, evaluate_detector, evaluate_monitor, evaluate_subjects

VALUES = np.random.default_rng(0).normal(size=(120, 2)) + 6 * np.arange(3).repeat(40)[:, None]
FRAME = pd.DataFrame(VALUES, columns=["heat", "load"], index=[f"r{index}" for index in range(120)])
LABELS = np.repeat(["<script>alert(1)</script>", "a & b", "c"], 40)


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda: inlier.OneClassKNN().fit(FRAME),
        lambda: inlier.KNNClassifier().fit(FRAME, LABELS),
        lambda: inlier.tuning.GridSearch(inlier.OneClassKNN(), {"n_neighbors": [1]}).fit(FRAME),
        lambda: inlier.tables.fit_table(FRAME, recipe=inlier.tables.Recipe(method="knn")),
    ],
    ids=["detector", "classifier", "search", "table"],
)
def test_explain_returns_the_kind_of_frame_that_was_passed(fit_model):
    model = fit_model()
    rows = FRAME.iloc[[90, 3, 3]]
    expected = model.explain(rows)
    assert type(expected) is np.ndarray
    model.set_output(transform="input")
    pd.testing.assert_frame_equal(model.explain(rows), pd.DataFrame(expected, rows.index, rows.columns))
    for frame in pl.from_pandas(rows), pa.Table.from_pandas(rows, preserve_index=False):
        result = model.explain(frame)
        assert type(result) is type(frame)
        assert nw.from_native(result).columns == ["heat", "load"]
        assert_array_equal(nw.from_native(result).to_numpy(), expected)
    assert type(model.set_output(transform="default").explain(rows)) is np.ndarray


def test_named_library_is_cloned_and_applies_to_arrays(tmp_path):
    model = clone(inlier.OneClassKNN().set_output(transform="polars")).fit(VALUES)
    assert model.explain(X=VALUES[:2]).columns == ["x0", "x1"]
    inlier.save(model, tmp_path / "model.inlier")
    assert type(inlier.load(tmp_path / "model.inlier").explain(VALUES)) is np.ndarray
    assert type(model.set_output(transform="input").explain(VALUES)) is np.ndarray
    with pytest.raises(ValueError, match="transform must be one of"):
        model.set_output(transform="excel")


def test_result_tables_keep_the_index():
    rows = FRAME.iloc[[50, 100]]
    table_model = inlier.tables.fit_table(FRAME[:80], recipe=inlier.tables.Recipe(method="knn"))
    table_model.set_output(transform="input")
    assert table_model.verdicts(rows)["prediction"].to_dict() == {"r50": "normal", "r100": "anomaly"}
    assert table_model.with_reject_rate(0.01).verdicts(pl.from_pandas(rows)).schema["prediction"] == pl.String

    model = inlier.PerSubject(inlier.OneClassKNN().set_output(transform="polars"), reject_rate=0.01)
    model.set_output(transform="input").fit(FRAME, LABELS).partial_fit(FRAME[-1:], "c")
    assert model.check(rows, "c")["accepted"].to_dict() == {"r50": False, "r100": True}
    assert model.identify(pl.from_pandas(rows))["candidates"].to_list() == ["a & b", "c"]
    assert model.explain(rows, "c").index.equals(rows.index)
    assert model.predict(pl.from_pandas(rows), "c").tolist() == [-1, 1]


def parse_tables(result):
    """Return each table as a dict from row labels to cells. Unescaped text would break the parse."""
    return [
        {row[0].text: [cell.text for cell in row[1:]] for row in table.iter("tr")}
        for table in ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    ]


def test_evaluations_display_as_tables_with_escaped_labels():
    result = evaluate_subjects(inlier.OneClassKNN(), FRAME, LABELS, train_first=20)
    overall, subjects, _ = parse_tables(result)
    assert overall["eer"] == [str(result.rates.eer)]
    assert subjects[LABELS[0]][1] == str(result.subjects[LABELS[0]].frr)

    result = evaluate_classifier(inlier.KNNClassifier(), FRAME, LABELS)
    overall, classes = parse_tables(result)
    assert overall["accuracy"] == [str(result.accuracy)]
    assert list(classes) == ["class", *sorted(set(LABELS))]

    assert parse_tables(evaluate_detector(inlier.OneClassKNN(), FRAME[:40]))[0]["far"] == ["n/a"]
    log = np.random.default_rng(0).normal(size=(600, 2))
    assert parse_tables(evaluate_monitor(inlier.Monitor(), log))[0]["tested_rows"] == ["300"]
