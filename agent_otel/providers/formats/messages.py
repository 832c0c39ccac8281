"""Anthropic's Messages format."""

import datetime
import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ProviderError
from agent_otel.core.failures import error_from
from agent_otel.core.memos import memo, memos
from agent_otel.core.messages import (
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
from agent_otel.core.model import Deltas, ModelRequest, ToolDefinition, Toolset
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage
from agent_otel.providers import attachments
from agent_otel.providers.formats import caching, claude
from agent_otel.providers.formats.base import Encoded, Format, instructions, merge, tool_call
from agent_otel.providers.formats.choices import Choices, OwnSettings
from agent_otel.providers.formats.stream import OpenCall, StreamDecoder, incomplete_stream
from agent_otel.schema import dialects

_VERTEX_VERSION = "vertex-2023-10-16"
_VERTEX_FILES = attrs.evolve(attachments.CLAUDE, image_urls=(), pdf_urls=())
_CHOICES = {"none": "none", "required": "any"}
_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "pause",
    "compaction": "pause",
    "server_timeout": "length",
    "refusal": "content_filter",
}


@attrs.frozen(kw_only=True, eq=False)
class Messages(Format):
    name = "anthropic"
    files_in_results = late_hosted_results = True

    on_vertex: bool
    moves_mark: bool
    """Whether the API moves a cache mark along the history itself. Gateways may not."""
    has_binding_beta: bool

    @property
    def file_limits(self) -> attachments.FileLimits:
        return _VERTEX_FILES if self.on_vertex else attachments.CLAUDE

    @property
    def dialect(self) -> dialects.Dialect:
        return claude.dialect(self.facts)

    @functools.cached_property
    def own_settings(self) -> OwnSettings:
        effort = self.option("output_config", "effort")
        return claude.own_settings(self.option("thinking"), effort, self.option("max_tokens"))

    @functools.cached_property
    def own_marks(self) -> int:
        """A `cache_control` of the whole request is not one more: it stands for our last mark."""
        return caching.count_marks([*self.options.values()])

    @property
    def _mark(self) -> Json:
        """The user's kind, since a mark must not come before one that lasts longer."""
        return self.option("cache_control") or caching.MARK

    def encode_tools(self, tools: Toolset) -> list[Json]:
        entries = [self._definition(tool) for tool in tools.loaded] + self.provider_tools(tools)
        if search := tools.search:
            name = f"tool_search_tool_{search.strategy}"
            hosted_entry = {"type": f"{name}_20251119", "name": name}
            entry = hosted_entry if search.mode == "hosted" else self._definition(search.tool)
            entries.append({**entry, **search.provider_options.get(self.name, {})})
        deferred = tools.deferred.values()
        return entries + [{**self._definition(tool), "defer_loading": True} for tool in deferred]

    def _definition(self, tool: ToolDefinition) -> Json:
        schema = self.parameters(tool)
        return {"name": tool.name, "description": tool.description, "input_schema": schema}

    def mark_tools(self, entries: list[Json]) -> list[Json]:
        return caching.with_last_marked(entries, self._mark)

    def encode_message(self, message: Message, before: Encoded) -> list[Json]:
        blocks = [block for part in message.parts if (block := _block(part))]
        if message.role != "assistant":
            return [{"role": "user", "content": blocks}]
        while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):
            blocks.pop()  # A reply that was cut while thinking is refused as it came.
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def join(self, last: Json, item: Json) -> list[Json] | None:
        if last["role"] != item["role"]:
            return None
        return [{"role": last["role"], "content": last["content"] + item["content"]}]

    def encode_request(self, request: ModelRequest, encoded: Encoded, choices: Choices) -> Json:
        body: Json = (
            {"anthropic_version": _VERTEX_VERSION} if self.on_vertex else {"model": self.model}
        )
        body["messages"] = encoded.raw_items
        if schema := self.output_schema(request, encoded):
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if system := instructions(request, choices, enforced=bool(schema)):
            body["system"] = system
        if choices.stream:
            body["stream"] = True
        if encoded.tools.raw is not None:
            body["tools"] = encoded.tools.raw
            if choice := choices.tool_choice:
                kind = _CHOICES.get(choice)
                body["tool_choice"] = {"type": kind} if kind else {"type": "tool", "name": choice}
        if choices.caching == "marks":
            self._add_marks(body, encoded)
        if request.tools.hosted and (container := self._container(request)):
            has_skills = isinstance(self.option("container"), Mapping)
            body["container"] = {"id": container} if has_skills else container
        if token := self.paused_token(request):
            body["resumption"] = {"type": "enabled", "token": token}
        tuning = claude.tune(
            request,
            encoded.items,
            choices,
            self.facts,
            own_thinking=self.option("thinking"),
            drop_stale=self.facts.binds_thinking and self.has_binding_beta,
        )
        body["max_tokens"] = tuning.max_tokens
        if tuning.effort:
            body.setdefault("output_config", {})["effort"] = tuning.effort
        if tuning.thinking:
            body["thinking"] = tuning.thinking
        if tuning.temperature is not None:
            body["temperature"] = tuning.temperature
        return body

    def _add_marks(self, body: Json, encoded: Encoded) -> None:
        marks = self.place_marks(encoded)
        if marks.instructions and "system" in body:
            body["system"] = [{"type": "text", "text": body["system"], "cache_control": self._mark}]
        body["messages"] = list(encoded.raw_items)
        for at in marks.items:
            if at == marks.end and (self.moves_mark or self.option("cache_control")):
                body["cache_control"] = self._mark
            else:
                body["messages"][at] = caching.with_mark(encoded.items[at], self._mark)

    def _container(self, request: ModelRequest) -> str | None:
        """The sandbox of this model's earlier replies, with their files, unless it has expired."""
        own = (message for message in reversed(request.messages) if message.source == self.source)
        container: Json = next(filter(None, (memos(reply).get("container") for reply in own)), {})
        now = datetime.datetime.now(datetime.UTC).isoformat()
        return container.get("id") if str(container.get("expires_at") or now) >= now else None

    def with_options(self, body: Json) -> Json:
        options = dict(self.options)
        if options.get("thinking"):  # Already in the body, unless this request must go without.
            del options["thinking"]
        return merge(body, options)

    def decode(self, body: Any) -> ModelResponse:
        if body.get("error"):
            raise error_from(body)
        raw = body.get("usage") or {}
        reason = body.get("stop_reason")
        if reason == "schema_enforcement_failed":
            message = "The model's reply did not fit its schema."
            raise ProviderError(message, code=reason, billed=_usage(raw))
        parts = [_part(block) for block in body["content"]]
        finish_reason = _FINISH_REASONS.get(reason, "stop")
        if container := body.get("container"):
            parts.append(memo(container=container))
        token = ((body.get("stop_details") or {}).get("resumption") or {}).get("token")
        if token and reason in ("server_timeout", "pause_turn"):
            parts.append(memo(token=token))
            finish_reason = "pause"
        return self.reply(
            parts,
            _usage(raw),
            finish_reason,
            id=body.get("id"),
            model=body.get("model"),
            service_tier="fast" if raw.get("speed") == "fast" else raw.get("service_tier"),
        )

    def stream_decoder(self, deltas: Deltas) -> StreamDecoder:
        return _Stream(self.decode, deltas)


# Requests.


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
    source: Json = {"type": "url", "url": part.url}
    if part.data is not None:
        source = {"type": "base64", "media_type": part.media_type, "data": part.data}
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
    """The model's own tokens. Only `iterations` has a compaction's, and an advisor's, which are
    left out for having another model's price.
    """
    fresh = raw.get("input_tokens")
    read = raw.get("cache_read_input_tokens")
    written = raw.get("cache_creation_input_tokens")
    # Anthropic counts cached tokens apart; the conventions want them in the total.
    total = None if fresh is None else fresh + (read or 0) + (written or 0)
    thinking = (raw.get("output_tokens_details") or {}).get("thinking_tokens")
    usage = Usage(total, raw.get("output_tokens"), read, written, thinking)
    compactions = (step for step in raw.get("iterations") or () if step["type"] == "compaction")
    return sum(map(_usage, compactions), usage)


_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens")


class _Stream(StreamDecoder):
    """Rebuilds the body that a plain request would have got."""

    def __init__(self, decode: Callable[[Any], ModelResponse], deltas: Deltas) -> None:
        super().__init__(decode, deltas)
        self._calls: dict[int, OpenCall] = {}
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return
        event = self.load(data)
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
            call = self._calls[index] = self.open_call(block.get("id"), block["name"])
            block["id"] = call.id
        for field in ("text", "thinking"):
            if block["type"] == field and block.get(field):
                self._delta(index, {"type": f"{field}_delta", field: block[field]})

    def _delta(self, index: int, delta: Json) -> None:
        kind = delta.pop("type")
        if kind == "text_delta":
            self.deltas.text(self._add(index, "text", delta["text"]))
        elif kind == "thinking_delta":
            self.deltas.reasoning(self._add(index, "thinking", delta["thinking"]))
        elif kind == "signature_delta":
            self._add(index, "signature", delta["signature"])
        elif kind == "input_json_delta":
            piece = self._add(index, "input", delta["partial_json"])
            if call := self._calls.get(index):
                self.add_arguments(call, piece)
        elif kind == "citations_delta":
            block = self._blocks[index]
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        else:
            self._blocks[index].update(delta)

    def _add(self, index: int, field: str, piece: str | None) -> str:
        if piece:
            self._pieces.setdefault((index, field), []).append(piece)
        return piece or ""

    def _update(self, fields: Json, usage: Json | None) -> None:
        self._message.update(fields)
        # Later counts are totals so far. Some servers write zero for one that they don't repeat,
        # so a zero replaces only the fresh input, and only once that has moved to the cache.
        usage = usage or {}
        now_cached = any((usage.get(key) or 0) > (self._usage.get(key) or 0) for key in _CACHED)
        for key, count in usage.items():
            may_be_zero = key not in self._usage or (now_cached and key == "input_tokens")
            if count or (count == 0 and may_be_zero):
                self._usage[key] = count

    def response(self) -> ModelResponse:
        if not self.finished:
            raise incomplete_stream()
        for (index, field), pieces in self._pieces.items():
            self._blocks[index][field] = codec.clean("".join(pieces))
        content = list(self._blocks.values())
        return self.decode({**self._message, "content": content, "usage": self._usage})

    def usage(self) -> Usage:
        return _usage(self._usage)
