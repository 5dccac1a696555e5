"""What waypost 0.1.0 stored opens whole, and its unfinished runs carry on with no effect repeated."""

import gzip
import json
import os
import shutil

import psycopg
import pytest

import waypost
from release import program
from release.readings import FIXTURES, changes, copy_fixtures, expected, read_import, read_store
from support.tools import missing

# For each kind of run: the holds that it meets on its way to the end, and the effects that are still to happen.
REMAINING = {
    "finished": ([], []),
    "killed-workspace": (["needs_approval"], ["bob", "paid"]),
    "killed-external": (["in_doubt", "needs_approval"], ["paid"]),
    "approval": (["needs_approval"], ["paid"]),
    "forked": (["repeat", "repeat"], []),
    "rewound": (["repeat", "needs_approval"], ["paid"]),
    "handed-over": (["needs_approval"], ["bob", "paid"]),
}


@pytest.fixture
def outbox(tmp_path, monkeypatch):
    path = tmp_path / "outbox"
    path.touch()
    monkeypatch.setenv("OUTBOX", str(path))
    return path


@pytest.fixture(params=["folder", "postgres"])
def released(request, tmp_path, monkeypatch, isolated):
    """The release's store, which is now the default one."""
    copy_fixtures(tmp_path)
    if request.param == "postgres":
        server = request.getfixturevalue("postgres_server")
        name = f"t{os.urandom(6).hex()}"
        with psycopg.connect(server, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        url = f"{server.rpartition('/')[0]}/{name}"
        with psycopg.connect(url) as connection:
            connection.execute(gzip.decompress((FIXTURES / "postgres.sql.gz").read_bytes()))
        monkeypatch.setenv("WAYPOST_STORE", f"{url}?schema=released")
        monkeypatch.setenv("WAYPOST_LOCAL_FOLDER", str(tmp_path / "local"))
    with waypost.Store() as store:
        yield store


def finish(store, id, folder):
    """Drive the run to its end, as a person who knows what has happened. Returns the holds that it met."""
    met = []
    with store.run(id, workspace=folder) as run:
        while len(met) < 5:
            try:
                program.drive(run)
                break
            except waypost.RunWaiting as waiting:
                (hold,) = waiting.holds
            met.append(hold.status)
            if hold.status == "needs_approval":
                run.approve(hold.id)
            else:
                run.resolve(hold.id, done="It happened.")
        assert run.answer == program.ANSWER
        assert run.state == {"turns": 6}
    return met


def test_every_run_reads_as_it_did(released):
    assert released.verify().damage == []
    today = read_store(released)
    then = expected("store")
    if released.location.startswith("postgres"):
        then["runs"] |= expected("postgres")["runs"]
    assert today["runs"].keys() == then["runs"].keys()
    assert list(changes(then, today)) == []


@pytest.mark.parametrize("dialect", program.DIALECTS)
def test_runs_of_a_users_loop_carry_on(released, tmp_path, outbox, dialect):
    for kind, (holds, effects) in REMAINING.items():
        outbox.write_text("")
        assert finish(released, f"{kind}-{dialect}", tmp_path / kind) == holds, kind
        assert outbox.read_text().split() == effects, kind
        assert (tmp_path / kind / "notes").read_text() == "one\ntwo\n", kind
    assert released.verify().damage == []


@pytest.mark.parametrize("dialect", program.DIALECTS)
def test_a_question_is_answered(released, workspace, outbox, serve, dialect):
    model = serve(program.model)
    agent = waypost.Agent(f"{dialect}:scripted", tools=program.TOOLS, store=released)
    with pytest.raises(waypost.RunWaiting) as waiting:
        agent.run(f"question-{dialect}", workspace=workspace)
    assert [hold.status for hold in waiting.value.holds] == ["question"]
    assert agent.run(f"question-{dialect}", message="Yes, Bob too.").answer == program.ANSWER
    assert "Yes, Bob too." in model.prompts[0].text
    assert outbox.read_text() == "bob\n"
    assert (workspace / "notes").read_text() == "one\ntwo\n"


def test_a_killed_command_is_resumed(released, cli, workspace, outbox, serve):
    model = serve(program.model)
    (call,) = cli.json("resume", "command", "--workspace", workspace, "--tools", "tools.py", code=3)["open_calls"]
    assert (call["tool"], call["args"], call["status"]) == ("mail", {"to": "bob"}, "in_doubt")
    cli("resolve", "command", call["id"], "--done", "It went.")
    assert cli("resume", "command").stdout == program.ANSWER + "\n"
    assert [prompt.results for prompt in model.prompts] == [["noted one", "sent to ann", "noted two", "It went."]]
    assert outbox.read_text() == ""


def test_an_episode_carries_on(released):
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    episodes = waypost.Episodes(released)
    with episodes.open("episode-stopped") as episode:
        assert episode.exec("cat notes seed /etc/demo").stdout == b"v1\nseed\nv1\n"
    assert episodes.finish("episode-stopped").status == "passed"


@pytest.mark.parametrize("name", ["rewound.waypost", "approval.json"])
def test_an_export_is_imported_and_carries_on(store, workspace, outbox, name):
    kind = name.partition(".")[0]
    assert list(changes(expected(kind), read_import(store, name))) == []
    (run,) = store.runs()
    holds = finish(store, run.id, workspace)
    assert (holds, outbox.read_text().split()) == REMAINING[kind]


def test_an_evaluation_keeps_its_results_and_adds_to_them(cli, tmp_path):
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    copy_fixtures(tmp_path)
    before = (tmp_path / "results.jsonl").read_text()
    cli("eval", "suite.toml", "--out", "results.jsonl", "--attempts", 2)
    after = (tmp_path / "results.jsonl").read_text()
    assert set(before.splitlines()) <= set(after.splitlines())
    rows = [json.loads(line) for line in after.splitlines()]
    scores = sorted((row["task"], row["attempt"], row["reward"]) for row in rows)
    assert scores == [("right", 1, 1), ("right", 2, 1), ("wrong", 1, 0), ("wrong", 2, 0)]
    old_row = json.loads(before.splitlines()[0])
    assert old_row.keys() <= rows[-1].keys()
