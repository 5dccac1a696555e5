import importlib
import os

import pytest
from typer.testing import CliRunner

from support.server import FORMS, anthropic_form
from waypost._cli.app import app
from waypost.testing import Reply


@pytest.fixture(autouse=True)
def no_telemetry(isolated, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "PYDANTIC_AI_NO_BANNER", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "1")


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


@pytest.fixture
def claude_on_loopback(monkeypatch, tmp_path):
    """Claude Code gets a home of its own, sends nothing but model requests, and has a dead end for a proxy."""
    for name in [name for name in os.environ if name.startswith("CLAUDE")]:
        monkeypatch.delenv(name)
    (home := tmp_path / "home").mkdir()
    settings = {"HOME": str(home), "CLAUDE_CONFIG_DIR": str(home / ".claude"), "NO_PROXY": "127.0.0.1"}
    settings |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], "http://127.0.0.1:1")
    quiet = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"]
    for name, value in (settings | dict.fromkeys(quiet, "1")).items():
        monkeypatch.setenv(name, value)

    def with_own_id(*args):
        """The lines of one reply are told by its id."""
        whole, events, last = anthropic_form(*args)
        whole["id"] = events[0]["message"]["id"] = f"msg_{os.urandom(6).hex()}"
        return whole, events, last

    monkeypatch.setitem(FORMS, "/v1/messages", with_own_id)
