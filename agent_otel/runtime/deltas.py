"""Streams a run's answers. What it has sent, less what it has taken back, is always true."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import msgspec

from agent_otel.core import codec, events
from agent_otel.core.messages import ToolCall
from agent_otel.core.model import Deltas
from agent_otel.core.usage import NO_USAGE, Usage
from agent_otel.runtime.concurrency.channel import Channel

_READ_EVERY_PIECE = 1000
"""Up to this many characters, each piece of a typed answer gives a `PartialOutput`."""


class Outlet(msgspec.Struct, frozen=True):
    """A stream that gets a run's deltas, and the id under which it does."""

    channel: Channel
    invocation_id: str


class AnswerStream:
    """A streamed run's `Deltas`. It holds what the current answer sent."""

    def __init__(self, outlets: Sequence[Outlet]) -> None:
        self.outlets = outlets
        self.pieces: list[str] = []
        self._calls: dict[str, list[str]] = {}
        self.begin()

    def begin(self, *, hold: bool = False, partial: Callable[[str], Any] | None = None) -> None:
        """Let what was sent stand. With `hold`, the next answer's text waits for `settle`."""
        self.pieces, self._calls = [], {}
        self._hold, self._partial = hold, partial
        self._length = self._read_at = 0
        self._value: Any = None

    @property
    def shown(self) -> str:
        return "".join(self.pieces)

    # What a model reports.

    def text(self, text: str, /) -> None:
        if self._hold or not text:
            return
        self.pieces.append(text)
        for outlet in self.outlets:
            outlet.channel.put(events.TextDelta(outlet.invocation_id, text))
        if self._partial:
            self._length += len(text)
            # A long answer is read again only when it has grown by 5%, which keeps the cost linear.
            if self._length <= _READ_EVERY_PIECE or self._length >= self._read_at * 1.05:
                self._send_partial()

    def reasoning(self, text: str, /) -> None:
        if text:
            self._send(events.ReasoningDelta, text)

    def tool_call(self, call_id: str, name: str, text: str, /) -> None:
        if text or call_id not in self._calls:
            self._calls.setdefault(call_id, []).append(text)
            self._send(events.ToolCallDelta, call_id, name, text)

    def usage(self, usage: Usage, /) -> None:
        """Readers are not told. The request's `Feed` has kept it."""

    # What the run decides.

    def retract(self, keep: int = 0) -> None:
        """Take back the calls, and all but the first `keep` pieces of text."""
        if len(self.pieces) > keep:
            self._send(events.TextRetracted, "".join(self.pieces[keep:]))
            del self.pieces[keep:]
            self._length = self._read_at = 0
            self._value = None
        while self._calls:
            self._send(events.ToolCallRetracted, self._calls.popitem()[0])

    def settle(self, text: str, calls: Sequence[ToolCall] = ()) -> None:
        """Make the stream say this answer, whatever was sent: middleware may have changed it."""
        sent, self._calls = self._calls, {}
        text, shown = codec.clean(text), self.shown
        if text.startswith(shown):
            text = text[len(shown) :]
        else:
            self.retract()
        self._hold = False
        self.text(text)
        self._send_partial()
        right = {call.id for call in calls if _says("".join(sent.get(call.id, ())), call)}
        for call_id in sent.keys() - right:
            if any(sent[call_id]) or all(call.id != call_id for call in calls):
                self._send(events.ToolCallRetracted, call_id)
        for call in calls:
            if call.id not in right:
                whole = call.malformed or codec.encode(call.arguments).decode()
                self._send(events.ToolCallDelta, call.id, call.name, whole)

    def _send(self, kind: Callable[..., events.Event], *fields: Any) -> None:
        for outlet in self.outlets:
            outlet.channel.put(kind(outlet.invocation_id, *fields))

    def _send_partial(self) -> None:
        if self._partial and self._length > self._read_at:
            self._read_at = self._length
            value = self._partial(self.shown)
            if value is not None and value != self._value:
                self._value = value
                self._send(events.PartialOutput, value)


class Lease(msgspec.Struct, eq=False):
    """The stream as middleware gets it, for one answer. What that leaves going reaches nobody."""

    stream: AnswerStream | None
    """None once the answer has come."""
    feeds: list[Feed] = []

    def retract(self, own: Feed | None, keep: int = 0) -> None:
        """Take text back for one request, unless it may be that of another which goes on."""
        if self.stream and not any(feed.goes_on for feed in self.feeds if feed is not own):
            self.stream.retract(keep)

    def end(self) -> None:
        self.stream, self.feeds = None, []

    def text(self, text: str, /) -> None:
        if self.stream:
            self.stream.text(text)

    def reasoning(self, text: str, /) -> None:
        if self.stream:
            self.stream.reasoning(text)

    def tool_call(self, call_id: str, name: str, text: str, /) -> None:
        if self.stream:
            self.stream.tool_call(call_id, name, text)

    def usage(self, usage: Usage, /) -> None: ...


class Feed:
    """One request's `Deltas`. It passes them on, and keeps what its span will need."""

    def __init__(self, deltas: Deltas) -> None:
        self._deltas = deltas
        self.pieces: list[str] = []
        self.times: list[float] = []
        self.reported = NO_USAGE
        self.task = asyncio.current_task()
        """None once the request has ended."""

    @property
    def goes_on(self) -> bool:
        return self.task is not None and not self.task.cancelling()

    def text(self, text: str, /) -> None:
        if text:
            self.times.append(perf_counter())
            self.pieces.append(text)
            self._deltas.text(text)

    def reasoning(self, text: str, /) -> None:
        if text:
            self.times.append(perf_counter())
            self._deltas.reasoning(text)

    def tool_call(self, call_id: str, name: str, text: str, /) -> None:
        self.times.append(perf_counter())
        self._deltas.tool_call(call_id, name, text)

    def usage(self, usage: Usage, /) -> None:
        self.reported = usage
        self._deltas.usage(usage)


def _says(text: str, call: ToolCall) -> bool:
    if call.malformed is not None:
        return text == call.malformed
    with contextlib.suppress(ValueError, RecursionError):
        return bool(codec.decode(text) == call.arguments)
    return False
