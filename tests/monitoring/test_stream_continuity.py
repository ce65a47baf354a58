"""An alarm survives resent rows and a refit, and a score depends on a bounded history."""

import numpy as np
import pytest
from synthetic_logs import make_plant_log, make_times

from inlier import Monitor

TIMES = make_times(1, 6000)


@pytest.fixture(scope="module")
def monitor():
    return Monitor().fit(make_plant_log(1000, 3), times=TIMES[:1000])


def make_faulty_log(row_count, fault_start):
    log = make_plant_log(row_count, 3, seed=1)
    log[fault_start:, 1] += 100
    return log


@pytest.mark.parametrize("resent", [slice(0, 100), slice(2900, 2980), slice(2950, 3000)], ids=str)
def test_resent_batch_changes_neither_alarm_nor_later_scores(monitor, resent):
    log = make_faulty_log(3100, 2980)
    stream = monitor.stream()
    stream.extend(log[:3000], TIMES[:3000])
    alarm = stream.alarm
    for _ in range(6):
        stream = monitor.stream(stream.state())
        assert set(stream.extend(log[resent], TIMES[resent]).alarm) == {"on"}
    assert (stream.alarm, stream.rows) == (alarm, 3000)
    overlapping = stream.extend(log[2990:], TIMES[2990:3100])
    assert np.array_equal(overlapping.score[10:], monitor.score_samples(log, TIMES[:3100])[3000:])


def test_new_rows_after_clock_is_set_back_can_raise_alarm(monitor):
    log = make_faulty_log(220, 200)
    stream = monitor.stream()
    stream.extend(log[:200], TIMES[:200])
    assert stream.extend(log[200:], TIMES[140:160]).alarm[-1] == "on"
    assert (stream.rows, stream.late_rows) == (220, 1)


@pytest.mark.parametrize("adaptation_window", [None, 40, 41])
def test_new_stream_agrees_with_old_one_after_warm_up(adaptation_window):
    model = Monitor(adaptation_window=adaptation_window).fit(make_plant_log(1000, 3))
    log = make_plant_log(800, 3, seed=1)
    log[200:400, 0] += 1000
    log[500:503, 2] = np.nan
    warm_up = 66 + (adaptation_window or 0)
    scores = model.score_samples(log)
    assert model.score_samples(log[400:])[warm_up:] == pytest.approx(scores[400 + warm_up :], abs=1e-9)
    assert [verdict.score for verdict in map(model.stream().push, log[:520])] == scores[:520].tolist()


def test_refitted_monitor_resumes_stream_with_open_alarm(monitor):
    log = make_faulty_log(400, 250)
    stream = monitor.stream()
    stream.extend(log[:300], TIMES[:300])
    refitted = Monitor().fit(make_plant_log(1500, 3), times=TIMES[:1500])
    resumed = refitted.stream(stream.state())
    assert resumed.alarm == stream.alarm
    verdicts = resumed.extend(log[300:], TIMES[300:400])
    assert set(verdicts.alarm) == {"on"}
    assert verdicts.score == pytest.approx(refitted.score_samples(log, TIMES[:400])[300:])


def test_alarm_clears_explicitly_once_refit_accepts_level(monitor):
    log = make_faulty_log(1400, 100)
    stream = monitor.stream()
    stream.extend(log[:1300], TIMES[:1300])
    resumed = Monitor(0.001).fit(log[300:1300], times=TIMES[300:1300]).stream(stream.state())
    verdicts = resumed.extend(log[1300:], TIMES[1300:1400])
    assert verdicts.alarm[29] == "cleared"
    assert verdicts.cleared[0].start == stream.alarm.start
