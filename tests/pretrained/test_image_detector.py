"""ImageDetector with the real encoder, on small simulated plates, through each interface."""

import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.distance import cdist

import inlier
from examples.make_images import simulate_plate, write_images
from inlier._features.encoders import get_encoder_directory
from inlier._features.patches import cache_patch_features
from inlier.cli import main
from inlier.service import create_app

RESOLUTION = 70  # 5 x 5 patches, of which the most distant one gives the score
FIXTURE = Path(__file__).parents[1] / "fixtures/format-2/ImageDetector.inlier"


def simulate_plates(seed, count, kind="good"):
    rng = np.random.default_rng(seed)
    return [simulate_plate(rng, kind) for _ in range(count)]


PLATES = simulate_plates(0, 12)  # equal to the files in plates/train/good
NEW_PLATE, PIT = simulate_plates(1, 1) + simulate_plates(2, 1, "pit")


@pytest.fixture(scope="module", autouse=True)
def feature_cache():
    with cache_patch_features():
        yield


def create_detector(**parameters):
    return inlier.ImageDetector(resolution=RESOLUTION, **parameters)


@pytest.fixture(scope="module")
def detector():
    return create_detector().fit(PLATES)


@pytest.fixture
def run_cli(detector, tmp_path, monkeypatch, capfd):
    """Return a function that runs a command beside the example images and plates.inlier."""
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path)
    inlier.save(detector, "plates.inlier")

    def run_command(command_line, status=0):
        capfd.readouterr()
        actual_status = main(command_line.split())
        captured = capfd.readouterr()
        assert actual_status == status, captured.err
        return captured

    return run_command


def compute_reference_score(detector, image, training_images):
    queries, rows = (detector.extractor_.transform(images).values for images in ([image], training_images))
    return -cdist(queries, rows).min(axis=1).max()


def test_scores_match_exhaustive_search(detector):
    expected = [compute_reference_score(detector, image, PLATES) for image in (NEW_PLATE, PIT)]
    assert_allclose(detector.score_samples([NEW_PLATE, PIT]), expected)
    assert_allclose(-detector.explain([NEW_PLATE, PIT]).sum(axis=1), expected)
    held_out = [
        compute_reference_score(detector, image, PLATES[:index] + PLATES[index + 1 :])
        for index, image in enumerate(PLATES)
    ]
    assert_allclose(detector.training_scores_, held_out)
    assert detector.predict([NEW_PLATE, PIT]).tolist() == [1, -1]
    assert detector.inspect([PIT])[0].patch_distances.max() == pytest.approx(-expected[1])


def test_map_and_reason_locate_defect_in_wide_image():
    strips = [np.array(plate)[:64] for plate in PLATES[:5]]
    strips[4][40:56, 106:122] = 20
    detector = inlier.ImageDetector(resolution=84).fit(strips[:4])
    (anomaly_map,) = detector.anomaly_maps(strips[4:])
    assert anomaly_map.shape == (64, 128)
    assert_allclose(np.unravel_index(anomaly_map.argmax(), anomaly_map.shape), (48, 114), atol=12)
    assert re.match(r"most unusual at the (bottom )?right, near x=1[012]\d,", detector.reasons(strips[4:])[0])


def test_duplicates_and_labeled_anomalies_leave_threshold_unchanged(detector):
    fitted = create_detector().fit([*PLATES, *PLATES, PIT], [1] * 24 + [-1])
    assert fitted.offset_ == pytest.approx(detector.offset_)
    assert fitted.training_scores_[-1] == fitted.score_samples([PIT])[0] == detector.score_samples([PIT])[0]


def test_near_duplicates_are_held_out_together(detector):
    rng = np.random.default_rng(0)
    repeats = [(np.array(plate) + rng.normal(0, 1, plate.size)).round().astype(np.uint8) for plate in PLATES]
    fitted = create_detector().fit(PLATES + repeats)
    assert_allclose(fitted.training_scores_[:12], detector.training_scores_, rtol=0.1)


def test_group_is_held_out_whole():
    fitted = create_detector().fit(PLATES[:6], groups=list("aabbcc"))
    assert fitted.training_scores_[0] == pytest.approx(
        compute_reference_score(fitted, PLATES[0], PLATES[2:6])
    )
    with pytest.raises(ValueError, match="groups with every batch"):
        fitted.partial_fit([NEW_PLATE])


def test_update_equals_fit_to_all_images(detector):
    updated = create_detector().fit(PLATES[:8]).partial_fit(PLATES[8:])
    assert_array_equal(updated.training_scores_, detector.training_scores_)
    assert updated.offset_ == detector.offset_
    with pytest.raises(ValueError, match="Image 1 has dtype"):
        updated.partial_fit([NEW_PLATE, np.zeros((9, 9), int)])
    assert updated.offset_ == detector.offset_


def test_coreset_bounds_memory_across_updates():
    fitted = create_detector(max_patches=100).fit(PLATES[:8]).partial_fit(PLATES[8:])
    assert fitted.memory_.is_searched.sum() == 100
    assert len(fitted.memory_.patches) <= 100 + 4 * len(PLATES)
    assert fitted.predict([NEW_PLATE, PIT]).tolist() == [1, -1]


def test_released_file_matches_features_of_new_fit():
    released = inlier.load(FIXTURE)
    assert released.extractor_.encoder.name == "facebook/dinov2-small"
    assert_allclose(released.score_samples(PLATES[:3]), 0, atol=0.002)
    assert released.predict([PIT]).tolist() == [-1]


def test_other_weights_are_refused(detector, tmp_path):
    directory = shutil.copytree(get_encoder_directory(detector.extractor_.encoder), tmp_path / "encoder")
    assert detector.with_encoder(str(directory)).extractor_.encoder.name == str(directory)
    with (directory / "model.safetensors").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(ValueError, match="weight digest"):
        detector.with_encoder(str(directory))


def test_invalid_input_is_refused(detector):
    with pytest.raises(ValueError, match="X is one image"):
        detector.predict(np.array(PIT.convert("RGB")))
    with pytest.raises(ValueError, match="resolution is 5000; expected 28 to 1120"):
        inlier.ImageDetector(resolution=5000).fit(PLATES)
    with pytest.raises(ValueError, match="1 distinct normal samples"):
        create_detector().fit([PIT] * 3)
    with pytest.raises(ValueError, match="device='no-such-device'"):
        copy.copy(detector).set_params(device="no-such-device").predict([PIT])


def test_fit_update_and_info_commands(run_cli, detector):
    run_cli(f"fit plates/train/good -o new.inlier --set resolution={RESOLUTION}")
    assert inlier.load("new.inlier").offset_ == detector.offset_
    assert Path("new.inlier").stat().st_size < 400_000
    assert "Added 2 images" in run_cli("update new.inlier confirmed").err
    summary = json.loads(run_cli("info new.inlier --json").out)
    assert (summary["samples"], summary["encoder"]) == (14, "facebook/dinov2-small")
    assert summary["encoder_digest"] == detector.extractor_.encoder.digest


def test_predict_writes_one_heatmap_per_image(run_cli):
    Path("new").mkdir()
    NEW_PLATE.save("new/a.bmp")
    PIT.save("new/a.png")
    output = run_cli("predict plates.inlier new --heatmaps maps").out
    assert output == run_cli("predict plates.inlier new").out
    assert re.search(r"a.bmp,normal,.*\na.png,anomaly,.*most unusual", output)
    normal, defective = (
        np.ptp(np.array(Image.open(f"maps/{name}.heatmap.png")), axis=2) for name in ("a.bmp", "a.png")
    )
    assert normal.shape == PIT.size
    assert defective[np.array(PIT) == 50].mean() > max(100, normal.max())


def test_invalid_command_is_refused(run_cli):
    Path("confirmed/cut.png").write_bytes(Path("confirmed/000.png").read_bytes()[:500])
    for command_line, message in [
        ("fit confirmed -o new.inlier", "confirmed/cut.png is damaged"),
        ("update plates.inlier plates/test", "Name the subdirectories of normal samples"),
        ("predict plates.inlier confirmed --heatmaps confirmed/maps", "would be read as input"),
        ("predict plates.inlier confirmed --frames", "'frames' does not apply to images"),
    ]:
        assert message in run_cli(command_line, 2).err


def test_evaluate_uses_train_and_test_directories(run_cli, detector):
    Path("plates/test/pit/000.png").rename("plates/test/pit/<b>.png")
    summary = json.loads(run_cli(f"evaluate plates --set resolution={RESOLUTION} --json --report r.html").out)
    assert (summary["normal_count"], summary["anomaly_count"]) == (3, 4)
    assert list(summary["kinds"]) == ["pit", "scratch"]
    assert summary["kinds"]["pit"] == {"anomaly_count": 2, "detections": 2, "roc_auc": 1}
    page = Path("r.html").read_text()
    assert page.count("data:image/jpeg") == 7
    assert f'Flagged anomalies: <span class="count">{summary["detections"]}<' in page
    assert "<b>.png" not in page


def test_upload_gets_library_verdict(detector, tmp_path):
    inlier.save(detector, tmp_path / "plates.inlier")
    PIT.save(path := tmp_path / "pit.png")
    with TestClient(create_app(tmp_path / "plates.inlier"), base_url="http://127.0.0.1") as client:

        def post_upload(content, query=""):
            return client.post(f"/predict{query}", content=content, headers={"Content-Type": "image/png"})

        (verdict,) = post_upload(path.read_bytes()).json()["verdicts"]
        assert (verdict["prediction"], verdict["reasons"]) == ("anomaly", detector.reasons([PIT])[0])
        assert verdict["score"] == pytest.approx(detector.score_samples([PIT])[0], abs=1e-3)
        for content, query in (path.read_bytes()[:500], ""), (path.read_bytes(), "?frames=true"):
            assert post_upload(content, query).status_code == 422
        assert client.get("/model").json()["input"] == "image"
