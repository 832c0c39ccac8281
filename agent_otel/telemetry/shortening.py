"""The ways in which content is made to fit an attribute. All keep it valid JSON."""

import hashlib
import itertools
from collections.abc import Callable, Collection
from typing import Any

from agent_otel.core import codec
from agent_otel.core.codec import Json

CUT_MARK = "…[truncated]"
BODIES = {
    "text": "content",
    "reasoning": "content",
    "tool_call": "arguments",
    "tool_call_response": "response",
}
"""The field that holds the bulk of each kind of part."""

_DIGESTED_PART_BYTES = 160


def fitted(
    value: Any, limit: int, encode: Callable[[Any], bytes], *, marked: bool, newest: bool
) -> bytes:
    """A value in `limit` bytes.

    With `marked`, a collection that lost items gets one that says so. With `newest`, a list keeps
    its end.
    """
    size = limit
    while size > 36:
        size = size * 3 // 4
        if len(data := encode(_shrink(value, size, marked, newest))) <= limit:
            return data
    return encode([] if isinstance(value, list) else CUT_MARK)


def pieces(data: bytes, limit: int) -> list[str]:
    """Text as strings of at most `limit` bytes."""
    text = data.decode()
    size = max(limit if text.isascii() else limit // 4, 1)
    return [text[start : start + size] for start in range(0, len(text), size)]


def digested(messages: list[Json], kinds: Collection[str], room: int) -> list[Json]:
    """The messages, with a digest in place of the body of each long part of these kinds.

    The beginnings of the bodies stay, and share about `room` bytes.
    """
    parts = [part for message in messages for part in message["parts"]]
    bodies = {id(part): body_of(part).encode() for part in parts if part["type"] in kinds}
    long = sum(len(body) > _DIGESTED_PART_BYTES for body in bodies.values())
    share = (room * 3 // 4 - _DIGESTED_PART_BYTES * len(parts)) // max(long, 1)
    keep = max(share, 60) if room else 0

    def short(part: Json) -> Json:
        if len(body := bodies.get(id(part), b"")) <= keep + _DIGESTED_PART_BYTES // 2:
            return part
        start = body[:keep].decode(errors="ignore") + CUT_MARK
        return {**part, BODIES[part["type"]]: start, "bytes": len(body), "digest": digest(body)}

    return [{**message, "parts": [*map(short, message["parts"])]} for message in messages]


def body_of(part: Json) -> str:
    body = part[BODIES[part["type"]]]
    return body if isinstance(body, str) else codec.encode(body).decode()


def digest(body: bytes) -> str:
    """Traces keep these for ever, so a change needs a new content version."""
    return hashlib.sha256(body).hexdigest()[:16]


def _shrink(value: Any, size: int, marked: bool, newest: bool = False) -> Any:
    """Keep `size` characters of each string, and a matching number of each collection's items."""
    if isinstance(value, str):
        return value if len(value) <= size else value[:size] + CUT_MARK
    count = max(1, size // 16)
    if isinstance(value, list):
        kept = [_shrink(v, size, marked) for v in (value[-count:] if newest else value[:count])]
        return [*kept, CUT_MARK] if marked and len(value) > count else kept
    if isinstance(value, dict):
        count = max(6, count)  # Six keys keep every part of a message whole.
        items = itertools.islice(value.items(), count)
        fields = {_shrink(key, size, marked): _shrink(item, size, marked) for key, item in items}
        return fields | {CUT_MARK: None} if marked and len(value) > count else fields
    return value
