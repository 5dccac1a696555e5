"""Whole responses in each dialect, and a model that gives them in turn."""

import json
import os
import struct
import zlib

DIALECTS = ["anthropic", "openai", "openai-responses"]
PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"


def png(side=8):
    """A valid image of noise, which no compression shrinks."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + os.urandom(side) for _ in range(side))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def response(dialect, text="", calls=(), *, stop=None, model="m", tokens=(100, 10), usage=None):
    """`calls` are pairs of a name and arguments. `stop` is the provider's own word, if not the usual one."""
    named = [(f"call_{os.urandom(4).hex()}", name, args) for name, args in calls]
    if dialect == "anthropic":
        blocks = [{"type": "text", "text": text}] if text else []
        blocks += [{"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in named]
        body = {"type": "message", "role": "assistant", "content": blocks}
        body["stop_reason"] = stop or ("tool_use" if calls else "end_turn")
    elif dialect == "openai":
        message = {"role": "assistant", "content": text or None}
        for id, name, args in named:
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
            message.setdefault("tool_calls", []).append(call)
        body = {"choices": [{"message": message, "finish_reason": stop or ("tool_calls" if calls else "stop")}]}
    else:
        said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        items = [said] if text else []
        for id, name, args in named:
            items.append({"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(args)})
        body = {"object": "response", "output": items, "status": "incomplete" if stop else "completed"}
        body["incomplete_details"] = {"reason": stop} if stop else None
    names = ("prompt_tokens", "completion_tokens") if dialect == "openai" else ("input_tokens", "output_tokens")
    return body | {"model": model, "usage": dict(zip(names, tokens, strict=True)) | (usage or {})}


def history(request):
    return request["input"] if "input" in request else request["messages"]


class Canned:
    """Each reply is a response, an exception to raise, or a function of the request. The last one repeats."""

    def __init__(self, dialect, *replies, model="m"):
        self.dialect = dialect
        self.name = f"{dialect}:{model}"
        self.replies = list(replies)
        self.requests = []

    def reply(self, request, on_text):
        self.requests.append(request)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, Exception):
            raise reply
        return reply(request) if callable(reply) else reply
