"""What the text estimators share: splitting their input into text and other columns, and folds of texts."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from inlier import _schema as s
from inlier._data.encoding import classify_columns
from inlier._data.frames import extract_columns, is_column_mapping, is_frame, is_numeric, to_category_label
from inlier._data.indexing import is_missing_value
from inlier._data.validation import check_fitted
from inlier._dependence import DependenceStructure, find_dependence, make_folds
from inlier._features.encoders import EncoderRecord, relocate_encoder, resolve_encoder
from inlier._features.text import Folds, SentenceExtractor, TextSpan, clean_text, compute_text_sketches
from inlier._utils.docstrings import N_JOBS_DOC, substitute_docstring
from inlier._utils.tags import TaggedEstimator, get_estimator_tags
from inlier._utils.typing import Array, FloatArray, IndexArray

MAX_TEXT_LENGTH = 1_000_000
DEFAULT_COLUMN_NAME = "text"
"""The column name of a sequence of strings."""

# As for numeric rows, a few duplicates are coincidence or a repeated export, and eight always recur.
_MIN_RECURRING_COUNT = 8
_MAX_QUOTED_LENGTH = 60

expand_text_docstring = substitute_docstring(
    n_jobs=N_JOBS_DOC,
    encoder="""
    encoder : str or None, default=None
        A sentence-transformers model, by hub name or directory, which adds the meaning of a text to its
        characters. It requires the `pretrained` extra. `fit` downloads a hub model that is not cached.
    """,
    text_columns="""
    text_columns : sequence of str or None, default=None
        The columns of a table that hold text. None selects those of mostly distinct sentences, or else the
        only column of strings.
    """,
    device="""
    device : str or None, default=None
        The PyTorch device of the encoder, such as "cuda"; None is the CPU.
    """,
    X="""
    X : sequence of str, data frame or dict of columns
        Texts, or a table with the columns seen in `fit`. A missing text counts as an empty one.
    """,
)


@dataclass(frozen=True)
class TextTable:
    """The columns of an estimator's input."""

    texts: dict[str, list[str]]  # cleaned, with "" for a missing text
    other_columns: dict[str, Array]

    def __len__(self) -> int:
        return len(next(iter(self.texts.values())))


@dataclass(frozen=True)
class TextLayout:
    """The names of the input columns. Those that are neither text nor other columns are not read."""

    names: tuple[str, ...]
    text_names: tuple[str, ...]
    other_names: tuple[str, ...]

    @classmethod
    def from_input(cls, X: Any, text_columns: Any) -> Self:
        """Assign the columns of the training input, and warn about those that are left out."""
        if not is_table(X):
            return cls((DEFAULT_COLUMN_NAME,), (DEFAULT_COLUMN_NAME,), ())
        columns = extract_columns(X)
        free_text_names, identifier_names, _ = classify_columns(columns)
        string_names = [name for name, cells in columns.items() if not is_numeric(cells)]
        if text_columns is None:
            requested = free_text_names or (string_names if len(string_names) == 1 else [])
        else:
            requested = [text_columns] if isinstance(text_columns, str) else list(map(str, text_columns))
        if not requested or not columns.keys() >= set(requested):
            raise ValueError(
                f"text_columns must name the text among the columns {list(columns)}; got {text_columns!r}."
            )
        unused_names = [name for name in free_text_names + identifier_names if name not in requested]
        if unused_names:
            warnings.warn(
                f"{', '.join(map(repr, unused_names))} holds identifiers or free text, and is left out. "
                "To use a column's text, add it to text_columns.",
                stacklevel=4,
            )
        return cls(
            tuple(columns),
            tuple(name for name in columns if name in requested),
            tuple(name for name in columns if name not in (*requested, *unused_names)),
        )

    def read_table(self, X: Any) -> TextTable:
        """Validate X, and split it into its texts and its other columns."""
        if is_table(X):
            columns = extract_columns(X, self.text_names + self.other_names)
            texts = {
                name: [to_category_label(cell) or "" for cell in columns.pop(name).tolist()]
                for name in self.text_names
            }
        elif len(self.text_names + self.other_names) == 1:
            columns = {}
            texts = {self.text_names[0]: read_text_sequence(X)}
        else:
            raise TypeError(
                f"X must be a table with the columns {list(self.text_names + self.other_names)}; "
                f"got a {type(X).__name__}."
            )
        for name, column in texts.items():
            if not column:
                raise ValueError("X has 0 samples; expected at least 1.")
            if (length := max(map(len, column))) > MAX_TEXT_LENGTH:
                raise ValueError(
                    f"Column {name!r} has a text of {length:,} characters; the limit is {MAX_TEXT_LENGTH:,}."
                )
        return TextTable({name: list(map(clean_text, column)) for name, column in texts.items()}, columns)

    def arrange_contributions(self, contributions: Mapping[str, FloatArray]) -> FloatArray:
        """Stack `contributions`, each (n_samples,), in the order of `names`. An unused column gets 0."""
        zeros = np.zeros_like(next(iter(contributions.values())))
        return np.column_stack([contributions.get(name, zeros) for name in self.names])


def _is_valid_layout(layout: TextLayout) -> bool:
    used_names = layout.text_names + layout.other_names
    is_unique = len(set(used_names)) == len(used_names) and len(set(layout.names)) == len(layout.names)
    return is_unique and set(used_names) <= set(layout.names)


TEXT_ESTIMATOR_FIELDS = s.input_feature_fields("features") | {
    "layout": s.record(
        TextLayout,
        names=s.tuple_of(s.text, "features"),
        text_names=s.tuple_of(s.text, "text columns"),
        other_names=s.tuple_of(s.text, "other columns?"),
    ).with_constraint(_is_valid_layout, "give each column one role"),
    "sentence_extractor": s.optional(SentenceExtractor.build_codec()),
}


def is_table(X: Any) -> bool:
    return is_frame(X) or is_column_mapping(X)


def read_text_sequence(X: Any) -> list[str]:
    """Return a sequence of strings as a list, with "" for a missing value."""
    if isinstance(X, str | bytes | os.PathLike) or not hasattr(X, "__len__"):
        raise TypeError(f"X must be a sequence of strings or a table; got a {type(X).__name__}.")
    texts = X.to_pylist() if hasattr(X, "to_pylist") else list(X)  # Arrow iterates over its own scalars
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            if np.ndim(text) or not is_missing_value(text):
                raise TypeError(f"Sample {index} of X is a {type(text).__name__}; expected a string.")
            texts[index] = ""
    return texts


def make_text_folds(
    texts: Sequence[str],
    embeddings: FloatArray | None,
    groups: Array | None,
    cv: int | Folds,
    classes: IndexArray | None = None,
) -> tuple[Folds, DependenceStructure]:
    """Return up to `cv` folds of one text column, or `cv` itself if it is a list, and the dependence.

    Duplicates and near-duplicates are held out together, unless they recur as the templates of a log do.
    embeddings : (n_texts, n_dimensions). groups, classes : (n_texts,).
    """
    features = compute_text_sketches(texts) if embeddings is None else embeddings
    dependence = find_dependence(features, groups, classes)
    if isinstance(cv, int):
        dependence = split_recurring_sets(dependence, has_groups=groups is not None)
        cv = make_folds(dependence, cv, classes, np.random.default_rng(0))
        # A stratified fold has a block in each class, and a window around every block may leave few rows.
        if classes is not None and any(2 * len(train) < len(texts) for train, _ in cv):
            without_window = replace(dependence, summary=replace(dependence.summary, window=0))
            cv = [(without_window.find_independent_rows(test), test) for _, test in cv]
    if not all(len(train) for train, _ in cv):
        raise ValueError(
            f"The {len(texts):,} texts have {len(set(texts)):,} distinct values, too few of which are "
            "independent to hold any out. Provide more distinct texts, or more groups."
        )
    return cv, dependence


def compute_text_only_sketches(estimator: Any, table: Any) -> FloatArray | None:
    """Return rows whose distances reflect the texts, or None unless `estimator` reads only text."""
    if not isinstance(estimator, TextEstimator):
        return None
    layout = TextLayout.from_input(table, estimator.text_columns)
    if layout.other_names:
        return None
    return np.hstack(list(map(compute_text_sketches, layout.read_table(table).texts.values())))


def split_recurring_sets(dependence: DependenceStructure, has_groups: bool) -> DependenceStructure:
    """Make the occurrences of each recurring set of duplicates independent. Consecutive rows occur once.

    A repeated export or an augmentation gives most sets the same count. Natural recurrence gives many counts.
    """
    labels = dependence.duplicate_labels
    is_first = np.append(True, labels[1:] != labels[:-1])
    set_counts = np.bincount(labels[is_first], minlength=labels.max() + 1)
    copy_count = np.gcd.reduce(set_counts)  # above 1 if the entire table is repeated
    count_histogram = np.bincount(set_counts[set_counts > copy_count], minlength=1)
    has_many_counts = 2 * count_histogram.max() < count_histogram.sum()
    is_recurring = set_counts[labels] >= min(
        _MIN_RECURRING_COUNT, copy_count + 1 if has_many_counts else np.inf
    )
    if not is_recurring.any():
        return dependence
    keys = np.where(is_recurring, labels.max() + is_first.cumsum(), labels)
    # Units are numbered in row order, as a serial window requires.
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    labels = first_indices.argsort().argsort()[inverse]
    summary = dependence.summary
    if has_many_counts or is_recurring.all():
        summary = replace(summary, n_near_copies=0, n_sets=0)
    return DependenceStructure(dependence.unit_labels if has_groups else labels, labels, summary)


def index_distinct_texts(texts: Sequence[str]) -> tuple[tuple[str, ...], IndexArray]:
    """Return the distinct texts in order of first occurrence, and the index of each of `texts` among them."""
    indices: dict[str, int] = {}
    inverse = np.array([indices.setdefault(text, len(indices)) for text in texts], np.intp)
    return tuple(indices), inverse


def quote_excerpt(text: str) -> str:
    """Quote `text` for a reason, truncated to 60 characters."""
    text = clean_text(text)
    return f'"{text}"' if len(text) <= _MAX_QUOTED_LENGTH else f'"{text[:_MAX_QUOTED_LENGTH]}..."'


def quote_spans(spans: Sequence[TextSpan]) -> str:
    return ", ".join(quote_excerpt(span.text) for span in spans)


class TextEstimator:
    """Base of the estimators that take texts, or tables with text columns."""

    encoder: str | EncoderRecord | None  # a record pins the weights, for a refit that must not download
    text_columns: Sequence[str] | None
    device: str | None

    layout_: TextLayout
    sentence_extractor_: SentenceExtractor | None

    _input_tags: ClassVar = {"two_d_array": False, "sparse": False, "string": True, "allow_nan": True}

    @property
    def encoder_(self) -> EncoderRecord | None:
        """The name, revision and weight digest of the encoder that `fit` used, or None."""
        check_fitted(self)
        return None if self.sentence_extractor_ is None else self.sentence_extractor_.encoder

    def with_encoder(self, encoder: str | None = None, device: str | None = None) -> Self:
        """Return a copy that loads its encoder from another location, or runs it on another device.

        Parameters
        ----------
        encoder : str or None, default=None
            A directory or hub name, which is downloaded if necessary. Its weights must be those of `fit`.
        device : str or None, default=None
            The PyTorch device; None keeps the current one.

        Returns
        -------
        estimator
            A copy that shares the fitted model.
        """
        check_fitted(self)
        if (extractor := self.sentence_extractor_) is None:
            raise ValueError("This model was fitted without an encoder, so it takes no encoder or device.")
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        if encoder is not None:
            record = relocate_encoder(extractor.encoder, encoder)
            model.sentence_extractor_ = replace(extractor, encoder=record)
            model.encoder = record.name
        model.device = device or self.device
        return model

    def _describe_texts(self, X: Any) -> dict[str, list[str]]:
        """Return, for each text column, a description of each row's evidence."""
        raise NotImplementedError

    def _fit_layout(self, X: Any) -> TextTable:
        """Set the fitted input attributes, and return the training table."""
        self.layout_ = TextLayout.from_input(X, self.text_columns)
        table = self.layout_.read_table(X)
        self.n_features_in_ = len(self.layout_.names)
        vars(self).pop("feature_names_in_", None)
        if is_table(X):
            self.feature_names_in_ = np.array(self.layout_.names, dtype=object)
        self.sentence_extractor_ = None
        if (encoder := self.encoder) is not None:
            if not isinstance(encoder, EncoderRecord):
                encoder = resolve_encoder(encoder)
            self.sentence_extractor_ = replace(
                SentenceExtractor.from_encoder(encoder, self.device), device=None
            )
        return table

    def _check_feature_names(self) -> None:
        """Raise `ValueError` if a loaded estimator's column names differ from those of its layout."""
        names = list(getattr(self, "feature_names_in_", [DEFAULT_COLUMN_NAME]))
        if names != list(self.layout_.names):
            raise ValueError(f"its feature names are {names}; expected {list(self.layout_.names)}")

    def _read_table(self, X: Any) -> TextTable:
        check_fitted(self)
        return self.layout_.read_table(X)

    def _embed_texts(self, texts: Sequence[str]) -> FloatArray | None:
        """Return embeddings of shape (n_texts, n_dimensions), or None without an encoder."""
        if self.sentence_extractor_ is None:
            return None
        return replace(self.sentence_extractor_, device=self.device).transform(texts).values


def describe_text_columns(estimator: Any, X: Any) -> dict[str, list[str]]:
    """Return a description of each row of X for each text column; empty for an estimator without text."""
    if get_estimator_tags(estimator).is_open_set and isinstance(estimator, TaggedEstimator):
        open_set: Any = estimator
        descriptions = describe_text_columns(open_set.classifier_, X)
        for name, phrases in describe_text_columns(open_set.detector_, X).items():
            is_unknown = open_set.score_samples(X) < open_set.offset_
            descriptions[name] = np.where(is_unknown, phrases, descriptions.get(name, phrases)).tolist()
        return descriptions
    return estimator._describe_texts(X) if isinstance(estimator, TextEstimator) else {}
