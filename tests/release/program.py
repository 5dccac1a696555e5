"""A user's program. The release began its runs, and today's code has to finish them."""

import json
import os
import signal
from pathlib import Path

import waypost
from waypost.testing import Reply

DIALECTS = ("anthropic", "openai", "openai-responses")
STEPS = [
    ("note", {"text": "one"}),
    ("mail", {"to": "ann"}),
    ("note", {"text": "two"}),
    ("mail", {"to": "bob"}),
    ("pay", {"amount": 5}),
]
ANSWER = "All done."


def die_if_asked(word):
    if os.environ.get("DIE_AFTER") == word:
        os.kill(os.getpid(), signal.SIGKILL)


def send_out(line):
    with open(os.environ["OUTBOX"], "a") as outbox:
        print(line, file=outbox)


@waypost.tool(effect="workspace")
def note(text: str, call: waypost.Call) -> str:
    """Add a line to the notes."""
    with open(Path(call.workspace, "notes"), "a") as notes:
        print(text, file=notes)
    die_if_asked(text)
    return f"noted {text}"


@waypost.tool
def mail(to: str) -> str:
    """Send a mail."""
    send_out(to)
    die_if_asked(to)
    return f"sent to {to}"


@waypost.tool(approve=True)
def pay(amount: int) -> str:
    """Pay the bill."""
    send_out("paid")
    return f"paid {amount}"


TOOLS = [note, mail, pay]


def reply(dialect, turn):
    """The messages of the model's reply in that turn."""
    if turn >= len(STEPS):
        return [{"role": "assistant", "content": ANSWER}]
    name, arguments = STEPS[turn]
    id = f"call_{os.urandom(4).hex()}"
    if dialect == "anthropic":
        return [{"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": name, "input": arguments}]}]
    function = {"name": name, "arguments": json.dumps(arguments)}
    if dialect == "openai":
        call = {"id": id, "type": "function", "function": function}
        return [{"role": "assistant", "content": None, "tool_calls": [call]}]
    return [{"type": "function_call", "call_id": id, **function}]


def drive(run, until=None):
    """A loop of the user's own, to the end or until that many turns are settled."""
    while run.advance(TOOLS) and run.turn != until:
        run.state["turns"] = run.turn + 1
        run.append(*reply(run.dialect, run.turn))


def model(prompt):
    """What a provider says to `Agent`: the first four steps, with a question among them if the goal asks for one."""
    steps = STEPS[:4]
    if "Ask first." in prompt.text:
        steps.insert(2, ("ask_user", {"question": "Bob too?"}))
    done = len(prompt.results)
    if done < len(steps):
        return Reply(calls=[steps[done]])
    return ANSWER
