"""Turns an MCP result into what a tool returns: what is meant for the model, once."""

from __future__ import annotations

import base64
import contextlib
import re
from typing import TYPE_CHECKING, Any

from agent_otel.core import codec, media
from agent_otel.core.messages import Attachment
from agent_otel.tools.mcp.errors import MCPToolError

if TYPE_CHECKING:
    from mcp import types

_LONG = 200
"""A shorter text that stands twice in a result may be a coincidence, and costs little."""
_WRAPPERS = ("result", "content", "text", "output", "data")
_REPEATED, _ATTACHED, _HIDDEN = "[given above]", "[attached]", "[for the user only]"


def content_of(result: types.CallToolResult) -> Any:
    """Text, or a list of strings and Attachments. A structured result becomes JSON text."""
    shown = [block for block in result.content if _is_for_model(block)]
    parts = [_part(block) for block in shown]
    structured = result.structured_content
    if structured is not None:
        texts = [text for block in shown if (text := getattr(_item(block), "text", None))]
        if not _repeats(structured, texts):
            parts.append(codec.encode(_Echoes(result.content).removed(structured)).decode())
    if result.content and not parts:
        parts.append("The tool ran. Its result is for the user only.")
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise MCPToolError(text or "The tool failed and gave no reason.")
    return parts if any(isinstance(part, Attachment) for part in parts) else text


def _is_for_model(block: Any) -> bool:
    audience = block.annotations and block.annotations.audience
    return not audience or "assistant" in audience


def _item(block: Any) -> Any:
    return block.resource if block.type == "resource" else block


def _base64(block: Any) -> str:
    return getattr(_item(block), "blob", None) or getattr(block, "data", "")


def _parsed(text: str) -> Any:
    """The JSON that a text is, or that it holds under a heading or in a fence. Else the text."""
    inside = (text[text.find(start) : text.rfind(end) + 1] for start, end in ("{}", "[]"))
    for candidate in (text, *inside):
        with contextlib.suppress(ValueError, RecursionError):
            return codec.decode(candidate)
    return text


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Whether the text is the structured result over again, as the protocol recommends."""
    values = [_parsed(text) for text in texts]
    if structured in values:
        return True
    if not (texts and isinstance(structured, dict) and len(structured) == 1):
        return False
    # Servers wrap what is no object, and the Python SDK sends a list's items one by one.
    ((key, inner),) = structured.items()
    key_adds_nothing = key in _WRAPPERS or isinstance(inner, (dict, list))
    return key_adds_nothing and inner in [*texts, *values, texts, values, "\n".join(texts)]


class _Echoes:
    """Takes out of a structured result what its content blocks already hold."""

    def __init__(self, blocks: list[Any]) -> None:
        self._strings: dict[str, str] = {}  # Each with what takes its place.
        self._data: list[Any] = []
        for block in blocks:
            text, is_shown = getattr(_item(block), "text", ""), _is_for_model(block)
            if text and not is_shown:
                self._strings[text] = _HIDDEN
            elif len(text) >= _LONG:
                self._strings[text] = _REPEATED
                self._data.append(_parsed(text))
            if data := _base64(block):
                self._strings[data] = _ATTACHED if is_shown else _HIDDEN

    def removed(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._strings.get(re.sub(r"^data:[^,]*;base64,", "", value), value)
        if not isinstance(value, (dict, list)):
            return value
        if value and value in self._data:
            return _REPEATED
        if isinstance(value, list):
            return [self.removed(item) for item in value]
        return {key: self.removed(item) for key, item in value.items()}


def _part(block: Any) -> str | Attachment:
    if block.type == "resource_link":
        return " ".join(filter(None, [f"[{block.name}]({block.uri})", block.description]))
    item = _item(block)
    if hasattr(item, "text"):
        return str(item.text)
    label = (item.mime_type or "unknown type").partition(";")[0].strip().lower()
    try:
        data = base64.b64decode(_base64(block).rpartition(";base64,")[2])
    except ValueError:
        return f"[The result had damaged data of {label}.]"
    if kind := media.media_type_of(data):
        return Attachment(kind, data)
    if label.startswith("text/"):
        return media.decoded(data, item.mime_type)
    if label in ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"):
        return Attachment(label, data)
    return media.text_of(data) or f"[The result had data of {label}, which cannot be shown.]"
