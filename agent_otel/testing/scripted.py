"""A model that answers from a script."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from agent_otel.core import codec
from agent_otel.core.messages import (
    HOSTED_SEARCH,
    HostedCall,
    HostedResult,
    Message,
    Part,
    ToolCall,
)
from agent_otel.core.model import ModelRequest, Price
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage
from agent_otel.testing.script import Entries, Reply, Script, Search, size, stream, tokens

if TYPE_CHECKING:
    from agent_otel.testing.replay.model import Replay

_ids = itertools.count(1)


class ScriptedModel:
    """Answers each request with the next entry of `script`, and keeps it in `requests`.

    An entry is text, a `call()`, a `search()`, a list of those, a `reply()`, a `ModelResponse`,
    an exception to raise, or a function of the request that gives one of these. Such a
    function, sync or async, can also be the whole script.
    """

    def __init__(
        self,
        script: Entries,
        *,
        model: str = "scripted",
        provider: str = "scripted",
        price: Price | None = None,
        supports_tool_search: bool = True,
    ) -> None:
        self.model = model
        self.provider = provider
        self.price = price
        self.supports_tool_search = supports_tool_search
        self.requests: list[ModelRequest] = []
        self._script = Script(script, repr(self))

    @staticmethod
    def from_trace(
        path: str | os.PathLike[str], *, run: str | None = None, strict: bool = True
    ) -> Replay:
        """The model's side of a run and its sub-agents, from an exported trace that has content.

        `run` chooses among several runs, by invocation id, trace id or agent name.
        With `strict=False`, the answers are played in order whatever the run sends.
        """
        from agent_otel.testing.replay.model import Replay

        return Replay(path, run, strict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    @property
    def remaining(self) -> int:
        """How many entries have not been played."""
        return len(self._script)

    async def complete(self, request: ModelRequest, /) -> ModelResponse:
        self.requests.append(request)
        search = request.tools.search
        answer = await self._script.play(request, search is not None and search.mode == "hosted")
        response = answer.response or self._response(answer, request)
        await stream(response.message.parts, request.deltas)
        if answer.error is not None:
            raise answer.error
        return response

    def _response(self, answer: Reply, request: ModelRequest) -> ModelResponse:
        usage = answer.usage or Usage(tokens(_input_size(request)), tokens(size(answer.parts)))
        message = Message("assistant", _parts(answer))
        return ModelResponse(message, usage, answer.finish, model=self.model)


def _parts(answer: Reply) -> Iterator[Part]:
    for part in answer.parts:
        if isinstance(part, Search):
            search_id = f"search_{next(_ids)}"
            yield HostedCall(search_id, HOSTED_SEARCH, {"query": part.query})
            yield HostedResult(search_id, tools_found=part.found)
        elif isinstance(part, ToolCall):
            # Through JSON, as from a real model, so that no run can change the script.
            arguments = codec.decode(codec.encode(part.arguments))
            yield attrs.evolve(part, id=part.id or f"call_{next(_ids)}", arguments=arguments)
        else:
            yield part


def _input_size(request: ModelRequest) -> int:
    """The request's characters. A run's earlier messages are not measured again."""
    messages, tools = request.messages, request.tools
    measured, total = request.cache.get(_input_size, ((), 0))
    if messages[: len(measured)] != measured:  # The history was rewritten.
        measured, total = (), 0
    total += sum(size(message.parts) for message in messages[len(measured) :])
    request.cache[_input_size] = (messages, total)
    if _input_size not in tools.cache:
        definitions = [(tool.name, tool.description, tool.parameters) for tool in tools.loaded]
        tools.cache[_input_size] = len(codec.encode(definitions))
    return int(total + tools.cache[_input_size] + len(request.instructions or ""))
