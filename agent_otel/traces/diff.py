"""How two runs differ, and how two sets of runs differ by more than chance."""

import difflib
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import attrs

from agent_otel.traces import messages
from agent_otel.traces.calls import ModelCall, ToolCall
from agent_otel.traces.messages import canonical
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span

Verdict = Literal["higher", "lower", "same", "noise", "unknown"]

_FALSE_ALARMS = 0.05
"""The chance that two sets from the same program are said to differ in any figure at all."""


def figures_of(run: Run) -> dict[str, float | None]:
    """What is compared, by name. None is unknown."""
    totals, calls = run.totals, run.tool_calls
    figures: dict[str, float | None] = {
        "model_calls": totals.model_calls,
        "tool_calls": len(calls),
        "tool_errors": sum(call.failed for call in calls),
        "errors": int(run.status != "ok"),
        "seconds": run.seconds,
        "input_tokens": totals.input_tokens.total,
        "output_tokens": totals.output_tokens.total,
        "cache_read_tokens": totals.cache_read_tokens.total,
        "cost_usd": totals.cost_usd.total,
    }
    figures |= Counter(f"tool {call.name}" for call in calls if call.name)
    # A later score of the same name corrects an earlier one.
    for score in {s.name: s for s in sorted(run.scores, key=lambda s: s.span.start)}.values():
        if score.value is not None:
            figures[f"score {score.name}"] = score.value
        elif score.label:
            figures[f"label {score.name}={score.label}"] = 1
    return figures


@attrs.frozen
class Move:
    """Something that a run did. `detail` is None unless it was captured."""

    what: str
    detail: str | None
    span: Span

    def __str__(self) -> str:
        return f"{self.what} {self.detail}" if self.detail else self.what


@attrs.frozen
class Parting:
    """The first moves that differ, after `shared` that don't. None: that run had ended."""

    shared: int
    a: Move | None
    b: Move | None


@attrs.frozen
class RunDiff:
    """Each list has lines that begin with `-` for A, `+` for B or a space for both.

    It is empty if nothing differs, and None if that was not captured in both runs.
    """

    parting: Parting | None
    instructions: list[str] | None
    tools: list[str] | None
    calls: list[str]
    figures: dict[str, tuple[float | None, float | None]]

    @property
    def sections(self) -> dict[str, list[str] | None]:
        return {
            "Instructions": self.instructions,
            "Tools on offer": self.tools,
            "Calls": self.calls,
        }


def compare_runs(a: Run, b: Run) -> RunDiff:
    moves = [list(_moves(run)) for run in (a, b)]
    # What only one of them captured is no difference.
    if not all(any(move.detail for move in each) for each in moves):
        moves = [[Move(m.what, None, m.span) for m in each if m.what != "user"] for each in moves]
    pairs = enumerate(itertools.zip_longest(*moves))
    parting = next((Parting(at, x, y) for at, (x, y) in pairs if str(x) != str(y)), None)
    instructions = [(run.instructions or "").splitlines() for run in (a, b)]
    tools = [_tools_offered(run) for run in (a, b)]
    figures = [figures_of(run) for run in (a, b)]
    return RunDiff(
        parting,
        _changes(*instructions) if all(instructions) else None,
        _changes(*tools) if all(tools) else None,
        _changes(*[list(map(str, each)) for each in moves]),
        {n: (_figure(figures[0], n), _figure(figures[1], n)) for n in figures[0] | figures[1]},
    )


def _changes(a: Sequence[str], b: Sequence[str]) -> list[str]:
    lines = itertools.islice(difflib.unified_diff(a, b, n=1, lineterm=""), 2, None)
    return [" ..." if line.startswith("@@") else line for line in lines][1:]


def _tools_offered(run: Run) -> list[str]:
    offered = [messages.tools_offered(run.span), *(c.tools_offered for c in run.own_model_calls)]
    tools = {tool["name"]: tool for each in offered for tool in each or ()}
    shapes = {
        name: {key: value for key, value in tool.items() if value and key not in ("name", "type")}
        for name, tool in sorted(tools.items())
    }
    return [f"{name} {canonical(shape)}" if shape else name for name, shape in shapes.items()]


def _moves(run: Run) -> Iterator[Move]:
    waiting: list[Move | Run] = [run]
    while waiting:  # No recursion: agents may nest as deep as a file is long.
        if isinstance(item := waiting.pop(), Run):
            waiting += reversed(list(_own_moves(item)))
        else:
            yield item


def _own_moves(run: Run) -> Iterator[Move | Run]:
    """Its moves and sub-runs, in an order that does not depend on how parallel work was timed."""
    turns = {turn.call: turn for turn in run.conversation}
    under: dict[Span | None, list[Run]] = {}
    for sub_run in run.sub_runs:
        tool = next((span for span in sub_run.span.ancestors() if span in run.tool_spans), None)
        under.setdefault(tool, []).append(sub_run)
    calls: list[ModelCall | ToolCall] = [*run.own_model_calls, *run.own_tool_calls]
    calls.sort(key=lambda call: call.span.start)
    for _, batch in itertools.groupby(calls, key=type):
        tools = []
        for call in batch:
            if isinstance(call, ToolCall):
                tools.append(call)
                continue
            asked = [message for message in turns[call].sent if message["role"] == "user"]
            if prompt := messages.text_of(messages.parts_of(asked, "text")):
                yield Move("user", canonical(prompt), call.span)
            answer = messages.text_of(messages.parts_of(turns[call].answered, "text"))
            what = f"chat {call.label}" + " ERROR" * call.span.failed
            yield Move(what, canonical(answer or None), call.span)
        for tool_call in sorted(
            tools, key=lambda call: (call.name, str(canonical(call.arguments)))
        ):
            span = tool_call.span
            yield Move(f"call {tool_call.name}", canonical(tool_call.arguments), span)
            yield from under.get(span, ())
            what = f"result of {tool_call.name}" + " ERROR" * tool_call.failed
            yield Move(what, canonical(tool_call.result), span)
    yield from under.get(None, ())
    yield Move(f"end of {run.label}: {run.status}", None, run.span)


def _figure(figures: dict[str, float | None], name: str) -> float | None:
    """A run that lacks a tool called it 0 times. One that lacks a score was not judged."""
    if name in figures or name.startswith("score "):
        return figures.get(name)
    if name.startswith("label "):
        score = name.partition("=")[0] + "="
        return 0 if any(other.startswith(score) for other in figures) else None
    return 0


@attrs.frozen
class Spread:
    """A figure over the `count` runs in which it is known."""

    count: int
    mean: float
    deviation: float
    median: float
    low: float
    high: float


@attrs.frozen
class Change:
    """How a figure moved from A to B. `noise` means that chance explains the difference."""

    name: str
    a: Spread | None
    b: Spread | None
    verdict: Verdict


def compare_sets(a: Iterable[Run], b: Iterable[Run]) -> list[Change]:
    sides = [[figures_of(run) for run in runs] for runs in (a, b)]
    names = dict.fromkeys(name for side in sides for figures in side for name in figures)
    samples = {
        name: [[x for run in side if (x := _figure(run, name)) is not None] for side in sides]
        for name in names
    }
    verdicts: dict[str, Verdict] = {}
    tests: dict[str, tuple[float, Verdict]] = {}
    for name, (first, second) in samples.items():
        if not (first and second):
            verdicts[name] = "unknown"
        elif len({*first, *second}) == 1 or sorted(first) == sorted(second):
            verdicts[name] = "same"
        else:
            verdicts[name] = "noise"
            tests[name] = _rank_test(first, second)
    # Holm's method: the more figures are tested, the stronger the evidence must be for each.
    for done, (name, (chance, direction)) in enumerate(sorted(tests.items(), key=lambda t: t[1])):
        if chance > _FALSE_ALARMS / (len(tests) - done):
            break
        if name != "seconds" or not _is_drift(*samples[name]):
            verdicts[name] = direction
    return [Change(n, _spread(x), _spread(y), verdicts[n]) for n, (x, y) in samples.items()]


def _spread(sample: list[float]) -> Spread | None:
    if not sample:
        return None
    deviation = statistics.stdev(sample) if sample[1:] else 0
    mean, median = statistics.fmean(sample), statistics.median(sample)
    return Spread(len(sample), mean, deviation, median, min(sample), max(sample))


def _is_drift(*samples: list[float]) -> bool:
    """A machine's load shifts all the times of a set together, which no test can tell apart."""
    faster, slower = sorted(map(statistics.median, samples))
    return slower - faster < max(0.05, 0.2 * faster)


def _rank_test(a: list[float], b: list[float]) -> tuple[float, Verdict]:
    """Mann and Whitney's test: how often chance alone sets B this far from A, and which way."""
    counts, size = Counter(a + b), len(a) + len(b)
    ranks, below = {}, 0
    for value in sorted(counts):
        ranks[value] = below + (counts[value] + 1) / 2
        below += counts[value]
    excess = sum(ranks[value] for value in b) - len(b) * (size + 1) / 2
    ties = sum(count**3 - count for count in counts.values()) / (size * (size - 1))
    deviation = math.sqrt(len(a) * len(b) / 12 * (size + 1 - ties))
    chance = math.erfc(max(abs(excess) - 0.5, 0) / deviation / math.sqrt(2))
    # The normal curve flatters a handful of runs, which can be dealt out in only so many ways.
    floor = 2 / math.comb(size, len(a)) if size < 100 else 0
    return max(chance, floor), "higher" if excess > 0 else "lower"
