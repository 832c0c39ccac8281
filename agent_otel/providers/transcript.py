"""Encodes each message of a run, and each tool list, only once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import filterfalse

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.memos import is_memo, memos
from agent_otel.core.messages import Message, Opaque
from agent_otel.core.model import ModelRequest, Toolset
from agent_otel.providers.attachments import Attachments
from agent_otel.providers.formats import caching
from agent_otel.providers.formats.base import Encoded, Format, ToolList
from agent_otel.providers.history import Translator


def encode(wire: Format, request: ModelRequest, *, marks: bool) -> Encoded:
    """The request's history and tools. What the run's earlier requests had is not encoded again."""
    messages, tools = wire.history(request), request.tools
    transcript: _Transcript | None = request.cache.get(wire)
    if transcript is None or not transcript.leads_to(messages, tools):
        transcript = _Transcript(wire, tools)
    request.cache.pop(wire, None)  # If encoding fails halfway, the next request starts afresh.
    transcript.extend_to(messages, tools)
    if transcript.attachments.too_old > transcript.attachments.left_out:
        transcript = _Transcript(wire, tools, files_left_out=transcript.attachments.too_old)
        transcript.extend_to(messages, tools)
    request.cache[wire] = transcript
    transcript.encoded.tools = _tool_list(wire, tools, marks)
    return transcript.encoded


def with_instruction(wire: Format, encoded: Encoded, text: str) -> Encoded:
    """A copy that ends with these words of ours, as the user's."""
    if encoded.items and encoded.items[-1].get("role") in ("assistant", "model"):
        return encoded  # A paused turn, which has had them.
    longer = attrs.evolve(encoded, items=[*encoded.items], raw_items=[*encoded.raw_items])
    _add_message(wire, longer, Message.user(text))
    return longer


def _tool_list(wire: Format, tools: Toolset, marks: bool) -> ToolList:
    marks = marks and not wire.own_marks
    key = (wire.name, wire.facts, marks)
    listed: ToolList | None
    if (listed := tools.cache.get(key)) is None:
        entries = wire.encode_tools(tools)
        data = codec.encode(entries)
        count = sum(map(caching.is_marked, entries))
        if marks and not count and len(data) >= caching.SHORTEST_PREFIX_BYTES:
            data, count = codec.encode(wire.mark_tools(entries)), 1
        listed = tools.cache[key] = ToolList(msgspec.Raw(data) if entries else None, count)
    return listed


def _as_it_was_asked(wire: Format, messages: Sequence[Message]) -> Iterator[Message]:
    """The history with each instruction of ours in its place, before the reply that it led to."""
    for message in messages:
        if message.source == wire.source:
            if Opaque in map(type, message.parts) and (said := memos(message).get("instruction")):
                yield Message.user(said)
            if not wire.facts.replays_reasoning:
                message = attrs.evolve(message, source=None)
        yield message


def _add_message(wire: Format, encoded: Encoded, message: Message) -> None:
    items, raw_items = encoded.items, encoded.raw_items
    for item in wire.encode_message(message, encoded):
        if not items and wire.opening and item["role"] != "user":
            items.append(wire.opening)
        if items and (joined := wire.join(items[-1], item)):
            del raw_items[len(items) - 1 :]
            items[-1:] = joined
        else:
            items.append(item)
    raw_items += map(msgspec.Raw, map(codec.encode, items[len(raw_items) :]))


class _Transcript:
    """One run's history as one model gets it."""

    def __init__(self, wire: Format, tools: Toolset, files_left_out: int = 0) -> None:
        self._wire = wire
        self.attachments = Attachments(wire.file_limits, files_left_out)
        self._translator = Translator(wire, tools, self.attachments)
        self._seen: tuple[Message, ...] = ()
        self.encoded = Encoded(tools)

    def leads_to(self, messages: tuple[Message, ...], tools: Toolset) -> bool:
        deferred = self.encoded.toolset.deferred
        same_tools = tools.deferred is deferred or tools.deferred == deferred
        return (
            same_tools and self._translator.can_go_on and messages[: len(self._seen)] == self._seen
        )

    def extend_to(self, messages: tuple[Message, ...], tools: Toolset) -> None:
        wire, encoded = self._wire, self.encoded
        encoded.toolset = tools
        new = list(_as_it_was_asked(wire, messages[len(self._seen) :]))
        for message in self._translator.translate(new):
            if message.source is not None:
                encoded.answered = len(encoded.items)
                if Opaque in map(type, message.parts):
                    message = attrs.evolve(message, parts=filterfalse(is_memo, message.parts))
            _add_message(wire, encoded, message)
        self._seen = messages
