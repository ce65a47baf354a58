"""The commands on directories of recordings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import inlier
from examples.make_recordings import SAMPLE_RATE, write_recordings
from inlier._io import sample_files


@pytest.fixture(scope="module")
def recordings_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recordings")
    write_recordings(directory)
    detector = inlier.WaveformDetector(reject_rate=0.01).fit(sorted(directory.glob("bearing/healthy/*")))
    inlier.save(detector, directory / "bearing.inlier")
    return directory


@pytest.fixture
def cli(cli, recordings_directory):
    shutil.copytree(recordings_directory, Path.cwd(), dirs_exist_ok=True)
    return cli


def test_fit_selects_normal_subdirectory_and_skips_other_files(cli):
    Path("bearing/healthy/._000.wav").write_text("resource fork")
    Path("bearing/notes.txt").write_text("pump 4")
    assert "has samples in 'healthy'" in cli("fit bearing -o new.inlier", 2).err
    assert "52 recordings" in cli("fit bearing --normal healthy --reject-rate 1% -o new.inlier").err
    summary = json.loads(cli("info new.inlier --json").out)
    assert summary["threshold"] == inlier.load("bearing.inlier").offset_
    assert (summary["input"], summary["sample_rate_hz"], summary["channels"]) == ("recording", SAMPLE_RATE, 1)
    assert f"Model id: {summary['id']}" in cli("info new.inlier").out


def test_predict_gives_verdicts_and_reasons_for_files_and_frames(cli):
    result = cli("predict bearing.inlier snapshots")
    assert result.column("file") == [f"{index:03}.wav" for index in range(30)]
    assert result.column("prediction") == ["normal"] * 20 + ["anomaly"] * 10
    assert "kHz is" in result.rows[-1]["reasons"]
    frames = cli("predict bearing.inlier snapshots/029.wav --frames")
    assert set(frames.column("prediction")) == {"anomaly"}
    assert (frames.column("start", float)[0], frames.column("stop", float)[-1]) == (0, 0.5)


def test_npy_files_need_sample_rate(cli):
    Path("arrays").mkdir()
    for index in range(6):
        np.save(f"arrays/{index}.npy", soundfile.read(f"bearing/healthy/{index:03}.wav")[0])
    cli("fit arrays --sample-rate 16000 --set frame_duration=0.05 -o new.inlier")
    assert inlier.load("new.inlier").frame_duration_ == 0.05
    assert "0.npy is sampled at 8000 Hz" in cli("predict new.inlier arrays --sample-rate 8000", 2).err


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit bearing/healthy -o new.inlier --tune", "'tune' does not apply to recordings"),
        ("fit bearing -o new.inlier --normal good", "--normal good matches no subdirectory"),
        ("update bearing.inlier snapshots", "does not take recordings"),
        ("predict bearing.inlier benign.csv", "benign.csv is not a WAV"),
        ("predict bearing.inlier snapshots -o snapshots/000.wav", "would replace snapshots/000.wav"),
        ("predict missing.inlier benign.csv --frames", "need a model of recordings"),
        ("predict bearing.inlier snapshots --identify", "needs a model of subjects"),
        ("watch bearing.inlier snapshots/000.wav", "is not a directory"),
        ("evaluate snapshots/000.wav", "expected at least 2"),
    ],
)
def test_invalid_command_is_refused(cli, command_line, message):
    assert message in cli(command_line, 2).err


def test_evaluate_counts_errors_and_reports_spectra(cli, monkeypatch):
    monkeypatch.setattr("inlier.report.waveforms._MAX_SPECTRUM_CHARTS", 2)
    for path in [*sorted(Path("bearing/healthy").iterdir())[6:], *Path("bearing/worn").glob("00[0-3].wav")]:
        path.unlink()
    Path("bearing/worn/005.wav").rename("bearing/worn/<b>.wav")
    result = json.loads(cli("evaluate bearing --normal healthy --json --report report.html").out)
    assert (result["normal_count"], result["detections"], result["roc_auc"]) == (6, 2, 1)
    assert result["false_rejections"] <= 2
    page = Path("report.html").read_text()
    assert page.count("Level (dB per Hz)") == 2
    assert "worn/&lt;b&gt;.wav" in page
    assert "<b>.wav" not in page


def test_watch_raises_alarm_and_continues_after_damaged_file(cli):
    Path("snapshots/021.wav").write_bytes(b"")
    rows = cli("watch bearing.inlier snapshots --no-follow --alarms-only").rows
    assert [(row["file"], row["prediction"], row["alarm"]) for row in rows] == [
        ("021.wav", "error", ""),
        ("023.wav", "anomaly", "raised"),
    ]
    assert "021.wav is empty" in rows[0]["reasons"]


def test_followed_file_is_yielded_after_it_stops_growing(tmp_path, monkeypatch):
    class FakeTime:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            if self.now <= 3:
                with (tmp_path / "1.wav").open("ab") as file:
                    file.write(b"x")
            if self.now == 1:
                (tmp_path / "10.wav").touch()
                (tmp_path / "9.wav").touch()

    (tmp_path / "0.wav").touch()
    monkeypatch.setattr(sample_files, "time", clock := FakeTime())
    paths = sample_files.follow_sample_files(tmp_path, [".wav"], skip_existing=True)
    assert [(next(paths).name, clock.now) for _ in range(3)] == [("9.wav", 2), ("10.wav", 2), ("1.wav", 4)]
