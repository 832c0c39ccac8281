"""What a run notes beside its messages. Together they are its journal.

`runtime.state.State` adds a journal up. No record points at a position in a history, so a history
that was cut or edited still reads. Users store these: `stored.py` has their JSON.
"""

from typing import Any, Literal

import msgspec

from agent_otel.core.messages import Message, Record
from agent_otel.core.results import ModelResponse, StopReason
from agent_otel.core.usage import NO_USAGE, Usage

STORED_APART = Message("assistant", ())
"""Stands in a stored `ModelAnswered` for its message, which comes just before the record."""


class RunStarted(Record, frozen=True):
    """A run began, or went on. `prompt` is a digest, and `origin` leads to its span."""

    invocation_id: str
    origin: dict[str, str]
    prompt: str | None = None
    again: bool = False
    """It is a later attempt of the stored run with this id."""


class Prompted(Record, frozen=True):
    """The message before this is the run's prompt."""


class PromptHeld(Record, frozen=True):
    """A prompt that came with decisions waits, since the calls paused again."""

    messages: tuple[Message, ...]


class Prefix(msgspec.Struct, frozen=True):
    """Checksums of what a provider may have cached of a request."""

    instructions: int
    tools: int
    length: int
    first_and_last: int
    """Of those two of its `length` messages."""
    time: int


class ModelAnswered(Record, frozen=True):
    """The facts of the answer before this. None of its calls has started until a record says so."""

    response: ModelResponse
    provider: str | None = None
    model: str | None = None
    """None when middleware answered in a model's place."""
    unoffered: tuple[str, ...] = ()
    """The ids of its calls to tools that the request did not offer."""
    only_searched: bool = False
    prefix: Prefix | None = None
    tools_were_changed: bool = False
    """Middleware offered other tools than the agent's own."""


class Aside(Record, frozen=True):
    """Messages that the model sees and the conversation doesn't show.

    - `repair`: an answer that was refused, and our words on what is wrong with it.
    - `empty`: none; the answer had nothing in it.
    - `resume`: our words that ask for an interrupted run to be finished.
    - `replaced`: an answer after which middleware asked again, and its prompt. Never stored.
    """

    reason: Literal["repair", "empty", "resume", "replaced"]
    messages: tuple[Message, ...] = ()


class Reworded(Record, frozen=True):
    """Middleware changed the text of the latest answer, which was saved before it paused."""

    text: str


class CallStarted(Record, frozen=True):
    """Saved before a tool may act. `key` stays the same if the call is tried again."""

    call_id: str
    key: str


class CallSuspended(Record, frozen=True):
    """The run failed, and the call's result only stands in until a later run goes on with it."""

    call_id: str
    started: bool


class CallsGivenUp(Record, frozen=True):
    """No run will go on with the suspended calls: their results stand."""

    call_ids: tuple[str, ...] = ()


class OutcomeUnknown(Record, frozen=True):
    """A call timed out or was cut off, and may have acted."""

    name: str
    arguments: dict[str, Any]
    key: str | None = None


class SubAgentWrote(Record, frozen=True):
    """More of the journal of the `as_tool()` sub-agent that a call runs."""

    call_id: str
    messages: tuple[Message, ...] = ()


class Compacted(Record, frozen=True):
    """From here on, a model sees `messages` in place of all that came before.

    `earlier_ids` has checksums of the ids of earlier runs and approvals, so that a store need not
    read further back to tell that an id is new. `windows` has the sizes that models have stated.
    """

    messages: tuple[Message, ...]
    earlier_ids: str = ""
    windows: dict[str, int] = msgspec.field(default_factory=dict)


class Spending(Record, frozen=True):
    """What the run has used so far, over all its attempts and with its sub-agents."""

    usage: Usage = NO_USAGE
    cost_usd: float | None = None
    tool_calls: int = 0
    seconds: float = 0.0
    usage_known: bool = True
    cost_known: bool = True
    partial: bool = False
    """An attempt that ends here, or one before it, may have been billed for more than this."""

    @property
    def whole_usage(self) -> Usage:
        """Unknown as soon as one request's is: a partial sum would be too low."""
        return self.usage if self.usage_known else NO_USAGE

    @property
    def whole_cost(self) -> float | None:
        return self.cost_usd if self.cost_known else None


class RunEnded(Record, frozen=True):
    """`output` is set, as JSON data, only when it cannot be read from the answer's text."""

    stop_reason: StopReason
    output: Any = None
    text: str | None = None
    """What middleware said in a pause, which may have no answer of its own to hold it."""
