import json
import os
import signal
import subprocess
import sys

import pytest

import waypost
from support.server import FORMS, ModelServer, anthropic_form

# A suite started in the background inherits an ignored SIGINT, and would pass it on to the programs that it stops.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's store, keys or provider."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_", "RUNLOOP_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("WAYPOST_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    monkeypatch.setenv("RUNLOOP_BASE_URL", "http://127.0.0.1:1")


@pytest.fixture(autouse=True)
def no_telemetry(isolated, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "PYDANTIC_AI_NO_BANNER", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "1")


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


@pytest.fixture
def store(isolated):
    with waypost.Store() as opened:
        yield opened


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def serve(isolated, monkeypatch):
    """`serve(script)` starts a model on loopback and points both SDKs at it."""
    servers = []

    def start(script):
        servers.append(server := ModelServer(script))
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return server

    yield start
    for server in servers:
        server.stop()
    assert [problem for server in servers for problem in server.rejections] == []


class Command:
    """Runs `waypost` as a real process, in the test's folder."""

    def __init__(self, folder):
        self.folder, self.children = folder, []

    def start(self, *words, env=None, program=("-m", "waypost")):
        child = subprocess.Popen(
            [sys.executable, *program, *map(str, words)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self.children.append(child)
        return child

    def __call__(self, *words, code=0, **options):
        child = self.start(*words, **options)
        done = subprocess.CompletedProcess(child.args, None, *child.communicate(timeout=240))
        done.returncode = child.returncode
        assert code in (None, done.returncode) and "Traceback (most recent" not in done.stderr, done.stderr
        return done

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def python(self, source, *words, **options):
        """Run a program of the user's own in the same way."""
        return self(*words, program=("-c", source), **options)


@pytest.fixture
def cli(tmp_path):
    yield (command := Command(tmp_path))
    for child in command.children:
        if child.poll() is None:
            child.kill()
            child.wait()
