"""The client of OpenAI's Responses API."""

from __future__ import annotations

from typing import Any

from waypost._agent.models.base import BrokenStream, Json, OnText, StreamError, open_stream, unstreamed_response
from waypost._agent.models.openai_base import OpenAIClient
from waypost._dialects import plain
from waypost._dialects.complaints import is_against_policy

_SEALED_REASONING = "reasoning.encrypted_content"
_LAST_EVENTS = {"response.completed": "completed", "response.incomplete": "incomplete", "response.failed": "failed"}


class ResponsesClient(OpenAIClient):
    def reply(self, client: Any, request: Json, on_text: OnText) -> Json:
        done: list[Json] = []
        with open_stream(client.responses.create, _stateless(request)) as stream:
            if whole := unstreamed_response(stream):
                return _unless_failed(whole)
            for event in map(plain, stream):
                kind = event.get("type")
                on_text(event["delta"] if kind == "response.output_text.delta" else "")
                if kind == "response.output_item.done":
                    done.append(event["item"])
                elif kind == "error":
                    raise StreamError(event)
                elif kind in _LAST_EVENTS:
                    response = {"object": "response", "status": _LAST_EVENTS[kind], **event["response"]}
                    return _unless_failed(response | {"output": _output(response.get("output") or [], done)})
        raise BrokenStream


def _stateless(request: Json) -> Json:
    """The journal is the only state, so reasoning has to come back with the reply."""
    options: Json = {"store": False, "include": [_SEALED_REASONING]} | request
    if options["include"] and _SEALED_REASONING not in options["include"]:
        options["include"] = [*options["include"], _SEALED_REASONING]
    return options


def _output(listed: list[Json], done: list[Json]) -> list[Json]:
    """The API's reference says to send back the items as each was done: the last event's sealed reasoning differs."""
    if len(listed) <= len(done):
        return done
    by_id = {(item["id"], item.get("call_id")): item for item in done if item.get("id")}
    return [by_id.get((item.get("id"), item.get("call_id")), item) for item in listed]


def _unless_failed(response: Json) -> Json:
    """A failure under a usage policy is the provider's answer. Any other is an error, which may pass."""
    if response.get("status") == "failed":
        error = StreamError(response.get("error") or "the response failed")
        if not is_against_policy(error):
            raise error
    return response
