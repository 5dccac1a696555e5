"""The door to the parts of `Agent` that users' programs must not rely on. A fleet's workers need them."""

from __future__ import annotations

from collections.abc import Callable, Generator

from waypost._agent.agent import Agent, AgentOptions
from waypost._agent.events import Event
from waypost._runs.api.run import Run
from waypost._runs.api.store import Store


def events_of(
    agent: Agent, id: str, options: AgentOptions, on_open: Callable[[Run], None]
) -> Generator[Event, None, None]:
    """As `Agent.stream`, but waiting and pausing are raised, and `on_open` gets the run."""
    return agent._events(id, options, on_open)


def offer_store(agent: Agent, store: Store) -> Store:
    """Give the agent this store if it was given none. Returns the one that it will use."""
    agent._given_store = agent._given_store or store
    return agent._store
