"""One request to a model: its body, where its deltas go, and the checks on its reply."""

import contextlib

import attrs

from agent_otel.core import codec
from agent_otel.core.errors import ProviderError
from agent_otel.core.memos import memo
from agent_otel.core.messages import HostedCall, HostedResult, ToolCall, ToolResult
from agent_otel.core.model import Deltas, ModelRequest, Toolset
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import NO_USAGE
from agent_otel.providers import think_tags, transcript
from agent_otel.providers.formats.base import Encoded, Format
from agent_otel.providers.formats.choices import choose, instruct
from agent_otel.providers.formats.stream import UNHEARD, Relay, StreamDecoder

CHOICE_IGNORED = "tool_choice_ignored"

_TOKENS_A_SECOND = 60
_HISTORY_WORTH_KEEPING = 16_000  # Bytes.


class Call:
    _stream: StreamDecoder | None = None
    _thoughts: think_tags.ThoughtsApart | None = None
    _held: _TextHeld | None = None

    def __init__(self, wire: Format, request: ModelRequest, timeout: float) -> None:
        if request.tools.deferred and not wire.facts.tool_search:
            request = attrs.evolve(request, tools=_undeferred(request))
        self.wire, self.request = wire, request
        self.choices = choices = choose(request, wire.facts, wire.own_settings)
        encoded = transcript.encode(wire, request, marks=choices.caching == "marks")
        if choices.tool_choice and self._would_lose_cache(encoded):
            instruct(choices)
        self._must_obey = choices.instruction is not None
        wire.adapt(choices)
        if choices.instruction:
            encoded = transcript.with_instruction(wire, encoded, choices.instruction)
        choices.stream = request.deltas is not None or self._may_outlast(timeout)
        self.body = codec.encode(wire.with_options(wire.encode_request(request, encoded, choices)))

    def _would_lose_cache(self, encoded: Encoded) -> bool:
        """Claude's cache of the history holds only while `tool_choice` stays the same."""
        facts = self.wire.facts
        return (
            self.choices.caching == "marks"
            and facts.maker == "anthropic"
            and facts.keeps_tool_choice
            and not self.request.tools.hosted  # If it ignored the instruction, they would run.
            and sum(map(len, encoded.raw_items)) > _HISTORY_WORTH_KEEPING
        )

    def _may_outlast(self, timeout: float) -> bool:
        """A plain reply is one long silence, so one that may be long is streamed."""
        streaming = self.wire.facts.streaming
        is_long = self.choices.expected_tokens > timeout * _TOKENS_A_SECOND
        wanted = streaming == "always" or (streaming == "when_long" and is_long)
        return wanted and "stream" not in self.wire.options

    def open_stream(self) -> StreamDecoder:
        deltas: Deltas = UNHEARD
        if (listener := self.request.deltas) is not None:
            if self._must_obey and self.request.tool_choice != "none":
                listener = self._held = _TextHeld(listener)
            deltas = self._thoughts = think_tags.ThoughtsApart(listener)
        self._stream = self.wire.stream_decoder(deltas)
        return self._stream

    def cancelled(self) -> None:
        """Count what the provider had reported by now."""
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # Misshapen counts.
            if self._stream and (usage := self._stream.usage()) != NO_USAGE:
                self._stream.deltas.usage(usage)

    def checked(self, reply: ModelResponse) -> ModelResponse:
        reply = think_tags.separated(reply, may_lack_opening=not self.wire.facts.maker)
        if self._must_obey and not _obeys(reply, self.request.tool_choice):
            raise ProviderError(
                f"The model was told {self.choices.instruction!r}, and did otherwise.",
                status=200,
                code=CHOICE_IGNORED,
                request_id=reply.raw.request_id if reply.raw else None,
                billed=reply.usage,
            )
        if self._thoughts:
            self._thoughts.close(reply)
        if self._held:
            self._held.release()
        if instruction := self.choices.instruction:
            # Later requests repeat it, since a cache and bound thinking need the same prefix.
            parts = [*reply.message.parts, memo(instruction=instruction)]
            reply = attrs.evolve(reply, message=attrs.evolve(reply.message, parts=parts))
        adapted = self.choices.adapted
        return attrs.evolve(reply, adapted=tuple(dict.fromkeys(adapted))) if adapted else reply


class _TextHeld(Relay):
    """Keeps text back until it is known not to be an answer in place of a forced call."""

    def __init__(self, deltas: Deltas) -> None:
        super().__init__(deltas)
        self._pieces: list[str] = []

    def text(self, text: str, /) -> None:
        self._pieces.append(text)

    def release(self) -> None:
        if self._pieces:
            self._deltas.text("".join(self._pieces))


def _obeys(reply: ModelResponse, tool_choice: str | None) -> bool:
    if reply.finish_reason not in ("stop", "tool_call"):
        return True  # It was cut off, refused or paused, which the caller is told.
    if tool_choice == "none":
        return not reply.tool_calls
    if tool_choice == "required":
        return any(type(part) in (ToolCall, HostedCall) for part in reply.message.parts)
    return any(call.name == tool_choice for call in reply.tool_calls)


def _undeferred(request: ModelRequest) -> Toolset:
    """For a model that proves unable to defer: the search as a function, and what it has found."""
    tools = request.tools
    parts = (part for message in request.messages for part in message.parts)
    results = (part for part in parts if isinstance(part, (ToolResult, HostedResult)))
    names = dict.fromkeys(name for result in results for name in result.tools_found or ())
    found = [tools.deferred[name] for name in names if name in tools.deferred]
    search = [tools.search.tool] if tools.search else []
    return Toolset((*tools.loaded, *search, *found), hosted=tools.hosted)
