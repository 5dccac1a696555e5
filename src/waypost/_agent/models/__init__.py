"""The three providers' APIs, through their official SDKs, as one streaming call."""

from waypost._agent.models.anthropic import ANTHROPIC_REPLY_TOKENS
from waypost._agent.models.base import Json, Model, Transient
from waypost._agent.models.provider import Provider

__all__ = ["ANTHROPIC_REPLY_TOKENS", "Json", "Model", "Provider", "Transient"]
