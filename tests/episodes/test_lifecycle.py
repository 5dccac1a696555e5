import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import waypost
from support.episodes import processes_with, sh, unique_nap
from support.tools import wait_until
from waypost._episodes import opening


def test_the_commands(recipe, cli):
    name = cli("baseline", "build", recipe()).stdout.strip()
    (listed,) = cli.json("baseline", "list")
    assert (listed["id"], listed["network"]) == (name, False) and name in cli("baseline", "inspect", "demo").stdout
    terms = ["--owner", "evals", "--may-change", "src/", "--artifact", "*.txt", "--retain", "artifacts"]
    made = cli.json("episode", "create", "a", "--baseline", "demo", *terms)
    assert (made["state"], made["baseline"], made["contract"]["may_change"]) == ("running", name, ["src/"])
    done = cli("episode", "exec", "a", "--", "sh", "-c", "echo out | tee /tmp/x; echo err >&2; exit 3", code=3)
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    assert cli("episode", "exec", "a", "cat", "/tmp/x").stdout == "out\n"
    cli("episode", "exec", "a", "--timeout", "0.1", "sleep", "600", code=124)
    assert "already a run a" in cli("episode", "create", "a", "--baseline", "demo", code=2).stderr
    assert cli.json("episode", "reset", "a")["runtime_id"] not in (None, made["runtime_id"])
    assert cli.json("episode", "stop", "a")["runtime_id"] is None
    assert "sandbox to itself" in cli("episode", "exec", "a", "true").stderr
    assert cli.json("episode", "detach", "a")["workspace"] is None
    assert cli.json("episode", "stop", "a")["workspace"] is None
    assert cli.json("episode", "attach", "a")["state"] == "running"
    assert "running" in cli("episode", "list").stdout
    cli("episode", "delete", "a", code=2)
    cli("episode", "delete", "a", "--yes")
    cli("baseline", "delete", "demo", "--yes")
    assert "no baseline demo" in cli("episode", "create", "b", "--baseline", "demo", code=2).stderr


def test_one_writer_at_a_time(build, episodes, monkeypatch):
    build()
    with episodes.create("a", baseline="demo", keep_running=True) as episode:
        sh(episode, "echo kept > file")
        for attempt in (episodes.open, episodes.attach, episodes.delete):
            with pytest.raises(waypost.RunBusy):
                attempt("a")
        assert episode.runtime_id
    monkeypatch.setattr(opening, "host_name", lambda: "another-machine")
    with pytest.raises(waypost.RunBusy, match="was left running on"):
        episodes.attach("a")
    with episodes.attach("a", force=True) as episode:
        assert sh(episode, "cat file") == "kept"


def test_the_contract_is_fixed(build, episodes, store):
    build()
    contract = waypost.Contract(may_change=["src/"], verify="pytest", retain_seconds=60)
    for _ in range(2):
        episodes.open("a", baseline="demo", contract=contract, start=False).close()
    recorded = episodes.inspect("a").contract
    assert recorded.owner and recorded.revision and recorded.may_change == ("src/",)
    with pytest.raises(waypost.UsageError, match="another contract"):
        episodes.open("a", contract=waypost.Contract())
    with pytest.raises(waypost.UsageError, match="list of patterns"):
        waypost.Contract(artifacts="out.txt")
    store.run("plain").close()
    for attempt in (episodes.open, episodes.inspect, episodes.delete):
        with pytest.raises(waypost.UsageError, match="not an episode"):
            attempt("plain")


def test_background_work_between_owners_is_the_episodes_own(build, episodes, store, caplog):
    build()
    with episodes.create("a", baseline="demo", keep_running=True) as episode:
        sh(episode, "(until [ -e go ]; do sleep 0.02; done; echo late > late) >/dev/null 2>&1 &")
    (episode.workspace / "go").touch()
    wait_until(lambda: (episode.workspace / "late").exists() and (episode.workspace / "late").read_text())
    with episodes.open("a") as again:
        assert again.runtime_id == episode.runtime_id
    assert store.read("a").read_file("late") == b"late\n" and caplog.text == ""


@pytest.mark.parametrize("change", ["echo later > file", "true"])
def test_a_rewind_from_outside_ends_the_runtime(build, episodes, store, change):
    build()
    nap = unique_nap()
    with episodes.create("a", baseline="demo", keep_running=True) as episode:
        first = episode.run.seq
        sh(episode, f"{change}; touch /tmp/later; sleep {nap} >/dev/null 2>&1 &")
    wait_until(lambda: processes_with(f"sleep\0{nap}"))
    store.rewind("a", first)
    assert not processes_with(f"sleep\0{nap}")
    with episodes.open("a") as episode:
        assert sh(episode, "ls; ls /tmp") == "input.txt"


def test_deleting_the_run_ends_the_runtime(build, episodes, store):
    build()
    with episodes.create("a", baseline="demo", keep_running=True) as episode:
        pass
    store.delete("a")
    assert episode.runtime_id is None


def test_a_stale_copy_is_simply_restored(build, episodes, tmp_path):
    build()
    with episodes.create("a", baseline="demo") as episode:
        shutil.copytree(episode.workspace, tmp_path / "stale")
        sh(episode, "echo new > input.txt")
    shutil.rmtree(episode.workspace)
    (tmp_path / "stale").rename(episode.workspace)
    with episodes.open("a") as episode:
        assert sh(episode, "cat input.txt") == "new"


def test_reset_survives_retention_and_a_deleted_parent(build, episodes, store):
    build()
    with episodes.create("a", baseline="demo") as episode:
        sh(episode, "rm input.txt")
    store.fork("a", new_id="b")
    episodes.delete("a")
    store.prune(keep_last=1)
    store.gc()
    with episodes.open("b") as fork:
        assert sh(fork, "ls") == ""
        fork.reset()
        assert sh(fork, "ls") == "input.txt"
    assert store.verify().ok


@pytest.mark.parametrize("point", ["rewind.after", "restore.partial", "episode.unpacked", "episode.started"])
def test_a_kill_during_a_reset_leaves_no_residue_and_no_runtime(build, episodes, store, cli, point):
    build()
    with episodes.create("a", baseline="demo", keep_running=True) as episode:
        sh(episode, "touch residue")
    cli("episode", "reset", "a", env={"WAYPOST_FAULT": f"{point}:1"}, code=-signal.SIGKILL)
    assert episodes.sweep() == (["a"] if point == "episode.started" else [])
    assert processes_with(f"{store.location}/sandboxes") == []
    with episodes.open("a") as episode:
        assert sh(episode, "ls -A") == "input.txt"


def test_the_command_of_a_killed_exec_is_found_and_ended(build, episodes, cli):
    build()
    episodes.create("a", baseline="demo", keep_running=True).close()
    assert episodes.sweep() == []
    child = cli.start("episode", "exec", "a", "--", "sh", "-c", f"sleep {(nap := unique_nap())}")
    wait_until(lambda: processes_with(f"sleep\0{nap}"))
    assert episodes.sweep() == []
    child.kill()
    child.wait()
    assert "had ended" in cli("episode", "exec", "a", "true").stderr
    assert not processes_with(f"sleep\0{nap}") and episodes.inspect("a").state == "running"


@pytest.mark.parametrize("point", ["create.after", "start.before"])
def test_a_killed_create_can_be_repeated(build, episodes, store, cli, point):
    build()
    cli("episode", "create", "a", "--baseline", "demo", env={"WAYPOST_FAULT": f"{point}:1"}, code=-signal.SIGKILL)
    with episodes.create("a", baseline="demo") as episode:
        assert sh(episode, "ls -A") == "input.txt"
    assert os.listdir(f"{store.location}/sandboxes") == []


def test_gc_and_a_sweep_clear_what_a_killed_build_and_a_dead_runtime_left(build, recipe, episodes, store, cli):
    build()
    with episodes.create("a", baseline="demo", keep_running=True) as episode:
        episode._owned.sandbox._end()
    child = cli.start("baseline", "build", recipe(start=f'name = "x"\nsetup = ["sleep {(nap := unique_nap())}"]'))
    wait_until(lambda: processes_with(f"sleep\0{nap}"))
    assert episodes.sweep() == [] and processes_with(f"sleep\0{nap}")
    child.kill()
    child.wait()
    store.gc()
    assert os.listdir(f"{store.location}/scratch") == []
    episodes.sweep()
    assert os.listdir(f"{store.location}/sandboxes") == []


def test_an_exec_whose_reader_leaves_is_ended_and_saved(build, episodes, store, cli):
    episodes.create("a", baseline=build(), keep_running=True).close()
    child = cli.start("episode", "exec", "a", "--", "sh", "-c", "echo kept > file; yes")
    child.stdout.read(1)
    child.stdout.close()
    assert child.wait(120) == 141
    assert store.read("a").read_file("file") == b"kept\n" and "(interrupted)" in store.log("a")[-1].summary


def test_exec_takes_text_and_refuses_what_it_cannot_pass_on(build, episodes, tmp_path):
    with episodes.create("a", baseline=build()) as episode, open(tmp_path / "baseline.toml") as file:
        assert episode.exec("cat", stdin="é").stdout == "é".encode()
        for command, options in [(b"ls", {}), ([], {}), (["ls", 1], {}), ("ls\0", {}), ("ls", {"env": {"A": 1}})]:
            with pytest.raises(waypost.UsageError):
                episode.exec(command, **options)
        with pytest.raises(waypost.UsageError, match="fileno"):
            episode.exec("cat", stdin=file)


def test_threads_may_exec_side_by_side(build, episodes, store):
    with episodes.create("a", baseline=build('persist = ["/"]')) as episode, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: sh(episode, f"mkdir /{number}; seq 50000 > /{number}/file"), range(12)))
        files = store.read("a").files()
    assert {path for path in files if path.endswith("/file")} == {f"layer/{number}/file" for number in range(12)}


@pytest.mark.parametrize("persist", ["[]", '["/", "/opt/demo"]'])
def test_a_rewind_to_the_creation_brings_back_the_baselines_files(build, episodes, store, persist):
    with episodes.create("a", baseline=build(f"persist = {persist}")) as episode:
        sh(episode, "rm input.txt /opt/demo/config; touch residue /residue")
    store.gc()
    store.rewind("a", 1)
    with episodes.open("a") as episode:
        assert sh(episode, "ls -A; cat /opt/demo/config /residue; true") == "input.txt\nv1"
    assert store.verify().ok
