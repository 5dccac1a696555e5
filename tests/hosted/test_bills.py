"""No devbox is left to run up a bill, whenever its owner is killed; and `gc` touches nobody else's."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import waypost
from support.episodes import sh
from support.postgres import postgres_url
from support.runloop import Refusal
from support.tools import wait_until

AGENT = """
import waypost
from waypost.testing import Reply, ScriptedModel
commands = ["echo one >> a", "echo two >> a; echo two >> b; echo two >> c"]
model = ScriptedModel([*(Reply(calls=[("shell", {"command": command})]) for command in commands), "Done."])
waypost.EpisodeAgent(model, baseline="demo").run("a", goal="Go.")
"""


@pytest.mark.parametrize(
    "point",
    ["hosted.ordered:1", "hosted.created:1", "hosted.sent:1", "hosted.begun:2", "hosted.fetched:2", "hosted.applied:3"],
)
def test_a_kill_loses_no_step_repeats_none_and_leaves_no_devbox(runloop, build, store, cli, point):
    build()
    cli.python(AGENT, env={"WAYPOST_FAULT": point}, code=-9)
    assert len(runloop.running()) == (0 if point == "hosted.ordered:1" else 1)
    if point in ("hosted.created:1", "hosted.begun:2"):  # otherwise the next owner ends it
        shutil.rmtree(store.location + "/sandboxes")  # as on another machine of the store
        store.gc()
        assert not runloop.running()
    exec(AGENT, {})
    files = {name: (store.read("a").workspace / name).read_text() for name in "abc"}
    assert files == {"a": "one\ntwo\n", "b": "two\n", "c": "two\n"} and not runloop.running()


def test_a_kill_while_files_are_applied_is_never_checkpointed_as_half(runloop, build, episodes, cli):
    episodes.create("a", baseline=build()).close()
    cli("episode", "exec", "a", "--", "touch", "a", "b", "c", env={"WAYPOST_FAULT": "hosted.applied:1"}, code=-9)
    assert sorted(path.name for path in episodes.inspect("a").workspace.iterdir()) == ["a", "input.txt"]
    with episodes.open("a", start=False) as episode:
        episode.run.checkpoint()
        assert episode.changes() == ["a", "b", "c"]


def test_gc_ends_a_killed_build_s_devbox(runloop, recipe, store, cli):
    cli("baseline", "build", recipe('setup = ["true"]'), env={"WAYPOST_FAULT": "hosted.created:1"}, code=-9)
    assert len(runloop.running()) == 1
    store.gc()


def test_gc_leaves_alone_what_is_needed_and_what_is_not_ours(runloop, build, recipe, store, episodes, cli, tmp_path):
    for labels in ({}, {"team": "x"}, {"waypost_run": "a-1"}, {"waypost_run": "gone-9"}, {}):  # over several pages
        runloop.create({"metadata": labels}, {})
    runloop.after["create"] = [lambda *_: store.gc() and None] * 2  # while a live owner waits for its answer
    baseline = build('setup = ["true"]')
    episodes.create("a", baseline=baseline, keep_running=True).close()
    assert not runloop.after["create"] and len(runloop.running()) == 6

    with waypost.Store(tmp_path / "other") as other:
        theirs = waypost.Episodes(other).create("a", baseline=waypost.Baselines(other).build(recipe()))
        shutil.copytree(tmp_path / "store", tmp_path / "copy", symlinks=True)
        with waypost.Store(tmp_path / "copy") as copy:
            waypost.Episodes(copy).delete("a")
            waypost.Baselines(copy).delete("demo")
            copy.gc()
        store.gc()
        assert (len(runloop.running()), len(runloop.snapshots)) == (7, 2)
        with episodes.open("a") as episode:
            assert sh(episode, "cat input.txt") == "fixture" and len(runloop.devboxes) == 8

        def refuse(_):
            raise Refusal(503, "Down", {"x-should-retry": "false"})

        runloop.before["shutdown"] = [refuse]
        episodes.delete("a")
        waypost.Baselines(store).delete("demo")
        assert len(runloop.running()) == 7
        assert "Shut down on runloop" in cli("gc").stderr
        assert (len(runloop.running()), len(runloop.snapshots)) == (6, 1)
        assert sh(theirs, "echo alive") == "alive" and len(runloop.devboxes) == 8
        theirs.close()


def test_a_store_that_never_used_runloop_never_contacts_it(runloop, store, episodes, tmp_path):
    (tmp_path / "local.toml").write_text('name = "local"')
    episodes.create("a", baseline=waypost.Baselines(store).build(tmp_path / "local.toml")).close()
    episodes.sweep()
    store.gc()
    assert runloop.requests == []


def test_gc_without_the_key_warns_and_goes_on(episode, store, cli, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.delenv("RUNLOOP_API_KEY")
        assert store.gc().uncleared == ["runloop"]
    assert "Could not clear up on runloop" in caplog.text and "RUNLOOP_API_KEY is not set" in caplog.text
    assert "Removed" in cli("gc", env={"RUNLOOP_API_KEY": "ak_wrong_key"}, code=1).stdout
    assert cli.json("gc")["uncleared"] == []


@pytest.mark.soak
def test_another_machine_of_a_shared_store_cleans_up_and_shares_the_snapshot(
    runloop, recipe, cli, tmp_path, monkeypatch
):
    with postgres_url() as url:
        monkeypatch.setenv("WAYPOST_STORE", url)
        monkeypatch.setenv("WAYPOST_LOCAL_FOLDER", str(tmp_path / "here"))
        with waypost.Store() as store:
            waypost.Baselines(store).build(recipe())
            there = {"WAYPOST_LOCAL_FOLDER": str(tmp_path / "there"), "WAYPOST_FAULT": "hosted.begun:2"}
            cli.python(AGENT, env=there, code=-9)
            assert len(runloop.running()) == 1
            wait_until(lambda: store.gc() and not runloop.running(), "the killed owner's lease to lapse")
            with waypost.Episodes(store).open("a") as episode:
                assert sh(episode, "cat a") == "one" and runloop.count("snapshot") == 1


def test_episodes_that_start_together_share_one_snapshot(runloop, build, episodes):
    baseline = build()

    def work(id):
        with episodes.open(id, baseline=baseline) as episode:
            return sh(episode, f"touch {id}; echo *")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, "abc")) == ["a input.txt", "b input.txt", "c input.txt"]
    assert (runloop.count("snapshot"), runloop.count("create")) == (1, 3)
