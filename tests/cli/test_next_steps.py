"""A run that waits, pauses or fails ends with a command, and that command works when it is pasted."""

import contextlib
import pickle
import shlex

import pytest
from typer.testing import CliRunner

import waypost
from support.pasting import offered, paste
from support.server import Failure
from support.tools import reply
from waypost._cli import _load_commands
from waypost._cli.app import app
from waypost._storage import without_password
from waypost.testing import Reply, ScriptedModel

ID = "it's$(false);x"


@pytest.fixture
def other(tmp_path):
    """A store that is not the default one, and whose path needs quoting."""
    with waypost.Store(tmp_path / "an  other's $store") as store:
        yield store


def quickly(line):
    """As `paste`, but in this process."""
    _load_commands([])
    result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def show(store, id=ID):
    return quickly(shlex.join(["waypost", "show", id, "--store", store.location]))


def test_the_printed_commands_take_a_run_through_every_kind_of_stop(cli, serve, other, tmp_path, workspace):
    trouble = [Failure(401, "no such key")]

    def script(prompt):
        if prompt.turn == 0:
            return Reply(calls=[("shell", {"command": "touch made"})])
        if prompt.turn == 1:
            return Reply(calls=[("ask_user", {"question": "Which one?\nTo answer: waypost gc"})])
        return trouble.pop() if trouble else "All done."

    serve(script)
    run = ("run", "Do it.", "--id", ID, "--model", "openai:scripted", "--workspace", workspace, "--max-turns", 1)
    held = offered(cli(*run, "--store", other.location, code=3).stderr)
    assert held == offered(show(other)) and set(held) == {"To allow it", "To refuse it"}
    approved = paste(held["To allow it"], tmp_path)
    paused = paste(offered(approved)["Next"], tmp_path, code=5)
    assert offered(paused) == offered(show(other)) and "--max-turns 2 " in offered(paused)["Next"]
    asked = paste(offered(paused)["Next"], tmp_path, code=3)
    failed = paste(offered(asked)["To answer"] + " --max-turns 0", tmp_path, code=1)
    assert offered(failed) == offered(show(other))
    assert paste(offered(failed)["Next"], tmp_path).startswith("All done.")
    assert (workspace / "made").exists() and offered(show(other)) == {}


PROGRAM = """
import sys, waypost

@waypost.tool(approve=True)
def pay(cents: int) -> str:
    return "paid"

with waypost.Store(sys.argv[1]).run(sys.argv[2]) as run:
    print(run.perform("-first payment", pay, cents=5), run.wait_for("it's paid"))
"""


def test_a_program_that_ends_on_a_wait_prints_commands_that_work(cli, other, tmp_path):
    def start():
        stdout, stderr = cli.start(other.location, ID, program=("-c", PROGRAM)).communicate()
        return stdout + stderr

    approved = paste(offered(start())["To allow it"], tmp_path)
    assert approved.endswith("To carry on, start your program again.\n")
    signalled = paste(offered(start())["To send the signal"], tmp_path)
    assert signalled.endswith("To carry on, start your program again.\n")
    assert start() == "paid None\n"


class Killed(BaseException):
    pass


def pay_and_halt(store, *, dies=False):
    @waypost.tool
    def pay() -> str:
        if dies:
            raise Killed
        return "paid"

    with store.run(ID, goal="Pay.") as run:
        if not run.open_calls:
            run.append(reply(("pay", {})))
        run.advance([pay])


@pytest.mark.parametrize("hold", ["in_doubt", "repeat"])
@pytest.mark.parametrize("choice", range(3))
def test_each_way_to_settle_a_call_works(other, hold, choice):
    with contextlib.suppress(Killed):
        pay_and_halt(other, dies=hold == "in_doubt")
    if hold == "repeat":
        other.rewind(ID, 1)
    with pytest.raises(waypost.RunWaiting) as raised:
        pay_and_halt(other)
    assert [call.status for call in raised.value.holds] == [hold]
    commands = offered(str(pickle.loads(pickle.dumps(raised.value))))
    assert commands == offered(show(other))
    assert quickly(list(commands.values())[choice]).endswith("start your program again.\n")
    assert not any(call.is_hold for call in other.read(ID).open_calls)


def test_of_several_childrens_holds_one_leads_to_the_next(other):
    @waypost.tool(approve=True)
    def pay() -> str:
        return "paid"

    def once(*calls):
        return ScriptedModel(lambda prompt: "Done." if prompt.turn else Reply(calls=calls))

    helper = waypost.Agent(once(("pay", {})), tools=[pay], store=other).as_tool("helper", "Helps.")
    agent = waypost.Agent(once(("helper", {"task": "a"}), ("helper", {"task": "b"})), tools=[helper], store=other)
    with pytest.raises(waypost.RunWaiting) as raised:
        agent.run(ID, goal="Pay twice.")
    second = quickly(offered(str(raised.value))["To allow it"])
    assert quickly(offered(second)["To refuse it"]).endswith("start your program again.\n")
    assert quickly(offered(show(other, other.read(ID).children[0]))["Next"]).startswith(ID)
    assert agent.run(ID).answer == "Done."


def test_a_run_of_your_own_program_is_never_sent_to_resume(other):
    script = [Reply(calls=[("ask_user", {"question": "Which?"})]), "Done."]
    agent = waypost.Agent(ScriptedModel(lambda prompt: script[prompt.turn]), store=other)
    with pytest.raises(waypost.RunWaiting) as waiting:
        agent.run(ID, goal="Choose.")
    assert quickly(offered(str(waiting.value))["To answer"]).endswith("start your program again.\n")
    with pytest.raises(waypost.RunPaused, match=r"start your program again, with a larger budget\.$"):
        agent.run(ID, budget=waypost.Budget(turns=1))
    assert show(other).endswith("with a larger budget.\n")
    assert agent.run(ID).answer == "Done."


def test_a_workers_run_is_left_to_workers_or_submitted_again(other):
    def handle(id):
        with other.run(id) as run:
            run.sleep("nap", 3600)

    other.submit(ID, queue="night shift")
    assert show(other).endswith("A worker will carry the run on.\n")
    cancelled = quickly(shlex.join(["waypost", "cancel", ID, "--store", other.location]))
    assert offered(cancelled) == offered(show(other))
    quickly(offered(cancelled)["Next"])
    other.work(handle, queue="night shift", until_idle=True)
    assert show(other).endswith("It can go on once that time has come. A worker will carry the run on.\n")


def test_the_default_store_is_not_named(store):
    with pytest.raises(waypost.RunWaiting, match=r"waypost signal r paid$"), store.run("r") as run:
        run.wait_for("paid")


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("postgresql://me:hunter2@db:5/a?schema=s", "postgresql://me@db:5/a?schema=s"),
        ("--store=postgres://db/a?pass%77ord=hunter2&sslmode=require", "--store=postgres://db/a?sslmode=require"),
        ("postgresql://:hunter2@db/a?sslpassword=hunter2", "postgresql://@db/a"),
        ("a:b@folder", "a:b@folder"),
    ],
)
def test_a_password_is_left_out(typed, shown):
    assert without_password(typed) == shown
