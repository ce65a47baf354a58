"""A model with a text column over HTTP."""

from synthetic_texts import make_notes

import inlier
from inlier.tables import fit_table


def test_text_rows_are_scored_explained_and_limited(run_server, tmp_path):
    notes = make_notes(100)
    model = fit_table({"body": notes})
    inlier.save(model, tmp_path / "model.inlier")
    bodies = [notes[0], f"{notes[0]} xq9#zz", " ".join(notes), "42"]
    with run_server(tmp_path / "model.inlier", in_thread=True) as server:
        client = server.anonymous
        rows = [{"body": body} for body in (*bodies[:3], 42, None)]
        verdicts = client.post("/predict?explain=true", json={"rows": rows}).json()["verdicts"]
        assert [verdict["score"] for verdict in verdicts[:4]] == model.score_samples(
            {"body": bodies}
        ).tolist()
        assert "xq9#zz" in verdicts[1]["reasons"]
        assert verdicts[4]["prediction"] == "anomaly"
        response = client.post("/predict", json={"rows": [{"body": "x" * 100_001}]})
        assert response.status_code == 422
        assert "100,000 characters" in response.text
        assert client.get("/model").json()["columns"] == {"body": "text feature"}
        row_schema = client.get("/openapi.json").json()["components"]["schemas"]["Row"]
        assert row_schema["properties"]["body"]["maxLength"] == 100_000
