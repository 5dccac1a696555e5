"""The remote workspace: only differences move, both ways, and nothing that comes home is trusted."""

import gzip
import io
import os
import random
import subprocess
import tarfile

import pytest

import waypost
from support.episodes import sh
from support.runloop import KEY, Cut
from support.tools import folder_content
from waypost._runtimes.hosted.incoming import Arrival, changes_in
from waypost._runtimes.hosted.shares import Share, scan
from waypost.testing import Reply, ScriptedModel

LISTING = "find . -mindepth 1 -printf '%y %m %p %l\\0' | sort -z; find . -type f -print0 | sort -z | xargs -0r cksum"


def assert_alike(episode):
    here = subprocess.check_output(LISTING, shell=True, cwd=episode.workspace, env={"LC_ALL": "C"})
    assert episode.exec(f"export LC_ALL=C; {LISTING}").stdout == here


def traffic(runloop, step):
    """The bytes that a step moves, headers and all, and its round trips."""
    start = len(runloop.requests)
    step()
    return sum(request.size for request in runloop.requests[start:]), len(runloop.requests) - start


def test_a_step_that_changes_3_of_10_000_files_moves_under_100_kb(runloop, build, episodes, store, tmp_path):
    noise = random.Random(0)
    for number in range(10_000):
        path = tmp_path / f"fixture/package{number % 100}/module{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(noise.randbytes(500))
    with episodes.open("a", baseline=build()) as episode:
        before = episode.run.seq
        edit = "for n in 1 2 3; do echo edited >> package$n/module$n.py; done"
        size, trips = traffic(runloop, lambda: sh(episode, edit))
        print(f"A step: {size} bytes in {trips} round trips.")
        assert size < 100_000 and trips <= 8
        assert episode.changes() == [f"package{n}/module{n}.py" for n in (1, 2, 3)]
        edited = episode.run.seq
        episode.stop()
        resumed = traffic(runloop, episode.start)
        assert sh(episode, "grep -rl edited . | wc -l; find . -type f | wc -l").split() == ["3", "10001"]
        episode.run.rewind(before)
        rewound = traffic(runloop, episode.start)
        assert sh(episode, "grep -rl edited . | wc -l") == "0"
    store.fork("a", edited, new_id="b")
    with episodes.open("b", start=False) as fork:
        forked = traffic(runloop, fork.start)
        assert sh(fork, "grep -rl edited . | wc -l") == "3"
    print(f"A resume: {resumed}. A rewind: {rewound}. A fork, whose files all have new times: {forked}.")
    assert max(resumed[0], rewound[0], forked[0]) < 100_000  # of 5 MB
    assert len(runloop.snapshots) == 1


def test_odd_paths_go_both_ways_and_survive_a_new_devbox(episode):
    script = r"""set -e; umask 0; mkdir -p empty 'a b/c' shut; printf x > "$(printf 'new\nline')"
        echo y > "$(printf '\377\376')"
        echo z > ./-rf; echo long > "$(printf 'n%.0s' $(seq 250))"; ln -s ../../../etc/passwd out
        ln -s "$(printf '\377')" odd
        mkfifo pipe; echo one > hard; ln hard twin; echo > shut/in; chmod 555 shut; echo > suid; chmod 4755 suid
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'; rm socket
        head -c 5M /dev/urandom > big"""
    sh(episode, script)
    found = folder_content(episode.workspace)
    assert found[os.fsdecode(b"\xff\xfe")][1] == b"y\n" and found["out"][1] == "../../../etc/passwd"
    assert (found["suid"][0] & 0o7777, found["shut"][0] & 0o777, len(found["big"][1])) == (0o755, 0o555, 5 << 20)
    sh(episode, "chmod 0755 suid; echo two > hard; rm big")
    assert (episode.workspace / "twin").read_text() == "two\n"
    assert_alike(episode)
    (episode.workspace / "empty").rmdir()
    (episode.workspace / "empty").write_text("a file now")
    (episode.workspace / "-rf").unlink()
    (episode.workspace / "-rf/in").mkdir(parents=True)
    (episode.workspace / os.fsdecode(b"a b/\xfe'\n")).write_text("from here")
    (episode.workspace / "twin").chmod(0o600)
    assert_alike(episode)
    episode.stop()
    episode.start()
    assert_alike(episode)


def test_what_was_sent_does_not_come_back_and_times_are_kept(runloop, episode):
    (episode.workspace / "data").write_bytes(random.randbytes(300_000))
    os.utime(episode.workspace / "input.txt", (1_600_000_000, 1_600_000_000))
    size, _ = traffic(runloop, lambda: sh(episode, "touch -d @1500000000.123456789 made"))
    assert 300_000 < size < 350_000
    assert (episode.workspace / "made").stat().st_mtime_ns == 1_500_000_000_123_456_789
    assert sh(episode, "stat -c %Y input.txt") == "1600000000"


def test_a_large_file_that_is_only_touched_does_not_move(runloop, episode):
    """As git touches its packs at each commit."""
    pack = episode.workspace / "a pack"
    sh(episode, "head -c 1M /dev/urandom > 'a pack'")
    content = pack.read_bytes()
    size, _ = traffic(runloop, lambda: sh(episode, "touch -d @1500000000 'a pack'; chmod 440 'a pack'"))
    assert size < 20_000 and (pack.stat().st_mtime, pack.stat().st_mode & 0o777) == (1_500_000_000, 0o440)
    sh(episode, "chmod 640 'a pack'; printf same-size | dd of='a pack' conv=notrunc; touch -d @1500000000 'a pack'")
    assert pack.read_bytes() == b"same-size" + content[9:]


def test_writes_through_a_mapping_come_home(episode):
    program = """import mmap, os, time
view = mmap.mmap(os.open("input.txt", os.O_RDWR), 0)
for word in (b"first__", b"second_"):
    view[:7] = word
    open("/tmp/" + word.decode(), "w")
    while not os.path.exists("/tmp/go-" + word.decode()): time.sleep(0.01)
"""
    wait = "until [ -e /tmp/%s ]; do sleep 0.01; done"
    episode.exec("cat > /tmp/map.py; python3 /tmp/map.py & " + wait % "first__", stdin=program)
    sh(episode, "touch /tmp/go-first__; " + wait % "second_")
    assert (episode.workspace / "input.txt").read_text() == "second_\n"


def test_output_is_whole_however_long_and_large(runloop, episode):
    result = episode.exec("head -c 9M /dev/zero; sleep 2.5; seq 500 >&2")
    assert (len(result.stdout), result.stderr.count(b"\n"), result.code) == (9 << 20, 500, 0)
    assert runloop.count("wait_for_command")
    late = episode.exec("echo so far; sleep 600", timeout=0.2)
    assert (late.code, late.stdout) == (None, b"so far\n")


def test_a_repository_of_yours_works_and_its_store_and_key_stay_here(runloop, workspace, caplog):
    git = "git -c user.name=n -c user.email=n@example.com"
    subprocess.run(
        f"echo 1 > a && git init -q && git add a && {git} commit -qm one", shell=True, cwd=workspace, check=True
    )
    (workspace / ".env").write_text(f"RUNLOOP_API_KEY={KEY}\n")
    calls = [
        ("edit_file", {"path": "a", "old": "1", "new": "2"}),
        ("shell", {"command": f"{git} commit -qam two && git gc -q; ls -A . .store; echo x > .store/waypost.db"}),
    ]
    model = ScriptedModel([Reply(calls=[("read_file", {"path": "a"})]), Reply(calls=calls), "Done."])
    with waypost.Store(workspace / ".store") as store:
        agent = waypost.EpisodeAgent(model, baseline=waypost.Sandboxed(runtime="runloop"), store=store)
        agent.run("a", goal="Commit.", workspace=workspace)
        said = str(store.read("a").messages)
        assert store.verify().ok
    assert "waypost.db\\n" not in said and ".env" not in said and ".git" in said
    assert subprocess.check_output("git fsck && git log --format=%s", shell=True, cwd=workspace) == b"two\none\n"
    assert KEY in (workspace / ".env").read_text() and ".env (it holds the runtime's key)" in caplog.text


def archive(*members, gone=()):
    """As a sandbox would send it. A member is a name, and bytes for a file or text for a link."""
    file = io.BytesIO()
    same = ("/.waypost/same", b"")
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, content in [("/.waypost/gone", b"".join(path + b"\0" for path in gone)), same, *members]:
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
            else:
                member.type, member.linkname = content if isinstance(content, tuple) else (tarfile.SYMTYPE, content)
            tar.addfile(member, io.BytesIO(content) if isinstance(content, bytes) else None)
    return file.getvalue()


@pytest.fixture
def receive(workspace, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_text("mine")
    (workspace / "old").write_text("old")
    (workspace / "link").symlink_to(tmp_path / "outside")
    share = Share(bytes(workspace), b"/w", [b"/w/store"])
    index = scan(share, {}, [])

    def apply(*members, gone=()):
        (tmp_path / "in.tar").write_bytes(archive(*members, gone=gone))
        with changes_in(tmp_path / "in.tar", [share]) as (tar, changes):
            Arrival(tar, index).apply(changes)

    yield apply
    assert {name: content for name, (_, content) in folder_content(tmp_path / "outside").items()} == {"file": b"mine"}


@pytest.mark.parametrize(
    "member",
    [
        *((name, b"x") for name in ("/w/../outside/file", "../outside/file", "w/a", "/etc/a", "/wide/a", "/w//a")),
        *((name, b"x") for name in ("/w/store/waypost.db", "/w/STORE/waypost.db", "/w/" + "n" * 256)),
        ("/w/hard", (tarfile.LNKTYPE, "../outside/file")),
        ("/w/device", (tarfile.CHRTYPE, "")),
        ("/w/nowhere", ""),
    ],
    ids=lambda member: member[0][:20],
)
def test_an_archive_with_one_bad_member_changes_nothing(receive, workspace, member):
    before = folder_content(workspace)
    with pytest.raises(ValueError, match="it sent"):
        receive(("/w/good", b"x"), member, gone=[b"/w/old"])
    assert folder_content(workspace) == before


def test_no_link_leads_a_write_or_a_deletion_out(receive, workspace, tmp_path):
    outside = str(tmp_path / "outside")
    receive(("/w/link/file", b"x"), ("/w/new", outside), ("/w/new/file", b"x"), gone=[b"/w/link/file"])
    receive(("/w/old", f"{outside}/file"), ("/w/old", b"x"))
    assert (os.readlink(workspace / "new"), (workspace / "old").read_text()) == (outside, "x")
    with pytest.raises(ValueError, match="not a plain one"):
        receive(gone=[b"/w/../outside/file"])


def test_an_edit_here_during_a_command_is_kept_and_then_sent(runloop, episode, caplog):
    sh(episode, "mkdir tree; echo 1 > tree/theirs; echo 1 > doomed")

    def edit(_):
        for name in ("input.txt", "tree/mine", "doomed"):
            (episode.workspace / name).write_text("mine\n")

    episode.exec("echo theirs > input.txt; rm -r tree doomed; echo", on_stdout=edit)
    assert "changed here and in the sandbox" in caplog.text
    assert sh(episode, "cat input.txt tree/* doomed") == "mine\nmine\nmine"


def test_a_transfer_that_is_not_whole_is_in_no_checkpoint(runloop, episode):
    def spoil(how):
        def hook(request, content):
            return how(content) if request.body["path"].endswith("pull.tgz") else runloop.AGAIN

        runloop.after["download_file"] = [hook]

    spoil(Cut)
    sh(episode, "echo 1 > one; echo 2 > two")  # a broken connection is only tried again
    whole = episode.run.seq
    for how in (lambda content: content[:-20], lambda _: gzip.compress(archive(("/workspace/../x", b"x")))):
        spoil(how)
        with pytest.raises(waypost.SandboxLost, match="bring the changed files home"):
            episode.exec("echo 3 > one; rm two")
        assert not runloop.running()
        episode.run.checkpoint()
        assert (episode.workspace / "one").read_text() == "1\n" and episode.changes() == ["one", "two"]
    assert sh(episode, "cat one two") == "1\n2" and episode.run.seq > whole
