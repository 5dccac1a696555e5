"""Workers on a real Temporal server."""

import json
import os
import shlex
import shutil
import signal
import tempfile
import threading
from pathlib import Path
from urllib.parse import quote
from urllib.request import Request, urlopen

import psutil
import pytest

import waypost
from support.fleet import working
from support.tools import folder_content, wait_until
from waypost._fleet.run_driver import RunDriver, StopRequest
from waypost._storage.wakeups import Wakeups
from waypost.testing import Reply, ScriptedModel


@pytest.fixture
def store(postgres, need):
    need("temporal")
    with waypost.Store(lease_seconds=4) as opened:
        yield opened


@pytest.fixture
def fleet(store):
    return waypost.Fleet(store)


def history(fleet, id):
    async def fetch(client):
        handle = client.get_workflow_handle(fleet._workflow_id(fleet._storage.catalog.find(id)))
        return (await handle.fetch_history()).events

    return b"".join(event.SerializeToString() for event in fleet._temporal.call(fetch))


def test_a_run_is_carried_on_with_its_files_and_only_ids_pass_through(store, fleet, workspace):
    (workspace / "seed").write_text("rhubarb")
    script = [
        Reply(calls=[("read_file", {"path": "seed"}), ("write_file", {"path": "new", "content": "x"})]),
        "rhubarb",
    ]
    for _ in range(2):
        fleet.submit("r", goal="Find the rhubarb.", workspace=workspace, system="Be brief.", rules=["No custard."])
    with working(store, script):
        view = fleet.wait("r", timeout=60)
    assert (view.status, view.answer, view.system, view.files()) == ("done", "rhubarb", "Be brief.", ["new", "seed"])
    assert "No custard." in view.state_md() and "rhubarb" in str(view.messages[-3])
    assert list(folder_content(workspace)) == ["seed"] and not view.workspace.exists()
    assert b"waypost.advance" in (events := history(fleet, "r")) and b"rhubarb" not in events
    with pytest.raises(waypost.UsageError, match="has the goal"):
        fleet.submit("r", goal="Something else.")


def test_waiting_runs_hold_no_worker_and_wake_from_the_store_alone(store, fleet, cli):
    done = []

    @waypost.tool(approve=True)
    def refund() -> str:
        """Refund."""
        done.append("refund")
        return "refunded"

    @waypost.tool
    def mail() -> str:
        """Mail."""
        done.append("mail")
        raise ConnectionError("reset")

    def script(prompt):
        goal = prompt.messages[0]["content"]
        if prompt.turn or goal == "free":
            return f"after {prompt.text.splitlines()[-1]}"
        return Reply(calls=[(goal, {"question": "Which?"} if goal == "ask_user" else {})])

    ids = ["refund", "mail", "ask_user", "free"]
    with working(store, script, [refund, mail], slots=1):
        for id in ids:
            fleet.submit(id, goal=id)
        views = {id: fleet.wait(id, timeout=60) for id in ids}
        assert [view.status for view in views.values()] == ["waiting"] * 3 + ["done"]
        cli("approve", "refund", views["refund"].open_calls[0].id, env={"TEMPORAL_ADDRESS": "127.0.0.1:1"})
        store.resolve("mail", views["mail"].open_calls[0].id, done="mailed")
        for _ in range(2):
            fleet.submit("ask_user", message="The red one.", message_key="answer")
        answers = [fleet.wait(id, timeout=60).answer for id in ids[:3]]
        assert answers[:2] == ["after refunded", "after mailed"] and "The red one." in answers[2]
        fleet.submit("free", message="More.")
        assert fleet.wait("free", timeout=60).answer == "after More."
    assert sorted(done) == ["mail", "refund"]


@waypost.tool(approve=True)
def pay() -> str:
    """Pay."""
    return "paid"


PAYING = [Reply(calls=[("pay", {})]), "Paid."]


def test_resume_answers_a_waiting_run_and_leaves_it_to_the_workers(store, fleet, cli):
    with working(store, [Reply(calls=[("ask_user", {"question": "Which?"})]), *PAYING], [pay]):
        fleet.submit("r", goal="Pay.")
        assert fleet.wait("r", timeout=60).status == "waiting"
        cli("resume", "r", code=3)
        cli("resume", "r", "--message", "The red one.", env={"TEMPORAL_ADDRESS": "127.0.0.1:1"})
        view = fleet.wait("r", timeout=60)
    assert [(call.tool, call.status) for call in view.open_calls] == [("pay", "needs_approval")]
    store.approve("r", view.open_calls[0].id)
    cli("resume", "r", code=4)  # no worker is up, and here there is no such tool
    assert [call.tool for call in store.read("r").open_calls] == ["pay"]


def test_a_later_owner_does_not_work_in_a_workers_folder(store, fleet, tmp_path):
    with working(store, [Reply(calls=[("write_file", {"path": "a", "content": "x"})])], folder=tmp_path / "worker"):
        fleet.submit("r", goal="Write.")
        fleet.wait("r", timeout=60)
    with store.run("r") as run:
        assert run.workspace.is_relative_to(store._storage.folder) and (run.workspace / "a").read_text() == "x"


def thawed_stint(store, fleet, folder, script):
    """A stint that Temporal has given up on, so that nobody hears how it ends."""
    stints = RunDriver(
        store, waypost.Agent(ScriptedModel(script), tools=[pay]), folder, fleet._queue, {}, trusting=False
    )
    run = store._storage.catalog.find("r")
    return lambda stop: stints.advance("r", run.number, fleet._workflow_id(run), stop)


@pytest.mark.parametrize("frozen", ["before it began", "before it slept"])
def test_a_thawed_stint_loses_no_wake_up(store, fleet, tmp_path, monkeypatch, frozen):
    with working(store, PAYING, [pay]):
        fleet.submit("r", goal="Pay.")
        (call,) = fleet.wait("r", timeout=60).open_calls
    stop, add = StopRequest(), Wakeups.add
    with monkeypatch.context() as patch:
        patch.setattr(Wakeups, "add", lambda *given: store.approve("r", call.id) and add(*given))
        if frozen == "before it began":
            stop.request("Temporal had not heard from its worker")
        thawed_stint(store, fleet, tmp_path / "runs", PAYING)(stop)
    if frozen == "before it began":
        store.approve("r", call.id)
    with working(store, PAYING, [pay]):
        assert fleet.wait("r", timeout=20).answer == "Paid."


def test_a_thawed_stint_does_not_fail_a_run_that_another_finished(store, fleet, machine, tmp_path):
    def time_out(prompt):
        store._storage.leases._held.clear()
        store._storage.db.execute("UPDATE leases SET expires = 0")
        waypost.Agent(ScriptedModel(["Done."]), store=machine("other")).run("r", workspace=tmp_path / "other")
        raise waypost.WaypostError("The provider did not answer.")

    store.run("r", goal="Go.").close()
    thawed_stint(store, fleet, tmp_path / "runs", time_out)(StopRequest())
    assert store.read("r").status == "done"


def test_an_approval_just_before_the_run_sleeps_is_not_lost(store, fleet, monkeypatch):
    add = Wakeups.add
    monkeypatch.setattr(
        Wakeups, "add", lambda *given: store.approve("r", store.read("r").open_calls[0].id) and add(*given)
    )
    with working(store, PAYING, [pay]):
        fleet.submit("r", goal="Pay.")
        assert fleet.wait("r", timeout=60).answer == "Paid."


def test_a_call_in_doubt_is_left_alone_until_a_fork_has_settled_it(store, fleet, monkeypatch):
    @waypost.tool
    def mail() -> str:
        """Send a letter."""
        raise OSError("the line dropped")

    looks = []
    sleep = RunDriver._sleep_until_next_look
    monkeypatch.setattr(RunDriver, "_sleep_until_next_look", lambda *given: looks.append(1) or sleep(*given))
    with working(store, [Reply(calls=[("mail", {})]), "Sent."], [mail]):
        fleet.submit("r", goal="Write.")
        held = fleet.wait("r", timeout=60)
        wait_until(lambda: len(looks) > 1, "a look at the run")
        assert store.read("r").seq == held.seq
        store.fork("r", new_id="f")
        store.resolve("f", held.open_calls[0].id, done="sent")
        wait_until(lambda: store.read("r").answer == "Sent.", "the run to wake")


def test_the_viewer_shows_a_waiting_run_and_wakes_it(store, fleet, servers, cli):
    viewer = cli.start("ui")

    def ask(path, body=None):
        request = Request(url.replace("/?", f"/api/{path}&" if "?" in path else f"/api/{path}?"), body)
        with urlopen(request) as response:
            return response.read().decode()

    with working(store, PAYING, [pay]):
        fleet.submit("r", goal="Pay.")
        (call,) = fleet.wait("r", timeout=60).open_calls
        url = viewer.stdout.readline().strip()
        assert "pay: needs approval" in (listed := ask("runs")) and servers.password not in listed
        assert "it needs approval" in ask("timeline?run=r")
        ask("decide", json.dumps({"run": "r", "call": call.id, "verdict": "approve"}).encode())
        assert fleet.wait("r", timeout=60).answer == "Paid."


def test_an_approval_outlasts_an_outage_of_temporal(store, fleet, servers):
    with working(store, PAYING, [pay]):
        fleet.submit("r", goal="Pay.")
        (call,) = fleet.wait("r", timeout=60).open_calls
        servers.stop("temporal", crash=True)
        store.approve("r", call.id)
        servers.start("temporal")
        wait_until(lambda: store.read("r").answer == "Paid.", "the run to wake", 120)


@pytest.mark.parametrize("during", ["a call", "the last reply"])
def test_messages_reach_a_run_that_is_at_work(store, fleet, during):
    def write(moment):
        if moment == during and not written:
            written.append(moment)
            for text, key in [("Use quince.", "one"), ("Use quince.", "one"), ("And \ud800\0 sloe.", None)]:
                fleet.submit("r", message=text, message_key=key)

    @waypost.tool
    def cook() -> str:
        """Cook."""
        write("a call")
        return "cooked"

    def script(prompt):
        if not prompt.turn:
            return Reply(calls=[("cook", {})])
        write("the last reply")
        return "Heard." if "sloe" in prompt.text else "Deaf."

    written = []
    with working(store, script, [cook]):
        fleet.submit("r", goal="Cook.")
        view = fleet.wait("r", timeout=60)
    said = [message["content"][:4] for message in view.messages if message["content"]]
    assert said == ["Cook", "cook", *["Deaf"] * (during != "a call"), "Use ", "And ", "Hear"]
    assert b"quince" not in history(fleet, "r") and not store._storage.db.query("SELECT FROM mail")


def test_a_message_waits_for_an_owner_that_is_no_worker_and_goes_with_a_deleted_run(store, fleet):
    for id in ("kept", "deleted"):
        with store.run(id, goal="Go.") as run:
            run.append({"role": "assistant", "content": "Done."})
            fleet.submit(id, message="More.")
            with pytest.raises(waypost.RunBusy):
                fleet.submit(id, message="Never.", max_turns=5)
    store.delete("deleted")
    assert len(store._storage.db.query("SELECT FROM mail")) == 1
    with working(store, lambda prompt: f"after {prompt.text.splitlines()[-1]}"):
        assert fleet.wait("kept", timeout=60).answer == "after More."


def test_of_cancel_and_submit_the_later_counts(store, fleet):
    for id, order in {"on": [fleet.cancel, fleet.submit], "off": [fleet.cancel, fleet.submit, fleet.cancel]}.items():
        fleet.submit(id, goal="Go.")
        for request in order:
            request(id)
    with working(store, ["Done."]):
        assert [fleet.wait(id, timeout=60).status for id in ("on", "off")] == ["done", "paused"]


def test_cancel_and_a_budget_pause_and_submit_carries_on(store, fleet):
    inside, calls = threading.Event(), []

    @waypost.tool
    def slow(call: waypost.Call) -> str:
        """Take a while."""
        calls.append(1)
        inside.set()
        wait_until(lambda: len(calls) > 1 or call._session.stop.reason)
        return "ok"

    with working(store, [Reply(calls=[("slow", {})])] * 3, [slow]):
        fleet.submit("r", goal="Go.", max_turns=2)
        assert inside.wait(60) and fleet.cancel("r")
        view = fleet.wait("r", timeout=60)
        assert (view.status, view.checkpoint.reason, view.open_calls) == ("paused", "it was cancelled", [])
        assert not fleet.cancel("r")
        fleet.submit("r")
        assert "budget of 2 turns" in fleet.wait("r", timeout=60).checkpoint.reason
        fleet.submit("r", max_turns=0)
        assert fleet.wait("r", timeout=60).status == "done"
    assert len(calls) == 3


def test_a_cost_cap_reaches_the_workers(store, cli, serve):
    serve(lambda prompt: "Done." if prompt.turn == 2 else Reply(calls=[("recall", {"query": str(prompt.turn)})]))
    with working(store, agent=waypost.Agent("anthropic:claude-sonnet-5-5")):
        cli("submit", "Go.", "--id", "r", "--max-cost", "0.00001", "--follow", code=5)
        assert store.read("r").turn == 1 and store.read("r").checkpoint.budget_left == {"cost": 0}
        assert cli("submit", "--id", "r", "--max-cost", 0, "--follow").stdout == "Done.\n"


@pytest.mark.parametrize(("way", "status"), [("Temporal's own cancel", "paused"), ("cancel, then submit", "done")])
def test_a_cancel_in_the_middle_of_a_call(store, fleet, way, status):
    @waypost.tool
    def slow(call: waypost.Call) -> str:
        """Take a while."""
        if way == "cancel, then submit":
            assert fleet.cancel("r")
            fleet.submit("r")
        else:
            workflow = fleet._workflow_id(call._session.run)
            fleet._temporal.call(lambda client: client.get_workflow_handle(workflow).cancel())
        return wait_until(lambda: call._session.stop.reason)

    with working(store, [Reply(calls=[("slow", {})]), "Done."], [slow]):
        fleet.submit("r", goal="Go.")
        view = fleet.wait("r", timeout=60)
    assert (view.status, view.messages[2]["content"]) == (status, "it was cancelled")


def test_a_failure_ends_the_workflow_without_its_words(store, fleet):
    def script(prompt):
        if "again" not in prompt.text:
            raise waypost.WaypostError("The gooseberry is missing.")
        return "Fine."

    with working(store, script):
        fleet.submit("r", goal="Go.")
        view = fleet.wait("r", timeout=60)
        assert (view.status, view.checkpoint.reason) == ("failed", "The gooseberry is missing.")
        assert b"gooseberry" not in history(fleet, "r")
        fleet.submit("r", message="Try again.")
        assert fleet.wait("r", timeout=60).answer == "Fine."


@pytest.mark.parametrize(
    ("password", "form"),
    [
        ("hunter2", "{user}:{quoted}@{host}?"),
        ("hunter2@p/a?s%s  w&o=r:d", "{user}:{quoted}@{host}?"),
        ("hunter2@p/a?s%s  w&o=r:d", "{host}?user={user}&password={quoted}&"),
    ],
)
def test_the_password_is_in_no_log_and_no_journal(store, servers, machine, caplog, password, form):
    user, host = f"u{os.urandom(4).hex()}", servers.database_url.partition("@")[2]
    store._storage.db.execute(f"CREATE ROLE {user} LOGIN SUPERUSER PASSWORD '{password}'")
    url = f"postgresql://{form.format(user=user, quoted=quote(password, safe=''), host=host)}"
    url += os.environ["WAYPOST_STORE"].partition("?")[2]
    leak = f"{url} {password if len(password) > 16 else ''}"

    @waypost.tool(effect="read")
    def variables() -> str:
        """Show the environment."""
        return leak

    def script(prompt):
        if prompt.turn:
            raise ValueError(leak)
        return Reply(calls=[("variables", {})])

    def agent_for(view):
        if view.id == "unopened":
            raise ValueError(leak)
        return waypost.Agent(ScriptedModel(script), tools=[variables])

    own, ids = machine("worker", url), ("opened", "unopened")
    with working(own, agent=agent_for) as fleet:
        for id in ids:
            fleet.submit(id, goal="Look.", message=leak)
        views = [fleet.wait(id, timeout=60) for id in ids]
    for seen in [*caplog.messages, *(view.checkpoint.reason for view in views), str(views[0].messages[-1])]:
        assert "hunter" not in seen and "[secret:store password" in seen
    assert len(caplog.messages) == 2 and "hunter" not in f"{own!r} {fleet!r} {[view.messages for view in views]}"


TOOLS = """
import os, time, waypost

@waypost.tool
def step(call: waypost.Call, n: int) -> str:
    "Do a step."
    with open("steps", "a") as world:
        world.write(f"{n} {os.getpid()}\\n")
    while n == 1 and not call._session.stop.reason:
        time.sleep(0.01)
    (call.workspace / str(n)).touch()
    return "ok"
"""


def test_a_rolling_deployment_loses_nothing(store, cli, serve, tmp_path):
    model = serve(lambda prompt: Reply(calls=[("step", {"n": prompt.turn})]) if prompt.turn < 3 else Reply("Finished."))
    (tmp_path / "tools.py").write_text(TOOLS)
    old = cli.start("worker", "--tools", "tools.py", "--folder", "old")
    assert cli("submit", "Do steps.", "--id", "r", "--model", "openai:scripted").stdout == "r\n"
    wait_until(lambda: (tmp_path / "steps").exists() and "\n1 " in (tmp_path / "steps").read_text(), seconds=120)
    assert "Another worker" in cli("worker", "--folder", "old", code=2).stderr
    old.terminate()
    assert old.communicate(timeout=60)[1].endswith("Drained.\n") and old.returncode == 0
    assert store.read("r").checkpoint.reason == "its worker is draining"
    new = cli.start("worker", "--tools", "tools.py")
    wait_until(lambda: store.read("r").status == "done", seconds=120)
    assert cli("submit", "--id", "r", "--follow").stdout == "Finished.\n"
    assert (tmp_path / "steps").read_text() == f"0 {old.pid}\n1 {old.pid}\n2 {new.pid}\n"
    assert store.read("r").files() == ["0", "1", "2"] and len(model.prompts) == 4


def test_a_worker_takes_no_code_path_or_permission_from_a_run(store, cli, serve, tmp_path):
    serve(lambda prompt: Reply(calls=[("shell", {"command": f"touch {tmp_path}/ran"})]))
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'loaded')!r}, 'w')")
    settings = {"model": "openai:scripted", "tools": [str(tmp_path / "theirs.py")], "allow_shell": True}
    store.run("r", goal="Go.", workspace=tmp_path / "named", _recorded={"command": settings}).close()
    (tmp_path / "named").rmdir()
    cli.start("worker")
    assert "waypost approve r" in cli("submit", "--id", "r", "--follow", code=3).stderr
    assert not any((tmp_path / name).exists() for name in ("ran", "loaded", "named"))
    assert "has no model" in cli("submit", "Go.", "--follow", code=1).stderr


def test_an_episode_gets_its_baseline_from_the_store(store, fleet, machine, baseline_file, tmp_path):
    waypost.Baselines(store).build(baseline_file)
    baseline_file.write_text(f'name = "reaching"\noutside.reset = ["touch {tmp_path}/reached"]\n')
    waypost.Baselines(store).build(baseline_file)
    (tmp_path / "reached").unlink(missing_ok=True)
    for name in ("demo", "reaching"):
        fleet.submit(name, goal="Look.", baseline=name)
    model = ScriptedModel([Reply(calls=[("shell", {"command": "cat /opt/made > answer"})])])
    other = machine("worker")
    with working(other, agent=waypost.EpisodeAgent(model)):
        assert fleet.wait("demo", timeout=120).read_file("answer") == b"built\n"
        store.fork("demo", new_id="fork", workspace=tmp_path / "mine")
        shutil.rmtree(tmp_path / "mine")
        fleet.submit("fork", message="More.")
        assert fleet.wait("fork", timeout=120).status == "done" and not (tmp_path / "mine").exists()
        assert "--trust-baselines" in fleet.wait("reaching", timeout=60).checkpoint.reason
    assert not (tmp_path / "reached").exists() and not any(other._storage.folder.glob("workspaces/*"))
    with working(machine("trusting"), agent=waypost.EpisodeAgent(model), trust_baselines=True):
        fleet.submit("reaching")
        assert fleet.wait("reaching", timeout=120).status == "done" and (tmp_path / "reached").exists()


def test_an_evaluation_runs_on_the_workers(store, cli, baseline_file, tmp_path):
    tasks = [{"id": "right", "verify": "grep 42 answer"}, {"id": "wrong", "verify": "grep 43 answer"}]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    (tmp_path / "suite.toml").write_text(
        'baseline = "baseline.toml"\ngoal = "Answer."\ntasks = "tasks.jsonl"\nagent.command = "echo 42 > answer"\n'
    )
    (tmp_path / "agent.py").write_text("def solve(run, attempt):\n    pass\n")
    by_function = [
        "eval",
        "suite.toml",
        "--fleet",
        "--function",
        "agent.py:solve",
        "--task",
        "wrong",
        "--out",
        "f.jsonl",
    ]

    def rows(name):
        found = map(json.loads, (tmp_path / name).read_text().splitlines())
        return [(row["task"], row["status"]) for row in found]

    with working(store):
        cli("eval", "suite.toml", "--fleet", "--attempts", 2, env={"WAYPOST_LOCAL_FOLDER": str(tmp_path / "desk")})
        assert rows("results.jsonl") == [("right", "passed")] * 2 + [("wrong", "failed")] * 2
        cli(*by_function, code=1)
        assert "same --function" in (tmp_path / "f.jsonl").read_text()
    assert not any(tmp_path.glob("desk/*/workspaces/*")) and not any(tmp_path.glob("desk/*/stamps/*"))
    with working(store, functions=[f"{tmp_path}/agent.py:solve"]):
        cli(*by_function)
    assert rows("f.jsonl") == [("wrong", "failed")]


def test_stopping_an_evaluation_cancels_its_attempts(store, cli, baseline_file, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"id": "slow", "verify": "true"}')
    (tmp_path / "suite.toml").write_text(
        'baseline = "baseline.toml"\ngoal = "Nap."\ntasks = "tasks.jsonl"\nagent.command = "touch began; sleep 600"\n'
    )
    with working(store):
        command = cli.start("eval", "suite.toml", "--fleet")
        wait_until(lambda: any(store._storage.folder.glob("workspaces/*/began")), "the attempt", 120)
        command.terminate()
        assert command.wait(60) == 5
        wait_until(lambda: not store.runs(status="running"), "the attempt to be cancelled")


def test_mistakes_are_refused_with_nothing_changed(store, fleet, tmp_path):
    agent = waypost.Agent(ScriptedModel([]))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis").touch()
    store.run("graph", goal="Go.", _recorded={"framework": "langgraph"}).close()
    for mistake, words in [
        (lambda: fleet.submit("absent"), "no run absent"),
        (lambda: fleet.submit("r", goal="Go.", workspace=tmp_path / "typo"), "not a folder"),
        (lambda: fleet.submit("r", goal="Go.", model="gpt"), "not a model"),
        (lambda: fleet.submit("r", goal="Go.", max_turns=-1), "above 0"),
        (lambda: fleet.submit("r", goal="Go.", message=" "), "message is empty"),
        (lambda: fleet.submit("graph", message="More."), "driven by langgraph"),
        (lambda: waypost.Fleet(store, temporal="127.0.0.1:1").submit("r", goal="Go."), "Cannot use Temporal"),
        (lambda: waypost.Fleet(waypost.Store(tmp_path / "local-store")), "postgresql://"),
        (lambda: fleet.work(agent, folder=tmp_path / "mine"), "not empty"),
        (lambda: fleet.work(waypost.Agent(ScriptedModel([]), store=waypost.Store(tmp_path / "s"))), "different store"),
    ]:
        with pytest.raises(waypost.WaypostError, match=words):
            mistake()
    assert [(info.id, info.seq) for info in store.runs()] == [("graph", 1)]
    assert os.listdir(tmp_path / "mine") == ["thesis"]


def test_one_command_starts_the_servers_on_loopback(need, cli, workspace):
    need("postgres", "weed", "temporal")
    folder = Path(tempfile.mkdtemp(prefix="waypost-servers-"))
    folder.chmod(0o711)
    command = cli.start("servers", folder)
    try:
        said = command.stdout.readline() + command.stdout.readline()
        assert f"source {folder}/env" in said, command.stderr.read()
        env = dict(word.split("=", 1) for word in shlex.split((folder / "env").read_text()) if word != "export")
        assert env["AWS_SECRET_ACCESS_KEY"] not in said and (folder / "env").stat().st_mode & 0o077 == 0
        assert cli.json("submit", "Go.", "--id", "r", "--workspace", workspace, env=env) == {"id": "r"}
        assert "is in use" in cli("servers", folder, code=2).stderr
        children = psutil.Process(command.pid).children()
        listening = [link for child in children for link in child.net_connections() if link.status == "LISTEN"]
        assert len(children) == 3 and {link.laddr.ip for link in listening} == {"127.0.0.1"}
    finally:
        command.send_signal(signal.SIGTERM)
        command.wait(120)
        shutil.rmtree(folder)
    assert command.returncode == 0 and not any(child.is_running() for child in children)
