"""The commands that create, modify and describe a model: `fit`, `update`, `remove` and `info`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import cast

import inlier
from inlier._data.text import normalize_whitespace
from inlier._io.options import ColumnOptions, TableError, format_count, format_quoted_list, quote_text
from inlier._io.table import Table
from inlier._utils.files import locked
from inlier._utils.progress import show_progress_bar
from inlier.cli.descriptions import describe_columns, describe_enrollments, describe_model, format_settings
from inlier.cli.files import (
    build_options,
    build_recipe,
    check_model_output,
    load_input_model,
    open_cluster,
    print_json,
    read_input_log,
    read_input_table,
)
from inlier.cli.terminal import format_text_table, print_diagnostic, print_result
from inlier.methods import METHODS
from inlier.persistence import identity
from inlier.persistence.table_models import check_model_output_path, prepare_subject_edit, save_table_model
from inlier.tables.fitting import fit_table, select_model_class, summarise, update_table
from inlier.tables.model import TableModel
from inlier.tables.subject_model import SubjectsModel


def run_fit(arguments: Namespace) -> None:
    """Fit a model to DATA, save it, and describe it on standard error."""
    columns = build_options(ColumnOptions, arguments)
    recipe = build_recipe(arguments, arguments.method)
    check_model_output(arguments.output, arguments.data)
    # Validate the options before reading the table.
    model_class = select_model_class(columns, recipe)
    model_class.check_recipe(recipe)
    check_model_output_path(arguments.output, has_subjects=columns.by is not None and columns.time is None)
    if model_class.task in ("monitor", "series"):
        table, columns = read_input_log(arguments, columns)
    else:
        table = read_input_table(arguments, columns.verbatim_columns)
    with open_cluster(arguments), show_progress_bar("Fitting") as progress:
        model = fit_table(table, columns, recipe, progress=progress)
        summary = summarise(model)
    with locked(arguments.output):
        save_table_model(model, arguments.output)
    print_diagnostic(
        *describe_columns(summary["columns"], summary["categories"], units=summary["units"]),
        *_suggest_options(table, model),
        *describe_model(summary),
        f"Wrote {arguments.output}",
    )


def _suggest_options(table: Table, model: TableModel) -> Iterator[str]:
    """Yield suggestions for --by, --angle and --label where the columns indicate that they were omitted."""
    from inlier.tables.column_roles import is_angle_column, is_subject_column_name

    columns = model.columns
    if not (columns.find_by_role("subject") or model.is_classifier):
        for name in filter(is_subject_column_name, columns.select_by_role("category", "identifier")):
            yield (
                f"  This is one model for all the rows. For one for each {name}, "
                f"pass --by {quote_text(name)}."
            )
    if model.task == "monitor" and model.history is not None:
        for name in columns.select_by_role("number"):
            is_declared = name in (model.estimator.angle_columns or ())
            if not is_declared and is_angle_column(name, model.history.values[name]):
                yield (
                    f"  {quote_text(name)} looks like an angle. If 359 is next to 0, "
                    f"pass --angle {quote_text(name)}."
                )
    last_column = list(columns.roles)[-1]
    if (
        last_column in columns.input_names
        and last_column in table.columns  # not an element of a vector
        and not columns.find_by_role("label")
        and len(set(table[:5000].normalize_texts(last_column))) == 2
    ):
        yield (
            f"  The last column, {quote_text(last_column)}, has two values. If they are labels, pass --label."
        )


def _update_subjects(loaded: TableModel, arguments: Namespace) -> None:
    """Run `update` on a model of subjects, reporting only on the subjects that changed."""
    model = prepare_subject_edit(loaded, arguments)
    output = arguments.output or arguments.model
    lines = list[str]()
    if not (arguments.data or arguments.relearn or arguments.output):
        raise TableError("Give DATA, the rows to add; or --relearn; or -o, to convert the model.")
    if arguments.data:
        model, lines = _enroll_rows(model, arguments)
    if arguments.relearn:
        with show_progress_bar("Fitting") as progress:
            model = model.refit_cohort(progress)
        lines = [
            *lines[:1],
            "Refitted the statistics that the subjects share. Any subject's verdicts may have changed.",
        ]
    save_table_model(model, output)
    print_diagnostic(*lines, f"Wrote {output}")


def _enroll_rows(model: SubjectsModel, arguments: Namespace) -> tuple[SubjectsModel, list[str]]:
    """Enroll the rows of DATA. Return the updated model and the lines that describe the change."""
    from inlier.subjects.records import assess_enrollment
    from inlier.subjects.verification import rank_weak_subjects

    table = read_input_table(arguments, [*model.verbatim_columns, *filter(None, [arguments.label])], model)
    names = list(
        dict.fromkeys(
            model.columns.align_table(table)
            .normalize_texts(str(model.columns.find_by_role("subject")))
            .tolist()
        )
    )
    previously_enrolled = {name for name in names if model.get_record(name)}
    options = {name: getattr(arguments, name) for name in ("keep", "label", "normal", "ignore")}
    with show_progress_bar("Fitting") as progress:
        updated = update_table(model, table, replace_subjects=arguments.replace, progress=progress, **options)
    model = cast("SubjectsModel", updated)
    has_accept_rate = bool(model.recipe.accept_rate or model.estimator.can_authenticate_)
    enrollments = {
        name: assess_enrollment(record, has_accept_rate)
        for name in names
        if (record := model.get_record(name))
    }
    lines = [f"Added {format_count(model.facts['added_rows'], 'row')}."]
    if new_names := [name for name in enrollments if name not in previously_enrolled]:
        lines.append(
            f"Newly enrolled: "
            f"{', '.join(new_names) if len(new_names) <= 60 else format_quoted_list(new_names)}"
        )
    subjects = {name: vars(enrollment) for name, enrollment in enrollments.items()}
    return model, lines + describe_enrollments(
        subjects, rank_weak_subjects(enrollments), has_accept_rate, brief=True
    )


def run_update(arguments: Namespace) -> None:
    """Add the rows of DATA to MODEL, and save it."""
    if arguments.output:
        check_model_output(arguments.output, arguments.data)
    output = arguments.output or arguments.model
    # The lock spans load and save, or the later of two concurrent updates would discard the earlier.
    with locked(output):
        model = load_input_model(arguments)
        if isinstance(model, SubjectsModel) and not arguments.anomalies:
            _update_subjects(model, arguments)
            return
        if arguments.relearn:
            raise TableError("--relearn is for a model of subjects, fitted with --by and without --time.")
        if arguments.data is None:
            raise TableError("Give DATA, the rows to add.")
        check_model_output_path(output, has_subjects=False)
        table = read_input_table(
            arguments, [*model.verbatim_columns, *filter(None, [arguments.label])], model
        )
        with show_progress_bar("Fitting") as progress:
            updated = update_table(
                model,
                table,
                replace_subjects=arguments.replace,
                keep=arguments.keep,
                anomalies=arguments.anomalies,
                label=arguments.label,
                normal=arguments.normal,
                ignore=arguments.ignore,
                progress=progress,
            )
            summary = summarise(updated)
        inlier.save(updated, output)
    anomaly_count = summary.get("known_anomalies") and summary["added_anomalies"]
    anomaly_text = f", and {anomaly_count:,} as known anomalies" if anomaly_count else ""
    print_diagnostic(f"Added {format_count(summary['added_rows'], 'row')}{anomaly_text}.")
    print_diagnostic(*describe_model(summary), f"Wrote {output}")


def run_remove(arguments: Namespace) -> None:
    """Remove subjects from MODEL, and save it."""
    if arguments.output:
        check_model_output(arguments.output, None)
    output = arguments.output or arguments.model
    names = list(dict.fromkeys(map(normalize_whitespace, arguments.subjects)))
    with locked(output):
        model = prepare_subject_edit(load_input_model(arguments), arguments).remove_subjects(*names)
        save_table_model(model, output)
    lines = [f"Removed {format_quoted_list(names)}."]
    with model.estimator.begin_read() as subjects:
        if not subjects.registry_.is_masked:
            lines.append("Refitted without their rows. The other subjects' verdicts may have changed.")
    print_diagnostic(*lines, f"Wrote {output}")


def run_info(arguments: Namespace) -> None:
    """Describe MODEL, or list the available methods if there is none."""
    if arguments.model is None:
        methods = [method for method in METHODS if method.role != "editor"]
        if arguments.json:
            print_json([vars(method) for method in methods])
        else:
            rows = [[method.role, method.name, method.estimator, method.summary] for method in methods]
            print_result(
                *format_text_table(
                    ["kind", "--method", "in Python", "what it does"], sorted(rows), left_aligned_count=4
                )
            )
        return
    model = load_input_model(arguments)
    summary = summarise(model) | vars(identity(model))
    if arguments.json:
        print_json(summary)
        return
    print_result(
        *describe_model(summary, brief=False), f"Parameters: {format_settings(summary['parameters'])}"
    )
    if "threshold" in summary:
        print_result(f"Threshold: a score below {summary['threshold']:.6g} is an anomaly")
    print_result(
        *describe_columns(summary["columns"], summary["categories"], brief=False, units=summary["units"])
    )
    print_result(f"Model id: {summary['id']}")
    if fitted_at := summary["fitted_at"]:
        print_result(
            f"Fitted: {fitted_at:%Y-%m-%d %H:%M:%S %Z}, to rows of digest {summary['training_digest']}"
        )
    contents = "its training rows" if summary["holds_training_rows"] else "values from its training rows"
    print_result(f"The file holds {contents}: guard it as you do the data.")
