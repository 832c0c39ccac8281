"""Google's Gemini API: `generateContent`."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ProviderError
from agent_otel.core.failures import error_from
from agent_otel.core.memos import memo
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
    new_call_id,
)
from agent_otel.core.model import Deltas, ModelRequest, Toolset
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import NO_USAGE, Usage
from agent_otel.providers import attachments
from agent_otel.providers.formats.base import Encoded, Format, instructions, tool_call
from agent_otel.providers.formats.choices import Choices, OwnSettings
from agent_otel.providers.formats.stream import StreamDecoder, incomplete_stream
from agent_otel.schema import dialects

# Base64 of "skip_thought_signature_validator", Google's value for a call made by another model.
_STAND_IN_SIGNATURE = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="

# Gemini's names start with a letter or "_". Ours never hold a dot, so this prefix is reversible.
_NAME_PREFIX = "tool."

_FINISH_REASONS = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    "BLOCKLIST": "content_filter",
    "ESCALATION": "content_filter",
    "IMAGE_PROHIBITED_CONTENT": "content_filter",
    "IMAGE_RECITATION": "content_filter",
    "IMAGE_SAFETY": "content_filter",
    "LANGUAGE": "content_filter",
    "MODEL_ARMOR": "content_filter",
    "PROHIBITED_CONTENT": "content_filter",
    "RECITATION": "content_filter",
    "SAFETY": "content_filter",
    "SPII": "content_filter",
}
_FAILURES = {
    "IMAGE_OTHER",
    "MALFORMED_FUNCTION_CALL",
    "MALFORMED_RESPONSE",
    "MISSING_THOUGHT_SIGNATURE",
    "NO_IMAGE",
    "OTHER",
    "PUP_LIMITED_DISABLED",
    "TOO_MANY_TOOL_CALLS",
    "UNEXPECTED_TOOL_CALL",
}
_THINKING_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192}
_MOST_THINKING = 24576


@attrs.frozen(kw_only=True, eq=False)
class GenerateContent(Format):
    name = "gemini"
    dialect = dialects.GEMINI
    file_limits = attachments.GEMINI
    opening = {"role": "user", "parts": [{"text": "(start)"}]}  # noqa: RUF012

    on_vertex: bool

    @functools.cached_property
    def own_settings(self) -> OwnSettings:
        return OwnSettings(max_tokens=self.option("generationConfig", "maxOutputTokens"))

    def history(self, request: ModelRequest) -> tuple[Message, ...]:
        # A long reply goes on from its token, with the very request that began it.
        return request.messages[:-1] if self.paused_token(request) else request.messages

    def encode_tools(self, tools: Toolset) -> list[Json]:
        functions = [
            {
                "name": _wire_name(tool.name),
                "description": tool.description,
                "parametersJsonSchema": self.parameters(tool),
            }
            for tool in tools.loaded
        ]
        hosted = self.provider_tools(tools)
        return [{"functionDeclarations": functions}, *hosted] if functions else hosted

    def encode_message(self, message: Message, before: Encoded) -> list[Json]:
        if message.role == "tool":
            results = [_encode_result(p) for p in message.parts if type(p) is ToolResult]
            return [{"role": "user", "parts": results}]
        parts = [item for part in message.parts for item in _encode_part(part)]
        if message.role == "user":
            return [{"role": "user", "parts": parts}]
        return [{"role": "model", "parts": parts}] if parts else []

    def join(self, last: Json, item: Json) -> list[Json] | None:
        # Calls must follow a user turn, and their results must fill the next turn alone.
        if last["role"] != item["role"] or _is_results(last) != _is_results(item):
            return None
        return [{"role": last["role"], "parts": last["parts"] + item["parts"]}]

    def encode_request(self, request: ModelRequest, encoded: Encoded, choices: Choices) -> Json:
        """`prompt_caching` needs no field: Gemini caches repeated prefixes by itself."""
        body: Json = {"contents": encoded.raw_items}
        config = self._generation_config(request, choices)
        schema = self.output_schema(request, encoded)
        # JSON mode is refused beside a forced call, where no answer can come anyway.
        if schema and choices.tool_choice in (None, "none"):
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = schema
        if system := instructions(request, choices, enforced=bool(schema)):
            body["systemInstruction"] = {"parts": [{"text": system}]}
        if config:
            body["generationConfig"] = config
        if encoded.tools.raw is not None:
            body["tools"] = encoded.tools.raw
        if request.tools.loaded and (tool_config := self._tool_config(request, choices)):
            body["toolConfig"] = tool_config
        if token := self.paused_token(request):
            body["continuationToken"] = token
        return body

    def _generation_config(self, request: ModelRequest, choices: Choices) -> Json:
        config: Json = {}
        if choices.max_tokens is not None:
            config["maxOutputTokens"] = choices.max_tokens
        if choices.temperature is not None:
            config["temperature"] = choices.temperature
        if effort := choices.effort:
            shown = {"includeThoughts": request.settings.reasoning_effort != "none"}
            config["thinkingConfig"] = shown | self._thinking(effort)
        return config

    def _thinking(self, effort: str) -> Json:
        if self.facts.thinking_budget:
            budget = _THINKING_BUDGETS.get(effort, _MOST_THINKING)
            return {"thinkingBudget": max(budget, self.facts.least_budget)}
        return {"thinkingLevel": effort.upper()}

    def _tool_config(self, request: ModelRequest, choices: Choices) -> Json:
        config: Json = {}
        if choice := choices.tool_choice:
            calling: Json = {"mode": "NONE" if choice == "none" else "ANY"}
            if choice not in ("none", "required"):
                calling["allowedFunctionNames"] = [_wire_name(choice)]
            config["functionCallingConfig"] = calling
        # Gemini runs its own tools beside functions only with this flag, which Vertex lacks.
        if request.tools.hosted and not self.on_vertex:
            config["includeServerSideToolInvocations"] = True
        return config

    def decode(self, body: Any) -> ModelResponse:
        reply = _Reply(self)
        reply.add(body)
        if not (reply.reason or reply.blocked or reply.parts):
            raise ProviderError("The reply has no candidate.", code="no_candidates", body=body)
        return reply.finish()

    def stream_decoder(self, deltas: Deltas) -> StreamDecoder:
        return _Stream(self, deltas)


def _wire_name(name: str) -> str:
    return name if re.match(r"[A-Za-z_]", name) else _NAME_PREFIX + name


def _own_name(name: str) -> str:
    return name.removeprefix(_NAME_PREFIX)


def _is_results(content: Json) -> bool:
    return "functionResponse" in content["parts"][0]


def _encode_part(part: Part) -> list[Json]:
    if type(part) is ToolCall:
        item = part.native or {"thoughtSignature": _STAND_IN_SIGNATURE}
        call = {"id": part.id, "name": _wire_name(part.name), "args": part.arguments}
        return [{**item, "functionCall": {**item.get("functionCall", {}), **call}}]
    if type(part) is Attachment:
        return [_encode_attachment(part)]
    if type(part) is Text:
        return part.native or ([{"text": part.text}] if part.text else [])
    if type(part) is Reasoning:
        return part.native or [{"text": part.text, "thought": True}]
    native = getattr(part, "native", None)
    return [native] if native and "groundingMetadata" not in native else []


def _encode_attachment(file: Attachment) -> Json:
    if file.url is not None:
        return {"fileData": {"mimeType": file.media_type, "fileUri": file.url}}
    return {"inlineData": {"mimeType": file.media_type, "data": file.data}}


def _encode_result(result: ToolResult) -> Json:
    response = {"error" if result.is_error else "output": result.content}
    answer = {"id": result.call_id, "name": _wire_name(result.name), "response": response}
    return {"functionResponse": answer}


class _Reply:
    """Gathers one reply. A plain body has the shape of a stream's chunk."""

    def __init__(self, wire: Format) -> None:
        self._wire = wire
        self._candidate: Json = {}
        self._body: Json = {}
        self._counts: Json = {}
        self.parts: list[Json] = []
        self.reason: str | None = None
        self.blocked = False

    @property
    def usage(self) -> Usage:
        return _usage(self._counts) if self._counts else NO_USAGE

    def add(self, chunk: Json) -> list[Json]:
        """Take a chunk, and give its parts."""
        if chunk.get("error"):
            raise error_from(chunk)
        self._body.update(chunk)
        counts = chunk.get("usageMetadata") or {}
        if "promptTokenCount" in counts:
            self._counts = counts
        if (chunk.get("promptFeedback") or {}).get("blockReason"):
            self.blocked = True
        parts: list[Json] = []
        for candidate in chunk.get("candidates") or ():
            if not candidate.get("index"):
                self._candidate.update({key: value for key, value in candidate.items() if value})
                self.reason = self._candidate.get("finishReason")
                parts += (candidate.get("content") or {}).get("parts") or ()
        self.parts += parts
        return parts

    def finish(self) -> ModelResponse:
        reason = "content_filter" if self.blocked else _FINISH_REASONS.get(self.reason or "STOP")
        if self.reason in _FAILURES or not (reason or self.parts):
            message = self._candidate.get("finishMessage") or "The model gave no usable answer."
            raise ProviderError(message, code=self.reason, body=self._body, billed=self.usage)
        parts = list(_decode_parts(self.parts))
        if not any("toolCall" in item for item in self.parts):
            parts[:0] = _grounding(self._candidate.get("groundingMetadata") or {})
        if self.reason == "CONTINUATION" and (token := self._candidate.get("continuationToken")):
            parts.append(memo(token=token))
            reason = "pause"
        return self._wire.reply(
            parts,
            self.usage,
            reason or "stop",
            id=self._body.get("responseId"),
            model=self._body.get("modelVersion"),
            service_tier=(self._body.get("usageMetadata") or {}).get("serviceTier"),
        )


class _Stream(StreamDecoder):
    def __init__(self, wire: Format, deltas: Deltas) -> None:
        super().__init__(wire.decode, deltas)
        self._reply = _Reply(wire)

    def event(self, data: bytes) -> None:
        if data == b"[DONE]":  # Some gateways end every stream with it.
            return
        chunk = self.load(data)
        for part in self._reply.add(chunk):
            if text := part.get("text"):
                (self.deltas.reasoning if part.get("thought") else self.deltas.text)(text)
            elif function := part.get("functionCall"):  # Calls come whole.
                call = self.open_call(function.get("id"), _own_name(function["name"]))
                function["id"] = call.id
                self.add_arguments(call, codec.encode(function.get("args") or {}).decode())
        if self._reply.reason and "promptTokenCount" in (chunk.get("usageMetadata") or ()):
            self.finished = True

    def response(self) -> ModelResponse:
        if not (self._reply.reason or self._reply.blocked):
            raise incomplete_stream()
        return self._reply.finish()

    def usage(self) -> Usage:
        return self._reply.usage


def _usage(counts: Json) -> Usage:
    # Gemini leaves zeros out, and counts thinking and its own tools' input apart.
    thoughts = counts.get("thoughtsTokenCount")
    return Usage(
        counts["promptTokenCount"] + counts.get("toolUsePromptTokenCount", 0),
        counts.get("candidatesTokenCount", 0) + (thoughts or 0),
        cache_read_tokens=counts.get("cachedContentTokenCount"),
        reasoning_tokens=thoughts,
    )


def _text_kind(item: Json) -> type[Text | Reasoning] | None:
    return None if "text" not in item else Reasoning if item.get("thought") else Text


def _decode_parts(items: list[Json]) -> Iterator[Part]:
    hosted_id = ""  # Older models pair code with its result by order alone.
    for kind, run in itertools.groupby(items, _text_kind):
        if kind is not None:
            yield from _decode_text(kind, run)
            continue
        for item in run:
            if call := item.get("functionCall"):
                yield tool_call(call.get("id"), _own_name(call["name"]), call.get("args"), item)
            elif code := item.get("executableCode"):
                hosted_id = code.get("id") or new_call_id()
                arguments = {key: value for key, value in code.items() if key != "id"}
                yield HostedCall(hosted_id, "code_execution", arguments, native=item)
            elif call := item.get("toolCall"):
                hosted_id = call.get("id") or new_call_id()
                name = call.get("toolType", "tool").lower()
                name = "web_search" if name == "google_search_web" else name
                yield HostedCall(hosted_id, name, call.get("args") or {}, native=item)
            elif result := item.get("codeExecutionResult") or item.get("toolResponse"):
                outcome = result.get("outcome")
                error = None if outcome == "OUTCOME_OK" else outcome
                yield HostedResult(result.get("id") or hosted_id, error, native=item)
            elif item:
                yield Opaque(item)


def _decode_text(kind: type[Text | Reasoning], pieces: Iterable[Json]) -> Iterator[Part]:
    """One part for a run of pieces. A signed piece must go back as it came, unmerged."""
    native: list[Json] = []
    signed = False
    for plain, group in itertools.groupby(pieces, lambda p: p.keys() <= {"text", "thought"}):
        run = list(group)
        if not plain:
            signed = True
            native += run
        elif text := codec.clean("".join([piece["text"] for piece in run])):
            native.append({**run[0], "text": text})
    if text := "".join([piece["text"] for piece in native]):
        yield kind(text, native=native if signed else None)
    elif native:  # Only a signature, which is how an empty reply comes too.
        yield Reasoning("", native=native)


def _grounding(metadata: Json) -> list[Part]:
    """A search that shows only in the metadata, which is kept for its sources but never sent."""
    queries = metadata.get("webSearchQueries")
    if not queries:
        return []
    call = HostedCall(new_call_id(), "web_search", {"queries": queries})
    return [call, HostedResult(call.id, native={"groundingMetadata": metadata})]
