"""Pydantic AI: a capability that journals replies and results, and replays them when the run is started again."""

from waypost.integrations.pydantic_ai._capability import WaypostCapability

__all__ = ["WaypostCapability"]
