"""Opens and ends one run's spans. Nothing here raises, whatever the SDK does."""

import enum
import functools
import importlib.metadata
import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Link, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agent_otel.core import codec, hooks
from agent_otel.telemetry import attributes as names, failure, open_spans
from agent_otel.telemetry.content import DEFAULT_MAX_BYTES, Content
from agent_otel.telemetry.guards import harmless, once_for_each_provider, report

MAX_CALLER_ATTRIBUTES = 64
"""The SDK keeps 128 attributes a span, and ours must fit."""
MAX_CALLER_ITEMS = 64

_log = logging.getLogger("agent_otel")
_w3c = TraceContextTextMapPropagator()
_inject = harmless(_w3c.inject)


def tracer_for(provider: trace.TracerProvider | None) -> trace.Tracer | None:
    """None when no SDK is configured."""
    if provider is None:
        provider = trace.get_tracer_provider()
    return _tracer(hooks.tracer_provider(provider) if hooks.tracer_provider else provider)


@once_for_each_provider
def _tracer(provider: trace.TracerProvider) -> trace.Tracer | None:
    if isinstance(provider, trace.ProxyTracerProvider):
        return None
    tracer = provider.get_tracer(names.SCOPE, version(), names.SCHEMA_URL)
    return None if isinstance(tracer, trace.NoOpTracer) else tracer


@functools.cache
def version() -> str | None:
    """This package's, unless it was copied and not installed."""
    try:
        return importlib.metadata.version("agent-otel")
    except importlib.metadata.PackageNotFoundError:
        return None


class Tracing:
    """One run's tracer, the attributes on all its spans, and its content policy."""

    __slots__ = ("common", "content", "tracer")

    def __init__(self, tracer: trace.Tracer, common: codec.Json, content: Content | None) -> None:
        self.tracer = tracer
        self.common = common
        self.content = content

    def start(
        self,
        name: str,
        attributes: codec.Json,
        kind: SpanKind = SpanKind.INTERNAL,
        since: int | None = None,
        links: Sequence[Link] | None = None,
    ) -> Span | None:
        """Start a span and make it current. Given `links`, it starts a new trace."""
        parent = outer = context.get_current()
        if links is not None:
            parent = trace.set_span_in_context(trace.INVALID_SPAN, outer)
        try:
            first = self.common | attributes
            otel = self.tracer.start_span(name, parent, kind, first, links, since)
            recording = otel.is_recording()
            if content := self.content if recording else None:
                content.span_started(otel.get_span_context().trace_id, first)
        except Exception as error:
            report(error)
            return None
        inner, since = trace.set_span_in_context(otel, outer), since or time.time_ns()
        span = Span(
            otel, name, since, parent, self.tracer, self.common, first, links, content, outer, inner
        )
        context.attach(inner)
        if recording:
            open_spans.add(span)
        return span


class Span(open_spans.OpenSpan):
    content: Content | None
    """None unless it is both captured and sampled."""
    outer: context.Context
    inner: context.Context

    def end(self, attributes: codec.Json | None = None, error: BaseException | None = None) -> None:
        # Not detach(): a generator may be closed from another context, where that logs an error.
        if context.get_current() is self.inner or trace.get_current_span() is self.otel:
            context.attach(self.outer)
        open_spans.remove(self, None)
        if self.cut_short:
            return
        try:
            try:
                if attributes:
                    self.otel.set_attributes(attributes)
                if error is not None and self.otel.is_recording():
                    self._fail(error)
            finally:
                self.otel.end()
        except Exception as fault:
            report(fault)

    def _fail(self, error: BaseException) -> None:
        kind, facts = failure.error_type(error), failure.facts(error)
        self.otel.set_attributes({names.ERROR_TYPE: kind, **facts})
        event = {
            names.EXCEPTION_TYPE: failure.class_name(error),
            names.EXCEPTION_STACKTRACE: failure.stack(error),
            **facts,
        }
        if self.content:
            self.content.text(event, names.EXCEPTION_MESSAGE, error)
            self.content.count(
                event[names.EXCEPTION_STACKTRACE], event.get(names.EXCEPTION_MESSAGE)
            )
        self.otel.add_event("exception", event)
        self.otel.set_status(StatusCode.ERROR, event.get(names.EXCEPTION_MESSAGE) or None)


def label(text: str) -> str:
    """The application's own text, made safe to export."""
    text = text[:DEFAULT_MAX_BYTES]
    if text.isascii():
        return text
    return codec.clean(text).encode()[:DEFAULT_MAX_BYTES].decode(errors="ignore")


def caller_attributes(given: Mapping[str, Any]) -> codec.Json:
    """The caller's attributes as values that OTLP can carry. None is left out."""
    kept = [(label(str(key)), _value(value)) for key, value in given.items() if value is not None]
    if len(kept) > MAX_CALLER_ATTRIBUTES:
        _log.warning("Kept the first %d of %d attributes.", MAX_CALLER_ATTRIBUTES, len(kept))
    return dict(kept[:MAX_CALLER_ATTRIBUTES])


def _value(value: object) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, (bool, float)) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    try:
        if isinstance(value, (list, tuple, set, frozenset)):
            return [_value(v) for v in itertools.islice(value, MAX_CALLER_ITEMS) if v is not None]
        return label(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    except Exception:  # Such as a database row whose session has closed.
        return f"<{type(value).__name__}>"


def origin_of(span: trace.Span) -> dict[str, str]:
    """A span's W3C headers; none if it is no real span."""
    carrier: dict[str, str] = {}
    _inject(carrier, trace.set_span_in_context(span))
    return carrier


def links_to(origin: Mapping[str, str]) -> list[Link]:
    target = trace.get_current_span(_w3c.extract(origin, context.Context())).get_span_context()
    ids = {
        names.INVOCATION_ID: origin.get("invocation_id"),
        names.TOOL_INVOCATION_ID: origin.get("tool_invocation_id"),
    }
    return [Link(target, caller_attributes(ids))] if target.is_valid else []
