"""The service with a model of recordings."""

import io

import numpy as np
import pytest
import soundfile

import inlier
from inlier.service.bodies import MAX_BODY_BYTES

RATE = 8000
NOISE = 0.01 * np.random.default_rng(0).normal(size=(21, 4000))
WHISTLE = NOISE[20] + 0.03 * np.sin(2 * np.pi * 2000 * np.arange(4000) / RATE)


@pytest.fixture(scope="module")
def detector():
    return inlier.WaveformDetector(RATE).fit(NOISE[:20])


@pytest.fixture(scope="module")
def client(detector, run_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("uploads") / "fan.inlier"
    inlier.save(detector, path)
    with run_server(path, in_thread=True) as server:
        yield server.authenticated


def encode_audio(values, rate=RATE):
    soundfile.write(stream := io.BytesIO(), values, rate, "DOUBLE", format="WAV")
    return stream.getvalue()


def post_upload(client, content, query="", media_type="audio/wav"):
    return client.post(f"/predict{query}", content=content, headers={"Content-Type": media_type})


def test_upload_gets_library_verdict(client, detector):
    (verdict,) = post_upload(client, encode_audio(WHISTLE)).json()["verdicts"]
    assert verdict == {
        "prediction": "anomaly",
        "score": detector.score_samples([WHISTLE])[0],
        "p_value": detector.p_values([WHISTLE])[0],
        "reasons": detector.reasons([WHISTLE])[0],
    }
    frames = post_upload(client, encode_audio(WHISTLE), "?frames=true").json()["verdicts"]
    assert [frame["score"] for frame in frames] == detector.score_rows([WHISTLE])[0].tolist()
    assert f'inlier_rows_total{{prediction="anomaly"}} {1 + len(frames)}' in client.get("/metrics").text


def test_sample_rate_parameter_applies_to_one_request(client):
    np.save(stream := io.BytesIO(), WHISTLE)
    for query, status in ("?sample_rate=4000", 422), ("?sample_rate=fast", 422), ("", 200):
        assert post_upload(client, stream.getvalue(), query, "application/octet-stream").status_code == status


def test_invalid_upload_is_refused(client):
    for content, status, message in [
        (b"", 422, "is empty"),
        (encode_audio(WHISTLE)[:5000], 422, "is truncated"),
        (encode_audio(WHISTLE, 4000), 422, "sampled at 4000 Hz"),
        (b"MATLAB 5.0", 422, "is a MAT file"),
        (bytes(MAX_BODY_BYTES + 1), 413, "bytes"),
    ]:
        response = post_upload(client, content)
        assert response.status_code == status
        assert message in response.json()["detail"]
    assert client.post("/predict", json={"rows": []}).status_code == 415


def test_other_routes_describe_model(client):
    assert client.get("/model").json()["sample_rate_hz"] == RATE
    assert client.get("/health").status_code == 200
    assert client.get("/streams").status_code == 409
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert list(operation["requestBody"]["content"]) == ["application/octet-stream"]
