"""Reads a Chat Completions reply. A plain reply is read as a stream of one chunk."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ProviderError
from agent_otel.core.failures import error_from
from agent_otel.core.messages import (
    HostedCall,
    HostedResult,
    Part,
    Reasoning,
    Text,
    ToolCall,
)
from agent_otel.core.model import Deltas
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import NO_USAGE, Usage
from agent_otel.providers.formats.base import Format, tool_call
from agent_otel.providers.formats.stream import OpenCall, StreamDecoder, incomplete_stream

_FINISH_REASONS = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "content_filter",
    "sensitive": "content_filter",
}
_EMPTY = "{}"
_NUMBERS = (int, float)
_FAILED = ("error", "abort", "network_error", "insufficient_system_resource")


# A struct skips the fields that it does not name. Its values are `Any` because servers differ.
class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    tool_calls: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    refusal: Any = None
    extra_content: Any = None
    executed_tools: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: Any = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: Any = None
    error: Any = None


class _Chunk(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    service_tier: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    x_groq: Any = None
    error: Any = None
    message: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _Call(msgspec.Struct):
    id: str | None
    index: Any
    name: str = ""
    arguments: list[str] = []
    extra_content: Any = None
    announced: OpenCall | None = None


class ChatDecoder(StreamDecoder):
    _refused = False
    _finish_reason: str | None = None
    _usage: Json | None = None
    _reasoning_field = ""
    _signature: str | None = None
    _extra_content: Any = None

    def __init__(self, wire: Format, deltas: Deltas) -> None:
        super().__init__(wire.decode, deltas)
        self._wire = wire
        self._named: _Chunk | None = None
        self._is_plain = self._answered = False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._details: list[Json] = []
        self._calls: list[_Call] = []
        self._executed: dict[Any, Json] = {}

    def read(self, body: Any) -> ModelResponse:
        """A plain reply, parsed or as bytes."""
        self.finished = self._is_plain = True
        self.event(body if type(body) is bytes else codec.encode(msgspec.convert(body, _Chunk)))
        return self.response()

    def event(self, data: bytes) -> None:
        try:
            chunk = _decode_chunk(data)
        except ValueError:
            if data.rstrip() == b"[DONE]":
                self.finished = True
                return
            chunk = msgspec.convert(self.load(data), _Chunk)
        if chunk.usage or chunk.x_groq:
            self._usage = chunk.usage or chunk.x_groq.get("usage") or self._usage
        if chunk.error or (chunk.message and not chunk.choices):
            raise self._failure(error_from({"error": chunk.error or chunk.message}))
        if chunk.model or self._named is None:
            self._named = chunk
        for choice in chunk.choices or ():
            if choice.index and self._wire.options.get("n") not in (None, 1):
                continue  # Only the first of several answers is the reply.
            if delta := choice.message if self._is_plain else choice.delta:
                self._answered = True
                if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
                    self._take_reasoning(delta)
                if content := delta.content:
                    if type(content) is str:
                        self._text.append(content)
                        self.deltas.text(content)
                    else:
                        self._take_blocks(content)
                if delta.tool_calls:
                    for piece in delta.tool_calls:
                        self._take_call(piece)
                if delta.refusal or delta.extra_content or delta.executed_tools:
                    self._take_rest(delta)
            if choice.finish_reason or choice.error:
                self._finish(choice)

    def _finish(self, choice: _Choice) -> None:
        reason = choice.finish_reason
        if choice.error:
            raise self._failure(error_from({"error": choice.error}))
        if reason in _FAILED:
            raise self._failure(ProviderError("The server gave up on the reply.", code=reason))
        self._finish_reason = _FINISH_REASONS.get(reason, self._finish_reason or "stop")
        self._answered |= self._finish_reason != "stop"

    def _failure(self, error: ProviderError) -> ProviderError:
        error.billed = self.usage() if self._usage else None
        return error

    def _say(self, text: str) -> None:
        self._text.append(text)
        self.deltas.text(text)

    def _think(self, field: str, text: Any) -> None:
        if text and isinstance(text, str):
            self._reasoning_field = field
            self._reasoning.append(text)
            self.deltas.reasoning(text)

    def _take_reasoning(self, delta: _Delta) -> None:
        self._details += delta.reasoning_details or ()
        if delta.reasoning_content:
            self._think("reasoning_content", delta.reasoning_content)
        elif delta.reasoning:
            self._think("reasoning", delta.reasoning)
        else:
            for detail in delta.reasoning_details:
                self._think("", detail.get("text") or detail.get("summary"))

    def _take_blocks(self, blocks: list[Json]) -> None:
        for block in blocks:
            self._signature = block.get("signature") or self._signature
            if thinking := block.get("thinking"):
                for piece in thinking if isinstance(thinking, list) else [{"text": thinking}]:
                    self._think("content", piece.get("text"))
            elif block.get("text"):
                self._say(block["text"])

    def _take_rest(self, delta: _Delta) -> None:
        if delta.refusal:
            self._refused = True
            self._say(delta.refusal)
        self._extra_content = delta.extra_content or self._extra_content
        for executed in delta.executed_tools or ():  # Groq sends each again with its output.
            self._executed[executed.get("index")] = executed

    def _take_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else codec.encode(arguments).decode()
        call_id, index = str(piece.get("id") or ""), piece.get("index")
        extra_content = piece.get("extra_content")
        if self._is_plain:
            self._calls.append(_Call(call_id, index, name or "", [arguments], extra_content))
            return
        if (call := self._continued(call_id, index, name, arguments)) is None:
            self._calls.append(call := _Call(call_id, index))
        call.id = call.id or call_id
        if name and name != call.name:  # Some servers repeat the name, and some split it.
            call.name += name
        call.extra_content = extra_content or call.extra_content
        if call.arguments and arguments.lstrip().startswith("{") and _is_whole(call):
            # Some servers send `{}` before or after the real arguments, or all of those again.
            if call.announced:
                if arguments.strip() in (_EMPTY, "".join(call.arguments).strip()):
                    return
            else:
                call.arguments.clear()
        call.arguments.append(arguments)
        if call.announced:
            self.add_arguments(call.announced, arguments)
        elif call.name and not _EMPTY.startswith("".join(call.arguments).strip()):
            # Only now is the name whole, and the text no placeholder.
            call.announced = self.open_call(call.id, call.name)
            self.add_arguments(call.announced, "".join(call.arguments))

    def _continued(self, call_id: str, index: Any, name: Any, arguments: str) -> _Call | None:
        """The call that a fragment continues, or None if it starts one."""
        for call in reversed(self._calls):
            same_place = index is None or call.index is None or index == call.index
            if same_place and (not call_id or call.id == call_id or not (call.id or name)):
                # With no ids, only a name and a second whole object show a second call.
                second = not call_id and name and arguments.startswith("{") and _is_whole(call)
                return None if second else call
        return self._calls[-1] if self._calls and not (call_id or name) else None

    def usage(self) -> Usage:
        return _usage(self._usage) if self._usage else NO_USAGE

    def response(self) -> ModelResponse:
        if not (self.finished or self._finish_reason):
            raise incomplete_stream()
        if not self._answered or (named := self._named) is None:
            raise ValueError("it has no message")
        return self._wire.reply(
            self._parts(),
            self.usage(),
            "content_filter" if self._refused else self._finish_reason or "stop",
            str(named.id) if named.id else None,
            str(named.model) if named.model else None,
            str(named.service_tier) if named.service_tier else None,
        )

    def _parts(self) -> Iterator[Part]:
        """The reply's parts. A `native` holds fields of the message or call to send back."""
        if self._reasoning or self._details or self._signature:
            yield self._reasoning_part()
        if self._extra_content:
            yield Reasoning("", native={"extra_content": self._extra_content})  # A signature.
        for executed in self._executed.values():
            call = tool_call(None, executed.get("type") or "tool", executed.get("arguments"))
            yield HostedCall(call.id, call.name, call.arguments)
            yield HostedResult(call.id)
        if self._text:
            yield Text(codec.clean("".join(self._text)))
        taken = set(self._has_arguments)
        for pieces in self._calls:
            if pieces.name:
                own_id = None if pieces.id in taken else pieces.id
                call = _tool_call(pieces, pieces.announced.id if pieces.announced else own_id)
                taken.add(call.id)
                yield call
            elif any(pieces.arguments):
                raise ValueError("a tool call has no name")

    def _reasoning_part(self) -> Reasoning:
        text = codec.clean("".join(self._reasoning))
        native: Json = {}
        if self._reasoning_field == "content" or self._signature:
            block = {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
            native["content"] = [
                block | {"signature": self._signature} if self._signature else block
            ]
        elif self._reasoning_field:
            native[self._reasoning_field] = text
        if self._details:
            native["reasoning_details"] = list(_joined(self._details))
        return Reasoning(text, native=native)


def _is_whole(call: _Call) -> bool:
    text = "".join(call.arguments).rstrip()
    return text.endswith("}") and tool_call("-", "", text).malformed is None


def _tool_call(pieces: _Call, call_id: str | None) -> ToolCall:
    text = codec.clean("".join(pieces.arguments))
    native = {"extra_content": pieces.extra_content} if pieces.extra_content else {}
    call = tool_call(call_id, pieces.name, text, native)
    # Servers parse the history too, so only an object goes back as it was written.
    if call.arguments and text.lstrip().startswith("{"):
        native["arguments"] = text
    return call


def _joined(details: list[Json]) -> Iterator[Json]:
    """OpenRouter's reasoning blocks, whole again: a signature covers all of a block's text."""
    for (kind, _), group in itertools.groupby(details, lambda d: (d.get("type"), d.get("index"))):
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(kind))
        if field is None:
            yield from group
            continue
        block: Json = {}
        texts: list[str] = []
        for piece in group:
            signed = block.get("signature") not in (None, "", piece.get("signature"))
            if signed and piece.get(field):  # Text after a signature opens another block.
                yield {**block, field: "".join(texts)}
                block, texts = {}, []
            block.update({key: value for key, value in piece.items() if value or key not in block})
            texts.append(piece.get(field) or "")
        yield {**block, field: "".join(texts)}


def _counts(raw: Json | None) -> dict[str, int]:
    return {name: int(n) for name, n in raw.items() if type(n) in _NUMBERS} if raw else {}


def _usage(raw: Json) -> Usage:
    total, prompt = _counts(raw), _counts(raw.get("prompt_tokens_details"))
    sent, written = total.get("prompt_tokens"), total.get("completion_tokens")
    completion = _counts(raw.get("completion_tokens_details"))
    reasoning = completion.get("reasoning_tokens", total.get("reasoning_tokens"))
    if sent is not None and written is not None:
        # Gemini and xAI count reasoning in the total only.
        unlisted = total.get("total_tokens", 0) - sent - written
        if unlisted > 0:
            written, reasoning = written + unlisted, reasoning or unlisted
    cached = total.get("num_cached_tokens", total.get("cached_tokens"))
    cached = prompt.get("cached_tokens", total.get("prompt_cache_hit_tokens", cached))
    return Usage(sent, written, cached, prompt.get("cache_write_tokens"), reasoning)
