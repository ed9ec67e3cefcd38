"""`--help` explains every command and option, and a command that lacks a package says what to install."""

import sys

import typer

from dalidet.cli.main import app
from tests.support.servers import dalidet, run


def test_every_option_has_help():
    commands = typer.main.get_command(app).commands
    assert [(name, one.name) for name, command in commands.items() for one in command.params if not one.help] == []


def test_the_list_of_commands_cuts_no_summary_short(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert [line for line in dalidet("--help").out.partition("Commands:")[2].splitlines() if line.endswith("...")] == []


def test_a_missing_package_is_named_with_its_extra(tmp_path):
    without_dali = "import sys; sys.modules['nvidia'] = None; from dalidet.cli.main import main; main()"
    done = run(sys.executable, "-c", without_dali, "build", "--model", "best.onnx", cwd=tmp_path)
    assert done.status == 2
    assert "needs the Python module 'nvidia" in done.err
    assert "[all] extra" in done.err
