"""The gateway between real SDKs and a model on loopback: what passes, what is held back and what is recorded."""

import contextlib
import gzip
import http.client
import json
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
import zstandard

import waypost
from support.agent_model import AgentModel, Raw, Say
from support.replies import DIALECTS
from waypost._gateway import RELAY, Gateway, Recorder, forwarding, upstreams_in
from waypost._runs.access import session_of

KEY = "placeholder-key-0123456789abcdef"
PATHS = {"anthropic": "/v1/messages", "openai": "/chat/completions", "openai-responses": "/responses"}
TOOLS = [{"type": "function", "name": "sh", "input_schema": {"type": "object"}}]


@pytest.fixture
def through(store, workspace):
    """`with through(script) as it:` has a gateway at `it.urls` record the run `r`."""

    @contextlib.contextmanager
    def start(script, sealed=False, tls=None, **options):
        model = AgentModel(script, tls=tls)
        environment = {"ANTHROPIC_BASE_URL": model.url, "OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": KEY}
        with store.run("r", workspace=workspace, **options) as run:
            recorder = Recorder(session_of(run))
            with Gateway(recorder, upstreams_in(environment, sealed=sealed)) as gateway:
                urls = gateway.variables(gateway.listen())
                yield SimpleNamespace(model=model, urls=urls, recorder=recorder, gateway=gateway, run=run)
            recorder.finish(0)
        model.stop()

    return start


def begin(it, dialect, body, headers=None, path=None, method="POST"):
    url = urlsplit(it.urls["ANTHROPIC_BASE_URL" if dialect == "anthropic" else "OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(url.netloc, timeout=20)
    data = body if isinstance(body, bytes) else json.dumps(body)
    connection.request(method, url.path + (path or PATHS[dialect]), data, headers or {})
    return connection


def request_for(dialect, history, **more):
    return {"model": "m", "input" if dialect == "openai-responses" else "messages": history, "tools": TOOLS} | more


def user(text):
    return {"role": "user", "content": text}


def chat(it, history, **more):
    answer = begin(it, "openai", request_for("openai", history, **more)).getresponse()
    return json.load(answer)["choices"][0]["message"]


def result(reply, text="ok"):
    return {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": text}


def always_calls(asked):
    return Say("", [("sh", {"command": "true"})]) if asked.tools else Say("A title")


def sdk_step(dialect, stream, urls, history):
    """Ask through the provider's own SDK, extend `history`, and return the messages that answer the reply's calls."""
    if dialect == "anthropic":
        messages = anthropic.Anthropic(base_url=urls["ANTHROPIC_BASE_URL"], api_key=KEY).messages
        options = {"model": "claude-haiku-4-5", "max_tokens": 100, "messages": history, "tools": TOOLS}
        if stream:
            with messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = messages.create(**options)
        history.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        calls = [block.id for block in reply.content if block.type == "tool_use"]
        return [user([{"type": "tool_result", "tool_use_id": id, "content": "ok"} for id in calls])] if calls else []
    client = openai.OpenAI(base_url=urls["OPENAI_BASE_URL"], api_key=KEY)
    if dialect == "openai":
        tools = [{"type": "function", "function": {"name": "sh"}}]
        reply = client.chat.completions.create(model="gpt-4o", messages=history, tools=tools, stream=stream)
        parts = [choice.delta for chunk in reply for choice in chunk.choices] if stream else [reply.choices[0].message]
        calls = [call.id for part in parts for call in part.tool_calls or () if call.id]
        made = [{"id": id, "type": "function", "function": {"name": "sh", "arguments": "{}"}} for id in calls]
        history.append({"role": "assistant", "content": "".join(p.content or "" for p in parts), "tool_calls": made})
        return [{"role": "tool", "tool_call_id": id, "content": "ok"} for id in calls]
    reply = client.responses.create(model="gpt-4o", input=history, tools=TOOLS, stream=stream)
    items = [item.to_dict() for item in (list(reply)[-1].response if stream else reply).output]
    history += items
    return [{"type": "function_call_output", "call_id": i["call_id"], "output": "ok"} for i in items if "call_id" in i]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_loop_on_an_sdk_is_recorded_with_its_files(dialect, stream, through, store, workspace):
    replies = iter([Say("Two.", [("sh", {"n": 1}), ("sh", {"n": 2})]), Say("", [("sh", {"n": 3})]), Say("Done.")])
    with through(lambda asked: next(replies)) as it:
        history = [user("The task.")]
        while results := sdk_step(dialect, stream, it.urls, history):
            with open(workspace / "notes", "a") as notes:
                notes.write("x")
            history += results
    view = store.read("r")
    assert (view.status, view.turn, view.answer, view.dialect) == ("done", 3, "Done.", dialect)
    assert view.origins.count("user") == 1
    assert view.cost > 0
    assert (view.checkpoint.input_tokens, view.checkpoint.output_tokens) == (300, 15)
    assert store.read("r", "turn:1").read_file("notes") == b"x"
    assert store.read("r", "turn:1").open_calls == []
    assert [(e["args"], e["result"]) for e in store.preview_rewind("r", "turn:1").effects] == [({"n": 3}, "ok")]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_both_ways_the_bytes_are_unchanged(dialect, through):
    body = json.dumps(request_for(dialect, [user("é \ud800")], stream=True), indent=3).encode()
    packed = zstandard.compress(body)
    with through(always_calls) as it:
        headers = {"Content-Encoding": "zstd", "X-Odd": "kept", "Accept-Encoding": "gzip, br"}
        answer = begin(it, dialect, packed, headers, PATHS[dialect] + "?beta=true&a=%2F").getresponse()
        assert answer.read() == it.model.sent[0]
        assert it.run.messages[0] == user("é \ud800")
    (asked,) = it.model.asked
    assert asked.raw == packed
    assert asked.path.endswith(PATHS[dialect] + "?beta=true&a=%2F")
    assert set(asked.headers) == {"host", "content-length", "content-encoding", "x-odd", "accept-encoding"}
    assert asked.headers["accept-encoding"] == "gzip"


def test_errors_limits_redirects_and_unknown_paths_pass_through(through, store):
    answers = [
        Raw(429, b'{"error": "slow down"}', {"Retry-After": "7", "anthropic-ratelimit-requests-remaining": "0"}),
        Raw(307, b"", {"Location": "/elsewhere"}),
        Raw(200, b'{"input_tokens": 5}'),
    ]
    script = iter(answers)
    with through(lambda asked: next(script)) as it:
        for expected, path in zip(answers, [None, None, "/v1/messages/count_tokens"], strict=True):
            answer = begin(it, "anthropic", request_for("anthropic", [user("Hi.")]), path=path).getresponse()
            assert (answer.status, answer.read()) == (expected.status, expected.body)
            assert {name: answer.headers[name] for name in expected.headers} == expected.headers
    assert len(it.model.asked) == 3
    assert store.read("r").messages == [user("Hi.")]


def test_a_compressed_reply_stays_compressed_and_is_recorded(through, store):
    body = gzip.compress(json.dumps({"choices": [{"message": {"role": "assistant", "content": "Hi."}}]}).encode())
    with through(lambda asked: Raw(200, body, {"Content-Encoding": "gzip"})) as it:
        assert begin(it, "openai", request_for("openai", [user("Hi.")])).getresponse().read() == body
    assert store.read("r").answer == "Hi."


def test_what_cannot_be_read_passes_and_is_said_to_be_unsaved(through, store, caplog):
    with through(lambda asked: Raw(200, b"<html>")) as it:
        assert begin(it, "openai", b"not json").getresponse().read() == b"<html>"
        assert begin(it, "openai", request_for("openai", [user("Hi.")])).getresponse().read() == b"<html>"
    assert [message.split(" at ")[0] for message in caplog.messages if "not being saved" in message] == [
        "A request",
        "A reply",
    ]
    assert store.read("r").turn == 0


def test_only_the_programs_own_url_is_served(through):
    with through(always_calls) as it:
        good = it.urls["OPENAI_BASE_URL"]
        token = urlsplit(good).path.split("/")[1]
        for url, status in [(good.replace(token, "0" * 32), 403), (good + "x", 403), (good + "/%2e%2e", 400)]:
            it.urls["OPENAI_BASE_URL"] = url
            assert begin(it, "openai", {}).getresponse().status == status
        it.urls["OPENAI_BASE_URL"] = good
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
        assert begin(it, "openai-responses", b"", upgrade, method="GET").getresponse().status == 426
    assert it.model.asked == []


def test_a_providers_certificate_is_checked_against_the_agents_own_authorities(through, tmp_path, monkeypatch):
    key, certificate = (tmp_path / name for name in ("key.pem", "certificate.pem"))
    making = [
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *making, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    for authority, status in (("", 502), (str(certificate), 200)):
        monkeypatch.setenv("NODE_EXTRA_CA_CERTS", authority)
        forwarding._authorities.cache_clear()
        with through(always_calls, tls=context) as it:
            answer = begin(it, "openai", request_for("openai", [user("Hi.")])).getresponse()
            assert (answer.status, b"certificate" in answer.read()) == (status, status == 502)


def test_a_provider_that_is_down_is_named(through):
    with through(always_calls) as it:
        it.model.stop()
        answer = begin(it, "openai", request_for("openai", [user("Hi.")])).getresponse()
        assert answer.status == 502
        assert it.model.url in json.load(answer)["error"]["message"]


@pytest.mark.parametrize(
    ("dialect", "end_of_call"), [("anthropic", b"content_block_stop"), ("openai-responses", b"output_item.done")]
)
def test_a_call_is_committed_before_its_end_arrives_though_the_reply_goes_on(dialect, end_of_call, through, store):
    has_arrived = threading.Event()

    def stall(event):
        if event.get("index", event.get("output_index")) == 1:
            assert has_arrived.wait(20)

    with through(lambda asked: Say("", [("sh", {"n": 1}), ("sh", {"n": 2})], between=stall)) as it:
        answer = begin(it, dialect, request_for(dialect, [user("Go.")], stream=True)).getresponse()
        while end_of_call not in answer.readline():
            pass
        assert [call.args for call in store.read("r").open_calls] == [{"n": 1}]
        has_arrived.set()
        answer.read()
        view = store.read("r")
        assert ([call.args for call in view.open_calls], view.turn) == ([{"n": 1}, {"n": 2}], 1)
        assert view.checkpoint.input_tokens == 100


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_call_reaches_the_agent_when_its_checkpoint_fails(dialect, stream, through, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    def script(asked):
        while not it.run.messages:
            time.sleep(0.005)
        with session_of(it.run).lock:
            monkeypatch.setattr(session_of(it.run).storage.catalog, "append", full_disk)
        return Say("", [("sh", {"command": "the whole call"})], between=lambda event: time.sleep(0.005))

    with pytest.raises(waypost.WaypostError, match=r"could not be written.*No space left"), through(script) as it:
        connection = begin(it, dialect, request_for(dialect, [user("Go.")], stream=stream))
        while not it.recorder.halt:
            time.sleep(0.005)
        connection.sock.settimeout(0.1)
        got = b""
        with contextlib.suppress(TimeoutError):
            while True:
                got += connection.sock.recv(1 << 16)
        assert got.startswith(b"HTTP/1.1 200")
        ends = {"anthropic": b"content_block_stop", "openai": b"whole call", "openai-responses": b"item.done"}
        assert (ends[dialect] if stream else b"whole call") not in got


def test_what_comes_before_a_call_in_one_packet_does_not_wait_for_the_checkpoint(through):
    start = b'data: {"type": "response.created"}\n\n'
    item = {"type": "function_call", "call_id": "c", "name": "sh", "arguments": "{}"}
    end = b"data: %s\n\n" % json.dumps({"type": "response.completed", "response": {"output": [item]}}).encode()
    with through(lambda asked: Raw(200, start + end)) as it:
        with session_of(it.run).lock:  # no checkpoint can be made
            answer = begin(it, "openai-responses", request_for("openai-responses", [user("Go.")])).getresponse()
            assert answer.read1() == start
        assert answer.read() == end
        assert [call.tool for call in it.run.open_calls] == ["sh"]


def test_a_stream_that_breaks_off_breaks_for_the_agent_and_is_no_answer(through, store):
    def hang_up(event):
        if event["type"] == "content_block_stop":
            time.sleep(0.05)
            raise ConnectionError

    with through(lambda asked: Say("Half a thought", between=hang_up)) as it:
        answer = begin(it, "anthropic", request_for("anthropic", [user("Go.")], stream=True)).getresponse()
        with pytest.raises(http.client.IncompleteRead):
            answer.read()
    view = store.read("r")
    assert (view.status, view.answer, view.turn, view.checkpoint.input_tokens) == ("failed", None, 0, 100)


def test_retries_and_edits_of_old_messages_add_nothing(through, store):
    with through(always_calls) as it:
        history = [user("The task.")]
        for step in range(3):
            if step == 1:
                chat(it, history)  # a reply that the agent could not use
            history += [reply := chat(it, history), result(reply, f"output {step}")]
            if step:
                history[-3]["content"] = "[cleared]"
        chat(it, history)
    said = json.dumps(store.read("r").messages)
    assert [said.count(text) for text in ("The task.", "output 0", "output 1", "output 2", "[cleared]")] == [1] * 4 + [
        0
    ]
    assert [checkpoint for checkpoint in store.log("r") if checkpoint.kind == "handover"] == []


def test_a_summary_in_place_of_the_history_is_a_handover_and_a_title_is_only_counted(through, store):
    with through(always_calls) as it:
        history = [user("The task.")]
        for _ in range(2):
            history += [reply := chat(it, history), result(reply, "a needle")]
        chat(it, [user("Name this session.")], tools=[])
        chat(it, [*history, user("Summarise.")], tools=[])
        chat(it, [user("The story so far.")])
    view = store.read("r")
    assert [c.reason for c in store.log("r") if c.kind == "handover"] == ["the agent replaced its history"]
    assert (view.turn, view.messages[0], view.checkpoint.input_tokens) == (3, user("The story so far."), 500)
    assert len(view.recall("needle", kind="result")) >= 1
    assert [effect["status"] for effect in store.preview_rewind("r", 1).effects] == ["done", "done", "unknown"]


def test_an_agent_that_keeps_a_window_of_steps_seldom_hands_over(through, store):
    with through(always_calls) as it:
        steps = []
        for _ in range(20):
            steps += [reply := chat(it, [user("The task."), *steps[-8:]]), result(reply)]
    assert store.read("r").turn == 20
    assert sum(checkpoint.kind == "handover" for checkpoint in store.log("r")) == 3


def test_a_budget_stops_the_next_request_and_keeps_its_results(through, store):
    with (
        pytest.raises(waypost.RunPaused, match="100 tokens"),
        through(always_calls, budget=waypost.Budget(tokens=100)) as it,
    ):
        history = [user("The task.")]
        history += [reply := chat(it, history), result(reply, "the last result")]
        connection = begin(it, "openai", request_for("openai", history))
        while not it.recorder.halt:
            time.sleep(0.005)
        connection.close()
    assert len(it.model.asked) == 1
    assert (store.read("r").status, store.read("r").messages[-1]["content"]) == ("paused", "the last result")


def test_a_token_that_only_a_header_shows_is_kept_out_of_the_store(through, store):
    token = "a-log-in-token-0123456789"
    with through(always_calls) as it:
        history = [user(f"My token is {token}.")]
        begin(it, "openai", request_for("openai", history), {"Authorization": f"Bearer {token}"}).getresponse().read()
    assert token not in json.dumps(store.read("r").messages)
    assert not any(token.encode() in file.read_bytes() for file in Path(store.location).rglob("*") if file.is_file())


def test_through_the_relay_a_stand_in_becomes_the_key(through, tmp_path):
    program = """
import os, urllib.request
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "X-Other": os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", b"{}", headers))
raise SystemExit(7)
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with through(always_calls, sealed=True) as it:
        it.gateway.listen_at(tmp_path / "s")
        variables = it.gateway.variables(port)
        command = [sys.executable, RELAY, "s", str(port), sys.executable, "-c", program]
        assert subprocess.run(command, env=variables, cwd=tmp_path).returncode == 7
    assert KEY not in json.dumps(variables)
    assert it.model.asked[0].headers["authorization"] == f"Bearer {KEY}"
    assert it.model.asked[0].headers["x-other"] == variables["OPENAI_API_KEY"]


def test_a_conversation_with_other_tools_inside_a_call_is_a_child_run(through, store):
    other_tools = [{"type": "function", "name": "grep"}]
    with through(lambda asked: Say("Found.") if "enough" in asked.text else always_calls(asked)) as it:
        history = [user("The task.")]
        history.append(reply := chat(it, history))
        inner = [user("Look for it.")]
        inner += [step := chat(it, inner, tools=other_tools), result(step, "enough")]
        chat(it, inner, tools=other_tools)
        chat(it, [*history, result(reply, "enough")])
    view = store.read("r")
    (child,) = map(store.read, view.children)
    assert (child.goal, child.turn, child.status, child.answer) == ("Look for it.", 2, "done", "Found.")
    assert (view.turn, child.parent_run) == (2, "r")
    assert "Look for it." not in json.dumps(view.messages)
