"""Resume keeps the saved paths, reset keeps nothing, deletion frees the space. Also run without privileges."""

import contextlib
import os
import shlex
import socket

import pytest

import waypost
from support.episodes import bytes_under, processes_with, sh, unique_nap
from support.tools import folder_content, missing, wait_until

PLACES = "/workspace /opt/demo /tmp /var/tmp /dev/shm $HOME /etc /usr/local"


def test_resume_replaces_the_runtime_and_keeps_the_workspace(build, episodes, store):
    baseline, runtimes = build(), set()
    with episodes.create("a", baseline="demo") as episode:
        for cycle in range(3):
            assert sh(episode, f"echo {cycle} >> progress; cat /tmp/x /x; echo x | tee /tmp/x >/x") == ""
            runtimes.add(episode.runtime_id)
            episode.stop()
            assert episode.runtime_id is None
            episode.start()
        assert sh(episode, "cat /workspace/progress").split() == ["0", "1", "2"]
    log = store.log("a")
    assert len(runtimes) == 3
    assert [point.kind for point in log] == ["create", *["start", "exec", "stop"] * 4]
    assert {point.versions["runtime"] for point in log} > runtimes
    assert {point.versions["baseline"] for point in log} == {str(baseline)}
    for name in ("storage", "episode_policy"):
        assert len({point.versions[name] for point in log}) == 1


def test_neither_a_reset_nor_a_neighbour_sees_residue(build, episodes, store, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "host-only-value")
    build('[env]\nMODE = "test"')
    nap = unique_nap()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        episodes.create("a", baseline="demo", goal="Go.") as a,
        episodes.create("b", baseline="demo") as b,
    ):
        probe = f"""cat /opt/demo/config input.txt; echo $MODE; for d in {PLACES}; do ls $d/residue 2>/dev/null; done
            ls -d {store.location} 2>/dev/null; cat /proc/[0-9]*/environ 2>/dev/null | grep -ac host-only-valu[e]
            bash -c ': < /dev/tcp/127.0.0.1/{listener.getsockname()[1]}' 2>/dev/null && echo host-network
            stat -c '%a %y' input.txt; stat -c %a .; true"""
        clean, files, storage = sh(a, probe), folder_content(a.workspace), episodes.inspect("a").storage_id
        assert clean.split()[:4] == ["v1", "fixture", "test", "0"] and len(clean.split("\n")) == 6
        sh(a, f"""set -e; for d in {PLACES}; do echo x > $d/residue; done; echo v2 > /opt/demo/config; rm input.txt
            echo hidden > .waypostignore; mkdir -p hidden/locked; touch hidden/locked/x; chmod 0 hidden/locked
            chmod 700 .; setsid nohup sleep {nap} >/dev/null 2>&1 &""")  # fmt: skip
        a.run.state["seen"] = True
        a.run.send("A hint from the first attempt.")
        wait_until(lambda: processes_with(f"sleep\0{nap}"))
        assert sh(b, probe) == clean
        a.reset()
        assert not processes_with(f"sleep\0{nap}")
        assert sh(a, probe) == clean and folder_content(a.workspace) == files
        assert (a.run.state, a.run.messages) == ({}, [{"role": "user", "content": "Go."}])
        assert episodes.inspect("a").storage_id != storage
    assert "reset" in [point.kind for point in store.log("a")]
    assert store.verify().ok


def test_deletion_frees_the_space_and_spares_the_baseline(build, episodes, store):
    build()
    before, nap = bytes_under(store.location), unique_nap()
    with episodes.create("a", baseline="demo", keep_running=True) as episode:
        sh(episode, f"head -c 10000000 /dev/urandom > big; mkdir shut; chmod 0 shut; setsid sleep {nap} >/dev/null &")
    wait_until(lambda: processes_with(f"sleep\0{nap}"))
    assert bytes_under(store.location) > before + 19_000_000
    episodes.delete("a")
    store.gc()
    assert not processes_with(f"sleep\0{nap}")
    assert bytes_under(store.location) < before + 2_000_000
    with pytest.raises(waypost.RunNotFound):
        episodes.inspect("a")
    with episodes.create("a", baseline="demo") as episode:
        assert sh(episode, "ls; cat /opt/demo/config").split() == ["input.txt", "v1"]


@pytest.mark.parametrize("persist", ['["~", "/opt/demo"]', '["/"]'])
def test_persisted_paths_survive_resume_and_follow_rewind_and_fork(build, episodes, store, persist):
    build(f"persist = {persist}")
    look = "cat ~/note /opt/demo/config /tmp/x work 2>/dev/null; true"
    with episodes.create("a", baseline="demo") as episode:
        assert sh(episode, look) == "v1"
        sh(episode, "echo one > ~/note; rm /opt/demo/config; echo w1 > work; echo x > /tmp/x")
        first = episode.run.seq
        sh(episode, "echo two > ~/note; echo w2 > work")
        assert episode.changes() == ["work"]
    with episodes.open(store.fork("a", first, new_id="b")) as fork, episodes.open("a") as episode:
        assert sh(fork, look).split() == ["one", "w1"]
        assert sh(episode, look).split() == ["two", "w2"]
        assert episodes.inspect("a").storage_id != episodes.inspect("b").storage_id
        episode.run.rewind(first)
        assert sh(episode, look).split() == ["one", "w1"]
        fork.reset()
        assert sh(fork, look) == "v1"


def test_the_check_passes_a_sealed_baseline(build, baselines, store):
    findings = baselines.check(build('persist = ["/root"]'))
    assert [(f.test, f.passed, f.residue) for f in findings] == [(t, True, []) for t in ("resume", "reset", "deletion")]
    assert store.runs() == []


def test_a_quick_reset_equals_a_fresh_workspace(build, episodes, tmp_path):
    for name in "abcdef":
        (tmp_path / "fixture" / name / "sub").mkdir(parents=True)
        (tmp_path / "fixture" / name / "sub/file").write_text(name)
    (tmp_path / "fixture/link").symlink_to("a")
    build()
    tricks = [
        "cp -p a/sub/file /tmp/was; printf X 1<> a/sub/file; touch -r /tmp/was a/sub/file",
        "mv a t; mv b a; mv t b",
        "ln -f a/sub/file c/sub/file",
        "touch -d 2001-01-01 c/sub/file d",
        "chmod 0 d/sub; chmod 1777 e",
        f"rm -r e; ln -s {tmp_path}/fixture e",
        "rm link input.txt; mkdir link; mkfifo input.txt",
        "rm -r f/sub; touch f/sub",
    ]

    def details(root):
        times = {path: os.lstat(root / path) for path in folder_content(root)}
        marks = {path: os.listxattr(root / path, follow_symlinks=False) for path in ["", *times]}
        return folder_content(root), {p: (s.st_mtime_ns, s.st_nlink) for p, s in times.items()}, marks

    fixture = folder_content(tmp_path / "fixture")
    with episodes.create("a", baseline="demo") as episode:
        fresh = details(episode.workspace)
        for trick in tricks:
            sh(episode, trick)
            episode.reset()
            assert details(episode.workspace) == fresh and episode.changes() == [], trick
        for path in ("a/sub/file", "b", ""):
            with contextlib.suppress(OSError):  # not every file system has attributes
                os.setxattr(episode.workspace / path, "user.hint", b"42")
            episode.reset()
            assert details(episode.workspace) == fresh, path
    assert folder_content(tmp_path / "fixture") == fixture


def test_a_mount_does_not_show_the_store_inside_it(build, episodes, store, tmp_path):
    look = f"ls -A /project/{store._storage.folder.relative_to(tmp_path)}"
    mounts = 'mounts = [{source = ".", target = "/project"}]'
    baseline = build(mounts, start=f'name = "demo"\nsetup = ["{look} > seen"]\n')
    with episodes.create("a", baseline=baseline) as episode:
        result = episode.exec(f"test -f /project/baseline.toml && cat seen && {look}")
    assert (result.code, result.stdout) == (0, b"")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize("name", [".", "folder"])
def test_a_reset_gives_folders_their_owner_back(build, episodes, tmp_path, name):
    (tmp_path / "fixture/folder").mkdir()
    with episodes.create("a", baseline=build()) as episode:
        os.chown(episode.workspace / name, 1234, 1234)  # as a container's root can
        episode.reset()
        assert (episode.workspace / name).stat().st_uid == 0


def test_a_stop_saves_an_episode_that_has_broken_its_own_sandbox(build, episodes, monkeypatch):
    with episodes.create("a", baseline=build('persist = ["/data"]')) as episode:
        episode.exec("echo kept > /data/file; rm /bin/sh")
        monkeypatch.setattr(episode._owned.sandbox, "_patience", 0.5)
        episode.stop()
        assert episodes._store.read("a").checkpoint.kind == "stop"
        episode.start()
        assert episode.exec("cat /data/file").stdout == b"kept\n"


def test_a_stop_keeps_what_was_written_through_a_mapping(build, episodes):
    if not os.path.exists("/usr/bin/python3"):
        missing("python3 is not installed in /usr/bin")
    writer = """if True:
        import mmap, os, time
        os.write(file := os.open("/mapped", os.O_RDWR | os.O_CREAT), b"old")
        memory = mmap.mmap(file, 3)
        for word in ("one", "two"):
            memory[:] = word.encode()
            time.sleep(0.05)
            open(f"/tmp/{word}", "w")
            while not os.path.exists("/tmp/go"):
                time.sleep(0.01)"""
    wait = "until [ -e /tmp/{} ]; do sleep 0.01; done".format
    with episodes.create("a", baseline=build('persist = ["/"]')) as episode:
        sh(episode, f"python3 -c {shlex.quote(writer)} >/dev/null & {wait('one')}")
        sh(episode, f"touch /tmp/go; {wait('two')}")
        episode.stop()
        episode.start()
        assert sh(episode, "cat /mapped") == "two"
