"""A finding, and the reckoning that several checks share."""

import bisect
from collections.abc import Sequence

import attrs

from agent_otel.traces import conventions, units
from agent_otel.traces.calls import BY_START, ModelCall, ToolCall
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span


@attrs.frozen
class Finding:
    """`message` says what happened, what it cost and what to do. `cause` is a cache break's."""

    kind: str
    span: Span
    message: str
    cost_usd: float | None = None
    seconds: float | None = None
    cause: str | None = None


def price(cost_usd: float | None, seconds: float) -> str:
    """Dollars where they are known, and otherwise time."""
    return f"about {units.dollars(cost_usd)}" if cost_usd else units.duration(seconds * 1e9)


def known_sum(amounts: Sequence[float | None]) -> float | None:
    return None if None in amounts else sum(filter(None, amounts))


def turns_of(run: Run) -> list[ModelCall]:
    """The calls that carried a run's conversation forward, and whose prompt's size is known."""
    return [
        call
        for call in run.own_model_calls
        if call.usage.input_tokens
        and not call.span.failed
        and not call.is_embedding
        and not conventions.is_compaction(call.span.parent)
    ]


def tools_between(run: Run, before: ModelCall, after: ModelCall) -> list[ToolCall]:
    """A run's own tool calls that began from one model call up to another."""
    calls = run.own_tool_calls
    low, high = (bisect.bisect_left(calls, c.span.start, key=BY_START) for c in (before, after))
    return calls[low:high]
