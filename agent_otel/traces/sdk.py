"""Our spans from the OpenTelemetry SDK's own objects, and back."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import SpanContext, Status, StatusCode

from agent_otel.traces.tree import Link, Span, SpanEvent


def from_sdk(span: ReadableSpan) -> Span:
    """A span that is still open is read as `unfinished`."""
    own = _link(span.context)
    start = span.start_time or 0
    return Span(
        own.trace_id,
        own.span_id,
        _link(span.parent).span_id if span.parent else None,
        span.name,
        start,
        max(start, span.end_time or 0),
        _plain(span.attributes or {}),
        _plain(span.resource.attributes),
        span.instrumentation_scope.name if span.instrumentation_scope else "",
        span.status.status_code is StatusCode.ERROR,
        span.status.description or "",
        [SpanEvent(e.name, e.timestamp, _plain(e.attributes or {})) for e in span.events],
        [_link(link.context) for link in span.links],
        unfinished=span.end_time is None,
    )


def to_sdk(span: Span) -> ReadableSpan:
    """The reverse, for code that expects the SDK's spans."""

    def context(trace_id: str, span_id: str) -> SpanContext:
        return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=False)

    parent_id = span.parent.id if span.parent else span.parent_id
    return ReadableSpan(
        span.name,
        context(span.trace_id, span.id),
        context(span.trace_id, parent_id) if parent_id else None,
        Resource(span.resource),
        span.attributes,
        [Event(event.name, event.attributes, event.time) for event in span.events],
        [trace.Link(context(*link)) for link in span.links],
        status=Status(StatusCode.ERROR, span.status_message) if span.failed else Status(),
        start_time=span.start,
        end_time=None if span.unfinished else span.end,
    )


def _link(context: SpanContext | None) -> Link:
    return Link(f"{context.trace_id:032x}", f"{context.span_id:016x}") if context else Link("", "")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
