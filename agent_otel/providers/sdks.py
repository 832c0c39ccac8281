"""Reads what a hand-written loop sends to a vendor's SDK and gets back, as dicts or as objects.

The API is told from the shape of the data, since one provider may serve several.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError, ProviderError
from agent_otel.core.messages import Message, Part, Reasoning, Role, Text, ToolCall, ToolResult
from agent_otel.core.model import ModelRequest
from agent_otel.core.results import ModelResponse, Raw
from agent_otel.core.usage import NO_USAGE
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats.base import Format, tool_call

_UNDERSCORED = re.compile(r"_([a-z])")


def read_reply(reply: object) -> ModelResponse:
    """A whole reply, decoded by its wire format. One that failed keeps the usage that it cost."""
    body = _fields(reply)
    if not body.keys().isdisjoint({"candidates", "promptFeedback", "prompt_feedback"}):
        body = _camel_case(body)
    try:
        wire = _format_of(body)
        response = wire.decode(body) if wire else None
    except ProviderError as error:
        return ModelResponse(Message("assistant", ()), error.billed or NO_USAGE, "error")
    except LookupError, TypeError, ValueError, AttributeError:
        response = None
    if response is None:
        raise ConfigurationError(
            f"record() cannot read this {type(reply).__name__}. It takes a whole reply of OpenAI's "
            "Chat or Responses, Anthropic's Messages, Gemini or Bedrock's Converse. "
            "For anything else, pass usage=, text= and tool_calls=."
        )
    metadata = _fields(body.get("ResponseMetadata"))
    request_id = getattr(reply, "_request_id", None) or metadata.get("RequestId")
    return attrs.evolve(response, raw=Raw(200, {}, request_id))


def _format_of(body: Json) -> Format | None:
    # Imported here, since most programs never record a reply.
    from agent_otel.providers.formats import chat, converse, gemini, messages, responses
    from agent_otel.providers.presets import Preset

    # What a format is told of its model matters only to requests.
    plain: Json = {"model": "", "source": "sdk", "options": {}, "facts": Facts()}
    if "choices" in body:
        return chat.ChatCompletions(**plain, preset=Preset(""))
    if "candidates" in body or "promptFeedback" in body:
        return gemini.GenerateContent(**plain, on_vertex=False)
    if "stopReason" in body:
        return converse.Converse(**plain)
    if isinstance(body.get("output"), list):
        return responses.Responses(**plain)
    if isinstance(body.get("content"), list):
        return messages.Messages(**plain, on_vertex=False, moves_mark=False, has_binding_beta=False)
    return None


def _camel_case(value: Any) -> Any:
    """Google's SDK writes its dicts in snake case. A call's `args` are the model's own."""
    if isinstance(value, list):
        return [_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        _UNDERSCORED.sub(lambda m: m[1].upper(), key): item if key == "args" else _camel_case(item)
        for key, item in value.items()
        if item is not None
    }


def read_request(messages: object, instructions: object) -> ModelRequest:
    """System messages join the instructions. What is neither text nor a call gets a placeholder."""
    system, read = [*read_parts(instructions)], list[Message]()
    for item in _items(messages):
        if isinstance(item, Message):
            read.append(item)
            continue
        fields = _fields(item)
        if fields.get("role") in ("system", "developer"):
            system += read_parts(fields)
            continue
        parts = read_parts(fields or item)
        for role, group in itertools.groupby(parts, lambda part: _role(part, fields)):  # noqa: B023
            read.append(Message(role, group))
    text = "\n\n".join(part.text for part in system if type(part) is Text)
    return ModelRequest(tuple(read), text or None)


def _role(part: Part, message: Json) -> Role:
    if type(part) is ToolResult:
        return "tool"
    is_answer = type(part) in (ToolCall, Reasoning) or message.get("role") in ("assistant", "model")
    return "assistant" if is_answer or str(message.get("type")).endswith("_call") else "user"


def read_parts(content: object) -> Iterator[Part]:
    """The parts in some text, a block, a message, or a list of those."""
    for item in _items(content):
        if isinstance(item, Part):
            yield item
        elif isinstance(item, str):
            yield from [Text(item)] if item else []
        elif block := _fields(item):
            yield from _block(_plain_keys(block))
        else:
            yield Text(f"<{type(item).__name__}>")


def _block(block: Json) -> Iterable[Part]:
    kind = str(block.get("type", ""))
    if block.get("role") == "tool" and "toolcallid" in block:
        return [_result(block)]
    if "role" in block or "parts" in block:
        held = ("content", "parts", "refusal", "toolcalls")
        return [part for key in held for part in read_parts(block.get(key))]
    if call := _any_of(block, "tooluse", "functioncall", "function", "custom"):
        return [_call(block | _plain_keys(_fields(call)))]
    if result := _any_of(block, "toolresult", "functionresponse"):
        return [_result(_plain_keys(_fields(result)))]
    if kind in ("tool_use", "function_call", "custom_tool_call"):
        return [_call(block)]
    if kind == "tool_result" or kind.endswith("_call_output"):
        return [_result(block)]
    if kind in ("thinking", "redacted_thinking", "reasoning"):
        return [Reasoning(_text(_any_of(block, "thinking", "summary")))]
    if thought := block.get("reasoningcontent"):
        return [Reasoning(_text(_fields(thought).get("reasoningText")))]
    if (text := _any_of(block, "text", "refusal")) is not None:
        return [Reasoning(str(text)) if block.get("thought") else Text(str(text))]
    if "json" in block:
        return [Text(codec.encode(block["json"]).decode())]
    return [] if "cachepoint" in block else [Text(f"<{kind or next(iter(block), 'empty')}>")]


def _call(call: Json) -> ToolCall:
    name = str(call.get("name"))
    return tool_call(_call_id(call), name, _any_of(call, "arguments", "input", "args"))


def _result(result: Json) -> ToolResult:
    text = _text(_any_of(result, "content", "output"))
    if "response" in result:
        text = codec.encode(result["response"]).decode()
    is_error = bool(result.get("iserror")) or result.get("status") == "error"
    return ToolResult(_call_id(result), str(result.get("name", "")), text, is_error)


def _call_id(fields: Json) -> str:
    """Gemini may give none. A random one would make each request look like a new history."""
    return str(_any_of(fields, "callid", "toolcallid", "tooluseid", "id", "name"))


def _text(content: object) -> str:
    return "\n".join(part.text for part in read_parts(content) if type(part) is Text)


def _items(value: Any) -> Iterable[Any]:
    is_one = isinstance(value, (str, bytes, Mapping)) or hasattr(value, "model_dump")
    return () if value is None else [value] if is_one or not isinstance(value, Iterable) else value


def _fields(value: Any) -> Json:
    """The fields of a dict or of an SDK's object, under their names on the wire."""
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "model_dump"):
        return {}
    return dict(value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False))


def _plain_keys(fields: Json) -> Json:
    """`tool_use_id` and `toolUseId` are one key."""
    return {str(k).replace("_", "").lower(): v for k, v in fields.items() if v is not None}


def _any_of(fields: Json, *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)
