"""What the formats share in reading a streamed reply."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from agent_otel.core import codec
from agent_otel.core.errors import ProviderError
from agent_otel.core.messages import Reasoning, Text, new_call_id
from agent_otel.core.model import Deltas
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import NO_USAGE, Usage
from agent_otel.providers.formats.sse import SSEParser

# Gateways send heartbeats as data too: `null`, `ping`, `[]`, `: keepalive`.
_EVENT_STARTS = (b"{", b"[DONE]")


class OpenCall(msgspec.Struct, frozen=True):
    """A tool call whose arguments are on their way. The reply's `ToolCall` must have its `id`."""

    id: str
    name: str


class StreamDecoder(abc.ABC):
    """Builds a reply from a stream, telling `deltas` of output on the way.

    `decode` is the format's reader of plain replies.
    """

    finished = False
    """Set it once nothing more can follow, and the sender soon stops waiting for the body's end."""

    def __init__(self, decode: Callable[[Any], ModelResponse], deltas: Deltas) -> None:
        self.decode = decode
        self.deltas = deltas
        self._has_arguments: dict[str, bool] = {}  # For each call that `deltas` was told of.
        self._events = SSEParser()

    # For the sender.

    def feed(self, chunk: bytes) -> list[bytes]:
        events = [data for data in self._events.feed(chunk) if data.startswith(_EVENT_STARTS)]
        for data in events:
            self.event(data)
        return events

    def close(self) -> ModelResponse:
        for data in self._events.close():
            with contextlib.suppress(ValueError):  # The body was cut inside this event.
                if data.startswith(_EVENT_STARTS):
                    self.event(data)
        return self._with_calls_told(self.response())

    def whole(self, body: Any) -> ModelResponse:
        """The reply of a server that did not stream it."""
        reply = self.decode(body)
        for part in reply.message.parts:
            if type(part) is Text and part.text:
                self.deltas.text(part.text)
            elif type(part) is Reasoning and part.text:
                self.deltas.reasoning(part.text)
        return self._with_calls_told(reply)

    def _with_calls_told(self, reply: ModelResponse) -> ModelResponse:
        for call in reply.tool_calls:
            if not self._has_arguments.get(call.id):
                text = call.malformed or codec.encode(call.arguments).decode()
                self.deltas.tool_call(call.id, call.name, text)
        return reply

    # For a format to supply.

    @abc.abstractmethod
    def event(self, data: bytes) -> None:
        """Take one event's data. Raise `ProviderError` for an error event."""

    @abc.abstractmethod
    def response(self) -> ModelResponse:
        """The whole reply. Raise `incomplete_stream()` if the terminal event never came."""

    def usage(self) -> Usage:
        """The usage seen so far, which counts even if the stream then fails."""
        return NO_USAGE

    # For a format to use.

    def load(self, data: bytes) -> Any:
        """An event's JSON. Once one holds half an emoji, deltas are mended on their way."""
        try:
            return msgspec.json.decode(data)
        except ValueError:
            if type(self.deltas) is not _Mended:
                self.deltas = _Mended(self.deltas)
            return codec.decode(data)

    def open_call(self, call_id: str | None, name: str) -> OpenCall:
        """Announce a call, under a new id if its own is missing or taken."""
        if not call_id or call_id in self._has_arguments:
            call_id = new_call_id()
        self._has_arguments[call_id] = False
        self.deltas.tool_call(call_id, name, "")
        return OpenCall(call_id, name)

    def add_arguments(self, call: OpenCall, text: str) -> None:
        if text.strip():
            self._has_arguments[call.id] = True
        if text:
            self.deltas.tool_call(call.id, call.name, text)


class _Unheard:
    """The `Deltas` of a reply that no one listens to."""

    def text(self, text: str, /) -> None: ...

    def reasoning(self, text: str, /) -> None: ...

    def tool_call(self, call_id: str, name: str, text: str, /) -> None: ...

    def usage(self, usage: Usage, /) -> None: ...


UNHEARD = _Unheard()


class Relay:
    """Passes deltas on. A subclass changes some of them."""

    def __init__(self, deltas: Deltas) -> None:
        self._deltas = deltas

    def text(self, text: str, /) -> None:
        self._deltas.text(text)

    def reasoning(self, text: str, /) -> None:
        self._deltas.reasoning(text)

    def tool_call(self, call_id: str, name: str, text: str, /) -> None:
        self._deltas.tool_call(call_id, name, text)

    def usage(self, usage: Usage, /) -> None:
        self._deltas.usage(usage)


class _Mended(Relay):
    """Holds half an emoji until its other half comes: alone, it cannot even be printed."""

    _half = ""

    def text(self, text: str, /) -> None:
        super().text(self._whole(text))

    def reasoning(self, text: str, /) -> None:
        super().reasoning(self._whole(text))

    def tool_call(self, call_id: str, name: str, text: str, /) -> None:
        super().tool_call(call_id, name, self._whole(text))

    def _whole(self, text: str) -> str:
        text = self._half + text
        self._half = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
        return codec.clean(text.removesuffix(self._half))


def incomplete_stream() -> ProviderError:
    return ProviderError(
        "The stream ended before the reply was complete.", code="incomplete_stream"
    )
