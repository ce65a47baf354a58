"""The `FeatureExtractor` interface, and a new input type that this module alone defines."""

import pickle
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import inlier
from inlier import _schema as s
from inlier._features.base import FeatureExtractor, FeatureRows
from inlier._features.one_hot import OneHotExtractor
from inlier._schema.archive import from_bytes, to_bytes
from inlier._schema.estimators import SCHEMA_REGISTRY
from inlier.detectors.feature_detector import FeatureDetector, register_feature_detector
from inlier.tables import ColumnOptions, fit_table


@dataclass(frozen=True)
class StrokeExtractor(FeatureExtractor):
    """One row per segment of a pen stroke, which is an array of shape (n_points, 2)."""

    is_data_dependent = False

    def transform(self, X):
        return FeatureRows.from_blocks(np.diff(stroke, axis=0) for stroke in X)

    def get_feature_names_out(self):
        return ["dx", "dy"]

    @classmethod
    def build_codec(cls):
        return s.record(cls)


class StrokeDetector(FeatureDetector):
    def _build_extractor(self):
        return StrokeExtractor()


@dataclass(frozen=True)
class MemorizingExtractor(StrokeExtractor):
    """The distance to the nearest training stroke's first point, which is 0 for every training stroke."""

    is_data_dependent = True
    points: np.ndarray | None = None

    def fit(self, X):
        return replace(self, points=np.array([stroke[0] for stroke in X]))

    def transform(self, X):
        offsets = np.array([stroke[0] for stroke in X])[:, None] - self.points
        distances = np.linalg.norm(offsets, axis=2).min(axis=1)
        return FeatureRows.from_matrix(np.column_stack([1000 * distances, [stroke[0, 0] for stroke in X]]))


class MemorizingDetector(FeatureDetector):
    def _build_extractor(self):
        return MemorizingExtractor()


def make_strokes(rng, group_count, group_size=1):
    """The segments of a stroke are nearly equal, so holding out single rows would underestimate distances."""
    velocities = rng.normal(size=(group_count, 2)).repeat(group_size, axis=0)
    return [rng.normal(velocity, 0.01, (rng.integers(5, 12), 2)).cumsum(axis=0) for velocity in velocities]


@pytest.fixture(scope="module")
def detector():
    return StrokeDetector().fit(make_strokes(np.random.default_rng(0), 60))


@pytest.fixture
def strokes():
    """A normal stroke, and a copy with a vertical jump in segment 2."""
    normal = np.arange(6)[:, None] * np.array([0.1, 0.1])
    return [normal, normal + np.outer(np.arange(6) > 2, [0, 20])]


def test_anomalous_row_is_rejected_localized_and_explained(detector, strokes):
    assert detector.predict(strokes).tolist() == [1, -1]
    assert (detector.p_values(strokes) < 0.05).tolist() == [False, True]
    assert (detector.decision_function(strokes) < 0).tolist() == [False, True]
    assert detector.score_rows(strokes)[1].argmin() == 2
    assert detector.explain(strokes)[1].argmax() == 1
    np.testing.assert_allclose(detector.explain(strokes).sum(axis=1), -detector.score_samples(strokes))


def test_scores_do_not_depend_on_the_batch(detector):
    strokes = make_strokes(np.random.default_rng(1), 70)
    expected = [detector.score_samples([stroke])[0] for stroke in strokes]
    np.testing.assert_array_equal(detector.score_samples(strokes), expected)


@pytest.mark.parametrize(
    ("detector_class", "group_size"), [(StrokeDetector, 1), (StrokeDetector, 3), (MemorizingDetector, 1)]
)
def test_reject_rate_holds_for_new_samples(detector_class, group_size):
    rates = []
    for rng in map(np.random.default_rng, range(8)):
        groups = np.arange(60).repeat(group_size) if group_size > 1 else None
        model = detector_class(0.1).fit(make_strokes(rng, 60, group_size), groups=groups)
        rates.append(np.mean(model.decision_function(make_strokes(rng, 300)) < 0))
        assert model.dependence_.n_groups == (0 if groups is None else 60)
    assert 0.06 < np.mean(rates) < 0.15


def test_threshold_moves_without_refitting(detector):
    stricter = detector.with_reject_rate(0.3)
    low, high = stricter.reject_rate_interval()
    assert stricter.offset_ > detector.offset_
    assert low < 0.3 < high
    assert stricter.row_detector_ is detector.row_detector_


def test_labeled_anomalies_are_not_learned(strokes):
    samples = [*make_strokes(np.random.default_rng(0), 60), strokes[1]]
    model = StrokeDetector().fit(samples, [1] * 60 + [-1])
    assert model.predict(strokes).tolist() == [1, -1]
    assert model.training_scores_.argmin() == 60


def test_any_detector_can_score_the_rows(strokes):
    class AutoStrokeDetector(StrokeDetector):
        def _build_row_detector(self):
            return inlier.AutoDetector()

    model = AutoStrokeDetector(cv=3).fit(make_strokes(np.random.default_rng(0), 60))
    assert model.predict(strokes).tolist() == [1, -1]


def test_saved_model_gives_identical_results(detector, strokes, tmp_path):
    with mock.patch.dict(SCHEMA_REGISTRY):
        register_feature_detector(StrokeDetector, 1, StrokeExtractor)
        inlier.save(detector, tmp_path / "strokes.inlier")
        loaded = inlier.load(tmp_path / "strokes.inlier")
    for model in loaded, pickle.loads(pickle.dumps(detector)):
        for method in "score_samples", "p_values", "predict", "explain":
            np.testing.assert_array_equal(getattr(model, method)(strokes), getattr(detector, method)(strokes))


def test_invalid_input_is_named(detector, strokes):
    with pytest.raises(ValueError, match="Sample 70 gives 0 feature rows"):
        detector.predict([*strokes * 35, np.zeros((1, 2))])
    with pytest.raises(ValueError, match="Sample 1 gives NaN"):
        detector.predict([strokes[0], np.full((3, 2), np.nan)])
    with pytest.raises(TypeError, match="sequence of samples; got a str"):
        detector.predict("stroke")
    with pytest.raises(ValueError, match="2 distinct normal samples; expected at least 3"):
        StrokeDetector().fit(strokes * 2)
    with pytest.raises(NotFittedError):
        StrokeDetector().predict(strokes)


def test_one_hot_extractor_round_trip():
    table = {"size": np.array([1.0, 2.0]), "color": np.array(["red", "blue"], object)}
    codec = OneHotExtractor.build_codec()
    extractor = from_bytes(to_bytes(OneHotExtractor().fit(table), codec), codec, "extractor")
    assert extractor.transform(table).values.tolist() == [[1, 0, 1, 0], [2, 1, 0, 0]]
    assert extractor.get_feature_names_out() == ["size", "color = blue", "color = red", "color = other"]
    assert extractor.aggregate_contributions(np.array([[1.0, 2, 3, 4]])).tolist() == [[1, 9]]


def test_table_model_shares_the_encoding_of_its_estimator():
    rng = np.random.default_rng(0)
    table = {"size": rng.normal(size=40), "color": rng.choice(["red", "blue"], 40)}
    model = fit_table(table, ColumnOptions())
    assert model.encoding is model.estimator.encoding_
