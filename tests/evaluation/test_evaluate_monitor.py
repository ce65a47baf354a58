"""`evaluate_monitor`: the split, the matching of alarms to faults, and the metrics of healthy time."""

import numpy as np
import pytest
from synthetic_logs import make_plant_log, make_times

from inlier import Monitor
from inlier.evaluation import evaluate_monitor

TIMES = make_times(1, 2000)


def make_fault_labels(*intervals):
    is_fault = np.zeros(2000, bool)
    for start, stop in intervals:
        is_fault[start:stop] = True
    return is_fault


def test_alarm_that_was_already_on_detects_no_fault():
    log = make_plant_log(2000, 2)
    log[1200:, 0] += 12
    is_fault = make_fault_labels((1100, 1110), (1200, 1250), (1500, 1550), (1800, 1850))
    evaluation = evaluate_monitor(Monitor(0.001), log, is_fault, times=TIMES)
    (trace,) = evaluation.traces
    assert [(fault.delay_rows, fault.delay_seconds, fault.is_masked) for fault in trace.faults] == [
        (None, None, False),
        (2, 120, False),
        (None, None, True),
        (None, None, True),
    ]
    summary = evaluation.summary()
    assert (summary["faults_found"], summary["faults_masked"], summary["false_alarms"]) == (1, 2, 0)
    assert summary["healthy_time_in_alarm"] == pytest.approx(650 / 840)


def test_fault_is_found_by_a_new_alarm_after_an_earlier_one_clears():
    log = make_plant_log(2000, 2)
    log[1200:1220, 0] += 12
    log[1500:1520, 1] += 12
    (trace,) = evaluate_monitor(Monitor(0.001), log, make_fault_labels((1210, 1600))).traces
    assert [(fault.delay_rows, fault.is_masked) for fault in trace.faults] == [(292, False)]


def test_alarm_mask_equals_stream_status():
    log = make_plant_log(2000, 2)
    log[1990:, 0] += 12
    (trace,) = evaluate_monitor(Monitor(0.05), log).traces
    statuses = trace.monitor.stream().extend(log[1000:]).alarm
    assert len(trace.alarms) > 2
    assert trace.is_in_alarm.tolist() == [status not in ("", "cleared") for status in statuses]


def test_healthy_time_is_weighted_by_intervals_and_excludes_pauses():
    log = make_plant_log(2000, 2)
    log[1500:, 0] += 12
    minutes = np.where(np.arange(2000) > 1502, 3, 1)
    minutes[1200] = 10_000
    times = TIMES[0] + minutes.cumsum().astype("m8[m]")
    summary = evaluate_monitor(Monitor(0.001), log, times=times).summary()
    alarm_minutes = 497 * 3 + 1
    assert summary["healthy_days"] == pytest.approx((502 + alarm_minutes) / 1440)
    assert summary["healthy_time_in_alarm"] == pytest.approx(alarm_minutes / (502 + alarm_minutes))


@pytest.mark.parametrize(
    ("parameter", "value"), [("alarms_per_day", 3.0), ("reject_rate", 0.04)], ids=["alarms", "rows"]
)
def test_replay_at_another_threshold_equals_a_new_evaluation(parameter, value):
    log = make_plant_log(2000, 2)
    options = {"times": TIMES, "machines": np.arange(2000) % 2, "groups": np.arange(2000) // 500}
    replayed = getattr(evaluate_monitor(Monitor(), log, **options), f"with_{parameter}")(value, log)
    expected = evaluate_monitor(Monitor(**{parameter: value}), log, **options)
    assert replayed.summary() == expected.summary()
    assert [(trace.machine, trace.run) for trace in replayed.traces] == [(0, 2), (0, 3), (1, 2), (1, 3)]


def test_expected_rate_is_the_requested_one_and_requires_dates():
    log = make_plant_log(2000, 2)
    summary = evaluate_monitor(Monitor(alarms_per_day=0.5), log, times=TIMES).summary()
    assert summary["expected_false_alarms_per_day"] == pytest.approx(0.5)
    summary = evaluate_monitor(Monitor(), log, times=np.arange(2000)).summary()
    assert summary["expected_false_alarms_per_day"] is summary["healthy_days"] is None


def test_invalid_label_is_named():
    with pytest.raises(ValueError, match="False or 0 for any other; got -1"):
        evaluate_monitor(Monitor(), make_plant_log(200, 2), np.full(200, -1))
