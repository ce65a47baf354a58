"""Selection of the date column that orders the training rows."""

import numpy as np
import rejection_rates

from inlier._io.frames import as_table
from inlier._io.options import ColumnOptions
from inlier.tables.columns import ColumnSchema
from inlier.tables.samples import read_training_samples

RNG = np.random.default_rng(0)
LOG = rejection_rates.draw_autoregressive(RNG, 300, 5, 0.9)
DAYS = (np.datetime64("2020-01-01") + np.arange(300)).astype(str).astype(object)


def read_first_sensor(rows, dates):
    table = as_table({"date": dates} | {f"s{i}": column for i, column in enumerate(rows.T)})
    return (
        read_training_samples(table, ColumnSchema.from_table(table, ColumnOptions()), ())[0]
        .values["s0"]
        .tolist()
    )


def test_unrelated_date_does_not_reorder_a_series():
    assert read_first_sensor(LOG, RNG.permutation(DAYS)) == LOG[:, 0].tolist()


def test_missing_date_does_not_prevent_sorting():
    order = RNG.permutation(300)
    result = read_first_sensor(LOG[order], np.where(order == 7, "", DAYS[order]))
    result.remove(LOG[7, 0])
    assert result == np.delete(LOG[:, 0], 7).tolist()


def test_a_date_and_a_time_of_day_order_the_rows_together():
    times = (np.datetime64("2020-01-01T20:00") + 17 * np.arange(300)).astype(str)
    order = RNG.permutation(300)
    dates, _, clocks = np.strings.partition(times[order], "T")
    table = as_table({"Date": dates, "Time": clocks, "s0": LOG[order, 0]})
    result = read_training_samples(table, ColumnSchema.from_table(table, ColumnOptions()), ())[0]
    assert result.values["s0"].tolist() == LOG[:, 0].tolist()
