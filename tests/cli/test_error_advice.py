"""Each option that a reading error suggests resolves that error."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from openpyxl import Workbook

import inlier
from inlier._io.options import MAX_CATEGORIES
from inlier.cli import main

VALUES = np.random.default_rng(0).normal(50, 5, 40).round(2)
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def build_text(header, template, *last_lines):
    rows = [
        template.format(x=x, y=y, n=int(y), i=i)
        for i, (x, y) in enumerate(zip(VALUES, VALUES[::-1], strict=True))
    ]
    return "\n".join([header, *rows, *last_lines]) + "\n"


def write_workbook(path):
    book = Workbook()
    for sheet in book.active, book.create_sheet("Log"):
        for row in [["x"], *VALUES[:, None].tolist()]:
            sheet.append(row)
    book.save(path)


# name: (content, options that cause the error, each suggested option with its arguments)
CASES = {
    "aligned_tabs": (build_text("x\ty", "{x}\t{y}", "50.5\t\t49.5"), "", [["--delimiter", " "]]),
    "decimal_commas": (build_text("x", "{n},{i}"), "", [["--delimiter", ";"]]),
    "names_or_data": (
        build_text("x,50.5,49.5", "{x},{y},{n}"),
        "",
        [["--header"], ["--no-header", "--missing", "x"]],
    ),
    "ambiguous_number": (
        build_text("x;y", "{n},{i:03};{n}"),
        "",
        [["--decimal", "point"], ["--decimal", "comma"]],
    ),
    "wrong_decimal_mark": ("x;y\n" + "1,5;7\n2,5;9\n" * 60 + "2,5;8.5\n", "", [["--decimal", "point"]]),
    "word": (
        build_text("x,y", "{x},{y}", "50.5,stuck"),
        "",
        [["--missing", "stuck"], ["--category", "y"]],
    ),
    "infinity": (
        build_text("x,y", "{x},{y}", "50.5,Infinity"),
        "--missing none",
        [["--missing", "Infinity"], ["--category", "y"]],
    ),
    "mixed_units": (build_text("x,y", "{x},{y} kg", "50.5,3 m"), "", [["--ignore", "y"]]),
    "encoding": (
        build_text("x,ort", "{x},Süd").encode() + "50.5,Süd\n".encode("cp1252"),
        "",
        [["--encoding", "cp1252"]],
    ),
    "sheets": (write_workbook, "", [["--sheet", "Log"]]),
    "label": (
        build_text("x,label", "{x},0", "90,1"),
        "",
        [["--label", "label", "--normal", "0"], ["--ignore", "label"], ["--use", "label"]],
    ),
    "only_counter": (build_text("index", "{i}"), "", [["--use", "index"]]),
    "unsplit_cells": (build_text("x^y", "{x}^{y}"), "", [["--delimiter", "^"]]),
    "categories": (
        "x,site\n" + "".join(f"{i % 7},s{i // 2}x\n" for i in range(2 * MAX_CATEGORIES + 2)),
        "",
        [["--ignore", "site"]],
    ),
    "excluded_data": (
        build_text("who,x,face", "p,{x}," + "{y};" * 20),
        "--by who --delimiter ,",
        [["--ignore", "face"]],
    ),
}


def run_fit(capfd, options):
    method = ["--method", "knn", "--set", "metric=nan_euclidean"]
    status = main(["fit", "data", "-o", "model.inlier", *method, *options])
    return status, capfd.readouterr().err


@pytest.mark.parametrize("name", CASES)
def test_suggested_options_resolve_error(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    content, options, remedies = CASES[name]
    if callable(content):
        content("data")
    else:
        Path("data").write_bytes(content if isinstance(content, bytes) else content.encode())
    status, output = run_fit(capfd, options.split())
    assert status == 2
    message = output[output.index("inlier fit:") :]
    suggested = set(OPTION.findall(message))
    assert {remedy[0] for remedy in remedies} <= suggested
    if "no column to learn from" not in message:  # its two options are for two causes, each with a case
        assert suggested <= {word for remedy in remedies for word in remedy}
    for remedy in remedies:
        status, output = run_fit(capfd, [*options.split(), *remedy])
        assert status == 0, (remedy, output)
        assert inlier.load("model.inlier").columns.input_names


def test_each_option_in_reader_messages_has_a_case():
    source_directory = Path(inlier.__file__).parent / "_io"
    # These modules validate options, or do not read tables.
    paths = set(source_directory.glob("*.py")) - {
        source_directory / f"{name}.py" for name in ("options", "sample_files", "writing")
    }
    suggested = {
        option
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for option in OPTION.findall(node.value)
    }
    assert "--delimiter" in suggested
    assert suggested <= {remedy[0] for _, _, remedies in CASES.values() for remedy in remedies}
