"""Model calls and tool calls. Each counts once, however many libraries reported it."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import msgspec

from agent_otel.core.codec import Json
from agent_otel.core.usage import Usage
from agent_otel.telemetry import attributes as names
from agent_otel.telemetry.cost import cost_of
from agent_otel.traces import conventions, messages
from agent_otel.traces.conventions import first, is_ours
from agent_otel.traces.tree import Span, amount, strings

BY_START = operator.attrgetter("span.start")

_FINISH_REASONS = {
    "tool_calls": "tool_call",
    "tool_use": "tool_call",
    "function_call": "tool_call",
    "end_turn": "stop",
    "max_tokens": "length",
}


class ModelCall(msgspec.Struct, frozen=True, eq=False, dict=True):
    """One call of a model, retries included. None is unknown.

    `span` is the first of `spans`, which all report this call. `attributes` joins theirs.
    """

    span: Span
    spans: list[Span]
    attributes: Mapping[str, Any]
    provider: str
    model: str
    usage: Usage
    cost_usd: float | None

    @property
    def label(self) -> str:
        return f"{self.provider}:{self.model}" if self.provider else self.model

    @property
    def was_cut_off(self) -> bool:
        return self.span.unfinished or self.span.text(names.ERROR_TYPE).endswith("CancelledError")

    @property
    def refused(self) -> bool:
        """It failed with nothing to pay. One that was cut off may well have been billed."""
        if not self.span.failed or self.was_cut_off:
            return False
        return not (self.usage.input_tokens or self.usage.output_tokens or self.cost_usd)

    @property
    def is_embedding(self) -> bool:
        return conventions.is_embedding(self.attributes)

    @property
    def finish_reason(self) -> str:
        """In the conventions' words, such as `stop` or `tool_call`. Empty if unknown."""
        reasons = strings(first(self.attributes, conventions.FINISH_REASONS))
        reason = reasons[0].lower() if reasons else ""
        return _FINISH_REASONS.get(reason, reason)

    @functools.cached_property
    def sent(self) -> list[Json] | None:
        """Our own spans hold only the new messages: those from `agent_otel.input.offset` on."""
        return self._read(messages.sent)

    @functools.cached_property
    def answered(self) -> list[Json] | None:
        return self._read(messages.answered)

    @functools.cached_property
    def instructions(self) -> str | None:
        return self._read(messages.instructions)

    @functools.cached_property
    def tools_offered(self) -> list[Json] | None:
        return self._read(messages.tools_offered)

    def cost_with(self, usage: Usage) -> float | None:
        """What this model's list price comes to for some other usage."""
        return _list_price(self.attributes, self.provider, self.model, usage)

    def cost_of_input(self, tokens: int) -> float | None:
        """Roughly what some of its input tokens cost, at their average price."""
        given, written = self.usage.input_tokens, self.usage.output_tokens or 0
        if self.cost_usd is None or not given:
            return None
        whole = self.cost_with(self.usage)
        unanswered = self.cost_with(attrs.evolve(self.usage, output_tokens=0, reasoning_tokens=0))
        share = unanswered / whole if whole and unanswered else given / (given + written)
        return self.cost_usd * share * tokens / given

    def _read[T](self, reader: Callable[[Span], T | None]) -> T | None:
        return next(filter(None, map(reader, self.spans)), None)


class PastCall(msgspec.Struct, frozen=True, gc=False):
    """What is kept of a model call once its trace has been let go."""

    agent: str | None
    label: str
    start: int
    usage: Usage

    @classmethod
    def of(cls, call: ModelCall, agent: str | None) -> PastCall:
        return cls(agent, call.label, call.span.start, call.usage)


class ToolCall(msgspec.Struct, frozen=True, eq=False):
    """One call of a tool. `arguments` and `result` are None unless they were captured.

    Where tools have no spans, calls are read from what the model asked for: `span` is then that
    model call's and `traced` is False. If its messages are missing too, `name` is empty.
    """

    span: Span
    name: str
    id: str = ""
    arguments: Any = None
    result: Any = None
    traced: bool = True

    @property
    def failed(self) -> bool:
        return self.traced and self.span.failed

    @property
    def length(self) -> int:
        return self.span.length if self.traced else 0


def model_call(spans: list[Span]) -> ModelCall:
    """The call that all these spans report. Where they differ, the first is believed."""
    span = spans[0]
    attributes = span.attributes
    for other in spans[1:]:
        attributes = other.attributes | attributes
    provider = conventions.provider_of(attributes)
    named = first(attributes, conventions.MODEL)
    model = str(named or conventions.name_of(span, ()))
    usage = _usage(attributes)
    cost = amount(first(attributes, conventions.COST))
    # Our runtime prices all that it can. It knows of the user's own prices and local servers.
    if cost is None and not (is_ours(span) and names.INPUT_TOKENS in span.attributes):
        cost = _list_price(attributes, provider, model, usage)
    return ModelCall(span, spans, attributes, provider, model, usage, cost)


def _list_price(
    attributes: Mapping[str, Any], provider: str, model: str, usage: Usage
) -> float | None:
    answered_as = str(attributes.get(names.RESPONSE_MODEL) or "") or None
    tier = str(attributes.get(names.SERVICE_TIER) or "") or None
    return cost_of(provider or conventions.maker_of(model), model, usage, None, answered_as, tier)


def _count(attributes: Mapping[str, Any], keys: tuple[str, ...]) -> int | None:
    for key in keys:
        if key in attributes:
            number = amount(attributes[key])
            return None if number is None else int(number)
    return None


def _usage(attributes: Mapping[str, Any]) -> Usage:
    given = _count(attributes, conventions.INPUT_TOKENS)
    written = _count(attributes, conventions.OUTPUT_TOKENS)
    cache_read = _count(attributes, conventions.CACHE_READ_TOKENS)
    cache_write = _count(attributes, conventions.CACHE_WRITE_TOKENS)
    cached = (cache_read or 0) + (cache_write or 0)
    if given is not None and given < cached:
        # Anthropic and Bedrock count the cache apart, and some libraries copy that.
        given += cached
    if written is None and conventions.is_embedding(attributes):
        written = 0
    reasoning = _count(attributes, conventions.REASONING_TOKENS)
    return Usage(given, written, cache_read, cache_write, reasoning)


def unnest(outer: Span, inside: Mapping[Span, list[Span]]) -> list[list[Span]]:
    """The calls at or under a model's span, each as the spans that report it.

    An SDK's span inside a framework's is the same call again. But a span around several calls
    that were each answered is only a wrapper, unless it is ours, which holds their sum.
    """
    chain = [outer]
    if not inside[outer]:
        return [chain]
    while len(inner := inside[chain[-1]]) == 1:
        chain += inner
    answered = [span for span in inner if not span.failed]
    has_the_sum = is_ours(outer) and names.INPUT_TOKENS in outer.attributes
    if len(answered) > 1 and not has_the_sum:
        return [call for span in inner for call in unnest(span, inside)]
    return [chain + (unnest(answered[0], inside)[0] if len(answered) == 1 else [])]


def join_twins(calls: list[ModelCall]) -> list[ModelCall]:
    """Join the calls that two libraries reported side by side.

    One library may have thousands open at once, and only an id can pair two of its own.
    """
    joined: list[ModelCall] = []
    open_at: dict[str, list[int]] = {}  # By library.
    by_id: dict[str, list[int]] = {}
    for call in sorted(calls, key=BY_START):
        span, reply_id = call.span, str(call.attributes.get(names.RESPONSE_ID) or "")
        library, namesakes = span.scope or span.name, by_id.setdefault(reply_id, [])
        near: list[int] = []
        for group in [namesakes, *(open_at[other] for other in open_at if other != library)]:
            group[:] = [at for at in group if joined[at].span.end > span.start]
            near += group
        for at in sorted(near, reverse=True):
            if are_twins(joined[at], call):
                joined[at] = model_call(joined[at].spans + call.spans)
                break
        else:
            open_at.setdefault(library, []).append(at := len(joined))
            joined.append(call)
        if reply_id:
            namesakes.append(at)
    return joined


def are_twins(one: ModelCall, other: ModelCall) -> bool:
    """Whether two calls are one, reported twice."""
    if one.span.end <= other.span.start or other.span.end <= one.span.start:
        return False
    writers = {(span.scope, span.name) for span in one.spans}
    same_writer = any((span.scope, span.name) in writers for span in other.spans)
    if same_writer and other.span.scope:
        return False
    ids = [call.attributes.get(names.RESPONSE_ID) for call in (one, other)]
    if all(ids):
        return bool(ids[0] == ids[1])
    if same_writer or (other.span.scope and one.span.scope == other.span.scope):
        return False
    if one.span.failed and other.span.failed:
        return one.model == other.model
    counts = {(call.usage.input_tokens, call.usage.output_tokens) for call in (one, other)}
    same_model = one.model.startswith(other.model) or other.model.startswith(one.model)
    return same_model and len(counts - {(None, None)}) == 1


def tool_calls(spans: list[Span], model_calls: list[ModelCall]) -> list[ToolCall]:
    """An agent's tool calls, from its tool spans and from what its model asked for."""
    traced = [_traced(span) for span in spans]
    # Our runtime has a span for each call that ran, and one that waits for approval has not.
    asked = _asked([call for call in model_calls if not is_ours(call.span)])
    if not (traced and asked):
        return traced or asked
    # What the model wrote and was shown is truest: libraries wrap their copies in many ways.
    by_id = {call.id: call for call in asked if call.id}
    unclaimed = dict.fromkeys(asked)
    for at, call in enumerate(traced):
        alike = [
            other
            for other in ([by_id[call.id]] if call.id in by_id else unclaimed)
            if other.name == call.name and other.span.start <= call.span.start
        ]
        same = [other for other in alike if other.arguments == call.arguments]
        if match := next(iter(same or alike), None):
            unclaimed.pop(match, None)
            result = call.result if match.result is None else match.result
            traced[at] = ToolCall(call.span, call.name, match.id, match.arguments, result)
    return traced


def _traced(span: Span) -> ToolCall:
    attributes = span.attributes
    hidden = conventions.hidden_content(attributes)
    arguments = first(attributes, conventions.TOOL_ARGUMENTS)
    result = first(attributes, conventions.TOOL_RESULT)
    return ToolCall(
        span,
        conventions.name_of(span, conventions.TOOL),
        str(first(attributes, conventions.TOOL_CALL_ID) or ""),
        None if arguments == hidden else messages.parsed(arguments),
        None if result == hidden else messages.parsed(result),
    )


def _asked(model_calls: list[ModelCall]) -> list[ToolCall]:
    asked = []
    for call, following in itertools.zip_longest(model_calls, model_calls[1:]):
        parts = messages.parts_of(call.answered, "tool_call")
        if not parts and call.finish_reason == "tool_call":
            asked.append(ToolCall(call.span, "", traced=False))
        responses = (
            messages.parts_of(following.sent, "tool_call_response") if parts and following else []
        )
        results = {str(part["id"]): part["response"] for part in responses}
        for part in parts:
            call_id = str(part["id"] or "")
            result = messages.parsed(results.get(call_id))
            asked.append(
                ToolCall(call.span, part["name"], call_id, part["arguments"], result, False)
            )
    return asked
