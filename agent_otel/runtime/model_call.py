"""One model's try at a step, as the run accounts for it: budget, cost and its `chat` span."""

import asyncio
import time
from typing import Self
from zlib import crc32

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Message, Text, ToolResult
from agent_otel.core.model import ModelRequest
from agent_otel.core.records import Prefix
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import NO_USAGE, Usage, believable
from agent_otel.runtime.deltas import Feed
from agent_otel.runtime.run import Run
from agent_otel.runtime.watch.chat import ChatSpan, Target
from agent_otel.telemetry.cost import cost_of, has_price

_CACHE_SECONDS = 300


class ModelCall:
    def __init__(
        self, run: Run, target: Target, request: ModelRequest, feed: Feed | None = None
    ) -> None:
        self._run = run
        self._target = target
        self._request = request
        self.feed = feed
        self._usage = NO_USAGE
        self._cost: float | None = None
        self.in_flight = True
        """A request is under way, so the provider may bill for it whatever happens."""
        self.response: ModelResponse | None = None

    def bill(
        self, usage: Usage, model: str | None = None, tier: str | None = None, cut_off: bool = False
    ) -> None:
        """Count one request. Each is priced alone, since prices depend on a request's size."""
        target, usage = self._target, believable(usage)
        cost = cost_of(target.seller, target.model, usage, target.info.price, model, tier)
        self._usage = usage if self._usage is NO_USAGE else self._usage + usage
        if cost is not None:
            self._cost = (self._cost or 0.0) + cost
        self._run.ledger.add(usage, cost, cut_off=cut_off)
        self.in_flight = False

    def __enter__(self) -> Self:
        run, target = self._run, self._target
        run.ledger.check(model_call=True)
        self.prefix = _prefix(self._request)
        self.watched = ChatSpan(run.watcher, target, self._request, self._cache_break())
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        feed, response = self.feed, self.response
        if feed:
            feed.task = None
        if self.in_flight and response:
            self.bill(response.usage, response.model, response.service_tier)
        elif self.in_flight and isinstance(error, (asyncio.CancelledError, GeneratorExit)):
            self.bill(feed.reported if feed else NO_USAGE, cut_off=True)
        seen = None
        if feed and error and not isinstance(error, Exception) and feed.pieces:
            seen = Message.assistant("".join(feed.pieces))
        answer, chunks = response if error is None else None, feed.times if feed else ()
        self.watched.end(answer, error, self._usage, self._cost, chunks, seen)

    def _cache_break(self) -> str | None:
        """What has changed ahead of the new messages since the conversation's last answer."""
        last, watcher = self._run.journal.state.answered, self._run.watcher
        if last is None or last.prefix is None or watcher.compacting:
            return None
        before, now, messages = last.prefix, self.prefix, self._request.messages
        if now.time - before.time > _CACHE_SECONDS:  # There was no cache left to break.
            return None
        if last.model != self._target.model or last.provider != self._target.provider:
            return "model"
        if before.tools != now.tools:
            return "tools"
        if before.instructions != now.instructions:
            return "instructions"
        start = messages[: before.length]
        if len(watcher.last_sent) == before.length:
            return None if start == watcher.last_sent else "history"
        is_same = len(start) == before.length and _ends_crc(start) == before.first_and_last
        return None if is_same else "history"


def check_price(run: Run, target: Target) -> None:
    """Call it before the `chat` span starts, so that loading the list is not the model's time."""
    if not has_price(target.seller, target.model, target.info.price) and run.ledger.needs_prices():
        raise ConfigurationError(
            f"A cost budget needs a price, and none is known for {target.provider}:{target.model}. "
            "Give the model price=Price(...), or install agent-otel's `cost` extra."
        )


def _prefix(request: ModelRequest) -> Prefix:
    messages, tools = request.messages, request.tools
    if (tools_crc := tools.cache.get(Prefix)) is None:
        seen = [(tool.name, tool.description, tool.parameters) for tool in tools.loaded]
        hosted = [tool.definitions for tool in tools.hosted]
        tools_crc = tools.cache[Prefix] = crc32(codec.encode([seen, [*tools.deferred], hosted]))
    instructions = crc32((request.instructions or "").encode("utf-8", "replace"))
    return Prefix(instructions, tools_crc, len(messages), _ends_crc(messages), int(time.time()))


def _ends_crc(messages: tuple[Message, ...]) -> int:
    ends = _gist(messages[0]) + _gist(messages[-1]) if messages else ""
    return crc32(ends.encode("utf-8", "replace"))


def _gist(message: Message) -> str:
    for part in message.parts:
        if type(part) is Text:
            return part.text[:500]
        if type(part) is ToolResult:
            return part.content[:500]
    return message.role
