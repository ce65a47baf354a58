"""What a monitor detects, and what it accepts."""

import datetime
import io
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from synthetic_logs import START, flag_rows, make_office_log, make_plant_log, make_times, make_waterworks_log

import inlier
from inlier import Monitor
from inlier.monitoring import alarms


@pytest.fixture(scope="module")
def monitor():
    return Monitor().fit(make_plant_log(2000))


def find_alarm(monitor, X, row, times=None):
    return next(alarm for alarm in monitor.alarms(X, times) if alarm.start <= row <= alarm.end)


@pytest.mark.parametrize(("sensor_count", "autocorrelation"), [(1, 0), (4, 0.5), (12, 0.8)])
def test_healthy_rows_are_flagged_at_requested_rate(sensor_count, autocorrelation):
    flagged_fractions = []
    for seed in range(4):
        log = make_plant_log(4000, sensor_count, seed, autocorrelation)
        model = Monitor().fit(log[:1000])
        p_values = model.p_values(log[1000:])
        assert np.array_equal(p_values < 0.01, flag_rows(model, log[1000:]))
        flagged_fractions.append([np.mean(p_values < rate) for rate in (0.01, 0.1)])
    assert np.mean(flagged_fractions, axis=0) == pytest.approx([0.01, 0.1], rel=0.6)


def add_offset(x):
    return x + 6


def add_small_shift(x):
    return x + 1.8


def add_noise(x):
    return x + np.random.default_rng(9).normal(0, 1.5, len(x))


def reduce_noise(x):
    return 50 + (x - 50) / 30


def freeze_values(x):
    return np.full(len(x), x[0])


def freeze_at_round_value(x):
    return np.full(len(x), 50.0)


def drop_values(x):
    return np.full(len(x), np.nan)


@pytest.mark.parametrize(
    ("fault", "causes", "min_recall"),
    [
        (add_offset, {"level"}, 0.99),
        (add_small_shift, {"level", "shift"}, 0.7),
        (add_noise, {"noise"}, 0.85),
        (reduce_noise, {"quiet"}, 0.7),
        (freeze_values, {"frozen"}, 0.98),
        (freeze_at_round_value, {"frozen"}, 0.98),
        (drop_values, {"dead"}, 0.98),
    ],
)
def test_fault_is_detected_and_attributed(monitor, fault, causes, min_recall):
    log = make_plant_log(700, seed=1)
    log[200:500, 3] = fault(log[200:500, 3])
    is_flagged = flag_rows(monitor, log)
    alarm = find_alarm(monitor, log, 400)
    assert is_flagged[200:500].mean() > min_recall
    assert is_flagged[540:].mean() < 0.1
    assert alarm.sensors[0] == 3
    assert alarm.cause in causes
    assert not alarm.is_open
    assert monitor.explain(log)[200:500].sum(axis=0).argmax() == 3


def test_sensor_frozen_from_the_first_row_is_detected(monitor):
    log = make_plant_log(100, seed=1)
    log[:, 1] = 50
    assert flag_rows(monitor, log)[5:].all()


def test_step_between_normal_levels_is_detected():
    log = make_plant_log(3200, 2, autocorrelation=0.98)
    new = log[3000:]
    new[100:] += 1.5 * np.sign(50 - new[100])
    assert abs(new[100] - 50).max() < 2
    assert flag_rows(Monitor().fit(log[:3000]), new)[100]


def test_scores_are_causal(monitor):
    log = make_plant_log(700, seed=2)
    assert np.array_equal(monitor.score_samples(log[:600]), monitor.score_samples(log)[:600])


def test_fault_is_never_learned_and_a_stable_level_is_a_lasting_change(monitor):
    log = make_plant_log(3000, seed=3)
    stable = log.copy()
    rising = log.copy()
    stuck = log.copy()
    stable[100:, 0] += 8
    rising[100:, 0] += 8 * 1.002 ** np.arange(2900)
    stuck[100:, 0] = 58
    assert flag_rows(monitor, stable)[100:].all()
    results = [monitor.alarms(case)[-1] for case in (stable, stable[:200], rising, stuck)]
    assert [alarm.is_lasting_change for alarm in results] == [True, False, False, False]


def test_rounded_constant_is_not_flagged():
    log = np.column_stack([make_plant_log(3000, 4), np.tile([np.pi, 1 / 1875], (3000, 1))])
    monitor = Monitor().fit(log[:2000])
    later = log[2000:]
    for decimals in 4, 2:
        assert flag_rows(monitor, later.round(decimals)).mean() < 0.04
    later[:, 4] = 3.2
    assert flag_rows(monitor, later).mean() > 0.9


def test_drifting_sensor_has_wider_but_finite_limit():
    log = make_plant_log(10_000, 3)
    log[:, 1] += np.arange(10_000) / 50
    model = Monitor().fit(log[:1000])
    is_flagged = flag_rows(model, log[1000:])
    assert model.wandering_ == [1]
    assert is_flagged[:1000].mean() < 0.03
    assert is_flagged[5000:].all()


def test_drifting_column_recovers_after_dip():
    log = make_plant_log(1400, 2)
    log[:, 0] += np.arange(1400) / 200
    log[1100:1106, 0] -= np.arange(2, 14, 2)
    assert flag_rows(Monitor().fit(log[:1000]), log[1000:])[130:].mean() < 0.03


@pytest.mark.parametrize(
    "steps",
    [np.arange(2000) % 60 == 0, np.random.default_rng(0).poisson(0.3, 2000), np.full(2000, 0.1)],
    ids=["hours", "pulses", "even"],
)
def test_counter_may_reset_but_not_freeze(steps):
    log = np.column_stack([1e4 + steps.cumsum(), make_plant_log(2000, 2)])
    model = Monitor().fit(log[:1000])
    new = log[1000:]
    new[200:, 0] -= new[200, 0]
    new[600:, 0] = new[600, 0]
    results = model.stream().extend(new)
    assert results.is_anomaly[:200].mean() < 0.04
    assert results.is_anomaly[240:600].mean() < 0.04
    assert results.is_anomaly[750:].all()
    assert np.mean(results.cause[750:] == "frozen") > 0.95


def test_intermittent_counter_is_never_frozen():
    is_on = (np.arange(2000) % 200 < 150) & (np.arange(2000) < 1200)
    log = np.column_stack([is_on.cumsum(), is_on, make_plant_log(2000, 1)])
    assert "frozen" not in Monitor().fit(log[:1000]).stream().extend(log[1000:]).cause


@pytest.mark.parametrize("seconds_later", [0, 30])
def test_duplicate_row_repeats_score(seconds_later):
    log = make_plant_log(2500, 3, autocorrelation=0.95)
    times = make_times(1, 2500)
    log[:, 0] += np.arange(2500) / 100
    log[2100, 1] = np.nan
    duplicated = log.repeat(2, axis=0)
    when = times.repeat(2) + np.arange(5000) % 2 * np.timedelta64(seconds_later, "s")
    model = Monitor().fit(log[:2000], times=times[:2000])
    expected = model.score_samples(log[2000:], times[2000:])
    assert np.array_equal(model.score_samples(duplicated[4000:], when[4000:]), expected.repeat(2))
    duplicated_model = Monitor().fit(duplicated[:4000], times=when[:4000])
    assert duplicated_model.baseline_.charts.regressions.coefficients == pytest.approx(
        model.baseline_.charts.regressions.coefficients
    )
    duplicated[4500:] = duplicated[4500]
    when[4500:] = when[4500]  # a logger that is stuck on one line
    assert set(model.stream().extend(duplicated[4000:], when[4000:]).cause[510:]) == {"frozen"}


@pytest.mark.parametrize(
    "column",
    [
        np.arange(8000) // 360,
        np.round(59 - 35 * np.exp(-np.arange(8000) / 2000) + make_plant_log(8000, 1, 1, 0)[:, 0] / 50, 1),
    ],
    ids=["an hour meter", "a bearing that settles, to one decimal"],
)
def test_quantized_column_can_be_nonstationary(column):
    log = np.column_stack([column, make_plant_log(8000, 2)])
    model = Monitor().fit(log[:2000])
    assert model.wandering_ == [0]
    assert flag_rows(model, log[2000:4000]).mean() < 0.03


def test_noisy_nonstationary_column_can_freeze():
    log = make_plant_log(1500, 2)
    log[:, 0] = np.round(log[:, 0] / 3 + np.arange(1500) / 100)
    log[1200:, 0] = log[1200, 0]
    model = Monitor().fit(log[:1000])
    assert model.wandering_ == [0]
    assert model.alarms(log[1000:])[-1].cause == "frozen"


def test_logger_that_writes_zeros_is_not_taken_for_rounding():
    log = make_plant_log(1200, 4) * 1.2 - 60
    log[1100:] = 0
    assert flag_rows(Monitor().fit(log[:1000]), log[1000:])[110:].all()


def test_slowly_switching_column_is_stationary():
    log = make_plant_log(2600, 3)
    log[:, 0] += 20 * (np.arange(2600) // 450 % 2)
    model = Monitor().fit(log[:2000])
    new = log[2250:].copy()
    new[100:, 0] -= 10
    assert model.wandering_ == []
    assert flag_rows(model, new)[10:100].mean() < 0.1
    assert flag_rows(model, new)[100:].mean() > 0.95


class TestSwitchingPlant:
    @pytest.fixture(scope="class")
    @staticmethod
    def monitor():
        return Monitor().fit(make_waterworks_log(3000))

    @pytest.mark.parametrize("decimals", [8, 3, 2, 1])
    def test_healthy_rows_pass_however_they_are_rounded(self, monitor, decimals):
        log = make_waterworks_log(2000, seed=1)
        assert flag_rows(monitor, log.round(decimals)).mean() < 0.03
        log[1000:] = log[1000:].round(decimals)
        assert flag_rows(monitor, log).mean() < 0.03

    @pytest.mark.parametrize("decimals", [8, 2])
    def test_values_between_modes_are_detected(self, monitor, decimals):
        log = make_waterworks_log(600, seed=2)
        log[300:, 5:7] = [0.5, 17] + np.random.default_rng(0).normal(size=(300, 1)) * [0.006, 0.2]
        assert flag_rows(monitor, log.round(decimals))[300:].mean() > 0.9

    def test_idle_value_is_never_frozen(self):
        log = make_plant_log(3000, 2)
        log[:, 0] *= (np.arange(3000) % 100 < 70) & (np.arange(3000) < 2500)
        assert "frozen" not in Monitor().fit(log[:2000]).stream().extend(log[2000:]).cause

    def test_status_or_a_category_is_never_frozen(self):
        is_on = (np.arange(1500) % 40 < 25) & (np.arange(1500) < 1000)
        frame = pd.DataFrame(make_plant_log(1500, 2), columns=["heat", "flow"])
        frame = frame.assign(idle=1 - is_on, mode=np.where(is_on, "run", "stop"))
        assert "frozen" not in Monitor().fit(frame[:1000]).stream().extend(frame[1000:]).cause

    @pytest.mark.parametrize("start", [4000, 4200], ids=["running", "stopped"])
    def test_pump_does_not_hide_a_small_shift_in_another_sensor(self, start):
        is_on = np.arange(4400) % 400 < 200
        log = np.column_stack(
            [make_plant_log(4400, 3) * is_on[:, None], is_on, make_plant_log(4400, 1, 1, autocorrelation=0)]
        )
        new = log[start : start + 200] + np.array([0, 0, 0, 0, 1.5])
        assert flag_rows(Monitor().fit(log[:4000]), new)[50:].mean() > 0.9


class TestTimes:
    def test_value_may_be_wrong_for_its_hour_or_weekday(self):
        times = make_times(30, 48 * 28)
        model = Monitor().fit(make_office_log(times, 0), times=times)
        week = times[: 48 * 7]
        log = make_office_log(week, 1)
        assert model.seasonal_ == [0]
        assert flag_rows(model, log, week).mean() < 0.05
        for busy in (slice(48 + 2, 48 + 10), slice(48 * 5 + 16, 48 * 5 + 36)):  # a night, and a Saturday
            log[busy, 0] += 12
            assert flag_rows(model, log, week)[busy].all()
        with pytest.raises(ValueError, match="needs the times"):
            model.predict(log)

    @pytest.mark.parametrize("seed", range(3))
    def test_weekday_profile_requires_two_weeks(self, seed):
        times = make_times(5, 288 * 4)
        log = (
            make_plant_log(len(times), 4, seed, autocorrelation=0.95)
            + 5 * np.sin(np.arange(len(times)) / 288 * 2 * np.pi)[:, None]
        )
        days = Monitor().fit(log, times=times).baseline_.seasonal_profile.reshape(7, -1, 4)
        assert days.any()
        assert (days == days[0]).all()

    def test_time_types_give_equal_scores(self):
        times = make_times(120, 12 * 6)
        frame = pd.DataFrame(make_office_log(times, 0), columns=["power", "heat"])
        expected = Monitor().fit(frame, times=times).score_samples(frame, times)
        zoned = pd.DatetimeIndex(times, tz="Asia/Tokyo")
        for equivalent in (
            times.astype(str),
            times.tolist(),
            zoned,
            list(zoned),
            times.astype(np.int64) // 1000,
        ):
            assert np.array_equal(
                Monitor().fit(frame, times=equivalent).score_samples(frame, equivalent), expected
            )
        for table in (frame.assign(when=times), frame.set_index(times), {**frame, "when": times}):
            assert np.array_equal(Monitor().fit(table).score_samples(table), expected)

    def test_profile_follows_local_time_across_dst(self):
        zoned = pd.date_range("2026-10-05", periods=48 * 26, freq="30min", tz="Europe/Berlin")
        frame = pd.DataFrame(
            make_office_log(zoned.tz_localize(None).to_numpy(), 0), columns=["power", "heat"]
        )
        model = Monitor().fit(frame[:912].assign(when=zoned[:912]))
        new = frame[912:]
        later = zoned[912:]
        scores = model.score_samples(new.assign(when=later))
        assert np.mean(scores < model.offset_) < 0.04
        assert np.array_equal(model.score_samples(new, later.astype(str).tolist()), scores)
        stream = model.stream()
        assert [
            stream.push(*case).score for case in zip(new.to_numpy(), later, strict=True)
        ] == scores.tolist()
        assert stream.late_rows == 0
        # Before the change, another zone or Unix times can be put on the clock that it learned.
        for other in (later.tz_convert("Asia/Tokyo"), later.as_unit("s").astype(np.int64)):
            assert np.array_equal(model.score_samples(new, other)[:48], scores[:48])

    def test_unsorted_rows_are_scored_in_time_order(self):
        log = make_plant_log(600)
        times = make_times(1, 600)
        order = np.random.default_rng(0).permutation(600)
        model = Monitor().fit(log, times=times)
        assert Monitor().fit(log[order], times=times[order]).offset_ == model.offset_
        log[300:350, 0] += 9
        assert np.array_equal(
            model.score_samples(log[order], times[order]), model.score_samples(log, times)[order]
        )
        alarm = max(model.alarms(log[order], times[order]), key=lambda alarm: -alarm.score)
        assert (order[alarm.start], alarm.start_time) == (300, times[300])

    def test_no_step_is_measured_across_pause_or_clock_change(self):
        log = make_plant_log(3002, 2, autocorrelation=0.98)
        times = make_times(1, 3002)
        model = Monitor().fit(log[:3000], times=times[:3000])
        rows = [[49.3, 50.7], [50.7, 49.3]]  # the sensors are anticorrelated

        def is_second_row_flagged(minutes):
            stream = model.stream()
            stream.push(rows[0], START)
            return stream.push(rows[1], START + np.timedelta64(minutes, "m")).is_anomaly

        assert [is_second_row_flagged(minutes) for minutes in (1, 0, 600, -60)] == [True, True, False, False]

    def test_uneven_and_repeated_times_keep_the_rate(self):
        rng = np.random.default_rng(0)
        kept = np.cumsum(
            rng.choice([1, 1, 1, 2, 5, 9, 200], 6000, p=[0.3, 0.3, 0.2, 0.1, 0.06, 0.035, 0.005])
        )
        log = make_plant_log(kept[-1] + 1, 3, autocorrelation=0.9)[kept]
        times = kept // 2
        assert (
            0.002
            < flag_rows(Monitor().fit(log[:2000], times=times[:2000]), log[2000:], times[2000:]).mean()
            < 0.025
        )

    @pytest.mark.parametrize("requested", [0.5, 4])
    def test_alarms_per_day(self, requested):
        times = make_times(1, 1440 * 40)
        log = make_plant_log(len(times), 2)
        model = Monitor(alarms_per_day=requested).fit(log[: 1440 * 10], times=times[: 1440 * 10])
        assert model.expected_alarms_per_day() == pytest.approx(requested)
        assert requested / 2.5 < len(model.alarms(log[1440 * 10 :], times[1440 * 10 :])) / 30 < requested * 2


def test_runs_are_kept_apart_and_held_out_whole():
    offsets = np.random.default_rng(0).normal(0, 3, (40, 1, 3))
    runs = make_plant_log(40 * 100, 3).reshape(40, 100, 3) + offsets
    model = Monitor().fit(runs[:20].reshape(-1, 3), np.arange(2000) // 100)
    assert np.mean([flag_rows(model, run) for run in runs[20:]]) < 0.04
    interleaved = Monitor().fit(runs[:20].transpose(1, 0, 2).reshape(-1, 3), np.arange(2000) % 20)
    assert interleaved.offset_ == model.offset_


def test_missing_values_and_categories():
    rng = np.random.default_rng(0)
    log = make_plant_log(4000, 4)
    log[rng.random(log.shape) < 0.03] = np.nan
    log[np.arange(4000) % 12 > 0, 3] = np.nan  # a laboratory value
    frame = pd.DataFrame(log, columns=list("abcd")).assign(mode=rng.choice(["eco", "full"], 4000), limit=7.5)
    model = Monitor().fit(frame[:2000])
    new = frame[2000:].reset_index(drop=True)
    assert flag_rows(model, new).mean() < 0.03
    new.loc[100, "mode"] = "service"
    new.loc[300, "limit"] = 7.6
    new.loc[500] = np.nan
    new.loc[700, "mode"] = new.loc[700, "mode"].upper()
    results = model.stream().extend(new)
    assert results.is_anomaly[[100, 300, 500, 700]].tolist() == [True, True, True, False]
    assert (results.sensors[100][0], results.sensors[300][0], results.cause[500]) == ("mode", "limit", "dead")
    assert np.isfinite(results.score).all()


def test_missing_value_of_collinear_sensor_is_not_flagged():
    log = make_plant_log(1500, 3)
    log[:, 2] = log[:, 0] + log[:, 2] / 100
    model = Monitor().fit(log[:1000])
    new = log[1000:]
    new[::3, 2] = np.nan
    assert flag_rows(model, new).mean() < 0.03


@pytest.mark.parametrize("rate", [0.005, 0.03, 0.2])
def test_alarms_are_counted_as_a_stream_raises_them(monitor, rate):
    log = make_plant_log(5000, seed=5)
    other = monitor.with_reject_rate(rate)
    results = other.alarms(log)
    assert len(results) == alarms.count_alarms(other.score_samples(log), other.distribution_, rate) > 0
    is_flagged = flag_rows(other, log)
    for alarm in results:
        assert is_flagged[alarm.raised - 2 : alarm.raised + 1].all()
        assert not is_flagged[alarm.end + 1 : alarm.end + 31].any()
        assert alarm.peak == alarm.start + other.score_samples(log)[alarm.start : alarm.end + 1].argmin()


def test_stream_equals_batch_across_restarts():
    times = make_times(30, 2200) + np.where(
        np.arange(2200) > 1700, np.timedelta64(2, "D"), np.timedelta64(0, "D")
    )
    frame = pd.DataFrame(make_office_log(times, 0), columns=["power", "flow"])
    frame = frame.assign(
        heat=make_plant_log(2200, 1)[:, 0] + np.arange(2200) / 50, mode=np.resize(["on", "on", "off"], 2200)
    )
    model = Monitor().fit(frame[:1600], times=times[:1600])
    new = frame[1600:].round(1)
    times = times[1600:]
    new.loc[1650:1660, "flow"] = np.nan
    new.loc[1800:2100, "flow"] += 9
    stream = model.stream()
    pushed = []
    for index, (row, time) in enumerate(zip(new.to_dict("records"), times, strict=True)):
        pushed.append(stream.push(row if index % 2 else list(row.values()), time))
        if index % 37 == 0:
            np.savez(file := io.BytesIO(), allow_pickle=False, **stream.state())
            stream = model.stream(np.load(io.BytesIO(file.getvalue())))
    scores, p_values, is_anomaly, alarm, cause, sensors = zip(*pushed, strict=True)
    batch = model.stream().extend(new, times)
    assert list(scores) == model.score_samples(new, times).tolist()
    assert list(p_values) == model.p_values(new, times).tolist()
    assert list(is_anomaly) == flag_rows(model, new, times).tolist()
    assert [list(case) for case in (alarm, cause, sensors)] == [case.tolist() for case in batch[3:6]]
    assert {"raised", "on", "lasting change", "cleared"} <= set(alarm)


def test_stream_is_unaffected_by_refit_and_invalid_rows(monitor):
    copied = pickle.loads(pickle.dumps(monitor))
    row = make_plant_log(1)[0]
    stream = copied.stream()
    copied.fit(make_plant_log(100, 2))
    for bad in ([1, 2], [np.inf] * 5, ["a"] * 5):
        with pytest.raises(ValueError, match=r"5 values|finite|numbers"):
            stream.push(bad)
    assert stream.push(row) == monitor.stream().push(row)


def test_foreign_or_damaged_state_is_refused(monitor):
    state = monitor.stream().state()
    assert monitor.with_reject_rate(0.1).stream(state).rows == 0
    with pytest.raises(ValueError, match="not the state"):
        Monitor().fit(make_plant_log(100, 4)).stream(state)
    with pytest.raises(ValueError, match="damaged"):
        monitor.stream(state | {"slow_ring": state["slow_ring"][:, :2]})


def test_monitor_round_trips_through_file(tmp_path):
    times = make_times(30, 1100)
    frame = pd.DataFrame(make_office_log(times, 0), columns=["power", "flow"]).assign(when=times, mode="on")
    model = Monitor(alarms_per_day=0.2).fit(frame)
    inlier.save(model, tmp_path / "log.inlier")
    loaded = inlier.load(tmp_path / "log.inlier")
    assert vars(loaded).keys() == vars(model).keys()
    assert np.array_equal(loaded.p_values(frame), model.p_values(frame))
    assert loaded.stream(model.stream().state()).push(frame.iloc[0]) == model.stream().push(frame.iloc[0])


@pytest.mark.parametrize(
    "log",
    [
        np.ones((60, 2)),
        make_plant_log(50, 80),
        make_plant_log(300) * 1e80,
        make_plant_log(300) * 1e-80 - 5e-79,
    ],
)
def test_degenerate_logs_fit_and_reject_distant_row(log):
    model = Monitor().fit(log)
    assert flag_rows(model, log).mean() < 0.05
    assert flag_rows(model, np.full_like(log[:3], 1e99)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Monitor().fit(make_plant_log(49)), "at least 50 rows"),
        (lambda: Monitor(0).fit(make_plant_log(60)), "reject_rate"),
        (
            lambda: Monitor(alarms_per_day=1).fit(make_plant_log(60), times=range(60)),
            "needs times that are dates",
        ),
        (lambda: Monitor().fit(make_plant_log(60), times=[datetime.date(2026, 1, 1)] * 60), "same time"),
        (lambda: Monitor().fit(make_plant_log(60), times=[*range(59), np.nan]), "row 59"),
        (lambda: Monitor().fit(make_plant_log(60), times=["noon"] * 60), "ISO 8601"),
        (lambda: Monitor().fit(make_plant_log(60), range(60)), "single row"),
        (lambda: Monitor().fit(make_plant_log(60)).predict(make_plant_log(2), [1, 2]), "without times"),
        (
            lambda: (
                Monitor().fit(make_plant_log(60), times=make_times(1, 60)).predict(make_plant_log(2), [1, 2])
            ),
            "must be dates",
        ),
        (lambda: Monitor().fit(make_plant_log(60)).predict(make_plant_log(2, 3)), "3 features"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    with pytest.raises(NotFittedError):
        Monitor().stream()
