"""The frameworks' guides, run from the page: real frameworks and SDKs, and a scripted model on loopback."""

import contextlib
import io
import re
import runpy
import shlex
import signal
import sys
from pathlib import Path

import pytest

from support.named_blocks import Guides, printed
from waypost.testing import Reply

GUIDES = Guides("integrations", "langgraph", "openai-agents", "pydantic-ai", "claude-agent", "mcp", "opentelemetry")
REFUND = Reply("", [("refund", {"order": "7"})])


def shown(page, *names):
    return pytest.param(GUIDES.take(page, *names), id=f"{page}-{names[-1]}")


def runs(*programs):
    return pytest.mark.parametrize("program", programs, indirect=True)


@pytest.fixture
def program(request, tmp_path, monkeypatch):
    """Writes the page's files out, and gives the name of the last."""
    monkeypatch.chdir(tmp_path)
    for name, text in request.param.items():
        Path(name).write_text(text)
    return name


@pytest.fixture
def start(program, monkeypatch):
    """Runs the program in this process, since importing a framework takes seconds. Gives the lines that it printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", [program, *words])
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(program, run_name="__main__")
        return output.getvalue().splitlines()

    return run


def test_no_python_block_goes_unrun():
    assert GUIDES.python_left() == []


@runs(shown("langgraph", "refund.py"), shown("openai-agents", "refund.py"), shown("pydantic-ai", "refund.py"))
def test_killed_after_the_refund_it_writes_the_report_and_does_not_refund_twice(program, start, cli, serve, store):
    def script(prompt):
        if prompt.results and first.poll() is None:
            first.kill()
        return [REFUND, Reply("", [("write_report", {"text": "Fine."})]), "All done."][len(prompt.results)]

    serve(script)
    first = cli.start(program=("-u", program))
    assert (first.communicate()[0], first.returncode) == ("Refunding order 7\n", -signal.SIGKILL)
    assert not Path("desk/report.txt").exists()
    assert start() == ["All done."]
    assert store.read("refund-7").read_file("report.txt") == b"Fine."


@runs(shown("integrations", "desk.py"))
def test_a_large_refund_waits_for_the_command_that_is_printed(start, cli, serve):
    calls = [("look_up", {"order": "7"}), ("refund", {"order": "7", "amount": 140})]
    server = serve(lambda prompt: "All done." if prompt.results else Reply("", calls))
    waiting = "\n".join(start())
    assert "Refunding" not in waiting
    cli(*shlex.split(re.search(r"waypost (approve .*)", waiting)[1], comments=True))
    refunding, answer = start()
    assert re.fullmatch(r"Refunding 140 euros with the key \S+", refunding)
    assert (answer, len(server.requests)) == ("All done.", 2)


@runs(shown("integrations", "shipping.py"))
def test_a_tool_delegates_and_another_waits_for_a_signal(start, cli, serve, store):
    def script(prompt):
        if not prompt.tools:
            return "No duty."
        calls = [("research", {"topic": "Customs"}), ("ship", {"order": "7"})]
        return " ".join(prompt.results) if prompt.results else Reply("", calls)

    server = serve(script)
    assert "waypost signal order-7 paid" in "\n".join(start())
    cli("signal", "order-7", "paid", "120")
    assert start() == ["No duty. Shipped order 7 after a payment of 120."]
    assert (len(store.read("order-7").children), len(server.requests)) == (1, 3)


@runs(shown("integrations", "seats.py"))
def test_a_shared_object_gets_its_field_back(start, serve):
    server = serve(lambda prompt: "Done." if prompt.results else Reply("", [("choose_seat", {"seat": "12A"})]))
    assert start() == start() == ["12A"]
    assert len(server.requests) == 2


@runs(shown("langgraph", "chat.py"))
def test_langgraph_knows_a_message_by_its_id(start, serve):
    server = serve(lambda prompt: f"River {prompt.turn}")
    assert start() == start() == ["River 1"]
    assert len(server.requests) == 2


@runs(shown("openai-agents", "chat.py"), shown("pydantic-ai", "chat.py"))
def test_a_chat_says_one_thing_twice_and_pays_once(start, serve):
    server = serve(lambda prompt: f"River {len(server.requests)}")
    assert start() == start() == ["River 1", "River 2", "River 3"]
    assert len(server.requests) == 3


@runs(shown("langgraph", "graph.py"), shown("langgraph", "functional.py"))
def test_a_graph_of_your_own_has_its_call_in_the_ledger(start, serve, store):
    server = serve(lambda prompt: "All done." if prompt.results else REFUND)
    assert start() == ["Refunding order 7", "All done."]
    assert [each.kind for each in store.log("refund-7") if each.kind in ("intent", "outcome")] == ["intent", "outcome"]
    assert (start(), len(server.requests)) == (["All done."], 2)


@runs(shown("langgraph", "deep.py"))
def test_a_deep_agent_that_delegates_twice_refunds_once(start, serve):
    def script(prompt):
        if "task" not in prompt.tools:
            return prompt.results[-1] if prompt.results else REFUND
        task = ("task", {"description": "Refund order 7.", "subagent_type": "general-purpose"})
        return "All done." if len(prompt.results) == 2 else Reply("", [task])

    server = serve(script)
    assert (start(), len(server.requests)) == (["Refunding order 7", "All done."], 7)


@runs(shown("openai-agents", "stream.py"))
def test_a_reply_is_streamed(start, serve, store):
    serve(lambda prompt: "The moon pulls.")
    assert start() == [store.read("tides").answer] == ["The moon pulls."]


@runs(shown("claude-agent", "report.py"))
def test_a_claude_session_is_saved_and_carried_on_in_an_empty_folder(claude_on_loopback, start, cli, serve):
    def script(prompt):
        if "What did you write?" in prompt.text:
            return f"I remember {prompt.turn} replies."
        return "Written." if prompt.results else Reply("", [("Write", {"file_path": str(report), "content": "Fine."})])

    serve(script)
    report = Path("desk/report.txt").absolute()
    answer, last = start("Write a two-line report on order 7 to report.txt.")
    session = last.removeprefix("Session: ")
    assert (answer, cli("cat", session, "report.txt").stdout) == ("Written.", "Fine.")
    report.unlink()
    assert start("What did you write?", session) == ["I remember 2 replies.", last]
    assert report.read_text() == "Fine."


@runs(shown("mcp", "bank_server.py", "pay.py"))
def test_a_servers_tool_pays_once(program, cli):
    assert cli(program=(program,)).stdout == cli(program=(program,)).stdout == printed("mcp", "python pay.py")
    assert Path("payments.txt").read_text() == "40\n"


@runs(shown("opentelemetry", "traced.py"))
def test_the_spans_are_those_on_the_page(program, cli):
    assert cli(program=(program,)).stdout == printed("opentelemetry", "python traced.py")
