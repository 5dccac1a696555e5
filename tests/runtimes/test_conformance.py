"""What every runtime must do. A microVM is slow to boot, so most tests share a sandbox."""

import os
import pickle
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from support.ordinary import run_as_ordinary_user
from support.tools import folder_content, missing, wait_until
from waypost._base.errors import SandboxGone
from waypost._runtimes import sandboxes
from waypost._runtimes.spec import Mount

SECRET = "s3cret-" + secrets.token_hex(8)
AWKWARD = "a b\n'c' \"$d\" `e` \\ é %s *"
START = """
import pickle, sys, threading
from waypost._runtimes import sandboxes
spec, detached = pickle.load(sys.stdin.buffer)
made = []
thread = threading.Thread(target=lambda: made.append(sandboxes.start(spec, detached=detached)))
thread.start(); thread.join()
made[0].exec(["sh", "-c", sys.argv[1]])
print(made[0].id, flush=True)
sys.stdin.read()
"""


def sh(sandbox, script, **options):
    result = sandbox.exec(["sh", "-c", script], **options)
    assert result.code == 0, result
    return result.stdout.decode()


def naps(sandbox):
    """The arguments of the `sleep` processes inside."""
    return {line.split()[-1] for line in sh(sandbox, "ps -o args").splitlines() if line.startswith("sleep ")}


def start_elsewhere(spec, script, *, detached):
    owner = subprocess.Popen([sys.executable, "-c", START, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    pickle.dump((spec, detached), owner.stdin)
    owner.stdin.flush()
    return owner, owner.stdout.readline().decode().strip()


def traces(*marks):
    """The host's processes and mounts that mention a mark."""
    lines = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    lines += Path("/proc/self/mountinfo").read_text().splitlines()
    return [line for line in lines if any(mark in line for mark in marks)]


@pytest.fixture(scope="module", params=["bubblewrap", "podman", "docker", "gvisor", "microvm"])
def runtime(request):
    return request.param


@pytest.fixture(scope="module")
def shared(runtime, machine, tmp_path_factory):
    """A detached sandbox whose maker has been killed, so every test uses it as a later owner would."""
    root = tmp_path_factory.mktemp("shared") / 'a, "b": é'
    for name in ("workspace", "reference", "profile"):
        (root / name).mkdir(parents=True)
    (root / "reference/fact").write_text("fixed\n")
    mounts = (Mount(root / "reference", "/mnt/reference"), Mount(root / "reference/fact", "/etc/fact"))
    spec = machine(runtime, label="shared", workspace=root / "workspace", workdir="/testbed", mounts=mounts)
    spec = replace(spec, persist={"/root": root / "profile"}, env={"TOKEN": SECRET, "AWKWARD": AWKWARD})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOST_ONLY", "host-only-value")
        patch.setenv("ftp_proxy", "http://host-only-value@127.0.0.1:1")
        owner, id = start_elsewhere(spec, "echo made > /etc/residue", detached=True)
    with owner:
        owner.kill()
    with sandboxes.find(spec.home, "shared")[0] as sandbox:
        assert sandbox.id == id
        yield SimpleNamespace(box=sandbox, spec=spec, root=root)


def test_output_and_exit_code_come_back_apart_and_exact(shared):
    data = bytes(range(256)) * 2000 + b"\x1e"
    result = shared.box.exec(["sh", "-c", "cat; printf oops >&2; echo ! > /dev/stderr; exit 7"], stdin=data)
    assert (result.code, result.stdout == data, result.stderr, result.left_running) == (7, True, b"oops!\n", False)


def test_arguments_variables_and_folder_arrive_as_given(shared):
    script = 'printf "%s|" "$1" "$AWKWARD" "$EXTRA" "$TOKEN" "$PWD" "$HOME"'
    result = shared.box.exec(["sh", "-c", script, "sh", AWKWARD], env={"EXTRA": AWKWARD})
    assert result.stdout.decode().split("|") == [AWKWARD, AWKWARD, AWKWARD, SECRET, "/testbed", "/root", ""]


def test_failures_to_run_have_the_shell_s_codes(shared):
    assert shared.box.exec(["no-such-program"]).code == 127
    assert shared.box.exec(["true"], cwd="/nowhere").code == 126
    assert shared.box.exec(["sh", "-c", "trap 'exit 9' INT; kill -INT $$"]).code == 9


def test_output_and_input_stream_while_the_command_runs(shared):
    (source, feed), seen = os.pipe(), []

    def answer(data):
        if not seen:
            os.write(feed, b"pong\n")
            os.close(feed)
        seen.append(data)

    result = shared.box.exec(["sh", "-c", "echo ping; cat"], stdin=source, stdout=answer)
    os.close(source)
    assert (result.code, b"".join(seen), result.stdout) == (0, b"ping\npong\n", b"")


def test_folders_are_shared_both_ways_at_once(shared):
    note = shared.root / "workspace/note"
    sh(shared.box, "echo one > note; cat note; echo cookie > ~/jar")
    assert (note.read_text(), note.stat().st_uid) == ("one\n", os.getuid())
    assert (shared.root / "profile/jar").read_text() == "cookie\n"
    note.write_text("second\n")
    assert sh(shared.box, "cat note") == "second\n"


def test_a_read_only_mount_stays_so(shared):
    script = "mount -o remount,rw /mnt/reference; echo x > /mnt/reference/fact; echo x > /etc/fact; "
    assert sh(shared.box, script + "cat /etc/fact /mnt/reference/fact") == "fixed\nfixed\n"


def test_the_host_s_files_variables_and_network_are_out_of_sight(shared):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = f"""[ -e {shared.spec.home.parent} ] && echo files; env | grep host-only-valu[e]
            grep -ls host-only-valu[e] /proc/[0-9]*/environ; tail -n +3 /proc/net/dev | grep -E 'eth|en[op]'
            nc 127.0.0.1 {listener.getsockname()[1]} -e true && echo network; true"""
        assert sh(shared.box, script) == ""


def test_a_secret_is_on_no_disk_and_no_command_line(shared):
    files = [path for path in shared.spec.home.rglob("*") if path.is_file() and path.name != "disk"]
    assert files and not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert not traces(SECRET)
    if shared.spec.runtime in ("podman", "docker"):
        assert SECRET.encode() not in subprocess.check_output(
            [shared.spec.runtime, "inspect", f"waypost-{shared.box.id}"]
        )


def test_a_background_process_lives_on_and_may_keep_printing(shared):
    script = "(until [ -e go ]; do sleep 0.1; done; seq 40000; seq 40000 >&2; echo > done) & echo started"
    finished = shared.box.run(script, give_up=lambda: False)
    assert (finished.code, finished.output, finished.left_running) == (0, b"started\n", True)
    (shared.root / "workspace/go").touch()
    wait_until((shared.root / "workspace/done").exists, "the background process", 200)


def test_giving_up_ends_all_that_the_command_started_and_nothing_else(shared):
    assert shared.box.start("exec sleep 7001", seconds=0).code is None
    script = "(setsid sleep 7002 &); (env -i sleep 7003 &); echo half; echo > ready; exec env -i sleep 7004"
    assert shared.box.run(script, give_up=(shared.root / "workspace/ready").exists).code is None
    assert {nap for nap in naps(shared.box) if nap.startswith("700")} == {"7001"}


def test_the_sandbox_survives_a_command_that_kills_everything(shared):
    assert shared.box.exec(["sh", "-c", "kill 0"]).code == 143
    assert shared.box.exec(["sh", "-c", "kill -9 -1; kill -9 $$"]).code == 137
    assert sh(shared.box, "cat /etc/residue") == "made\n"


def test_a_neighbour_starts_clean_and_dies_with_its_owner(shared, machine):
    sh(shared.box, "for d in /tmp /var/tmp /dev/shm; do echo > $d/residue; done; echo changed > /etc/config")
    spec, nap = machine(shared.spec.runtime, label="neighbour"), f"7{secrets.randbelow(10**8)}"
    owner, id = start_elsewhere(spec, f"setsid sleep {nap} &", detached=False)
    with owner:
        (neighbour,) = sandboxes.find(spec.home, "neighbour")
        look = "for d in /tmp /var/tmp /dev/shm /etc; do cat $d/residue; done; cat /etc/config; echo $TOKEN"
        assert (neighbour.id, sh(neighbour, look)) == (id, "base\n\n")
        owner.kill()
    wait_until(lambda: not neighbour.alive() and not traces(id, f"sleep {nap}"), "the sandbox to die")
    assert sandboxes.find(spec.home, "neighbour") == []
    with pytest.raises(SandboxGone):
        neighbour.exec(["true"])
    assert sandboxes.end(spec.home, "neighbour") == [] and not (spec.home / id).exists()
    assert shared.box.alive()


def test_layers_keep_what_was_written_and_deleted(runtime, machine, rootfs, tmp_path):
    """Set-up's layer becomes a baseline's; an episode's layer goes over it, and is resumed."""
    before, built, kept = folder_content(rootfs), tmp_path / "built", tmp_path / "kept"
    with sandboxes.start(machine(runtime, persist={"/": built})) as box:
        sh(box, "echo first > /etc/config; echo > /etc/brief; echo > /tmp/scratch")
        box.flush()
        setup = """set -e; echo built > /etc/config; rm -r /etc/brief /etc/doomed /etc/old /etc/remade
            mkdir -p /etc/remade '/opt/a é'; echo new > /etc/remade/other; ln -s /etc/config /opt/link
            echo 'echo tool' > /opt/tool; chmod 755 /opt/tool; echo locked > /opt/locked; chmod 0 /opt/locked"""
        sh(box, setup)
        box.flush()
    assert all(path.is_file() or path.is_dir() or path.is_symlink() for path in built.rglob("*"))
    assert not (built / "tmp").exists()

    look = "cat /opt/link /opt/locked; /opt/tool; echo /etc/remade/* /opt/a*; "
    look += "for p in brief doomed old; do [ ! -e /etc/$p ] || echo $p; done"
    spec, as_built = machine(runtime, layer=built, persist={"/": kept}), folder_content(built)
    with sandboxes.start(spec) as box:
        change = "; echo later > /etc/config; rm /opt/locked; echo back > /etc/doomed"
        assert sh(box, look + change) == "built\nlocked\ntool\n/etc/remade/other /opt/a é\n"
        box.flush()
    with sandboxes.start(spec, detached=True) as box:
        assert sh(box, look) == "later\ntool\n/etc/remade/other /opt/a é\ndoomed\n"
        box.flush()
        assert (kept / "opt/.wh.locked").exists() and (kept / "etc/config").read_text() == "later\n"
        sh(box, f"setsid sleep {(nap := f'7{secrets.randbelow(10**8)}')} &")
        assert sandboxes.end(spec.home, box.label) == [box.id]
        assert not traces(f"sleep {nap}") and not box.alive() and not (spec.home / box.id).exists()
    wait_until(lambda: not traces(box.id), "the runtime's own processes to go")
    assert (folder_content(rootfs), folder_content(built)) == (before, as_built)


def test_as_an_ordinary_user():
    if os.getuid():
        pytest.skip("these tests are running as an ordinary user already")
    if not all(map(shutil.which, ["bwrap", "busybox"])):
        missing("bubblewrap or busybox is not installed")
    files = [__file__, Path(__file__).with_name("test_bubblewrap.py")]
    done = run_as_ordinary_user(sys.executable, "-m", "pytest", *files, "-k", "bubblewrap", "-pno:cacheprovider")
    assert done.returncode == 0, done.stdout + done.stderr
