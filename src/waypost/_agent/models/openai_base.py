"""What OpenAI's two APIs share: the SDK, its key and its address."""

from __future__ import annotations

from types import ModuleType
from typing import Any


class OpenAIClient:
    key_variables: tuple[str, ...] = ("OPENAI_API_KEY",)
    base_url_variable = "OPENAI_BASE_URL"
    silence_seconds = 600.0  # nothing need arrive while a model reasons, or while a local server reads the prompt

    def sdk(self) -> ModuleType:
        import openai

        return openai

    def connect(self, key: str | None) -> Any:
        return self.sdk().OpenAI(api_key=key)
