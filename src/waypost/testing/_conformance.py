"""What every runtime must do, as tests. The built-in runtimes pass these same ones."""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from msgspec.structs import replace

from waypost._base.errors import RuntimeUnavailable, SandboxGone
from waypost._runtimes import sandboxes
from waypost._runtimes.registry import runtime_class
from waypost._runtimes.sandbox import Sandbox
from waypost._runtimes.spec import Base, Limits, Mount, Spec

_SECRET = "s3cret-" + secrets.token_hex(8)
_AWKWARD = "a b\n'c' \"$d\" `e` \\ é %s *"
_WAIT_SECONDS = 200
# A thread starts it, since a sandbox must not die with that thread.
_OWNER = """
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
_Specs = Callable[..., Spec]


class _Shared(NamedTuple):
    box: Sandbox
    spec: Spec
    root: Path


def _sh(sandbox: Sandbox, script: str) -> str:
    """Run it as an episode would: afterwards this machine's folders are up to date."""
    result = sandbox.exec(["sh", "-c", script])
    assert result.code == 0, result
    sandbox.flush()
    return os.fsdecode(result.stdout)


def _wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def _content(root: Path) -> dict[str, tuple[int, bytes]]:
    found = {}
    for path in root.rglob("*"):
        mode = path.lstat().st_mode
        content = os.fsencode(os.readlink(path)) if stat.S_ISLNK(mode) else b""
        found[str(path.relative_to(root))] = (mode, path.read_bytes() if stat.S_ISREG(mode) else content)
    return found


def _traces(*marks: str) -> list[str]:
    """This machine's processes and mounts that mention a mark."""
    import psutil

    lines = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    with contextlib.suppress(FileNotFoundError):
        lines += Path("/proc/self/mountinfo").read_text().splitlines()
    return [line for line in lines if any(mark in line for mark in marks)]


@contextlib.contextmanager
def _owner_elsewhere(spec: Spec, script: str, *, detached: bool) -> Iterator[str]:
    """The id of a sandbox that another process starts. That one is killed as the block ends."""
    command = [sys.executable, "-c", _OWNER, script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdin and owner.stdout
            pickle.dump((spec, detached), owner.stdin)
            owner.stdin.flush()
            id = owner.stdout.readline().decode().strip()
            assert id, "the sandbox did not start"
            yield id
        finally:
            owner.kill()


class RuntimeConformance:
    """pytest tests that a runtime must pass. They make about ten real sandboxes, and end them all.

    Subclass it in a test file, under a name that pytest collects:

        class TestMine(RuntimeConformance):
            runtime = "mine"

    Attributes:
        runtime: The name of the runtime's entry point.
        image: The OCI image to test on. By default, the runtime's own base.
    """

    runtime: str
    image: str | None = None

    @pytest.fixture(scope="class")
    @classmethod
    def _specs(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[_Specs]:
        home = tmp_path_factory.mktemp("home")
        base = Base("image", cls.image) if cls.image else Base()
        caches: dict[object, Path] = {}

        def spec(**changes: Any) -> Spec:
            cache = caches.setdefault(changes.get("layer"), home / f"cache{len(caches)}")
            return Spec(home=home / "sandboxes", cache=cache, runtime=cls.runtime, base=base, **changes)

        yield spec
        sandboxes.end(home / "sandboxes")
        for cache in caches.values():
            sandboxes.forget(cache)

    @pytest.fixture(scope="class")
    @classmethod
    def _shared(cls, _specs: _Specs, tmp_path_factory: pytest.TempPathFactory) -> Iterator[_Shared]:
        """A detached sandbox whose maker has been killed, so every test uses it as a later owner would."""
        root = tmp_path_factory.mktemp("shared") / 'a, "b": é'
        for name in ("workspace", "reference", "profile"):
            (root / name).mkdir(parents=True)
        (root / "reference/fact").write_text("fixed\n")
        mounts = (Mount(root / "reference", "/mnt/reference"), Mount(root / "reference/fact", "/etc/fact"))
        spec = _specs(label="shared", workspace=root / "workspace", workdir="/testbed", mounts=mounts)
        spec = replace(spec, persist={"/root": root / "profile"}, env={"TOKEN": _SECRET, "AWKWARD": _AWKWARD})
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOST_ONLY", "host-only-value")
            patch.setenv("ftp_proxy", "http://host-only-value@127.0.0.1:1")
            with _owner_elsewhere(spec, "echo made > /etc/residue", detached=True) as id:
                pass
        with sandboxes.find(spec.home, "shared")[0] as sandbox:
            assert sandbox.id == id
            yield _Shared(sandbox, spec, root)

    def test_output_and_exit_code(self, _shared: _Shared) -> None:
        """Binary input, output and errors arrive apart and exact."""
        data = bytes(range(256)) * 2000 + b"\x1e"
        result = _shared.box.exec(["sh", "-c", "cat; printf oops >&2; echo ! > /dev/stderr; exit 7"], stdin=data)
        assert (result.code, result.stdout == data, result.stderr, result.left_running) == (7, True, b"oops!\n", False)

    def test_arguments_and_variables(self, _shared: _Shared) -> None:
        """They and the working folder arrive as given."""
        script = 'printf "%s|" "$1" "$AWKWARD" "$EXTRA" "$TOKEN" "$PWD" "$HOME"'
        result = _shared.box.exec(["sh", "-c", script, "sh", _AWKWARD], env={"EXTRA": _AWKWARD})
        assert result.stdout.decode().split("|") == [_AWKWARD, _AWKWARD, _AWKWARD, _SECRET, "/testbed", "/root", ""]

    def test_failures_to_run(self, _shared: _Shared) -> None:
        """They have the shell's exit codes, and no signal is ignored."""
        assert _shared.box.exec(["no-such-program"]).code == 127
        assert _shared.box.exec(["true"], cwd="/nowhere").code == 126
        assert _shared.box.exec(["sh", "-c", "trap 'exit 9' INT; kill -INT $$"]).code == 9

    def test_streaming(self, _shared: _Shared) -> None:
        """Output and input flow while the command runs."""
        source, feed = os.pipe()
        seen: list[bytes] = []

        def answer(data: bytes) -> None:
            if not seen:
                os.write(feed, b"pong\n")
                os.close(feed)
            seen.append(data)

        result = _shared.box.exec(["sh", "-c", "echo ping; cat"], stdin=source, stdout=answer)
        os.close(source)
        assert (result.code, b"".join(seen), result.stdout) == (0, b"ping\npong\n", b"")

    def test_shared_folders(self, _shared: _Shared) -> None:
        """What either side writes, the other reads next, even if the size and the time stay the same."""
        note = _shared.root / "workspace/note"
        _sh(_shared.box, "echo one > note; cat note; echo cookie > ~/jar")
        assert (note.read_text(), note.stat().st_uid) == ("one\n", os.getuid())
        assert (_shared.root / "profile/jar").read_text() == "cookie\n"
        was = note.stat()
        note.write_text("two\n")
        os.utime(note, ns=(was.st_atime_ns, was.st_mtime_ns))
        script = "cat note; cp -p note /tmp/was; echo six > note; touch -r /tmp/was note"
        assert (_sh(_shared.box, script), note.read_text()) == ("two\n", "six\n")

    def test_every_kind_of_change(self, _shared: _Shared) -> None:
        """Odd names, modes, links, empty folders, deletions, and files and folders that swap places come home."""
        folder = _shared.root / "workspace/kinds"
        script = """set -e; mkdir kinds; cd kinds; mkdir -p empty tree/deep; echo 1 > tree/deep/leaf; echo 2 > file
            echo 3 > gone; echo 4 > './-a\nb \\ é*'; ln -s /etc/passwd out; echo 5 > tool; chmod 750 tool empty"""
        _sh(_shared.box, script)
        _sh(_shared.box, "cd kinds && rm -r tree file gone && echo 6 > tree && mkdir file && echo 7 > file/in")
        found = _content(folder)
        assert {name: content for name, (_, content) in found.items()} == {
            "empty": b"",
            "tree": b"6\n",
            "file": b"",
            "file/in": b"7\n",
            "-a\nb \\ é*": b"4\n",
            "out": b"/etc/passwd",
            "tool": b"5\n",
        }
        assert (found["tool"][0], found["empty"][0]) == (stat.S_IFREG | 0o750, stat.S_IFDIR | 0o750)

    def test_a_large_file(self, _shared: _Shared) -> None:
        """One that cannot be compressed goes both ways whole."""
        folder = _shared.root / "workspace"
        content = os.urandom(5 << 20)
        (folder / "large").write_bytes(content)
        _sh(_shared.box, "cat large large > larger")
        assert (folder / "larger").read_bytes() == content * 2

    def test_read_only_mounts(self, _shared: _Shared) -> None:
        """No command changes their files on this machine. A hosted sandbox has a copy, and a local one cannot write."""
        look = "cat /etc/fact /mnt/reference/fact"
        assert _sh(_shared.box, look) == "fixed\nfixed\n"
        script = "mount -o remount,rw /mnt/reference; echo x > /mnt/reference/fact; echo x > /etc/fact; "
        assert _sh(_shared.box, script + look) == ("x\nx\n" if _shared.box.is_hosted else "fixed\nfixed\n")
        assert (_shared.root / "reference/fact").read_text() == "fixed\n"

    def test_this_machine_is_out_of_sight(self, _shared: _Shared) -> None:
        """Its files, variables and loopback are. A local sandbox has no other network interface either."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            script = f"""[ -e {_shared.spec.home.parent} ] && echo files; env | grep host-only-valu[e]
                grep -ls host-only-valu[e] /proc/[0-9]*/environ
                nc 127.0.0.1 {port} -e true || bash -c ': >/dev/tcp/127.0.0.1/{port}' && echo network; true"""
            assert _sh(_shared.box, script) == ""
        if not _shared.box.is_hosted:
            assert _sh(_shared.box, "tail -n +3 /proc/net/dev | grep -E 'eth|en[op]'; true") == ""

    def test_secrets(self, _shared: _Shared) -> None:
        """A variable's value is on no disk and no command line of this machine."""
        files = [path for path in _shared.spec.home.rglob("*") if path.is_file() and path.name != "disk"]
        assert files and not [path for path in files if _SECRET.encode() in path.read_bytes()]
        assert not _traces(_SECRET)

    def test_background_processes(self, _shared: _Shared) -> None:
        """One outlives its command, may keep printing, and its files come home."""
        script = "(until [ -e go ]; do sleep 0.1; done; seq 40000; seq 40000 >&2; echo > done) & echo started"
        finished = _shared.box.run(script, give_up=lambda: False)
        assert (finished.code, finished.output, finished.left_running) == (0, b"started\n", True)
        (_shared.root / "workspace/go").touch()
        _sh(_shared.box, "for i in $(seq 2000); do [ -e done ] && break; sleep 0.1; done")
        assert (_shared.root / "workspace/done").exists()

    def test_giving_up(self, _shared: _Shared) -> None:
        """It ends all that the command started, and nothing else."""
        assert _shared.box.start("exec sleep 7001", seconds=0).code is None
        script = "(setsid sleep 7002 &); (env -i sleep 7003 &); echo half; exec env -i sleep 7004"
        seen: list[bytes] = []
        assert _shared.box.exec(["sh", "-c", script], stdout=seen.append, give_up=lambda: bool(seen)).code is None
        words = _sh(_shared.box, "cat /proc/[0-9]*/cmdline 2>/dev/null; true").split("\0")
        assert {word for word in words if word.isdecimal() and word.startswith("700") and len(word) == 4} == {"7001"}

    def test_a_command_that_kills_everything(self, _shared: _Shared) -> None:
        """The sandbox survives it."""
        assert _shared.box.exec(["sh", "-c", "kill 0"]).code == 143
        assert _shared.box.exec(["sh", "-c", "kill -9 -1; kill -9 $$"]).code == 137
        assert _sh(_shared.box, "cat /etc/residue") == "made\n"

    def test_a_neighbour(self, _shared: _Shared, _specs: _Specs) -> None:
        """It starts clean. A local one dies with its owner, and any process can end a hosted one."""
        _sh(_shared.box, "for d in /tmp /var/tmp /dev/shm; do echo > $d/residue; done")
        spec = _specs(label="neighbour")
        nap = f"7{secrets.randbelow(10**8)}"
        with _owner_elsewhere(spec, f"setsid sleep {nap} &", detached=False) as id:
            (neighbour,) = sandboxes.find(spec.home, "neighbour")
            look = "for d in /tmp /var/tmp /dev/shm /etc; do cat $d/residue; done; echo $TOKEN"
            assert (neighbour.id, _sh(neighbour, look)) == (id, "\n")
        if neighbour.is_hosted:
            assert sandboxes.end(spec.home, "neighbour") == [id]
        _wait_until(lambda: not neighbour.alive() and not _traces(id, f"sleep {nap}"), "the sandbox to die")
        assert sandboxes.find(spec.home, "neighbour") == []
        with pytest.raises(SandboxGone):
            neighbour.exec(["true"])
        assert sandboxes.end(spec.home, "neighbour") == [] and not (spec.home / id).exists()
        assert _shared.box.alive()

    def test_layers(self, _specs: _Specs, tmp_path: Path) -> None:
        """What set-up wrote and deleted becomes a baseline's. An episode's own layer goes over it, and is resumed."""
        built = tmp_path / "built"
        kept = tmp_path / "kept"
        with sandboxes.start(_specs(persist={"/": built})) as box:
            _sh(box, "echo first > /etc/config && echo > /etc/brief && echo > /tmp/scratch")
            setup = """set -e; echo built > /etc/config; rm -f /etc/brief /etc/issue
                mkdir -p /etc/remade /etc/old '/opt/a é'; echo > /etc/remade/file; echo > /etc/old/file
                ln -s /etc/config /opt/link; echo 'echo tool' > /opt/tool; chmod 755 /opt/tool
                echo locked > /opt/locked; chmod 0 /opt/locked"""
            _sh(box, setup)
        assert all(path.is_file() or path.is_dir() or path.is_symlink() for path in built.rglob("*"))
        assert not (built / "tmp").exists()
        as_built = _content(built)
        look = "cat /opt/link /opt/locked; /opt/tool; echo /etc/remade/* /opt/a*; "
        look += "for p in brief issue old; do [ ! -e /etc/$p ] || echo $p; done"
        spec = _specs(layer=built, persist={"/": kept})
        with sandboxes.start(spec) as box:
            change = "; echo later > /etc/config; rm -r /opt/locked /etc/old /etc/remade; echo > /etc/issue"
            assert _sh(box, look + change) == "built\nlocked\ntool\n/etc/remade/file /opt/a é\nold\n"
            _sh(box, "mkdir /etc/remade && echo new > /etc/remade/other")
        nap = f"7{secrets.randbelow(10**8)}"
        with sandboxes.start(spec, detached=True) as box:
            assert _sh(box, look) == "later\ntool\n/etc/remade/other /opt/a é\nissue\n"
            assert (kept / "opt/.wh.locked").exists() and (kept / "etc/config").read_text() == "later\n"
            _sh(box, f"setsid sleep {nap} &")
            assert sandboxes.end(spec.home, box.label) == [box.id]
            assert not _traces(f"sleep {nap}") and not box.alive() and not (spec.home / box.id).exists()
        _wait_until(lambda: not _traces(box.id), "the runtime's own processes to go")
        assert _content(built) == as_built

    def test_limits(self, _specs: _Specs) -> None:
        """One that the runtime does not claim to enforce is refused."""
        kind = runtime_class(self.runtime)
        limits = {"memory": Limits(memory=2 << 30), "pids": Limits(pids=256), "cpus": Limits(cpus=1)}
        assert set(kind.enforceable) <= limits.keys()
        for name in limits.keys() - set(kind.enforceable):
            with pytest.raises(RuntimeUnavailable):
                sandboxes.start(_specs(limits=limits[name])).stop()

    def test_the_service_finds_and_ends(self, _specs: _Specs) -> None:
        """A stopped sandbox is not found. A service finds a running one by its labels, and may end it twice."""
        from waypost._runtimes.hosted.sandbox import OWNER, SANDBOX, HostedSandbox

        owner = secrets.token_hex(12)
        spec = _specs(label="found", owner=owner)
        with sandboxes.start(spec) as box:
            assert [found.id for found in sandboxes.find(spec.home, "found")] == [box.id]
            if isinstance(box, HostedSandbox):
                service = box.service()
                ((handle, labels),) = service.find({OWNER: owner}).items()
                assert labels[SANDBOX] == box.id and not service.find({OWNER: owner, SANDBOX: "another"})
                service.keep_alive(handle)
                service.destroy(handle)
                service.destroy(handle)
                assert not service.is_running(handle) and not service.find({OWNER: owner})
        assert sandboxes.find(spec.home, "found") == []
