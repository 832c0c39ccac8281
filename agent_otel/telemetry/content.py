"""Turns prompts, answers, arguments and results into attributes, when capture is on.

A `gen_ai.*` attribute is capped and always valid JSON. Where replay needs more than fits, a second
attribute has it in pieces: an array of strings, which Tempo does not cut.
"""

import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.messages import Message, Prompt, Text
from agent_otel.telemetry import attributes as names, shortening
from agent_otel.telemetry.allowance import Allowance, Need, allowance_of
from agent_otel.telemetry.redaction import Redact, Scrubber, remembering

DEFAULT_MAX_BYTES = 2048
"""Where a default Tempo cuts an attribute, which would break its JSON."""
VERSION = 2
"""Of the form that is stored. Version 1 had no pieces and no digests."""

default_redact: Redact | None = None
"""Set by `setup(redact=)`, for the agents that have none of their own."""

_SWITCHES = (
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
)
_SDK_LIMITS = ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT")
_SPAN_BYTES = 450
"""A span's ids and times, and the attributes that it gets as it ends."""
_log = logging.getLogger("agent_otel")


def environment_says_capture() -> bool:
    value = os.environ.get(_SWITCHES[0]) or os.environ.get(_SWITCHES[1], "")
    return value.strip().upper() in ("SPAN_ONLY", "SPAN_AND_EVENT")


def max_bytes() -> int:
    """The cap on one attribute. The SDK's own limit lowers it, as the SDK cuts blindly."""
    own, *sdk = [os.environ.get(n, "") for n in ("AGENT_OTEL_MAX_CONTENT_BYTES", *_SDK_LIMITS)]
    cap = int(own) if own.isdecimal() else DEFAULT_MAX_BYTES
    return min(cap, next((int(limit) for limit in sdk if limit.isdecimal()), cap))


class Content:
    """Writes one run's content into its spans' attributes."""

    def __init__(self, redact: Redact | None) -> None:
        self.redact = redact or default_redact
        self._limit = max_bytes()
        redact = self.redact and remembering(self.redact)
        self._whole = Scrubber(redact)
        self._capped = Scrubber(redact, self._limit)
        self._allowance: Allowance
        self._has_input = False

    def span_started(self, trace_id: int, attributes: Json) -> None:
        """Call this for each span, before anything is written to it."""
        self._allowance = allowance_of(trace_id)
        self._allowance.count(attributes, _SPAN_BYTES)

    def count(self, *values: object) -> None:
        """Count towards the trace's size what a span gets later, and cannot do without."""
        self._allowance.count(values)

    def text(self, into: Json, name: str, text: object) -> None:
        with _LeftOutOnError(into, name):
            self._put(into, name, self._capped.value(str(text)), Need.DETAILS, str.encode)

    def value(self, into: Json, name: str, value: object) -> None:
        need = Need.RESULTS if name == names.TOOL_RESULT else Need.DETAILS
        with _LeftOutOnError(into, name):
            self._put(into, name, self._capped.value(value), need)

    def tools(self, into: Json, tools: Iterable[str]) -> None:
        if definitions := [{"type": "function", "name": name} for name in tools]:
            self._put(into, names.TOOL_DEFINITIONS, definitions, Need.DETAILS)

    def instructions(self, into: Json, text: str | None) -> None:
        """They are kept whole for people to read and compare, but only while the trace is small."""
        if text:
            is_small = self._allowance.has_room(len(text), Need.RESULTS)
            put = self._put_whole if is_small else self._put
            with _LeftOutOnError(into, names.SYSTEM_INSTRUCTIONS) as name:
                put(into, name, self._whole.parts([Text(text)]), Need.DETAILS)

    def prompt(self, into: Json, prompt: Prompt) -> None:
        with _LeftOutOnError(into, names.INPUT_MESSAGES) as name:
            self._put_whole(into, name, self._whole.messages([Message.user(prompt)]), Need.DETAILS)

    def answer(self, into: Json, answer: Message, reason: str, *, whole: bool = False) -> None:
        with _LeftOutOnError(into, names.OUTPUT_MESSAGES) as name:
            parts = self._whole.parts(answer.parts)
            value = [{"role": "assistant", "finish_reason": reason, "parts": parts}]
            if whole:
                self._put_whole(into, name, value, Need.REPLAY)
            else:
                self._put(into, name, value, Need.DETAILS)

    def input(self, into: Json, messages: Iterable[Message]) -> None:
        """A run's first input is kept whole, since a replay starts from it.

        Later ones are only compared, so digests will do for their long parts.
        """
        is_first, self._has_input = not self._has_input, True
        with _LeftOutOnError(into, names.INPUT_MESSAGES) as name:
            value = self._whole.messages(messages)
            size = len(codec.encode(value))
            is_wanted_whole = is_first or size <= self._limit
            if is_wanted_whole and self._allowance.has_room(size, Need.RESULTS):
                self._put_whole(into, name, value, Need.REPLAY)
                return
            has_room = self._allowance.has_room(self._limit, Need.RESULTS)
            short = self._digested(value, self._limit if has_room else 0, is_first)
            if short != value:
                _mark(into, names.CONTENT_CUT, name)
                into[names.CONTENT_VERSION] = VERSION
                if is_wanted_whole or not has_room:
                    self._shed(into, name)
            self._put_whole(into, name, short, Need.REPLAY, preview=value)

    def _digested(self, messages: list[Json], room: int, results_first: bool) -> list[Json]:
        if results_first:
            short = shortening.digested(messages, ["tool_call_response"], room)
            if self._allowance.has_room(len(codec.encode(short)), Need.DETAILS):
                return short
        return shortening.digested(messages, shortening.BODIES, room)

    def _put_whole(
        self, into: Json, name: str, value: Any, need: Need, preview: Any = None
    ) -> None:
        """Write a value in pieces if it is too long, and then as much of `preview` as fits."""
        if len(data := codec.encode(value)) <= self._limit:
            if self._take(into, name, len(data), need):
                into[name] = data.decode()
        elif self._take(into, name, len(data), need):
            into[names.PIECES[name]] = shortening.pieces(data, min(self._limit, DEFAULT_MAX_BYTES))
            into[names.CONTENT_VERSION] = VERSION
            self._put_cut(into, name, preview or value, Need.RESULTS, codec.encode)

    def _put(
        self,
        into: Json,
        name: str,
        value: Any,
        need: Need,
        encode: Callable[[Any], bytes] = codec.encode,
    ) -> None:
        if len(data := encode(value)) > self._limit:
            self._put_cut(into, name, value, need, encode)
        elif self._take(into, name, len(data), need):
            into[name] = data.decode()

    def _put_cut(
        self, into: Json, name: str, value: Any, need: Need, encode: Callable[[Any], bytes]
    ) -> None:
        marked = name in (names.TOOL_ARGUMENTS, names.TOOL_RESULT)  # No schema forbids it.
        newest = name == names.INPUT_MESSAGES
        data = shortening.fitted(value, self._limit, encode, marked=marked, newest=newest)
        _mark(into, names.CONTENT_CUT, name)
        if self._take(into, name, len(data), need):
            into[name] = data.decode()

    def _take(self, into: Json, name: str, size: int, need: Need) -> bool:
        if not (taken := self._allowance.take(size, need)):
            self._shed(into, name)
        return taken

    def _shed(self, into: Json, name: str) -> None:
        _mark(into, names.CONTENT_CUT, name)
        _mark(into, names.CONTENT_SHED, name)
        self._allowance.warn_once()


class _LeftOutOnError:
    """Capturing fails no run, and a redactor that raises lets nothing through."""

    def __init__(self, into: Json, name: str) -> None:
        self._into = into
        self._name = name

    def __enter__(self) -> str:
        return self._name

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception):
            return False
        _log.warning("Left out %s: capturing it raised %s.", self._name, type(error).__name__)
        _mark(self._into, names.CONTENT_CUT, self._name)
        return True


def _mark(into: Json, listing: str, name: str) -> None:
    if name not in (listed := into.get(listing, ())):
        into[listing] = (*listed, name)
