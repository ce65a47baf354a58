"""Pivoting and resampling equal a naive reference, and the wide form of the same log."""

import json
import math
import statistics
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

from inlier._io.frames import as_table
from inlier._io.table import concatenate_tables
from inlier.tables import ColumnOptions, TableError, fit_table, log_pivot, summarise, update_table
from inlier.tables.log_layout import Pivoter
from inlier.tables.log_pivot import pivot_blocks, prepare_log

pytestmark = pytest.mark.filterwarnings("ignore:Values with the quality")

START = pd.Timestamp("2026-03-02")


def pivot_naively(records, layout):
    """Return {(step time, machine): values} for records (time, machine, tag, value), by the definition."""
    rules = layout.rules
    interval = rules.interval
    result = {}
    for machine in {record[1] for record in records}:
        own_records = sorted((record for record in records if record[1] == machine), key=lambda r: r[0])
        step_times = []
        for step in sorted({(time + rules.shift) // interval * interval for time, *_ in own_records}):
            is_filled = step_times and step - step_times[-1] <= min(rules.max_ages)
            step_times += range(step_times[-1] + interval, step + 1, interval) if is_filled else [step]
        series = [[(t, v) for t, _, name, v in own_records if name == tag] for tag in layout.tags]
        for step in step_times:
            start = step - rules.shift
            row = result[step, machine] = []
            for pairs, max_age, is_averaged in zip(series, rules.max_ages, rules.is_averaged, strict=True):
                known = [(time, value) for time, value in pairs if time < start + interval]
                current = [value for time, value in known if time >= start]
                if current and is_averaged:
                    row.append(statistics.fmean([v for v in current if not math.isnan(v)] or [math.nan]))
                elif current or (known and start + interval - known[-1][0] <= max_age):
                    row.append(known[-1][1])
                else:
                    row.append(math.nan)
    return result


def make_random_records(rng):
    """Return two machines' periodic, irregular and status tags, with bad values and a pause."""
    frames = []
    for machine in ("east", "west"):
        for tag in range(rng.integers(2, 5)):
            period = rng.choice([4, 10, 30])
            gaps = (
                rng.exponential(period, 600 // period) if rng.random() < 0.4 else [period] * (600 // period)
            )
            seconds = np.cumsum(gaps) + rng.uniform(0, 10) + rng.normal(0, 0.1, len(gaps))
            values = rng.integers(0, 2, len(gaps)) if tag == 2 else rng.normal(10 * tag, 1, len(gaps))
            frame = {
                "time": START
                + pd.to_timedelta(np.round(seconds + 500 * (seconds > 300), 3), "s").round("ms"),
                "machine": machine,
                "tag": f"tag{tag}",
                "value": values,
                "quality": np.where(rng.random(len(gaps)) < 0.05, "Bad", "Good"),
            }
            frames.append(pd.DataFrame(frame))
    return pd.concat(frames, ignore_index=True).drop_duplicates(["time", "machine", "tag"])


def index_steps(table, layout):
    times = np.array(table.normalize_texts("time").tolist(), "datetime64[us]").view(np.int64).tolist()
    values = np.column_stack([table.columns[tag].numeric_values for tag in layout.tags])
    keys = list(zip(times, table.normalize_texts("machine").tolist(), strict=True))
    assert len(set(keys)) == len(keys)
    return dict(zip(keys, values.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_batch_and_stream_equal_naive_reference(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    log = make_random_records(rng)
    monkeypatch.setattr(log_pivot, "_BLOCK_RECORD_COUNT", 97)
    options = ColumnOptions(
        time="time", by="machine", resample=[None, "7s", "1min"][seed % 3], max_age=[None, "45s"][seed // 6]
    )
    table, _ = prepare_log([as_table(log.sample(frac=1, random_state=seed))], options)
    layout = table.layout
    times = log["time"].to_numpy("datetime64[us]").view(np.int64).tolist()
    values = log["value"].where(log["quality"] == "Good")
    expected = pivot_naively(list(zip(times, log["machine"], log["tag"], values, strict=True)), layout)
    actual = index_steps(table, layout)
    assert actual.keys() == expected.keys()
    assert_allclose([actual[key] for key in expected], list(expected.values()), rtol=1e-12)

    feed = as_table(log.sort_values("time"))
    parts = []
    states = {}
    for indices in np.split(np.arange(len(feed)), np.sort(rng.choice(len(feed), 25))):
        pivoter = Pivoter(layout)  # restarts before each block
        for key, state in states.items():
            pivoter.restore_state(key, json.loads(json.dumps(state)))
        parts.append(pivoter.push_table(feed[indices]))
        states = pivoter.export_states()
    assert_equal(index_steps(concatenate_tables([*parts, pivoter.close_steps("feed")]), layout), actual)


def make_wide_log(row_count, seed):
    rng = np.random.default_rng(seed)
    load = rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "time": START + pd.to_timedelta(np.arange(row_count), "min"),
            "flow": np.round(50 + 2 * load + rng.normal(size=row_count), 3),
            "heat": np.round(60 + load + rng.normal(size=row_count)),
            "setpoint": np.repeat(rng.choice([10.0, 20.0], row_count // 10), 10),
        }
    )


def melt_log(wide, export, seed):
    """Return the records of `wide`, as one kind of export would have them."""
    log = wide.melt("time", var_name="tag")
    rng = np.random.default_rng(seed)
    if export == "on change":
        return log[log.groupby("tag")["value"].diff() != 0]
    if export == "staggered":
        delays = log["tag"].map({"flow": 0, "heat": 7, "setpoint": 19}) + rng.uniform(-2, 2, len(log))
        return log.assign(time=log["time"] + pd.to_timedelta(delays, "s").dt.round("ms"))
    if export == "bad quality":
        return log.assign(quality=np.where(log["value"].isna(), 24, 192), value=log["value"].fillna(0))
    return pd.concat([log[:1], log[1:].dropna()]).sort_values("time", kind="stable")


@pytest.mark.parametrize("export", ["gaps", "bad quality", "staggered", "on change"])
def test_verdicts_equal_wide_form(export):
    train, new = make_wide_log(400, 0), make_wide_log(100, 1)
    new.loc[80:, "flow"] += 25
    if export in ("gaps", "bad quality"):
        for wide in train, new:
            wide.loc[5::17, "heat"] = np.nan
    options = ColumnOptions(time="time")
    model = fit_table(melt_log(train, export, 0), options)
    wide_model = fit_table(train, options)
    actual = model.verdicts(melt_log(new, export, 1), explain=True)
    expected = wide_model.verdicts(new, explain=True)
    assert_equal(actual | {"row": 0}, expected | {"row": 0})
    assert (actual["prediction"][80:] == "anomaly").all()
    assert_equal(model.predict(melt_log(new, export, 1)), wide_model.predict(new))
    assert_equal(model.score_samples(new), expected["score"])  # the wide form is accepted too
    later = new[:70].assign(time=new["time"] + pd.Timedelta("1D"))
    updated = update_table(model, melt_log(later, export, 2))
    assert_equal(updated.history.values, update_table(wide_model, later).history.values)


def test_resampled_wide_log_equals_pandas():
    wide = make_wide_log(900, 0).drop(range(300, 420))
    wide["wind_direction"] = (355 + np.arange(len(wide)) % 11) % 360
    wide["mode"] = np.where(wide["setpoint"] > 15, "high", "low")
    wide["state"] = np.where(wide.index == 502, "fault", "ok")
    coded = wide.assign(heat=wide["heat"].mask(wide.index % 50 == 3, -999))
    options = ColumnOptions(time="time", resample="5min", label="state", normal=("ok",))
    with pytest.warns(UserWarning, match="'-999' is taken as missing"):
        model = fit_table(coded, options)
    wide["heat"] = wide["heat"].mask(wide.index % 50 == 3)
    methods = dict.fromkeys(["flow", "heat"], "mean") | dict.fromkeys(["setpoint", "wind_direction"], "last")
    expected = wide.resample("5min", on="time").agg(methods | {"mode": "last"}).dropna()
    assert len(model.verdicts(coded.drop(columns="state"))["score"]) == len(expected)
    expected = expected.drop(START + pd.Timedelta("500min"))
    assert summarise(model)["anomalies"] == 1
    assert_equal(model.history.times, expected.index.to_numpy())
    assert model.history.values["mode"].tolist() == expected["mode"].tolist()
    for name in methods:
        assert_allclose(model.history.values[name], expected[name], rtol=1e-12)
    with pytest.raises(TableError, match="lacks 1 column that the model needs: 'flow'"):
        model.verdicts(wide.drop(columns="flow"))


@pytest.fixture(scope="module")
def slow_tag_model():
    return fit_table(make_slow_tag_log(0), ColumnOptions(time="time"))


def make_slow_tag_log(seed):
    log = make_wide_log(600, seed).drop(columns="setpoint").melt("time", var_name="tag")
    times = START + pd.to_timedelta(np.arange(0, 600, 20), "min")
    level = pd.DataFrame(
        {"time": times, "tag": "level", "value": np.random.default_rng(seed).normal(size=30)}
    )
    return pd.concat([log, level], ignore_index=True).sort_values("time", kind="stable")


def test_carried_tag_expires_and_is_reported_dead(slow_tag_model):
    log = make_slow_tag_log(1)
    log = log[(log["tag"] != "level") | (log["time"] <= START + pd.Timedelta("100min"))]
    (steps,) = pivot_blocks(slow_tag_model.layout, [as_table(log)])
    assert np.flatnonzero(~np.isnan(steps.columns["level"].numeric_values))[-1] in range(140, 151)
    verdicts = slow_tag_model.verdicts(log)
    assert set(verdicts["prediction"][200:]) == {"anomaly"}
    assert set(verdicts["sensors"][verdicts["cause"] == "dead"]) == {"level"}
    assert verdicts["cause"][-1] == "dead"


def test_slow_tag_is_not_dead_before_its_first_record(slow_tag_model):
    log = make_slow_tag_log(1)
    assert "dead" not in slow_tag_model.verdicts(log[log["time"] > START])["cause"]


def test_feed_recovers_from_future_time_and_ignores_resent_records(slow_tag_model):
    log = make_slow_tag_log(1)
    pivoter = Pivoter(slow_tag_model.layout)
    pivoter.push_table(as_table(log[:100]))
    state = pivoter.export_states()
    with pytest.warns(UserWarning, match="arrived after their time step"):
        assert not len(pivoter.push_table(as_table(log[20:90])))
    assert_equal(pivoter.export_states(), state)
    with warnings.catch_warnings(action="ignore"):
        pivoter.push_table(as_table(log[100:101].assign(time=pd.Timestamp("2062-03-02"))))
    assert len(pivoter.push_table(as_table(log[101:200]))) >= 48
