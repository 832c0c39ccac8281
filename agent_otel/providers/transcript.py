"""Encodes each message of a run, and each tool list, only once."""

from collections.abc import Iterable
from itertools import filterfalse

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.memos import is_memo
from agent_otel.core.messages import Message, Opaque
from agent_otel.core.model import ModelRequest, Toolset
from agent_otel.providers.attachments import Attachments
from agent_otel.providers.formats import caching
from agent_otel.providers.formats.base import Encoded, Format, ToolList
from agent_otel.providers.history import Translator


def encode(wire: Format, request: ModelRequest, *, marks: bool) -> Encoded:
    """The request's history and tools. What the run's earlier requests had is not encoded again."""
    messages, tools = wire.history(request), request.tools
    # Taken out, so that if encoding fails halfway, the next request starts afresh.
    transcript: _Transcript | None = request.cache.pop(wire, None)
    if transcript is None or not transcript.extend_to(messages, tools, marks):
        transcript = _Transcript(wire, tools)
        transcript.extend_to(messages, tools, marks)
    if transcript.attachments.too_old > transcript.attachments.left_out:
        transcript = _Transcript(wire, tools, files_left_out=transcript.attachments.too_old)
        transcript.extend_to(messages, tools, marks)
    request.cache[wire] = transcript
    return transcript.encoded


def with_instruction(wire: Format, encoded: Encoded, text: str) -> Encoded:
    """A copy that ends with these words of ours, as the user's."""
    if encoded.items and encoded.items[-1].get("role") in ("assistant", "model"):
        return encoded  # A paused turn, which has had them.
    longer = attrs.evolve(encoded, items=[*encoded.items], raw_items=[*encoded.raw_items])
    _add_messages(wire, longer, [Message.user(text)])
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


def _add_messages(wire: Format, encoded: Encoded, messages: Iterable[Message]) -> None:
    items, raw_items = encoded.items, encoded.raw_items
    for message in messages:
        if message.source is not None:
            encoded.answered = len(items)
            if Opaque in map(type, message.parts):
                message = attrs.evolve(message, parts=filterfalse(is_memo, message.parts))
        for item in wire.encode_message(message, encoded):
            if not items and wire.opening and item["role"] != "user":
                items.append(wire.opening)
            if items and (joined := wire.join(items[-1], item)):
                del raw_items[len(items) - 1 :]
                items[-1:] = joined
            else:
                items.append(item)
    for item in items[len(raw_items) :]:
        raw_items.append(msgspec.Raw(codec.encode(item)))


class _Transcript:
    """One run's history as one model gets it."""

    def __init__(self, wire: Format, tools: Toolset, files_left_out: int = 0) -> None:
        self._wire = wire
        self.attachments = Attachments(wire.file_limits, files_left_out)
        self._translator = Translator(wire, tools, self.attachments)
        self._seen: tuple[Message, ...] = ()
        self._marks: bool | None = None
        self.encoded = Encoded(tools)

    def extend_to(self, messages: tuple[Message, ...], tools: Toolset, marks: bool) -> bool:
        """False, with nothing done, if these do not follow on from the last request's."""
        wire, encoded, seen = self._wire, self.encoded, len(self._seen)
        if not (self._translator.can_go_on and messages[:seen] == self._seen):
            return False
        if tools is not encoded.toolset or marks is not self._marks:
            if tools.deferred != encoded.toolset.deferred:
                return False
            encoded.toolset, self._marks = tools, marks
            encoded.tools = _tool_list(wire, tools, marks)
        _add_messages(wire, encoded, self._translator.translate(messages[seen:]))
        self._seen = messages
        return True
