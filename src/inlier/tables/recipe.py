"""`Recipe`: the method and training options, and the estimator that they describe."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone

import inlier
from inlier import methods
from inlier._data.text import normalize_label
from inlier._io.options import TableError, quote_text
from inlier._utils.tags import MetaEstimator
from inlier._utils.typing import Array, FloatArray

EstimatorRole = Literal["detector", "classifier"]

_OPTIONS_BY_ROLE = {
    "detector": ("reject_rate", "accept_rate", "contamination", "tune"),
    "classifier": ("min_recall", "miss_cost", "prevalence", "edit", "condense", "open_set"),
}
_OPEN_SET_SETTINGS = {"reject_rate", "unknown_label"}
LOG_OPTIONS = {
    "adaptation_window": "--adapt",
    "directions": "--direction",
    "angle_columns": "--angle",
    "limits": "--limit",
    "excluded_periods": "--exclude",
    "time_zone": "--time-zone",
}
"""The fields of `Recipe` that only a monitor takes, with their command-line options."""
_USAGE_BY_ROLE = {
    "detector": "--label alone trains a classifier; add --normal VALUE for a detector",
    "classifier": "a classifier needs --label COL, without --normal",
}


class PrototypeClassifier(ClassifierMixin, MetaEstimator, BaseEstimator):  # type: ignore[misc]
    """Prototype selection followed by a classifier, so that each evaluation fold selects its own rows.

    Parameters
    ----------
    classifier : the classifier, whose metric and scaling the selection also uses.
    edit : whether to drop the rows that their neighbors misclassify (`WilsonEditing`).
    condense : whether then to keep only the rows near the decision boundary (`HartCondensing`).
    """

    def __init__(self, classifier: Any, *, edit: bool = True, condense: bool = False) -> None:
        self.classifier = classifier
        self.edit = edit
        self.condense = condense

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Select prototypes, and fit the classifier to them."""
        parameters = self.classifier.get_params()
        selector_parameters = {
            "metric": parameters.get("metric", "euclidean"),
            "scale": parameters.get("scale", "standard"),
        }
        self.kept_ = np.arange(len(y))
        for is_enabled, selector_class in (
            (self.edit, inlier.WilsonEditing),
            (self.condense, inlier.HartCondensing),
        ):
            if is_enabled:
                selector = selector_class(**selector_parameters)
                X, y = selector.fit_resample(X, y)
                self.kept_ = self.kept_[selector.sample_indices_]
        groups = None if groups is None else np.asarray(groups)[self.kept_]
        self.classifier_ = clone(self.classifier).fit(X, y, groups=groups)
        self.classes_ = self.classifier_.classes_
        return self

    def predict(self, X: Any) -> Array:
        """Predict each row's class."""
        return self.classifier_.predict(X)  # type: ignore[no-any-return]

    def predict_proba(self, X: Any) -> FloatArray:
        """Predict each row's class probabilities."""
        return self.classifier_.predict_proba(X)  # type: ignore[no-any-return]

    def _get_inner_estimator(self) -> Any:
        return vars(self).get("classifier_", self.classifier)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The training options of `inlier fit` that configure the method.

    Parameters
    ----------
    method : str, optional
        A name from `inlier.methods`, or an estimator's class name. By default "auto", or "knn" with `edit` or
        `condense`.
    settings : dict, default={}
        The estimator's parameters. `scale` is "standard" unless the method scales or this sets it.
    reject_rate : float or "own", optional
        The fraction of new normal rows to reject; "own" selects the method's intrinsic boundary.
    accept_rate : float, optional
        The fraction of anomalies or impostors to accept; it sets the threshold instead of `reject_rate`.
    contamination : float or "auto", optional
        The fraction of the training rows to exclude as anomalies; "auto" estimates it.
    tune : bool, default=False
        Whether to search for the method's parameters.
    min_recall : float, optional
        For a classifier, the required recall of the positive class.
    miss_cost : float, optional
        For a classifier, the cost of a false negative relative to a false positive.
    prevalence : float, optional
        For a classifier, the fraction of positive rows in deployment.
    edit : bool, default=False
        Whether to reduce a classifier's training rows with `WilsonEditing`.
    condense : bool, default=False
        Whether to reduce them with `HartCondensing`.
    open_set : bool, default=False
        Whether a classifier may predict "unknown", for `reject_rate` of the rows of its own classes. The
        setting `unknown_label` replaces that label.
    alarms_per_day : float, optional
        For a log, the false alarms allowed per day; it sets the threshold instead of `reject_rate`.
    adaptation_window : int or str, optional
        For a log, the rows, or the duration such as "6h", over which the baseline adapts; as in `Monitor`.
    directions : dict of str to {"high", "low"}, default={}
        For a log, the columns that are flagged in one direction only.
    angle_columns : tuple of str, default=()
        For a log, the columns that hold angles in degrees.
    limits : dict of str to (float or None, float or None), default={}
        For a log, each column's hard lower and upper limit.
    excluded_periods : tuple of str, default=()
        For a log, periods as "START/END" whose rows are neither trained on nor scored.
    time_zone : str, optional
        For a log with Unix or zoned times, the IANA name of the zone that gives the hour and the weekday.
    encoder : str, optional
        For text columns, a sentence-transformers model, by hub name or directory.
    device : str, optional
        The PyTorch device of the encoder, such as "cuda".

    Examples
    --------
    >>> import numpy as np
    >>> heat, load = np.random.default_rng(0).normal(50, 2, (2, 200))
    >>> from inlier.tables import Recipe, fit_table
    >>> fit_table({"heat": heat}, recipe=Recipe(method="ocsvm", settings={"nu": 0.2})).estimator
    OneClassSVM(nu=0.2, scale='standard')
    """

    method: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    reject_rate: float | str | None = None
    accept_rate: float | None = None
    contamination: float | str | None = None
    tune: bool = False
    min_recall: float | None = None
    miss_cost: float | None = None
    prevalence: float | None = None
    edit: bool = False
    condense: bool = False
    open_set: bool = False
    alarms_per_day: float | None = None
    adaptation_window: int | str | None = None
    directions: dict[str, str] = field(default_factory=dict)
    angle_columns: tuple[str, ...] = ()
    limits: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    excluded_periods: tuple[str, ...] = ()
    time_zone: str | None = None
    encoder: str | None = None
    device: str | None = None

    def find_method(self, role: EstimatorRole) -> methods.Method:
        """Return the entry of `methods.METHODS` for this recipe and `role`."""
        requested = self.method or ("knn" if self.edit or self.condense else "auto")
        matches = [
            m
            for m in methods.METHODS
            if _normalize_method_name(requested)
            in (_normalize_method_name(m.name), _normalize_method_name(m.estimator))
        ]
        for method in matches:
            if method.role == role:
                return method
        if matches and matches[0].role != "editor":
            raise TableError(
                f"{quote_text(requested)} is a {matches[0].role}: {_USAGE_BY_ROLE[matches[0].role]}."
            )
        return methods.find(requested, role)

    def build_estimator(self, role: EstimatorRole) -> Any:
        """Return the unfitted estimator, without the wrappers of `wrap_estimator`."""
        if self.open_set and role == "classifier":
            return self._build_closed_set_recipe().build_estimator(role)
        for other_role, names in _OPTIONS_BY_ROLE.items():
            if other_role != role and (set_options := [name for name in names if getattr(self, name)]):
                raise TableError(
                    f"{_format_option(set_options[0])} is for a {other_role}: {_USAGE_BY_ROLE[other_role]}."
                )
        for name, option in {"alarms_per_day": "--alarms-per-day", **LOG_OPTIONS}.items():
            if getattr(self, name):
                raise TableError(f"{option} needs --time COL, and the default method.")
        if self.reject_rate and self.accept_rate:
            raise TableError("--reject-rate and --accept-rate both set the threshold. Give one of them.")
        method = self.find_method(role)
        if (self.edit or self.condense) and (method.name == "auto" or self.min_recall):
            raise TableError(
                "--edit and --condense go with neither --method auto nor --min-recall, whose thresholds and "
                "expected rates would be wrong on thinned rows."
            )
        estimator = method.make()
        defaults = estimator.get_params()
        settings: dict[str, Any] = {}
        if method.name != "auto" and defaults.get("scale", "") is None:
            settings["scale"] = "standard"
        if self.condense and method.name == "knn":
            settings["n_neighbors"] = 1  # condensing preserves only the 1-NN decision boundary
        for name in ("reject_rate", "contamination", "min_recall", "miss_cost", "prevalence"):
            if (value := getattr(self, name)) is not None:
                if name not in defaults:
                    raise TableError(f"{_format_option(name)} needs --method auto, not {method.name}.")
                settings[name] = None if value == "own" else value
        for name in self.settings.keys() - defaults.keys():
            close_matches = difflib.get_close_matches(name, defaults, n=1)
            suggestion = (
                f"Did you mean {close_matches[0]}?" if close_matches else f"It has {', '.join(defaults)}."
            )
            raise TableError(f"The method {method.name} has no parameter {quote_text(name)}. {suggestion}")
        return estimator.set_params(**settings | self.settings)

    def _build_closed_set_recipe(self) -> Self:
        """Return the recipe of the classifier inside an `OpenSetClassifier`."""
        if self.edit or self.condense:
            raise TableError("--open-set cannot be combined with --edit or --condense.")
        if self.min_recall or self.settings.get("min_recall"):
            raise TableError("--open-set rejects rows of every class, so it cannot guarantee --min-recall.")
        if isinstance(self.reject_rate, str):
            raise TableError(
                "--open-set has no intrinsic boundary: give --reject-rate a fraction, such as 1%."
            )
        settings = {name: value for name, value in self.settings.items() if name not in _OPEN_SET_SETTINGS}
        return replace(self, open_set=False, reject_rate=None, settings=settings)

    def resolve_pos_label(self, classes: Iterable[Any]) -> Self:
        """Return the recipe with `pos_label` replaced by the matching label in `classes`."""
        if "pos_label" not in self.settings:
            return self
        requested = self.settings["pos_label"]
        pos_label = next(
            (label for label in classes if normalize_label(str(label)) == normalize_label(str(requested))),
            requested,
        )
        return replace(self, settings=self.settings | {"pos_label": pos_label})

    def wrap_estimator(self, estimator: Any) -> Any:
        """Wrap `estimator` in the grid search, prototype selection or open set that the recipe requests."""
        if self.open_set:
            settings = {"reject_rate": self.reject_rate} if self.reject_rate else {}
            settings |= {name: self.settings[name] for name in _OPEN_SET_SETTINGS & self.settings.keys()}
            return inlier.OpenSetClassifier(estimator).set_params(**settings)
        if self.tune:
            from inlier.tuning import GridSearch

            return GridSearch(estimator)
        if self.edit or self.condense:
            return PrototypeClassifier(estimator, edit=self.edit, condense=self.condense)
        return estimator


@dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    """Which rows an update discards: the updated subjects' earlier rows, or all but the last `max_rows`."""

    replace_subjects: bool = False
    max_rows: int | None = None


def _normalize_method_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _format_option(name: str) -> str:
    return "--" + name.replace("_", "-")
