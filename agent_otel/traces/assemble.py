"""Finds the runs in anyone's traces, and joins the attempts of a durable run."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from agent_otel.core.errors import AlreadyDecided, ConversationBusy
from agent_otel.telemetry import attributes as names
from agent_otel.traces import calls, conventions
from agent_otel.traces.calls import ModelCall, PastCall
from agent_otel.traces.conventions import is_ours
from agent_otel.traces.runs import Run, Score
from agent_otel.traces.tree import Span, Trace

_START = operator.attrgetter("start")
_LONE_CALLS_HELD = 2000
_DUPLICATE = (AlreadyDecided.__name__, ConversationBusy.__name__)


def read_runs(traces: Iterable[Trace]) -> list[Run]:
    """The outermost runs, oldest first. The attempts of a durable run are joined."""
    return sorted(stream_runs([traces]), key=_START)


def stream_runs(groups: Iterable[Iterable[Trace]]) -> Iterator[Run]:
    """Like `read_runs`, for traces that come a few at a time, and in no particular order.

    Where a framework's instrumentor passes on no context, its SDK's reports each call again, in a
    trace of its own. Such lone calls are held back for a while, in case their framework's comes.
    """
    held: dict[tuple[int | None, int | None], list[Run]] = {}
    conversations: dict[str, tuple[PastCall, ...]] = {}
    for traces in groups:
        runs = _join_attempts(sorted([r for trace in traces for r in _runs_in(trace)], key=_START))
        _note_earlier_calls(runs, conversations)
        for run in sorted(_without_strays(runs), key=_is_lone_call, reverse=True):
            if _is_lone_call(run):
                held.setdefault(_counts(run.own_model_calls[0]), []).append(run)
                continue
            for call in run.model_calls if held else ():
                alike = held.get(_counts(call), [])
                echoes = (lone for lone in alike if calls.are_twins(call, lone.own_model_calls[0]))
                if (echo := next(echoes, None)) and echo.span.resource == call.span.resource:
                    alike.remove(echo)
            yield run
        waiting = sum(map(len, held.values()))
        while waiting > _LONE_CALLS_HELD:
            oldest = held.pop(next(iter(held)))
            waiting -= len(oldest)
            yield from oldest
    yield from itertools.chain.from_iterable(held.values())


def _note_earlier_calls(runs: list[Run], conversations: dict[str, tuple[PastCall, ...]]) -> None:
    for run in runs:
        if conversation := conventions.first(run.span.attributes, conventions.CONVERSATION):
            run.earlier_calls = conversations.get(str(conversation), ())
            own = [PastCall.of(call, run.agent) for call in run.own_model_calls[-2:]]
            conversations[str(conversation)] = (*run.earlier_calls, *own)[-2:]


def _is_lone_call(run: Run) -> bool:
    return len(run.own_model_calls) == 1 and run.own_model_calls[0].span.parent_id is None


def _counts(call: ModelCall) -> tuple[int | None, int | None]:
    return call.usage.input_tokens, call.usage.output_tokens


def _runs_in(trace: Trace) -> list[Run]:
    loose = Run([], None)  # For the calls under no agent.
    runs: list[Run] = []
    owners: dict[Span | None, Run] = {None: loose}
    # The nearest model or tool call above each span, within its run.
    callers: dict[Span | None, Span | None] = {None: None}
    models: dict[Span, list[Span]] = {}  # Each model's span, with those directly inside it.
    outer_models: list[Span] = []
    kinds = {span: conventions.kind(span) for span in trace.spans}
    leaders = _leaders(kinds)
    for span, kind in kinds.items():
        run, caller = owners[span.parent], callers[span.parent]
        if span in leaders:
            parent = None if run is loose else run
            run, caller = Run([span], leaders[span], parent), None
            (parent.sub_runs if parent else runs).append(run)
        elif kind == "model":
            (models[caller] if caller and caller in models else outer_models).append(span)
            models[span], caller = [], span
        elif kind == "tool":
            if caller is None or caller in models or not _same_tool(caller, span):
                run.tool_spans.append(span)
            caller = span
        if kind == "score" or span.events:
            run.own_scores += _scores(span)
        run.spans.append(span)
        owners[span], callers[span] = run, caller
    found = [calls.model_call(spans) for s in outer_models for spans in calls.unnest(s, models)]
    for call in calls.join_twins(found):
        for span in call.spans:  # Maybe only one of its reports is under its agent.
            if (run := owners[span]) is not loose:
                break
        run.own_model_calls.append(call)
    if loose.own_model_calls or loose.tool_spans:
        runs.append(_as_run(loose))
    runs = [_without_wrapper(run) for run in runs]
    for run in runs:
        run.in_partial_trace = trace.partial
    return runs


def _leaders(kinds: dict[Span, conventions.Kind]) -> dict[Span, str | None]:
    """The spans that begin a run, with their agent's name.

    Each agent's does, and so does the outermost workflow around agents: a handoff is one run.
    """
    leaders: dict[Span, str | None] = {}
    workflows: dict[Span | None, Span | None] = {None: None}
    if "workflow" in kinds.values():
        inside = set[Span | None]()
        for span, kind in kinds.items():
            outer = workflows[span.parent]
            starts = kind == "workflow" and span.parent not in inside
            workflows[span] = outer or (span if starts else None)
            if kind == "agent" or span.parent in inside:
                inside.add(span)
    for span, kind in kinds.items():
        if kind == "agent":
            leaders[span] = conventions.name_of(span, conventions.AGENT) or None
            if workflow := workflows.get(span):
                leaders[workflow] = None
    return leaders


def _same_tool(outer: Span, inner: Span) -> bool:
    """Whether a span reports the call around it again, as an MCP server's does."""
    if is_ours(outer) and is_ours(inner):
        return False
    outer_name, inner_name = (conventions.name_of(s, conventions.TOOL) for s in (outer, inner))
    return outer_name.endswith(inner_name)


def _scores(span: Span) -> list[Score]:
    holders = [span.attributes, *(event.attributes for event in span.events)]
    return [
        Score(
            span,
            str(holder[names.EVALUATION_NAME]),
            _finite(holder.get(names.EVALUATION_VALUE)),
            str(holder.get(names.EVALUATION_LABEL, "")) or None,
            str(holder.get(names.EVALUATION_EXPLANATION, "")) or None,
        )
        for holder in holders
        if names.EVALUATION_NAME in holder
    ]


def _finite(value: Any) -> float | None:
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return number if math.isfinite(number) else None


def _as_run(loose: Run) -> Run:
    """Give the calls under no agent a span: the innermost around them all, or a made-up one."""
    spans = [call.span for call in loose.own_model_calls] + loose.tool_spans
    spans.sort(key=lambda span: span.start)
    first, last = spans[0], spans[-1]
    around = list(first.ancestors())
    depths = {span: at for at, span in enumerate(around)}
    meets = [next((depths[s] for s in span.ancestors() if s in depths), None) for span in spans]
    named = (conventions.first(span.attributes, conventions.AGENT) for span in spans)
    loose.agent = next(map(str, filter(None, named)), None)
    if None not in meets:
        loose.attempts = [around[max(at or 0 for at in meets)]]
        return loose
    end = max(span.end for span in spans)
    whole = Span(first.trace_id, first.id, None, "", first.start, end, {}, first.resource)
    whole.failed = last.failed
    loose.attempts = [whole]
    # A bare call's parent may just be in another service's file. An agent's has not ended.
    tops = [[span, *span.ancestors()][-1] for span in (first, last)]
    loose.headless = bool(loose.agent and loose.own_model_calls) and all(t.parent_id for t in tops)
    return loose


def _without_wrapper(run: Run) -> Run:
    """A workflow that only starts agents gives way to its only one, or takes the first's name."""
    wrappers = []
    while run.sub_runs and not (run.own_model_calls or run.tool_spans or is_ours(run.span)):
        wrappers.append(run)
        run = run.sub_runs[0]
    for wrapper in reversed(wrappers):
        has_own_error = wrapper.span.failed and not run.span.failed
        if len(wrapper.sub_runs) == 1 and not has_own_error:
            run.parent = None
            run.own_scores += wrapper.own_scores
        else:
            wrapper.agent, run = run.agent, wrapper
    return run


def _join_attempts(runs: list[Run]) -> list[Run]:
    """The attempts of a run have its id. So may separate runs, where there is no store."""
    joined: list[Run] = []
    latest: dict[tuple[str, str, str | None], Run] = {}
    for run in runs:
        span, key = run.span, _identity(run)
        earlier = latest.get(key) if is_ours(span) else None
        if earlier is None or _starts_afresh(run, earlier):
            latest[key] = run
            joined.append(run)
            continue
        turned_away = len(run.spans) == 1 and span.text(names.ERROR_TYPE) in _DUPLICATE
        if earlier.status == "ok" and turned_away:
            earlier.refused.append(run.span)
        earlier.attempts += run.attempts
        earlier.spans += run.spans
        earlier.own_model_calls += run.own_model_calls
        earlier.tool_spans += run.tool_spans
        earlier.own_scores += run.own_scores
        earlier.in_partial_trace |= run.in_partial_trace
        for sub_run in run.sub_runs:
            sub_run.parent = earlier
        earlier.sub_runs = _join_attempts(earlier.sub_runs + run.sub_runs)
    return joined


def _starts_afresh(run: Run, earlier: Run) -> bool:
    """A later attempt has a link, unless it or those before it never got to begin their work."""
    if run.span.links or run.span.unfinished:
        return False
    return bool(run.own_model_calls and earlier.own_model_calls)


def _without_strays(runs: list[Run]) -> list[Run]:
    """A killed attempt may leave only a sub-agent's spans. Its other attempts say whose it is."""
    if not any(run.span.unfinished for run in runs):
        return runs
    subs = (sub for run in runs for sub in run.family[1:] if is_ours(sub.span))
    parents = {_identity(sub): sub.parent for sub in subs}
    outermost = []
    for run in runs:
        if run.span.unfinished and (parent := parents.get(_identity(run))):
            run.parent = parent
            parent.sub_runs = _join_attempts(sorted([*parent.sub_runs, run], key=_START))
        else:
            outermost.append(run)
    return outermost


def _identity(run: Run) -> tuple[str, str, str | None]:
    return run.span.text(names.INVOCATION_ID), run.span.text(names.CONVERSATION_ID), run.agent
