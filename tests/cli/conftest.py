import csv
import io
from dataclasses import dataclass
from pathlib import Path
from shutil import copytree

import pytest

from inlier.cli import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out)))

    def column(self, name, convert=str):
        return [convert(row[name]) for row in self.rows]


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Return a function that runs a command in a copy of the examples and asserts its exit status."""
    copytree(Path(__file__).parents[2] / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run_command(command_line, status=0):
        capfd.readouterr()
        try:
            exit_status = main(command_line.split())
        except SystemExit as exit_error:
            exit_status = exit_error.code
        result = CommandResult(exit_status, *capfd.readouterr())
        assert result.status == status, result.err
        return result

    return run_command
