"""Write the example tables from two scikit-learn datasets and a synthetic log. See README.md."""

import csv
from pathlib import Path

import numpy as np
from scipy.signal import lfilter
from sklearn.datasets import load_breast_cancer, load_wine

OUTPUT_DIRECTORY = Path(__file__).parent


def write_csv(name, header, rows):
    with (OUTPUT_DIRECTORY / name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def build_rows_with_ids(data, prefix):
    """Return the header and the rows of a dataset, with a sequential id as the first column."""
    names = [name.replace(" ", "_").replace("/", "_") for name in data.feature_names]
    rows = [[f"{prefix}{i + 1:03d}", *(f"{value:g}" for value in row)] for i, row in enumerate(data.data)]
    return ["id", *names], rows


def write_biopsies(rng):
    data = load_breast_cancer()
    header, rows = build_rows_with_ids(data, "B")
    diagnosis = data.target_names[data.target]
    labeled = [[*row, label] for row, label in zip(rows, diagnosis, strict=True)]
    benign = rng.permutation(np.flatnonzero(diagnosis == "benign"))
    malignant = rng.permutation(np.flatnonzero(diagnosis == "malignant"))
    write_csv("biopsies.csv", [*header, "diagnosis"], labeled)
    write_csv("benign.csv", header, [rows[i] for i in sorted(benign[:250])])
    write_csv("confirmed.csv", header, [rows[i] for i in sorted(benign[250:277])])
    write_csv(
        "new.csv", [*header, "diagnosis"], [labeled[i] for i in sorted([*benign[277:], *malignant[:20]])]
    )


def write_wines(rng):
    data = load_wine()
    header, rows = build_rows_with_ids(data, "W")
    header.insert(1, "cultivar")

    def build_claim_row(i, cultivar):
        return [rows[i][0], "ABC"[cultivar % 3], *rows[i][1:]]

    held_out = np.sort(rng.choice(len(rows), 30, replace=False))
    enrolled = np.setdiff1d(np.arange(len(rows)), held_out)
    false_claim = rng.permutation(30) < 10
    write_csv("wines.csv", header, [build_claim_row(i, data.target[i]) for i in enrolled])
    claims = [
        [*build_claim_row(i, data.target[i] + is_false), "false" if is_false else "true"]
        for i, is_false in zip(held_out, false_claim, strict=True)
    ]
    write_csv("wine_claims.csv", [*header, "claim"], claims)


def write_pump(rng):
    """Simulate a pump with a daily load cycle and a bearing temperature trend. Days 7 to 9 have 3 faults."""
    rows = np.arange(9 * 144)
    times = np.datetime64("2026-03-02T00:00") + rows * np.timedelta64(10, "m")
    noise = lfilter([1], [1, -0.5], rng.normal(size=(4, len(rows))))
    flow = 40 + 25 * (abs(rows % 144 - 77.5) < 36) + noise[0]
    pressure = 6.5 - flow / 25 + 0.02 * noise[1]
    vibration = 2 + 0.08 * noise[2]
    bearing = 48 + rows / 200 + 0.05 * noise[3]
    state = np.full(len(rows), "ok", object)
    state[920:960] = "leak"
    state[1060:1100] = "frozen gauge"
    state[1200:1250] = "loose mount"
    pressure[state == "leak"] -= 0.15
    vibration[state == "frozen gauge"] = vibration[1059]
    vibration[state == "loose mount"] += rng.normal(0, 0.4, 50)
    header = ["time", "flow", "pressure", "vibration", "bearing"]
    log = [
        [str(time).replace("T", " "), *(f"{value:.3f}" for value in values), label]
        for time, *values, label in zip(times, flow, pressure, vibration, bearing, state, strict=True)
    ]
    write_csv("pump.csv", header, [row[:-1] for row in log[: 6 * 144]])
    write_csv("pump_later.csv", [*header, "state"], log[6 * 144 :])
    write_csv("pump_labelled.csv", [*header, "state"], log)


def write_press(rng):
    """Simulate a press with a 40 s cycle. The last third has 3 faults, all within the normal value range."""
    steps = np.arange(3600)
    times = np.datetime64("2026-03-02T08:00:00") + steps
    phase = steps % 40
    force = np.interp(phase, [0, 6, 12, 24, 28, 40], [5, 5, 80, 80, 5, 5])
    current = np.interp(phase, [0, 4, 10, 14, 26, 30, 40], [2, 2, 14, 6, 6, 2, 2])
    state = np.full(len(steps), "ok", object)
    state[2618:2628] = "early release"
    state[2964:2990] = "missed stroke"
    state[3376:3381] = "motor surge"
    force[2618:2628] = force[2624:2634].copy()
    force[state == "missed stroke"] = 5
    current[state == "motor surge"] += 4
    force += rng.normal(0, 1.0, len(steps))
    current += rng.normal(0, 0.2, len(steps))
    header = ["time", "force", "current", "state"]
    log = [
        [str(time).replace("T", " "), *(f"{value:.2f}" for value in values), label]
        for time, *values, label in zip(times, force, current, state, strict=True)
    ]
    write_csv("press.csv", header[:-1], [row[:-1] for row in log[:2400]])
    write_csv("press_later.csv", header[:-1], [row[:-1] for row in log[2400:]])
    write_csv("press_labelled.csv", header, log)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    write_biopsies(generator)
    write_wines(generator)
    write_pump(generator)
    write_press(np.random.default_rng(1))
