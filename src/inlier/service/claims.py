"""Verification of claims: exponential backoff after rejections, and redaction for unauthenticated callers."""

import hashlib
import math
import time
from collections import Counter
from collections.abc import Sequence

from fastapi import HTTPException

from inlier._data.text import normalize_whitespace
from inlier.service.access import create_unauthorized_error
from inlier.service.bodies import JsonRow
from inlier.service.loaded_model import BatchingScorer, LoadedModel
from inlier.service.state_file import StateFile

# At a reject rate of 25%, a genuine subject has this many consecutive rejections once in a million tries.
THROTTLE_REJECTION_THRESHOLD = 10
MAX_CLAIMS_WITHOUT_TOKEN = 2 * THROTTLE_REJECTION_THRESHOLD
MAX_DELAY_SECONDS = 60
_REJECTION_RETENTION_SECONDS = 3600
# A verdict starts with the row's id, the prediction, the score, the p-value and the subject.
SUBJECT_INDEX = 4


def _hash_subject(subject: str) -> bytes:
    return hashlib.sha256(subject.encode()).digest()[:16]


def _compute_backoff(rejection_count: int) -> float:
    return (
        0
        if rejection_count < THROTTLE_REJECTION_THRESHOLD
        else min(2 ** min(rejection_count - THROTTLE_REJECTION_THRESHOLD, 30), MAX_DELAY_SECONDS)
    )


def count_claims(state_file: StateFile, subjects: Sequence[str], accepted: Sequence[bool]) -> list[int]:
    """Record one request's verdicts in order, and return each claim's delay in seconds.

    A claim with a nonzero delay is not counted, and its verdict must be withheld. Names that are not enrolled
    are counted alike, so that a delay does not reveal who is. Raises `StateFileError` if the counts cannot be
    saved, whatever the verdicts are.
    """
    keys = list(map(_hash_subject, subjects))
    delays = []
    with state_file.begin_transaction() as connection:
        now = time.time()
        query = "SELECT count, time FROM rejections WHERE subject = ? AND time > ?"
        runs = {
            key: connection.execute(query, [key, now - _REJECTION_RETENTION_SECONDS]).fetchone() or (0, now)
            for key in set(keys)
        }
        new_counts = {}
        for key, is_accepted in zip(keys, accepted, strict=True):
            rejection_count, last_time = runs[key]
            delay = max(math.ceil(_compute_backoff(rejection_count) - max(now - last_time, 0)), 0)
            delays.append(delay)
            if not delay:
                new_counts[key] = 0 if is_accepted else rejection_count + 1
                runs[key] = new_counts[key], now
        # An acceptance is written and then deleted, so it dirties every page that a rejection does. Otherwise
        # a full disk would fail only the rejections, and allow unlimited uncounted guesses.
        connection.executemany(
            "REPLACE INTO rejections VALUES (?, ?, ?)",
            [(key, rejection_count, now) for key, rejection_count in new_counts.items()],
        )
        connection.executemany(
            "DELETE FROM rejections WHERE subject = ?",
            [[key] for key, rejection_count in new_counts.items() if not rejection_count],
        )
        connection.execute("DELETE FROM rejections WHERE time < ?", [now - _REJECTION_RETENTION_SECONDS])
    return delays


def reset_rejection_count(state_file: StateFile, subject: str) -> None:
    with state_file.begin_transaction() as connection:
        connection.execute("DELETE FROM rejections WHERE subject = ?", [_hash_subject(subject)])


async def verify_claims(
    loaded_model: LoadedModel,
    scorer: BatchingScorer,
    state_file: StateFile | None,
    rows: list[JsonRow],
    explain: bool,
    has_token: bool,
) -> list[JsonRow]:
    """Return a verdict for each row. `state` holds the throttle's counts; None disables the throttle."""
    column = loaded_model.model.columns.select_by_role("subject")[0]
    names = ["" if row[column] is None else normalize_whitespace(str(row[column])) for row in rows]
    if has_token:
        verdicts = await scorer.score_rows(loaded_model, rows, explain)
    elif explain:
        raise create_unauthorized_error("Giving reasons about a subject")
    elif state_file is not None and max(Counter(names).values(), default=0) > MAX_CLAIMS_WITHOUT_TOKEN:
        raise HTTPException(
            413, f"Without the token, a request may claim a subject at most {MAX_CLAIMS_WITHOUT_TOKEN} times."
        )
    else:
        verdicts = await _compute_redacted_verdicts(loaded_model, scorer, rows, column, names)
    if state_file is None:
        return verdicts
    return throttle_verdicts(state_file, names, verdicts, SUBJECT_INDEX if has_token else -1)


def throttle_verdicts(
    state_file: StateFile, names: Sequence[str], verdicts: list[JsonRow], subject_index: int | None
) -> list[JsonRow]:
    """Count each verdict against its subject in `names`, and withhold those that must wait.

    A withheld verdict keeps its id, and its field at `subject_index` unless that is None.
    """
    if not verdicts:
        return verdicts
    delays = count_claims(state_file, names, [verdict["prediction"] == "normal" for verdict in verdicts])
    if min_delay := min(delays):
        detail = f"Every subject of this request was rejected too often. Retry in {min_delay} s."
        raise HTTPException(429, detail, {"Retry-After": str(min_delay)})
    return [
        _withhold_verdict(verdict, delay, subject_index) if delay else verdict
        for verdict, delay in zip(verdicts, delays, strict=True)
    ]


def _withhold_verdict(verdict: JsonRow, delay: int, subject_index: int | None) -> JsonRow:
    """Keep only the row's id and subject. Predict "anomaly", so that no client reads it as accepted."""
    keys = list(verdict)
    identifiers = {keys[index]: verdict[keys[index]] for index in (0, subject_index) if index is not None}
    return dict.fromkeys(keys) | identifiers | {"prediction": "anomaly", "retry_after": delay}


async def _compute_redacted_verdicts(
    loaded_model: LoadedModel, scorer: BatchingScorer, rows: list[JsonRow], column: str, names: list[str]
) -> list[JsonRow]:
    """Return predictions only. Unknown subjects are scored too, or timing would reveal who is enrolled."""
    model = loaded_model.subjects_model
    assert model is not None
    decoy_subject = model.get_any_subject()
    is_enrolled = {name: model.get_record(name) is not None for name in names}
    rows = [
        row if is_enrolled[name] else row | {column: decoy_subject}
        for row, name in zip(rows, names, strict=True)
    ]
    verdicts = []
    for verdict, name in zip(await scorer.score_rows(loaded_model, rows, False), names, strict=True):
        (id_column, row_id), (_, prediction), _, _, (subject_column, _) = verdict.items()
        verdicts.append(
            {
                id_column: row_id,
                "prediction": prediction if is_enrolled[name] else "anomaly",
                subject_column: name,
            }
        )
    return verdicts
