"""The service takes a log in the long format that its model was fitted to."""

import pandas as pd
import pytest
from starlette.testclient import TestClient
from synthetic_logs import make_plant_log, make_times

import inlier
from inlier.service import create_app
from inlier.tables import ColumnOptions, fit_table

TOKEN = "a-token-for-the-tests"
WIDE = pd.DataFrame(make_plant_log(210, 3).round(3), columns=["flow", "heat", "speed"]).assign(
    time=make_times(1, 210).astype("datetime64[s]").astype(str), pump="east", run="first"
)
LONG = WIDE.melt(["time", "pump", "run"], var_name="tag").sort_values("time", kind="stable")


def test_records_give_wide_verdicts(tmp_path):
    options = ColumnOptions(time="time", by="pump", group="run")
    inlier.save(fit_table(LONG[:600], options), tmp_path / "m.inlier")
    expected = fit_table(WIDE[:200], options).score_samples(WIDE[200:]).tolist()
    records = LONG[600:].to_dict("records")
    app = create_app(tmp_path / "m.inlier", token=TOKEN)
    with TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        verdicts = client.post("/predict", json={"rows": records[::-1]}).json()["verdicts"]
        assert [verdict["score"] for verdict in verdicts] == pytest.approx(expected)
        assert [pd.Timestamp(verdict["time"]) for verdict in verdicts] == list(
            pd.to_datetime(WIDE["time"][200:])
        )
        scores = []
        for index, record in enumerate(records):
            invalid_rows = [record | {"value": 0}, record | {"time": "soon"}]
            assert client.post("/streams/east", json={"rows": invalid_rows}).status_code == 422
            verdicts = client.post("/streams/east", json={"rows": [record]}).json()["verdicts"]
            assert len(verdicts) == (index % 3 == 2)  # the last tag completes the step
            scores += [verdict["score"] for verdict in verdicts]
        assert scores == pytest.approx(expected)
        assert "inlier_stream" in client.get("/metrics").text
        row_schema = client.get("/openapi.json").json()["components"]["schemas"]["Row"]
        assert set(row_schema["required"]) == {"time", "pump", "tag", "value"}
