"""What the terminal and the page say about a span, and the totals of a file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import attrs

from agent_otel.telemetry import attributes as names
from agent_otel.traces import conventions, units
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.groups import Group, group_by
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span, Trace, covered

LEGEND = "An agent's row leaves out its sub-agents. ? is unknown; + means that a part is unknown."

Table = list[list[str]]
"""Rows of cells, the heading first."""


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
    notes |= {score.span: score.verdict for run in runs for score in run.own_scores}
    whole = trace.end - trace.start or 1
    result = []
    for span in trace.spans:
        left = min(max((span.start - trace.start) / whole, 0), 1)
        row = Row(
            span.depth,
            conventions.kind(span),
            span.name or "(no name)",
            left,
            min(span.length / whole, 1 - left),
            units.duration(span.length),
            span.error,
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


def tables(runs: Sequence[Run]) -> list[Table]:
    """What the runs used, by agent, model and tool."""
    agents = defaultdict[str | None, Group](Group)
    for top in runs:
        complete = top.is_complete
        for run in top.family:
            failed = run.status == "error"
            agents[run.label].add(failed, _own_seconds(run), run.own_model_calls, complete)
    tools = group_by(runs, "tool")
    tools.pop(None, None)
    found = [
        _table(["Agent", "Runs", "Errors", "Own time"], agents),
        _table(["Model", "Calls", "Errors", "Time"], group_by(runs, "model")),
        _table(["Tool", "Calls", "Errors", "Time"], tools),
    ]
    return [table for table in found if table[1:]]


def _own_seconds(run: Run) -> float:
    below = [(span.start, span.end) for sub_run in run.sub_runs for span in sub_run.attempts]
    return sum(span.length - covered(span, below) for span in run.attempts) / 1e9


def _table(headings: list[str], groups: Mapping[str | None, Group]) -> Table:
    table = [[*headings, "Tokens in", "Tokens out", "Cost"]]
    for name, group in sorted(groups.items(), key=lambda item: -sum(item[1].seconds)):
        counts = [f"{group.count:,}", f"{group.errors:,}"]
        time = units.duration(sum(group.seconds) * 1e9)
        table.append([name or "(no name)", *counts, time, *units.sums(group.totals)])
    return table
