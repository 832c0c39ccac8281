"""A run, and what can be read from its spans. `assemble` makes them."""

import functools
import itertools
from typing import Any, Literal

import attrs

from agent_otel.core.codec import Json
from agent_otel.telemetry import attributes as names
from agent_otel.traces import calls, conventions, messages
from agent_otel.traces.calls import ModelCall, PastCall, ToolCall
from agent_otel.traces.conventions import is_ours
from agent_otel.traces.totals import Totals
from agent_otel.traces.tree import Span

Status = Literal["ok", "error", "unfinished"]


@attrs.frozen
class Score:
    span: Span
    name: str
    value: float | None
    label: str | None
    explanation: str | None

    @property
    def verdict(self) -> str:
        value = None if self.value is None else f"{self.value:g}"
        return " ".join(filter(None, (f"{self.name}:", value, self.label)))


@attrs.define(eq=False)
class Run:
    """One run of an agent or a workflow, or the calls of a trace that are under neither.

    A durable run has one of `attempts` for each time that it was taken up. `spans`, `tool_spans`
    and all that is called `own_` leave out its `sub_runs`; the rest includes them.
    """

    attempts: list[Span]
    agent: str | None
    parent: Run | None = attrs.field(default=None, repr=False)
    spans: list[Span] = attrs.Factory(list)
    own_model_calls: list[ModelCall] = attrs.Factory(list)
    tool_spans: list[Span] = attrs.Factory(list)
    sub_runs: list[Run] = attrs.Factory(list)
    own_scores: list[Score] = attrs.Factory(list)
    refused: list[Span] = attrs.Factory(list)
    """Attempts that were turned away as duplicates of one that went well."""
    headless: bool = False
    """Its calls tell of an agent whose own span never arrived."""
    in_partial_trace: bool = False
    earlier_calls: tuple[PastCall, ...] = ()
    """The last two of its conversation, from earlier runs that were read with it."""

    @property
    def span(self) -> Span:
        """The last attempt's, of those that were not refused."""
        if not self.refused:
            return self.attempts[-1]
        return [span for span in self.attempts if span not in self.refused][-1]

    @property
    def trace_id(self) -> str:
        return self.span.trace_id

    @property
    def label(self) -> str:
        return self.agent or self.span.name or "(no name)"

    @property
    def start(self) -> int:
        return self.attempts[0].start

    @property
    def seconds(self) -> float:
        """The time in its attempts, without the time between them."""
        return sum([span.length for span in self.attempts]) / 1e9

    @property
    def status(self) -> Status:
        if self.span.unfinished or self.headless:
            return "unfinished"
        return "error" if self.span.failed else "ok"

    @property
    def family(self) -> list[Run]:
        """This run and all those under it, outermost first."""
        runs = [self]
        for run in runs:
            runs += run.sub_runs
        return runs

    @property
    def all_spans(self) -> list[Span]:
        return [span for run in self.family for span in run.spans]

    @property
    def scores(self) -> list[Score]:
        return [score for run in self.family for score in run.own_scores]

    @property
    def compactions(self) -> list[Span]:
        return [span for span in self.spans if conventions.is_compaction(span)]

    @functools.cached_property
    def own_tool_calls(self) -> list[ToolCall]:
        return calls.tool_calls(self.tool_spans, self.own_model_calls)

    @property
    def model_calls(self) -> list[ModelCall]:
        if not self.sub_runs:
            return self.own_model_calls
        return sorted([c for run in self.family for c in run.own_model_calls], key=calls.BY_START)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return sorted([c for run in self.family for c in run.own_tool_calls], key=calls.BY_START)

    @property
    def totals(self) -> Totals:
        """From its model calls, since only they say what each attempt bought."""
        return Totals().add(self.model_calls, self.is_complete)

    @property
    def stuck_in(self) -> list[Span]:
        """The innermost spans that never ended."""
        if self.headless:
            return [self.span]
        spans = [span for span in self.all_spans if span.unfinished]
        around = {span.parent for span in spans}
        return [span for span in spans if span not in around]

    @property
    def is_complete(self) -> bool:
        """False if model calls may be missing: their spans were lost, or nothing traced them."""
        if self.in_partial_trace or not (is_ours(self.span) or self.model_calls):
            return False
        if any(s.attributes.get(names.USAGE_PARTIAL) for run in self.family for s in run.attempts):
            return False
        if self.status == "unfinished":
            # A killed process loses its last spans. Only in a tool is it known to have bought
            # nothing more, and only a first attempt has no earlier ones to account for.
            is_first = not (self.attempts[1:] or self.span.links)
            return is_first and all(conventions.kind(span) == "tool" for span in self.stuck_in)
        counted = self._counted_input_tokens()
        seen = sum([call.usage.input_tokens or 0 for call in self.model_calls])
        return counted is not None and seen >= counted

    def _counted_input_tokens(self) -> float | None:
        """What our runtime counted over all attempts. None if one died and none went on from it."""
        counted: float | None = 0
        # Attempts wait for one another, so the one that began last need not have worked last.
        for attempt in sorted(self.attempts, key=lambda span: span.end):
            own = attempt.number(names.TOTAL_INPUT_TOKENS)
            earlier = attempt.number(names.EARLIER_INPUT_TOKENS)
            if own is not None or earlier is not None:
                counted = max(counted or 0, (own or 0) + (earlier or 0))
            elif attempt.unfinished:
                counted = None
        return counted

    @property
    def failovers(self) -> dict[ModelCall, ModelCall]:
        """Each of its own model calls that failed, with the other model's that took its place."""
        return {
            call: following
            for call, following in itertools.pairwise(self.own_model_calls)
            if call.span.failed
            and call.span.parent is following.span.parent
            and (call.label != following.label or self.span.number(names.FAILOVER_COUNT))
        }

    def model_calls_by_tool(self) -> dict[Span, list[ModelCall]]:
        """The model calls made directly under each tool's span, as by a sub-agent."""
        tools = {span for run in self.family for span in run.tool_spans}
        nearest: dict[Span | None, Span | None] = {}
        for span in self.all_spans:
            nearest[span] = span if span in tools else nearest.get(span.parent)
        made: dict[Span, list[ModelCall]] = {}
        for call in self.model_calls:
            if tool := nearest.get(call.span):
                made.setdefault(tool, []).append(call)
        return made

    @property
    def instructions(self) -> str | None:
        found = (call.instructions for run in self.family for call in run.own_model_calls)
        return messages.instructions(self.span) or next(filter(None, found), None)

    @property
    def conversation(self) -> list[Turn]:
        """A turn for each of its own model calls."""
        turns, history = [], list[Json]()
        for call in self.own_model_calls:
            sent, answered = messages.without_system(call.sent), call.answered or []
            offset = int(call.span.number(names.INPUT_OFFSET) or 0)
            whole = history[:offset] + sent
            known = len(history) if whole[: len(history)] == history else 0
            new = whole[known:]
            # The last answer comes back at the head of the next request.
            while known and new and new[0]["role"] == "assistant":
                new = new[1:]
            turns.append(Turn(call, new, answered))
            history = whole or history
        return turns

    def attribute(self, key: str) -> Any:
        """An attribute of its span, else of one above it, of its resource or of one inside it."""
        span = self.span
        if key in span.attributes:
            return span.attributes[key]
        above = [other.attributes for other in span.ancestors()]
        inside = [other.attributes for other in self.all_spans]
        return next((each[key] for each in [*above, span.resource, *inside] if key in each), None)


@attrs.frozen
class Turn:
    """A model call, with the messages that were new to it and its answer."""

    call: ModelCall
    sent: list[Json]
    answered: list[Json]
