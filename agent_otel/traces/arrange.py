"""Puts spans into trees, and rebuilds the ones that never ended.

A span is exported when it ends, so a stuck or killed run lacks its outer spans. Two things tell
of them: `running` spans, which list those that were open, and the run's id on every other span.
Spans that were ended only because their process was stopping count as unfinished too.
"""

import contextlib
from collections.abc import Iterable
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from agent_otel.telemetry import attributes as names
from agent_otel.traces.tree import Span, Trace

_START, _END, _NAME = map(attrgetter, ("start", "end", "name"))


def traces_of(spans: Iterable[Span]) -> list[Trace]:
    """The traces that these spans make, oldest first."""
    by_trace: dict[str, list[Span]] = {}
    for span in spans:
        by_trace.setdefault(span.trace_id, []).append(span)
    return sorted(map(arrange, by_trace.values()), key=_START)


def arrange(found: Iterable[Span]) -> Trace:
    """The tree of one trace's spans. When more arrive, call it again with all of them."""
    # An exporter that retries sends a span twice.
    spans = sorted({(span.id, span.name): span for span in found}.values(), key=_START)
    if names.RUNNING in map(_NAME, spans):
        spans = _replace_running(spans)
    by_id = {span.id: span for span in reversed(spans)}
    orphans = []
    for span in spans:
        span.parent, span.children = by_id.get(span.parent_id or ""), []
        if span.failed and span.attributes.get(names.ERROR_TYPE) == names.CUT_SHORT:
            span.failed, span.unfinished = False, True
        if span.parent_id and not span.parent:
            orphans.append(span)
    if orphans:
        spans = sorted(_adopt(orphans, spans) + spans, key=_START)
    ordered = _in_order(spans)
    if len(ordered) < len(spans):
        _break_cycles(spans)
        ordered = _in_order(spans)
    timed = [span for span in ordered if names.EVALUATION_NAME not in span.attributes] or ordered
    for span in reversed(timed):
        if span.parent and span.parent.unfinished:
            span.parent.end = max(span.parent.end, span.end)
    return Trace(spans[0].trace_id, ordered, min(map(_START, timed)), max(map(_END, timed)))


def _in_order(spans: list[Span]) -> list[Span]:
    """Those that a root leads to, each before its children."""
    waiting: list[Span] = []
    for span in spans:
        (span.parent.children if span.parent else waiting).append(span)
    waiting.reverse()
    ordered = []
    while waiting:  # No recursion: a chain may be as deep as the file is long.
        span = waiting.pop()
        span.depth = span.parent.depth + 1 if span.parent else 0
        ordered.append(span)
        if span.children:
            waiting += span.children[::-1]
    return ordered


def _break_cycles(spans: list[Span]) -> None:
    reached_from: dict[Span, Span] = {}
    for first in spans:
        first.children = []
        span: Span | None = first
        while span and span not in reached_from:
            reached_from[span] = first
            span = span.parent
        if span and reached_from[span] is first:
            span.parent = None


class _OpenSpan(msgspec.Struct):
    """An item of `agent_otel.running.spans`."""

    id: str
    name: str
    start: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    parent_id: str | None = None
    attributes: dict[str, Any] = {}


def _replace_running(spans: list[Span]) -> list[Span]:
    """Swap the `running` spans for those that they name and that never arrived."""
    kept = [span for span in spans if names.RUNNING_SPANS not in span.attributes]
    arrived = {span.id for span in kept}
    rebuilt: dict[str, Span] = {}
    for running in spans:
        for item in running.strings(names.RUNNING_SPANS):
            with contextlib.suppress(ValueError):  # A backend cut it.
                above = msgspec.json.decode(item, type=_OpenSpan)
                if above.id not in arrived:
                    rebuilt[above.id] = _rebuild(above, running)
    return sorted([*rebuilt.values(), *kept], key=_START) or spans


def _rebuild(above: _OpenSpan, witness: Span) -> Span:
    """A span that was still open when `witness`, somewhere under it, ended."""
    shared = {k: v for k, v in witness.attributes.items() if _is_common(k)}
    return Span(
        witness.trace_id,
        above.id,
        above.parent_id,
        above.name,
        above.start,
        max(above.start, witness.end),
        shared | above.attributes,
        witness.resource,
        witness.scope,
        links=witness.links if above.name.startswith("invoke_agent") else (),
        unfinished=True,
    )


def _is_common(key: str) -> bool:
    """Whether the runtime puts an attribute on every span of a run, as it does the caller's."""
    own = ("gen_ai.", "agent_otel.", "openai.", "server.", "error.", "http.", "mcp.", "otel.")
    return key in (names.INVOCATION_ID, names.CONVERSATION_ID) or not key.startswith(own)


def _is_run(span: Span) -> bool:
    return span.attributes.get(names.OPERATION) == "invoke_agent"


def _adopt(orphans: list[Span], spans: list[Span]) -> list[Span]:
    """Put our spans whose parent is missing under their run. Returns the runs that were missing."""
    runs: dict[str, list[Span]] = {}
    agents: dict[str, str] = {}
    for span in spans:
        if run_id := span.text(names.INVOCATION_ID):
            agents[run_id] = agents.get(run_id) or span.text(names.AGENT_NAME)
            if _is_run(span):
                runs.setdefault(run_id, []).append(span)
    made = []
    for span in sorted(orphans, key=_is_run):
        run_id = span.text(names.PARENT_INVOCATION_ID if _is_run(span) else names.INVOCATION_ID)
        # A durable run has a span for each attempt. This one belongs to the last begun before it.
        begun = [run for run in runs.get(run_id, ()) if run.start <= span.start]
        span.parent = max(begun, key=_START, default=None)
        if span.parent or not run_id or _is_run(span) or names.EVALUATION_NAME in span.attributes:
            continue
        agent = agents[run_id]
        attributes = {names.OPERATION: "invoke_agent", names.AGENT_NAME: agent}
        name = f"invoke_agent {agent}".strip()
        run = _OpenSpan(span.parent_id or "", name, span.start, None, attributes)
        span.parent = _rebuild(run, span)
        runs.setdefault(run_id, []).append(span.parent)
        made.append(span.parent)
    _nest(made, [span for span in spans if span.unfinished and _is_run(span)])
    return made


def _nest(made: list[Span], unfinished: list[Span]) -> None:
    """Put each rebuilt sub-agent under the first unfinished run of its conversation.

    Only its own span, which is lost, named its parent. Its other spans name the conversation.
    """
    outermost: dict[str, Span] = {}
    for run in sorted([*made, *unfinished], key=_START):
        conversation = run.text(names.CONVERSATION_ID)
        first = outermost.setdefault(conversation, run)
        # A rebuilt parent is known only by its answer that called the sub-agent, which came first.
        came_before = first not in made or first.end <= run.start
        if conversation and came_before and first is not run and run in made:
            run.parent = first
