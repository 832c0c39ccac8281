"""What a wire format supplies, and the pieces that all formats share."""

import abc
import base64
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.memos import memos
from agent_otel.core.messages import Attachment, Message, Part, ToolCall, new_call_id
from agent_otel.core.model import Deltas, ModelRequest, OutputDefinition, ToolDefinition, Toolset
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage
from agent_otel.providers import attachments
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats import caching
from agent_otel.providers.formats.choices import Choices, OwnSettings
from agent_otel.providers.formats.stream import StreamDecoder
from agent_otel.schema import dialects

_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


@attrs.frozen
class ToolList:
    """A tool list as JSON, or None if it is empty, and how many cache marks it has."""

    raw: msgspec.Raw | None = None
    marks: int = 0


@attrs.define
class Encoded:
    """A request's history and tools in one format, kept from step to step.

    A format reads `items`, and puts `raw_items` in the body: the same values, already JSON. To
    send an item changed, it puts a changed copy in the place of the raw one.
    """

    toolset: Toolset
    tools: ToolList = ToolList()
    items: list[Json] = attrs.Factory(list)
    raw_items: list[msgspec.Raw] = attrs.Factory(list)
    answered: int = 0
    """How many items came before the model's own last reply."""


@attrs.frozen(kw_only=True, eq=False)
class Format(abc.ABC):
    """Writes one model's requests and reads its replies."""

    name: ClassVar[str]
    """Its key in `ProviderTool` and `provider_options`."""
    files_in_results: ClassVar[bool] = False
    """Whether every model of the format takes attachments inside a tool's result."""
    late_hosted_results: ClassVar[bool] = False
    """Whether a tool that the provider runs may give its result a reply later."""
    opening: ClassVar[Json | None] = None
    """The item to put first when the format needs a user turn there and the history has none."""

    model: str
    source: str
    """Marks this model's replies: see `Message.source`."""
    options: Mapping[str, Any]
    """The user's own body fields."""
    facts: Facts

    @property
    @abc.abstractmethod
    def dialect(self) -> dialects.Dialect: ...

    @property
    @abc.abstractmethod
    def own_settings(self) -> OwnSettings: ...

    @functools.cached_property
    def own_marks(self) -> int:
        return caching.count_marks(self.options)

    def option(self, *path: str) -> Any:
        """A field of the user's options, or None."""
        value: Any = self.options
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    @property
    def legal_id(self) -> re.Pattern[str]:
        return _CALL_ID

    @property
    def file_limits(self) -> attachments.FileLimits:
        return attachments.OPENAI

    @abc.abstractmethod
    def encode_tools(self, tools: Toolset) -> list[Json]:
        """The tool list. Called once for each `Toolset`."""

    def mark_tools(self, entries: list[Json]) -> list[Json]:
        """The tool list with a cache mark at its end."""
        return caching.with_last_marked(entries, caching.MARK)

    def history(self, request: ModelRequest) -> tuple[Message, ...]:
        """The messages to send."""
        return request.messages

    @abc.abstractmethod
    def encode_message(self, message: Message, before: Encoded) -> list[Json]:
        """The items for a message from `Translator`. Called once a run for each."""

    def join(self, last: Json, item: Json) -> list[Json] | None:
        """What to send in place of two neighbouring items that the API refuses as they are."""
        return None

    def adapt(self, choices: Choices) -> None:  # noqa: B027
        """Change what the API has no way to say."""

    @abc.abstractmethod
    def encode_request(self, request: ModelRequest, encoded: Encoded, choices: Choices) -> Json:
        """The body, before the user's options."""

    def with_options(self, body: Json) -> Json:
        return merge(body, self.options) if self.options else body

    @abc.abstractmethod
    def decode(self, body: Any) -> ModelResponse:
        """The reply in a parsed 200 body. Build it with `reply()`."""

    def read(self, data: bytes) -> ModelResponse:
        """The same from the body's bytes."""
        return self.decode(codec.decode(data))

    @abc.abstractmethod
    def stream_decoder(self, deltas: Deltas) -> StreamDecoder: ...

    def parameters(self, tool: ToolDefinition) -> Json:
        return dialects.tool_schema(tool.parameters, self.dialect)

    def may_enforce(self, output: OutputDefinition, encoded: Encoded) -> bool:
        rule = self.facts.output_schema
        allowed = rule == "always" or (rule == "without_tools" and encoded.tools.raw is None)
        return allowed and output.name not in self.facts.refused_outputs

    def output_schema(self, request: ModelRequest, encoded: Encoded) -> Json | None:
        """The schema for the API to enforce, if there is one and it can."""
        if request.output and self.may_enforce(request.output, encoded):
            return dialects.output_schema(request.output, self.dialect)
        return None

    def place_marks(self, encoded: Encoded) -> caching.Marks:
        return caching.place(encoded.items, encoded.answered, self.own_marks + encoded.tools.marks)

    def wants_breakpoint(self, system: str, encoded: Encoded, choices: Choices) -> bool:
        """Whether OpenAI should store the tools and instructions apart, for the next run."""
        if not (system and choices.caching == "key" and self.facts.cache_breakpoints):
            return False
        return len(system) + len(encoded.tools.raw or b"") >= caching.SHORTEST_PREFIX_BYTES

    def paused_token(self, request: ModelRequest) -> str | None:
        """The provider's token for going on with the reply that ends the history."""
        if request.messages and request.messages[-1].source == self.source:
            return memos(request.messages[-1]).get("token")
        return None

    def provider_tools(self, tools: Toolset) -> list[Json]:
        return [dict(own) for tool in tools.hosted if (own := tool.definitions.get(self.name))]

    def reply(
        self,
        parts: Iterable[Part],
        usage: Usage,
        finish_reason: str,
        id: str | None = None,
        model: str | None = None,
        service_tier: str | None = None,
    ) -> ModelResponse:
        """A reply from this model. Whole calls make it `tool_call`, whatever its label."""
        message = Message("assistant", parts, self.source)
        if finish_reason in ("stop", "tool_call"):
            finish_reason = "tool_call" if message.tool_calls else "stop"
        return ModelResponse(message, usage, finish_reason, id, model, None, service_tier)


def merge(ours: Json, theirs: Mapping[str, Any]) -> Json:
    merged = dict(ours)
    for key, value in theirs.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(ours.get(key), dict):
            merged[key] = merge(ours[key], value)
        else:
            merged[key] = value
    return merged


def url_of(file: Attachment) -> str:
    return (
        file.url or f"data:{file.media_type};base64,{base64.b64encode(file.data or b'').decode()}"
    )


def instructions(request: ModelRequest, choices: Choices, *, enforced: bool) -> str:
    """The system prompt. It states the output's schema unless that is `enforced` by the API."""
    text = request.instructions or ""
    if request.output and not enforced:
        choices.adapted.append("output_schema")
        schema = codec.encode(request.output.schema).decode()
        ask = f"Give your final answer as bare JSON that fits this JSON Schema: {schema}"
        return f"{text}\n\n{ask}".lstrip()
    return text if text.strip() else ""


def openai_output(wire: Format, request: ModelRequest, encoded: Encoded) -> Json | None:
    """The output's schema for either of OpenAI's APIs. What strict mode cannot hold goes loose."""
    if not (request.output and wire.may_enforce(request.output, encoded)):
        return None
    strict = wire.output_schema(request, encoded)
    schema = strict or dialects.tool_schema(request.output.schema, wire.dialect)
    return {"name": request.output.name, "schema": schema, "strict": strict is not None}


def tool_call(call_id: str | None, name: str, arguments: Any, native: Any = None) -> ToolCall:
    """A call from the wire, whose id may be missing and whose arguments may be JSON text."""
    parsed = arguments
    if isinstance(arguments, str):
        try:
            parsed = codec.decode(arguments) if arguments.strip() else None
            if isinstance(parsed, str) and parsed.startswith("{"):  # Encoded twice.
                parsed = codec.decode(parsed)
        except ValueError, RecursionError:
            parsed = arguments
    call_id = call_id or new_call_id()
    if parsed is None or isinstance(parsed, dict):
        return ToolCall(call_id, name, parsed or {}, native=native)
    text = arguments if isinstance(arguments, str) else codec.encode(arguments).decode()
    return ToolCall(call_id, name, {}, malformed=text, native=native)
