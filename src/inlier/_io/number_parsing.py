"""Parsing of locale-formatted numbers, missing-value tokens and units."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

from inlier._data.text import casefold_text

_MISSING_TOKENS = frozenset(
    {
        "",
        "?",
        "\N{FULLWIDTH QUESTION MARK}",
        "na",
        "n/a",
        "n.a.",
        "#n/a",
        "<na>",
        "nan",
        "nat",
        "null",
        "<null>",
    }
)
# The status words of loggers and historians, and LibreOffice's error codes.
_FAILURE_WORDS = frozenset(
    {
        *("unavailable", "not available", "unknown", "undefined", "offline", "no data", "nodata"),
        *("bad input", "i/o timeout", "comm fail", *(f"err:{code}" for code in range(501, 541))),
    }
)
# Spreadsheet errors in any language, such as #DIV/0! or #WERT!, and the NaN of Microsoft's C library.
_ERROR_CODE = re.compile(r"#[¡¿]?[^\W\d][\w/]*[!?]|#n/?[dv]|-?1\.#(ind|qnan)0*")
# In a text column these can be valid categories, such as the fault "none" or the blood group "-".
_NUMERIC_MISSING_TOKENS = (
    _MISSING_TOKENS
    | _FAILURE_WORDS
    | {"none", "missing", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "nil", "\\n", "(empty)"}
)
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE | re.ASCII)

CURRENCIES = "$€£¥₹"
_PADDING = CURRENCIES + " "
_GROUPED = r"[1-9]\d{0,2}(?:[%s' \N{RIGHT SINGLE QUOTATION MARK}]\d{3})+"
_NUMBER = r"(?:(?:\d+|%s)(?:[%s]\d*)?|[%s]\d+)(?:e[-+]?\d+)?"
_PATTERN_BY_DECIMAL_MARK = {
    mark: re.compile(_NUMBER % (_GROUPED % thousands, mark, mark)) for mark, thousands in (".,", ",.")
}

_MAX_VOTES = 2000

AMBIGUOUS_NUMBER_PATTERN = r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*"
"""Matches a cell such as 1.500, whose point may be a thousands separator."""

_UNIT = re.compile(
    r"[(\[].*[)\]]|(?!#).*[°%/].*|units?|deg ?[cf]?"
    r"|[kmcμnh]?(m|g|s|v|a|w|pa|hz|l|n|j|bar)|rpm|psi|pp[mb]|sec|min"
    r"|[kmgtp]i?b(ps)?|b|bps|bytes?|[kmg]?wh|[gt](w|hz)|dbm?|volts?|amps?|lbs?|ft|mph|kts?|knots?"
)


def is_missing_token(text: str, in_numeric_column: bool = False) -> bool:
    """Return whether `text` denotes a missing value. Numeric columns accept more tokens."""
    token = text.strip().lower()
    if not in_numeric_column:
        return token in _MISSING_TOKENS
    return token in _NUMERIC_MISSING_TOKENS or ("#" in token and is_failure_token(token))


def is_failure_token(text: str) -> bool:
    """Return whether `text` reports a failed formula or reading, such as #DIV/0! or "unavailable"."""
    token = text.strip().lower()
    return token in _FAILURE_WORDS or _ERROR_CODE.fullmatch(token) is not None


def is_unit(text: str) -> bool:
    """Return whether `text` is a unit of measurement. The spreadsheet error #DIV/0! is not."""
    return _UNIT.fullmatch(casefold_text(text)) is not None


def parse_number_candidates(text: str) -> dict[str, float]:
    """Map each decimal mark under which `text` is a valid number to the parsed value."""
    body = casefold_text(text).replace("\N{MINUS SIGN}", "-").strip(_PADDING)
    is_negative = True
    if body.startswith("(") and body.endswith(")"):
        body = body[1:-1]
    elif body.startswith("-"):
        body = body[1:]
    elif body.endswith("-"):
        body = body[:-1]
    else:
        body = body.removeprefix("+")
        is_negative = False
    divisor = (-1 if is_negative else 1) * (100 if body.endswith("%") else 1)
    body = body.removesuffix("%").strip(_PADDING)
    return {
        mark: float(re.sub(rf"[^\d{mark}e+-]", "", body).replace(",", ".")) / divisor
        for mark, pattern in _PATTERN_BY_DECIMAL_MARK.items()
        if pattern.fullmatch(body)
    }


def find_currency_symbols(texts: Iterable[str]) -> list[str]:
    """Return the currency symbols in `texts`, in order of first occurrence."""
    joined_text = unicodedata.normalize("NFKC", "".join(texts))
    return sorted((symbol for symbol in CURRENCIES if symbol in joined_text), key=joined_text.index)


def is_number(text: str) -> bool:
    """Return whether `text` is a valid number under either decimal mark."""
    return bool(parse_number_candidates(text))


def extract_numbers(texts: Iterable[str]) -> list[float]:
    """Parse the numeric entries of `texts`, preferring the decimal point."""
    return [
        next(iter(candidates.values())) for candidates in map(parse_number_candidates, texts) if candidates
    ]


def parse_missing_codes(codes: Iterable[str]) -> list[float]:
    """Parse the numeric entries of `codes`, including the spellings of infinity."""
    return [
        number
        for code in codes
        for number in ([float(code)] if _INFINITY.fullmatch(code) else extract_numbers([code]))
    ]


def detect_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark that most of `texts` require, or None if none requires one."""
    marked = itertools.islice((text for text in texts if "," in text or "." in text), _MAX_VOTES)
    votes = [
        next(iter(candidates)) for candidates in map(parse_number_candidates, marked) if len(candidates) == 1
    ]
    return max(".,", key=votes.count) if votes else None
