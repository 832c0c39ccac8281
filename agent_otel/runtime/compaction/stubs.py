"""The first way to shrink a view: results and attachments give way to stubs. Sizes are in bytes."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.messages import (
    Attachment,
    HostedCall,
    HostedResult,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)

STUB = 350
"""How much a stub takes, its note included."""
_PICTURE = 6000  # A picture, or a PDF's page, costs about as much as this much text.
_WRAPPING = 50  # The id and the markup of a call or a result.
_SAID = (Text, ToolCall)

# The calls that hold an earlier summary, which `summaries.py` renews and no stub may replace.
SUMMARY, CALLS_MADE = "summary_of_earlier_turns", "calls_made_earlier"


def size(messages: Iterable[Message]) -> int:
    total = 0
    for message in messages:
        for part in message.parts:
            total += 20 + _size(part)
    return total


def length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _size(part: Part) -> int:
    if type(part) is ToolResult:
        files = sum(map(_size, part.attachments)) if part.attachments else 0
        return _WRAPPING + length(part.content) + files
    if type(part) is ToolCall or type(part) is HostedCall:
        return _WRAPPING + len(part.name) + len(codec.encode(part.arguments))
    if type(part) is Text or type(part) is Reasoning:
        return length(part.text)
    if type(part) is Attachment:
        if part.is_image or (data := part.data) is None:
            return _PICTURE
        return max(_PICTURE, len(data) // 10) if part.media_type.endswith("pdf") else len(data)
    return len(codec.encode(part.native)) if isinstance(part, (HostedResult, Opaque)) else 0


def portable(message: Message) -> Message:
    """Signed and encrypted items are bound to all that came before them, which is changing."""
    if message.role != "assistant":
        return message
    kept = [part for part in message.parts if not isinstance(part, (Reasoning, Opaque))]
    plain = (Text, ToolCall, HostedCall, HostedResult)
    bare = [attrs.evolve(p, native=None) if isinstance(p, plain) else p for p in kept]
    return Message("assistant", bare)


def stub_old(messages: Sequence[Message], task: Message | None, room: int) -> list[Message]:
    """The newest messages that fit in `room` stay whole, and the others get stubs."""
    kept = []
    for message in reversed(messages):
        if message is not task:
            if (needed := size([message])) <= room:
                room -= needed
            else:
                # What was said and called is left to the summary: a model imitates its own turns.
                parts = [p if type(p) in _SAID else _limited(p, STUB) for p in message.parts]
                message = Message(message.role, parts)
        kept.append(message)
    return kept[::-1]


def cut_to_fit(message: Message, room: int) -> Message:
    """Cut the largest parts of a message alike, so that each keeps as much as it can."""
    sizes = sorted(map(_size, message.parts))
    for position, own in enumerate(sizes):
        if own > (share := room // (len(sizes) - position)):
            return Message(message.role, [_limited(p, max(share, STUB)) for p in message.parts])
        room -= own
    return message


def cut(text: str, limit: int) -> str:
    """The start and the end of `text`, and a note of what lay between."""
    if length(text) <= limit:
        return text
    keep = max(limit - 150, 0) * len(text) // length(text)
    head, tail = text[: keep - keep // 4], text[len(text) - keep // 4 :]
    return (
        f"{head}\n[{len(text) - keep:,} of {len(text):,} characters were cut to save room.]\n{tail}"
    )


def _limited(part: Part, limit: int) -> Part:
    if _size(part) <= limit:
        return part
    match part:
        case Attachment():
            return Text(_note(part))
        case Text(text):
            return Text(cut(text, limit))
        case ToolCall(arguments=arguments):
            short = {name: _cut_value(value, limit) for name, value in arguments.items()}
            return attrs.evolve(part, arguments=short)
        case ToolResult() if part.name not in (SUMMARY, CALLS_MADE):
            return _cut_result(part, limit)
    return part


def _cut_value(value: Any, limit: int) -> Any:
    text = value if isinstance(value, str) else codec.encode(value).decode()
    return value if length(text) <= limit else cut(text, limit)


def _cut_result(result: ToolResult, limit: int) -> ToolResult:
    limit -= _WRAPPING
    text = cut(result.content, limit)
    files: list[Attachment] = []
    for file in result.attachments:
        if length(text) + sum(map(_size, files)) + _size(file) <= limit:
            files.append(file)
        else:
            text += f"\n{_note(file)}"
    return attrs.evolve(result, content=text, attachments=tuple(files))


def _note(file: Attachment) -> str:
    return f"[An attachment, {file.name or file.media_type}, was cut to save room.]"
