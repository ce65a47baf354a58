"""AutoDetector with the anomalies left in its training rows, and on a table with rare categories."""

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import MinMaxScaler

import inlier
from benchmarks.harness import print_header, print_row, print_target
from benchmarks.one_class_tasks import iter_datasets
from inlier.tables import Recipe, fit_table
from inlier.tables.detector_model import is_contamination_notable

MAX_ROWS = 10_000
DETECTOR_SETTINGS = {"default": {}, "trim=0.2": {"trim": 0.2}, "auto": {"contamination": "auto"}}
AUC_COLUMNS = (*DETECTOR_SETTINGS, "20-NN", "Isolation forest")
RATE_COLUMNS = ("false rejections, default", "false rejections, auto", "estimate", "reported")
FLOODS = ("neptune", "smurf")


def evaluate_split(train, test, is_anomaly):
    """Return `AUC_COLUMNS` and `RATE_COLUMNS`, in percent."""
    models = {name: inlier.AutoDetector(**values).fit(train) for name, values in DETECTOR_SETTINGS.items()}
    scores = {name: -model.decision_function(test) for name, model in models.items()}
    scaler = MinMaxScaler().fit(train)
    index = NearestNeighbors(n_neighbors=20).fit(scaler.transform(train))
    scores["20-NN"] = index.kneighbors(scaler.transform(test))[0][:, -1]
    scores["Isolation forest"] = -IsolationForest(random_state=0).fit(train).score_samples(test)
    return 100 * np.array(
        [
            *(roc_auc_score(is_anomaly, scores[name]) for name in AUC_COLUMNS),
            *(np.mean(scores[name][~is_anomaly] > 0) for name in ("default", "auto")),
            models["auto"].estimate_contamination(),
            is_contamination_notable(models["default"].estimate_contamination(), len(train)),
        ]
    )


def compare_on_directory(settings, directory, is_contaminated):
    """Train on a stratified 70% of each dataset, or on its normal rows. Return each column's mean."""
    columns = (*AUC_COLUMNS, *RATE_COLUMNS)
    print_header(f"{directory}, {'contaminated' if is_contaminated else 'clean'}", *columns)
    table = []
    for name, X, y in iter_datasets(settings, directory):
        trials = []
        for seed in range(1 if settings.quick else settings.seeds or (3 if len(X) < 1000 else 1)):
            sample = np.random.default_rng(seed).permutation(len(X))[:MAX_ROWS]
            train, test = train_test_split(sample, train_size=0.7, stratify=y[sample], random_state=seed)
            train = train if is_contaminated else train[y[train] == 0]
            trials.append(evaluate_split(X[train], X[test], y[test] != 0))
        table.append(np.mean(trials, axis=0))
        print_row(name, *(f"{value:.1f}" for value in table[-1]))
    print_row(f"Mean of {len(table)}", *(f"{value:.1f}" for value in np.mean(table, axis=0)))
    print()
    return dict(zip(columns, np.mean(table, axis=0), strict=True))


def benchmark_directory(settings, directory):
    contaminated = compare_on_directory(settings, directory, is_contaminated=True)
    clean = compare_on_directory(settings, directory, is_contaminated=False)
    print_target(
        "auto over trim=0.2, contaminated", contaminated["auto"] - contaminated["trim=0.2"], at_least=2
    )
    print_target("auto over 20-NN, clean", clean["auto"] - clean["20-NN"], at_least=0)


def benchmark_rare_categories(settings):
    """Fit NSL-KDD's normal training rows at a reject rate of 1%, and score its test split."""
    table = settings.load_frame("mixed", "nsl_kdd")[:: 10 if settings.quick else 1]
    features = table.drop(columns=["attack", "split"])
    is_test = table["split"] == "test"
    attacks = table["attack"][is_test].to_numpy()
    model = fit_table(features[~is_test & (table["attack"] == "normal")], recipe=Recipe(reject_rate=0.01))
    results = model.verdicts(features[is_test], explain=True)
    is_flagged = results["prediction"] == "anomaly"
    flood_reasons = results["reasons"][is_flagged & np.isin(attacks, FLOODS)]
    print_target("attacks caught", is_flagged[attacks != "normal"].mean(), at_least=0.6)
    threshold = np.quantile(results["score"][attacks == "normal"], 0.015)
    recall = np.mean(results["score"][attacks != "normal"] < threshold)
    print_target("attacks caught at 1.5% of the normal test rows", recall, at_least=0.6)
    print_target("false rejections", is_flagged[attacks == "normal"].mean(), at_most=0.015)
    print_target(
        "flagged floods with a count or a rate among the reasons",
        np.mean(["count =" in reasons or "rate =" in reasons for reasons in flood_reasons]),
        at_least=0.5,
    )


def run(settings):
    parts = {
        "design": lambda settings: benchmark_directory(settings, "oneclass"),
        "unseen": lambda settings: benchmark_directory(settings, "oneclass-unseen"),
        "categories": benchmark_rare_categories,
    }
    settings.run_parts(parts)
