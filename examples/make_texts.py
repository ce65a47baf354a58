"""Write synthetic maintenance notes to notes.csv, notes_new.csv and notes_labeled.csv."""

import csv
import random
from pathlib import Path

NOTE_PARTS = (
    ("day shift", "night shift", "the fitter", "a contractor", "the operator"),
    ("checked", "cleaned", "replaced", "tightened", "oiled", "inspected"),
    ("the pump", "the inlet valve", "both filters", "the motor bearing", "the drive belt"),
    ("before the start", "after the test run", "at noon", "without a problem", "as planned"),
)
INCIDENT_PARTS = (
    ("smoke from", "sparks near", "loud knocking in", "coolant pouring from"),
    ("the pump", "the motor bearing", "the drive belt"),
    ("- line stopped", "- area evacuated", "- supervisor called"),
)


def make_rows(parts, row_count):
    """Return rows of a note and a duration in minutes."""
    return [[" ".join(map(random.choice, parts)), round(random.gauss(30, 5))] for _ in range(row_count)]


def write_table(name, header, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


random.seed(0)
notes = make_rows(NOTE_PARTS, 150)
write_table("notes.csv", ["note", "minutes"], notes)
new_rows = [notes[0], ["the fitter oiled the pump, burning smell", 31], [notes[1][0], 240]]
write_table("notes_new.csv", ["note", "minutes"], new_rows)
labeled_rows = [[*row, "routine"] for row in notes]
labeled_rows += [[*row, "incident"] for row in make_rows(INCIDENT_PARTS, 10)]
random.shuffle(labeled_rows)
write_table("notes_labeled.csv", ["note", "minutes", "kind"], labeled_rows)
