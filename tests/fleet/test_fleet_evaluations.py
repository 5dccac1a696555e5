"""Evaluations on workers, with real PostgreSQL and Temporal."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import waypost
from support.fleet import working
from support.tools import wait_until
from waypost._evals.plan import read_plan
from waypost._fleet.evaluations import AttemptDriver
from waypost._fleet.run_driver import StopRequest
from waypost._journal.records import Folder
from waypost._runs.lifecycle import borrowed

# It notes on the host each reply that it pays for. Its second command waits for the file `go`.
AGENT = """
import os
from waypost.testing import Reply, ScriptedModel

def solve(run, attempt):
    steps = ["echo 1 >> steps", "touch began; until [ -e go ]; do sleep 0.05; done; echo 2 >> steps", "echo 3 >> steps"]
    model = ScriptedModel([Reply(calls=[("shell", {"command": step})]) for step in steps])
    while run.advance(attempt.tools):
        with open(__file__ + ".replies", "a") as file:
            print(run.turn, file=file)
        run.append(model.reply(run.request(attempt.tools), lambda _: None))

def leak(run, attempt):
    raise ConnectionError(os.environ["WAYPOST_STORE"])
"""


@pytest.fixture
def store(postgres, need):
    need("temporal")
    with waypost.Store(lease_seconds=4) as opened:
        yield opened


@pytest.fixture
def suite(baseline_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.py").write_text(AGENT)
    (path := tmp_path / "suite.toml").write_text(
        'baseline = "baseline.toml"\nagent.command = "true"\n[[tasks]]\nid = "one"\ngoal = "Go."\nverify = "cat steps"'
    )
    return path


def only_row(tmp_path):
    return json.loads((tmp_path / "results.jsonl").read_text())


def began(store):
    return next(store._storage.folder.glob("workspaces/*/began"), None)


def test_sigterm_drains_an_attempt_and_another_worker_carries_it_on(store, suite, cli, tmp_path):
    agent = {"function": f"{tmp_path}/agent.py:solve", "dialect": "openai"}
    first = cli.start("worker", "--function", agent["function"], env={"WAYPOST_LEASE_SECONDS": "4"})
    with ThreadPoolExecutor() as pool:
        evaluation = pool.submit(
            waypost.evaluate, suite, fleet=waypost.Fleet(store), agent=agent, retries=0, seconds=60
        )
        try:
            wait_until(lambda: began(store), "the attempt", 120)
            first.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                first.wait(1.5)
            began(store).with_name("go").touch()
            assert first.wait(60) == 0 and not began(store)
            (attempt,) = (run.id for run in store.runs() if run.id.endswith(".1"))
            assert store.read(attempt).read_file("steps") == b"1\n2\n"
        finally:
            first.kill()
            with working(store, functions=[agent["function"]]):
                if not evaluation.done():
                    evaluation.result(120)
    row = only_row(tmp_path)
    assert (row["reward"], row["log"], row["retries"], row["stopped"]) == (1, "1\n2\n3\n", 0, "finished")
    assert (tmp_path / "agent.py.replies").read_text().split() == ["0", "1", "2", "3"]


def test_a_drained_command_keeps_the_files_that_it_had(store, suite, tmp_path):
    command = "if [ -e began ]; then echo resumed > steps; else touch began; sleep 600; fi"
    agent = {"command": command, "checkpoint_seconds": 600}
    with ThreadPoolExecutor() as pool:
        evaluation = pool.submit(waypost.evaluate, suite, fleet=waypost.Fleet(store), agent=agent, seconds=60)
        with working(store):
            wait_until(lambda: began(store), "the attempt", 120)
        with working(store):
            assert evaluation.result(120)["total"]["passed"] == 1
    assert only_row(tmp_path)["log"] == "resumed\n"


def test_a_worker_does_not_read_the_folder_that_a_stored_contract_names(store, suite, baseline_file, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "steps").write_text("from the desk")
    baseline, contract = waypost.Baselines(store).build(baseline_file), waypost.Contract(verify_files=str(hidden))
    waypost.Episodes(store).create("e", baseline=baseline, contract=contract).close()

    def as_on_another_machine(_):
        (hidden / "steps").write_text("the worker's own")

    with working(store) as fleet:
        waypost.evaluate(suite, fleet=fleet, branch_from="e", on_progress=as_on_another_machine)
    assert only_row(tmp_path)["log"] == "from the desk"


def test_the_stores_password_reaches_no_row(store, suite, postgres, tmp_path):
    password, function = postgres.partition("@")[0].rpartition(":")[2], f"{tmp_path}/agent.py:leak"
    waypost.evaluate(suite, store=store, agent={"function": function}, retries=0)
    here = only_row(tmp_path)
    with working(store, functions=[function]) as fleet:
        waypost.evaluate(suite, fleet=fleet, agent={"function": function}, retries=0)
    for row in (here, only_row(tmp_path)):
        assert "ConnectionError: postgresql://[secret:store password]" in row["reason"] and password not in str(row)


def test_only_the_workers_need_the_models_key(store, suite, cli, serve, tmp_path):
    server = serve(lambda prompt: "Done.")
    with working(store):
        cli("eval", suite, "--fleet", "--model", "openai:scripted", env={"OPENAI_API_KEY": ""})
    assert only_row(tmp_path)["turns"] == len(server.requests) == 1


@pytest.mark.parametrize("named", ["file", "mode", "module", "folder"])
def test_a_stored_evaluation_cannot_name_a_path_or_a_module_of_the_worker(store, suite, tmp_path, monkeypatch, named):
    id = waypost.evaluate(suite, store=store)["evaluation"]
    plan, outside = read_plan(store, id), tmp_path / "outside"
    (tmp_path / "planted.py").write_text(f"open({str(outside)!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with store.run(id) as run:
        if named in ("file", "mode"):
            files = {str(outside): (0o644, b"")} if named == "file" else {"steps": (0o4755, b"")}
            ref = run._session.draft.keep(msgspec.msgpack.encode(files))
            plan.tasks["one"] = msgspec.structs.replace(plan.tasks["one"], files=ref)
        run.state = plan.as_state() | ({"agent": {"model": "planted:x"}} if named == "module" else {})
    if named == "folder":
        store.fork(f"{id}.one.1", "task-ready", new_id=f"{id}.one.2")
        with borrowed(store, f"{id}.one.2", "journal") as session:
            session.draft.set_folder(Folder(str(outside), "", 0))
            session.commit("resume", files=False)
    assert AttemptDriver(store, (), lambda recipe: None).play(id, "one", 2, 0, StopRequest()) == "failed"
    assert not outside.exists()
