"""The disk cache of compiled functions, `inlier compile`, and the start-up of a command."""

import os
import subprocess
import sys
import tempfile

import numba
import numpy as np
import pytest
from numba.core.compiler import CompileResult

from inlier._core.compile_cache import find_cache_directories, is_cache_empty
from inlier._core.compiler import jit_cached
from inlier.cli import main

# Prints a result, the number of cache hits and the target processor.
COMPILE_SCRIPT = """
import numba, numpy as np
from inlier._core import columns
print(columns.compute_column_ranges(np.eye(2))[1], columns._update_column_ranges.stats.cache_hits.total())
print(numba.config.CPU_NAME)
"""
HOST_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU_")}


def double_number(number):
    return 2 * number


def count_cache_hits():
    function = jit_cached(double_number)
    assert function(4) == 8
    return function.stats.cache_hits.total()


def start_script(script, cache_directory):
    environment = HOST_ENVIRONMENT | {"NUMBA_CACHE_DIR": str(cache_directory)}
    return subprocess.Popen(
        [sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True
    )


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    find_cache_directories.cache_clear()
    yield tmp_path
    monkeypatch.undo()
    numba.config.reload_config()
    find_cache_directories.cache_clear()


def forbid_writes(monkeypatch):
    def raise_permission_error(**_):
        raise PermissionError

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_permission_error)  # root ignores permission bits
    find_cache_directories.cache_clear()


def test_second_compilation_loads_from_cache(cache_directory):
    assert is_cache_empty()
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    assert not is_cache_empty()


@pytest.mark.parametrize("method", ["_reduce", "_rebuild"])
def test_function_runs_when_numba_changes_its_serialization(cache_directory, monkeypatch, method):
    monkeypatch.delattr(CompileResult, method)
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]


def test_corrupt_cache_file_is_replaced(cache_directory):
    count_cache_hits()
    (entry,) = cache_directory.rglob("*.nbc")
    content = entry.read_bytes()
    for damaged in b"", content[:1000] + bytes(200) + content[1200:]:
        entry.write_bytes(damaged)
        assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_read_only_cache_is_read_and_not_written(cache_directory, monkeypatch):
    count_cache_hits()
    forbid_writes(monkeypatch)
    assert count_cache_hits() == 1
    assert jit_cached(double_number)(1.5) == 3
    assert len(list(cache_directory.rglob("*.nbc"))) == 1


def test_compile_command_names_an_unwritable_directory(cache_directory, monkeypatch, capsys):
    forbid_writes(monkeypatch)
    assert main(["compile"]) == 2
    assert f"Cannot write to {cache_directory}" in capsys.readouterr().err


def test_concurrent_processes_share_a_portable_cache(tmp_path):
    (tmp_path / "inlier").mkdir()
    (tmp_path / "inlier" / "portable").touch()
    for process in [start_script(COMPILE_SCRIPT, tmp_path) for _ in range(2)]:
        assert process.communicate()[0].startswith("[1. 1.]")
    assert len(list(tmp_path.rglob("*.nbc"))) == 1
    result, target = start_script(COMPILE_SCRIPT, tmp_path).communicate()[0].splitlines()
    assert result == "[1. 1.] 1"
    assert target in ("x86-64-v3", "generic")


def test_compile_command_covers_scoring_with_its_model(tmp_path):
    rows = np.random.default_rng(0).normal(size=(50, 2))
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",", header="a,b", comments="")
    model = str(tmp_path / "model")
    assert main(["fit", str(tmp_path / "rows.csv"), "-o", model, "--method", "ellipsoid"]) == 0
    environment = HOST_ENVIRONMENT | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    compiled, predicted = (
        subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "inlier", *arguments],
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        for arguments in (["compile", model, "--portable"], ["predict", model, tmp_path / "rows.csv"])
    )
    assert "Compiling" in compiled.stderr
    assert "Compiling" not in predicted.stderr
    assert len(predicted.stdout.splitlines()) == 51
    # These imports would take longer than the rest of the command.
    assert "pandas.core" not in predicted.stderr
    assert "scipy.stats._" not in predicted.stderr


def test_deferred_libraries_can_still_be_imported(tmp_path):
    script = """
from inlier.cli.startup import import_scikit_learn
import_scikit_learn()
import pandas, sklearn.metrics, sklearn.utils.extmath, scipy.stats
print(sklearn.metrics.roc_auc_score(pandas.Series([0, 1]), scipy.stats.rankdata([3, 4])))
"""
    assert start_script(script, tmp_path).communicate()[0] == "1.0\n"
