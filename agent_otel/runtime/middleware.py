"""Code that wraps a run or a model call."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from agent_otel.messages import Prompt
from agent_otel.model import Model, ModelRequest
from agent_otel.results import ModelResponse, RunResult
from agent_otel.runtime.context import RunContext

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Middleware:
    """Override either method. The first in an agent's list is the outermost."""

    async def around_run(
        self,
        run: RunContext,
        prompt: Prompt | None,
        call_next: Callable[[Prompt | None], Awaitable[RunResult[Any]]],
    ) -> RunResult[Any]:
        return await call_next(prompt)

    async def around_model(
        self,
        run: RunContext,
        model: Model,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        """Called once for each model tried, outside its `chat` span and its retries."""
        return await call_next(request)


def wrapped(
    inner: Callable[[_In], Awaitable[_Out]],
    layers: Sequence[Callable[..., Awaitable[_Out]]],
    *leading: object,
) -> Callable[[_In], Awaitable[_Out]]:
    for layer in reversed(layers):
        inner = functools.partial(_through, layer, leading, inner)
    return inner


def _through(
    layer: Callable[..., Awaitable[_Out]], leading: tuple[object, ...], inner: object, value: object
) -> Awaitable[_Out]:
    return layer(*leading, value, inner)
