"""Normalization and approximate matching of column names and category labels."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from inlier._utils.typing import Array

_MIN_FREE_TEXT_WORDS = 3
# The scripts without spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED_CHARACTER = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_UNSPACED_WORD_LENGTH = 3


def normalize_whitespace(text: str) -> str:
    """Strip and collapse whitespace, and apply Unicode NFC normalization."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def casefold_text(text: str) -> str:
    """Normalize a name for comparison: collapse whitespace, apply NFKC and fold case."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def are_sentences(texts: Collection[str]) -> bool:
    """Return whether `texts` average at least 3 words, unlike identifiers, names and codes."""
    word_count = sum(
        len(text.split()) + len(_UNSPACED_CHARACTER.findall(text)) / _UNSPACED_WORD_LENGTH for text in texts
    )
    return word_count >= _MIN_FREE_TEXT_WORDS * len(texts) > 0


def format_number_label(number: float) -> str:
    """Format `number` as a label: 3.0 gives "3", and NaN an empty string."""
    return "" if math.isnan(number) else repr(float(number)).removesuffix(".0")


def normalize_label(text: str) -> str:
    """Normalize a label for approximate matching: "OK." gives "ok", and "1.0" gives "1"."""
    text = casefold_text(text)
    text = text.removesuffix(".") or text
    return format_number_label(float(text)) if re.fullmatch(r"[-+]?\d{1,15}(\.\d*)?", text) else text


def find_canonical_spellings(counts: Mapping[str, int], min_length: int = 0) -> dict[str, str]:
    """Map each text to its most frequent normalized match with at least `min_length` characters."""
    most_frequent: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        if len(text) >= min_length:
            most_frequent.setdefault(normalize_label(text), text)
    return {text: most_frequent.get(normalize_label(text), text) for text in counts}


def unify_spellings(texts: Array) -> Array:
    """Replace variants such as "OK" and "ok" with their most frequent spelling. None is preserved."""
    values = texts.tolist()
    spellings = find_canonical_spellings(Counter(text for text in values if text is not None))
    return np.fromiter(map(spellings.get, values), object, len(values))


class Vocabulary:
    """Known names or labels, looked up by exact spelling and then by a unique normalized match."""

    def __init__(self, known: Iterable[str]) -> None:
        self._exact = {text: text for text in known}
        self._normalized: dict[str, str | None] = {}
        for text in self._exact:
            key = normalize_label(text)
            self._normalized[key] = None if key in self._normalized else text

    def find_match(self, text: str) -> str | None:
        """Return the known spelling of `text`, or None."""
        return (
            self._exact.get(text)
            or self._exact.get(normalize_whitespace(text))
            or self._normalized.get(normalize_label(text))
        )
