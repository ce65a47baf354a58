"""Runs each page's Python examples and `inlier` commands, top to bottom, beside a copy of examples/."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

import inlier
from inlier.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text())],
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for line in code.replace("\\\n", "").splitlines():
            if line.startswith("inlier "):
                assert not main(shlex.split(line, comments=True)[1:]), line
            elif line.startswith("python examples/"):
                monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True)[1:])
                runpy.run_path(sys.argv[0], run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_link_targets_exist(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def read_architecture_examples():
    return re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/architecture.md").read_text(), re.M | re.S)


def test_new_input_type_takes_one_module(tmp_path):
    usage = """
import inlier

strokes = list(np.random.default_rng(0).normal(size=(40, 20, 2)))
inlier.save(StrokeDetector().fit(strokes), "model.inlier")
assert inlier.load("model.inlier").predict([strokes[0], 50 * strokes[0]]).tolist() == [1, -1]
"""
    subprocess.run([sys.executable, "-c", read_architecture_examples()[2] + usage], cwd=tmp_path, check=True)


def test_new_detector_takes_one_module(tmp_path):
    source, row, _ = read_architecture_examples()
    package = shutil.copytree(Path(inlier.__file__).parent, tmp_path / "inlier")
    (package / "detectors/centroid.py").write_text(source)
    methods = package / "methods.py"
    methods.write_text(methods.read_text().replace("METHODS = (\n", row.partition("    ...")[0]))
    with (package / "__init__.pyi").open("a") as exports:
        exports.write("from .detectors.centroid import Centroid as Centroid\n")
    for line in ("fit {}/benign.csv -o m --method centroid", "predict m {}/new.csv --explain"):
        command = [sys.executable, "-m", "inlier", *(word.format(ROOT / "examples") for word in line.split())]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert ",anomaly," in printed
    assert ",normal," in printed


def test_reference_lists_every_export():
    reference = (ROOT / "docs/reference/estimators.md").read_text()
    assert [name for name in dir(inlier) if not name.startswith("_") and f"{name}" not in reference] == []
