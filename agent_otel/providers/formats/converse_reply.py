"""Reads a reply of Bedrock's Converse API, plain or streamed."""

import base64
import collections
from collections.abc import Callable
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ProviderError
from agent_otel.core.failures import error_from
from agent_otel.core.messages import HostedCall, HostedResult, Opaque, Part, Reasoning, Text
from agent_otel.core.model import Deltas
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import NO_USAGE, Usage
from agent_otel.providers.formats.base import Format, tool_call
from agent_otel.providers.formats.eventstream import FrameParser
from agent_otel.providers.formats.stream import OpenCall, StreamDecoder, incomplete_stream

_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "content_filtered": "content_filter",
    "guardrail_intervened": "content_filter",
    "refusal": "content_filter",
}


def read(wire: Format, body: Any) -> ModelResponse:
    if "output" not in body and "message" in body:
        raise error_from(body)
    usage, reason = _usage(body.get("usage")), body["stopReason"]
    if reason in ("malformed_model_output", "malformed_tool_use"):
        message = "The model gave no usable answer."
        raise ProviderError(message, code=reason, body=body, billed=usage)
    return wire.reply(
        map(_decode_block, body["output"]["message"]["content"]),
        usage,
        _FINISH_REASONS.get(reason, "stop"),
        service_tier=(body.get("serviceTier") or {}).get("type"),
    )


def _usage(counts: Json | None) -> Usage:
    if not counts:
        return NO_USAGE
    read, written = counts.get("cacheReadInputTokens"), counts.get("cacheWriteInputTokens")
    # Bedrock counts cached tokens apart; the conventions want them in the total.
    total = counts["inputTokens"] + (read or 0) + (written or 0)
    return Usage(total, counts["outputTokens"], read, written)


def _decode_block(block: Json) -> Part:
    if "text" in block:
        return Text(block["text"])
    if use := block.get("toolUse"):
        call = tool_call(use.get("toolUseId"), use["name"], use.get("input"))
        if use.get("type") != "server_tool_use":
            return call
        native = {"toolUse": {**use, "input": call.arguments}}
        return HostedCall(call.id, call.name, call.arguments, native=native)
    if result := block.get("toolResult"):
        error = "error" if result.get("status") == "error" else None
        return HostedResult(result["toolUseId"], error, native=block)
    if reasoning := block.get("reasoningContent"):
        return Reasoning(reasoning.get("reasoningText", {}).get("text", ""), native=block)
    if cited := block.get("citationsContent"):
        return Text("".join(p.get("text", "") for p in cited.get("content", ())), native=block)
    return Opaque(block)


@attrs.define
class _Block:
    """A block of a streamed reply: what came whole, and the pieces of each field that did not."""

    start: Json = attrs.Factory(dict)
    pieces: dict[str, list[Any]] = attrs.Factory(lambda: collections.defaultdict(list))
    call: OpenCall | None = None


class ConverseStream(StreamDecoder):
    """Rebuilds the body that a plain request would have got."""

    def __init__(self, decode: Callable[[Any], ModelResponse], deltas: Deltas) -> None:
        super().__init__(decode, deltas)
        self._frames = FrameParser()
        self._body: Json = {}
        self._blocks: dict[int, _Block] = collections.defaultdict(_Block)

    def feed(self, chunk: bytes) -> list[bytes]:
        events = []
        for headers, payload in self._frames.feed(chunk):
            if headers.get(":message-type", "event") == "event":
                self.event(payload)
                events.append(payload)
                continue
            error = error_from(codec.decode(payload) if payload else headers.get(":error-message"))
            code = headers.get(":exception-type") or headers.get(":error-code") or "error"
            error.code = code[0].upper() + code[1:]  # As the same error's HTTP header spells it.
            raise error
        return events

    def event(self, data: bytes) -> None:
        event = self.load(data)
        if "contentBlockIndex" not in event:
            self._body.update(event)
            self.finished = "stopReason" in self._body and "usage" in self._body
            return
        block = self._blocks[event["contentBlockIndex"]]
        if opened := event.get("start"):
            block.start.update(opened)
            if (use := opened.get("toolUse")) and use.get("type") != "server_tool_use":
                block.call = self.open_call(use.get("toolUseId"), use["name"])
                use["toolUseId"] = block.call.id
        delta, pieces = event.get("delta", {}), block.pieces
        if (text := delta.get("text")) is not None:
            pieces["text"].append(text)
            if text:
                self.deltas.text(text)
        elif "reasoningContent" in delta:
            for name, piece in delta["reasoningContent"].items():
                pieces["thought" if name == "text" else name].append(piece)
                if name == "text" and piece:
                    self.deltas.reasoning(piece)
        elif "toolResult" in delta:
            pieces["content"] += delta["toolResult"]
        elif "toolUse" in delta:
            pieces["input"].append(delta["toolUse"]["input"])
            if block.call:
                self.add_arguments(block.call, delta["toolUse"]["input"])
        elif "citation" in delta:
            pieces["citations"].append(delta["citation"])
        elif source := delta.get("image", {}).get("source", {}).get("bytes"):
            pieces["image"].append(source)
        else:
            start = block.start
            for kind, fields in delta.items():
                start[kind] = start.get(kind, {}) | fields if isinstance(fields, dict) else fields

    def response(self) -> ModelResponse:
        if self._frames.pending or "stopReason" not in self._body:
            raise incomplete_stream()
        blocks = [_whole_block(self._blocks[index]) for index in sorted(self._blocks)]
        message = {"content": [block for block in blocks if block]}
        return self.decode({**self._body, "output": {"message": message}})

    def usage(self) -> Usage:
        return _usage(self._body.get("usage"))


def _whole_block(block: _Block) -> Json:
    start, pieces = block.start, block.pieces
    if "toolUse" in start:
        return {"toolUse": {**start["toolUse"], "input": "".join(pieces["input"])}}
    if "toolResult" in start:
        return {"toolResult": {**start["toolResult"], "content": pieces["content"]}}
    if "redactedContent" in pieces:
        return {"reasoningContent": {"redactedContent": _joined(pieces["redactedContent"])}}
    if "image" in pieces:
        return {"image": {**start["image"], "source": {"bytes": _joined(pieces["image"])}}}
    if "thought" in pieces or "signature" in pieces:
        thought = {"text": "".join(pieces["thought"])}
        if "signature" in pieces:
            thought["signature"] = "".join(pieces["signature"])
        return {"reasoningContent": {"reasoningText": thought}}
    if "text" not in pieces:
        return start
    text = {"text": codec.clean("".join(pieces["text"]))}
    if "citations" in pieces:
        return {"citationsContent": {"content": [text], "citations": pieces["citations"]}}
    return text


def _joined(pieces: list[str]) -> str:
    return base64.b64encode(b"".join(map(base64.b64decode, pieces))).decode()
