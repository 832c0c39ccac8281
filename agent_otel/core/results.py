"""What a model call and a run give back."""

import enum
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

import attrs

from agent_otel.core.later import Later
from agent_otel.core.messages import Message, ToolCall
from agent_otel.core.usage import NO_USAGE, Usage

Output_co = TypeVar("Output_co", covariant=True)


@attrs.frozen
class Raw:
    """The HTTP response behind a reply."""

    status: int
    headers: Mapping[str, str] = attrs.field(repr=False)
    request_id: str | None = None


@attrs.frozen
class ModelResponse:
    """One answer of a model.

    `finish_reason` is `stop`, `tool_call`, `length`, `content_filter`, or `pause` for a turn
    that the provider wants sent back to it. `id` and `model` are as the provider gave them.
    `adapted` names what the request left out or changed to suit this model, such as `temperature`.
    """

    message: Message
    usage: Usage = NO_USAGE
    finish_reason: str = "stop"
    id: str | None = None
    model: str | None = None
    raw: Raw | None = None
    service_tier: str | None = None
    adapted: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.message.tool_calls


def rebuilt(response: ModelResponse, message: Message, raw: Raw | None) -> ModelResponse:
    """`attrs.evolve` for the two fields that change at every step, in a third of the time."""
    return ModelResponse(
        message,
        response.usage,
        response.finish_reason,
        response.id,
        response.model,
        raw,
        response.service_tier,
        response.adapted,
    )


class StopReason(enum.StrEnum):
    COMPLETED = "completed"
    MAX_STEPS = "max_steps"
    LENGTH = "length"
    CONTENT_FILTER = "content_filter"
    APPROVAL = "approval"
    ABANDONED = "abandoned"
    EMPTY = "empty"


def _later(messages: Iterable[Message] | Later[Message]) -> Later[Message]:
    return Later.of(messages)


@attrs.frozen(kw_only=True)
class RunResult(Generic[Output_co]):
    """A finished run. `usage` and `cost_usd` include its sub-agents.

    `output` is the text, or an instance of the agent's `output_type`. A typed run that was
    paused or abandoned has None there.
    """

    text: str
    output: Output_co
    _messages: Later[Message] = attrs.field(repr=False, converter=_later)
    steps: list[ModelResponse] = attrs.field(repr=False)
    usage: Usage
    cost_usd: float | None
    stop_reason: StopReason
    provider: str | None
    model: str | None
    invocation_id: str
    trace_id: str | None
    pending_approvals: list[ToolCall]
    origin: dict[str, str] = attrs.field(factory=dict, repr=False)

    @property
    def messages(self) -> list[Message]:
        """The whole history."""
        return self._messages.get()
