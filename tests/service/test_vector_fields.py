"""A request may give a vector as an array, as text, or as one field for each element."""

import numpy as np

import inlier
from inlier.tables import Recipe, fit_table


def test_vector_spellings_give_equal_verdicts(run_server, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(60, 3)).round(2)
    model = fit_table({"face": [str(vector) for vector in vectors]}, recipe=Recipe(method="ellipsoid"))
    inlier.save(model, tmp_path / "model.inlier")
    rows = [{"face": value} for value in ([9, 0.5, -1], "[9, 0.5, -1]", "[ 9.   0.5 -1. ]", "{9,0.5,-1}")]
    rows.append({"face[1]": 9, "face[2]": 0.5, "face[3]": -1})
    with run_server(tmp_path / "model.inlier", in_thread=True) as server:
        client = server.authenticated
        verdicts = client.post("/predict", json={"rows": rows}).json()["verdicts"]
        refusal = client.post("/predict", json={"rows": [rows[0], {"face": [9, 0.5]}]})
        schema = client.get("/openapi.json").json()["components"]["schemas"]["Row"]
    expected_score = model.score_samples({"face": [[9, 0.5, -1]]})[0]
    np.testing.assert_allclose([verdict["score"] for verdict in verdicts], [expected_score] * len(rows))
    assert {verdict["prediction"] for verdict in verdicts} == {"anomaly"}
    assert refusal.status_code == 422
    assert "data row 2, column 'face': the vector has 2 elements; expected 3" in refusal.text
    assert schema["properties"]["face"]["minItems"] == 3
