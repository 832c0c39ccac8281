"""Reads captured messages, in any family's form, into that of today's GenAI conventions.

A message is `{"role": str, "parts": [part, ...]}`, and a part is one of:

    {"type": "text" | "reasoning", "content": ...}
    {"type": "tool_call", "id": ..., "name": ..., "arguments": ...}
    {"type": "tool_call_response", "id": ..., "response": ...}
    {"type": any other, ...}, as it was written

Each function gives None when nothing was captured, or when a backend cut it beyond reading.
"""

import itertools
import operator
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.telemetry import attributes as names
from agent_otel.traces.tree import Span

_ROLES = {"model": "assistant", "ai": "assistant", "human": "user", "developer": "system"}
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message").fullmatch


def parsed(value: Any) -> Any:
    """JSON text as its value. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return codec.decode(value)
    except ValueError, RecursionError:
        return value


def canonical(value: object) -> str | None:
    """JSON text that is the same for equal values, whatever the order of their keys."""
    if value is None:
        return None
    return msgspec.json.encode(codec.decode(codec.encode(value)), order="sorted").decode()


def content(span: Span, key: str) -> Any:
    """The value of a content attribute, which some libraries put on an event of the span."""
    if joined := _from_pieces(span, key):
        return joined
    for attributes in (span.attributes, *(event.attributes for event in span.events)):
        if key in attributes:
            return parsed(attributes[key])
    return None


def is_intact(span: Span, key: str) -> bool:
    """Whether `content` gives every part of one of our spans' messages, whole or by its digest."""
    if not isinstance(value := content(span, key), list):
        return False
    return not is_cut(span, key) or bool(_from_pieces(span, key)) or _has_digests(value)


def is_cut(span: Span, key: str) -> bool:
    """Whether our runtime shortened or left out any of what `content` gives."""
    if key not in span.strings(names.CONTENT_CUT):
        return False
    joined = _from_pieces(span, key)
    return joined is None or _has_digests(joined)


def _has_digests(found: list[Json]) -> bool:
    return any(
        "digest" in part for message in _dicts(found) for part in _dicts(message.get("parts"))
    )


def _from_pieces(span: Span, key: str) -> list[Json] | None:
    """Our runtime writes what is too long for one string as an array of them."""
    pieces = span.strings(names.PIECES[key]) if key in names.PIECES else None
    joined = parsed("".join(pieces)) if pieces else None
    return joined if isinstance(joined, list) else None


def sent(span: Span) -> list[Json] | None:
    """The messages that a model was sent."""
    return _messages(
        content(span, names.INPUT_MESSAGES)
        or _unflatten(span.attributes, "llm.input_messages.")
        or _unflatten(span.attributes, "gen_ai.prompt.")
        or [
            {"role": match[1], **event.attributes}
            for event in span.events
            if (match := _MESSAGE_EVENT(event.name))
        ]
        or content(span, "gen_ai.prompt"),
        "user",
    )


def answered(span: Span) -> list[Json] | None:
    """The messages that a model answered with, one for each choice."""
    return _messages(
        content(span, names.OUTPUT_MESSAGES)
        or _unflatten(span.attributes, "llm.output_messages.")
        or _unflatten(span.attributes, "gen_ai.completion.")
        or [event.attributes for event in span.events if event.name == "gen_ai.choice"]
        or content(span, "gen_ai.completion"),
        "assistant",
    )


def instructions(span: Span) -> str | None:
    """The instructions, whether they were sent apart or as system messages."""
    parts = _parts(content(span, names.SYSTEM_INSTRUCTIONS)) or [
        part for m in sent(span) or () if m["role"] == "system" for part in m["parts"]
    ]
    return text_of(parts) or None


def tools_offered(span: Span) -> list[Json] | None:
    """The definitions of the tools on offer. Each has a `name`."""
    found = (
        content(span, names.TOOL_DEFINITIONS)
        or _unflatten(span.attributes, "llm.tools.")
        or _unflatten(span.attributes, "llm.request.functions.")
    )
    tools = [_inside(item, "tool", "json_schema", "function") for item in _dicts(found)]
    return [{**tool, "name": str(tool.get("name") or tool.get("type"))} for tool in tools] or None


def without_system(messages: list[Json] | None) -> list[Json]:
    return [message for message in messages or () if message["role"] != "system"]


def text_of(parts: list[Json]) -> str:
    return "\n".join(str(part.get("content") or "") for part in parts if part["type"] == "text")


def parts_of(messages: list[Json] | None, kind: str) -> list[Json]:
    return [part for m in messages or () for part in m["parts"] if part["type"] == kind]


def _unflatten(attributes: Mapping[str, Any], prefix: str) -> Any:
    """The list that was written as `prefix.0.role`, `prefix.0.calls.0.name` and so on."""
    top: Json = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            *path, last = key[len(prefix) :].split(".")[:16]
            holder = top
            for step in path:
                if not isinstance(holder.get(step), dict):
                    holder[step] = {}
                holder = holder[step]
            holder.setdefault(last, value)
    return _numbered_as_lists(top)


def _numbered_as_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if numbers := sorted(filter(str.isdecimal, value), key=lambda key: (len(key), key)):
        return [_numbered_as_lists(value[key]) for key in numbers]
    return {key: _numbered_as_lists(item) for key, item in value.items()}


def _dicts(value: Any) -> list[Json]:
    items = map(parsed, value) if isinstance(value, list) else [value]
    return [item for item in items if item and isinstance(item, dict)]


def _inside(value: Json, *wrappers: str) -> Json:
    """The fields of a value, joined by those of whichever wrappers it has, outermost first."""
    for wrapper in wrappers:
        if isinstance(inner := parsed(value.get(wrapper)), dict):
            value = {key: item for key, item in value.items() if key != wrapper} | inner
    return value


def _messages(found: Any, role: str) -> list[Json] | None:
    if isinstance(found, str) and not found.startswith(("[", "{")):
        found = [{"content": found}]
    return [_message(_inside(item, "message"), role) for item in _dicts(found)] or None


def _message(raw: Json, default_role: str) -> Json:
    role = str(raw.get("role") or default_role)
    body = raw.get("parts") or raw.get("contents") or raw.get("content") or raw.get("message")
    parts = _parts(body)
    if role == "tool" and all(part["type"] == "text" for part in parts):
        call_id = raw.get("tool_call_id") or raw.get("id")
        parts = [{"type": "tool_call_response", "id": call_id, "response": text_of(parts)}]
    known = [part.get("id") for part in parts if part["type"] == "tool_call"]
    for call in _dicts(parsed(raw.get("tool_calls"))):
        part = _tool_call(_inside(call, "tool_call", "function"))
        parts += [] if part["id"] in known else [part]
    ending = {"finish_reason": raw["finish_reason"]} if raw.get("finish_reason") else {}
    return {"role": _ROLES.get(role, role), "parts": parts, **ending}


def _parts(body: Any) -> list[Json]:
    if body is None or body == "":
        return []
    # Some libraries write a provider's own list of blocks as JSON text.
    blocks = parsed(body) if isinstance(body, str) and body.startswith("[{") else body
    if isinstance(blocks, list):
        parts = [_part(_inside(block, "message_content")) for block in _dicts(blocks)]
        if parts and all(parts):
            return parts
    text = body if isinstance(body, str) else codec.encode(body).decode()
    return [{"type": "text", "content": text}]


def _part(block: Json) -> Json:
    """One block of the conventions, OpenAI, Anthropic or Bedrock. Empty if it is none of these."""
    kind = block.get("type")
    if kind in ("tool_call", "tool_use", "function_call") or "toolUse" in block:
        return _tool_call(_inside(block, "toolUse", "tool_call", "function"))
    if kind in ("tool_call_response", "tool_result") or "toolResult" in block:
        block = _inside(block, "toolResult")
        call_id = _any_of(block, "id", "tool_use_id", "toolUseId")
        response = _any_of(block, "response", "result", "content")
        return {"type": "tool_call_response", "id": call_id, "response": response}
    if kind in (None, "text", "input_text", "output_text") and "text" in block:
        return {"type": "text", "content": block["text"]}
    return block if isinstance(kind, str) else {}


def _tool_call(raw: Json) -> Json:
    return {
        "type": "tool_call",
        "id": _any_of(raw, "call_id", "id", "toolUseId"),
        "name": str(raw.get("name") or ""),
        "arguments": parsed(_any_of(raw, "arguments", "input", "args")),
    }


def _any_of(fields: Json, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def shared_start(a: str, b: str) -> int:
    """How many characters two texts begin with in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, a, b, strict=False)))
