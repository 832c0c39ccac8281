"""Makes open spans visible, since a span is exported only once it has ended.

A run that lasts gets short `running` spans, which say what it is in. When the process ends, what
is still open is ended as cut short.
"""

import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator, Sequence

import msgspec
from opentelemetry import context, trace
from opentelemetry.trace import Link, StatusCode

from agent_otel.core import codec
from agent_otel.core.process import after_fork
from agent_otel.telemetry import attributes as names
from agent_otel.telemetry.guards import harmless

FIRST_REPORT_SECONDS = 10.0
LOOK_EVERY_SECONDS = 1.0
_GROWTH = 1.5
"""Reports come at 10, 15, 23, 34 seconds and so on: 15 in an hour, and 23 in a day."""
_REPORTED = (
    *(names.INVOCATION_ID, names.OPERATION, names.AGENT_NAME, names.STEP_NUMBER),
    *(names.TOOL_NAME, names.TOOL_CALL_ID, names.PROVIDER, names.REQUEST_MODEL),
)


class _Progress(msgspec.Struct, eq=False, kw_only=True):
    cut_short: bool = False
    reported_at_age: float = 0.0


class OpenSpan(_Progress):
    """A span of ours, with the context that it started in and its first attributes."""

    otel: trace.Span
    name: str
    started: int
    """In nanoseconds since 1970."""
    parent: context.Context
    tracer: trace.Tracer
    common: codec.Json
    attributes: codec.Json
    links: Sequence[Link] | None


_open: dict[OpenSpan, None] = {}
"""The sampled ones, oldest first. Each step on a dict is atomic, so it needs no lock."""
_starting = threading.Lock()
_watched = False


def add(span: OpenSpan) -> None:
    _open[span] = None
    if not _watched:
        _start_watching()


remove = _open.pop


def cut_short() -> None:
    """End every open span, innermost first, as one that the end of the process cut short."""
    for span in reversed(_open.copy()):
        if span in _open:  # Its own thread may have ended it since.
            span.cut_short = True
            remove(span, None)
            _end_cut(span.otel)


@harmless
def _end_cut(span: trace.Span) -> None:
    span.set_attribute(names.ERROR_TYPE, names.CUT_SHORT)
    span.set_status(StatusCode.ERROR, "The process ended first.")
    span.end()


@after_fork
def _forget() -> None:
    """The parent's spans are the parent's to report."""
    global _starting, _watched
    _open.clear()
    _starting, _watched = threading.Lock(), False


def _start_watching() -> None:
    global _watched
    with _starting, contextlib.suppress(RuntimeError):  # No thread can start now: the next tries.
        if not _watched:
            run = contextvars.Context().run
            threading.Thread(target=run, args=[_watch], name="agent-otel runs", daemon=True).start()
            _watched = True


def _watch() -> None:
    while True:
        time.sleep(LOOK_EVERY_SECONDS)
        _report_long_runs()


@harmless
def _report_long_runs() -> None:
    now, spans = time.time_ns(), list(_open)
    if not any(_is_due(span, now) for span in spans):
        return
    by_id = {_id(span.otel): span for span in spans}
    parents = {_id(trace.get_current_span(span.parent)) for span in spans}
    innermost = [span for span_id, span in by_id.items() if span_id not in parents]
    for chain in [list(_upwards(span, by_id)) for span in innermost]:
        if _is_due(chain[-1], now):
            _report(chain[::-1])
    for span in spans:
        if _is_due(span, now):
            span.reported_at_age = (now - span.started) / 1e9


def _is_due(span: OpenSpan, now: int) -> bool:
    return (now - span.started) / 1e9 >= max(FIRST_REPORT_SECONDS, _GROWTH * span.reported_at_age)


def _upwards(span: OpenSpan | None, by_id: dict[str | None, OpenSpan]) -> Iterator[OpenSpan]:
    while span is not None:
        yield span
        span = by_id.get(_id(trace.get_current_span(span.parent)))


def _report(chain: list[OpenSpan]) -> None:
    outermost, innermost = chain[0], chain[-1]
    parent = trace.set_span_in_context(innermost.otel, innermost.parent)
    # An array of JSON texts, since Tempo cuts a long string, and no item of an array.
    attributes = innermost.common | {names.RUNNING_SPANS: [_describe(span) for span in chain]}
    innermost.tracer.start_span(
        names.RUNNING, parent, attributes=attributes, links=outermost.links
    ).end()


def _describe(span: OpenSpan) -> str:
    description = {
        "id": _id(span.otel),
        "parent_id": _id(trace.get_current_span(span.parent)),
        "name": span.name,
        "start": span.started,
        "attributes": {key: span.attributes[key] for key in _REPORTED if key in span.attributes},
    }
    return codec.encode(description).decode()


def _id(span: trace.Span) -> str | None:
    span_id = span.get_span_context().span_id
    return trace.format_span_id(span_id) if span_id else None
