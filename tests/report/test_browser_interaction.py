import numpy as np
import pandas as pd
import pytest

import inlier
from inlier import AutoDetector, KNNClassifier, Monitor, OneClassKNN, OneClassSVM
from inlier.evaluation import evaluate_classifier, evaluate_detector, evaluate_monitor, evaluate_subjects
from inlier.report import write_evaluation, write_scan

MARKUP = "</script><u>'\"&amp;{{ 7*7 }} $\\x$ 温度</u>"
IDS = ["=1+1", "@SUM(A1)", "-5", 'a,"b"\nc', *(f"row {n}" for n in range(4, 240))]
Y = np.repeat([1, -1], [200, 40])
X = np.random.default_rng(0).normal(size=(240, 3)) + (Y == -1)[:, None] * 1.5


@pytest.fixture(scope="module")
def methods_report_path(tmp_path_factory):
    methods = {f"knn{k}": OneClassKNN(k) for k in (1, 3, 5)} | {"ocsvm": OneClassSVM(reject_rate=0.123)}
    results = {name: evaluate_detector(method, X, Y, repeats=2) for name, method in methods.items()}
    path = tmp_path_factory.mktemp("report") / "methods.html"
    write_evaluation(path, results, X, prevalence=0.01)
    return path


@pytest.fixture(scope="module")
def scan_report_path(tmp_path_factory):
    frame = pd.DataFrame(X, columns=["flow", "heat", "=noise"])
    frame.loc[:3, "heat"] = [40, -30, 20, -10]
    path = tmp_path_factory.mktemp("report") / "scan.html"
    write_scan(path, inlier.scan(frame), frame, ids=IDS, top=100)
    return path


def test_slider_metrics_match_evaluation_at_displayed_reject_rate(open_report, methods_report_path):
    report_page = open_report(methods_report_path)
    positions = []
    assert report_page.get_visible_texts("code") == ["reject_rate=0.05", "--reject-rate 0.05"]
    for keys in [], ["PageUp", "PageUp", "ArrowRight"], ["Home"]:
        report_page.move_slider(*keys)
        rate = float(report_page.get_visible_texts("code")[1].split()[1])
        result = evaluate_detector(OneClassKNN(1, reject_rate=rate), X, Y, repeats=2)
        cells = sum(np.bincount(2 * ~t.is_normal + ~t.accepted, minlength=4) for t in result.trials)
        assert report_page.get_counts() == list(cells)
        row = report_page.read_table("Results")[0]
        assert (row["FRR"], row["FAR"]) == (f"{result.rates.frr:.1%}", f"{result.rates.far:.1%}")
        verdicts = [row["Verdict"] for row in report_page.read_table("Most anomalous rows")]
        assert verdicts.count("Rejected") == min(25, np.sum(~result.trials[0].accepted))
        overlay_positions = (
            report_page.page.locator(selector).first.bounding_box()["x"] for selector in (".line", ".dot")
        )
        positions.append((rate, *overlay_positions))
    assert (np.diff(sorted(positions), axis=0) > 0).all()


def test_tabs_share_slider_position_and_keep_method_colors(open_report, methods_report_path):
    report_page = open_report(methods_report_path)
    report_page.move_slider("End")
    colors = []
    for name in "knn1", "knn3", "knn5", "ocsvm":
        report_page.select_tab(name)
        assert (
            report_page.get_visible_texts("code")[0] == "reject_rate=0.5"
            and name in report_page.get_visible_texts(".summary")[0]
        )
        curve = report_page.page.locator(
            "svg[aria-label='ROC curve']:visible path[style*='stroke-width: 2.4']"
        ).first
        colors.append(curve.evaluate("curve => getComputedStyle(curve).stroke"))
    swatch = "tabs => tabs.map(tab => getComputedStyle(tab, '::before').backgroundColor)"
    assert colors == report_page.page.locator("nav button").evaluate_all(swatch) and len(set(colors)) == 4


@pytest.mark.parametrize("text", ["140", "0", ""])
def test_invalid_prevalence_clears_metrics_in_every_tab(open_report, methods_report_path, text):
    report_page = open_report(methods_report_path)
    initial_readouts = report_page.get_readouts()
    report_page.page.locator(".screening input:visible").fill(text)
    for method in "knn3", "knn1":
        report_page.select_tab(method)
        assert report_page.get_visible_texts(".screening dd") == [
            "n/a"
        ] * 4 and report_page.get_visible_texts(".validation-error")
    report_page.page.locator(".screening input:visible").fill("1")
    assert report_page.get_readouts() == initial_readouts and not report_page.get_visible_texts(
        ".validation-error"
    )


def test_threshold_and_selected_tab_have_contrast_in_every_theme(open_report, methods_report_path):
    page = open_report(methods_report_path).page
    backgrounds = []

    def get_style(selector, name):
        return page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}")

    def compute_brightness(color):
        return np.mean([float(part) for part in color.partition("(")[2].rstrip(")").split(",")[:3]])

    for scheme, forced in ("light", "none"), ("dark", "none"), ("light", "active"), ("dark", "active"):
        page.emulate_media(color_scheme=scheme, forced_colors=forced)
        backgrounds.append(compute_brightness(get_style(".card", "backgroundColor")))
        for foreground in (
            get_style(".line", "stroke"),
            get_style("svg text", "fill"),
            get_style("code", "color"),
        ):
            assert abs(compute_brightness(foreground) - backgrounds[-1]) > 130
        assert get_style("[aria-pressed=true]", "borderWidth") != get_style(
            "[aria-pressed=false]", "borderWidth"
        )
    assert np.greater(backgrounds, 128).tolist() == [True, False, True, False]
    page.emulate_media(media="print", forced_colors="none")
    assert (
        compute_brightness(get_style("code", "color")) == 0
        and compute_brightness(get_style(".card", "backgroundColor")) == 255
    )


def test_table_sorts_filters_and_updates_with_slider(open_report, scan_report_path):
    report_page = open_report(scan_report_path)
    card = report_page.get_card("Most anomalous rows")
    first = report_page.read_table("Most anomalous rows")[0]
    assert (first["Row"], first["Verdict"]) == ("=1+1", "Flagged")
    assert first["Why"].startswith("heat = 40 (normal ")
    card.get_by_role("button", name="Score").click()
    scores = [float(row["Score"].replace(",", "")) for row in report_page.read_table("Most anomalous rows")]
    assert scores == sorted(scores, reverse=True) and len(scores) == 100
    card.get_by_role("searchbox").fill("FLAGGED")
    assert len(report_page.read_table("Most anomalous rows")) == report_page.get_counts()[1] == 12
    report_page.move_slider("End")
    assert len(report_page.read_table("Most anomalous rows")) == 100
    assert "20 flagged rows are not listed; --top 120 lists all" in card.inner_text()


def test_csv_export_escapes_formulas(open_report, scan_report_path):
    report_page = open_report(scan_report_path)
    rows = report_page.download_csv("Most anomalous rows")
    assert [row["Row"] for row in rows[:4]] == ["'=1+1", "'@SUM(A1)", "-5", 'a,"b"\nc']
    assert len(rows) == 100 and all(float(row["Score"]) < 0 for row in rows)
    assert any(row["Why"].startswith("'=noise") for row in rows)
    assert {(row["Method"], row["Threshold value"]) for row in rows} == {("AutoDetector", 0.05)}
    assert all((row["p-value"] < 0.05) == (row["Verdict"] == "Flagged") for row in rows)


def test_csv_has_numeric_cells_and_the_threshold_of_each_method(open_report, tmp_path):
    detectors = {"=knn": OneClassKNN(reject_rate=0.5), "ratio": OneClassKNN(ratio=1.0)}
    results = {name: evaluate_detector(detector, X, Y, repeats=2) for name, detector in detectors.items()}
    write_evaluation(tmp_path / "page.html", results, X)
    report_page = open_report(tmp_path / "page.html")
    records = report_page.download_csv("Results")
    assert [(row["Method"], row["Threshold parameter"], row["Threshold value"]) for row in records] == [
        ("'=knn", "reject_rate", 0.5),
        ("ratio", "own", ""),
    ]
    for row, result in zip(records, results.values(), strict=True):
        for column, spread in ("FRR", result.rates.frr), ("ROC AUC", result.rates.roc_auc):
            assert (row[column], row[f"{column} SD"]) == pytest.approx((spread.mean, spread.std), abs=5.1e-4)
    report_page.move_slider("Home", "ArrowRight")  # the first stop is each method's own threshold
    assert {row["Threshold value"] for row in report_page.download_csv("Most anomalous rows")} == {0.001}
    report_page.get_card("Results").get_by_role("button", name="Method").dblclick()  # descending order
    records = report_page.download_csv("Results")
    assert [(row["Method"], row["Threshold value"]) for row in records] == [("ratio", ""), ("'=knn", 0.001)]


def test_results_fit_a_narrow_viewport(open_report, methods_report_path):
    report_page = open_report(methods_report_path)
    report_page.page.set_viewport_size({"width": 390, "height": 800})
    assert (
        report_page.get_card("Results")
        .locator(".scroll")
        .evaluate("node => node.scrollWidth <= node.clientWidth")
    )


def test_overflowing_table_shows_a_scroll_hint(open_report, tmp_path):
    labels = [f"category{index % 8}" for index in range(len(X))]
    write_evaluation(tmp_path / "page.html", evaluate_classifier(KNNClassifier(), X, labels), X)
    report_page = open_report(tmp_path / "page.html")
    for width, state in (390, "visible"), (1200, "hidden"):
        report_page.page.set_viewport_size({"width": width, "height": 800})
        report_page.get_card("Confusion matrix").locator(".scroll-hint").wait_for(state=state)
        assert (
            report_page.get_card("Results")
            .locator(".scroll")
            .evaluate("node => node.scrollWidth <= node.clientWidth")
        )


def test_long_table_is_paginated(open_report, tmp_path):
    rows = np.random.default_rng(0).normal(size=(2000, 2))
    write_scan(tmp_path / "page.html", inlier.scan(rows, OneClassKNN()), rows, top=1500)
    report_page = open_report(tmp_path / "page.html")
    assert report_page.get_visible_texts(".paging span") == ["Showing 200 of 1,500 rows."]
    for _ in range(3):
        report_page.page.get_by_role("button", name="Show more").click()
    assert report_page.read_table("Most anomalous rows")[-1][
        "Rank"
    ] == "1,500" and not report_page.get_visible_texts(".more")


def test_page_down_accounts_for_sticky_slider(open_report, scan_report_path):
    page = open_report(scan_report_path).page
    page.emulate_media(reduced_motion="reduce")
    page.evaluate("addEventListener('scrollend', () => document.body.dataset.scrolled = scrollY)")
    page.keyboard.press("PageDown")
    scroll_offset = float(page.wait_for_selector("[data-scrolled]").get_attribute("data-scrolled"))
    box = page.locator(".slider").bounding_box()
    assert box["y"] == 0 and 300 < scroll_offset <= page.viewport_size["height"] - box["height"] - 40


@pytest.mark.parametrize("task", ["subjects", "classifier", "scan", "log"])
def test_user_text_is_escaped_and_fits_mobile_and_print_widths(open_report, tmp_path, task):
    names = np.array([f"{MARKUP}\x01{index}" for index in np.arange(240) % 2], object)
    frame = pd.DataFrame({MARKUP: X[:, 0], "kind": names})
    path = tmp_path / "page.html"
    options = {"title": MARKUP, "ids": names}
    if task == "scan":
        write_scan(path, inlier.scan(frame), frame, **options)
    elif task == "subjects":
        result = evaluate_subjects(AutoDetector(), frame, names, order=names, train_first=60)
        write_evaluation(path, {MARKUP: result}, frame, **options)
    elif task == "log":
        frame[MARKUP] += 9 * (Y == -1)
        write_evaluation(path, evaluate_monitor(Monitor(), frame, Y == -1, machines=names), frame, **options)
    else:
        write_evaluation(path, {MARKUP: evaluate_classifier(KNNClassifier(), X, names)}, X, **options)
    page = open_report(path).page
    assert page.title() == page.inner_text("h1") == MARKUP
    assert page.locator("u").count() == 0 and page.locator("script").count() == 1
    assert sum(MARKUP in cell for cell in page.locator("td").all_text_contents()) >= 5
    for media, width in ("screen", 390), ("print", 688):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        edges = page.locator("td.w").evaluate_all("cells => cells.map(c => c.getBoundingClientRect().right)")
        assert all(edge <= width for edge in edges)
