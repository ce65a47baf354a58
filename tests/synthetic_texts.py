"""Seeded generators of maintenance notes and advertisements."""

import numpy as np

_NOTE_PARTS = (
    ("the day shift", "our fitter", "the night crew", "a contractor", "the operator", "maintenance"),
    ("checked", "cleaned", "replaced", "tightened", "oiled", "inspected", "restarted"),
    ("the pump", "the inlet valve", "both filters", "the motor bearing", "the drive belt", "the seal"),
    ("before the start", "after the test run", "at noon", "without a problem", "as planned", "again today"),
)
_ADVERTISEMENT_PARTS = (
    ("WIN", "Claim", "Grab", "Unlock"),
    ("a FREE cruise", "your $500 voucher", "100% bonus", "a luxury watch"),
    ("call 0800-555-0199", "text YES to 80088", "visit prizes.example", "reply NOW!!!"),
)


def _make_sentences(parts, count, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(str(rng.choice(choices)) for choices in parts) for _ in range(count)]


def make_notes(count, seed=0):
    return _make_sentences(_NOTE_PARTS, count, seed)


def make_advertisements(count, seed=0):
    return _make_sentences(_ADVERTISEMENT_PARTS, count, seed)
