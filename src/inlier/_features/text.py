"""Features of free text: character n-gram surprisal, TF-IDF vectors and sentence embeddings."""

import bisect
import functools
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from scipy import sparse

from inlier import _schema as s
from inlier._data.text import normalize_whitespace
from inlier._features.base import FeatureExtractor, FeatureRows
from inlier._features.encoders import (
    ENCODER_RECORD_CODEC,
    EncoderRecord,
    enter_inference_mode,
    load_sentence_encoder,
)
from inlier._schema import exclude_caches_from_pickle
from inlier._utils.progress import show_progress_bar
from inlier._utils.typing import Array, FloatArray, IndexArray

type Folds = list[tuple[IndexArray, IndexArray]]

# The `text` benchmark's `ablation` part compares the orders.
NGRAM_ORDER = 6
# The probability of a character before any n-gram is counted.
_BASE_PROBABILITY = 2.0**-10
# Outside Unicode, so that no text contains them.
_START_SYMBOL = 0x110000
_END_SYMBOL = 0x110001
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHARACTER_BATCH_SIZE = 1_000_000

_TFIDF_ORDER = 5
_MAX_TFIDF_FEATURES = 2**16
_SKETCH_ORDER = 3
_SKETCH_SIZE = 32

_EMBEDDING_BATCH_SIZE = 32
_MAX_CACHED_EMBEDDINGS = 50_000

_MAX_SPAN_COUNT = 3
# A longer run without whitespace is a URL, or a sentence in a script without spaces.
_MAX_WORD_LENGTH = 20


class TextSpan(NamedTuple):
    """A substring, `text == original[start:stop]`, and its contribution to a score."""

    start: int
    stop: int
    text: str
    contribution: float


def clean_text(text: str) -> str:
    """Apply NFC, collapse whitespace and replace unpaired surrogates, which cannot be encoded."""
    return normalize_whitespace(text).encode(errors="replace").decode()


def _count_symbols(texts: Sequence[str]) -> IndexArray:
    """Return the length of each text, including its end symbol."""
    return np.fromiter(map(len, texts), np.intp, len(texts)) + 1


def _mix_hash(hashes: Array, symbols: Array) -> Array:
    mixed = (hashes + symbols + np.uint64(1)) * _HASH_MULTIPLIER
    return np.asarray(mixed ^ (mixed >> np.uint64(29)))


def _iter_ngram_keys(texts: Sequence[str], max_order: int) -> Iterator[tuple[Array, Array]]:
    """Yield, for each order from 1, the 64-bit hashes of the context and the n-gram that end at each symbol.

    Both have shape (n_symbols,): the lowercased characters of each text, followed by its end symbol.
    """
    # U+0130 is the only character whose lowercase form has another length.
    lowercase = "\0".join([*texts, ""]).replace("\u0130", "i").lower()
    symbols = np.frombuffer(lowercase.encode("utf-32-le"), np.uint32).astype(np.uint64)
    symbol_counts = _count_symbols(texts)
    stops = symbol_counts.cumsum()
    symbols[stops - 1] = _END_SYMBOL
    offsets = np.arange(len(symbols)) - (stops - symbol_counts).repeat(symbol_counts)
    contexts = np.zeros(len(symbols), np.uint64)
    for order in range(1, max_order + 1):
        yield contexts, _mix_hash(~contexts, symbols)
        contexts = _mix_hash(contexts, np.where(offsets < order, _START_SYMBOL, np.roll(symbols, order)))


def _iter_text_batches(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """Split `texts` into consecutive batches of about `_CHARACTER_BATCH_SIZE` characters."""
    batch_indices = _count_symbols(texts).cumsum() // _CHARACTER_BATCH_SIZE
    starts = np.unique(batch_indices, return_index=True)[1].tolist()
    for start, stop in zip(starts, [*starts[1:], len(texts)], strict=True):
        yield texts[start:stop]


def _find_keys(sorted_keys: Array, keys: Array) -> IndexArray:
    """Return the index of each of `keys` in `sorted_keys`, or `len(sorted_keys)` if it is absent."""
    indices = sorted_keys.searchsorted(keys)
    indices[sorted_keys.take(indices, mode="clip") != keys] = len(sorted_keys)
    return np.asarray(indices)


@dataclass(frozen=True)
class _NgramCounts:
    """The weighted counts of one order. Each array has a final 0 for an unseen n-gram or context."""

    ngram_counts: FloatArray
    context_counts: FloatArray
    successor_counts: FloatArray  # distinct symbols that follow each context

    def interpolate_probabilities(
        self, lower_order: FloatArray, ngram_indices: IndexArray, context_indices: IndexArray
    ) -> FloatArray:
        """Apply Witten-Bell interpolation to the probabilities `lower_order`. All shapes are (n_symbols,)."""
        successor_counts = self.successor_counts[context_indices]
        totals = self.context_counts[context_indices] + successor_counts
        numerators = self.ngram_counts[ngram_indices] + successor_counts * lower_order
        return np.asarray(np.divide(numerators, totals, out=lower_order.copy(), where=totals > 0))


@dataclass(frozen=True)
class _NgramVocabulary:
    """The sorted keys of the n-grams and contexts of one order."""

    ngram_keys: Array
    context_keys: Array
    context_indices: IndexArray  # (n_ngrams,)

    @classmethod
    def from_keys(cls, contexts: Array, ngrams: Array) -> tuple[Self, IndexArray]:
        """Return the vocabulary, and the n-gram index of each symbol."""
        ngram_keys, ngram_indices = np.unique(ngrams, return_inverse=True)
        ngram_contexts = np.empty_like(ngram_keys)
        ngram_contexts[ngram_indices] = contexts
        return cls(ngram_keys, *np.unique(ngram_contexts, return_inverse=True)), ngram_indices

    def count_ngrams(self, ngram_indices: IndexArray, weights: FloatArray) -> _NgramCounts:
        """Count the occurrences `ngram_indices` with `weights`, both of shape (n_symbols,)."""
        counts: Any = np.bincount(ngram_indices, weights, len(self.ngram_keys))
        context_counts: Any = np.bincount(self.context_indices, counts)
        successor_counts: Any = np.bincount(self.context_indices, counts > 0)
        return _NgramCounts(*(np.append(part, 0.0) for part in (counts, context_counts, successor_counts)))


@exclude_caches_from_pickle
@dataclass(frozen=True)
class NgramExtractor(FeatureExtractor):
    """One row per character and one for the end of the text: its surprisal in bits.

    The model is a character n-gram model with Witten-Bell interpolation, of the lowercased `texts`. Only the
    texts are saved, since they are smaller than their counts.
    """

    texts: tuple[str, ...]
    weights: FloatArray  # (n_texts,)

    @cached_property
    def _tables(self) -> list[tuple[_NgramVocabulary, _NgramCounts]]:
        symbol_weights = self.weights.repeat(_count_symbols(self.texts))
        tables = []
        for contexts, ngrams in _iter_ngram_keys(self.texts, NGRAM_ORDER):
            vocabulary, ngram_indices = _NgramVocabulary.from_keys(contexts, ngrams)
            tables.append((vocabulary, vocabulary.count_ngrams(ngram_indices, symbol_weights)))
        return tables

    def fit(self, X: Sequence[str]) -> Self:
        return replace(self, texts=tuple(X), weights=np.ones(len(X)))

    def transform(self, X: Sequence[str]) -> FeatureRows:
        batches = []
        for texts in _iter_text_batches(X):
            probabilities = np.full(_count_symbols(texts).sum(), _BASE_PROBABILITY)
            keys = _iter_ngram_keys(texts, NGRAM_ORDER)
            for (vocabulary, counts), (contexts, ngrams) in zip(self._tables, keys, strict=True):
                probabilities = counts.interpolate_probabilities(
                    probabilities,
                    _find_keys(vocabulary.ngram_keys, ngrams),
                    _find_keys(vocabulary.context_keys, contexts),
                )
            batches.append(probabilities)
        return _build_surprisal_rows(np.concatenate(batches), X)

    def transform_held_out(self, folds: Folds) -> FeatureRows:
        """Transform each of `texts` with the counts of its fold's training texts. Each is tested once."""
        text_indices = np.arange(len(self.texts)).repeat(_count_symbols(self.texts))
        probabilities = np.full(len(text_indices), _BASE_PROBABILITY)
        for contexts, ngrams in _iter_ngram_keys(self.texts, NGRAM_ORDER):
            vocabulary, ngram_indices = _NgramVocabulary.from_keys(contexts, ngrams)
            for train, test in folds:
                weights = np.zeros(len(self.texts))
                weights[train] = self.weights[train]
                counts = vocabulary.count_ngrams(ngram_indices, weights[text_indices])
                is_tested = np.isin(text_indices, test, kind="table")
                tested_ngrams = ngram_indices[is_tested]
                probabilities[is_tested] = counts.interpolate_probabilities(
                    probabilities[is_tested], tested_ngrams, vocabulary.context_indices[tested_ngrams]
                )
        return _build_surprisal_rows(probabilities, self.texts)

    def get_feature_names_out(self) -> list[str]:
        return ["surprisal"]

    @classmethod
    def build_codec(cls) -> s.FieldCodec:
        return s.record(
            cls,
            texts=s.tuple_of(s.text, "texts"),
            weights=s.floats("texts", above=0, high=1e100),
            order=s.constant(NGRAM_ORDER),
            base_probability=s.constant(_BASE_PROBABILITY),
        )


def _build_surprisal_rows(probabilities: FloatArray, texts: Sequence[str]) -> FeatureRows:
    surprisals = -np.log2(np.maximum(probabilities, np.finfo(float).tiny))
    return FeatureRows(surprisals[:, None], _count_symbols(texts))


def compute_text_sketches(texts: Sequence[str]) -> FloatArray:
    """Return signed hashed trigram counts of unit norm, (n_texts, 32). Similar texts get similar rows."""
    batches = []
    for batch in _iter_text_batches(texts):
        *_, (_, keys) = _iter_ngram_keys(batch, _SKETCH_ORDER)
        cells = np.arange(len(batch)).repeat(_count_symbols(batch)) * _SKETCH_SIZE
        cells += (keys % np.uint64(_SKETCH_SIZE)).astype(np.intp)
        # Continuous values, so that distinct texts have distinct sketches.
        batches.append(np.bincount(cells, keys.view(np.int64) / 2.0**63, len(batch) * _SKETCH_SIZE))
    sketches = np.concatenate(batches).reshape(-1, _SKETCH_SIZE)
    return np.asarray(sketches / np.linalg.norm(sketches, axis=1, keepdims=True))


@dataclass(frozen=True)
class TfidfVocabulary:
    """The character n-grams, of orders 1 to 5, that occur in the most texts. Its vectors are sparse."""

    keys: Array  # sorted n-gram hashes
    idf: FloatArray

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> Self:
        keys = np.unique(np.concatenate([ngrams for _, ngrams in _iter_ngram_keys(texts, _TFIDF_ORDER)]))
        counts = cls(keys, np.ones(len(keys)))._count_ngrams(texts)
        frequencies = np.bincount(counts.indices, minlength=len(keys))
        selected = np.sort(np.argsort(-frequencies, kind="stable")[:_MAX_TFIDF_FEATURES])
        return cls(keys[selected], 1 + np.log((1 + len(texts)) / (1 + frequencies[selected])))

    def transform(self, texts: Sequence[str]) -> Any:
        """Return a CSR array (n_texts, n_keys) of logarithmic counts times `idf`, with rows of unit norm."""
        vectors = self._count_ngrams(texts)
        vectors.data = (1 + np.log(vectors.data)) * self.idf[vectors.indices]
        norms = np.sqrt(vectors.power(2).sum(axis=1))
        vectors.data /= norms.repeat(np.diff(vectors.indptr))
        return vectors

    def attribute_to_symbols(self, text: str, coefficients: FloatArray) -> FloatArray:
        """Sum `coefficients` (n_keys,) times `idf` over the n-grams centered on each symbol of `text`."""
        weights = np.append(coefficients * self.idf, 0)
        totals = np.zeros(len(text) + 1)
        for index, (_, ngrams) in enumerate(_iter_ngram_keys([text], _TFIDF_ORDER)):
            centers = np.maximum(np.arange(len(ngrams)) - index // 2, 0)
            np.add.at(totals, centers, weights[_find_keys(self.keys, ngrams)])
        return totals

    def _count_ngrams(self, texts: Sequence[str]) -> Any:
        batches = []
        for batch in _iter_text_batches(texts):
            keys = np.concatenate([ngrams for _, ngrams in _iter_ngram_keys(batch, _TFIDF_ORDER)])
            columns = _find_keys(self.keys, keys)
            rows = np.tile(np.arange(len(batch)).repeat(_count_symbols(batch)), _TFIDF_ORDER)
            is_known = columns < len(self.keys)
            coordinates = rows[is_known].astype(np.int32), columns[is_known].astype(np.int32)
            shape = len(batch), len(self.keys)
            batches.append(sparse.csr_array((np.ones(len(coordinates[0])), coordinates), shape))
        return sparse.vstack(batches, format="csr")


TFIDF_CODEC = s.record(
    TfidfVocabulary,
    keys=s.array(np.uint64, "n-grams").with_constraint(lambda keys: (keys[1:] > keys[:-1]).all(), "rise"),
    idf=s.floats("n-grams", low=1, high=1e3),
    order=s.constant(_TFIDF_ORDER),
)


@dataclass(frozen=True)
class SentenceExtractor(FeatureExtractor):
    """One row per text: its embedding by a sentence-transformers model, with unit norm."""

    is_data_dependent = False

    encoder: EncoderRecord
    n_features: int
    device: Any = None

    @classmethod
    def from_encoder(cls, encoder: EncoderRecord, device: Any) -> Self:
        return cls(encoder, _embed_texts(encoder, device, [""]).shape[1], device)

    def transform(self, X: Sequence[str]) -> FeatureRows:
        embeddings = _embed_texts(self.encoder, self.device, X)
        if embeddings.shape[1] != self.n_features:
            raise ValueError(
                f"The encoder {self.encoder.name!r} gives {embeddings.shape[1]} features; "
                f"expected {self.n_features}."
            )
        return FeatureRows.from_matrix(embeddings)

    def get_feature_names_out(self) -> list[str]:
        return [f"embedding[{index + 1}]" for index in range(self.n_features)]

    @classmethod
    def build_codec(cls) -> s.FieldCodec:
        return s.record(cls, encoder=ENCODER_RECORD_CODEC, n_features=s.count("dimensions", low=1))


# Also serializes the encoder calls, since a tokenizer is not thread-safe.
_embedding_lock = Lock()


@functools.lru_cache(1)
def _get_embedding_cache(encoder: EncoderRecord, device: Any) -> OrderedDict[int, Array]:
    """Return the recent embeddings by text digest, so that evaluation embeds each text once."""
    return OrderedDict()


def _embed_texts(encoder: EncoderRecord, device: Any, texts: Sequence[str]) -> FloatArray:
    """Return unit embeddings of shape (n_texts, n_dimensions)."""
    model = load_sentence_encoder(encoder, device)
    digests = {text: xxhash.xxh3_128_intdigest(text.encode()) for text in texts}
    with _embedding_lock:
        cache = _get_embedding_cache(encoder, device)
        # Batches of similar lengths need little padding.
        pending = sorted((text for text, digest in digests.items() if digest not in cache), key=len)
        with enter_inference_mode(), show_progress_bar("Encoding text", quiet=not pending) as progress:
            for start in range(0, len(pending), _EMBEDDING_BATCH_SIZE):
                batch = pending[start : start + _EMBEDDING_BATCH_SIZE]
                vectors = model.encode(batch, normalize_embeddings=True, show_progress_bar=False)
                cache.update(zip(map(digests.__getitem__, batch), vectors, strict=True))
                progress(start + len(batch), len(pending))
        embeddings = np.array([cache[digests[text]] for text in texts], np.float64)
        while len(cache) > _MAX_CACHED_EMBEDDINGS:
            cache.popitem(last=False)
    return embeddings


def find_text_spans(original: str, contributions: FloatArray, min_contribution: float) -> list[TextSpan]:
    """Return up to 3 disjoint spans of `original` with the largest sums of `contributions`, largest first.

    contributions : one value per character of `clean_text(original)`. Spans are extended to whole words.
    """
    text = clean_text(original)
    remaining = contributions.copy()
    barrier = -np.abs(contributions).sum() - 1
    spans: list[TextSpan] = []
    while text and len(spans) < _MAX_SPAN_COUNT:
        sums = np.append(0, remaining.cumsum())
        stop = int((sums - np.minimum.accumulate(sums)).argmax())
        start = int(sums[: stop + 1].argmin())
        if (contribution := float(sums[stop] - sums[start])) <= min_contribution:
            break
        remaining[start:stop] = barrier
        start, stop = _align_to_words(text, start, stop)
        if start == stop:
            continue
        remaining[start:stop] = barrier
        start, stop = (_map_to_original_offset(original, offset) for offset in (start, stop))
        substring = original[start:stop].rstrip()
        spans.append(TextSpan(start, start + len(substring), substring, contribution))
    return spans


def _align_to_words(text: str, start: int, stop: int) -> tuple[int, int]:
    """Strip the spaces around `text[start:stop]`, and extend it to the ends of its first and last words."""
    if (match := re.compile(r"\S(.*\S)?").search(text, start, stop)) is None:
        return start, start
    start, stop = match.span()
    word_start = text.rfind(" ", 0, start) + 1
    word_stop = f"{text} ".index(" ", stop)
    if f"{text} ".index(" ", start) - word_start > _MAX_WORD_LENGTH:
        word_start = start
    if word_stop - (text.rfind(" ", 0, stop) + 1) > _MAX_WORD_LENGTH:
        word_stop = stop
    return word_start, word_stop


def _map_to_original_offset(original: str, offset: int) -> int:
    """Return the length of the longest prefix of `original` with at most `offset` cleaned characters."""
    lengths = range(len(original) + 1)
    return bisect.bisect_right(lengths, offset, key=lambda length: len(clean_text(original[:length]))) - 1
