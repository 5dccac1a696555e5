"""A model on loopback for other people's agents. It speaks the three dialects, and follows a script."""

import json
import os
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from socket import AF_INET, AF_UNIX
from socketserver import ThreadingTCPServer


@dataclass
class Asked:
    path: str
    headers: dict
    body: dict
    raw: bytes

    @property
    def history(self):
        return self.body.get("messages") or self.body.get("input") or []

    @property
    def text(self):
        return json.dumps(self.history)

    @property
    def tools(self):
        offered = list(self.body.get("tools") or [])
        # For its newer models, Codex puts them in the input.
        for item in self.history:
            if isinstance(item, dict) and item.get("type") == "additional_tools":
                offered += [tool for group in item["tools"] for tool in group.get("tools", [group])]
        return [tool.get("name") or tool.get("function", {}).get("name") for tool in offered]


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)  # each a tool's name and its arguments, and perhaps its namespace
    tokens: int = 100
    items: list = field(default_factory=list)  # more output, for the Responses API
    between: object = None  # called with each event, before it is sent


@dataclass
class Raw:
    status: int
    body: bytes
    headers: dict = field(default_factory=dict)


class AgentModel(ThreadingTCPServer):
    """`script(asked)` returns a `Say`, or `Raw` for any other response."""

    daemon_threads = True

    def __init__(self, script, socket=None, tls=None):
        """It listens on that Unix socket, or else on a port."""
        self.address_family = AF_UNIX if socket else AF_INET
        super().__init__(str(socket) if socket else ("127.0.0.1", 0), _Handler if socket else _PortHandler)
        self.script = script
        self.asked = []
        self.sent = []
        self.url = None if socket else f"http://127.0.0.1:{self.server_address[1]}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http:", "https:")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed in the middle of requests."""

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            body = json.loads(_decoded(raw, self.headers["Content-Encoding"]))
        except ValueError:
            body = {}
        asked = Asked(self.path, {name.lower(): value for name, value in self.headers.items()}, body, raw)
        self.server.asked.append(asked)
        answer = self.server.script(asked)
        if isinstance(answer, Raw):
            self._send_whole(answer)
            return
        shape = _chat if "/chat/completions" in self.path else _anthropic if "/messages" in self.path else _responses
        whole, events = shape(answer, body.get("model", ""), os.urandom(6).hex())
        if not body.get("stream"):
            self._send_whole(Raw(200, json.dumps(whole).encode(), {"Content-Type": "application/json"}))
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.server.sent.append(b"")
        for event in events:
            if answer.between:
                answer.between(event)
            data = _event(event)
            self.server.sent[-1] += data
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_HEAD = do_POST

    def _send_whole(self, answer):
        self.server.sent.append(answer.body)
        self.send_response(answer.status)
        for name, value in answer.headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(answer.body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body)


class _PortHandler(_Handler):
    disable_nagle_algorithm = True


def _decoded(raw, encoding):
    import zstandard

    return zstandard.ZstdDecompressor().decompressobj().decompress(raw) if encoding == "zstd" else raw


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _anthropic(say, model, tag):
    blocks = [{"type": "text", "text": say.text}] if say.text else []
    blocks += [
        {"type": "tool_use", "id": f"toolu_{tag}{n}", "name": call[0], "input": call[1]}
        for n, call in enumerate(say.calls)
    ]
    head = {"id": f"msg_{tag}", "type": "message", "role": "assistant", "model": model}
    stop = "tool_use" if say.calls else "end_turn"
    usage = {"input_tokens": say.tokens, "output_tokens": 5}
    events = [{"type": "message_start", "message": head | {"content": [], "usage": usage | {"output_tokens": 1}}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            start = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
        else:
            start = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": h} for h in _halves(json.dumps(block["input"]))]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}})
    events.append({"type": "message_stop"})
    return head | {"content": blocks, "stop_reason": stop, "usage": usage}, events


def _chat(say, model, tag):
    calls = [
        {"id": f"call_{tag}{n}", "type": "function", "function": {"name": call[0], "arguments": json.dumps(call[1])}}
        for n, call in enumerate(say.calls)
    ]
    message = {"role": "assistant", "content": say.text or None} | ({"tool_calls": calls} if calls else {})
    stop = "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": say.tokens, "completion_tokens": 5, "total_tokens": say.tokens + 5}
    head = {"id": tag, "object": "chat.completion", "created": 1, "model": model}
    deltas = [{"role": "assistant"}, *({"content": half} for half in _halves(say.text) if half)]
    for index, call in enumerate(calls):
        first, second = _halves(call["function"]["arguments"])
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": first}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    chunk = head | {"object": "chat.completion.chunk"}
    events = [chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": stop}]})
    events += [chunk | {"choices": [], "usage": usage}, "[DONE]"]
    return head | {"choices": [{"index": 0, "message": message, "finish_reason": stop}], "usage": usage}, events


def _responses(say, model, tag):
    items = say.items.copy()
    if say.text:
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        items.append({"type": "message", "id": f"msg_{tag}", "role": "assistant", "content": content})
    for n, (name, arguments, *namespace) in enumerate(say.calls):
        item = {"id": f"fc_{tag}{n}", "call_id": f"call_{tag}{n}", "name": name}
        if isinstance(arguments, str):
            item |= {"type": "custom_tool_call", "input": arguments}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(arguments)}
        items.append(item | ({"namespace": namespace[0]} if namespace else {}))
    head = {"id": f"resp_{tag}", "object": "response", "model": model}
    usage = {"input_tokens": say.tokens, "output_tokens": 5, "total_tokens": say.tokens + 5}
    whole = head | {"status": "completed", "output": items, "usage": usage}
    events = [{"type": "response.created", "response": head | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        events.append({"type": "response.output_item.added", "output_index": index, "item": item})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    return whole, [*events, {"type": "response.completed", "response": whole}]
