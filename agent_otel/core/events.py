"""What listeners and streams are told, as frozen records."""

from collections.abc import Mapping
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.later import Later
from agent_otel.core.messages import Message, Prompt
from agent_otel.core.model import ToolDefinition
from agent_otel.core.results import ModelResponse, Raw, RunResult
from agent_otel.core.stored import message_to_json
from agent_otel.core.usage import Usage


@attrs.frozen
class Event:
    invocation_id: str

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON-safe data, with its class name under `type`. Includes content."""
        data: dict[str, Any] = {"type": type(self).__name__}
        for name in _field_names(self):
            value = getattr(self, name)
            try:
                # The round trip leaves what any JSON library accepts: no NaN, no lone surrogate.
                data[name] = codec.decode(codec.encode(_json(name, value)))
            except TypeError, ValueError, RecursionError:  # A tool may return anything.
                data[name] = codec.clean(str(value))
        return data


def _field_names(record: Any) -> list[str]:
    return [field.alias for field in attrs.fields(type(record))]


def _json(name: str, value: Any) -> Any:
    if name == "tool":
        return value and value.name
    if isinstance(value, BaseException):
        return {"type": type(value).__name__, "message": str(value)}
    if isinstance(value, Message):
        return message_to_json(value)
    if isinstance(value, (list, tuple)):
        return [_json("", item) for item in value]
    if isinstance(value, Raw):  # Headers may hold cookies, which no queue should keep.
        return {"status": value.status, "request_id": value.request_id}
    if isinstance(value, (RunResult, ModelResponse)):
        derived = ["text", "tool_calls"] if isinstance(value, ModelResponse) else []
        return {n: _json(n, getattr(value, n)) for n in [*_field_names(value), *derived]}
    return value


@attrs.frozen
class PromptingAgent(Event):
    agent: str
    prompt: Prompt | None
    parent_invocation_id: str | None
    parent_tool_invocation_id: str | None


@attrs.frozen
class _StepEvent(Event):
    step_number: int
    provider: str
    model: str
    is_final_step: bool


@attrs.frozen
class StartingStep(_StepEvent):
    messages: tuple[Message, ...]
    options: Mapping[str, Any]


@attrs.frozen
class StepCompleted(_StepEvent):
    response: ModelResponse
    time_ms: float


@attrs.frozen
class StepFailed(_StepEvent):
    exception: BaseException
    time_ms: float


@attrs.frozen
class _ToolEvent(Event):
    tool_invocation_id: str
    tool: ToolDefinition | None
    arguments: Mapping[str, Any]
    tool_name: str
    tool_call_id: str | None


@attrs.frozen
class InvokingTool(_ToolEvent):
    pass


@attrs.frozen
class ToolInvoked(_ToolEvent):
    result: Any
    time_ms: float


@attrs.frozen
class ToolFailed(_ToolEvent):
    exception: BaseException
    time_ms: float


@attrs.frozen
class ToolProgress(Event):
    """What a running tool passed to `RunContext.progress`."""

    tool_invocation_id: str
    data: Any


@attrs.frozen
class HistoryCompacted(Event):
    """What the model is sent was made smaller. The counts are estimates."""

    tokens_before: int
    tokens_after: int


@attrs.frozen
class ToolsSearched(Event):
    mode: str
    query: str
    tools_found: tuple[str, ...]


@attrs.frozen
class ToolApprovalRequested(Event):
    id: str
    name: str
    arguments: Mapping[str, Any]


@attrs.frozen
class ToolApprovalResolved(Event):
    id: str
    name: str
    arguments: Mapping[str, Any]
    approved: bool
    reason: str | None


@attrs.frozen
class AgentFailedOver(Event):
    provider: str
    model: str
    exception: BaseException


@attrs.frozen
class AgentPrompted(Event):
    result: RunResult[Any]


@attrs.frozen
class AgentFailed(Event):
    prompt: Prompt | None
    exception: BaseException
    _messages: Later[Message] = attrs.field(repr=False)
    usage: Usage

    @property
    def messages(self) -> tuple[Message, ...]:
        return tuple(self._messages.get())


@attrs.frozen
class TextDelta(Event):
    text: str


@attrs.frozen
class ReasoningDelta(Event):
    text: str


@attrs.frozen
class TextRetracted(Event):
    """Drop `text`, the end of what was streamed so far: another answer takes its place."""

    text: str


@attrs.frozen
class ToolCallDelta(Event):
    """A piece of a call's arguments, as JSON text."""

    tool_call_id: str
    tool_name: str
    text: str


@attrs.frozen
class ToolCallRetracted(Event):
    """Drop this call's deltas so far: its answer failed or was replaced."""

    tool_call_id: str


@attrs.frozen
class PartialOutput(Event):
    """The typed answer so far, as JSON data that nothing has validated."""

    value: Any
