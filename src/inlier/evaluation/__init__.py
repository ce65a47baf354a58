"""Evaluation of detectors, classifiers and monitors on held-out rows.

Any scikit-learn estimator can be evaluated. The fits run through joblib, so they follow `n_jobs` and
`joblib.parallel_config`, and the result does not depend on the backend.
"""

from inlier.evaluation.classifiers import (
    ClassifierEvaluation,
    ClassRates,
    Fold,
    OpenSetRates,
    evaluate_classifier,
)
from inlier.evaluation.detectors import evaluate_detector, evaluate_subjects
from inlier.evaluation.logs import Fault, LogEvaluation, Trace, evaluate_monitor
from inlier.evaluation.results import DetectorEvaluation, Period, Rates, ThresholdRates
from inlier.evaluation.summaries import Screening, Spread, screening
from inlier.evaluation.trials import Trial

__all__ = [
    "ClassRates",
    "ClassifierEvaluation",
    "DetectorEvaluation",
    "Fault",
    "Fold",
    "LogEvaluation",
    "OpenSetRates",
    "Period",
    "Rates",
    "Screening",
    "Spread",
    "ThresholdRates",
    "Trace",
    "Trial",
    "evaluate_classifier",
    "evaluate_detector",
    "evaluate_monitor",
    "evaluate_subjects",
    "screening",
]
