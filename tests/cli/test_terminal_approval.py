"""Approval in place, on a real terminal that controls the command."""

import os
import pty
import select
import subprocess
import sys
import time

import pytest

from support.core import results
from waypost.testing import Reply

RUN = ("run", "Do it.", "--id", "r", "--model", "openai:scripted", "--workspace", "workspace")
QUESTION = b"leave it [w]aiting: "
TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, folder, words, through=()):
        self.screen = b""
        self.ours, theirs = pty.openpty()
        command = [sys.executable, "-c", TAKE_TERMINAL, *through, sys.executable, "-m", "waypost", *words]
        self.child = subprocess.Popen(command, cwd=folder, env=os.environ | {"TERM": "xterm"}, stdin=theirs)
        os.close(theirs)

    def _read(self):
        try:
            data = os.read(self.ours, 65536)
        except OSError:  # Linux's word for the end
            data = b""
        self.screen += data
        return data

    def until(self, text):
        """What comes up to the end of `text`."""
        start = len(self.screen)
        while text not in self.screen[start:]:
            assert self._read(), self.screen
        return self.screen[start:]

    def type(self, keys):
        os.write(self.ours, keys)

    def exit_code(self):
        while self._read():
            pass
        assert b"Traceback" not in self.screen
        return self.child.wait()


@pytest.fixture
def terminal(tmp_path, workspace):
    opened = []

    def start(*words, **options):
        opened.append(Terminal(tmp_path, words, **options))
        return opened[-1]

    yield start
    for each in opened:
        each.child.kill()
        each.child.wait()
        os.close(each.ours)


def commands(*lines):
    def script(prompt):
        return Reply(calls=[("shell", {"command": lines[prompt.turn]})]) if prompt.turn < len(lines) else "All done."

    return script


def test_a_person_approves_and_denies_and_the_run_goes_on(terminal, serve, store, workspace):
    long = "touch one # " + "x" * 5000 + "\x1b[2K\r\u200b\n: the end"
    serve(commands(long, "touch two", "touch three", "touch four"))
    shell = terminal(*RUN)
    shown = shell.until(QUESTION).partition(b"shell needs approval")[2]
    assert b"x" * 5000 + rb"\x1b[2K\r\u200b" + b"\r\n  |   : the end" in shown and b"\x1b" not in shown
    time.sleep(1)  # a status line would be drawn again several times
    assert shown.endswith(QUESTION) and not select.select([shell.ours], [], [], 0)[0]
    shell.type(b"\n")
    shell.until(QUESTION)
    shell.type(b"y\ny\n")  # the second is typed ahead, and must approve nothing
    assert b"touch two" in shell.until(QUESTION)
    shell.type(b"n\n")
    shell.until(b"Why not?")
    shell.type("too bold é\n".encode())
    shell.until(QUESTION)
    shell.type(b"no, use make\n")
    shell.until(QUESTION)
    shell.type(b"YES\n")
    assert shell.exit_code() == 0 and b"All done." in shell.screen
    assert sorted(os.listdir(workspace)) == ["four", "one"]
    told = results(store.read("r"))
    assert "too bold é" in told[1] and "use make" in told[2]


@pytest.mark.parametrize(("keys", "code"), [(b"w\n", 3), (b"\x04", 3), (b"y\x04\x04", 3), (b"y\x03", 5)])
def test_without_an_answer_the_call_goes_on_waiting(terminal, serve, store, workspace, keys, code):
    serve(commands("touch one"))
    shell = terminal(*RUN)
    shell.until(QUESTION)
    shell.type(keys)
    assert shell.exit_code() == code and os.listdir(workspace) == []
    assert [call.status for call in store.read("r").open_calls] == ["needs_approval"]
    shell = terminal("resume", "r")
    shell.until(QUESTION)
    shell.type(b"y\n")
    assert shell.exit_code() == 0 and os.listdir(workspace) == ["one"]


@pytest.mark.parametrize("line", ['echo y | "$@"', 'set -m; "$@" & wait $!'], ids=["piped", "background"])
def test_a_command_that_has_no_keyboard_does_not_ask(terminal, serve, workspace, line):
    serve(commands("touch one"))
    shell = terminal(*RUN, through=["sh", "-c", line, "sh"])
    assert shell.exit_code() == 3 and QUESTION not in shell.screen and os.listdir(workspace) == []


@pytest.mark.parametrize(("keys", "stays"), [(b"\n", True), (b"y\n", False)])
def test_a_rewind_asks_before_it_takes_back_a_persons_file(store, workspace, tmp_path, keys, stays):
    store.run("r", workspace=workspace).close()
    (workspace / "mine.txt").write_text("mine")
    store.run("r").close()
    terminal = Terminal(tmp_path, ["rewind", "r@1"])
    assert b"mine.txt" in terminal.until(b"[y/N] ")
    terminal.type(keys)
    assert (terminal.child.wait() != 0) == stays
    os.close(terminal.ours)
    assert (workspace / "mine.txt").exists() == stays
