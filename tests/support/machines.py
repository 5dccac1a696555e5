"""Small machines made with bubblewrap, for the stand-ins of hosted runtimes. This uses nothing of waypost's."""

import glob
import json
import os
import select
import shutil
import signal
import subprocess
import threading
from pathlib import Path

# The host lends its programs and libraries, read-only. All else is the machine's own disk.
LENT = ("/usr/bin", "/usr/sbin", "/usr/lib64", "/usr/lib/*-linux-gnu", "/usr/lib/python3*", "/usr/lib/git-core")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def make_image(root):
    for folder in ("etc", "home/user", "root", "opt", "run", "tmp", "usr/local/bin", "usr/lib", "var/tmp"):
        (root / folder).mkdir(parents=True)
    for folder in ("tmp", "var/tmp"):
        (root / folder).chmod(0o1777)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    shutil.copytree("/etc/alternatives", root / "etc/alternatives", symlinks=True)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nuser:x:1000:\n")
    (root / "etc/issue").write_text("A stand-in's image\n")
    return root


def remove(folder):
    subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True)
    shutil.rmtree(folder, ignore_errors=True)


def boot(folder, layers, *, is_root=True, dies_with_parent=True):
    """Start a machine over `layers`, the lowest first, with its disk in `folder`. Returns its first process's id.

    It never has a network: nothing in a test may reach one.
    """
    for name in ("upper", "work"):
        (folder / name).mkdir(parents=True)
    words = ["bwrap", "--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--new-session"]
    words += ["--die-with-parent"] if dies_with_parent else []
    for layer in layers:
        words += ["--overlay-src", layer]
    words += ["--overlay", folder / "upper", folder / "work", "/", "--proc", "/proc", "--dev", "/dev"]
    for path in (path for pattern in LENT for path in glob.glob(pattern)):
        words += ["--ro-bind", path, path]
    if not is_root:  # only one user can be mapped, so an ordinary one is imitated by what it may write
        words += ["--tmpfs", "/home/user", "--tmpfs", "/tmp", "--remount-ro", "/", "--remount-ro", "/dev"]
    # bubblewrap's own first process outlives `kill -9 -1`, but ends with its child. So the shell is the first.
    words += ["--as-pid-1", "/bin/sh", "-c", "echo ready; exec >/dev/null 2>&1; while :; do sleep 86400; done"]
    with open(folder / "info", "w") as info:
        words[1:1] = ["--info-fd", str(info.fileno())]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            words, env={"PATH": PATH}, pass_fds=[info.fileno()], start_new_session=True, **options
        )
    with process.stdout:
        said = process.stdout.readline()
    threading.Thread(target=process.wait, daemon=True).start()
    assert said == b"ready\n", said
    return json.loads((folder / "info").read_text())["child-pid"]


def is_up(folder, pid):
    """A process id can be used again, so the machine is known by its disk."""
    try:
        return f"{folder}/upper" in Path(f"/proc/{pid}/cmdline").read_text() or _parent_has(folder, pid)
    except OSError:
        return False


def _parent_has(folder, pid):
    state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    return state != "Z" and f"{folder}/upper" in Path(f"/proc/{parent}/cmdline").read_text()


def enter(folder, pid, words, *, home="/root", **options):
    """Start a program in the machine."""
    if not is_up(folder, pid):
        raise ProcessLookupError("the machine is not running")
    door = ["nsenter", "--target", str(pid), "-U", "-m", "-p", "-n", "-i", "-u", "-r", "-w", "--preserve-credentials"]
    env = {"PATH": PATH, "HOME": home}
    options.setdefault("stdin", subprocess.DEVNULL)
    inside = ["/bin/sh", "-c", 'cd 2>/dev/null; exec "$@"', "sh", *words]
    return subprocess.Popen([*door, *inside], env=env, start_new_session=True, **options)


def exit_status(process):
    code = process.wait()
    return 128 - code if code < 0 else code


def halt(folder, pid):
    """Returns once all of its processes are dead."""
    try:
        handle = os.pidfd_open(pid)
    except ProcessLookupError:
        return
    try:
        if is_up(folder, pid):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            poll = select.poll()
            poll.register(handle, select.POLLIN)
            poll.poll(30_000)
    finally:
        os.close(handle)
