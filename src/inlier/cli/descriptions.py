"""Text descriptions of fitted models and of column roles."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from inlier._io.options import format_count, format_quoted_list, quote_text
from inlier.cli.terminal import format_percent, format_text_table
from inlier.subjects.cohort import FALLBACK_ACCEPT_RATE
from inlier.subjects.records import CANNOT_AUTHENTICATE_MESSAGE
from inlier.subjects.samples import DEFAULT_ACCEPT_RATE, DEFAULT_REJECT_RATE, MIN_SUBJECTS

_MAX_BRIEF_NAMES = 60
_MAX_BRIEF_SUBJECTS = 100
_WORST_SUBJECT_COUNT = 20
_MAX_HINTS = 5
_ROLE_TITLES = {
    "number": "numbers",
    "days": "dates, as numbers",
    "duration": "durations, in seconds",
    "pair": "pairs of numbers",
    "category": "categories",
    "text feature": "text",
    "blank": "empty so far",
    "label": "label",
    "subject": "subject",
    "group": "group",
    "time": "time",
    "id": "row id",
    "ignored": "left out by an option",
    "empty": "left out, empty",
    "identifier": "left out, ids",
    "date": "left out, dates",
    "counter": "left out, counters",
    "text": "left out, free text",
    "label-like": "left out, like a label",
}
_AUTO_EXCLUDED_ROLES = ("identifier", "date", "counter", "label-like")


def _describe_monitor(summary: Mapping[str, Any]) -> list[str]:
    """Describe a monitor's training rows and its expected false alarm rates."""
    machines = summary["machines"]
    lines = []
    if summary.get("rows"):
        machine_text = f" of {format_count(len(machines), 'machine')}" if machines[0]["name"] else ""
        runs = f" in {summary['runs']:,} runs" if summary["grouped_by"] else ""
        spacing = f", one every {format_duration(step)}" if (step := summary.get("seconds_per_row")) else ""
        excluded_text = (
            f"; {format_count(summary['anomalies'], 'faulty row')} left out" if summary["anomalies"] else ""
        )
        lines.append(f"Rows: {summary['rows']:,} normal{machine_text}{runs}{spacing}{excluded_text}")
        irregular = [
            f"{format_count(summary[key], noun)}{remedy}"
            for key, noun, remedy in (
                ("unsorted_times", "step", " back in time, so the rows were sorted"),
                ("repeated_times", "repeated time", ", taken in the file's order"),
                ("pauses", "pause", ", which no step is measured across"),
            )
            if summary[key]
        ]
        lines += [f"Times in {quote_text(summary['ordered_by'])}: {'; '.join(irregular)}"] * bool(irregular)
        if summary["repeated_times"] > summary["rows"] / 4:
            lines.append("  If the log holds several machines or runs, pass --by COL or --group COL.")
    lines += _describe_log_options(summary)
    for key, title in (
        ("seasonal", "Scored by hour and weekday"),
        ("wandering", "Non-stationary, so given wider limits (a counter is scored by its increments)"),
    ):
        if names := dict.fromkeys(name for machine in machines for name in machine[key]):
            lines.append(f"{title}: {format_quoted_list(names)}")
    if machines[0]["name"] is None:
        per_day = machines[0]["alarms_per_day"]
        alarms = (
            ""
            if per_day is None
            else f"; about {format_two_significant_digits(per_day)} false alarms a day (see --alarms-per-day)"
        )
        return [
            *lines,
            f"Flagged: {format_percent(summary['reject_rate'])} of healthy rows{alarms}",
            f"  90% interval for this model: {_format_interval(summary['reject_rate_interval'])}",
        ]
    rows = [
        [
            entry["name"],
            f"{entry['rows']:,}",
            format_percent(entry["reject_rate"]),
            _format_interval(entry["reject_rate_interval"]),
            format_two_significant_digits(entry["alarms_per_day"]),
        ]
        for entry in machines
    ]
    return lines + format_text_table(
        ["machine", "rows", "healthy rows flagged", "90% interval", "false alarms a day"], rows
    )


def _describe_layout(layout: Mapping[str, Any]) -> list[str]:
    """Describe how a log's rows become time steps."""
    lines = []
    if value_column := layout["value_column"]:
        pivot = f"{','.join(layout['tag_columns'])}={value_column}"
        lines.append(
            f"Long format: pivoted to {format_count(layout['tag_count'], 'tag')}, by {quote_text(pivot, 200)}"
        )
    if (quality := layout["usual_quality"]) and layout["quality_column"]:
        lines.append(
            f"  A value counts if its {quote_text(layout['quality_column'])} is {quote_text(quality)}"
        )
    if interval := layout["interval_seconds"]:
        lines.append(f"Time steps: {format_duration(interval)} (see --resample)")
    if max_ages := layout["max_age_seconds"].values():
        durations = dict.fromkeys(map(format_duration, (min(max_ages), max(max_ages))))
        lines.append(f"  A tag's last value is valid for {' to '.join(durations)} (see --max-age)")
    return lines


def _describe_log_options(summary: Mapping[str, Any]) -> list[str]:
    """Return one line for each log option that is set."""
    window = summary["adaptation_window"]
    angle_columns = summary["angle_columns"] or []
    limit_texts = [
        f"{name!r} "
        + " and ".join(
            f"{side} {bound:g}"
            for side, bound in zip(("at least", "at most"), bounds, strict=True)
            if bound is not None
        )
        for name, bounds in (summary["limits"] or {}).items()
    ]
    periods = ", ".join(summary["excluded_periods"])
    if excluded_count := summary.get("excluded_rows"):
        periods += f" ({format_count(excluded_count, 'row')} left out)"
    texts_by_title = {
        "Adapts over": f"{window:,} rows" if isinstance(window, int) else window,
        "One-sided": ", ".join(f"{name!r} {side}" for name, side in (summary["directions"] or {}).items()),
        "Angles": ", ".join(map(repr, [angle_columns] if isinstance(angle_columns, str) else angle_columns)),
        "Hard limits": ", ".join(limit_texts),
        "Excluded periods": periods,
        "Time zone": summary["time_zone"],
    }
    return [f"{title}: {text}" for title, text in texts_by_title.items() if text]


def format_two_significant_digits(value: float | None) -> str:
    """Format `value` with two significant digits and no exponent, or "-" for None."""
    return "-" if value is None else f"{float(f'{value:.2g}'):,.10g}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit in which the value is at least 2."""
    for size, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def _describe_subjects(summary: Mapping[str, Any], brief: bool) -> list[str]:
    """Describe the scoring method, the expected error rates and each subject's enrollment."""
    cohort = summary["cohort"]
    rate = summary["reject_rate"]
    subjects = summary["subjects"]
    if not subjects:
        return ["No subject is enrolled."]
    lines = [f"False rejections: {format_percent(rate)} of new normal rows, on average"] if rate else []
    if summary["can_authenticate"]:
        lines += [
            f"False accepts: at most {format_percent(DEFAULT_ACCEPT_RATE)} of impostors' rows, on average",
            f"  Each threshold is the stricter of those for {format_percent(DEFAULT_REJECT_RATE)} "
            f"false rejections and {format_percent(DEFAULT_ACCEPT_RATE)} false accepts.",
            "  To bound only one of them, give --reject-rate or --accept-rate.",
        ]
        if len(subjects) < MIN_SUBJECTS:
            lines.append(
                "  With two subjects the bound holds only between them. Other impostors pass more often."
            )
    elif summary["can_authenticate"] is False:
        lines += [
            CANNOT_AUTHENTICATE_MESSAGE,
            "  Its thresholds bound only false rejections, which suits fault detection in equal machines.",
        ]
    if cohort is None:
        lines.append("Scoring: each subject has a detector of its own.")
    else:
        lines.append(
            f"Scoring: against a cohort that was learned from {format_count(cohort['subjects'], 'subject')}."
        )
        if not (cohort["has_repeats"] or summary["accept_rate"]):
            lines.append(
                "Too few rows repeat a subject to set a reject rate, so the thresholds accept "
                f"{format_percent(FALLBACK_ACCEPT_RATE)} of impostors."
            )
    has_accept_rate = bool(summary["accept_rate"] or summary["can_authenticate"])
    return lines + describe_enrollments(subjects, summary["weak_subjects"], has_accept_rate, brief)


def describe_enrollments(
    subjects: Mapping[str, Any], weak_names: Sequence[str], has_accept_rate: bool, brief: bool
) -> list[str]:
    """Tabulate the enrollments. With `brief`, a long table is limited to the worst subjects."""
    listed_names = list(subjects)
    max_count = _MAX_BRIEF_NAMES if brief else None
    if brief and len(listed_names) > _MAX_BRIEF_SUBJECTS:
        listed_names = sorted(
            listed_names, key=lambda name: (not subjects[name]["weak"], -subjects[name]["far"])
        )[:_WORST_SUBJECT_COUNT]
    rows = [
        [
            name,
            f"{enrollment['rows']:,}",
            format_percent(enrollment["far"]),
            format_percent(enrollment["reject_rate"]),
            _format_interval(enrollment["reject_rate_interval"]),
            "weak" if enrollment["weak"] else "",
        ]
        for name, enrollment in ((name, subjects[name]) for name in listed_names)
    ]
    lines = format_text_table(["subject", "rows", "estimated FAR", "FRR", "90% interval", ""], rows)
    if len(listed_names) < len(subjects):
        lines.append(f"  These are the worst {len(listed_names)}; 'inlier info' lists all.")
    lines.append("FAR is the fraction of impostor rows accepted, estimated from the other subjects.")
    if names_without_threshold := [
        name for name, enrollment in subjects.items() if not enrollment["has_threshold"]
    ]:
        lines += _wrap_text(
            f"Too small to back a threshold, and so accepting no one ({len(names_without_threshold):,}): ",
            _join_names(names_without_threshold, max_count),
        )
    if weak_names:
        lines += _wrap_text(f"Weak enrollments ({len(weak_names):,}): ", _join_names(weak_names, max_count))
        advice = "" if has_accept_rate else ", or bound the false accepts with --accept-rate"
        lines.append(f"Give them more rows with 'inlier update'{advice}.")
    return lines


def describe_unscored_claims(model: Any, unscored_counts: Counter[str]) -> list[str]:
    """Explain why claims were rejected without a score. `unscored_counts` counts them by subject."""
    not_enrolled = Counter[str]()
    without_threshold = Counter[str]()
    missing_values = Counter[str]()
    for name, row_count in unscored_counts.items():
        record = model.get_record(name)
        (not_enrolled if record is None else missing_values if record.has_threshold else without_threshold)[
            name
        ] = row_count
    reasons = {
        "as not enrolled": not_enrolled,
        "as the enrolment is too small to back a threshold": without_threshold,
        "for lacking values that the enrolment had": missing_values,
    }
    hints = (
        f"  {quote_text(name)} is not enrolled, but {quote_text(similar)} is. "
        "A claim must be spelled as enrolled."
        for name in not_enrolled
        if (similar := model.find_similar_subject(name)) is not None
    )
    lines = [
        f"Rejected {reason}: {format_count(counts.total(), 'row')} of {format_quoted_list(counts)}"
        for reason, counts in reasons.items()
        if counts
    ]
    return lines[:1] + list(islice(hints, _MAX_HINTS)) + lines[1:]


def describe_columns(
    roles: Mapping[str, str],
    categories: Mapping[str, Sequence[str]],
    brief: bool = True,
    *,
    units: Mapping[str, str] | None = None,
) -> list[str]:
    """List the column names by role, with their `units` or their first `categories`."""
    lines = ["Columns:"]
    title_width = max(len(_ROLE_TITLES[role]) for role in roles.values())
    for role, title in _ROLE_TITLES.items():
        names = [name for name in roles if roles[name] == role]
        known_categories = {} if role == "blank" else categories
        entries = [
            f"{name} ({format_quoted_list(known_categories[name], 4)})"
            if name in known_categories
            else f"{name} ({unit})"
            if (unit := (units or {}).get(name))
            else name
            for name in names
        ]
        if entries:
            lines += _wrap_text(
                f"  {title:{title_width}}  ", _join_names(entries, _MAX_BRIEF_NAMES if brief else None)
            )
    if brief and any(role in _AUTO_EXCLUDED_ROLES for role in roles.values()):
        lines.append("  To keep a column that was left out, pass --use COL.")
    if brief and "text" in roles.values():
        lines.append("  To learn from the words of free text, pass --text COL.")
    return lines


def describe_model(summary: Mapping[str, Any], brief: bool = True) -> list[str]:
    """Describe the method, the training rows and the expected error rates."""
    lines = [f"Method: {summary['method']} ({summary['estimator']})"]
    if encoder := summary.get("encoder"):
        revision = f", revision {encoder['revision'][:12]}" if encoder["revision"] else ""
        lines.append(f"Encoder: {encoder['name']}{revision}, weight digest {encoder['digest'][:12]}")
    lines += _describe_layout(summary["layout"]) if "layout" in summary else []
    if summary["kind"] == "log":
        return lines + _describe_monitor(summary)
    if "tuned" in summary:
        lines.append(f"Tuned: {format_settings(summary['tuned']) or 'this method has nothing to tune'}")
    lines += _describe_dependence(summary)
    return lines + (
        _describe_classifier(summary)
        if summary["kind"] == "classifier"
        else _describe_detector(summary, brief)
    )


def _describe_dependence(summary: Mapping[str, Any]) -> list[str]:
    templates = {
        "ordered_by": "Rows are taken in the order of {}.",
        "grouped_by": "Rows that share {} are a group.",
    }
    sentences = [text.format(quote_text(summary[key])) for key, text in templates.items() if summary[key]]
    return _wrap_text("Dependence: ", " ".join([*sentences, summary["dependence"]]).strip())


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` in the NAME=VALUE syntax of --set."""
    return ", ".join(f"{name}={f'{v:.6g}' if isinstance(v, float) else v}" for name, v in settings.items())


def _describe_detector(summary: Mapping[str, Any], brief: bool) -> list[str]:
    lines = []
    subjects = summary.get("subjects")
    if "rows" in summary:
        subject_text = f" of {format_count(len(subjects), 'subject')}" if subjects else ""
        anomaly_count = summary["anomalies"]
        treatment = "learned as known anomalies" if summary.get("known_anomalies") else "left out"
        normal_labels = format_quoted_list(summary["normal"]) if anomaly_count else ""
        anomaly_text = (
            f"; {format_count(anomaly_count, 'row')} with a label other than {normal_labels} {treatment}"
        )
        lines.append(f"Rows: {summary['rows']:,} normal{subject_text}{anomaly_text if anomaly_count else ''}")
    if empty_rows := summary.get("without_values"):
        lines += _wrap_text(
            f"Left out, too many missing values ({len(empty_rows):,}): ",
            _join_names(empty_rows, _MAX_BRIEF_NAMES),
        )
    if excluded_rows := summary.get("set_aside"):
        lines += _wrap_text(
            f"Set aside ({len(excluded_rows):,}): ",
            _join_names(excluded_rows, _MAX_BRIEF_NAMES if brief else None),
        )
        lines.append("  If these rows were normal after all, they add to the false rejections.")
    if contamination := summary.get("suspected_contamination"):
        lines.append(
            f"Possible contamination: about {contamination:.0%} of the rows are outliers among the others."
        )
        lines.append(
            "  Anomalies like them may be accepted. Unless they are normal, use --contamination auto."
        )
    for micro_cluster in summary.get("clumps", [])[: 5 if brief else None]:
        lines += _wrap_text(
            f"Suspect micro-cluster ({len(micro_cluster):,}): ",
            _join_names(micro_cluster, 20 if brief else None),
        )
    if summary.get("clumps"):
        lines.append("  Rows like these will be rejected. If they are a normal mode, add more of them.")
    rate = summary["reject_rate"]
    accept_rate = summary["accept_rate"]
    if accept_rate:
        population = "impostors" if subjects else "anomalies like these"
        lines.append(f"False accepts: {format_percent(accept_rate)} of {population}")
    if subjects is not None:
        return lines + _describe_subjects(summary, brief)
    target = (
        f"{format_percent(rate)} of new normal rows" if rate else "set by the method's intrinsic boundary"
    )
    cost = ", the cost of that" if accept_rate else ""
    interval = _format_interval(summary["reject_rate_interval"])
    return [*lines, f"False rejections: {target}{cost}; 90% interval for this model: {interval}"]


def _describe_classifier(summary: Mapping[str, Any]) -> list[str]:
    lines = []
    if "classes" in summary:
        classes = (f"{count:,} of class {label}" for label, count in summary["classes"].items())
        lines += _wrap_text(f"Rows: {summary['rows']:,}; ", ", ".join(classes))
    if "kept_rows" in summary:
        lines.append(f"Kept after prototype selection: {format_count(summary['kept_rows'], 'row')}")
    if "unknown_label" in summary:
        lines.append(
            f"Predicted as {summary['unknown_label']}: {format_percent(summary['reject_rate'])} of new rows "
            f"of these classes; 90% interval for this model: "
            + _format_interval(summary["reject_rate_interval"])
        )
    if "recall" in summary:
        lines.append(
            f"Expected for class {summary['pos_label']}: recall {format_percent(summary['recall'])}, "
            f"precision {format_percent(summary['precision'])}; "
            f"false alarms on {format_percent(summary['false_alarm_rate'])} of the other rows"
        )
    return lines


def _format_interval(bounds: Iterable[float]) -> str:
    return " to ".join(map(format_percent, bounds))


def _join_names(names: Sequence[str], max_count: int | None) -> str:
    """Join the first `max_count` of `names`, or all if None, followed by the count of the remainder."""
    remainder = len(names) - len(names[:max_count])
    return ", ".join(names[:max_count]) + (
        f" and {remainder:,} more ('inlier info' lists all)" if remainder else ""
    )


def _wrap_text(title: str, text: str) -> list[str]:
    indent = " " * len(title)
    return textwrap.wrap(
        text,
        100,
        initial_indent=title,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
