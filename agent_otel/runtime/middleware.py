"""Code that wraps a run or a model call."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Prompt
from agent_otel.core.model import Model, ModelRequest
from agent_otel.core.results import ModelResponse, RunResult
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.run import Run
from agent_otel.schema.output import OutputSchema

_Converse = Callable[[Prompt | None], Awaitable[RunResult[Any]]]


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


def overridden(middleware: Sequence[Middleware], method: str) -> tuple[Callable[..., Any], ...]:
    methods = [getattr(layer, method) for layer in middleware]
    plain = getattr(Middleware, method)
    return tuple(each for each in methods if getattr(each, "__func__", None) is not plain)


async def through[Out](
    layer: Callable[..., Awaitable[Out]], returns: type[Out], inner: object, *arguments: object
) -> Out:
    """Call one layer with `arguments` and the next, and check what it returns."""
    value = await layer(*arguments, inner)
    if not isinstance(value, returns):
        raise ConfigurationError(
            f"{layer.__qualname__} returned {type(value).__name__}: "
            f"return a {returns.__name__}, such as the one from `await call_next(...)`."
        )
    return value


def guarded(inner: _Converse, guards: Sequence[Callable[..., Any]], run: Run) -> _Converse:
    """`inner` inside `around_run` methods. What one masks, the next sees in neither field."""
    for guard in reversed(guards):
        inner = functools.partial(_guard, guard, run, inner)
    return inner


async def _guard(
    guard: Callable[..., Any], run: Run, inner: _Converse, prompt: Prompt | None
) -> RunResult[Any]:
    given = None

    async def call_next(prompt: Prompt | None) -> RunResult[Any]:
        nonlocal given
        given = await inner(prompt)
        return given

    result = await through(guard, RunResult, call_next, RunContext(run), prompt)
    if given is None or result is given or (text := _replacement(given, result)) is None:
        return result
    output = _reread(run, text, given.output) if result.output is given.output else result.output
    return attrs.evolve(result, text=text, output=output)


def _replacement(given: RunResult[Any], result: RunResult[Any]) -> str | None:
    """The answer that middleware put in the model's place, by whichever field it changed."""
    if result.text != given.text:
        return result.text
    if result.output is not given.output and result.output != given.output:
        output = result.output
        return output if isinstance(output, str) else codec.encode(output).decode()
    if result._messages is not given._messages:
        said = _last_said(result)
        return None if said == _last_said(given) else said
    return None


def _last_said(result: RunResult[Any]) -> str | None:
    return next((m.text for m in reversed(result.messages) if m.role == "assistant"), None)


def _reread(run: Run, text: str, output: Any) -> Any:
    """The new text as output of the same type. The old output may hold what was masked."""
    schema = run.config.output
    if output is not None and (schema or not isinstance(output, str)):
        with contextlib.suppress(Exception):  # A tool may return anything.
            return (schema or OutputSchema(type(output))).parse(text)
    return None if schema else text
