"""TextDetector and TextClassifier on SMS spam and CLINC150: accuracy, false rejections and speed."""

import time
from unittest import mock

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.pipeline import make_pipeline

import inlier
from benchmarks.harness import print_header, print_row, print_target

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SMS_TRAINING_COUNT = 1000
SENTENCES_PER_INTENT = 30
DESIGN_SENTENCES_PER_INTENT = 8
REJECT_RATES = 0.01, 0.05
AUC_TARGETS = {
    ("SMS", None): 0.96,
    ("SMS", ENCODER): 0.94,
    ("CLINC150", None): 0.8,
    ("CLINC150", ENCODER): 0.96,
}


def load_sms(settings, is_design):
    """Return the ordinary and the spam messages. The distinct messages alternate between design and test."""
    frame = settings.load_frame("text", "sms_spam").drop_duplicates()[0 if is_design else 1 :: 2]
    return [frame["text"][frame["label"] == label].to_numpy(object) for label in ("ham", "spam")]


def load_clinc(settings, is_design):
    """Return the training, the in-scope and the out-of-scope sentences."""
    frame = settings.load_frame("text", "clinc150")
    in_scope = frame[frame["split"] == ("val" if is_design else "test")]
    out_of_scope = ["oos_val", "oos_train"] if is_design else ["oos_test"]
    parts = (
        frame[frame["split"] == "train"].groupby("intent").head(SENTENCES_PER_INTENT),
        in_scope.groupby("intent").head(DESIGN_SENTENCES_PER_INTENT) if is_design else in_scope,
        frame[frame["split"].isin(out_of_scope)],
    )
    return [part["text"].to_numpy(object) for part in parts]


def generate_tasks(settings, is_design, seed_count):
    """Yield the name and the (training, normal, anomalous) texts of each task, for each seed."""
    ham, spam = load_sms(settings, is_design)
    for seed in range(seed_count):
        yield "SMS", (*np.split(np.random.default_rng(seed).permutation(ham), [SMS_TRAINING_COUNT]), spam)
    training, *tests = load_clinc(settings, is_design)
    yield "CLINC150", (np.random.default_rng(0).permutation(training), *tests)


def measure_tasks(settings, encoder, is_design, seed_count):
    """Return each task's mean AUC, false-rejection rate and detection rate, at a reject rate of 5%."""
    results = {}
    for name, (training, normal, anomalous) in generate_tasks(settings, is_design, seed_count):
        if settings.quick:
            training, normal, anomalous = training[:100], normal[:50], anomalous[:50]
        margins = inlier.TextDetector(encoder).fit(training).decision_function([*normal, *anomalous])
        is_anomaly = np.arange(len(margins)) >= len(normal)
        rates = [(margins[mask] < 0).mean() for mask in (~is_anomaly, is_anomaly)]
        results.setdefault(name, []).append([roc_auc_score(is_anomaly, -margins), *rates])
    return {name: np.mean(rows, axis=0) for name, rows in results.items()}


def measure_accuracy(settings):
    print_header("task", "encoder", "AUC", "false rejections at 5%", "anomalies rejected")
    aucs = {}
    for encoder in None, ENCODER:
        for name, metrics in measure_tasks(settings, encoder, False, settings.seeds or 5).items():
            print_row(name, encoder, *metrics)
            aucs[name, encoder] = metrics[0]
    for (name, encoder), target in AUC_TARGETS.items():
        print_target(f"AUC on {name}, encoder {encoder}", aucs[name, encoder], at_least=target)


def generate_log_lines(rng, words, line_count):
    """Return lines from 100 templates of Zipf-distributed frequency. A third of the templates have an id."""
    templates = [" ".join(rng.choice(words, 6)) + " id {}" * (index % 3 == 0) for index in range(100)]
    frequencies = 1 / np.arange(1, 101)
    lines = rng.choice(templates, line_count, p=frequencies / frequencies.sum())
    return np.array([line.format(rng.integers(10**5)) for line in lines], object)


def measure_rejection_rates(settings):
    """Fit to random subsets of the normal texts, and test on 500 others."""
    ham = load_sms(settings, False)[0]
    sentences = load_clinc(settings, False)[0]
    words = sorted({word for sentence in sentences for word in sentence.split() if word.isalpha()})
    samplers = {
        "SMS": lambda rng: rng.permutation(ham),
        "CLINC150": lambda rng: rng.permutation(sentences),
        "synthetic log": lambda rng: generate_log_lines(rng, words, 1000),
    }
    print_header("texts", "encoder", "training texts", *(f"rejected at {rate:.0%}" for rate in REJECT_RATES))
    ratios = []
    for name, encoder in [*((name, None) for name in samplers), ("SMS", ENCODER), ("CLINC150", ENCODER)]:
        for training_count in (30,) if settings.quick else (30, 300):
            rates = []
            for seed in range(2 if settings.quick else settings.seeds or 30):
                texts = samplers[name](np.random.default_rng(seed))
                p_values = inlier.TextDetector(encoder).fit(texts[:training_count]).p_values(texts[-500:])
                rates.append([(p_values < rate).mean() for rate in REJECT_RATES])
            print_row(name, encoder, training_count, *np.mean(rates, axis=0))
            ratios += list(np.mean(rates, axis=0) / REJECT_RATES)
    print_target("Highest ratio of the false-rejection rate to reject_rate", max(ratios), at_most=1.5)


def measure_ablation(settings):
    """Vary one constant at a time, on the design splits."""
    variants = [
        (None, "_features.text.NGRAM_ORDER", (3, 4, 6)),
        (ENCODER, "detectors.text._EMBEDDING_WEIGHT_RANGE", ((1, 8), (1, 1), (8, 8), (1e9, 1e9))),
        (ENCODER, "detectors.text._SMOOTHING_COUNT", (1,)),
        (ENCODER, "detectors.text._NEIGHBOR_COUNT", (1,)),
    ]
    print_header("constant", "value", "AUC on SMS", "AUC on CLINC150")
    for encoder, name, values in variants:
        for value in values:
            with mock.patch(f"inlier.{name}", value):
                results = measure_tasks(settings, encoder, True, 1)
            print_row(name.rpartition(".")[2], value, results["SMS"][0], results["CLINC150"][0])


def measure_classifier(settings):
    """Train on 1,000 ordinary messages and a few spam messages, and test on the rest."""
    ham, spam = load_sms(settings, False)
    models = {
        "TextClassifier": inlier.TextClassifier(),
        "TextClassifier with the encoder": inlier.TextClassifier(ENCODER),
        "TF-IDF and logistic regression": make_pipeline(
            TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
            LogisticRegression(class_weight="balanced"),
        ),
    }
    spam_counts = (10,) if settings.quick else (10, 50)
    print_header("model", *(f"F1 with {count} spam messages" for count in spam_counts))
    for name, model in models.items():
        scores = np.empty((1 if settings.quick else 3, len(spam_counts)))
        for seed, index in np.ndindex(scores.shape):
            rng = np.random.default_rng(seed)
            training, test = zip(
                np.split(rng.permutation(ham), [SMS_TRAINING_COUNT]),
                np.split(rng.permutation(spam), [spam_counts[index]]),
                strict=True,
            )
            model.fit(np.concatenate(training), np.repeat([0, 1], list(map(len, training))))
            predictions = model.predict(np.concatenate(test))
            scores[seed, index] = f1_score(np.repeat([0, 1], list(map(len, test))), predictions)
        print_row(name, *scores.mean(axis=0))


def measure_speed(settings):
    """CPU time without an encoder, on CLINC150's training sentences."""
    sentences = settings.load_frame("text", "clinc150")["text"].sample(frac=1, random_state=0).tolist()
    inlier.TextDetector().fit(sentences[:100])
    print_header("texts", "fit (CPU seconds)", "texts scored per CPU second")
    for count in (1000,) if settings.quick else (1000, 20_000):
        start = time.process_time()
        detector = inlier.TextDetector().fit(sentences[:count])
        detector.score_samples(sentences[:1])  # builds the n-gram tables
        fitted = time.process_time()
        detector.score_samples(sentences[-3000:])
        print_row(count, fitted - start, round(3000 / (time.process_time() - fitted)))


def run(settings):
    settings.run_parts(
        {
            "accuracy": measure_accuracy,
            "rates": measure_rejection_rates,
            "ablation": measure_ablation,
            "classifier": measure_classifier,
            "speed": measure_speed,
        }
    )
