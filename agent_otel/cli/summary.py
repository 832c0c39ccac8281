"""What the terminal and the page say about a span, and the totals of a file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

import attrs

from agent_otel.telemetry import attributes as names
from agent_otel.traces import conventions, units
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.calls import ModelCall
from agent_otel.traces.runs import Run
from agent_otel.traces.totals import Totals
from agent_otel.traces.tree import Span, Trace, covered

LEGEND = "An agent's row leaves out its sub-agents. ? is unknown; + means that a part is unknown."

Table = list[list[str]]
"""Rows of cells, the heading first."""


def moment(nanoseconds: int) -> str:
    return f"{datetime.fromtimestamp(nanoseconds // 10**9, UTC):%Y-%m-%d %H:%M:%S}"


def headline(trace: Trace) -> str:
    return f"Trace {trace.id}, {moment(trace.start)} UTC"


@attrs.define
class Row:
    """A line of the waterfall. `left` and `width` are fractions of the trace's time."""

    depth: int
    kind: str
    name: str
    left: float
    width: float
    time: str
    error: str
    failover: bool
    note: str
    tokens: str = ""
    cost: str = ""


def rows(trace: Trace) -> list[Row]:
    """One row for each of `trace.spans`."""
    runs = [run for top in read_runs([trace]) for run in top.family]
    calls = {call.span: call for run in runs for call in run.own_model_calls}
    failed_over = {call.span for run in runs for call in run.failovers}
    notes = {span: "the same call" for call in calls.values() for span in call.spans[1:]}
    notes |= {score.span: score.verdict for run in runs for score in run.scores}
    whole = trace.end - trace.start or 1
    result = []
    for span in trace.spans:
        left = min(max((span.start - trace.start) / whole, 0), 1)
        row = Row(
            span.depth,
            conventions.kind(span),
            span.name or "(no name)",
            left,
            min((span.end - span.start) / whole, 1 - left),
            units.duration(span.end - span.start),
            (span.text(names.ERROR_TYPE) or "error") if span.failed else "",
            span in failed_over,
            "; ".join(filter(None, [*_notes(span), notes.get(span)])),
        )
        if (call := calls.get(span)) and not call.refused:
            counts = call.usage.input_tokens, call.usage.output_tokens
            row.tokens = " / ".join(map(units.tokens, counts))
            row.cost = "" if call.cost_usd is None else units.dollars(call.cost_usd)
        result.append(row)
    return result


def _notes(span: Span) -> Iterable[str]:
    if span.unfinished:
        yield "unfinished"
    if span.parent_id and not (span.parent and span.parent.id == span.parent_id):
        yield "parent missing"
    if span.parent and span.service and span.service != span.parent.service:
        yield f"in {span.service}"
    if names.SEARCH_MODE in span.attributes and not (span.failed or span.unfinished):
        yield f"found {', '.join(span.strings(names.TOOLS_FOUND)) or 'nothing'}"
    if (reason := span.text(names.STOP_REASON)) not in ("", "completed"):
        yield f"stopped: {reason}"
    if skipped := span.strings(names.FAILOVER_SKIPPED):
        yield f"skipped {', '.join(skipped)}"
    if span.text(names.TRANSFER_MODE) == "pass_control":
        yield "handed over"
    if (before := span.number(names.TOKENS_BEFORE)) is not None:
        after = span.number(names.TOKENS_AFTER)
        yield f"from {units.tokens(before)} tokens to {units.tokens(after)}"


@attrs.define
class Total:
    """The sums of one table row."""

    calls: int = 0
    errors: int = 0
    time: int = 0
    used: Totals = attrs.Factory(Totals)

    def add(self, failed: bool, time: int, model_calls: Iterable[ModelCall]) -> None:
        self.calls += 1
        self.errors += failed
        self.time += time
        self.used.add(model_calls)

    def usage_cells(self) -> list[str]:
        """Tokens in, tokens out and cost."""
        return [
            units.sum_of(self.used.input_tokens, units.tokens),
            units.sum_of(self.used.output_tokens, units.tokens),
            units.sum_of(self.used.cost_usd, units.dollars),
        ]


def totals(runs: Iterable[Run]) -> tuple[Total, list[Table]]:
    """The sum of all model calls, and tables by agent, model and tool."""
    everything = Total()
    agents, models, tools = (defaultdict[str, Total](Total) for _ in range(3))
    for top in runs:
        everything.used.add(top.model_calls, top.is_complete)
        for run in top.family:
            agents[run.label].add(run.status == "error", _own_time(run), run.own_model_calls)
        for call in top.model_calls:
            models[call.label or "(no name)"].add(call.span.failed, call.span.length, [call])
        made_by = top.model_calls_by_tool()
        for tool in top.tool_calls:
            if tool.name:
                tools[tool.name].add(tool.failed, tool.length, made_by.get(tool.span, ()))
    groups = {"agent": agents, "model": models, "tool": tools}
    return everything, [_table(name, group) for name, group in groups.items() if group]


def _own_time(run: Run) -> int:
    below = [(span.start, span.end) for sub_run in run.sub_runs for span in sub_run.attempts]
    return sum(span.length - covered(span, below) for span in run.attempts)


def _table(name: str, group: dict[str, Total]) -> Table:
    calls, time = ("Runs", "Own time") if name == "agent" else ("Calls", "Time")
    return [[name.title(), calls, "Errors", time, "Tokens in", "Tokens out", "Cost"]] + [
        [label, f"{t.calls:,}", f"{t.errors:,}", units.duration(t.time), *t.usage_cells()]
        for label, t in sorted(group.items(), key=lambda item: -item[1].time)
    ]
