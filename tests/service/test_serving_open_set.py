"""An open-set classifier behind the service."""

import numpy as np

import inlier
from inlier.tables import ColumnOptions, Recipe, fit_table


def test_unknown_rows_are_served_and_counted_as_rejections(run_server, tmp_path):
    labels = np.arange(60) % 2
    a, b = np.random.default_rng(0).normal(size=(2, 60))
    table = {"a": a + 8 * labels, "b": b, "kind": labels}
    path = tmp_path / "model.inlier"
    inlier.save(fit_table(table, ColumnOptions(label="kind"), Recipe(open_set=True, method="knn")), path)
    with run_server(path, in_thread=True) as server:
        rows = [{"a": 8, "b": 0}, {"a": 8, "b": 30}]
        verdicts = server.authenticated.post("/predict", json={"rows": rows}).json()["verdicts"]
        metrics = server.authenticated.get("/metrics").text
    assert [verdict["prediction"] for verdict in verdicts] == ["1", "unknown"]
    assert verdicts[1]["p_value"] < 0.05 < verdicts[0]["p_value"]
    assert "recent_rejected_rows 1.0" in metrics
