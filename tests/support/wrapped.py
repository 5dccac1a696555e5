"""Running `waypost wrap` on real agents: in a home of their own, with a made-up key and no network but loopback."""

import contextlib
import fcntl
import json
import os
import re
import select
import shutil
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

from support.agent_model import AgentModel, Raw, Say
from support.named_blocks import files
from support.tools import missing
from waypost._gateway import RELAY

KEY = "placeholder-provider-key-0123456789"
TASK = "Do the steps."
PORT = 47000
OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
COMMANDS = {
    "claude": ["--", "claude", "--allowedTools=Bash", "-p", TASK],
    "codex": ["--", "codex", "-m", "gpt-4o", "exec", "--skip-git-repo-check", "--yolo", TASK],
    "pi": ["--profile", "../pi.toml", "--", "pi", "--model", "anthropic/claude-haiku-4-5", "-p", TASK],
}


def shell(asked, command):
    """A call of whichever shell tool the agent offers."""
    arguments = {"cmd": command, "login": False, "yield_time_ms": 30_000}
    if "exec_command" in asked.tools:
        return "exec_command", arguments
    if "exec" in asked.tools:  # Codex has its newer models write JavaScript
        return "exec", f"text((await tools.exec_command({json.dumps(arguments)})).output)"
    return next(name for name in asked.tools if name in ("Bash", "bash", "sh")), {"command": command}


def steps_done(asked):
    return max(map(int, re.findall(r"\[step (\d+) ok\]", asked.text)), default=0)


class Steps:
    """A script: step N adds N to notes.txt. `extra[n]` runs once, in the middle of step N."""

    def __init__(self, count=3):
        self.count = count
        self.extra = {}

    def __call__(self, asked):
        if not asked.history:
            return Raw(404, b"")
        step = steps_done(asked) + 1
        if step > self.count or not asked.tools:
            return Say("Done.")
        command = f'echo {step} >> notes.txt; {self.extra.pop(step, "true")}; echo "[step $(({step})) ok]"'
        return Say("", [shell(asked, command)])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_running(marker):
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if marker.encode() in path.read_bytes():
                return True
    return False


class Lab:
    def __init__(self, folder, script):
        self.folder = folder
        self.workspace = folder / "workspace"
        self.home = folder / "home"
        self.workspace.mkdir(exist_ok=True)
        (self.home / ".codex").mkdir(parents=True)
        (self.home / ".codex/config.toml").write_text(
            "check_for_update_on_startup = false\n[analytics]\nenabled = false\n[features]\nplugins = false\n"
        )
        (folder / "pi.toml").write_text(files("wrap")["pi.toml"])
        self.model = AgentModel(script, socket=folder / "model")
        self.children = []
        self.env = {
            "PATH": os.pathsep.join(filter(None, [os.environ.get("WAYPOST_AGENTS_PATH"), os.environ["PATH"]])),
            "HOME": str(self.home),
            "TERM": "xterm-256color",
            "LANG": "C.UTF-8",
            "WAYPOST_STORE": os.environ["WAYPOST_STORE"],
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{PORT}",
            "OPENAI_BASE_URL": f"http://127.0.0.1:{PORT}/v1",
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "PI_OFFLINE": "1",
        }

    def needs(self, agent):
        """Only the pinned versions: the user's own installation may be any."""
        if not shutil.which(agent, path=os.environ.get("WAYPOST_AGENTS_PATH", "")):
            missing(f"{agent} is not in $WAYPOST_AGENTS_PATH; .ci/setup.d/wrap.sh installs it")

    @property
    def turns(self):
        """The requests that offered tools."""
        return [asked for asked in self.model.asked if asked.tools]

    def notes(self, folder=None):
        return "".join(((folder or self.workspace) / "notes.txt").read_text().split())

    def start(self, *words, program=(sys.executable, "-m", "waypost"), **options):
        relay = [sys.executable, "-I", "-S", RELAY, self.folder / "model", PORT]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = map(str, [*OWN_NETWORK, *relay, *program, *words])
        child = subprocess.Popen(list(command), cwd=self.workspace, env=self.env, text=True, **streams | options)
        self.children.append(child)
        return child

    def __call__(self, *words, code=0, **options):
        child = self.start(*words, **options)
        done = subprocess.CompletedProcess(child.args, None, *child.communicate(timeout=240))
        assert child.returncode == code and "Traceback (most recent" not in done.stderr, done.stdout + done.stderr
        return done

    def close(self):
        for child in self.children:
            child.kill()
            child.wait()
        self.model.stop()


class Terminal:
    """A command on a pseudo-terminal that is its controlling one, as under a shell."""

    def __init__(self, lab, *words):
        self._ours, self.theirs = os.openpty()
        self.resize(40, 120)
        self.modes = termios.tcgetattr(self.theirs)
        self._shown = b""
        self.child = lab.start(
            *words,
            stdin=self.theirs,
            stdout=self.theirs,
            stderr=self.theirs,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def text(self):
        """All that it has shown, without escapes or spaces, since programs move the cursor in place of those."""
        while select.select([self._ours], [], [], 0)[0]:
            data = os.read(self._ours, 1 << 16)
            self._shown += data
            if b"\x1b[6n" in data:
                self.type("\x1b[1;1R")
            if b"\x1b[c" in data:
                self.type("\x1b[?62c")
        return re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\].*?(?:\x07|\x1b\\)|\s", "", self._shown.decode(errors="replace"))

    def wait_until(self, condition):
        try:
            wait_for(lambda: condition(self.text()))
        except AssertionError:
            raise AssertionError(f"The terminal shows: {self.text()[-3000:]}") from None

    def wait_to_show(self, text, times=1):
        self.wait_until(lambda shown: shown.count(text.replace(" ", "")) >= times)

    def wait_for_exit(self):
        self.wait_until(lambda _: self.child.poll() is not None)
        return self.child.returncode
