"""A scripted model behind all three providers' HTTP protocols, on loopback, for the real SDKs to talk to."""

import json
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from waypost._dialects import answered, calls_in
from waypost.testing import Prompt, Reply


@dataclass
class Failure:
    """A script returns this to answer with an HTTP error."""

    status: int
    message: str = "no"
    headers: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)  # more of the error object, such as its `code`


@dataclass
class Unfinished:
    """A reply that reaches the token limit (`how="limit"`), or whose stream breaks off (`how="broken"`)."""

    reply: Reply
    how: str


@dataclass
class Events:
    """A stream, event by event: a dict is sent as JSON data, and text as it is. `then` is called before it closes."""

    events: list
    then: Callable | None = None
    content_type: str = "text/event-stream"


def event_text(event):
    if isinstance(event, str):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def unpaired(messages):
    """The complaint that a provider would have about calls and results, if any."""
    due = []
    for message in messages:
        if ids := answered(message):
            for id in ids:
                if id not in due:
                    return f"result {id} answers no open call"
                due.remove(id)
        elif due and message.get("type") != "function_call":
            break
        due += [call.provider_id for call in calls_in(message)]
    return f"calls {due} have no result" if due else None


def anthropic_form(reply, calls, cut, tokens):
    blocks = [{"type": "text", "text": reply.text}] * bool(reply.text)
    blocks += [{"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in calls]
    stop = "max_tokens" if cut else "tool_use" if calls else "end_turn"
    usage = {"input_tokens": tokens, "output_tokens": 10}
    whole = {"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted", "usage": usage}
    events = [{"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            start, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            start = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": start},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    last = [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {"type": "message_stop"}]
    return whole | {"content": blocks, "stop_reason": stop}, events, last


def chat_form(reply, calls, cut, tokens):
    listed = [{"id": i, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}} for i, n, a in calls]
    message = {"role": "assistant", "content": reply.text or None} | ({"tool_calls": listed} if calls else {})
    stop = "length" if cut else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10}
    head = {"id": "chatcmpl-" + os.urandom(4).hex(), "created": 1, "model": "scripted"}

    def chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return head | {"object": "chat.completion.chunk", "choices": [choice]}

    events = [chunk({"role": "assistant", "content": reply.text or None})]
    for index, call in enumerate(listed):
        text = call["function"]["arguments"]
        events.append(
            chunk({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": text[:3]}}]})
        )
        events.append(chunk({"tool_calls": [{"index": index, "function": {"arguments": text[3:]}}]}))
    choice = {"index": 0, "message": message, "finish_reason": stop}
    whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, events, [chunk({}, stop), chunk({}) | {"choices": [], "usage": usage}]


def responses_form(reply, calls, cut, tokens):
    tag = os.urandom(4).hex()
    items = [{"type": "reasoning", "id": f"rs_{tag}", "summary": [], "encrypted_content": f"sealed-{tag}"}]
    events = []
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        items.append(
            {"type": "message", "id": f"msg_{tag}", "role": "assistant", "status": "completed", "content": content}
        )
        events.append({"type": "response.output_text.delta", "delta": reply.text, "item_id": f"msg_{tag}"})
    items += [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": json.dumps(args)}
        for id, name, args in calls
    ]
    status = "incomplete" if cut else "completed"
    usage = {"input_tokens": tokens, "output_tokens": 10, "total_tokens": tokens + 10}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    whole = {"id": f"resp_{tag}", "object": "response", "created_at": 1, "model": "scripted", "status": status}
    whole |= {"output": items, "usage": usage, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    return whole, events, [{"type": f"response.{status}", "response": whole}]


FORMS = {"/v1/messages": anthropic_form, "/v1/chat/completions": chat_form, "/v1/responses": responses_form}


class ModelServer(ThreadingHTTPServer):
    """`script` takes a `Prompt` and returns a `Reply`, a str, a `Failure`, an `Unfinished` or `Events`."""

    daemon_threads = True

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests, self.prompts, self.rejections = script, [], [], []
        self.headers = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "dummy",
            "OPENAI_BASE_URL": self.url + "/v1",
            "OPENAI_API_KEY": "dummy",
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Tests kill their clients on purpose."""

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        body, form = json.loads(data), FORMS.get(self.path.partition("?")[0])
        messages = body.get("messages") or body.get("input") or []
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if problem := unpaired(messages) if form else "no such route":
            self.server.rejections.append(problem)
            return self.fail(Failure(400, problem))
        prompt = Prompt(messages, [tool.get("function", tool).get("name") for tool in body.get("tools") or []])
        self.server.requests.append(body)
        self.server.headers.append(self.headers)
        self.server.prompts.append(prompt)
        try:
            reply = self.server.script(prompt)
        except Exception as error:
            self.server.rejections.append(f"the script failed: {error!r}")
            reply = Failure(400, self.server.rejections[-1])
        if isinstance(reply, Failure):
            return self.fail(reply)
        if isinstance(reply, Events):
            return self.stream(reply)
        reply, how = (reply.reply, reply.how) if isinstance(reply, Unfinished) else (reply, "")
        reply = Reply(reply) if isinstance(reply, str) else reply
        calls = [(f"call_{os.urandom(6).hex()}", name, args) for name, args in reply.calls]
        whole, events, last = form(reply, calls, how == "limit", len(data) // 4)
        if not body.get("stream"):
            return self.answer(200, "application/json", json.dumps(whole))
        events = events if how == "broken" else events + last
        lines = [event_text(event) for event in events]
        done = "data: [DONE]\n\n" if form is chat_form and how != "broken" else ""
        return self.answer(200, "text/event-stream", "".join(lines) + done)

    def stream(self, stream):
        self.send_response(200)
        self.send_header("Content-Type", stream.content_type)
        self.end_headers()
        for event in stream.events:
            self.wfile.write(event_text(event).encode())
        if stream.then:
            stream.then()

    def fail(self, failure):
        body = json.dumps({"type": "error", "error": {"type": "error", "message": failure.message} | failure.fields})
        self.answer(failure.status, "application/json", body, failure.headers)

    def answer(self, status, kind, text, headers=()):
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(text.encode()), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())


def refusing(form):
    """One of OpenAI's forms, in which each text is a refusal."""

    def refuse(reply, *args):
        whole, events, last = form(reply, *args)
        if not reply.text:
            return whole, events, last
        if form is chat_form:
            refusal = {"role": "assistant", "content": None, "refusal": "I refuse."}
            whole["choices"][0]["message"] = events[0]["choices"][0]["delta"] = refusal
            return whole, events, last
        whole["output"][-1]["content"] = [{"type": "refusal", "refusal": "I refuse."}]
        return whole, [], last

    return refuse
