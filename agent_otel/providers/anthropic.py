"""Anthropic's Messages format."""

from __future__ import annotations

import base64
import functools
import os
from typing import Any

import attrs
import msgspec

from agent_otel import codec
from agent_otel.codec import Json
from agent_otel.errors import ProviderError
from agent_otel.messages import (
    HOSTED_SEARCH,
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
from agent_otel.model import Deltas, ModelRequest, Toolset
from agent_otel.providers import claude
from agent_otel.providers.base import HTTPModel, StreamDecoder, incomplete_stream, tool_call
from agent_otel.providers.failures import error_from
from agent_otel.providers.history import disown_abandoned
from agent_otel.results import ModelResponse, Usage
from agent_otel.tools.output import OutputSchema
from agent_otel.tools.tool import Tool

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "pause",
    "refusal": "content_filter",
}


class Anthropic(HTTPModel):
    """A model behind Anthropic's Messages API.

    `version` is the `anthropic-version` header. `tool_search=False` is for models and servers
    that cannot defer a tool's definition.
    """

    provider = "anthropic"
    format = "anthropic"
    key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    url_variables = ("ANTHROPIC_BASE_URL",)
    default_url = "https://api.anthropic.com"
    supports_tool_search = defers_tools = True

    def __init__(
        self, model: str, *, version: str = "2023-06-01", tool_search: bool = True, **common: Any
    ) -> None:
        super().__init__(model, **common)
        self.version = self._headers.get("anthropic-version", version)
        self.supports_tool_search = self.defers_tools = tool_search
        self._generation = claude.Generation(model)
        # Kept apart from the other options, since some requests must go without it.
        self._thinking = self.options.pop("thinking") if self.options.get("thinking") else None

    def path(self, stream: bool) -> str:
        return "/messages" if self.base_url.endswith("/v1") else "/v1/messages"

    def auth_headers(self, key: str) -> dict[str, str]:
        is_token = self._api_key is None and not os.environ.get("ANTHROPIC_API_KEY")
        return {"authorization": f"Bearer {key}"} if is_token else {"x-api-key": key}

    def request_headers(self) -> dict[str, str]:
        beta = {"anthropic-beta": _BINDING_BETA} if self._drops_stale_thinking else {}
        return {**super().request_headers(), "anthropic-version": self.version, **beta}

    @functools.cached_property
    def _drops_stale_thinking(self) -> bool:
        """Whether to have the API skip thinking that new instructions or tools made invalid.

        Otherwise the newest models refuse that history for good. It takes a beta header, which
        a gateway may not pass on and the user's own replaces.
        """
        betas = self._headers.get("anthropic-beta", _BINDING_BETA)
        arrives = self.base_url == self.default_url and _BINDING_BETA in betas
        return self._generation.binds_thinking and arrives

    def body(self, request: ModelRequest) -> bytes:
        messages = disown_abandoned(request.messages, self.source, request.tools)
        changed = messages is not request.messages
        return super().body(attrs.evolve(request, messages=messages) if changed else request)

    def encode_tools(self, tools: Toolset) -> list[Json]:
        entries = [_definition(tool) for tool in tools.loaded]
        hosted = [tool.definitions.get(self.format) for tool in tools.hosted]
        entries += [dict(definition) for definition in hosted if definition]
        if search := tools.search:
            name = f"tool_search_tool_{search.strategy}"
            hosted_entry = {"type": f"{name}_20251119", "name": name}
            entry = hosted_entry if search.mode == "hosted" else _definition(search.tool)
            entries.append({**entry, **search.provider_options.get(self.format, {})})
        return entries + [
            {**_definition(t), "defer_loading": True} for t in tools.deferred.values()
        ]

    def encode_message(self, message: Message, tools: Toolset) -> list[Json]:
        blocks = [block for part in message.parts if (block := _block(part))]
        if message.role != "assistant":
            # Blank text is refused, and without this turn the model would continue its last.
            return [{"role": "user", "content": blocks or [{"type": "text", "text": "(empty)"}]}]
        while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):
            blocks.pop()  # A reply that was cut while thinking is refused as it came.
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def join(self, last: Json, item: Json) -> list[Json] | None:
        if last["role"] != item["role"]:
            return None
        return [{"role": last["role"], "content": last["content"] + item["content"]}]

    def encode_request(
        self, request: ModelRequest, items: list[msgspec.Raw], tools: msgspec.Raw | None
    ) -> Json:
        body: Json = {"model": self.model, "messages": items}
        if request.instructions and request.instructions.strip():
            body["system"] = request.instructions
        if request.deltas is not None:
            body["stream"] = True
        if tools is not None:
            body["tools"] = tools
            if choice := request.tool_choice:
                kind = _CHOICES.get(choice)
                body["tool_choice"] = {"type": kind} if kind else {"type": "tool", "name": choice}
        if request.settings.prompt_caching:
            body["cache_control"] = {"type": "ephemeral"}  # The API moves it along the history.
        if request.output:
            self._add_output(body, request.output, request.cache)
        self._add_settings(body, request)
        return body

    def _add_output(self, body: Json, output: OutputSchema, cache: dict[object, Any]) -> None:
        key = (self.format, output)
        if key not in cache:
            cache[key] = claude.output_schema(output.schema)
        if cache[key] and self._generation.takes_schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": cache[key]}}
        else:
            schema = codec.encode(output.schema).decode()
            ask = f"Give your final answer as bare JSON that fits this JSON Schema: {schema}"
            body["system"] = f"{body.get('system', '')}\n\n{ask}".lstrip()

    def _add_settings(self, body: Json, request: ModelRequest) -> None:
        settings, generation = request.settings, self._generation
        effort = settings.reasoning_effort
        own = self._thinking or {}
        room = own.get("budget_tokens") or claude.THINKING_TOKENS.get(effort or "", 0)
        limit = self.options.get("max_tokens") or settings.max_tokens or claude.ANSWER_TOKENS + room
        body["max_tokens"] = limit
        if level := generation.effort(effort):
            body.setdefault("output_config", {})["effort"] = level

        thinking = own or generation.thinking(effort, limit) or {}
        kind = thinking.get("type")
        forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
        if (kind == "adaptive" and forced) or (
            kind == "enabled" and (forced or not self._turn_has_thinking(request))
        ):
            thinking, kind = {}, None
        if self._drops_stale_thinking and kind in (None, "adaptive"):
            binding = {"prefix_mismatch_behavior": "drop_block"}
            thinking = {"type": "adaptive", "block_binding": binding, **thinking}
        if thinking:
            body["thinking"] = thinking

        # Thinking, newer models and newer versions of the API all refuse a temperature.
        samples = generation.takes_temperature and self.version < "2026-10-21"
        if settings.temperature is not None and samples and kind in (None, "disabled"):
            body["temperature"] = settings.temperature

    def _turn_has_thinking(self, request: ModelRequest) -> bool:
        """Budgeted thinking cannot start in the middle of a turn, or follow another model."""
        opened = True
        for message in reversed(request.messages):
            if message.role == "user":
                break
            if message.role == "assistant":
                if message.source != self.source:
                    return False
                opened = bool(message.parts) and type(message.parts[0]) is Reasoning
        return opened

    def decode(self, body: Any) -> ModelResponse:
        if body.get("error"):
            raise error_from(body)
        raw = body.get("usage") or {}
        reason = body.get("stop_reason")
        if reason == "schema_enforcement_failed":
            message = "The model's reply did not fit its schema."
            raise ProviderError(message, code=reason, billed=_usage(raw))
        return self.reply(
            [_part(block) for block in body["content"]],
            _usage(raw),
            _FINISH_REASONS.get(reason, "stop"),
            id=body.get("id"),
            model=body.get("model"),
            service_tier=raw.get("service_tier"),
        )

    def stream_decoder(self, deltas: Deltas) -> StreamDecoder:
        return _Stream(self, deltas)


# Requests.


def _definition(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _block(part: Part) -> Json | None:
    native: Json = getattr(part, "native", None) or {}
    if type(part) is Text:
        return {**native, "type": "text", "text": part.text} if part.text.strip() else None
    if type(part) is ToolCall:
        call = {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
        return {**native, **call}
    if type(part) is ToolResult:
        return _result(part)
    if type(part) is Attachment:
        return _attachment(part)
    if type(part) is HostedCall and native:
        return {**native, "input": part.arguments}
    if type(part) is Reasoning and not (native.get("signature") or native.get("data")):
        return None
    return native


def _result(result: ToolResult) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": result.call_id}
    if result.tools_found:  # References may not be mixed with other content.
        content = [{"type": "tool_reference", "tool_name": name} for name in result.tools_found]
    else:
        text = result.content if result.content.strip() else "Failed." if result.is_error else ""
        content = [{"type": "text", "text": text}] if text else []
        content += [_attachment(attachment) for attachment in result.attachments]
    if content:
        block["content"] = content
    if result.is_error:
        block["is_error"] = True
    return block


def _attachment(part: Attachment) -> Json:
    source = {"type": "url", "url": part.url}
    if part.data is not None:
        data = base64.b64encode(part.data).decode()
        source = {"type": "base64", "media_type": part.media_type, "data": data}
    return {"type": "image" if part.is_image else "document", "source": source}


# Replies.


def _part(block: Json) -> Part:
    kind = block["type"]
    if kind == "text":
        return Text(block["text"], native=block)
    if kind == "tool_use":
        return tool_call(block.get("id"), block["name"], block.get("input"), block)
    if kind in ("thinking", "redacted_thinking"):
        return Reasoning(block.get("thinking") or "", native=block)
    if kind.endswith("_tool_use"):
        call = tool_call(block["id"], block["name"], block.get("input"))
        name = HOSTED_SEARCH if call.name.startswith("tool_search_tool") else call.name
        return HostedCall(call.id, name, call.arguments, native=block)
    if kind.endswith("_tool_result"):
        content = block["content"] if isinstance(block.get("content"), dict) else {}
        error = content.get("error_code") or ("failed" if block.get("is_error") else None)
        found = tuple(reference["tool_name"] for reference in content.get("tool_references") or ())
        is_search = kind == "tool_search_tool_result"
        return HostedResult(block["tool_use_id"], error, found if is_search else None, native=block)
    return Opaque(block)


def _usage(raw: Json) -> Usage:
    fresh = raw.get("input_tokens")
    read = raw.get("cache_read_input_tokens")
    written = raw.get("cache_creation_input_tokens")
    # Anthropic counts cached tokens apart; the conventions want them in the total.
    total = None if fresh is None else fresh + (read or 0) + (written or 0)
    thinking = (raw.get("output_tokens_details") or {}).get("thinking_tokens")
    return Usage(total, raw.get("output_tokens"), read, written, thinking)


# For each kind of delta: its field, and the block's field that the pieces add up to.
_PIECES = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "input"),
}


class _Stream(StreamDecoder):
    """Rebuilds the body that a plain request would have got."""

    def __init__(self, model: HTTPModel, deltas: Deltas) -> None:
        super().__init__(deltas)
        self._model = model
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return
        event = codec.decode(data)
        kind = event.get("type")
        if kind == "content_block_delta":
            self._delta(event["index"], event["delta"])
        elif kind == "content_block_start":
            self._start(event["index"], event["content_block"])
        elif kind == "message_start":
            self._update(event["message"], event["message"].get("usage"))
            for index, block in enumerate(event["message"].get("content") or ()):
                self._start(index, block)
        elif kind == "message_delta":
            self._update(event["delta"], event.get("usage"))
        elif kind == "message_stop":
            self.finished = True
        elif kind == "error" or event.get("error"):
            raise error_from(event)

    def _start(self, index: int, block: Json) -> None:
        self._blocks[index] = block
        if block["type"] == "tool_use":
            self.deltas.tool_call()
        for field in ("text", "thinking"):
            if block["type"] == field and block.get(field):
                self._delta(index, {"type": f"{field}_delta", field: block[field]})

    def _delta(self, index: int, delta: Json) -> None:
        kind = delta.pop("type")
        if fields := _PIECES.get(kind):
            if piece := delta[fields[0]]:
                self._pieces.setdefault((index, fields[1]), []).append(piece)
                if kind == "text_delta":
                    self.deltas.text(piece)
                elif kind == "thinking_delta":
                    self.deltas.reasoning(piece)
                elif kind == "input_json_delta":
                    self.deltas.tool_call()
        elif kind == "citations_delta":
            block = self._blocks[index]
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        else:
            self._blocks[index].update(delta)

    def _update(self, fields: Json, usage: Json | None) -> None:
        self._message.update(fields)
        # Later counts are totals so far, and replace earlier ones.
        self._usage.update({key: n for key, n in (usage or {}).items() if n is not None})

    def response(self) -> ModelResponse:
        if not self.finished:
            raise incomplete_stream()
        for (index, field), pieces in self._pieces.items():
            self._blocks[index][field] = codec.clean("".join(pieces))
        content = list(self._blocks.values())
        return self._model.decode({**self._message, "content": content, "usage": self._usage})

    def usage(self) -> Usage:
        return _usage(self._usage)
