"""What listeners and streams are told, as frozen records."""

from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.later import Later
from agent_otel.core.messages import Message, Prompt
from agent_otel.core.model import ToolDefinition
from agent_otel.core.results import ModelResponse, Raw, RunResult
from agent_otel.core.stored import message_to_json
from agent_otel.core.usage import Usage


class Event(msgspec.Struct, frozen=True):
    invocation_id: str

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON-safe data, with its class name under `type`. Includes content."""
        data: dict[str, Any] = {"type": type(self).__name__}
        for field in self.__struct_fields__:
            name = field.removeprefix("_")
            value = getattr(self, name)
            try:
                # The round trip leaves what any JSON library accepts: no NaN, no lone surrogate.
                data[name] = codec.decode(codec.encode(_json(name, value)))
            except TypeError, ValueError, RecursionError:  # A tool may return anything.
                data[name] = codec.clean(str(value))
        return data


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
        own = [field.alias for field in attrs.fields(type(value))]
        return {n: _json(n, getattr(value, n)) for n in own + derived}
    return value


class PromptingAgent(Event, frozen=True):
    agent: str
    prompt: Prompt | None
    parent_invocation_id: str | None
    parent_tool_invocation_id: str | None


class _StepEvent(Event, frozen=True):
    step_number: int
    provider: str
    model: str
    is_final_step: bool


class StartingStep(_StepEvent, frozen=True):
    messages: tuple[Message, ...]
    options: Mapping[str, Any]


class StepCompleted(_StepEvent, frozen=True):
    response: ModelResponse
    time_ms: float


class StepFailed(_StepEvent, frozen=True):
    exception: BaseException
    time_ms: float


class _ToolEvent(Event, frozen=True):
    tool_invocation_id: str
    tool: ToolDefinition | None
    arguments: Mapping[str, Any]
    tool_name: str
    tool_call_id: str | None


class InvokingTool(_ToolEvent, frozen=True):
    pass


class ToolInvoked(_ToolEvent, frozen=True):
    result: Any
    time_ms: float


class ToolFailed(_ToolEvent, frozen=True):
    exception: BaseException
    time_ms: float


class ToolProgress(Event, frozen=True):
    """What a running tool passed to `RunContext.progress`."""

    tool_invocation_id: str
    data: Any


class HistoryCompacted(Event, frozen=True):
    """What the model is sent was made smaller. The counts are estimates."""

    tokens_before: int
    tokens_after: int


class ToolsSearched(Event, frozen=True):
    mode: str
    query: str
    tools_found: tuple[str, ...]


class ToolApprovalRequested(Event, frozen=True):
    id: str
    name: str
    arguments: Mapping[str, Any]


class ToolApprovalResolved(Event, frozen=True):
    id: str
    name: str
    arguments: Mapping[str, Any]
    approved: bool
    reason: str | None


class AgentFailedOver(Event, frozen=True):
    provider: str
    model: str
    exception: BaseException


class AgentPrompted(Event, frozen=True):
    result: RunResult[Any]


class AgentFailed(Event, frozen=True):
    prompt: Prompt | None
    exception: BaseException
    _messages: Later[Message]
    usage: Usage

    @property
    def messages(self) -> tuple[Message, ...]:
        return tuple(self._messages.get())


class TextDelta(Event, frozen=True):
    text: str


class ReasoningDelta(Event, frozen=True):
    text: str


class TextRetracted(Event, frozen=True):
    """Drop `text`, the end of what was streamed so far: another answer takes its place."""

    text: str


class ToolCallDelta(Event, frozen=True):
    """A piece of a call's arguments, as JSON text."""

    tool_call_id: str
    tool_name: str
    text: str


class ToolCallRetracted(Event, frozen=True):
    """Drop this call's deltas so far: its answer failed or was replaced."""

    tool_call_id: str


class PartialOutput(Event, frozen=True):
    """The typed answer so far, as JSON data that nothing has validated."""

    value: Any
