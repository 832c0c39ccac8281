"""Amazon Bedrock's Converse API."""

import functools
import re
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.messages import (
    Attachment,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from agent_otel.core.model import Deltas, ModelRequest, Toolset
from agent_otel.core.results import ModelResponse
from agent_otel.providers import attachments
from agent_otel.providers.formats import claude
from agent_otel.providers.formats.base import Encoded, Format, instructions, merge
from agent_otel.providers.formats.choices import Choices, OwnSettings, instruction_for
from agent_otel.providers.formats.converse_reply import ConverseStream, read
from agent_otel.providers.formats.stream import StreamDecoder
from agent_otel.schema import dialects

_FIELDS = "additionalModelRequestFields"

_CLAUDE_FILES = attrs.evolve(attachments.BEDROCK, image_urls=(), pdf_urls=())  # Not even s3://.
_CACHE_POINT = {"cachePoint": {"type": "default"}}
# Converse refuses a history with tool blocks unless some tool is defined.
_NO_TOOL = {
    "name": "no_tools",
    "description": "No tools are available any more. Never call this.",
    "inputSchema": {"json": {"type": "object", "properties": {}}},
}


@attrs.frozen(kw_only=True, eq=False)
class Converse(Format):
    name = "bedrock"
    opening = {"role": "user", "content": [{"text": "(start)"}]}  # noqa: RUF012
    legal_id = re.compile(r"[A-Za-z0-9_.:-]{1,64}")

    @property
    def file_limits(self) -> attachments.FileLimits:
        return _CLAUDE_FILES if self._claude else attachments.BEDROCK

    @property
    def dialect(self) -> dialects.Dialect:
        return claude.dialect(self.facts) if self._claude else dialects.BEDROCK

    @functools.cached_property
    def own_settings(self) -> OwnSettings:
        effort = self.option("outputConfig", "effort")
        limit = self.option("inferenceConfig", "maxTokens")
        return claude.own_settings(self.option(_FIELDS, "thinking"), effort, limit)

    @property
    def _claude(self) -> bool:
        return self.facts.maker == "anthropic"

    @property
    def _nova(self) -> bool:
        return self.facts.maker == "amazon"

    def encode_tools(self, tools: Toolset) -> list[Json]:
        entries: list[Json] = []
        for tool in tools.loaded:
            spec = {"name": tool.name, "inputSchema": {"json": self.parameters(tool)}}
            described = {"description": tool.description} if tool.description.strip() else {}
            entries.append({"toolSpec": spec | described})
        return entries + self.provider_tools(tools)

    def mark_tools(self, entries: list[Json]) -> list[Json]:
        return [*entries, _CACHE_POINT] if self._claude else entries  # Nova takes none there.

    def encode_message(self, message: Message, before: Encoded) -> list[Json]:
        if message.role == "tool":
            results = [_encode_result(p) for p in message.parts if type(p) is ToolResult]
            return [{"role": "user", "content": results}]
        blocks = [block for part in message.parts if (block := self._encode_part(part))]
        if documents := [block["document"] for block in blocks if "document" in block]:
            # Converse refuses two documents of one name.
            earlier = sum("document" in block for item in before.items for block in item["content"])
            for number, document in enumerate(documents, earlier + 1):
                document["name"] += f" ({number})"
        if message.role == "user" and not any("text" in block for block in blocks):
            blocks.append({"text": "(no text)"})
        return [{"role": message.role, "content": blocks}] if blocks else []

    def _encode_part(self, part: Part) -> Json | None:
        if type(part) is Text:
            return (part.native or {"text": part.text}) if part.text.strip() else None
        if type(part) is ToolCall:
            return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.arguments}}
        if type(part) is Attachment:
            return _encode_attachment(part)
        if type(part) is Reasoning and part.native:
            # Claude refuses thinking that was cut off before its signature.
            thought = part.native["reasoningContent"].get("reasoningText")
            unsigned = thought is not None and not thought.get("signature")
            if self._claude and unsigned:
                return None
        return getattr(part, "native", None)

    def join(self, last: Json, item: Json) -> list[Json] | None:
        if last["role"] != item["role"]:
            return None
        # Most families refuse anything beside tool results, and Claude a document.
        has_document = any("document" in block for block in item["content"])
        may_mix = self._nova or (self._claude and not has_document)
        mixed = "toolResult" in last["content"][0] and "toolResult" not in item["content"][0]
        if mixed and last["role"] == "user" and not may_mix:
            return [last, {"role": "assistant", "content": [{"text": "(noted)"}]}, item]
        return [{"role": last["role"], "content": last["content"] + item["content"]}]

    def adapt(self, choices: Choices) -> None:
        if choices.tool_choice == "none":  # Converse has no such choice. Only Claude has its own.
            choices.instruction = instruction_for("none")
        if (
            self._nova
            and choices.effort == "high"
            and (choices.max_tokens or choices.temperature is not None)
        ):
            choices.effort = "medium"  # Nova refuses those two at its highest effort.
            choices.adapted.append("reasoning_effort")

    def encode_request(self, request: ModelRequest, encoded: Encoded, choices: Choices) -> Json:
        if self._claude:
            body = self._claude_settings(request, encoded, choices)
        else:
            body = self._other_settings(choices)
        body["messages"] = encoded.raw_items
        schema = self.output_schema(request, encoded)
        if request.output and schema:
            form = {"name": request.output.name, "schema": codec.encode(schema).decode()}
            text_format = {"type": "json_schema", "structure": {"jsonSchema": form}}
            body.setdefault("outputConfig", {})["textFormat"] = text_format
        if system := instructions(request, choices, enforced=bool(schema)):
            body["system"] = [{"text": system}]
        if encoded.tools.raw is not None:
            body["toolConfig"] = {"tools": encoded.tools.raw}
            if (choice := choices.tool_choice) not in (None, "none"):
                forced = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
                body["toolConfig"]["toolChoice"] = forced
        elif any("toolUse" in block for item in encoded.items for block in item["content"]):
            body["toolConfig"] = {"tools": [{"toolSpec": _NO_TOOL}]}
        if choices.caching == "marks":
            self._add_marks(body, encoded)
        return body

    def with_options(self, body: Json) -> Json:
        if not (self._claude and self.option(_FIELDS, "thinking")):
            return super().with_options(body)
        # The user's `thinking` is already in the body, unless this request must go without.
        return merge(body, merge(dict(self.options), {_FIELDS: {"thinking": None}}))

    def _add_marks(self, body: Json, encoded: Encoded) -> None:
        marks = self.place_marks(encoded)
        if marks.instructions and "system" in body:
            body["system"].append(_CACHE_POINT)
        body["messages"] = list(encoded.raw_items)
        for last in marks.items:
            places = (at for at in range(last, -1, -1) if self._takes_mark(encoded.items[at]))
            if (at := next(places, None)) is not None:
                item = encoded.items[at]
                body["messages"][at] = {**item, "content": [*item["content"], _CACHE_POINT]}

    def _takes_mark(self, item: Json) -> bool:
        """Nova takes a cache point only after text, and Claude none after a document."""
        end = item["content"][-1]
        return item["role"] == "user" and ("document" not in end if self._claude else "text" in end)

    def _claude_settings(self, request: ModelRequest, encoded: Encoded, choices: Choices) -> Json:
        betas = (self.option(_FIELDS) or {}).get("anthropic_beta", [claude.BINDING_BETA]) or ()
        drop_stale = self.facts.binds_thinking and claude.BINDING_BETA in betas
        tuning = claude.tune(
            request,
            encoded.items,
            choices,
            self.facts,
            own_thinking=self.option(_FIELDS, "thinking"),
            drop_stale=drop_stale,
        )
        fields: Json = {"thinking": tuning.thinking} if tuning.thinking else {}
        if drop_stale:
            fields["anthropic_beta"] = [claude.BINDING_BETA]
        if choices.tool_choice == "none":
            fields["tool_choice"] = {"type": "none"}
        # A limit is always sent, since with none Converse stops Claude at 4,096 tokens.
        return _settings(tuning.max_tokens, tuning.temperature, fields, tuning.effort)

    def _other_settings(self, choices: Choices) -> Json:
        # Some makers' models take the effort in a field of their own.
        effort = None if choices.effort == "none" else choices.effort
        fields: Json = {}
        if choices.effort and self.facts.maker in ("openai", "xai"):
            fields = {"reasoning": {"effort": choices.effort}}
        elif effort and self.facts.maker == "openai-oss":
            fields = {"reasoning_effort": effort}
        elif effort and self._nova:
            fields = {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}
        effort = None if fields else effort
        return _settings(choices.max_tokens, choices.temperature, fields, effort)

    def decode(self, body: Any) -> ModelResponse:
        return read(self, body)

    def stream_decoder(self, deltas: Deltas) -> StreamDecoder:
        return ConverseStream(self.decode, deltas)


def _settings(
    limit: int | None, temperature: float | None, fields: Json, effort: str | None
) -> Json:
    inference = {"maxTokens": limit, "temperature": temperature}
    body = {
        "inferenceConfig": {name: value for name, value in inference.items() if value is not None},
        _FIELDS: fields,
        "outputConfig": effort and {"effort": effort},
    }
    return {name: value for name, value in body.items() if value}


def _encode_attachment(file: Attachment) -> Json:
    source = {"bytes": file.data} if file.url is None else {"s3Location": {"uri": file.url}}
    if not file.is_image:
        name = re.sub(r"[^A-Za-z0-9-]+", " ", file.name or "")[:100].strip() or "Document"
        return {"document": {"name": name, "format": "pdf", "source": source}}
    kind = file.media_type.removeprefix("image/")
    return {"image": {"format": kind, "source": source}}


def _encode_result(result: ToolResult) -> Json:
    text = result.content if result.content.strip() else "(no text)"
    answer = {"toolUseId": result.call_id, "content": [{"text": text}]}
    return {"toolResult": answer | {"status": "error"} if result.is_error else answer}
