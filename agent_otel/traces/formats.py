"""The JSON that OTLP, Tempo, Grafana, Jaeger and the SDK's console exporter give for spans.

Most are OTLP inside some wrapper:

    {"resourceSpans": [...]}          OTLP; the Collector's file exporter writes one a line
    {"batches": [...]}                Tempo's API v1, and Grafana's download
    {"trace": {"resourceSpans"...}}   Tempo's API v2
    {"result": {"resourceSpans"...}}  Jaeger's API v3
    {"data": [{"spans": [...]}]}      Jaeger's query API and download
    [{"traceID": ...}]                Jaeger's spans alone
    {"name": ..., "context": {...}}   The SDK's console exporter, one span after another
"""

import base64
import contextlib
import functools
import string
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from agent_otel.traces.tree import Link, Span, SpanEvent

# The files' shapes. Typed decoding checks them, and is several times quicker than dicts.


class _Shape(msgspec.Struct, rename="camel", gc=False):
    pass


class _List(_Shape):
    values: list[_Value] | None = None


class _Map(_Shape):
    values: list[_Attribute] | None = None


class _Value(_Shape):
    string_value: Any = None  # Grafana puts here whatever it has no other type for.
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: str | None = None
    array_value: _List | None = None
    kvlist_value: _Map | None = None


class _Attribute(_Shape):
    key: str = ""
    value: _Value | None = None


class _Event(_Shape):
    name: str = ""
    time_unix_nano: int | float = 0
    attributes: list[_Attribute] | None = None


class _Link(_Shape):
    trace_id: str = ""
    span_id: str = ""


class _Status(_Shape):
    code: int | str | None = None
    message: str | None = None


class _OtlpSpan(_Shape):
    trace_id: str
    span_id: str
    start_time_unix_nano: int | float
    end_time_unix_nano: int | float = 0
    parent_span_id: str | None = None
    name: str = ""
    status: _Status | None = None
    attributes: list[_Attribute] | None = None
    events: list[_Event] | None = None
    links: list[_Link] | None = None


class _Library(_Shape):
    name: str | None = None


class _Scope(_Shape):
    scope: _Library | None = None
    instrumentation_library: _Library | None = None
    spans: list[_OtlpSpan] | None = None


class _Resource(_Shape):
    attributes: list[_Attribute] | None = None


class _Batch(_Shape):
    resource: _Resource | None = None
    scope_spans: list[_Scope] | None = None
    instrumentation_library_spans: list[_Scope] | None = None  # Grafana keeps the old name.


class _Tag(_Shape):
    key: str
    value: Any = None


class _Log(_Shape):
    timestamp: int | float = 0
    fields: list[_Tag] | None = None


class _Reference(_Shape, rename={"kind": "refType", "trace": "traceID", "span": "spanID"}):
    trace: str
    span: str
    kind: str = "CHILD_OF"


class _Process(_Shape):
    service_name: str = ""
    tags: list[_Tag] | None = None


class _JaegerSpan(_Shape):
    trace_id: str = msgspec.field(name="traceID")
    span_id: str = msgspec.field(name="spanID")
    start_time: int | float
    duration: int | float = 0
    operation_name: str = ""
    process_id: str = msgspec.field(name="processID", default="")
    process: _Process | None = None
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None
    logs: list[_Log] | None = None


class _ConsoleContext(msgspec.Struct):
    trace_id: str
    span_id: str


class _ConsoleLink(msgspec.Struct):
    context: _ConsoleContext


class _ConsoleEvent(msgspec.Struct):
    name: str
    timestamp: datetime
    attributes: dict[str, Any] | None = None


class _ConsoleResource(msgspec.Struct):
    attributes: dict[str, Any] | None = None


class _ConsoleSpan(msgspec.Struct):
    name: str
    context: _ConsoleContext
    start_time: datetime
    end_time: datetime | None = None
    parent_id: str | None = None
    status: dict[str, str | None] | None = None
    attributes: dict[str, Any] | None = None
    events: list[_ConsoleEvent] | None = None
    links: list[_ConsoleLink] | None = None
    resource: _ConsoleResource | None = None


class _Document(_Shape):
    resource_spans: list[_Batch] | None = None
    batches: list[_Batch] | None = None
    trace: _Document | None = None
    result: _Document | None = None
    data: list[_Document] | None = None
    spans: list[_JaegerSpan] | None = None
    processes: dict[str, _Process] | None = None
    # A document that has one of these is itself a span: Jaeger's, or the console exporter's.
    operation_name: str | None = None
    start_time: Any = msgspec.field(name="start_time", default=None)


class _Outline(_Shape):
    """Any level of OTLP, with nothing but its links."""

    resource_spans: list[_Outline] = []
    scope_spans: list[_Outline] = []
    spans: list[_Outline] = []
    trace_id: str = ""
    links: list[_Link] = []


# Not strict, because protobuf's JSON writes 64-bit numbers as strings.
_documents = msgspec.json.Decoder(_Document | list[_Document], strict=False).decode_lines
_values = msgspec.json.Decoder(dict[str, Any] | list[dict[str, Any]]).decode_lines
_outlines = msgspec.json.Decoder(_Outline).decode_lines


def links_in_otlp(data: bytes) -> list[tuple[str, str]]:
    """The two traces of each link, far sooner than by `spans_in`. Raises `ValueError`."""
    documents = _outlines(data)
    batches = [batch for document in documents for batch in document.resource_spans]
    if not all(part.resource_spans or part.scope_spans for part in documents + batches):
        raise ValueError("it is not plain OTLP")
    return [
        (trace_id(span.trace_id), trace_id(link.trace_id))
        for batch in batches
        for scope in batch.scope_spans
        for span in scope.spans
        for link in span.links
    ]


def spans_in(data: bytes) -> list[Span]:
    """The spans of one or more JSON values in UTF-8. Raises `ValueError`."""
    documents = _flat(_documents(data))
    spans = [span for document in documents for span in _unwrap(document)]
    if any(document.operation_name is not None or document.start_time for document in documents):
        for document, value in zip(documents, _flat(_values(data)), strict=True):
            if document.operation_name is not None:
                spans.append(_from_jaeger(msgspec.convert(value, _JaegerSpan, strict=False), {}))
            elif document.start_time:
                spans.append(_from_console(msgspec.convert(value, _ConsoleSpan)))
    return spans


def _flat(items: list[Any]) -> list[Any]:
    return [one for item in items for one in (item if isinstance(item, list) else [item])]


def _unwrap(document: _Document) -> Iterator[Span]:
    for inner in filter(None, [document.trace, document.result, *(document.data or ())]):
        yield from _unwrap(inner)
    for batch in document.resource_spans or document.batches or ():
        resource = _attributes(batch.resource.attributes if batch.resource else None)
        for scope in batch.scope_spans or batch.instrumentation_library_spans or ():
            library = (scope.scope or scope.instrumentation_library or _Library()).name or ""
            yield from [_from_otlp(span, resource, library) for span in scope.spans or ()]
    for span in document.spans or ():
        yield _from_jaeger(span, document.processes or {})


def _from_otlp(span: _OtlpSpan, resource: dict[str, Any], scope: str) -> Span:
    start, end = _time(span.start_time_unix_nano), _time(span.end_time_unix_nano)
    result = Span(
        trace_id(span.trace_id),
        span_id(span.span_id),
        _parent_id(span.parent_span_id),
        span.name,
        start,
        end if end > start else start,
        _attributes(span.attributes),
        resource,
        scope,
    )
    if span.status:
        result.failed = span.status.code in (2, "2", "STATUS_CODE_ERROR")
        result.status_message = span.status.message or ""
    if span.events:
        result.events = [
            SpanEvent(event.name, _time(event.time_unix_nano), _attributes(event.attributes))
            for event in span.events
        ]
    if span.links:
        result.links = [_link(link.trace_id, link.span_id) for link in span.links]
    return result


def _attributes(attributes: list[_Attribute] | None) -> dict[str, Any]:
    found = {}
    for item in attributes or ():
        # This runs millions of times. Nearly every value is text or a count, which need no call.
        value = item.value
        found[item.key] = value and (value.string_value or value.int_value or _plain(value))
    return found


def _plain(value: _Value) -> Any:
    if value.array_value is not None:
        return [_plain(item) for item in value.array_value.values or ()]
    if value.kvlist_value:
        return _attributes(value.kvlist_value.values)
    for scalar in (value.string_value, value.double_value, value.int_value, value.bool_value):
        if scalar is not None:
            return scalar
    return value.bytes_value


def _from_jaeger(span: _JaegerSpan, processes: dict[str, _Process]) -> Span:
    own_trace = trace_id(span.trace_id)
    ranked = sorted(span.references or (), key=lambda reference: reference.kind != "CHILD_OF")
    links = [_link(reference.trace, reference.span) for reference in ranked]
    parent = next((link for link in links if link.trace_id == own_trace), None)
    process = span.process or processes.get(span.process_id) or _Process()
    tags = _tags(span.tags)
    start = _time(span.start_time * 1000)
    return Span(
        own_trace,
        span_id(span.span_id),
        _parent_id(parent.span_id if parent else None),
        span.operation_name,
        start,
        start + _time(max(span.duration, 0) * 1000),
        tags,
        _tags(process.tags) | {"service.name": process.service_name},
        str(tags.get("otel.scope.name") or tags.get("otel.library.name") or ""),
        tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        str(tags.get("otel.status_description") or ""),
        [_event(log) for log in span.logs or ()],
        [link for link in links if link is not parent],
    )


def _event(log: _Log) -> SpanEvent:
    fields = _tags(log.fields)
    name = str(fields.pop("event", ""))
    with contextlib.suppress(ValueError):  # By way of Zipkin, an event is `{"name": {fields}}`.
        [(name, fields)] = msgspec.json.decode(name, type=dict[str, dict[str, Any]]).items()
    return SpanEvent(name, _time(log.timestamp * 1000), fields)


def _tags(tags: list[_Tag] | None) -> dict[str, Any]:
    return {tag.key: tag.value for tag in tags or ()}


def _from_console(span: _ConsoleSpan) -> Span:
    def link(context: _ConsoleContext) -> Link:
        return _link(context.trace_id.removeprefix("0x"), context.span_id.removeprefix("0x"))

    def time(moment: datetime) -> int:
        since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
        return _time(since // timedelta(microseconds=1) * 1000)

    own, status = link(span.context), span.status or {}
    return Span(
        own.trace_id,
        own.span_id,
        _parent_id((span.parent_id or "").removeprefix("0x")),
        span.name,
        time(span.start_time),
        max(time(span.start_time), time(span.end_time or span.start_time)),
        span.attributes or {},
        (span.resource and span.resource.attributes) or {},
        failed=status.get("status_code") == "ERROR",
        status_message=status.get("description") or "",
        events=[
            SpanEvent(e.name, time(e.timestamp), e.attributes or {}) for e in span.events or ()
        ],
        links=[link(other.context) for other in span.links or ()],
    )


def _link(trace: str, span: str) -> Link:
    return Link(trace_id(trace), span_id(span))


@functools.lru_cache(maxsize=4096)
def trace_id(text: str) -> str:
    """A trace's id as 32 hex digits, however it was written. Raises `ValueError`."""
    return _id(text, 16)


def span_id(text: str) -> str:
    """A span's id as 16 hex digits, however it was written."""
    return _id(text, 8)


@functools.lru_cache(maxsize=4096)
def _parent_id(text: str | None) -> str | None:
    parent = span_id(text or "")
    return parent if parent.strip("0") else None


def _time(nanoseconds: float) -> int:
    if not 0 <= nanoseconds < 2**64:
        raise ValueError(f"{nanoseconds!r:.40} is not a time in nanoseconds")
    return int(nanoseconds)


def _id(text: str, size: int) -> str:
    # Jaeger drops leading zeros. Base64 of either size ends in "=", so it never looks like hex.
    if len(text) <= 2 * size and not text.strip(string.hexdigits):
        return text.lower().zfill(2 * size)
    try:
        raw = base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raw = b""
    if len(raw) != size:
        raise ValueError(f"the id {text[:40]!r} is not {size} bytes in hex or base64")
    return raw.hex()
