import importlib

import pytest
from typer.testing import CliRunner

from waypost._cli.app import app
from waypost.testing import Reply


@pytest.fixture
def look(store):
    """The output of a command that only reads. It runs in this process, and must work with --json too."""
    for module in ("run_status", "history", "context"):
        importlib.import_module(f"waypost._cli.{module}")

    def command(*words):
        for more in (["--json"], []):
            result = CliRunner().invoke(app, [*words, "--store", store.location, *more], catch_exceptions=False)
            assert result.exit_code == 0, result.output
        return result.stdout

    return command


@pytest.fixture
def shop(serve):
    """A model that edits a file, then pays, then reports. Asked twice, it calls again under a new id."""

    def script(prompt):
        if not prompt.results:
            return Reply("Editing.", [("look", {}), ("edit", {"text": "new"})])
        if len(prompt.results) == 2:
            return Reply("", [("pay", {"amount": 5})])
        return f"Finished: {prompt.results[-1]}"

    return serve(script)
