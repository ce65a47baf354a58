"""Infer each column's role. A column is excluded only if its values show that it is not a measurement."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from inlier._data.text import Vocabulary, are_sentences, casefold_text, format_number_label
from inlier._io import quantities
from inlier._io.number_parsing import is_number
from inlier._io.options import MAX_CATEGORIES, ColumnOptions, TableError, quote_text
from inlier._io.table import Table, TextArray, has_fractional_part
from inlier._io.timestamp_parsing import is_timestamp
from inlier._io.vectors import find_vector_lengths, list_element_names
from inlier._utils.typing import FloatArray
from inlier.tables import counters

TEXT_ROLE = "text feature"
"""Free text that a model learns from. Free text that is left out has the role "text"."""
FEATURE_ROLES = ("number", "category", "days", "duration", "pair", "blank", TEXT_ROLE)
"""A blank column was empty in training. Label, subject, group, time, id and ignored are explicit roles.
The inferred roles that exclude a column are empty, date, counter, identifier, text and label-like."""

_COMPATIBLE_OPTIONS = {
    *((option, "--id") for option in ("--by", "--group", "--time")),
    *((option, "--ignore") for option in ("--id", "--group", "--time")),
}

# Patterns for column names. A match is only a hint, which the values must confirm.
_ID = r"id|uuid|guid|uid|identifier|编号|序号"
_NUMBERING = r"no|nr|num|number|serial|key|code|name|row|record|mrn"
_PERSON = r"subject|user|person|participant|patient"
_MACHINE = r"machine|device"
_COUNTER = (
    r"index|idx|counter|seq|sequence|session|sitting|rep|repetition|trial|attempt|run|round|batch|block|cycle"
    r"|iteration|epoch|visit|day|sample"
)
_PATTERNS = {
    "sure id": rf".+ ({_ID})|id .+|({_PERSON}|{_MACHINE}) ?(id|name|no|nr|number)|index level \d+",
    "likely id": rf"{_ID}|{_PERSON}|{_MACHINE}|unnamed 0|index",
    "possible id": rf"(.* )?({_NUMBERING})",
    "id": rf"(.* )?({_ID})|id .+|({_PERSON}) ?(id|name|no|nr|number)?|index level \d+",
    "subject": rf"({_PERSON}|{_MACHINE}) ?(id|name|no|nr|number)?",
    "counter": rf"(?!.*\bper\b)(.* )?({_COUNTER})|({_COUNTER}) (.* )?({_NUMBERING})",
    "date": r"(?!.* to date)(.* )?(date|datetime|timestamp|datum|ts|日期)|(date|datetime|timestamp) .*",
    "clock": r"(time|t|elapsed|zeit|时间|ts)( .*)?|.* (time|t|elapsed|zeit|时间)",
    "time of day": r"((start|end|local|event|log|sample|clock|utc|date) )?(time|t|zeit|uhrzeit|clock|时间)"
    r"( (of day|stamp|utc|local|s|ms|sec))?",
    "meter": r"(.* )?(hours|minutes|seconds|uptime|runtime|odometer|mileage|meter|counter|total|cumulative"
    r"|energy|kwh|cycles|heartbeat|watchdog)( .*)?",
    "angle": r"(.* )?((wind)?(direction|dir)|wd|angle|heading|azimuth|yaw)( .*)?",
    "text": r"(.* )?(comments?|notes?|remarks?|description|message)",
    "label": r"(is |has |true )?(label|labels|class|target|outcome|diagnosis|diagnose|ground truth|标签|诊断"
    r"|anomaly|anomalous|outlier|fraud|attack|impostor|imposter|genuine|normal|abnormal)"
    r"( label| flag| class)?",
    "perhaps label": r"(.* )?(label|fault|faulty|failure|failed|defect|defective|disease|result|verdict"
    r"|prediction)|y|(.* )?diagnosis( code)?",
    "status": r"status|state|flag",
    "perhaps flag": r"(is )?(bad|good|ok)|.* (anomaly|outlier|fraud)",
    "nameless": r"(column|unnamed |index level )\d+",
}
_COMPILED_PATTERNS = {hint: re.compile(pattern) for hint, pattern in _PATTERNS.items()}


_LABEL_VALUES = {
    *("anomaly", "anomalous", "abnormal", "outlier", "fault", "faulty", "fail", "failed", "failure", "fraud"),
    *("malignant", "impostor", "imposter", "attack", "defect", "defective", "broken", "nok", "sick"),
    *("bad", "diseased", "spam", "intrusion", "alarm", "error", "ng", "healthy", "benign"),
}
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?")
_DAY = r"(0[1-9]|[12]\d|3[01])"
_MONTH = r"(0[1-9]|1[0-2])"
_DAY_AND_MONTH = re.compile(rf"{_DAY}/{_MONTH}|{_MONTH}/{_DAY}|[0-3]?\d\.[01]?\d\.")
_TYPE_PREDICATES = {
    "number": is_number,
    "duration": quantities.is_duration,
    "days": is_timestamp,
    "pair": quantities.is_number_pair,
}
_MAX_CLASS_COUNT = 30
_MAX_CODE_COUNT = 10
_VALUE_SAMPLE_SIZE = 500


def infer_name_hints(name: str) -> set[str]:
    """Return the hints that a column name matches, such as "date", "counter" or "likely id"."""
    words = " ".join(re.findall(r"[^\W_]+", casefold_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))
    if name.strip() == "#":
        return {"likely id"}
    return {hint for hint, pattern in _COMPILED_PATTERNS.items() if pattern.fullmatch(words)}


class _RoleInferrer:
    """Infers the roles of one table's columns."""

    def __init__(self, table: Table, subjects: TextArray | None, label: str | None) -> None:
        self._table = table
        self._label = label
        self._sequences = counters.SequenceAnalyzer(len(table), subjects)
        self.count_values = cache(self._count_values)
        self.infer_feature_type = cache(self._infer_feature_type)

    def _count_values(self, name: str) -> Counter[str]:
        """Count the column's distinct non-missing values."""
        values = Counter(self._table.columns[name].to_texts().tolist())
        if len(values) > 2 * MAX_CATEGORIES:  # too many for normalization to bring under the limit
            return values
        return Counter(filter(None, self._table.parse_categories(name).tolist()))

    def _infer_feature_type(self, name: str) -> str:
        """Return the feature role that fits the majority of the column's cells."""
        cells = self._table.columns[name]
        unparsed_counts = cells.unparsed_counts
        numeric_count = np.count_nonzero(~np.isnan(cells.numeric_values))
        if not numeric_count + unparsed_counts.total():
            return "category" if self.count_values(name) else "blank"
        if name in self._table.categorical_columns:
            return "category"
        if not unparsed_counts or (
            len(unparsed_counts) <= 2 and len(np.unique(cells.numeric_values)) > _MAX_CODE_COUNT
        ):
            return "number"  # regardless of how often a token such as "not measured" occurs
        sample = unparsed_counts.most_common(_VALUE_SAMPLE_SIZE)
        scale = unparsed_counts.total() / sum(cell_count for _, cell_count in sample)
        for feature_type, matches_type in _TYPE_PREDICATES.items():
            cell_count = numeric_count * (feature_type == "number") + scale * sum(
                text_count for text, text_count in sample if matches_type(text)
            )
            # A few phrases, such as 3 days, 1 week and longer, are categories.
            is_phrase = feature_type in ("duration", "pair") and len(unparsed_counts) <= _MAX_CODE_COUNT
            if (
                cell_count >= (unparsed_counts.total() if is_phrase else 0)
                and 2 * cell_count >= numeric_count + unparsed_counts.total()
            ):
                return feature_type
        return "category"

    def is_mostly_unique(self, name: str) -> bool:
        """Return whether the column has a distinct value for at least 90% of the rows."""
        return len(self.count_values(name)) >= 0.9 * len(self._table)

    def infer_role(self, name: str) -> str:
        """Infer the role of a column that has no explicit role."""
        feature_type = self.infer_feature_type(name)
        hints = infer_name_hints(name)
        if name.startswith("__index_level_"):
            return "date" if feature_type == "days" else "identifier"
        if feature_type == "blank":  # without values, the name decides whether a future value is anomalous
            return "empty" if hints & {"nameless", "text", "label", "id", "date"} else feature_type
        if feature_type == "days" or (feature_type == "duration" and self._is_time_of_day(name, hints)):
            return "date"
        if feature_type == "duration":
            return feature_type
        if feature_type in ("pair", "category") and _are_dates_without_year(self.count_values(name)):
            return "date"
        if feature_type == "pair":  # 17/2024 is a file number or a week
            is_numbering = all(re.search(r"/ ?(19|20)\d\d$", text) for text in self.count_values(name))
            return "identifier" if is_numbering or "id" in hints else feature_type
        is_discrete = (
            feature_type == "category"
            or not has_fractional_part(self._table.columns[name].numeric_values).any()
        )
        if is_discrete and self.is_label_like(name) and not self._is_distinct_from_label(name):
            return "label-like"
        if feature_type == "category":
            return self._infer_text_role(name, hints)
        has_text = not all(map(is_number, self._table.columns[name].unparsed_counts))
        if (
            is_discrete
            and has_text
            and ("sure id" in hints or ("id" in hints and self.is_mostly_unique(name)))
        ):
            return "identifier"  # such as 17, 18, 18b
        return self._infer_numeric_role(name, hints)

    def find_outer_counters(self, names: Sequence[str]) -> list[str]:
        """Return the `names` that increment exactly where another counter column resets."""
        columns = {name: self._table.columns[name].numeric_values for name in names}
        integer_columns = {
            name: values for name, values in columns.items() if not has_fractional_part(values[:100]).any()
        }
        counter_columns = [
            values for values in integer_columns.values() if self._sequences.has_unit_steps(values)
        ]
        return [
            name
            for name, values in integer_columns.items()
            if any(self._sequences.is_outer_counter(values, counter) for counter in counter_columns)
        ]

    def is_definite_label(self, name: str) -> bool:
        """Return whether the column's name or values clearly identify it as an anomaly label."""
        has_label_name = "label" in infer_name_hints(name) or name in self._table.label_columns
        return has_label_name or not _LABEL_VALUES.isdisjoint(map(casefold_text, self.count_values(name)))

    def is_label_like(self, name: str) -> bool:
        """Return whether the column may be an anomaly label. A constant fault = 0 is a measurement."""
        hints = infer_name_hints(name)
        table = self._table
        is_unnamed_last = not (table.has_header or self._label) and name == next(reversed([*table.columns]))
        if self.infer_feature_type(name) == "number":
            # A status column is a measurement, unless its values duplicate the explicit label.
            may_duplicate_label = (
                "status" in hints and self._label is not None and len(self.count_values(self._label)) > 1
            )
            if not (
                is_unnamed_last or may_duplicate_label or hints & {"label", "perhaps label", "perhaps flag"}
            ):
                return False
            distinct_count = len(np.unique(table.columns[name].numeric_values))
            return (
                distinct_count <= _MAX_CLASS_COUNT
                if "label" in hints
                else distinct_count == 2 or (is_unnamed_last and distinct_count == 1)
            )
        distinct_count = len(self.count_values(name))
        if distinct_count > _MAX_CLASS_COUNT or hints & {"text", "id"}:
            return False
        return (
            self.is_definite_label(name)
            or is_unnamed_last
            or ("perhaps label" in hints and distinct_count > 1)
        )

    def _is_distinct_from_label(self, name: str) -> bool:
        """Return whether a label-like column, such as an ECG result, is distinct from the explicit label.

        A duplicate of the label has a value that almost never occurs in the majority class.
        """
        if (
            self._label is None
            or "label" in infer_name_hints(name)
            or len(self.count_values(self._label)) < 2
        ):
            return False
        is_majority = (
            self._table.parse_categories(self._label) == self.count_values(self._label).most_common(1)[0][0]
        )
        majority_counts = Counter(self._table.parse_categories(name)[is_majority].tolist())
        return all(majority_counts[value] >= 0.1 * count for value, count in self.count_values(name).items())

    def _is_time_of_day(self, name: str, hints: set[str]) -> bool:
        """Return whether cells such as 08:15:00 are times of day. Durations are not monotonic."""
        seconds = self._table.convert_unparsed_cells(
            name,
            lambda text: quantities.parse_duration(text) or 0.0,
            str,
            self._table.columns[name].numeric_values,
        )
        has_time_name = bool(hints & {"time of day", "date"})
        if self._sequences.is_nearly_monotonic(seconds):
            return has_time_name or counters.is_roughly_uniform(seconds)
        sample = list(self._table.columns[name].unparsed_counts)[:_VALUE_SAMPLE_SIZE]
        # Durations in a column named "time" start with 0: or 00:, or exceed 24.
        return (
            has_time_name
            and all(re.match(r"\s*([01]?\d|2[0-3]):", text) for text in sample)
            and any(re.match(r"\s*(0[1-9]|[12]\d):", text) for text in sample)
        )

    def _infer_text_role(self, name: str, hints: set[str]) -> str:
        """Infer the role of a text column: date, identifier, text or category."""
        values = self.count_values(name)
        sample = list(values)[:_VALUE_SAMPLE_SIZE]
        is_mostly_distinct = len(values) > 0.5 * values.total()
        has_digits = all(re.search(r"\d", text) for text in sample)
        if has_digits and hints & {"date", "time of day"}:
            return "date"
        if "id" in hints:
            return "identifier"
        if "text" in hints or (
            (is_mostly_distinct or len(values) > MAX_CATEGORIES) and are_sentences(sample)
        ):
            return "text"
        if (len(self._table) >= 5 or "possible id" in hints) and self.is_mostly_unique(name):
            return "identifier"
        if has_digits and self._is_increasing_code(name, sample):
            return "date"
        return "text" if is_mostly_distinct and len(values) > _MAX_CLASS_COUNT else "category"

    def _is_increasing_code(self, name: str, values: Sequence[str]) -> bool:
        """Return whether long numeric codes increase without recurring, like timestamps of unknown format."""
        digits = [re.findall(r"\d+", text) for text in values]
        if len(values) < _MAX_CODE_COUNT or any(
            len(parts) < 2 or len("".join(parts)) < 6 for parts in digits
        ):
            return False
        texts = self._table.columns[name].to_texts()
        keys = [[part.zfill(20) for part in parts] for parts in digits]
        is_increasing = np.mean([before < after for before, after in pairwise(keys)]) >= 0.9
        return bool(
            is_increasing and np.count_nonzero(texts[1:] != texts[:-1]) < 1.1 * len(self.count_values(name))
        )

    def _infer_numeric_role(self, name: str, hints: set[str]) -> str:
        """Infer the role of a numeric column: date, counter, identifier or number."""
        hint = (
            "Correct or empty the cell. If it stands for a missing value, pass it to --missing; "
            f"if the column holds codes, pass --category {quote_text(name)}."
        )
        numbers = self._table.parse_numbers(name, hint)
        present = numbers[~np.isnan(numbers)]
        if self._is_date(numbers, present, hints):
            return "date"
        if "meter" in hints and self._sequences.is_cumulative(numbers):
            return "counter"
        if has_fractional_part(present).any():
            return "number"
        if self._table.has_header and name == "column1":  # where pandas and R write the index
            hints = hints | {"likely id"}
        for level in ("sure", "likely", "possible"):
            if f"{level} id" in hints and counters.is_identifier_column(present, level):
                return "identifier"
        raw_texts = self._table.columns[name].raw_texts
        is_padded = raw_texts is not None and any(
            re.fullmatch(r"\s*0\d\d+\s*", text or "") for text in raw_texts[:100]
        )
        if (is_padded or present.min() >= 1e15) and len(numbers) >= 5 and self.is_mostly_unique(name):
            return "identifier"
        has_counter_name = "counter" in hints
        return (
            "counter"
            if self._sequences.is_counter(numbers, has_counter_name)
            or counters.is_enumeration(present, has_counter_name)
            else "number"
        )

    def _is_date(self, numbers: FloatArray, present: FloatArray, hints: set[str]) -> bool:
        """Return whether `numbers` encode dates. `present` is `numbers` without NaN."""
        low = present.min()
        high = present.max()
        if 1e7 < low < high and all(
            _PACKED_DATE.fullmatch(format_number_label(value)) for value in present[:_VALUE_SAMPLE_SIZE]
        ):
            return len(present) >= 5 or "date" in hints
        is_epoch = any(6e8 * unit < low <= high < 4e9 * unit for unit in (1, 1e3, 1e6, 1e9))
        is_day_number = 15_000 < low <= high < 80_000  # a spreadsheet's days since 1900
        if "date" in hints and (
            is_epoch or is_day_number or _PACKED_DATE.fullmatch(format_number_label(low))
        ):
            return True
        if hints & {"date", "time of day"} and (is_epoch or self._sequences.is_nearly_monotonic(numbers)):
            return True
        return (is_epoch or "clock" in hints) and self._sequences.is_cumulative(numbers)


def _are_dates_without_year(texts: Collection[str]) -> bool:
    """Return whether cells are dates such as 03/25 or 25.3.: zero-padded, or with a trailing period."""
    return all(map(_DAY_AND_MONTH.fullmatch, texts)) and any(re.search(r"\b0|\.$", text) for text in texts)


def assign_roles(table: Table, options: ColumnOptions) -> dict[str, str]:
    """Return each column's role: the explicit one, or else one inferred from its values and name."""
    explicit_roles = resolve_explicit_roles(table, options)
    column_by_role = {role: name for name, role in explicit_roles.items()}
    subjects = table.parse_subjects(column_by_role["subject"]) if "subject" in column_by_role else None
    if subjects is None and "group" in column_by_role:
        subjects = table.normalize_texts(column_by_role["group"])
    inferrer = _RoleInferrer(table, subjects, column_by_role.get("label"))
    roles = {name: explicit_roles.get(name) or inferrer.infer_role(name) for name in table.columns}
    roles |= {
        name: inferrer.infer_feature_type(name) for name, role in explicit_roles.items() if role == "use"
    }
    inferred_names = [
        name for name, role in roles.items() if role in ("number", "counter") and name not in explicit_roles
    ]
    roles |= dict.fromkeys(inferrer.find_outer_counters(inferred_names), "counter")
    if "id" not in roles.values():
        identifiers = [name for name, role in roles.items() if role == "identifier"]
        identifiers.sort(key=lambda name: "nameless" in infer_name_hints(name))  # a frame's index comes last
        if id_column := next(filter(inferrer.is_mostly_unique, identifiers), None):
            roles[id_column] = "id"
    for name in (name for name, role in roles.items() if role == "category"):
        if (category_count := len(inferrer.count_values(name))) > MAX_CATEGORIES:
            raise TableError(
                f"{table.source}: column {quote_text(name)} has {category_count:,} categories; the limit is "
                f"{MAX_CATEGORIES:,}. Group them, or leave the column out with --ignore."
            )
    return roles


def is_free_text_column(table: Table, name: str) -> bool:
    """Return whether a column of the role "text" holds varied sentences or notes, as opposed to codes."""
    values = set(filter(None, table.normalize_texts(name).tolist()))
    return len(values) > 1 and ("text" in infer_name_hints(name) or are_sentences(values))


def find_definite_label_columns(table: Table, names: Iterable[str]) -> list[str]:
    """Return the `names` that clearly are anomaly labels and have more than one value."""
    inferrer = _RoleInferrer(table, subjects=None, label=None)
    label_columns = (
        name for name in names if inferrer.is_label_like(name) and inferrer.is_definite_label(name)
    )
    return [name for name in label_columns if len(inferrer.count_values(name)) > 1]


def is_subject_column_name(name: str) -> bool:
    """Return whether a column name denotes a person or a machine."""
    return "subject" in infer_name_hints(name)


def is_angle_column(name: str, values: FloatArray) -> bool:
    """Return whether a log's column holds degrees, by its range and either its name or a wraparound."""
    values = values[~np.isnan(values)]
    # The last test excludes radians and the codes of a direction.
    if not len(values) or values.min() < -180 or values.max() > 360 or not 2 * np.pi < np.ptp(values) <= 360:
        return False
    steps = np.abs(np.diff(values))
    large_steps = steps[steps > 90]
    wraps_around = len(large_steps) > 0 and np.ptp(values) > 350 and np.mean(large_steps > 300) > 0.9
    return bool(wraps_around or "angle" in infer_name_hints(name))


def resolve_explicit_roles(table: Table, options: ColumnOptions) -> dict[str, str]:
    """Return the roles set in `options`, with "use" for a feature whose type is still to be inferred."""
    option_roles = [
        ("--label", "label", [options.label]),
        ("--by", "subject", [options.by]),
        ("--group", "group", [options.group]),
        ("--time", "time", [options.time]),
        ("--id", "id", [options.id]),
        ("--ignore", "ignored", options.ignore),
        ("--use", "use", options.use),
        ("--category", "category", options.category),
        ("--text", TEXT_ROLE, options.text),
    ]
    roles: dict[str, str] = {}
    option_by_column: dict[str, str] = {}
    for option, role, texts in option_roles:
        for name in (
            name
            for text in texts
            if text is not None
            for name in _resolve_option_columns(text, table, option)
        ):
            first_option = option_by_column.setdefault(name, option)
            if first_option == option or (first_option, option) == ("--use", "--category"):
                roles[name] = role
            elif (first_option, option) not in _COMPATIBLE_OPTIONS:
                raise TableError(
                    f"Column {quote_text(name)} is given to both {first_option} and {option}. Drop one."
                )
    return roles


def _resolve_option_columns(text: str, table: Table, option: str) -> list[str]:
    """Resolve the columns in one option value, which may be a comma-separated list or name a vector."""
    if option not in ("--ignore", "--use", "--category", "--text") or Vocabulary(table.columns).find_match(
        text
    ):
        return [table.resolve_column(text, option)]
    lengths = find_vector_lengths(table.columns)
    vector_vocabulary = Vocabulary(lengths)
    names = [
        vector_vocabulary.find_match(name) or table.resolve_column(name, option) for name in text.split(",")
    ]
    return [
        column_name
        for name in names
        for column_name in (list_element_names(name, lengths[name]) if name in lengths else [name])
    ]
