"""Saved checkpoints of `watch` and binary stream states of the service resume. Never rewrite the fixtures."""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from starlette.testclient import TestClient

from inlier.cli import main
from inlier.service import create_app

FIXTURES = Path(__file__).parent / "fixtures/format-2/streams"
TOKEN = "a-token-for-the-tests"

# Each state has an open alarm. That of the long log also has the first records of a time step.
pytestmark = pytest.mark.parametrize("name", ["wide", "long"])


@pytest.fixture
def expected(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "released"))
    return json.loads(Path(f"{name}.json").read_text())


def check_verdicts(verdicts, expected):
    assert len(verdicts) == len(expected["verdicts"]) > 0
    for verdict, expected_verdict in zip(verdicts, expected["verdicts"], strict=True):
        assert (verdict["time"], verdict["alarm"]) == (expected_verdict["time"], expected_verdict["alarm"])
        assert verdict["score"] == pytest.approx(expected_verdict["score"], rel=1e-5)


def test_watch_checkpoint_resumes(name, expected, capfd):
    Path("feed.csv").write_text(expected["feed"], newline="\n")
    assert not main(f"watch {name}.inlier feed.csv --no-follow --format jsonl --state {name}.watch".split())
    output = capfd.readouterr()
    assert "with 1 open alarm" in output.err
    check_verdicts(list(map(json.loads, output.out.splitlines())), expected)


def test_service_stream_resumes(name, expected):
    rows = pd.read_csv(io.StringIO(expected["feed"]))[expected["saved_row_count"] :].to_dict("records")
    app = create_app(f"{name}.inlier", token=TOKEN, state=f"{name}.state")
    with TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        response = client.post("/streams/pump", json={"rows": rows}).json()
    assert not response["is_new"]
    assert response["alarm"]["start_time"] == expected["alarm_start_time"]
    check_verdicts(response["verdicts"], expected)
