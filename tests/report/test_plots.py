import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from sklearn import metrics
from sklearn.decomposition import PCA, KernelPCA
from sklearn.preprocessing import scale

from inlier import AutoDetector, EnhancedOneClassSVM, KNNClassifier, Monitor, OneClassKNN, OneClassSVM, plots
from inlier.evaluation import evaluate_detector, evaluate_monitor

RNG = np.random.default_rng(0)
Y = np.repeat([1, -1], [200, 50])
X = RNG.normal(size=(250, 4)) + (Y == -1)[:, None] * 2
SCORES = -np.linalg.norm(X, axis=1)


@pytest.fixture
def ax():
    figure = Figure((3, 2))
    yield figure.add_subplot()
    figure.draw_without_rendering()


def get_scatter_points(ax):
    return np.vstack([collection.get_offsets() for collection in ax.collections])


@pytest.mark.parametrize(
    "scores", [SCORES, -np.exp(-3 * SCORES), np.append(SCORES[1:], -np.inf), np.ones(250), 1e9 + SCORES]
)
def test_histograms_include_every_row_with_extreme_scores(ax, scores):
    plots.score_distributions(scores, Y, threshold=float(np.median(scores)), ax=ax)
    assert [patch.get_data().values.sum() for patch in ax.patches] == pytest.approx([1, 1])
    assert np.ptp(scores) == 0 or ax.patches[0].get_data().values.max() < 0.5


def test_downsampled_roc_curve_preserves_auc(ax):
    y = np.repeat([1, -1], 20_000)
    scores = RNG.normal(size=len(y)) + y
    x, recall = plots.roc_curve(y, scores, ax=ax).lines[-1].get_data()
    assert len(x) < 2000 and np.trapezoid(recall, x) == pytest.approx(
        metrics.roc_auc_score(y, scores), abs=1e-3
    )


def test_error_curves_match_empirical_rates(ax):
    (thresholds, frr), (_, far) = (line.get_data() for line in plots.error_rates(Y, SCORES, ax=ax).lines)
    np.testing.assert_allclose(frr, (SCORES[:200, None] < thresholds).mean(axis=0))
    np.testing.assert_allclose(far, (SCORES[200:, None] >= thresholds).mean(axis=0), atol=1e-12)


def test_periods_are_drawn_in_order(ax):
    result = evaluate_detector(OneClassKNN(), X, Y, order=np.arange(250) % 5, train_first=40)
    plots.rates_by_period(result, ax=ax)
    assert list(ax.lines[0].get_ydata()) == [period.frr for period in result.periods]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["1", "2", "3", "4"]


def test_projection_is_pca_of_standardized_columns(ax):
    plots.projection(X * [1, 10, 100, 1000], Y, ax=ax)
    np.testing.assert_allclose(
        pdist(get_scatter_points(ax)), pdist(PCA(2).fit_transform(scale(X))), atol=1e-6
    )


def test_projection_uses_kernel_of_detector(ax):
    plots.projection(X, model=OneClassSVM(gamma=0.3).fit(X), ax=ax)
    expected = KernelPCA(2, kernel="rbf", gamma=0.3).fit_transform(X)
    np.testing.assert_allclose(pdist(get_scatter_points(ax)), pdist(expected), atol=1e-6)


@pytest.mark.parametrize("has_model", [False, True])
def test_projection_is_robust_to_missing_values_categories_and_outliers(ax, has_model):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(kind=["x", "y"] * 125, empty=np.nan)
    frame.loc[0, "a"] = 1e12
    frame.loc[1, "b"] = np.nan
    plots.projection(frame, model=AutoDetector().fit(frame[2:]) if has_model else None, ax=ax)
    assert np.abs(np.corrcoef(Y, get_scatter_points(ax).T)[0, 1:]).max() > 0.6


def test_projection_keeps_rare_class_and_escapes_labels(ax):
    labels = np.repeat(["_common", r"$\rare$"], [10_000, 7])
    plots.projection(RNG.normal(size=(len(labels), 1)), labels, ax=ax)
    assert [len(collection.get_offsets()) for collection in ax.collections] == [1500, 7]
    assert len(ax.get_legend().get_texts()) == 2


def test_boundary_is_zero_level_of_decision_function(ax):
    frame = pd.DataFrame(X[:200, :2], columns=["height", "width"])
    model = OneClassSVM().fit(frame)
    line = plots.decision_boundary(model, frame, ax=ax).collections[1].get_paths()[0].vertices
    assert np.abs(model.decision_function(pd.DataFrame(line, columns=frame.columns))).max() < 1e-3
    assert ax.get_xlabel() == "height"
    with pytest.raises(ValueError, match="two columns"):
        plots.decision_boundary(model, X, ax=ax)


def test_queries_have_color_of_predicted_class(ax):
    names = np.where(Y == 1, "near", "far")
    plots.labelled_points(KNNClassifier().fit(X[:, :2], names), X[:, :2], names, [[-1, -1], [4, 4]], ax=ax)
    far, near, queries = (collection.get_facecolor()[:, :3].tolist() for collection in ax.collections[1:])
    assert queries == near + far


def test_ward_knee_marks_selected_cluster_count(ax):
    blobs = X[:180] + np.eye(4)[np.arange(180) % 4] * 30
    curve, selected_line = plots.ward_knee(EnhancedOneClassSVM().fit(blobs), ax=ax).lines
    heights = dict(zip(*curve.get_data(), strict=True))
    assert selected_line.get_xdata()[0] == 4 and heights[4] > 5 * heights[5]
    with pytest.raises(ValueError, match="EnhancedOneClassSVM"):
        plots.ward_knee(OneClassKNN(), ax=ax)


def test_period_labels_show_full_date(ax):
    times = np.datetime64("2024-01-01T00:00", "us") + np.arange(250) * np.timedelta64(90, "m")
    plots.rates_by_period(evaluate_detector(OneClassKNN(), X, Y, order=times, train_first=101), ax=ax)
    assert (ax.get_xlabel(), ax.get_xticklabels()[0].get_text()) == (
        "Start of the period (date)",
        "2024-01-07 07:30",
    )


def test_score_over_time_keeps_minimum_and_formats_unix_times(ax):
    log = np.random.default_rng(0).normal(size=(6000, 2))
    log[4000:4020, 0] += 30
    (trace,) = evaluate_monitor(Monitor(), log, times=1_704_067_200 + 60 * np.arange(6000)).traces
    plotted_scores = plots.score_over_time(trace, ax=ax).lines[0].get_ydata()
    assert len(plotted_scores) <= 1200 and plotted_scores.min() == trace.scores.min()
    assert len(ax.patches) == len(trace.alarms) > 0
    labels = [label.get_text() for label in ax.get_xticklabels() if label.get_text()]
    assert len(labels) > 1 and all(label.startswith("2024-01-0") for label in labels)


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize(
    "label", ["\N{SCRIPT SMALL G}", "温度"], ids=["in matplotlib's own fonts", "Chinese"]
)
def test_label_gets_fallback_font_for_missing_glyphs(ax, label):
    if label == "温度" and not any("CJK" in font.name for font in font_manager.fontManager.ttflist):
        pytest.skip("no CJK font is installed")
    plots.projection(X, np.where(Y == 1, label, "other"), ax=ax)
    frame = pd.DataFrame(X[:, :2], columns=[label, "b"])
    plots.decision_boundary(OneClassKNN().fit(frame), frame, resolution=5, ax=ax)
    assert len(ax.xaxis.label.get_fontfamily()) == 2
