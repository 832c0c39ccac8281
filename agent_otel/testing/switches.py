"""Redirect or forbid the requests of agents that are already built."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import httpx

from agent_otel import hooks
from agent_otel.errors import ConfigurationError
from agent_otel.model import Model

if TYPE_CHECKING:
    from agent_otel.agent import Agent
    from agent_otel.runtime.plan import Plan

fake_urls: set[str] = set()

_swaps: list[tuple[str | None, tuple[Model, ...]]] = []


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
    swap: Any = (agent if agent is None or isinstance(agent, str) else agent.name, chain)
    previous, hooks.models = hooks.models, _swapped
    _swaps.append(swap)
    try:
        yield
    finally:
        _swaps.remove(swap)
        hooks.models = _swapped if _swaps else previous


def _swapped(plan: Plan) -> Sequence[Model] | None:
    chains = dict(_swaps)
    return chains.get(plan.name) or chains.get(None)


@contextlib.contextmanager
def block_requests() -> Iterator[None]:
    """Fail any request to a provider, in all threads. Fakes and `MockTransport` still answer."""
    previous, hooks.before_request = hooks.before_request, _refuse
    try:
        yield
    finally:
        hooks.before_request = previous


def _refuse(model: Model) -> None:
    transport = getattr(getattr(model, "http_client", None), "_transport", None)
    origin = "/".join(getattr(model, "base_url", "").split("/")[:3])
    if isinstance(transport, httpx.MockTransport) or origin in fake_urls:
        return
    raise AssertionError(
        f"block_requests() stopped a real request to {model.provider}:{model.model}. "
        "Give the agent a ScriptedModel, or use swap_model()."
    )
