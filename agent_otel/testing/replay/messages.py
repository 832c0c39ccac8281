"""Reads recorded messages back into `Message`s."""

from __future__ import annotations

import attrs

from agent_otel.core.codec import Json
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
from agent_otel.telemetry.shortening import BODIES, body_of

_MAX_STAND_IN_BYTES = 64 * 2**20


def read_messages(shown: list[Json]) -> list[Message]:
    """The reverse of `Scrubber.messages`."""
    called: dict[str, str] = {}
    messages = []
    for message in shown:
        parts: list[Part] = []
        for part in (_part(with_stand_in(each), called) for each in message["parts"]):
            if type(part) is Attachment and parts and type(result := parts[-1]) is ToolResult:
                parts[-1] = attrs.evolve(result, attachments=(*result.attachments, part))
            else:
                parts.append(part)
        messages.append(Message(message["role"], parts))
    return messages


def with_stand_in(part: Json) -> Json:
    """Spaces stand in for the rest of a shortened part, since its size decides on compaction."""
    if "digest" not in part:
        return part
    start = body_of(part)
    missing = min(part["bytes"], _MAX_STAND_IN_BYTES) - len(start.encode())
    return {**part, BODIES[part["type"]]: start + " " * missing}


def _part(part: Json, called: dict[str, str]) -> Part:
    """`called` gathers the tool's name for each call id."""
    match kind := part["type"]:
        case "text":
            return Text(part["content"])
        case "reasoning":
            return Reasoning(part["content"])
        case "tool_call":
            name = called[part["id"]] = part["name"]
            if isinstance(part["arguments"], str):
                return ToolCall(part["id"], name, malformed=part["arguments"])
            return ToolCall(part["id"], name, part["arguments"])
        case "tool_call_response":
            return ToolResult(part["id"], called.get(part["id"], ""), part["response"])
        case "server_tool_call":
            return HostedCall(part["id"], part["name"], part[kind]["arguments"])
        case "server_tool_call_response":
            found = part[kind]["tools_found"]
            return HostedResult(
                part["id"], part[kind]["error"], None if found is None else tuple(found)
            )
        case "uri":
            return Attachment(part["mime_type"], url=part["uri"])
        case "blob":  # A trace keeps only the size, so zeros stand in for the bytes.
            size = int(part["content"].removeprefix("<").removesuffix(" bytes>"))
            return Attachment(part["mime_type"], bytes(min(size, _MAX_STAND_IN_BYTES)))
    raise ValueError(kind)
