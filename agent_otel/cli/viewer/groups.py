"""Sorts traces into what the page opens at once."""

from collections.abc import Sequence

import attrs

from agent_otel.traces.assemble import read_runs
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span, Trace


@attrs.define(eq=False)
class Group:
    """One trace with its runs, or the several traces over which a durable run was taken up."""

    traces: list[Trace]
    runs: list[Run] = attrs.Factory(list)

    def run_with(self, span_id: str) -> Run | None:
        return next((run for run in self.runs for s in run.all_spans if s.id == span_id), None)


def address(span: Span) -> str:
    """How the page's URLs name a span, and the run that it is in."""
    return f"{span.trace_id}/{span.id}"


def grouped(traces: Sequence[Trace]) -> list[Group]:
    groups = {trace.id: Group([trace]) for trace in traces}
    for run in read_runs(traces):
        group = groups[run.attempts[0].trace_id]
        group.runs.append(run)
        for attempt in run.attempts[1:]:
            if (other := groups[attempt.trace_id]) is not group:
                group.traces += other.traces
                group.runs += other.runs
                groups |= {trace.id: group for trace in other.traces}
    return list(dict.fromkeys(groups.values()))
