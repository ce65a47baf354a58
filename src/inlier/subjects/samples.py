"""Subject names, subjects' rows and their extraction from user input, and impostor sampling."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import numpy as np

from inlier._data.encoding import ColumnEncoding, TableEncoding, check_and_encode_rows
from inlier._data.frames import extract_columns, flatten_frame, is_frame, to_category_label
from inlier._data.indexing import check_per_row_values, select_evenly_spaced
from inlier._data.validation import check_fitted
from inlier._utils.typing import Array, FloatArray, IndexArray
from inlier.calibration.distribution import fit_score_distribution

MIN_SUBJECTS = 3
"""An accept threshold is fitted to some of the other subjects and validated on the rest."""

MIN_DISTINCT_ROWS = 5
"""With fewer distinct rows, a subject's held-out scores do not determine a threshold."""

DEFAULT_REJECT_RATE = 0.05
DEFAULT_ACCEPT_RATE = 0.05
"""With neither rate given, a subject's threshold is the stricter of those for these two rates."""

MAX_AUTHENTICATION_COST = 0.75
"""Subjects are indistinguishable if `DEFAULT_ACCEPT_RATE` costs a higher reject rate. Chance costs 0.95."""

MAX_IMPOSTOR_ROWS = 2500
# Impostor sample sizes, as (subjects, rows). A cohort needs only the scores' moments; a detector, their tail.
COHORT_SAMPLE_SIZE = 64, 128
UNWEIGHTED_SAMPLE_SIZE = 16, 32  # with a cohort weight of 0, they only detect an atypical enrollment
DETECTOR_SAMPLE_SIZE = 250, MAX_IMPOSTOR_ROWS

_IMPOSTOR_FOLD_COUNT = 25
_MAX_VALIDATED_SUBJECTS = 100
_MAX_TIGHTENING_FACTOR = 100


def is_scalar_value(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__")


def broadcast_subjects(subjects: Any, row_count: int, *, allow_missing: bool = False) -> Array:
    """Return one subject per row, repeating a scalar `row_count` times."""
    if is_scalar_value(subjects):
        subjects = [subjects] * row_count
    if isinstance(subjects, list | tuple):  # NumPy would coerce [0, "a"] to strings
        subjects = np.array([to_python_scalar(subject) for subject in subjects], object)
    return check_per_row_values("subjects", subjects, row_count, allow_missing)


def to_python_scalar(subject: Any) -> Any:
    return subject.item() if isinstance(subject, np.generic) else subject


def format_subject_name(subject: Any) -> str:
    """Return a subject's key. Integral floats lose their ".0", since one NaN makes a column float."""
    subject = to_python_scalar(subject)
    return str(int(subject) if isinstance(subject, float) and subject.is_integer() else subject)


def parse_subject_name(enrolled: Any, name: str) -> Any:
    """Convert `name` to the type of `enrolled`, if that is int or UUID and the conversion round-trips."""
    if type(enrolled) in (int, UUID):
        with suppress(ValueError):
            if str(subject := type(enrolled)(name)) == name:
                return subject
    return name


def check_subject_type(enrolled: Any, subject: Any) -> None:
    """Reject pairs such as 0 and "0", which have the same key but are unequal."""
    if enrolled != subject:
        raise ValueError(
            f"The subjects {enrolled!r} and {subject!r} differ only in type. If they are one subject, pass "
            f"{enrolled!r}; otherwise, rename one."
        )


@dataclass(frozen=True, slots=True)
class SubjectRows:
    """Rows with categories as strings, so that no shared vocabulary outlives a removed subject."""

    values: FloatArray  # (n_rows, n_features); NaN is missing, and a categorical column is 0
    categories: Array | None = None  # (n_rows, n_categorical), of str or None
    groups: Array | None = None  # (n_rows,), of str, or None for a row without a group
    names: Array | None = None  # (n_rows,), the rows' labels in explanations

    def __len__(self) -> int:
        return len(self.values)

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        return self.values, self.categories, self.groups, self.names

    def take(self, indices: Any) -> SubjectRows:
        return SubjectRows(
            self.values[indices], *(None if array is None else array[indices] for array in self.arrays[1:])
        )

    def compute_required_mask(self) -> Array:
        """Return the mask of columns that a claim must fill: those present in at least half of the rows."""
        return np.asarray(2 * np.isnan(self.values).sum(axis=0) <= len(self))

    def build_group_labels(self) -> Array | None:
        """Return group labels, with a distinct one for each ungrouped row; None for fewer than two groups."""
        if self.groups is None:
            return None
        labels = [
            f"row {index}" if group is None else f"group {group}" for index, group in enumerate(self.groups)
        ]
        return np.array(labels) if len(set(labels)) > 1 else None

    def to_table(self, columns: Sequence[ColumnEncoding]) -> dict[str, Array]:
        """Return the rows as a dict of named columns."""
        texts = iter(() if self.categories is None else self.categories.T)
        return {
            column.name: numbers if column.categories is None else next(texts)
            for column, numbers in zip(columns, self.values.T, strict=True)
        }


def concatenate_subject_rows(tables: Sequence[SubjectRows]) -> SubjectRows:
    def concatenate_field(arrays: tuple[Any, ...]) -> Any:
        if all(array is None for array in arrays):
            return None
        pairs = zip(arrays, tables, strict=True)
        return np.concatenate([np.full(len(rows), None) if array is None else array for array, rows in pairs])

    return SubjectRows(*map(concatenate_field, zip(*(rows.arrays for rows in tables), strict=True)))


def read_subject_rows(
    model: Any, X: Any, *, reset: bool = False, groups: Any = None, names: Any = None
) -> SubjectRows:
    """Validate a table, or one row as a dict or a list. With `reset`, set the model's columns from it."""
    if not reset:
        check_fitted(model)
    X = wrap_single_row(flatten_frame(X), () if reset else getattr(model, "feature_names_in_", ()))
    values = check_and_encode_rows(model, X, reset=reset)
    categories = None
    if (encoding := model.encoding_) is not None and encoding.is_categorical.any():
        if not (isinstance(X, Mapping) or is_frame(X)):
            raise ValueError(f"Categorical columns require a data frame or a dict; got {type(X).__name__}.")
        if reset:
            model.encoding_ = clear_categories(encoding)
        texts = extract_columns(X, np.array(encoding.names)[encoding.is_categorical].tolist())
        categories = np.array(
            [list(map(to_category_label, cells.tolist())) for cells in texts.values()], object
        ).T
        values = values * ~encoding.is_categorical
    row_count = len(values)
    return SubjectRows(
        values,
        categories,
        _to_string_labels("groups", groups, row_count),
        _to_string_labels("row_names", names, row_count),
    )


def get_columns_if_categorical(model: Any) -> tuple[ColumnEncoding, ...] | None:
    """Return the model's columns if any is categorical, and otherwise None."""
    encoding: TableEncoding | None = model.encoding_
    return encoding.columns if encoding is not None and encoding.is_categorical.any() else None


def clear_categories(encoding: TableEncoding) -> TableEncoding:
    """Return an encoding that marks the categorical columns but lists no categories."""
    return TableEncoding(
        tuple(
            ColumnEncoding(column.name, None if column.categories is None else ())
            for column in encoding.columns
        )
    )


def _to_string_labels(name: str, labels: Any, row_count: int) -> Array | None:
    return (
        None
        if labels is None
        else np.array(list(map(to_category_label, check_per_row_values(name, labels, row_count))), object)
    )


def wrap_single_row(X: Any, names: Any) -> Any:
    """Convert a single row to a table, and return any other `X` unchanged. Absent keys become missing."""
    if getattr(X, "ndim", None) == 1 and hasattr(X, "to_dict"):  # a row of a pandas frame
        X = X.to_dict() if len(names) else X.to_numpy()
    if isinstance(X, Mapping):
        if not is_scalar_value(next(iter(X.values()), ())):
            return X
        cells = {str(key): cell for key, cell in X.items()}
        names = list(names) or list(cells)
        row = list(map(cells.get, names))
    elif isinstance(X, list | tuple | np.ndarray) and len(X) and is_scalar_value(X[0]):
        row = list(X)
        if not len(names):
            return np.array([row], np.float64)
        if len(row) != len(names):
            raise ValueError(f"The row has {len(row)} values; expected {len(names)}.")
    else:
        return X
    is_numeric = {float, int, np.float64, np.float32}.issuperset(map(type, row))
    return dict(zip(names, np.array(row, np.float64 if is_numeric else object)[:, None], strict=True))


def sample_row_indices(
    row_counts: Sequence[int], max_subjects: int = MAX_IMPOSTOR_ROWS, max_rows: int = MAX_IMPOSTOR_ROWS
) -> dict[int, IndexArray]:
    """Map subject indices to evenly spaced row indices, with an equal quota for each sampled subject."""
    owners = select_evenly_spaced(np.arange(len(row_counts)), max_subjects).tolist()
    return {
        owner: select_evenly_spaced(np.arange(row_counts[owner]), max(1, max_rows // len(owners)))
        for owner in owners
    }


def sample_impostors(
    tables: Sequence[SubjectRows], max_subjects: int, max_rows: int
) -> tuple[SubjectRows, IndexArray]:
    """Return the sampled rows, and the subject index of each."""
    sample = sample_row_indices(list(map(len, tables)), max_subjects, max_rows)
    owners = np.repeat(list(sample), list(map(len, sample.values())))
    return concatenate_subject_rows(
        [tables[owner].take(indices) for owner, indices in sample.items()]
    ), owners


def calibrate_accept_rate(rate: float, impostors: Sequence[tuple[FloatArray, IndexArray]]) -> float | None:
    """Return the accept rate on enrolled impostors that yields `rate` on unseen ones.

    One subject's rows are correlated, so a threshold fitted to a few dozen subjects is optimistic. Its bias
    is estimated by cross-validation over impostors. `impostors` holds each subject's (scores, owner indices),
    both of shape (n_impostor_rows,). The result is None if no impostor can be held out.
    """
    p_values = []
    for subject in select_evenly_spaced(np.arange(len(impostors)), _MAX_VALIDATED_SUBJECTS):
        scores, owners = impostors[subject]
        unique_owners, owner_codes = np.unique(owners, return_inverse=True)
        for fold in range(min(len(unique_owners), _IMPOSTOR_FOLD_COUNT) if len(unique_owners) > 1 else 0):
            is_held_out = owner_codes % _IMPOSTOR_FOLD_COUNT == fold
            train_scores = -scores[~is_held_out]
            p_values.append(
                fit_score_distribution(train_scores, np.ones(len(train_scores))).compute_p_values(
                    -scores[is_held_out]
                )
            )
    if not p_values:
        return None
    return float(np.clip(np.quantile(np.concatenate(p_values), rate), rate / _MAX_TIGHTENING_FACTOR, rate))
