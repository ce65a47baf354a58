"""Text estimators with a real sentence encoder, and the rules for resolving and verifying it."""

import shutil
import socket
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from synthetic_texts import make_notes

import inlier
from inlier._features import encoders
from inlier._features.encoders import EncoderError, get_encoder_directory, resolve_encoder
from inlier._schema.archive import from_bytes, to_bytes
from inlier.cli import main
from inlier.service import create_app

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NOTES = make_notes(80)
PARAPHRASE = "a technician lubricated the engine's bearings this morning"
OFF_TOPIC = "the night of the opera started without the contralto"


@pytest.fixture(scope="module")
def detector():
    return inlier.TextDetector(ENCODER).fit(NOTES)


@pytest.fixture
def forbid_network(detector, monkeypatch):
    """Fail on any name lookup or connection, and clear the loaded encoders so that they are read again."""
    attempts = []

    def record_attempt(*arguments, **options):
        attempts.append(arguments)
        raise OSError("The test forbids network access.")

    monkeypatch.setattr(socket, "getaddrinfo", record_attempt)
    monkeypatch.setattr(socket.socket, "connect", record_attempt)
    encoders._load_encoder.cache_clear()
    yield
    assert not attempts


@pytest.fixture
def encoder_directory(detector, tmp_path):
    return shutil.copytree(get_encoder_directory(detector.encoder_), tmp_path / "encoder")


def replace_record(detector, **changes):
    model = from_bytes(to_bytes(detector))
    record = replace(model.encoder_, **changes)
    model.sentence_extractor_ = replace(model.sentence_extractor_, encoder=record)
    return from_bytes(to_bytes(model))


def test_encoder_ranks_a_paraphrase_above_off_topic_text(detector):
    assert np.diff(inlier.TextDetector().fit(NOTES).score_samples([PARAPHRASE, OFF_TOPIC])) > 0
    model = detector.column_models_[0]
    p_values = model.compute_p_values([PARAPHRASE, OFF_TOPIC], detector._embed_texts([PARAPHRASE, OFF_TOPIC]))
    assert p_values[0, 1] > p_values[1, 1]
    assert detector.predict([NOTES[0], OFF_TOPIC, f"{NOTES[0]} #$%&"]).tolist() == [1, -1, -1]
    assert (detector.decision_function(make_notes(100, seed=1)) < 0).mean() < 0.15


def test_embedding_scores_match_reference(detector):
    model = encoders.load_sentence_encoder(detector.encoder_)
    embeddings = model.encode(sorted(set(NOTES)), normalize_embeddings=True)
    neighbors = (embeddings @ -embeddings.T).argsort(axis=1)[:, :5]
    query = model.encode(PARAPHRASE, normalize_embeddings=True)
    distance = np.sort(np.linalg.norm(embeddings[neighbors].mean(axis=1) - query, axis=1))[:3].mean()
    column_model = detector.column_models_[0]
    actual = column_model.compute_p_values([PARAPHRASE], detector._embed_texts([PARAPHRASE]))[:, 1]
    assert_allclose(actual, column_model.distributions[1].compute_p_values(np.array([-distance])), rtol=1e-3)


def test_model_file_holds_a_record_and_loads_offline(detector, forbid_network):
    saved = to_bytes(detector)
    assert len(saved) < 300_000
    loaded = from_bytes(saved)
    assert (loaded.encoder_.name, len(loaded.encoder_.revision), len(loaded.encoder_.digest)) == (
        ENCODER,
        40,
        64,
    )
    assert_allclose(loaded.score_samples(["a new text"]), detector.score_samples(["a new text"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"revision": "0" * 40}, f"never starts a download. To fetch it, run: hf download {ENCODER}"),
        ({"digest": "0" * 64}, "expected 000000000000"),
        ({"name": "absent-directory", "revision": None}, "does not exist"),
    ],
)
def test_foreign_record_is_refused_without_download(detector, forbid_network, changes, message):
    with pytest.raises(EncoderError, match=message):
        replace_record(detector, **changes).predict(NOTES)


def test_copy_of_the_encoder_is_accepted_and_other_weights_are_refused(detector, encoder_directory):
    moved = from_bytes(to_bytes(detector.with_encoder(encoder_directory, device="cpu")))
    assert moved.encoder_ == replace(detector.encoder_, name=str(encoder_directory), revision=None)
    assert_allclose(moved.score_samples([OFF_TOPIC]), detector.score_samples([OFF_TOPIC]), rtol=1e-4)
    with (encoder_directory / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\2\3\4")
    with pytest.raises(EncoderError, match="weight digest"):
        detector.with_encoder(encoder_directory)


def test_custom_code_is_not_run(encoder_directory, forbid_network, tmp_path):
    (encoder_directory / "custom.py").write_text(
        f"open({str(tmp_path / 'executed')!r}, 'w')\nclass Module: ..."
    )
    (encoder_directory / "modules.json").write_text(
        '[{"idx": 0, "name": "0", "path": "", "type": "custom.Module"}]'
    )
    with pytest.raises(EncoderError, match="Cannot load the encoder"):
        inlier.TextDetector(encoder_directory).fit(NOTES)
    assert not (tmp_path / "executed").exists()


def test_pickled_weights_are_refused(encoder_directory):
    (encoder_directory / "1_Pooling/pytorch_model.bin").touch()
    with pytest.raises(EncoderError, match="holds pickled weights"):
        inlier.TextDetector(encoder_directory).fit(NOTES)
    (encoder_directory / "model.safetensors").rename(encoder_directory / "pytorch_model.bin")
    with pytest.raises(EncoderError, match=r"has no model\.safetensors"):
        resolve_encoder(encoder_directory)


def test_invalid_name_and_device_are_named(detector, forbid_network):
    with pytest.raises(EncoderError, match="neither a directory nor a valid hub name"):
        resolve_encoder("./no/such/directory")
    with pytest.raises(EncoderError, match="device='abacus'"):
        detector.with_encoder(device="abacus").predict(NOTES)


def test_classifier_generalizes_by_meaning():
    injuries = ["he burned his hand", "she broke her ankle", "a worker cut his finger", "he hurt his back"]
    labels = ["routine"] * 40 + ["injury"] * 8
    texts = (
        NOTES[:40] + injuries + [f"{text} badly" for text in ("he bled", "she fell", "I ache", "it hurts")]
    )
    model = from_bytes(to_bytes(inlier.TextClassifier(ENCODER).fit(texts, labels)))
    assert model.predict([NOTES[50], "my wrist is sprained"]).tolist() == ["routine", "injury"]


def test_commands_and_service_keep_the_encoder(
    detector, encoder_directory, forbid_network, monkeypatch, capfd
):
    monkeypatch.chdir(encoder_directory.parent)
    pd.DataFrame({"body": NOTES}).to_csv("notes.csv", index=False)
    pd.DataFrame({"body": [NOTES[0], OFF_TOPIC]}).to_csv("new.csv", index=False)
    assert not main(["fit", "notes.csv", "-o", "model.inlier", "--encoder", "encoder", "--device", "cpu"])
    assert not main(["update", "model.inlier", "notes.csv"])
    assert inlier.load("model.inlier").estimator.encoder_.digest == detector.encoder_.digest
    shutil.rmtree(encoder_directory)
    encoders._load_encoder.cache_clear()
    capfd.readouterr()
    assert main(["predict", "model.inlier", "new.csv"])
    assert "does not exist" in capfd.readouterr().err
    assert not main(["predict", "model.inlier", "new.csv", "--explain", "--encoder", ENCODER])
    assert "far in meaning" in capfd.readouterr().out.splitlines()[2]
    assert (
        create_app("model.inlier", encoder=ENCODER).state.file.loaded_model.model.estimator.encoder == ENCODER
    )
