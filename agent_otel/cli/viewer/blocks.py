"""Captured content as titled blocks of text, each of which says if it is not whole."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.telemetry import attributes as names
from agent_otel.traces import messages
from agent_otel.traces.conventions import is_ours
from agent_otel.traces.tree import Span

Tone = Literal["user", "assistant", "tool", "quiet", "error", "warning", "heading"]

_ONE_LINE = 100
_TONES: dict[str, Tone] = {"user": "user", "assistant": "assistant", "tool": "tool"}
_CAPTURE_OFF = (
    "Messages were not captured. To see them, pass capture_content=True to the agent, or set "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT=SPAN_ONLY."
)
_CAPTURE_OFF_ELSEWHERE = (
    "These spans hold no messages. Turn on content capture in the library that wrote them. "
    "For OpenTelemetry's own, set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY."
)


class Block(msgspec.Struct, omit_defaults=True, gc=False):
    title: str
    text: str
    tone: Tone
    code: bool = False


def as_text(value: Any) -> str:
    """Text stays as it is. JSON is laid out here, since JavaScript would round long integers."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    data = codec.encode(value)
    return msgspec.json.format(data, indent=2 if len(data) > _ONE_LINE else 0).decode()


def of_value(title: str, value: Any) -> Block:
    """A tool's arguments or result. A result that is JSON often comes as text inside JSON."""
    inner = messages.parsed(value)
    if isinstance(inner, dict) and any("\n" in v for v in inner.values() if isinstance(v, str)):
        # A file's text or a program is unreadable as one JSON string.
        text = "\n\n".join(f"{key}:\n{as_text(field)}" for key, field in inner.items())
    else:
        text = as_text(inner if isinstance(inner, dict | list) else value)
    return Block(title, text, "tool", code=True)


def of_messages(found: Iterable[Json], tool_names: Mapping[str, str]) -> Iterator[Block]:
    """`tool_names` are by call id, since a result does not say whose it is."""
    for message in found:
        role = message["role"]
        for part in message["parts"]:
            if part["type"] == "text":
                yield Block(role, as_text(part.get("content", "")), _TONES.get(role, "quiet"))
            elif part["type"] in ("reasoning", "thinking"):
                yield Block("reasoning", as_text(part.get("content", "")), "quiet")
            elif part["type"] == "tool_call":
                yield of_value(f"call of {part['name']}", part["arguments"])
            elif part["type"] == "tool_call_response":
                name = tool_names.get(str(part["id"]), "a tool")
                yield of_value(f"result of {name}", part["response"])
            else:
                rest = {k: v for k, v in part.items() if k not in ("type", "id", "name")}
                title = f"{part['type'].replace('_', ' ')} {part.get('name', '')}".strip()
                yield of_value(title, next(iter(rest.values())) if len(rest) == 1 else rest)


def of_error(span: Span) -> Iterator[Block]:
    """Why a span failed."""
    if span.failed:
        raised = (event.attributes.get(names.EXCEPTION_MESSAGE) for event in span.events)
        reason = next(filter(None, raised), None) or span.status_message
        yield Block(span.error, str(reason), "error")


def of_loss(span: Span, key: str, what: str, read: object) -> Iterator[Block]:
    """A warning if a content attribute is not whole. `read` is what could be read of it."""
    written = span.attributes.get(key)
    if messages.is_cut(span, key):
        if key in span.strings(names.CONTENT_SHED):
            cause = "the trace had grown too large. AGENT_OTEL_MAX_TRACE_BYTES raises the limit."
            yield Block("", f"Some or all of the {what} was left out: {cause}", "warning")
        elif written is None:
            cause = "capturing it raised an error, as when your redact function fails."
            yield Block("", f"The {what} was left out: {cause}", "warning")
        else:
            advice = "AGENT_OTEL_MAX_CONTENT_BYTES raises the limit."
            yield Block("", f"The {what} was cut. {advice}", "warning")
    elif read is None and isinstance(written, str) and messages.parsed(written) is written:
        cause = "A backend or the SDK's length limit may have cut it; see the span's attributes."
        yield Block("", f"The {what} is not valid JSON. {cause}", "warning")


def not_captured(span: Span) -> Block:
    return Block("", _CAPTURE_OFF if is_ours(span) else _CAPTURE_OFF_ELSEWHERE, "quiet")
