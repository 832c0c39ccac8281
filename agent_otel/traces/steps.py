"""Counts a run's steps, for frameworks that have no span for them as for ours."""

import bisect

from agent_otel.traces import conventions
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span


def step_numbers(run: Run) -> dict[Span, int]:
    """The step of each of a run's own model calls, from 1. Those of a compaction have none.

    A call that failed over shares the number of the one that took its place.
    """
    failovers, numbers, number = run.failovers, {}, 1
    for call in run.own_model_calls:
        if not conventions.is_compaction(call.span.parent):
            numbers[call.span] = number
            number += call not in failovers
    return numbers


def after_compaction(run: Run) -> set[Span]:
    """The model calls that were the first to be sent a compacted history."""
    calls = list(step_numbers(run))
    starts = [call.start for call in calls]
    places = (bisect.bisect(starts, span.start) for span in run.compactions if not span.failed)
    return {calls[at] for at in places if at < len(calls)}
