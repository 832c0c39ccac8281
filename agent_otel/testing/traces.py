"""What a capture saw or a file holds, and assertions about it.

No assertion passes for lack of data: what the spans cannot show is a failure.
"""

import itertools
import math
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, Metric
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, StatusCode

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.events import Event, InvokingTool
from agent_otel.telemetry.attributes import RUNNING_SPANS
from agent_otel.testing import evidence, tree
from agent_otel.traces import sdk
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.calls import ModelCall, ToolCall
from agent_otel.traces.files import read_traces
from agent_otel.traces.findings import KINDS, findings_of
from agent_otel.traces.runs import Run

__tracebackhide__ = True  # pytest then points at the test's own line.

_GRACE_SECONDS = 0.25
_BEFORE_TREE = "\n\nThe trace:\n"


_Key = tuple[int, int]


class _Seen(NamedTuple):
    tick: int
    span: ReadableSpan


def _key(context: SpanContext | None) -> _Key:
    return (context.trace_id, context.span_id) if context else (0, 0)


class Traces:
    """The spans, events and metrics of a `capture()`. In a name, `*` stands for any text."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.listener_errors: list[Exception] = []
        self._finished: list[ReadableSpan] = []
        self._reader = InMemoryMetricReader()
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self._changed = threading.Condition()
        self._ticks = itertools.count()  # Orders starts and ends, where a clock may give ties.
        self._started: dict[_Key, _Seen] = {}
        self._ended: dict[_Key, _Seen] = {}
        self._open_spans_allowed = self._listener_errors_allowed = False
        self._runs_in_file: list[Run] | None = None
        self._gaps_in_file: list[str] = []

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Traces:
        """The spans of a file or a folder, from any framework. It has no events or metrics."""
        traces = cls()
        found = read_traces(path, report=traces._gaps_in_file.append)
        traces._runs_in_file = read_runs(found)
        spans = {span: sdk.to_sdk(span) for trace in found for span in trace.spans}
        starts = [(span.start, 1, traces._on_start, span) for span in spans]
        # A span that ends as the next begins is over first. One of no length must begin first.
        ends = [(s.end, 0 if s.length else 2, traces._on_end, s) for s in spans if not s.unfinished]
        for _, _, notify, span in sorted(starts + ends, key=lambda moment: moment[:2]):
            notify(spans[span])
        return traces

    def _on_start(self, span: ReadableSpan) -> None:
        with self._changed:
            self._started[_key(span.context)] = _Seen(next(self._ticks), span)

    def _on_end(self, span: ReadableSpan) -> None:
        with self._changed:
            self._ended[_key(span.context)] = _Seen(next(self._ticks), span)
            self._finished.append(span)
            self._changed.notify_all()

    @property
    def spans(self) -> list[ReadableSpan]:
        """The finished spans, in the order that they ended."""
        return list(self._finished)

    @property
    def open_spans(self) -> list[ReadableSpan]:
        with self._changed:
            return [span for key, (_, span) in self._started.items() if key not in self._ended]

    @property
    def metrics(self) -> dict[str, Metric]:
        """The runs' metrics so far, by name."""
        data = self._reader.get_metrics_data()
        resources = data.resource_metrics if data else ()
        return {m.name: m for r in resources for scope in r.scope_metrics for m in scope.metrics}

    def points(self, name: str, attributes: Mapping[str, Any] | None = None) -> list[Any]:
        """The data points of a metric that have these attributes."""
        metric = self.metrics.get(name)
        points = metric.data.data_points if metric else ()
        return [point for point in points if _has(point.attributes or {}, attributes or {})]

    def all(self, name: str) -> list[ReadableSpan]:
        """The finished spans of this name, in the order that they started."""
        with self._changed:
            spans = [self._ended[key].span for key in self._started if key in self._ended]
        return [span for span in spans if tree.name_fits(name, span.name)]

    def one(self, name: str) -> ReadableSpan:
        """The only finished span of this name."""
        spans = self.all(name)
        if len(spans) != 1:
            self._fail(f"Expected one span named {name!r}, and found {len(spans)}.")
        return spans[0]

    def tool_calls(self, name: str) -> list[Mapping[str, Any]]:
        """The arguments of each call of a tool. Only our own live runs need no content capture."""
        calls = self._arguments_of(name)
        if None in calls:
            self._fail(f"{name!r} was called, but its arguments are not in the trace.")
        if not calls:
            self._check_evidence(self._runs(), evidence.untraced_tools)
        return [arguments for arguments in calls if arguments is not None]

    def _arguments_of(self, name: str) -> list[Mapping[str, Any] | None]:
        heard = [event for event in self.events if isinstance(event, InvokingTool) and event.tool]
        calls = [(event.tool_name, event.arguments) for event in heard]
        read = [
            (call.name, evidence.arguments_of(call))
            for run in self._runs()
            for call in run.tool_calls
            if self._runs_in_file is not None or not evidence.has_event(call)
        ]
        return [arguments for tool, arguments in [*calls, *read] if tree.name_fits(name, tool)]

    def _runs(self) -> list[Run]:
        if self._runs_in_file is not None:
            return self._runs_in_file
        return read_runs(traces_of(map(sdk.from_sdk, [*self.open_spans, *self.spans])))

    def _runs_that_show(self, *doubts: evidence.Doubt) -> list[Run]:
        """The runs, unless there are none or one of them cannot settle the question."""
        if not (runs := self._runs()):
            self._fail("No agent, model call or tool call was traced. Is the agent instrumented?")
        self._check_evidence(runs, *doubts)
        return runs

    def _check_evidence(self, runs: list[Run], *doubts: evidence.Doubt) -> None:
        # A capture sees every span as it starts. A file may have lost some.
        if self._runs_in_file is not None:
            doubts = (evidence.lost_spans, *doubts)
        if reason := next(iter(self._gaps_in_file), None) or evidence.reason(runs, *doubts):
            self._fail(f"The trace cannot show this, since {reason}.")

    def tree(self) -> str:
        """One span a line, as `assert_tree` reads it."""
        return "\n".join(tree.lines(_roots(self)))

    def assert_tree(self, expected: str) -> None:
        """The spans are these: two spaces a level, and ` ERROR` after one that failed.

        A line `...` stands for any number of spans and all under them. Order counts, except
        among the tools of one step and among spans that ran at the same time.
        """
        patterns, roots = tree.parse(expected), _roots(self)
        if not tree.fits(patterns, roots):
            self._fail(f"The trace is not the expected one.\n\n{tree.diff(patterns, roots)}")

    def assert_tool_called(self, name: str, /, **arguments: Any) -> None:
        """The tool was called with these arguments, and maybe others."""
        calls = self._arguments_of(name)
        if not any(_has(given or {}, arguments) for given in calls):
            seen = f"Its calls had {self.tool_calls(name)}." if calls else "It was never called."
            self._fail(f"Expected a call of {name!r} with {arguments}. {seen}")

    def assert_tool_not_called(self, name: str) -> None:
        if calls := self._arguments_of(name):
            found = [given for given in calls if given is not None] or len(calls)
            self._fail(f"Expected no call of {name!r}, and found {found}.")
        self._runs_that_show(evidence.untraced_tools)

    def assert_order(self, *names: str) -> None:
        """Spans of these names started in this order. A tool's own name will do."""
        started = self._names_in_order()
        for at, name in enumerate(names):
            patterns = (name, f"execute_tool {name}")
            if not any(tree.name_fits(p, n) for seen in started for n in seen for p in patterns):
                after = f" after {names[at - 1]!r}" if at else ""
                self._fail(f"Expected {name!r}{after}, and found none.")

    def _names_in_order(self) -> Iterator[list[str]]:
        """The names of each span. Other frameworks name a tool's span freely, or have none."""
        tools: dict[_Key, list[ToolCall]] = {}
        for call in (call for run in self._runs() for call in run.tool_calls):
            tools.setdefault((int(call.span.trace_id, 16), int(call.span.id, 16)), []).append(call)
        for span in self.all("*"):
            calls = tools.get(_key(span.context), [])
            yield [span.name, *(f"execute_tool {call.name}" for call in calls if call.traced)]
            yield from ([f"execute_tool {call.name}"] for call in calls if not call.traced)

    def assert_failover(self, failed: str = "*", to: str = "*") -> None:
        """A run went from one model to another. Each is `model` or `provider:model`."""
        runs = [run for top in self._runs() for run in top.family]
        moves = [move for run in runs for move in run.failovers.items()]
        if not any(_is_model(failed, old) and _is_model(to, new) for old, new in moves):
            seen = ", ".join(f"{old.model} to {new.model}" for old, new in moves) or "none"
            self._fail(f"Expected a failover from {failed!r} to {to!r}, and found {seen}.")

    def assert_parent(self, child: str, parent: str) -> None:
        """Each span named `child` is somewhere under one named `parent`, or linked to there."""
        with self._changed:
            spans = {key: span for key, (_, span) in self._started.items()}

        def descends(span: ReadableSpan) -> bool:
            path, seen = [span], {_key(span.context)}
            for each in path:  # It grows. Links may go round in a circle.
                keys = [_key(each.parent), *(_key(link.context) for link in each.links)]
                path += [spans[key] for key in keys if key in spans and key not in seen]
                seen.update(keys)
            return any(tree.name_fits(parent, above.name) for above in path[1:])

        children = self.all(child)
        if not children or not all(map(descends, children)):
            self._fail(f"Expected {child!r} under {parent!r}.")

    def assert_at_most(
        self, *, tokens: int | None = None, cost_usd: float | None = None, steps: int | None = None
    ) -> None:
        """All the runs together kept under these ceilings. An unknown figure is a failure."""
        if tokens is None and cost_usd is None and steps is None:
            raise ConfigurationError("assert_at_most needs tokens=, cost_usd= or steps=.")
        runs = self._runs_that_show(evidence.untraced_model)
        calls = [call for run in runs for call in run.model_calls if not call.refused]
        if tokens is not None:
            self._at_most(tokens, {call: evidence.tokens_of(call) for call in calls}, "tokens")
        if cost_usd is not None:
            self._at_most(cost_usd, {call: call.cost_usd for call in calls}, "USD")
        taken = sum(evidence.steps_of(run) for top in runs for run in top.family)
        if steps is not None and taken > steps:
            self._fail(f"Expected at most {steps} steps, and found {taken}.")

    def _at_most(self, ceiling: float, used: Mapping[ModelCall, float | None], unit: str) -> None:
        for call, amount in used.items():
            if amount is None:
                self._fail(
                    f"{call.span.name!r} has no figure in {unit}, so the total is unknown. "
                    "A cost needs usage and a price, such as ScriptedModel(price=Price(3, 15))."
                )
        if (total := round(sum(filter(None, used.values())), 12)) > ceiling:
            self._fail(f"Expected at most {ceiling} {unit}, and found {total}.")

    def assert_no_findings(self, *kinds: str) -> None:
        """`agent-otel show` would report nothing of these kinds, or of any if none is named."""
        if unknown := set(kinds) - set(KINDS):
            raise ConfigurationError(f"No finding is called {min(unknown)!r}: use any of {KINDS}.")
        found = [
            f"{finding.kind} at {finding.span.name!r}: {finding.message}"
            for run in self._runs()
            for finding in findings_of(run)
            if finding.kind in (kinds or KINDS)
        ]
        if found:
            self._fail("\n".join(["Expected no findings, and found:", *found]))
        runs = self._runs_that_show()
        asked = [kind for kind in evidence.NEEDED if kind in (kinds or KINDS)]
        doubts = {kind: evidence.reason(runs, *evidence.NEEDED[kind]) for kind in asked}
        if unsure := [kind for kind, reason in doubts.items() if reason]:
            self._fail(
                f"The trace cannot rule out {', '.join(unsure)}, since {doubts[unsure[0]]}. "
                "Trace more, or name only the other kinds."
            )

    def allow_open_spans(self) -> None:
        """Say that this test leaves a span open on purpose."""
        self._open_spans_allowed = True

    def allow_listener_errors(self) -> None:
        """Say that a listener raises on purpose. The errors are in `listener_errors`."""
        self._listener_errors_allowed = True

    def _verify(self, ignore: tuple[ReadableSpan, ...] = ()) -> None:
        def leaked() -> list[str]:
            return [span.name for span in self.open_spans if span not in ignore]

        if self.listener_errors and not self._listener_errors_allowed:
            error = self.listener_errors[0]
            raise AssertionError(
                f"A listener raised {error!r}. If it should, call traces.allow_listener_errors()."
            ) from error
        with self._changed:  # Another thread may be just ending its span.
            if self._open_spans_allowed or self._changed.wait_for(
                lambda: not leaked(), _GRACE_SECONDS
            ):
                return
            names = leaked()
        self._fail(
            f"Spans were left open: {names}. If they should be, call traces.allow_open_spans()."
        )

    def _fail(self, message: str) -> NoReturn:
        raise AssertionError(f"{message}{_BEFORE_TREE}{self.tree() or '(no spans)'}")

    def _report_on(self, error: BaseException) -> str:
        """The tree, unless the error has it already."""
        has_tree = isinstance(error, AssertionError) and _BEFORE_TREE in str(error)
        return "" if has_tree else self.tree() or "(no spans)"


def _roots(traces: Traces) -> list[tree.Node]:
    with traces._changed:
        started, ended = dict(traces._started), dict(traces._ended)
    top = tree.Node("")
    nodes: dict[_Key, tree.Node] = {}
    for key, (start, span) in started.items():
        if RUNNING_SPANS not in (span.attributes or {}):
            failed = tree.FAILED if span.status.status_code is StatusCode.ERROR else ""
            label = (" ".join(span.name.split()) or "(unnamed)") + failed
            nodes[key] = tree.Node(label, start, ended[key].tick if key in ended else math.inf)
    for key, node in nodes.items():
        nodes.get(_key(started[key].span.parent), top).children.append(node)
    return top.children


def _has(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(key in given and value == given[key] for key, value in wanted.items())


def _is_model(pattern: str, call: ModelCall) -> bool:
    return tree.name_fits(pattern, call.model) or tree.name_fits(pattern, call.label)
