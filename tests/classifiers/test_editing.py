import numpy as np
import pandas as pd
import pytest
import reference_classifiers as reference
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import EditedNearestNeighbours
from numpy.testing import assert_array_equal
from reference_classifiers import make_blobs, make_lattice
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.utils.estimator_checks import parametrize_with_checks

import inlier
from inlier import HartCondensing, KNNClassifier, WilsonEditing

X, Y = make_blobs([200, 60], 3, gap=3)

parametrize_editors = pytest.mark.parametrize("editor", [WilsonEditing, HartCondensing])


@parametrize_with_checks([WilsonEditing(), HartCondensing()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("spare_rarest", "strategy"), [(False, "all"), (True, "not minority")])
def test_wilson_matches_imbalanced_learn(spare_rarest, strategy):
    reference_editor = EditedNearestNeighbours(sampling_strategy=strategy, kind_sel="mode")
    reference_editor.fit_resample(X, Y)
    assert_array_equal(
        WilsonEditing(spare_rarest=spare_rarest).fit(X, Y).sample_indices_,
        np.sort(reference_editor.sample_indices_),
    )


@pytest.mark.parametrize("k", [1, 2, 3, 8])
def test_wilson_matches_reference_on_ties(k):
    rows, labels = make_lattice(120, 3)
    expected = np.flatnonzero(reference.predict_leave_one_out(rows, labels, k)[1] == labels)
    assert_array_equal(WilsonEditing(k).fit(rows, labels).sample_indices_, expected)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("data", [(X, Y), make_blobs([900, 300, 100, 2], 2, gap=4)])
def test_hart_keeps_a_small_consistent_subset(data, metric):
    rows, labels = data
    kept = HartCondensing(metric=metric).fit(rows, labels).sample_indices_
    distances = cdist(rows, rows[kept], metric.replace("manhattan", "cityblock"))
    assert_array_equal(labels[kept][distances.argmin(axis=1)], labels)
    assert len(kept) < 0.6 * len(rows)


@pytest.mark.parametrize("seed", range(5))
def test_hart_preserves_majority_label_of_duplicates_under_any_tie_rule(seed):
    rows, labels = make_lattice(150, seed=seed)
    kept = HartCondensing().fit(rows, labels).sample_indices_
    for row, distances in zip(rows, cdist(rows, rows[kept]), strict=True):
        majority_label = np.bincount(labels[(rows == row).all(axis=1)]).argmax()
        assert set(labels[kept][distances == distances.min()]) == {majority_label}


@parametrize_editors
@pytest.mark.parametrize("offset", [0, 1e-3], ids=["equal rows", "near rows"])
def test_misclassified_class_is_retained(editor, offset):
    assert 2 in editor().fit_resample(np.vstack([X, X, X[:3] + offset]), [*Y, *Y, 2, 2, 2])[1]


@parametrize_editors
@pytest.mark.parametrize("data", [(X, Y), make_lattice(120)])
def test_selection_is_invariant_to_row_order(editor, data):
    rows, labels = data
    one, other = (np.column_stack(editor().fit_resample(rows[::step], labels[::step])) for step in (1, -1))
    assert sorted(one.tolist()) == sorted(other.tolist())


@parametrize_editors
def test_fit_resample_preserves_values_and_container_type(editor, tmp_path):
    frame = pd.DataFrame(X * [1, 100, 1], columns=list("abc"))
    labels = pd.Series(Y).map({0: "no", 1: "yes"})
    model = editor(scale="standard")
    rows, kept_labels = model.fit_resample(frame, labels)
    pd.testing.assert_frame_equal(rows, frame.iloc[model.sample_indices_])
    pd.testing.assert_series_equal(kept_labels, labels.iloc[model.sample_indices_])
    assert_array_equal(model.fit_resample(sparse.coo_matrix(frame), Y)[0].toarray(), rows)
    inlier.save(model, tmp_path / "editor")
    assert_array_equal(inlier.load(tmp_path / "editor").sample_indices_, model.sample_indices_)


@parametrize_editors
def test_in_an_imbalanced_learn_pipeline(editor):
    expected = KNNClassifier(1).fit(*editor().fit_resample(X, Y)).predict(X + 0.1)
    assert_array_equal(make_pipeline(editor(), KNNClassifier(1)).fit(X, Y).predict(X + 0.1), expected)


def test_wilson_needs_k_other_rows():
    with pytest.raises(ValueError, match="3, but only 2 rows"):
        WilsonEditing().fit([[0], [1], [2]], [0, 1, 1])
