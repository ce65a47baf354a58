"""A fit depends on its `FitContext`, not on the attributes that an earlier fit left on the detector."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

import inlier
from inlier._data.samples import WarmStartCache, prepare_samples
from inlier.detectors.fitting import MIN_ROWS_TO_INHERIT, FitContext, fit_fold_scorer

ROWS = np.random.default_rng(0).normal(size=(90, 2)) + np.tile([[0, 0], [12, 0], [0, 12]], (30, 1))
OTHER_ROWS = np.random.default_rng(1).normal(size=(90, 2))


@pytest.mark.parametrize(
    "detector",
    [inlier.AutoDetector(), inlier.ClusterSVDD(), inlier.KernelEllipsoid(), inlier.MixtureDensity()],
    ids=repr,
)
def test_fold_scorer_ignores_fitted_attributes(detector):
    fold = prepare_samples(ROWS).take(np.arange(80))
    fitted = clone(detector).set_params(cv=2).fit(OTHER_ROWS)
    expected = fit_fold_scorer(detector, fold, WarmStartCache())
    assert_array_equal(fit_fold_scorer(fitted, fold, WarmStartCache()).score(ROWS), expected.score(ROWS))


@pytest.mark.parametrize(
    ("fold_size", "inherits"), [(MIN_ROWS_TO_INHERIT, True), (MIN_ROWS_TO_INHERIT - 1, False)]
)
def test_only_large_fold_inherits_component_count(fold_size, inherits):
    full_model = inlier.MixtureDensity(cv=2).fit(OTHER_ROWS)
    assert full_model.n_components_ == 1
    fold = prepare_samples(ROWS).take(np.arange(fold_size))
    scorer = inlier.MixtureDensity()._fit_scorer(fold, FitContext(is_fold=True, full_model=full_model)).scorer
    assert (len(scorer.weights) == 1) == inherits
