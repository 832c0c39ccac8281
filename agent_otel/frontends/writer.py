"""What a protocol must be able to write."""

import abc
from collections.abc import Sequence
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.messages import ToolCall
from agent_otel.core.results import StopReason
from agent_otel.frontends.view import Call


@attrs.frozen
class Ending:
    """How a run ended: with a `stop_reason`, or else with an `error`."""

    metadata: codec.Json
    pending: Sequence[ToolCall] = ()
    stop_reason: StopReason | None = None
    error: str = ""
    error_code: str = ""


class Writer(abc.ABC):
    """One protocol's side of a response. Each method adds its events to `out`."""

    last_frame = b""

    def __init__(self) -> None:
        self.out = bytearray()

    def send(self, kind: str, /, **fields: Any) -> None:
        self.out += b"data: %b\n\n" % codec.encode({"type": kind, **fields})

    @abc.abstractmethod
    def start(self, metadata: codec.Json) -> None: ...

    @abc.abstractmethod
    def step(self, inner: bool = False) -> None:
        """An `inner` step, such as a handoff's, leaves the step before it open to `reword`."""

    @abc.abstractmethod
    def clear_step(self) -> None: ...

    @abc.abstractmethod
    def reword(self, text: str) -> None:
        """Put `text` for the reasoning and the text of the last step that is not an inner one."""

    def reserve(self, reasoning: str, text: str) -> None:
        """Keep a place for these, and send them when `reword` can no longer come. For `hold`."""
        raise NotImplementedError

    @abc.abstractmethod
    def reasoning(self, piece: str) -> None: ...

    @abc.abstractmethod
    def text(self, piece: str) -> None: ...

    @abc.abstractmethod
    def arguments(self, call: Call, piece: str) -> None: ...

    @abc.abstractmethod
    def call(self, call: Call) -> None:
        """The call is whole, whether or not its arguments came in pieces."""

    @abc.abstractmethod
    def progress(self, call: Call, data: Any) -> None: ...

    @abc.abstractmethod
    def outcome(self, call: Call) -> None: ...

    @abc.abstractmethod
    def end(self, ending: Ending, waiting: Sequence[Call]) -> None: ...
