"""Taking the commands that waypost prints, and giving them to a real shell."""

import os
import re
import subprocess
import sys


def offered(text):
    """The commands that end the text's last lines, each by the words before it."""
    commands = {}
    for line in reversed(text.splitlines()):
        found = re.search(r"(?:^|[.?] )([^.?`]+): (waypost [a-z][^`]*)$", line)
        if not found:
            break
        commands.setdefault(found[1], found[2])
    return commands


def paste(line, folder, *, code=0, env=None):
    """What the command printed: its standard output, then its standard error."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-c", line],
        cwd=folder,
        env=os.environ | {"PATH": path} | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr
