"""A stand-in for a model, which needs no key and no network."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from waypost._agent.instructions import DEFAULT_PROMPT
from waypost._dialects import is_from_model, results_in, text_of


class Reply(Struct, frozen=True):
    """What a scripted model sends back.

    Attributes:
        text: What it says.
        calls: The tools that it calls: each a name and its arguments.
    """

    text: str = ""
    calls: Sequence[tuple[str, dict[str, Any]]] = ()


class Prompt(Struct, frozen=True):
    """What the model was sent, less waypost's default system prompt.

    Attributes:
        messages: The context, in the model's dialect.
        tools: The names of the tools on offer.
    """

    messages: list[Any]
    tools: list[str]

    @property
    def turn(self) -> int:
        """How many replies the context holds."""
        return sum(map(is_from_model, self.messages))

    @property
    def results(self) -> list[str]:
        """The tool results in the context, oldest first."""
        return [text for message in self.messages for _, text in results_in(message)]

    @property
    def text(self) -> str:
        """The context's words and tool results together."""
        texts = []
        for message in self.messages:
            texts.append(text_of(message))
            texts.extend(dict(results_in(message)).values())
        return "\n".join(filter(None, texts))


def _without_default_prompt(messages: list[Any]) -> list[Any]:
    """Scripts go by a message's place and words, so they are not shown wording that a release may change."""
    if not messages or messages[0].get("role") != "system" or not text_of(messages[0]).startswith(DEFAULT_PROMPT):
        return messages
    rest = text_of(messages[0]).removeprefix(DEFAULT_PROMPT).lstrip()
    return [messages[0] | {"content": rest}, *messages[1:]] if rest else messages[1:]


class ScriptedModel:
    """For `Agent(ScriptedModel(script))`. The script is a function of the prompt, or a list of replies by turn.

    It keeps no state of its own, so like a real model it carries on only if its context was restored.
    """

    name = "openai:scripted"
    dialect = "openai"

    def __init__(self, script: Callable[[Prompt], Reply | str] | Sequence[Reply | str]) -> None:
        self._script = script

    def _scripted(self, prompt: Prompt) -> Reply | str:
        if callable(self._script):
            return self._script(prompt)
        if prompt.turn < len(self._script):
            return self._script[prompt.turn]
        return "Done."

    def reply(self, request: dict[str, Any], on_text: Callable[[str], None] = lambda text: None) -> dict[str, Any]:
        """Answer a Chat Completions `request` with a response in that form. `on_text` gets the reply's words."""
        tools = [tool["function"]["name"] for tool in request.get("tools", [])]
        prompt = Prompt(_without_default_prompt(request["messages"]), tools)
        reply = self._scripted(prompt)
        if isinstance(reply, str):
            reply = Reply(reply)
        on_text(reply.text)
        message: dict[str, Any] = {"role": "assistant", "content": reply.text or None}
        for name, arguments in reply.calls:
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"call_{os.urandom(6).hex()}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        usage = {"prompt_tokens": len(repr(request)) // 4, "completion_tokens": len(repr(message)) // 4}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}
        return {"object": "chat.completion", "model": "scripted", "choices": [choice], "usage": usage}
