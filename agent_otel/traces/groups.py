"""Counts, times and sums for many runs, by agent, model, tool or any attribute."""

import math
from collections import defaultdict
from collections.abc import Iterable

import attrs

from agent_otel.core import codec
from agent_otel.traces.calls import ModelCall
from agent_otel.traces.runs import Run
from agent_otel.traces.totals import Totals

# One run has many values of these, so its calls are grouped instead of the run as a whole.
_OF_MODEL_CALLS = ("gen_ai.request.", "gen_ai.response.", "gen_ai.provider.", "llm.", "server.")
_OF_TOOL_CALLS = ("gen_ai.tool.", "agent_otel.tool.", "tool.", "mcp.")


@attrs.define
class Group:
    """The runs, model calls or tool calls with one value."""

    errors: int = 0
    seconds: list[float] = attrs.Factory(list)
    totals: Totals = attrs.Factory(Totals)

    def add(self, failed: bool, seconds: float, calls: Iterable[ModelCall], complete: bool) -> None:
        self.errors += failed
        self.seconds.append(seconds)
        self.totals.add(calls, complete)

    @property
    def count(self) -> int:
        return len(self.seconds)

    def percentile(self, share: float) -> float:
        """The time that this share of them kept within."""
        self.seconds.sort()
        return self.seconds[math.ceil(share * self.count) - 1]


def unit_of(key: str) -> str:
    """What is counted when grouping by this key: `runs` or `calls`."""
    of_calls = key in ("model", "tool") or key.startswith(_OF_MODEL_CALLS + _OF_TOOL_CALLS)
    return "calls" if of_calls else "runs"


def group_by(runs: Iterable[Run], key: str) -> dict[str | None, Group]:
    """None is the group of those that lack the key."""
    groups = defaultdict[str | None, Group](Group)

    def group_of(value: object) -> Group:
        if value is None or isinstance(value, str):
            return groups[value]
        return groups[codec.encode(value).decode()]

    for run in runs:
        complete = run.is_complete
        if key == "model" or key.startswith(_OF_MODEL_CALLS):
            for call in run.model_calls:
                group = group_of(call.label if key == "model" else call.attributes.get(key))
                group.add(call.span.failed, call.span.length / 1e9, [call], complete)
        elif key == "tool" or key.startswith(_OF_TOOL_CALLS):
            made_by = run.model_calls_by_tool()
            for tool in run.tool_calls:
                value = (tool.name or None) if key == "tool" else tool.span.attributes.get(key)
                calls = made_by.get(tool.span, ())
                group_of(value).add(tool.failed, tool.length / 1e9, calls, complete)
        else:
            group = group_of(run.agent if key == "agent" else run.attribute(key))
            group.add(run.status == "error", run.seconds, run.model_calls, complete)
    return groups


def merged(parts: Iterable[dict[str | None, Group]]) -> dict[str | None, Group]:
    """The groups of several sets of runs together, costliest first."""
    groups = defaultdict[str | None, Group](Group)
    for value, part in (item for each in parts for item in each.items()):
        group = groups[value]
        group.errors += part.errors
        group.seconds += part.seconds
        group.totals.include(part.totals)
    return dict(sorted(groups.items(), key=lambda item: _weight(item[1]), reverse=True))


def _weight(group: Group) -> tuple[float, float, int]:
    return group.totals.cost_usd.known, group.totals.input_tokens.known, group.count
