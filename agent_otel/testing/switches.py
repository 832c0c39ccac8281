"""Redirect or forbid the requests of agents that are already built."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from agent_otel.core import hooks
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.model import Model
from agent_otel.providers.http.clients import is_mock

if TYPE_CHECKING:
    from agent_otel.agent import Agent

fake_urls: set[str] = set()
"""Where a `FakeProvider` is serving."""

_swaps: dict[object, tuple[str | None, Any]] = {}
"""For each open swap, oldest first: an agent's name, or None for all, and the chain."""


@contextlib.contextmanager
def swap_model(
    model: Model | Sequence[Model], *, agent: Agent[Any] | str | None = None
) -> Iterator[None]:
    """Make every agent use `model` (or a chain), or only those with the name of `agent`.

    It holds in all threads. Swaps nest, and one for a name beats one for every agent.
    """
    chain = tuple(model) if isinstance(model, (list, tuple)) else (model,)
    if not chain or not all(hasattr(link, "complete") for link in chain):
        raise ConfigurationError("swap_model takes a model object, such as ScriptedModel([...]).")
    key = object()
    _swaps[key] = agent if agent is None or isinstance(agent, str) else agent.name, chain
    hooks.models = _swapped
    try:
        yield
    finally:
        del _swaps[key]
        if not _swaps:
            hooks.models = None


def _swapped(agent: str, _: Sequence[Model]) -> Sequence[Model] | None:
    chains = dict(_swaps.values())
    return chains.get(agent) or chains.get(None)


@contextlib.contextmanager
def block_requests() -> Iterator[None]:
    """Fail any request to a provider, in all threads. Fakes and `MockTransport` still answer."""
    previous, hooks.before_request = hooks.before_request, _refuse
    try:
        yield
    finally:
        hooks.before_request = previous


def _refuse(model: Model) -> None:
    client = getattr(model, "http_client", None)
    mocked = client and is_mock(client() if callable(client) else client)
    origin = "/".join(getattr(model, "base_url", "").split("/")[:3])
    if mocked or origin in fake_urls:
        return
    raise AssertionError(
        f"block_requests() stopped a real request to {model.provider}:{model.model}. "
        "Give the agent a ScriptedModel, or use swap_model()."
    )
