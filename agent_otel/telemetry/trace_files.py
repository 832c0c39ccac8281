"""Trace files: reads the JSON of OTLP, Tempo, Grafana and Jaeger, and writes OTLP JSON.

All but Jaeger's own are OTLP inside some wrapper:

    {"resourceSpans": [...]}          OTLP; the Collector's file exporter writes one a line
    {"batches": [...]}                Tempo's API v1, and Grafana's download
    {"trace": {"resourceSpans"...}}   Tempo's API v2
    {"result": {"resourceSpans"...}}  Jaeger's API v3
    {"data": [{"spans": [...]}]}      Jaeger's query API and download
"""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import attrs
import msgspec

from agent_otel import codec
from agent_otel.errors import ConfigurationError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

MAX_FILE_BYTES = 512 * 2**20

SpanEvent = tuple[str, int, dict[str, Any]]
"""A name, a time and attributes."""


@attrs.define(eq=False)
class Span:
    """A span from a file. Ids are hex, and times are nanoseconds since the epoch.

    A span whose parent is not in the file has a `parent_id` and no `parent`.
    """

    trace_id: str
    id: str
    parent_id: str | None
    name: str
    service: str
    start: int
    end: int
    failed: bool
    status_message: str
    attributes: dict[str, Any]
    events: list[SpanEvent]
    links: list[tuple[str, str]]
    parent: Span | None = attrs.field(default=None, repr=False)
    children: list[Span] = attrs.field(factory=list, repr=False)
    depth: int = 0

    # Some backends turn numbers and arrays into strings, so attributes are read through these.

    def text(self, key: str) -> str:
        value = self.attributes.get(key)
        return "" if value is None else str(value)

    def number(self, key: str) -> float | None:
        """A count or an amount, or None if the attribute holds neither."""
        if (value := self.attributes.get(key)) is None:
            return None
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            return None
        return number if 0 <= number < 2**63 else None

    def strings(self, key: str) -> list[str]:
        value = self.attributes.get(key, [])
        if isinstance(value, str):
            try:
                value = msgspec.json.decode(value, type=list[str])
            except ValueError:
                return [value]
        return [str(item) for item in value] if isinstance(value, list) else []


@attrs.frozen(eq=False)
class Trace:
    """`spans` are in the order of a waterfall: each parent, then its children by start."""

    id: str
    spans: list[Span]
    start: int
    end: int


def read_traces(path: str | os.PathLike[str]) -> list[Trace]:
    """The traces of a file, oldest first. Raises `ConfigurationError` with a one-line cause."""
    try:
        with open(path, "rb") as file:
            too_big = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            data = b"" if too_big else file.read(MAX_FILE_BYTES + 1)  # A pipe has no size.
        if too_big or len(data) > MAX_FILE_BYTES:
            raise ValueError(
                f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB; "
                "split it, or download a single trace"
            )
        return parse_traces(data)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigurationError(f"Cannot read {os.fspath(path)}: {cause}.") from None


def parse_traces(data: bytes) -> list[Trace]:
    """Like `read_traces`, for a file's bytes. Raises `ValueError`."""
    try:
        documents = _documents(data.decode(json.detect_encoding(data)))
        traces: dict[str, list[Span]] = {}
        for span in _spans(documents):
            traces.setdefault(span.trace_id, []).append(span)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start} is not {error.encoding.upper()} text; "
            "a trace file is JSON, not protobuf or an archive"
        ) from None
    except msgspec.ValidationError as error:
        raise ValueError(f"it is JSON, but not a trace from {_SOURCES} ({error})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not traces:
        cause = f"it holds no spans in the JSON of {_SOURCES}" if documents else "it is empty"
        raise ValueError(cause)
    return sorted(map(_arrange, traces.values()), key=_START)


def to_otlp_json(spans: Sequence[ReadableSpan]) -> bytes:
    """The SDK's spans as one line of OTLP JSON."""
    from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped, unused-ignore]
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

    document = MessageToDict(encode_spans(spans), use_integers_for_enums=True)
    # OTLP departs from protobuf's JSON here: its ids are hex.
    for resource in document.get("resourceSpans", ()):
        for scope in resource["scopeSpans"]:
            for span in scope["spans"]:
                for holder in (span, *span.get("links", ())):
                    for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                        holder[key] = base64.b64decode(holder[key]).hex()
    return codec.encode(document) + b"\n"


_SOURCES = "OTLP, Tempo or Jaeger"
_START = attrgetter("start")


def _arrange(found: list[Span]) -> Trace:
    # An exporter that retries sends a span twice.
    spans = sorted({(span.id, span.name): span for span in found}.values(), key=_START)
    by_id = {span.id: span for span in reversed(spans)}
    for span in spans:
        span.parent = by_id.get(span.parent_id or "")
    _break_cycles(spans)
    roots: list[Span] = []
    for span in spans:
        (span.parent.children if span.parent else roots).append(span)
    ordered, waiting = [], roots[::-1]
    while waiting:  # No recursion: a chain may be as deep as the file is long.
        span = waiting.pop()
        span.depth = span.parent.depth + 1 if span.parent else 0
        ordered.append(span)
        waiting += span.children[::-1]
    return Trace(spans[0].trace_id, ordered, spans[0].start, max(span.end for span in spans))


def _break_cycles(spans: list[Span]) -> None:
    reached_from: dict[Span, Span] = {}
    for first in spans:
        span: Span | None = first
        while span and span not in reached_from:
            reached_from[span] = first
            span = span.parent
        if span and reached_from[span] is first:
            span.parent = None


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


class _Scope(_Shape):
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


class _Document(_Shape):
    resource_spans: list[_Batch] | None = None
    batches: list[_Batch] | None = None
    trace: _Document | None = None
    result: _Document | None = None
    data: list[_Document] | None = None
    spans: list[_JaegerSpan] | None = None
    processes: dict[str, _Process] | None = None


def _documents(text: str) -> list[_Document]:
    # Not strict, because protobuf's JSON writes 64-bit numbers as strings.
    decode = msgspec.json.Decoder(_Document | list[_Document], strict=False).decode_lines
    try:
        found = decode(text)
    except ValueError:
        # The standard parser names the line at fault, and accepts an escape for half an emoji.
        found = decode(b"\n".join(map(codec.encode, _json_values(text))))
    return [one for item in found for one in (item if isinstance(item, list) else [item])]


def _json_values(text: str) -> Iterator[Any]:
    # Files that were joined each bring their byte order mark.
    decode, visible, end = json.JSONDecoder().raw_decode, re.compile(r"[^\s\ufeff]"), 0
    while first := visible.search(text, end):
        try:
            value, end = decode(text, first.start())
        except json.JSONDecodeError as error:
            cut = error.msg.startswith("Unterminated") or not visible.search(text, error.pos)
            cause = "it is cut short" if cut else "it is not valid JSON"
            raise ValueError(f"{cause} at line {error.lineno}, column {error.colno}") from None
        yield value


def _spans(documents: Iterable[_Document]) -> Iterator[Span]:
    for document in documents:
        yield from _spans(filter(None, [document.trace, document.result, *(document.data or ())]))
        for batch in document.resource_spans or document.batches or ():
            resource = _attributes(batch.resource.attributes if batch.resource else None)
            service = str(resource.get("service.name") or "")
            for scope in batch.scope_spans or batch.instrumentation_library_spans or ():
                yield from (_from_otlp(span, service) for span in scope.spans or ())
        for span in document.spans or ():
            process = span.process or (document.processes or {}).get(span.process_id)
            yield _from_jaeger(span, process.service_name if process else "")


def _from_otlp(span: _OtlpSpan, service: str) -> Span:
    status = span.status or _Status()
    start = _time(span.start_time_unix_nano)
    parent = _id(span.parent_span_id or "", 8)
    return Span(
        _id(span.trace_id, 16),
        _id(span.span_id, 8),
        parent if parent.strip("0") else None,
        span.name,
        service,
        start,
        max(start, _time(span.end_time_unix_nano)),
        status.code in (2, "2", "STATUS_CODE_ERROR"),
        status.message or "",
        _attributes(span.attributes),
        [(e.name, _time(e.time_unix_nano), _attributes(e.attributes)) for e in span.events or ()],
        [(_id(link.trace_id, 16), _id(link.span_id, 8)) for link in span.links or ()],
    )


def _attributes(attributes: list[_Attribute] | None) -> dict[str, Any]:
    return {attribute.key: _plain(attribute.value) for attribute in attributes or ()}


def _plain(value: _Value | None) -> Any:
    if value is None:
        return None
    if value.string_value is not None:
        return value.string_value
    if value.array_value:
        return [_plain(item) for item in value.array_value.values or ()]
    if value.kvlist_value:
        return _attributes(value.kvlist_value.values)
    scalars = (value.int_value, value.double_value, value.bool_value, value.bytes_value)
    return next((scalar for scalar in scalars if scalar is not None), None)


def _from_jaeger(span: _JaegerSpan, service: str) -> Span:
    trace_id = _id(span.trace_id, 16)
    ranked = sorted(span.references or (), key=lambda reference: reference.kind != "CHILD_OF")
    links = [(_id(reference.trace, 16), _id(reference.span, 8)) for reference in ranked]
    parent = next((link for link in links if link[0] == trace_id), None)
    tags = {tag.key: tag.value for tag in span.tags or ()}
    events = []
    for log in span.logs or ():
        fields = {tag.key: tag.value for tag in log.fields or ()}
        events.append((str(fields.pop("event", "")), _time(log.timestamp * 1000), fields))
    start = _time(span.start_time * 1000)
    return Span(
        trace_id,
        _id(span.span_id, 8),
        parent[1] if parent and parent[1].strip("0") else None,
        span.operation_name,
        service,
        start,
        start + _time(max(span.duration, 0) * 1000),
        tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        str(tags.get("otel.status_description") or ""),
        tags,
        events,
        [link for link in links if link is not parent],
    )


def _time(nanoseconds: float) -> int:
    if not 0 <= nanoseconds < 2**64:
        raise ValueError(f"{nanoseconds!r:.40} is not a time in nanoseconds")
    return int(nanoseconds)


_HEX = re.compile(r"[0-9a-fA-F]*").fullmatch


def _id(text: str, size: int) -> str:
    # Jaeger drops leading zeros. Base64 of either size ends in "=", so it never looks like hex.
    if len(text) <= 2 * size and _HEX(text):
        return text.lower().zfill(2 * size)
    try:
        raw = base64.urlsafe_b64decode(text + "==")
    except ValueError:
        raw = b""
    if len(raw) != size:
        raise ValueError(f"the id {text[:40]!r} is not {size} bytes in hex or base64")
    return raw.hex()
