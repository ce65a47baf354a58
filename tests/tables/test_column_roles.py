"""Column role inference."""

import numpy as np
import pytest

from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions, TableError
from inlier.tables.column_roles import assign_roles

ROW_COUNT = 60
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=ROW_COUNT)
ROWS = np.arange(ROW_COUNT)


def infer_roles(columns, **options):
    table = as_table({"noise": NOISE[: len(next(iter(columns.values())))], **columns})
    return assign_roles(table, ColumnOptions(**options))


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("age", RNG.integers(20, 80, ROW_COUNT), "number"),
        ("age", np.sort(RNG.integers(20, 80, ROW_COUNT)), "number"),
        ("grade", np.sort(RNG.integers(1, 5, ROW_COUNT)), "number"),
        ("heat", np.sort(NOISE), "number"),
        ("pump_on", RNG.integers(0, 2, ROW_COUNT), "number"),
        ("setpoint", np.full(ROW_COUNT, 1), "number"),
        ("refractive_index", NOISE + 2, "number"),
        ("air_quality_index", RNG.integers(0, 300, ROW_COUNT), "number"),
        ("response_time", RNG.integers(100, 900, ROW_COUNT), "number"),
        ("y", NOISE, "number"),
        ("shift", RNG.choice(["day", "night", "none"], ROW_COUNT), "category"),
        ("status", RNG.choice(["idle", "busy"], ROW_COUNT), "category"),
        ("PatientID", RNG.permutation(9000)[:ROW_COUNT], "id"),
        ("x", [f"P-{i}" for i in ROWS], "id"),
        ("x", [f"{i:05d}" for i in RNG.permutation(9000)[:ROW_COUNT]], "id"),
        ("user", RNG.integers(1, 9, ROW_COUNT), "identifier"),
        ("machine_id", RNG.integers(1, 4, ROW_COUNT), "identifier"),
        ("x", [f"2024-01-{i % 28 + 1:02d}" for i in ROWS], "date"),
        ("x", [f"{i % 28 + 1}.01.2024 08:15" for i in ROWS], "date"),
        ("x", [f"{i % 28 + 1} Jan 2024" for i in ROWS], "date"),
        ("x", [f"03/{i % 7 + 1:02d}" for i in ROWS], "date"),
        ("x", [f"{i % 28 + 1:02d}/11" for i in ROWS], "date"),
        ("x", [f"{i % 7 + 10}.3." for i in ROWS], "date"),
        ("start_date", RNG.integers(45000, 45300, ROW_COUNT), "date"),
        ("time", np.cumsum(RNG.random(ROW_COUNT)), "date"),
        ("x", [f"checked by shift {i} today" for i in ROWS], "text"),
        ("comment", RNG.choice(["", "oiled"], ROW_COUNT), "text"),
        ("x", ROWS + 1, "counter"),
        ("rep", ROWS % 15, "counter"),
        ("x", RNG.permutation(ROW_COUNT), "counter"),
        ("sample", np.cumsum(RNG.integers(1, 9, ROW_COUNT)), "counter"),
        ("session", RNG.permutation(ROWS % 4 + 1), "counter"),
        ("x", [""] * ROW_COUNT, "blank"),
        ("Class", RNG.integers(0, 2, ROW_COUNT), "label-like"),
        ("is_fraud", np.zeros(ROW_COUNT), "label-like"),
        ("x", RNG.choice(["ok", "Fault"], ROW_COUNT), "label-like"),
        ("Status", RNG.choice(["run", "idle", "ALARM"], ROW_COUNT), "label-like"),
        ("group", RNG.choice(["healthy", "hypothyroid"], ROW_COUNT), "label-like"),
        ("Primary diagnosis", RNG.choice(["E03", "Z00"], ROW_COUNT), "label-like"),
        ("Run hours", (1000 + ROWS / 60).round(2), "counter"),
        ("Energy (kWh)", np.cumsum(RNG.random(ROW_COUNT) * (ROWS % 10 > 2)), "counter"),
        ("Energy (kWh)", RNG.random(ROW_COUNT), "number"),
        ("total cholesterol", np.sort(5 + NOISE), "number"),
        ("platelets", np.sort(250_000 + 50_000 * NOISE).round(), "number"),
        ("temperature", [20, 21, 22, 23, 24], "number"),
        ("x", [1, 2, 3, 4, 5], "counter"),
        ("doses per day", RNG.permutation(ROWS % 3 + 1), "number"),
        ("Patient", [f"P{i}" for i in ROWS // 5], "identifier"),
        ("device", RNG.choice(["phone", "laptop"], ROW_COUNT), "category"),
        ("Name", ["a", "b", "c"], "id"),
        # A name alone drops nothing.
        ("Id", (480 + 35 * NOISE).round(), "number"),
        ("Id", RNG.integers(400, 460, ROW_COUNT), "number"),
        ("pipe_ID", (50 + 3 * NOISE).round(), "number"),
        ("user", (35 + 4 * NOISE).round(), "number"),
        ("NO", RNG.permutation(5000)[:ROW_COUNT], "number"),
        ("%", RNG.integers(40, 60, ROW_COUNT), "number"),
        ("ts_bytes", (50_000 + 900 * NOISE).round(), "number"),
        ("bytes_to_date", (50_000 + 900 * NOISE).round(), "number"),
        ("response_time", (1.2e9 + 1e7 * NOISE).round(), "number"),
        ("response_time", np.sort(300 + 50 * NOISE), "number"),
        ("fault", np.zeros(ROW_COUNT), "number"),
        ("result", ["ok"] * ROW_COUNT, "category"),
        ("state", ROWS // 7 % 2, "number"),
        ("Status", ROWS % 9 // 8, "number"),
        # Nor does an order that a measurement can have.
        ("age", np.sort(RNG.permutation(60)[:20]) + 20, "number"),
        ("age", ROWS // 2 + 20, "number"),
        ("rpm", 1000 + 50 * ROWS, "number"),
        ("rpm", np.linspace(1000, 1400, ROW_COUNT).round(), "number"),
        ("gear", ROWS % 6 + 1, "number"),
        ("x", np.r_[1:26, 1:36], "counter"),
        ("x", np.delete(np.arange(5000, 5070), np.arange(3, 70, 7)), "counter"),
        ("id", RNG.permutation(90_000)[:ROW_COUNT] + 10_000, "id"),
        ("No", 3 * ROWS + 7, "id"),
        ("subject", 100 + ROWS // 6, "identifier"),
        ("patient", RNG.permutation(np.repeat(RNG.permutation(900)[:20], 3)), "identifier"),
        ("__index_level_0__", RNG.permutation(9000)[:ROW_COUNT], "id"),
        ("comment", [""] * ROW_COUNT, "empty"),
        ("x", [f"{i % 3 + 1}_{i % 4 + 10}" for i in ROWS], "category"),
        ("bp", [f"{120 + i % 17}/{80 - i % 9}" for i in ROWS], "pair"),
        ("x", [f"{i + 100}/2024" for i in ROWS], "id"),
        ("duration", [f"00:{13 + i * 7 % 3}:{i * 17 % 60:02d}" for i in ROWS], "duration"),
        ("wait", [f"{i * 7 % 50} min" for i in ROWS], "duration"),
        ("x", [f"08:{i:02d}:00" for i in ROWS], "date"),
        ("Time", [f"{i * 7 % 24:02d}:15" for i in ROWS], "date"),
        ("x", [f"{1_740_000_000 + 30 * (i // 3)}:250000000" for i in ROWS], "date"),
        ("x", [f"D{100 + i // 3}-{7000 + i // 3}" for i in ROWS], "date"),
        ("x", [f"{2020 + i % 3}Q{i % 4 + 1}" for i in ROWS], "date"),
        ("x", 1_740_000_000 + 30 * ROWS, "date"),
        ("x", 20_240_101 + ROWS % 28, "date"),
        ("term", RNG.choice(["3 days", "1 week", "2 days", "longer"], ROW_COUNT), "category"),
        ("seat", [f"{i % 7 + 1}{'ABC'[i % 3]}" for i in ROWS], "category"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_role_is_inferred_from_name_and_values(name, cells, role):
    assert infer_roles({name: cells})[name] == role


def test_status_is_excluded_only_if_it_duplicates_the_label():
    result = infer_roles({"kind": ROWS % 5 // 4, "state": ROWS % 5 // 4, "status": ROWS % 2}, label="kind")
    assert (result["state"], result["status"]) == ("label-like", "number")


def test_counters_that_restart_within_interleaved_subjects():
    result = infer_roles({"who": ROWS % 4, "rep": ROWS // 4 % 5, "b": ROWS // 20}, by="who")
    assert (result["rep"], result["b"]) == ("counter", "counter")


def test_cyclic_column_is_a_feature_and_its_outer_counter_is_not():
    result = infer_roles({"gear": ROWS % 6 + 1, "x": ROWS // 6 + 40})
    assert (result["gear"], result["x"]) == ("number", "counter")


def test_group_and_time_are_not_features():
    result = infer_roles({"a": ROWS % 7, "b": NOISE}, group="a", time="b")
    assert (result["a"], result["b"]) == ("group", "time")


def test_constant_session_index_is_a_counter():
    result = infer_roles(
        {"who": ROWS // 15, "sessionIndex": np.ones(ROW_COUNT), "rep": ROWS % 15 + 1}, by="who"
    )
    assert (result["sessionIndex"], result["rep"]) == ("counter", "counter")


def test_only_duplicates_of_the_label_are_label_like():
    is_ill = ROWS < 15
    columns = {
        "stroke": is_ill.astype(int),
        "ECG": np.where(ROWS % 4 == 0, "abnormal", "normal"),
        "heart_disease": (ROWS % 5 == 0).astype(int),
        "result": np.where(is_ill, "positive", "negative"),
        "kidney failure": (ROWS < 5).astype(int),
    }
    result = infer_roles(columns, label="stroke")
    assert [result[name] for name in columns] == ["label", "category", "number", "label-like", "label-like"]


def test_explicit_roles_override_inference():
    columns = {"rep": ROWS, "zone": ROWS % 7 * 10, "Heat": NOISE, "day": ["2024-01-02"] * ROW_COUNT}
    result = infer_roles(columns, use=("REP,day",), category=("zone",), ignore=("heat",))
    assert result == {
        "noise": "number",
        "rep": "number",
        "zone": "category",
        "Heat": "ignored",
        "day": "days",
    }


def test_single_text_cell_in_numeric_column_raises():
    cells = RNG.integers(0, 3, ROW_COUNT).astype(object)
    cells[41] = "l"
    with pytest.raises(TableError, match=r"row 42, column 'x': 'l' is not a number.*--category"):
        infer_roles({"x": cells})


def test_majority_text_token_in_numeric_column_raises():
    with pytest.raises(TableError, match="row 21, column 'x': 'not done' is not a number"):
        infer_roles({"x": [*NOISE[:20], *["not done"] * 40]})


def test_unknown_or_conflicting_options_raise():
    with pytest.raises(TableError, match=r"no column 'nois' for --ignore. Did you mean 'noise'"):
        infer_roles({"x": NOISE}, ignore=("nois",))
    with pytest.raises(TableError, match="both --label and --use"):
        infer_roles({"x": NOISE}, label="x", use=("x",))


def test_too_many_categories_raise():
    with pytest.raises(TableError, match="10,001 categories; the limit is 10,000"):
        assign_roles(as_table({"x": np.arange(10_001)}), ColumnOptions(category=("x",)))
