"""`CalibratedDetector` on detectors of scikit-learn and PyOD."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyod.models.cof import COF
from pyod.models.copod import COPOD
from pyod.models.ecod import ECOD
from sklearn.compose import make_column_transformer
from sklearn.covariance import EllipticEnvelope
from sklearn.ensemble import IsolationForest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KernelDensity, LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import OneClassSVM

import inlier
from inlier import CalibratedDetector

ROWS, NEW_ROWS = np.random.default_rng(0).normal(size=(2, 1000, 4))
OUTLIERS = NEW_ROWS[:100] + 8


@pytest.mark.parametrize(
    "estimator",
    [
        IsolationForest(n_estimators=20, random_state=0),
        ECOD(),
        LocalOutlierFactor(),
        KernelDensity(),
        make_pipeline(StandardScaler(), OneClassSVM(nu=0.2)),
        make_pipeline(StandardScaler(), ECOD()),
    ],
    ids=["forest", "ecod", "lof", "density", "scaled-svm", "scaled-ecod"],
)
def test_reject_rate_holds_and_outliers_are_rejected(estimator):
    model = CalibratedDetector(estimator, 0.1, cv=10).fit(ROWS)
    is_rejected = model.predict(NEW_ROWS) == -1
    assert 0.07 <= is_rejected.mean() <= 0.13
    assert_array_equal(model.p_values(NEW_ROWS) < 0.1, is_rejected)
    assert (model.score_samples(OUTLIERS) < model.offset_).all()
    assert model.explain([[0, 0, 9, 0]]).argmax() == 2
    assert_array_equal(pickle.loads(pickle.dumps(model)).p_values(OUTLIERS), model.p_values(OUTLIERS))


def test_fold_scores_have_the_scale_of_the_full_model():
    model = CalibratedDetector(OneClassSVM(), cv=2).fit(ROWS)  # a fold's own scores are half as large
    assert 0.03 <= np.mean(model.score_samples(NEW_ROWS) < model.offset_) <= 0.07


def test_estimator_that_cannot_score_one_row_is_named():
    with pytest.raises(ValueError, match="COF failed to score a single row"):
        CalibratedDetector(COF(n_neighbors=3)).fit(ROWS[:20])


class SubclassedECOD(ECOD):
    """Has no closed form in inlier, so its batch dependence must be detected."""


@pytest.mark.filterwarnings("ignore:Precision loss")  # SciPy's skewness of the constant column
@pytest.mark.parametrize(("cls", "mode"), [(ECOD, "tails"), (COPOD, "tails"), (SubclassedECOD, "row")])
def test_scores_equal_those_of_single_row_batches(cls, mode):
    X = np.column_stack([ROWS[:30], ROWS[:30, 0].round(), np.ones(30)])
    queries = np.vstack([X[:5], 3 * X[5:15], np.full((5, 6), 9)])
    model = CalibratedDetector(cls(), cv=2).fit(X)
    expected = [-cls().fit(X).decision_function(row[None])[0] for row in queries]
    assert model.scorer_.mode == mode
    assert_allclose(model.score_samples(queries), expected)
    assert not np.allclose(-model.estimator_.decision_function(queries), expected)


def test_scaler_is_refitted_without_each_group():
    fitted_values = []

    class RecordingScaler(StandardScaler):
        def fit(self, X, y=None):
            fitted_values.append(set(X[:, 0]))
            return super().fit(X)

    X = ROWS[:60]
    groups = np.arange(60) // 10
    CalibratedDetector(make_pipeline(RecordingScaler(), KernelDensity())).fit(X, groups=groups)
    omitted = {frozenset(set(X[:, 0]) - values) for values in fitted_values}
    assert omitted == {frozenset(X[groups == group, 0]) for group in range(7)}


def test_near_duplicates_do_not_inflate_the_reject_rate():
    X = ROWS[:150].repeat(4, axis=0) + 0.001 * NEW_ROWS[:600]
    model = CalibratedDetector(KernelDensity(bandwidth=0.2), cv=10).fit(X)
    assert model.dependence_
    assert np.mean(model.score_samples(NEW_ROWS) < model.offset_) < 0.1


def test_duplicates_reach_the_estimator_and_none_selects_its_own_threshold():
    X = np.vstack([ROWS[:50], ROWS[[0] * 30]])
    model = CalibratedDetector(OneClassSVM(tol=1e-9), None).fit(X)
    expected = OneClassSVM(tol=1e-9).fit(X).decision_function(NEW_ROWS)
    assert_allclose(model.decision_function(NEW_ROWS), expected, atol=1e-4)


@pytest.mark.parametrize("build_frame", [pd.DataFrame, pl.DataFrame])
def test_pipeline_selects_and_encodes_named_columns(build_frame):
    columns = {"load": np.where(np.arange(80) == 3, np.nan, ROWS[:80, 0]), "on": ROWS[:80, 1] > 0}
    frame = build_frame(columns | {"mode": np.where(ROWS[:80, 2] > 0, "idle", "run")})
    transformer = make_column_transformer(
        (SimpleImputer(), ["load"]),
        (StandardScaler(), ["on"]),
        (OneHotEncoder(handle_unknown="ignore"), ["mode"]),
    )
    pipeline = make_pipeline(transformer, KernelDensity(bandwidth=0.2))
    model = CalibratedDetector(pipeline, cv=3).fit(frame)
    queries = build_frame({"load": [0.0, 0.0], "on": [True, True], "mode": ["run", "other"]})
    assert_allclose(model.score_samples(queries), pipeline.fit(frame).score_samples(queries))
    assert pickle.loads(pickle.dumps(model)).predict(queries).tolist() == [1, -1]
    assert model.explain(queries)[1].argmax() == 2


def test_evaluation_uses_the_calibrated_threshold():
    X = np.vstack([ROWS[:300], OUTLIERS[:30]])
    result = inlier.evaluation.evaluate_detector(
        CalibratedDetector(ECOD(), cv=3), X, np.repeat([1, -1], [300, 30])
    )
    assert result.trials[0].calibrated
    assert result.rates.far.mean == 0
    assert result.rates.frr.mean < 0.1


def test_only_native_estimators_are_saved(tmp_path):
    path = tmp_path / "model.inlier"
    with pytest.raises(TypeError, match="EllipticEnvelope"):
        inlier.save(CalibratedDetector(EllipticEnvelope(), None).fit(ROWS[:20]), path)
    assert not path.exists()
    inlier.save(model := CalibratedDetector(inlier.AutoDetector(), cv=2).fit(ROWS[:50]), path)
    assert_array_equal(inlier.load(path).p_values(NEW_ROWS), model.p_values(NEW_ROWS))


@pytest.mark.parametrize("estimator", [LogisticRegression(), StandardScaler(), inlier.SubsequenceDetector()])
def test_other_kinds_of_estimator_are_rejected(estimator):
    with pytest.raises(TypeError, match=type(estimator).__name__):
        CalibratedDetector(estimator).fit(ROWS)
