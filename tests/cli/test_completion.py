"""Tab completion: what is offered, and what a real bash then puts on the line."""

import os
import pty
import select
import subprocess
import sys

import pytest
import typer

import waypost
from support.tools import reply
from waypost._cli import _load_commands
from waypost._cli.app import app
from waypost._runs.access import storage_of
from waypost._storage.blobs import Batch
from waypost._storage.roots import Root


def fill(store):
    with store.run("night", goal="Go.") as run:
        run.append(reply(text="Done."))
        run.checkpoint("planned")
    for id in ("größe", "odd$(touch${IFS}expanded)", "o*"):
        store.run(id).close()


@pytest.fixture
def offer(cli):
    def ask(line, **env):
        """As fish asks, which takes the answers as they are."""
        env |= {"_WAYPOST_COMPLETE": "complete_fish", "_TYPER_COMPLETE_FISH_ACTION": "get-args"}
        done = cli(env=env | {"_TYPER_COMPLETE_ARGS": line}, code=None)
        assert done.stderr == ""
        return done.stdout.split()

    return ask


def test_whatever_takes_a_run_an_episode_or_a_baseline_completes_it():
    def lacking(command, path):
        for name, below in getattr(command, "commands", {}).items():
            yield from lacking(below, f"{path} {name}".strip())
        for parameter in command.params:
            names_one = "ID" in (parameter.metavar or "").replace("PROVIDER", "") or parameter.name == "baseline"
            if names_one and not parameter._custom_shell_complete:
                yield f"{path}: {parameter.name}"

    _load_commands([])
    new_or_no_run = ["episode create: id", "eval: task", "import: id"]
    assert sorted(lacking(typer.main.get_command(app), "")) == new_or_no_run


def test_each_kind_of_name_is_offered(offer, store):
    fill(store)
    storage = storage_of(store)
    storage.roots.put(Root("baseline:demo@1f2e", 0.0, [], [], b""), Batch(storage.blobs))
    assert offer("waypost wrap --id ") == ["größe", "night"]
    assert offer("waypost diff größe night@") == ["night@planned", "night@turn:1"]
    assert offer("waypost bisect night --good t") == ["turn:1"]
    assert offer("waypost run --baseline ") == ["demo"]
    assert offer("waypost episode stop ") == []


def test_a_runs_held_call_is_offered(offer, store):
    @waypost.tool(approve=True)
    def pay() -> str:
        """Pay."""

    with pytest.raises(waypost.RunWaiting) as waiting, store.run("r") as run:
        run.perform("payment", pay)
    assert offer("waypost approve r ") == [waiting.value.holds[0].id]
    assert offer("waypost approve absent ") == []


def test_looking_makes_no_store_and_prints_no_error(offer, store, tmp_path):
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/waypost.db").write_text("no database")
    assert offer("waypost show ", WAYPOST_STORE="absent") == []
    for location in ("damaged", "http://nothing"):
        assert offer(f"waypost show --store {location} ") == []
    assert not (tmp_path / "absent").exists()


def test_bash_completes_words_that_it_cuts_into_pieces(tmp_path):
    with waypost.Store(tmp_path / "other") as store:
        fill(store)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "HOME": str(tmp_path), "TERM": "dumb", "INPUTRC": os.devnull}
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    typed = [
        'eval "$(_WAYPOST_COMPLETE=source_bash waypost)"',
        'waypost() { echo "$*" >> lines; }',  # the completion script goes through `env`, so it gets the real one
        "waypost show --store=other n\t",
        "waypost rewind --store other night@t\t",
        "waypost rewind --store other night@turn:\t",
        "waypost eval --store other --from=night@pl\t",
        "waypost show --store other od\t",
        "exit",
    ]
    with subprocess.Popen(["bash", "--norc", "-i"], cwd=tmp_path, env=env, start_new_session=True, **streams) as bash:
        os.write(ours, "\n".join([*typed, ""]).encode())
        while bash.poll() is None:
            if select.select([ours], [], [], 0.05)[0]:
                os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert (tmp_path / "lines").read_text().splitlines() == [
        "show --store=other night",
        "rewind --store other night@turn:1",
        "rewind --store other night@turn:1",
        "eval --store other --from=night@planned",
        "show --store other od",
    ]
    assert not (tmp_path / "expanded").exists()
