"""OpenAI's Responses format, at OpenAI and on Azure."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, cast

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.messages import (
    SEARCH_TOOL,
    Attachment,
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
)
from agent_otel.core.model import Deltas, ModelRequest, ToolDefinition, Toolset
from agent_otel.core.results import ModelResponse
from agent_otel.providers.formats import caching
from agent_otel.providers.formats.base import Encoded, Format, instructions, openai_output, url_of
from agent_otel.providers.formats.choices import Choices, OwnSettings
from agent_otel.providers.formats.responses_reply import ResponsesStream, read, text_of
from agent_otel.providers.formats.stream import StreamDecoder
from agent_otel.schema import dialects

_NAMESPACE = "tool_group_"
_NAMESPACE_SIZE = 9  # OpenAI advises fewer than ten functions in each.


@attrs.frozen(kw_only=True, eq=False)
class Responses(Format):
    name = "openai"
    files_in_results = True
    dialect = dialects.OPENAI

    @functools.cached_property
    def own_settings(self) -> OwnSettings:
        return OwnSettings(self.option("reasoning", "effort"), self.option("max_output_tokens"))

    def encode_tools(self, tools: Toolset) -> list[Json]:
        entries = [self._function(tool) for tool in tools.loaded] + self.provider_tools(tools)
        if search := tools.search:
            entry: Json = {"type": "tool_search"}
            if search.mode == "local":
                entry["execution"] = "client"
                entry["description"] = search.tool.description
                entry["parameters"] = self.parameters(search.tool)
            entries.append({**entry, **search.provider_options.get(self.name, {})})
        return entries + self._deferred(tools.deferred, tools)

    def _function(self, tool: ToolDefinition) -> Json:
        # Left unsaid, `strict` is on, and makes every optional parameter required.
        return {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": self.parameters(tool),
            "strict": False,
        }

    def _deferred(self, names: Iterable[str], tools: Toolset) -> list[Json]:
        """The definitions of deferred tools, each inside its namespace if it has one."""
        groups = self._namespaces(tools)
        entries: dict[str, Json] = {}
        for name in names:
            function = {**self._function(tools.deferred[name]), "defer_loading": True}
            if group := groups.get(name):
                entries.setdefault(group["name"], {**group, "tools": []})["tools"].append(function)
            else:
                entries[name] = function
        return list(entries.values())

    def _namespaces(self, tools: Toolset) -> Mapping[str, Json]:
        """Each deferred tool's group. The model sees a group's description, and not its tools'."""
        if not self.facts.namespaces or len(tools.deferred) <= _NAMESPACE_SIZE:
            return {}
        if Responses not in tools.cache:
            names = list(tools.deferred)
            groups = tools.cache[Responses] = {}
            for number, start in enumerate(range(0, len(names), _NAMESPACE_SIZE), 1):
                members = names[start : start + _NAMESPACE_SIZE]
                about = f"Functions: {', '.join(members)}."
                group = {"type": "namespace", "name": f"{_NAMESPACE}{number}", "description": about}
                groups |= dict.fromkeys(members, group)
        return cast("Mapping[str, Json]", tools.cache[Responses])

    def encode_message(self, message: Message, before: Encoded) -> list[Json]:
        parts, tools = message.parts, before.toolset
        if message.role == "user":
            content = [_content(p) for p in parts if isinstance(p, (Text, Attachment))]
            plain = all(piece["type"] == "input_text" for piece in content) and len(content) < 2
            return [{"role": "user", "content": message.text if plain else content}]
        if message.role == "tool":
            return [self._output(part, tools) for part in parts if type(part) is ToolResult]
        # Item ids tie reasoning to what follows it, so a reply goes back whole or with no ids.
        if message.source and all(_unchanged(part, tools) for part in parts):
            return self._replay(parts, tools)
        text = "\n\n".join([part.text for part in parts if type(part) is Text and part.text])
        # OpenAI infers the type; llama-server does not.
        said = [{"type": "message", "role": "assistant", "content": text}] if text else []
        return said + [self._call(part, tools) for part in parts if type(part) is ToolCall]

    def _replay(self, parts: tuple[Part, ...], tools: Toolset) -> list[Json]:
        items = [
            self._call(part, tools, native) if type(part) is ToolCall else native
            for part in parts
            if (native := getattr(part, "native", None))
        ]
        while items and items[-1].get("type") == "reasoning":  # Refused with no item after it.
            items.pop()
        return items

    def _call(self, call: ToolCall, tools: Toolset, native: Json | None = None) -> Json:
        item = {**(native or {}), "call_id": call.id}
        if _is_search(call.name, tools):
            search = {"type": "tool_search_call", "execution": "client", "status": "completed"}
            return {**search, **item, "arguments": call.arguments}
        item.update(type="function_call", name=call.name)
        if not _same_arguments(item.get("arguments"), call):
            item["arguments"] = codec.encode(call.arguments).decode()
        # A function that is deferred and in no group has a namespace of its own name.
        namespace = item.get("namespace") or ""
        if call.name in tools.deferred:
            group = self._namespaces(tools).get(call.name)
            item["namespace"] = namespace or (group["name"] if group else call.name)
        elif namespace == call.name or namespace.startswith(_NAMESPACE):
            del item["namespace"]
        return item

    def _output(self, result: ToolResult, tools: Toolset) -> Json:
        if _is_search(result.name, tools):
            return {
                "type": "tool_search_output",
                "execution": "client",
                "status": "completed",
                "call_id": result.call_id,
                "tools": self._deferred(result.tools_found or (), tools),
            }
        output: str | list[Json] = result.content
        if result.attachments:
            text = [_content(Text(result.content))] if result.content else []
            output = text + [_content(attachment) for attachment in result.attachments]
        return {"type": "function_call_output", "call_id": result.call_id, "output": output}

    def encode_request(self, request: ModelRequest, encoded: Encoded, choices: Choices) -> Json:
        body: Json = {"model": self.model, "input": encoded.raw_items}
        if form := openai_output(self, request, encoded):
            body["text"] = {"format": {"type": "json_schema", **form}}
        if system := instructions(request, choices, enforced=bool(form)):
            body |= self._instructed(system, encoded, choices)
        if choices.stream:
            body["stream"] = True
        if encoded.tools.raw is not None:
            body["tools"] = encoded.tools.raw
            if choice := choices.tool_choice:
                named = choice not in ("none", "required")
                body["tool_choice"] = {"type": "function", "name": choice} if named else choice
        if choices.max_tokens:
            body["max_output_tokens"] = choices.max_tokens
        if choices.effort:
            body["reasoning"] = {"effort": choices.effort}
        if choices.reasons and choices.stream and self.facts.summaries:
            body.setdefault("reasoning", {})["summary"] = "auto"
        if choices.temperature is not None:
            body["temperature"] = choices.temperature
        if choices.caching == "key":
            body["prompt_cache_key"] = caching.key(request)
        # Unstored reasoning can only be replayed encrypted. Models without any refuse the field.
        if self.option("store") is False and self.facts.efforts != ():
            body["include"] = ["reasoning.encrypted_content"]
        return body

    def _instructed(self, system: str, encoded: Encoded, choices: Choices) -> Json:
        """The field for the instructions. Where the cache needs that, they open the input."""
        marked = self.wants_breakpoint(system, encoded, choices)
        if "instructions" in self.options or not (marked or self.facts.instructions_in_input):
            return {"instructions": system}
        content = (
            [{"type": "input_text", "text": system, **caching.BREAKPOINT}] if marked else system
        )
        return {"input": [{"role": "developer", "content": content}, *encoded.raw_items]}

    def decode(self, body: Any) -> ModelResponse:
        return read(self, body)

    def stream_decoder(self, deltas: Deltas) -> StreamDecoder:
        return ResponsesStream(self.decode, deltas)


def _content(part: Text | Attachment) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    url = url_of(part)
    if part.is_image:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": url}
    return {"type": "input_file", "file_data": url, "filename": part.name or "document.pdf"}


def _is_search(name: str, tools: Toolset) -> bool:
    """Whether calls of this name go as search items, which need a search in the request."""
    if name != SEARCH_TOOL or tools.search is None:
        return False
    users_own = name in tools.deferred or any(tool.name == name for tool in tools.loaded)
    return tools.search.mode == "local" or not users_own


def _same_arguments(text: object, call: ToolCall) -> bool:
    try:
        return isinstance(text, str) and codec.decode(text) == call.arguments
    except ValueError, RecursionError:
        return False


def _unchanged(part: Part, tools: Toolset) -> bool:
    """Whether the item that a part came from can still stand for it."""
    if type(part) is Text:
        return part.native is not None and text_of(part.native.get("content")) == part.text
    if type(part) is ToolCall:
        kind = "tool_search_call" if _is_search(part.name, tools) else "function_call"
        return part.native is not None and part.native["type"] == kind
    return True
