"""`--help` explains every command and option."""

import typer

from dalidet.cli.main import app
from tests.support.servers import dalidet


def test_every_option_has_help():
    commands = typer.main.get_command(app).commands
    assert [(name, one.name) for name, command in commands.items() for one in command.params if not one.help] == []


def test_the_list_of_commands_cuts_no_summary_short(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert [line for line in dalidet("--help").out.partition("Commands:")[2].splitlines() if line.endswith("...")] == []
