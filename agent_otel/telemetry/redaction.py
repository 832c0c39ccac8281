"""Turns values and messages into JSON data that is safe to export."""

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from agent_otel.core import codec
from agent_otel.core.messages import (
    Attachment,
    HostedCall,
    HostedResult,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from agent_otel.telemetry.shortening import CUT_MARK

Redact = Callable[[str], str]

_LONG_TEXT = 1000
_BYTES = (bytes, bytearray, memoryview)
_DATA_URL = re.compile(r"data:([\w.+/-]+)(?:;[\w.=-]+)*?;base64,[\w+/=-]*")
# Quotes are not paired, since prose before the JSON may have an odd number.
_BETWEEN_QUOTES = re.compile(r'(?:[^"\\]++|\\.)++', re.DOTALL)


def remembering(redact: Redact) -> Redact:
    """A long text goes on two or three spans, and redacting it is most of capture's cost."""
    cached = functools.lru_cache(maxsize=32)(redact)
    return lambda text: cached(text) if len(text) > _LONG_TEXT else redact(text)


class Scrubber:
    """Redacts text, and leaves bytes out. It gives up on what lies beyond `limit` bytes."""

    def __init__(self, redact: Redact | None, limit: int = sys.maxsize) -> None:
        self._redact = redact
        self._limit = limit

    def messages(self, messages: Iterable[Message]) -> list[codec.Json]:
        """In the form of the GenAI conventions."""
        shown = (message for message in messages if message.parts or message.role != "tool")
        return [{"role": message.role, "parts": self.parts(message.parts)} for message in shown]

    def parts(self, parts: Iterable[Part]) -> list[codec.Json]:
        shown = []
        for part in parts:
            if view := self._part(part):
                shown.append(view)
            if isinstance(part, ToolResult):
                shown += self.parts(part.attachments)
        return shown

    def value(self, value: Any, seen: Iterator[int] | None = None) -> Any:
        """`seen` counts the items passed so far."""
        limit = self._limit
        if isinstance(value, str):
            return codec.clean(self._redacted(_DATA_URL.sub(r"<\1 data>", value))[: limit + 1])
        seen = seen or itertools.count()
        if isinstance(value, dict):
            if next(seen) > limit:
                return CUT_MARK
            shown: codec.Json = {}
            for (key, item), _ in zip(itertools.islice(value.items(), limit), seen, strict=False):
                if (name := str(self.value(key))) in shown:  # Two secrets, with one mask.
                    name = f"{name} ({len(shown) + 1})"
                shown[name] = self.value(item, seen)
            return shown
        if isinstance(value, (list, tuple)):
            items = itertools.takewhile(lambda _: next(seen) <= limit, value)
            return [self.value(item, seen) for item in items]
        if isinstance(value, _BYTES):
            return f"<{len(value)} bytes>"
        if self._redact and type(value) is int:  # A card number may well be one.
            return value if (text := self._redact(str(value))) == str(value) else text
        if value is None or type(value) in (int, float, bool):
            return value
        try:
            plain = codec.to_builtins(value, _BYTES)
        except TypeError, ValueError, RecursionError:
            plain = str(value)
        return self.value(plain, seen)

    def _redacted(self, text: str) -> str:
        if not (redact := self._redact):
            return text

        def unescaped(literal: re.Match[str]) -> str:
            plain = None
            with contextlib.suppress(ValueError):
                plain = "\\" in literal[0] and codec.decode(f'"{literal[0]}"')
            if plain and (hidden := redact(plain)) != plain:
                return codec.encode(hidden).decode()[1:-1]
            return literal[0]

        # A tool's result often holds JSON text, whose escapes would hide a secret from a pattern.
        if "\\" in text:
            text = _BETWEEN_QUOTES.sub(unescaped, text, self._limit)
        return redact(text)

    def _part(self, part: Part) -> codec.Json | None:
        scrub = self.value
        match part:
            case Text(text):
                return {"type": "text", "content": scrub(text)}
            case Reasoning(text) if text:
                return {"type": "reasoning", "content": scrub(text)}
            case ToolCall(id, name, arguments):
                call = {"id": id, "name": scrub(name)}
                return {
                    "type": "tool_call",
                    **call,
                    "arguments": scrub(part.malformed or arguments),
                }
            case ToolResult(id, _, content):
                return {"type": "tool_call_response", "id": id, "response": scrub(content)}
            case HostedCall(id, name, arguments):
                call = {"type": name, "arguments": scrub(arguments)}
                return {
                    "type": "server_tool_call",
                    "id": id,
                    "name": name,
                    "server_tool_call": call,
                }
            case HostedResult(id, error, found):
                kind = "server_tool_call_response"
                return {
                    "type": kind,
                    "id": id,
                    kind: {"type": "result", "error": error, "tools_found": found},
                }
            case Attachment(media_type, data, url):
                media = {
                    "modality": "image" if part.is_image else "document",
                    "mime_type": media_type,
                }
                if url:
                    return {"type": "uri", **media, "uri": scrub(url)}
                return {"type": "blob", **media, "content": scrub(data)}
        return None
