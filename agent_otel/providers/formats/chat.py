"""Chat Completions, as OpenAI and the many servers that follow it speak it."""

import functools
import re
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.messages import (
    Attachment,
    Message,
    Opaque,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from agent_otel.core.model import Deltas, ModelRequest, Toolset
from agent_otel.core.results import ModelResponse
from agent_otel.providers import attachments
from agent_otel.providers.formats import caching
from agent_otel.providers.formats.base import (
    Encoded,
    Format,
    instructions,
    openai_output,
    url_of,
)
from agent_otel.providers.formats.chat_reply import ChatDecoder
from agent_otel.providers.formats.choices import Choices, OwnSettings
from agent_otel.providers.formats.stream import UNHEARD, StreamDecoder
from agent_otel.providers.presets import Preset
from agent_otel.schema import dialects


@attrs.frozen(kw_only=True, eq=False)
class ChatCompletions(Format):
    name = "chat"

    preset: Preset

    @property
    def legal_id(self) -> re.Pattern[str]:
        return self.preset.legal_id

    @property
    def file_limits(self) -> attachments.FileLimits:
        return attachments.BY_VENDOR.get(self.preset.provider, attachments.CHAT)

    @property
    def dialect(self) -> dialects.Dialect:
        return dialects.OPENAI

    @functools.cached_property
    def own_settings(self) -> OwnSettings:
        effort = self.option("reasoning_effort") or self.option("reasoning", "effort")
        if self.option("thinking", "type") == "disabled":
            effort = "none"
        return OwnSettings(
            effort, self.option("max_completion_tokens") or self.option("max_tokens")
        )

    def encode_tools(self, tools: Toolset) -> list[Json]:
        functions: list[Json] = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": self.parameters(tool),
                },
            }
            for tool in tools.loaded
        ]
        return functions + self.provider_tools(tools)

    def encode_message(self, message: Message, before: Encoded) -> list[Json]:
        if message.role == "assistant":
            return self._assistant(message)
        if message.role == "tool":
            return [_result(part) for part in message.parts if type(part) is ToolResult]
        if len(message.parts) == 1 and type(message.parts[0]) is Text:
            return [{"role": "user", "content": message.parts[0].text}]
        content = [
            self._attachment(p) if isinstance(p, Attachment) else {"type": "text", "text": p.text}
            for p in message.parts
            if isinstance(p, (Text, Attachment))
        ]
        return [{"role": "user", "content": content}]

    def _attachment(self, file: Attachment) -> Json:
        url = url_of(file)
        if file.is_image:
            return {"type": "image_url", "image_url": {"url": url}}
        if self.preset.pdf == "document_url":
            return {"type": "document_url", "document_url": url}
        return {"type": "file", "file": {"filename": file.name or "document.pdf", "file_data": url}}

    def _assistant(self, message: Message) -> list[Json]:
        item: Json = {"role": "assistant", "content": None}
        text, calls = "", []
        for part in message.parts:
            if type(part) is Text:
                text += part.text
            elif type(part) is ToolCall:
                calls.append(_call(part))
            elif type(part) is Reasoning or type(part) is Opaque:
                item.update(part.native or ())
        if text:  # Mistral keeps its thinking in `content`, ahead of the text.
            thinking = item["content"]
            item["content"] = [*thinking, {"type": "text", "text": text}] if thinking else text
        if calls:
            item["tool_calls"] = calls
            if self.facts.calls_need_reasoning:
                item.setdefault("reasoning_content", "")
        return [item] if text or calls else []

    def join(self, last: Json, item: Json) -> list[Json] | None:
        follows_tool = last["role"] == "tool" and item["role"] == "user"
        if follows_tool and not self.preset.user_may_follow_tool:
            return [last, {"role": "assistant", "content": "OK"}, item]
        return None

    def encode_request(self, request: ModelRequest, encoded: Encoded, choices: Choices) -> Json:
        body: Json = {"model": self.model, **self._settings(choices)}
        if encoded.tools.raw is not None:
            body["tools"] = encoded.tools.raw
            if choice := choices.tool_choice:
                modes = {"none": "none", "required": self.preset.required}
                named = {"type": "function", "function": {"name": choice}}
                body["tool_choice"] = modes.get(choice, named)
        form = openai_output(self, request, encoded) if request.output else None
        if form:
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        elif request.output and encoded.tools.raw is None and self.facts.json_mode:
            body["response_format"] = {"type": "json_object"}
        system = instructions(request, choices, enforced=bool(form))
        body["messages"] = self._messages(system, encoded, choices)
        if choices.caching == "key":
            body["prompt_cache_key"] = caching.key(request)
        elif choices.caching == "automatic":
            body["cache_control"] = caching.MARK
        if choices.stream:
            body["stream"] = True
            if self.preset.stream_options:
                body["stream_options"] = {"include_usage": True}
        return body

    def _messages(self, system: str, encoded: Encoded, choices: Choices) -> list[Any]:
        messages: list[Any] = list(encoded.raw_items)
        first: Json = {"role": "system", "content": system}
        if self.wants_breakpoint(system, encoded, choices):
            first["content"] = [{"type": "text", "text": system, **caching.BREAKPOINT}]
        elif choices.caching == "marks" and not self.own_marks:
            marks = self.place_marks(encoded)
            first = caching.with_mark(first, caching.MARK) if marks.instructions else first
            for at in marks.items:
                if encoded.items[at]["content"]:  # Claude refuses a mark on empty text.
                    messages[at] = caching.with_mark(encoded.items[at], caching.MARK)
        return [first, *messages] if system else messages

    def _settings(self, choices: Choices) -> Json:
        fields: Json = {}
        if choices.max_tokens is not None:
            name = "max_completion_tokens" if self.facts.max_completion_tokens else "max_tokens"
            fields[name] = choices.max_tokens
        if choices.temperature is not None:
            fields["temperature"] = choices.temperature
        if effort := choices.effort:
            if self.preset.reasoning == "object":
                fields["reasoning"] = {"effort": effort}
            elif self.preset.reasoning == "thinking" and effort == "none":
                fields["thinking"] = {"type": "disabled"}
            else:
                fields["reasoning_effort"] = effort
        return fields

    def decode(self, body: Any) -> ModelResponse:
        return ChatDecoder(self, UNHEARD).read(body)

    def read(self, data: bytes) -> ModelResponse:
        return self.decode(data)  # Straight into structs, which skip the fields that we ignore.

    def stream_decoder(self, deltas: Deltas) -> StreamDecoder:
        return ChatDecoder(self, deltas)


def _call(call: ToolCall) -> Json:
    native = call.native or {}
    arguments = native.get("arguments") or codec.encode(call.arguments).decode()
    function = {"name": call.name, "arguments": arguments}
    item = {"id": call.id, "type": "function", "function": function}
    if "extra_content" in native:
        item["extra_content"] = native["extra_content"]
    return item


def _result(result: ToolResult) -> Json:
    return {"role": "tool", "tool_call_id": result.call_id, "content": result.content}
