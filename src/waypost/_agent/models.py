"""The three providers, through their official SDKs, as one streaming call."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from waypost._base.errors import UsageError, WaypostError, describe
from waypost._base.secrets import SHORTEST_PROVIDER_KEY, Secrets
from waypost._dialects import DIALECTS, plain
from waypost._dialects.complaints import RequestRefused, complaint_of

Json = dict[str, Any]
ANTHROPIC_REPLY_TOKENS = 16384  # its API has no default


class Transient(Exception):
    """Worth asking again, after at least `after` seconds."""

    def __init__(self, reason: str, after: float = 0.0, *, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.after, self.timed_out = after, timed_out


@runtime_checkable
class Model(Protocol):
    name: str
    dialect: str

    def reply(self, request: Json, on_text: Callable[[str], None]) -> Json:
        """The provider's whole response. `on_text` is called often, with any new text, and may raise to stop."""


class Provider:
    def __init__(self, name: str, client: Any = None) -> None:
        self.dialect, _, self.model = name.partition(":")
        if self.dialect not in DIALECTS or not self.model.strip():
            raise UsageError(f"{name!r:.80} is not a model. Write PROVIDER:NAME, with one of {', '.join(DIALECTS)}.")
        if type(client).__name__.startswith("Async"):
            raise UsageError("Give the SDK's sync client: an Agent calls it from a thread, also under arun().")
        self.name, self._given, self._client = name, client, None
        self._lock = threading.Lock()
        keys = {f"client {field}": getattr(client, field, None) for field in ("api_key", "auth_token")}
        self.secrets = {n: key for n, key in keys.items() if isinstance(key, str) and len(key) >= SHORTEST_PROVIDER_KEY}

    @property
    def _key_variable(self) -> str:
        return "ANTHROPIC_API_KEY" if self.dialect == "anthropic" else "OPENAI_API_KEY"

    def check_key(self) -> None:
        names = [self._key_variable, *["ANTHROPIC_AUTH_TOKEN"] * (self.dialect == "anthropic")]
        if self._given is None and not any(os.environ.get(name) for name in names):
            raise WaypostError(
                f"{self._key_variable} is not set. Set it to your key, or to any word for a local server."
            )

    def _connect(self) -> Any:
        with self._lock:
            if self._client is None:
                self.check_key()
                # A key that is read from a file with CRLF ends in a return, which no header may hold.
                client, key = self._given, os.environ.get(self._key_variable, "").strip() or None
                if client is None and self.dialect == "anthropic":
                    import anthropic

                    client = anthropic.Anthropic(api_key=key)
                elif client is None:
                    import openai

                    client = openai.OpenAI(api_key=key)
                self._client = client.with_options(max_retries=0)  # the agent retries, since a stream can break too
            return self._client

    def reply(self, request: Json, on_text: Callable[[str], None]) -> Json:
        try:
            client = self._connect()
        except WaypostError:
            raise
        except Exception as error:
            raise WaypostError(f"Cannot set up {self.name}: {self._say(error)}. Check its variables.") from None
        ask = {"anthropic": _anthropic, "openai": _chat, "openai-responses": _responses}[self.dialect]
        try:
            return ask(client, {"model": self.model, **request}, on_text)
        except (Transient, WaypostError):
            raise
        except Exception as error:
            raise self._classify(error) from error

    def _say(self, error: BaseException) -> str:
        """The SDKs say only "Connection error.", and keep the reason in its cause."""
        said = [describe(e, Secrets(self.secrets).hide).rstrip(".") for e in (error, error.__cause__) if e]
        return f"{', from '.join(said if 'Connection' in type(error).__name__ else said[:1]):.600}"

    def _classify(self, error: Exception) -> Exception:
        said, status = self._say(error), getattr(error, "status_code", None)
        complaint = complaint_of(error)
        if complaint and complaint.kind in ("too_long", "too_large"):
            return RequestRefused(f"{self.name} refused the prompt as too long: {said}", complaint)
        if complaint:
            return RequestRefused(f"{self.name} refused the request: {said}. Put that right, then resume.", complaint)
        if status in (401, 403):
            return WaypostError(f"{self.name} refused the key: {said}. Check {self._key_variable}, then resume.")
        out_of_credit = "insufficient_quota" in said
        if (
            out_of_credit
            or isinstance(error, TypeError)
            or (status and 400 <= status < 500 and status not in (408, 409, 429))
        ):
            return WaypostError(f"{self.name} refused the request: {said}. Put that right, then resume.")
        header = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "")
        after = float(header) if re.fullmatch(r"\d+(\.\d+)?", header) else 0.0
        return Transient(said, after, timed_out="Timeout" in type(error).__name__)


def _anthropic(client: Any, request: Json, on_text: Callable[[str], None]) -> Json:
    defaults = {"max_tokens": ANTHROPIC_REPLY_TOKENS, "cache_control": {"type": "ephemeral"}}
    request = {name: value for name, value in (defaults | request).items() if value is not None}
    with client.messages.stream(**request) as stream:
        for event in stream:
            on_text(event.text if event.type == "text" else "")
            if event.type == "message_stop":
                return plain(event.message)  # type: ignore[no-any-return]
    raise Transient("the stream ended before the reply did")


def _chat(client: Any, request: Json, on_text: Callable[[str], None]) -> Json:
    message: Json = {"role": "assistant", "content": None}
    calls: list[Json] = []
    slots: dict[Any, Json] = {}
    response: Json = {"object": "chat.completion"}
    ending = None
    with client.chat.completions.create(**{"stream_options": {"include_usage": True}} | request, stream=True) as stream:
        for chunk in map(plain, stream):
            response |= {name: chunk[name] for name in ("model", "usage") if chunk.get(name)}
            choice = (chunk.get("choices") or [{}])[0]
            delta, ending = choice.get("delta") or {}, choice.get("finish_reason") or ending
            for part in delta.pop("tool_calls", None) or []:
                index = part.pop("index", None)
                # Some compatible servers give every call the same index, or none; a new id is a new call.
                if index not in slots or (part.get("id") and slots[index].get("id") not in (None, part["id"])):
                    calls.append({"type": "function"})
                    slots[index] = calls[-1]
                _accumulate(slots[index], part)
            _accumulate(message, delta)
            on_text(delta["content"] if isinstance(delta.get("content"), str) else "")
    if ending is None:
        raise Transient("the stream ended before the reply did")
    if calls:
        message["tool_calls"] = calls
    return response | {"choices": [{"index": 0, "message": message, "finish_reason": ending}]}


def _accumulate(whole: Json, delta: Json) -> None:
    """Unknown fields are kept too: compatible servers put reasoning and signatures in them."""
    for name, part in delta.items():
        so_far = whole.get(name)
        if part is None or (name in ("role", "id", "type", "name") and (so_far == part or not part)):
            continue
        if isinstance(part, dict) and isinstance(so_far, dict):
            _accumulate(so_far, part)
        elif isinstance(part, str | list) and isinstance(so_far, type(part)) and name not in ("role", "type"):
            whole[name] = so_far + part  # type: ignore[operator]
        else:
            whole[name] = part


def _responses(client: Any, request: Json, on_text: Callable[[str], None]) -> Json:
    # The journal is the only state, so reasoning has to come back with the reply.
    defaults = {"store": False, "include": ["reasoning.encrypted_content"]}
    # The API's reference says to send back the items of these events: the last event's sealed reasoning differs.
    done: list[Json] = []
    with client.responses.create(**defaults | request, stream=True) as stream:
        for event in stream:
            on_text(event.delta if event.type == "response.output_text.delta" else "")
            if event.type == "response.output_item.done":
                done.append(plain(event.item))
            if event.type in ("response.completed", "response.incomplete"):
                response: Json = {"object": "response", **plain(event.response)}
                by_id = {item["id"]: item for item in done if item.get("id")}
                return response | {"output": [by_id.get(i.get("id"), i) for i in response.get("output") or done]}
            if event.type in ("response.failed", "error"):
                raise RuntimeError(plain(event.response.error if event.type == "response.failed" else event))
    raise Transient("the stream ended before the reply did")


def reply_limit(dialect: str, tokens: int) -> Json:
    names = {"anthropic": "max_tokens", "openai": "max_completion_tokens", "openai-responses": "max_output_tokens"}
    return {names[dialect]: tokens}
