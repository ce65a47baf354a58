import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from test_one_class_llr import compute_reference_residual

import inlier
from inlier import AutoDetector
from inlier.detectors.auto.scaling import fit_tail_scaler


def make_normal_rows(n_samples, n_features, seed=0):
    return np.random.default_rng(seed).normal(size=(n_samples, n_features))


def compute_rejection_rate(model, X):
    return np.mean(model.predict(X) == -1)


def make_machine_frame(n_samples, seed=0):
    rng = np.random.default_rng(seed)
    kind = rng.choice(["pump", "fan"], n_samples)
    return pd.DataFrame(
        {
            "kind": kind,
            "speed": np.where(kind == "pump", 900, 3000) + rng.normal(0, 50, n_samples),
            "on": rng.random(n_samples) < 0.5,
            "wear": rng.lognormal(size=n_samples),
        }
    )


def make_contaminated_rows(n_samples, fraction, seed=0):
    """Return normal rows followed by a micro-cluster of anomalies, and the anomaly mask."""
    rows = make_normal_rows(n_samples, 6, seed)
    cluster = round(fraction * n_samples)
    rows[-cluster:] = rows[-cluster:] * 0.1 + 4
    return rows, np.arange(n_samples) >= n_samples - cluster


def compute_reference_remoteness(train, row):
    offsets = (train - row)[np.linalg.norm(train - row, axis=1).argsort()[:20]]
    manhattan = np.sort(np.abs(offsets).sum(axis=1))
    return manhattan[:10].mean() / np.sqrt(np.sum(offsets**2) / 20) ** (2 / 3)


def test_score_equals_reference_formula():
    train = make_normal_rows(120, 4)
    queries = 2 * make_normal_rows(30, 4, 1)
    distances = cdist(train, train, "cityblock")
    center = np.median(train, axis=0)
    others = [np.delete(train, row, axis=0) for row in range(120)]
    radii = np.sort(distances)[:, 5]  # the row itself, then five more
    isolation_onset, reference_isolation = np.quantile(radii, [0.7, 0.9])
    reference_remoteness = np.quantile(
        list(map(compute_reference_remoteness, others, train, strict=False)), 0.9
    )

    def compute_peak(rows, row):
        return max(1, *np.abs(row - center) / np.abs(rows - center).max(axis=0))

    reference_peak = np.quantile(list(map(compute_peak, others, train, strict=False)), 0.98)
    model = AutoDetector(scale=None).fit(train)

    def compute_local_score(rows, row):
        center_distance = np.abs(row - center).sum() / np.median(np.abs(train - center).sum(axis=1))
        return (
            np.cbrt(compute_reference_residual(rows, row, 20, 0.2))
            * ((1 + center_distance) / 2) ** model.scorer_.exponents.center_distance
            * np.clip((compute_reference_remoteness(rows, row) / reference_remoteness) ** 3, 1, 1.5)
        )

    floor = np.quantile(list(map(compute_local_score, others, train, strict=True)), 0.9)

    def compute_anomaly_score(rows, row):
        local_score = compute_local_score(rows, row)
        radius = np.sort(np.abs(rows - row).sum(axis=1))[4]
        floor_weight = np.interp(radius, [isolation_onset, reference_isolation], [0, 0.75])
        return (
            local_score
            * max(1, floor / local_score) ** floor_weight
            * np.clip(radius / reference_isolation, 1, 1.5)
            * max(1, compute_peak(rows, row) / reference_peak)
        )

    assert_allclose(-model.score_samples(queries), [compute_anomaly_score(train, row) for row in queries])
    held_out = model.scorer_.score(model.scaler_.transform(train[model.neighbour_rows_]), np.arange(120))
    assert_allclose(
        -held_out, [compute_anomaly_score(others[row], train[row]) for row in model.neighbour_rows_]
    )


def test_center_distance_exponent_is_larger_for_independent_columns():
    independent = make_normal_rows(300, 8)
    dependent = independent[:, :1] + 0.1 * make_normal_rows(300, 8, 1)
    assert AutoDetector().fit(independent).scorer_.exponents.center_distance > 1.1
    assert AutoDetector().fit(dependent).scorer_.exponents.center_distance == 0


@pytest.mark.parametrize("n_samples", [40, 1200])
def test_scores_are_invariant_to_column_units(n_samples):
    rows = np.exp(make_normal_rows(n_samples + 50, 4))
    units = np.array([1e-9, 1, 1e6, 3.7])
    baseline = AutoDetector().fit(rows[50:])
    other = AutoDetector().fit(rows[50:] * units)
    assert_allclose(
        other.decision_function(rows[:50] * units), baseline.decision_function(rows[:50]), atol=1e-8
    )


def test_tail_scaler_is_monotonic_with_unit_range():
    rows = np.column_stack([np.exp(make_normal_rows(300, 1)), make_normal_rows(300, 1), np.arange(300) % 7])
    scaler = fit_tail_scaler(rows)
    assert_allclose(np.ptp(scaler.transform(rows), axis=0), 1)
    assert (np.diff(scaler.transform(np.tile(np.linspace(-99, 99, 999), (3, 1)).T), axis=0) > 0).all()


def test_rare_indicator_outweighs_frequent_indicator():
    rows = np.column_stack([make_normal_rows(400, 10), np.arange(400) % 2, np.arange(400) < 4])
    queries = np.column_stack([make_normal_rows(200, 10, 1), np.ones((200, 2))])
    model = AutoDetector().fit(rows)
    assert compute_rejection_rate(model, queries) > 0.9
    assert compute_rejection_rate(model, queries * np.append(np.ones(11), 0)) < 0.1


def test_training_outliers_do_not_mask_their_column():
    rows = make_normal_rows(300, 5)
    queries = make_normal_rows(100, 5, 1)
    rows[:3, 0] = 1e9
    queries[:, 0] = 9
    assert compute_rejection_rate(AutoDetector().fit(rows), queries) > 0.9


@pytest.mark.parametrize(("n_features", "value", "min_rate"), [(30, 5, 0.75), (100, 7, 0.95), (100, 15, 1)])
def test_single_extreme_value_is_rejected(n_features, value, min_rate):
    queries = make_normal_rows(300, n_features, 1)
    queries[np.arange(300), np.arange(300) % n_features] = value
    assert compute_rejection_rate(AutoDetector().fit(make_normal_rows(1000, n_features)), queries) >= min_rate


def test_every_extreme_value_contributes_to_explanation():
    queries = make_normal_rows(50, 30, 1)
    queries[:, :3] = 15, 14, 13
    model = AutoDetector().fit(make_normal_rows(500, 30))
    contributions = model.explain(queries)
    assert contributions.sum(axis=1) == pytest.approx(-model.score_samples(queries))
    assert (contributions[:, :3].min(axis=1) > 0.3 * contributions.max(axis=1)).all()


def test_skewed_and_indicator_columns_do_not_mask_extreme_value():
    rows = np.column_stack(
        [
            make_normal_rows(1300, 15),
            np.exp(make_normal_rows(1300, 10, 1)),
            make_normal_rows(1300, 5, 2) > 1.5,
        ]
    )
    rows[1000 + np.arange(300), np.arange(300) % 15] = 7
    assert compute_rejection_rate(AutoDetector().fit(rows[:1000]), rows[1000:]) > 0.75


def test_gap_between_clusters_is_rejected():
    rows = make_normal_rows(400, 2) + np.repeat([[-8, -8], [8, 8]], 200, axis=0)
    assert AutoDetector().fit(rows).predict([np.median(rows, axis=0), [8, 8]]).tolist() == [-1, 1]


@pytest.mark.parametrize("value", [0.1, 1e-8])
def test_constant_column_rejects_change_but_not_float32_rounding(value):
    model = AutoDetector().fit(np.column_stack([make_normal_rows(200, 10), np.full(200, value)]))
    rows = np.column_stack([np.zeros((2, 10)), [np.float32(value), 1.1 * value]])
    assert model.predict(rows).tolist() == [1, -1]


@pytest.mark.parametrize("number_format", ["%.6g", "%.3g", "%.4f", "%.2f"])
def test_rounded_constants_preserve_reject_rate(number_format):
    rows = np.column_stack([make_normal_rows(1500, 6), np.tile([-np.pi, 1 / 1875, 0.14163333], (1500, 1))])
    model = AutoDetector().fit(rows[:500])
    exported = np.char.mod(number_format, rows[500:]).astype(float)
    assert compute_rejection_rate(model, exported) == pytest.approx(
        compute_rejection_rate(model, rows[500:]), abs=0.01
    )


@pytest.mark.parametrize(
    ("constant", "changed"),
    [(10.5, 10), (1001, 1000), (2.54, 2.5), (0.004, 0), (3e-9, 0), (np.pi, 3.15), (0, 1e-4)],
)
def test_changed_constant_is_not_treated_as_rounded(constant, changed):
    rows = np.column_stack([make_normal_rows(200, 6), np.full(200, constant)])
    model = AutoDetector().fit(rows)
    rows[:, -1] = changed
    assert compute_rejection_rate(model, rows) == 1


@pytest.mark.parametrize("n_samples", [150, 1200])
def test_missing_values_preserve_reject_rate_and_detection(n_samples):
    rows = make_normal_rows(n_samples + 2000, 6)
    rows[np.random.default_rng(1).random(rows.shape) < 0.15] = np.nan
    model = AutoDetector(0.1).fit(rows[:n_samples])
    assert 0.05 < compute_rejection_rate(model, rows[n_samples:]) < 0.15
    queries = np.array([[np.nan] * 4 + [0, 0], [np.nan] * 4 + [0, 12], [np.nan] * 6])
    assert model.predict(queries).tolist() == [1, -1, -1]
    assert_allclose([model.score_samples([row])[0] for row in queries], model.score_samples(queries))
    contributions = model.explain(queries)
    assert contributions[1].argmax() == 5
    assert not contributions[np.isnan(queries)].any()


def test_all_missing_training_rows_are_ignored():
    rows = make_normal_rows(60, 3)
    queries = make_normal_rows(40, 3, 1)
    padded = AutoDetector().fit(np.vstack([np.full((9, 3), np.nan), rows]))
    assert_allclose(padded.decision_function(queries), AutoDetector().fit(rows).decision_function(queries))
    assert padded.nearest_rows(rows[:1], 1)[1] == 9
    with pytest.raises(ValueError, match="Every value is missing"):
        AutoDetector().fit(np.full((4, 2), np.nan))


def test_categories_are_scored_marginally_and_jointly():
    model = AutoDetector().fit(make_machine_frame(300))
    rows = pd.DataFrame({"kind": ["pump", "valve", "fan", None], "speed": 900.0, "on": True, "wear": 1.0})
    assert model.predict(rows).tolist() == [1, -1, -1, 1]
    contributions = model.explain(rows)
    assert contributions.shape == rows.shape
    assert contributions[1].argmax() == 0
    assert_allclose(contributions.sum(axis=1), -model.score_samples(rows))
    assert 0.02 < compute_rejection_rate(model, make_machine_frame(2000, 1)) < 0.09


def test_invalid_categorical_frame_raises():
    frame = make_machine_frame(40)
    model = AutoDetector().fit(frame)
    assert (model.n_features_in_, list(model.feature_names_in_)) == (4, list(frame))
    for invalid_table, message in (
        (frame.iloc[:, ::-1], "order"),
        (np.zeros((1, 4)), "needs a data frame"),
        (frame.assign(wear=np.inf), "Row 0, column 'wear' holds inf"),
        (frame[:0], "no rows"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(invalid_table)


def test_partial_fit_after_load_adds_categories(tmp_path):
    first = make_machine_frame(50)
    later = make_machine_frame(30, 1).assign(kind="valve")
    inlier.save(AutoDetector().fit(first), tmp_path / "model")
    updated = inlier.load(tmp_path / "model").partial_fit(later)
    both = pd.concat([first, later])
    assert_array_equal(updated.decision_function(both), AutoDetector().fit(both).decision_function(both))
    assert compute_rejection_rate(updated, make_machine_frame(100, 2).assign(kind="valve")) < 0.2


def test_contaminating_micro_cluster_is_rejected():
    train = make_contaminated_rows(1000, 0.02)[0]
    rows, is_anomaly = make_contaminated_rows(1000, 0.1, 1)
    assert compute_rejection_rate(inlier.OneClassKNN().fit(train), rows[is_anomaly]) == 0
    assert compute_rejection_rate(AutoDetector().fit(train), rows[is_anomaly]) > 0.75


def test_frequent_duplicate_is_never_excluded():
    rows, is_anomaly = make_contaminated_rows(200, 0.075)
    model = AutoDetector(contamination=0.05).fit(np.vstack([rows, np.full((100, 6), -9.0)]))
    assert_array_equal(np.sort(model.set_aside_), np.flatnonzero(is_anomaly))
    assert model.predict([[-9.0] * 6, [4.0] * 6]).tolist() == [1, -1]


@pytest.mark.parametrize("n_samples", [200, 1500])
def test_contamination_excludes_anomalies(n_samples):
    rows, is_anomaly = make_contaminated_rows(n_samples, 0.1)
    model = AutoDetector(contamination=0.1)
    assert_array_equal(model.fit_predict(rows) == -1, is_anomaly)
    assert_array_equal(np.sort(model.set_aside_), np.flatnonzero(is_anomaly))
    assert not is_anomaly[model.nearest_rows(rows)[1]].any()
    new, is_anomaly = make_contaminated_rows(3000, 0.1, 1)
    assert compute_rejection_rate(model, new[is_anomaly]) == 1
    assert 0.02 < compute_rejection_rate(model, new[~is_anomaly]) < 0.085


def test_excluded_rows_are_sorted_and_include_duplicates():
    rows = np.vstack([make_normal_rows(97, 2), [[20, 0], [0, 500], [0, 500]]])
    assert AutoDetector(contamination=0.03).fit(rows).set_aside_.tolist() == [98, 99, 97]
    assert not len(AutoDetector().fit(rows).set_aside_)


def test_partial_fit_recomputes_excluded_rows():
    rows = make_contaminated_rows(200, 0.1)[0][::-1]
    updated = AutoDetector(contamination=0.1).fit(rows[:80]).partial_fit(rows[80:])
    fresh = AutoDetector(contamination=0.1).fit(rows)
    assert_array_equal(updated.set_aside_, fresh.set_aside_)
    assert_array_equal(updated.decision_function(rows), fresh.decision_function(rows))


@pytest.mark.parametrize("n_samples", [1, 2, 3, 6, 7, 12])
def test_contamination_supports_tiny_tables(n_samples):
    assert AutoDetector(contamination=0.49).fit(make_normal_rows(n_samples, 2)).predict([[1e6, 1e6]]) == -1


@pytest.mark.parametrize(
    "setting", [{"contamination": 0.5}, {"contamination": "all"}, {"scale": "log"}, {"trim": 0.6}]
)
def test_invalid_parameter_error_names_parameter(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        AutoDetector(**setting).fit(make_normal_rows(9, 2))


def test_dominant_sample_weight_is_supported():
    weights = np.append(1e9, np.ones(399))
    model = AutoDetector().fit(make_normal_rows(400, 2), sample_weight=weights)
    assert model.predict([make_normal_rows(400, 2)[0], [30, 30]]).tolist() == [1, -1]


def test_partial_fit_sets_no_feature_names_for_integer_columns():
    frame = make_machine_frame(30).set_axis(range(4), axis=1)
    assert not hasattr(AutoDetector().fit(frame).partial_fit(frame), "feature_names_in_")


def test_first_value_in_all_missing_column_is_rejected():
    frame = pd.DataFrame(make_normal_rows(60, 2), columns=["a", "b"]).assign(code=np.nan)
    new = pd.DataFrame({"a": 0.0, "b": 0.0, "code": ["E42", None]})
    model = AutoDetector().fit(frame)
    assert model.predict(new).tolist() == [-1, 1]
    assert model.explain(new)[0].argmax() == 2
    assert AutoDetector().fit(frame.to_numpy()).predict([[0, 0, 0], [0, 0, np.nan]]).tolist() == [-1, 1]
    assert model.partial_fit(frame.assign(code="E42")).predict(new)[0] == 1


def test_categories_ignore_case_and_whitespace():
    model = AutoDetector().fit(make_machine_frame(100))
    new = make_machine_frame(20, 1)
    assert_array_equal(
        model.score_samples(new.assign(kind=" " + new["kind"].str.upper())), model.score_samples(new)
    )


def make_high_cardinality_frame(n_samples, seed):
    """Return ten columns of 100 categories, the second a function of the first."""
    codes = np.random.default_rng(seed).integers(100, size=(n_samples, 10))
    codes[:, 1] = codes[:, 0] * 37 % 100
    return (
        pd.DataFrame(codes).map("v{}x".format).add_prefix("c").assign(x=make_normal_rows(n_samples, 1, seed))
    )


def test_high_cardinality_model_file_is_small(tmp_path):
    model = AutoDetector().fit(make_high_cardinality_frame(2000, 0))
    new = make_high_cardinality_frame(600, 1)
    inlier.save(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 600_000
    assert_array_equal(inlier.load(tmp_path / "model").score_samples(new), model.score_samples(new))
    assert 0.02 < compute_rejection_rate(model, new) < 0.09
    assert compute_rejection_rate(model, new.assign(c7="new")) == 1


def test_unseen_pair_of_high_cardinality_categories_is_rejected():
    columns = ["c0", "c1", "x"]
    model = AutoDetector().fit(make_high_cardinality_frame(2000, 0)[columns])
    new = make_high_cardinality_frame(300, 1)[columns]
    assert compute_rejection_rate(model, new.assign(c1=np.roll(new["c1"], 1))) > 0.95


@pytest.mark.parametrize(("n_samples", "named"), [(150, True), (1200, False)])
def test_scores_are_invariant_to_column_order(n_samples, named):
    rows = np.random.default_rng(0).integers(1, 6, size=(n_samples + 200, 8))  # so that many distances tie
    order = [3, 7, 0, 5, 1, 6, 2, 4]
    tables = (
        [pd.DataFrame(rows).add_prefix("q").assign(q2=lambda t: t["q2"].astype("category"))]
        if named
        else [rows]
    )
    tables.append(tables[0].iloc[:, order] if named else rows[:, order])
    one, other = (AutoDetector().fit(table[200:]) for table in tables)
    assert_array_equal(one.decision_function(tables[0][:200]), other.decision_function(tables[1][:200]))
    assert_array_equal(one.explain(tables[0][:200])[:, order], other.explain(tables[1][:200]))


@pytest.mark.parametrize("n_samples", [300, 1500])
@pytest.mark.parametrize(("shift", "spread"), [(6, 1), ([10, 0, 0, 0, 0, 0], 1), (15, 3)])
def test_minor_mode_of_three_percent_is_accepted(n_samples, shift, spread):
    def make_mode_rows(size, seed):
        return make_normal_rows(size, 6, seed) * spread + shift

    rates = []
    for seed in range(3):
        small = round(0.03 * n_samples)
        model = AutoDetector().fit(
            np.vstack([make_normal_rows(n_samples - small, 6, seed), make_mode_rows(small, seed + 10)])
        )
        outliers = make_mode_rows(100, 22) - 12 * spread * np.eye(6)[5]
        rates.append(
            [
                compute_rejection_rate(model, rows)
                for rows in (make_mode_rows(300, 20), make_normal_rows(600, 6, 21), outliers)
            ]
        )
        assert not model.distrusted_clumps_
    mode_rate, majority_rate, outlier_rate = np.mean(rates, axis=0)
    assert mode_rate < 0.15
    assert 0.025 < majority_rate < 0.075
    assert outlier_rate > 0.9


def test_minor_mode_keeps_low_p_values():
    model = AutoDetector().fit(np.vstack([make_normal_rows(900, 6), make_normal_rows(100, 6, 1) + 6]))
    assert np.median(model.p_values(make_normal_rows(200, 6, 2) + 6)) < 0.35


def test_micro_clusters_are_reported():
    rows = np.vstack([make_normal_rows(1000, 6), make_normal_rows(15, 6, 1) / 3 + 5, np.full((8, 6), -6.0)])
    model = AutoDetector().fit(rows)
    assert [cluster.tolist() for cluster in model.distrusted_clumps_] == [
        [*range(1000, 1015)],
        [*range(1015, 1023)],
    ]
    assert not AutoDetector().fit(rows[:1000]).distrusted_clumps_
