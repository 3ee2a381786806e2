"""Run the command line in a fresh process."""

import json
from dataclasses import dataclass

from typer.testing import CliRunner

from shardinit.cli.app import app
from tests.support.ranks import run_alone


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def invoke(*arguments):
    """Run a command in this process. An exception that would print a traceback is raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def _invoke_all(commands):
    return {name: invoke(*arguments) for name, arguments in commands.items()}


def run_commands(**commands):
    """The outcome of each command, all run in one process."""
    return run_alone(_invoke_all, commands)
