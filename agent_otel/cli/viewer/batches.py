"""Turns OTLP export requests into OTLP JSON, the one form in which spans are kept and saved."""

import base64
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.traces import formats
from agent_otel.traces.files import parse_spans


def from_json(data: bytes) -> Json:
    """One request, checked. Raises a one-line `ValueError`."""
    found = parse_spans(data)
    try:
        request: Json = codec.decode(data)
    except ValueError:
        raise ValueError("it is not one JSON value") from None
    is_request = isinstance(request, dict) and (not request or "resourceSpans" in request)
    if not is_request or len(found) != sum(len(scope["spans"]) for _, scope in _scopes(request)):
        raise ValueError("an OTLP request has its spans under resourceSpans and scopeSpans")
    return request


def from_protobuf(data: bytes) -> Json:
    """Like `from_json`. Protobuf's own conversion takes several times as long."""
    try:
        return _message(ExportTraceServiceRequest.FromString(data), {})
    except DecodeError:
        raise ValueError("it is not an OTLP export request in protobuf") from None


def _message(message: Any, fields: Json) -> Json:
    for field, value in message.ListFields():
        name = field.json_name
        fields[name] = _CONVERTERS[name](value) if name in _CONVERTERS else value
    return fields


def _messages(messages: Any) -> list[Json]:
    # A slice is made in C. Iterating ends in an IndexError, which costs more than a short list.
    return [_message(message, {}) for message in messages[:]]


def _spans(spans: Any) -> list[Json]:
    # Protobuf leaves out a start of 0, which a reader of JSON needs.
    found = [_message(span, {"startTimeUnixNano": "0"}) for span in spans[:]]
    if not all("traceId" in span and "spanId" in span for span in found):
        raise ValueError("a span has no id, or no trace id")
    return found


def _hex_of(size: int) -> Callable[[bytes], str]:
    def convert(raw: bytes) -> str:
        if len(raw) != size:
            raise ValueError(f"the id {raw[:20].hex()} is not {size} bytes")
        return raw.hex()

    return convert


def _attributes(pairs: Any) -> list[object]:
    # Most attributes are short, and the same on span after span.
    return [
        _known_attribute(raw) if len(raw := pair.SerializeToString()) < 200 else _attribute(pair)
        for pair in pairs[:]
    ]


@functools.lru_cache(maxsize=4096)
def _known_attribute(raw: bytes) -> msgspec.Raw:
    return msgspec.Raw(codec.encode(_attribute(KeyValue.FromString(raw))))


def _attribute(pair: KeyValue) -> Json:
    value = pair.value
    text = value.string_value  # Nearly every value is text.
    return {"key": pair.key, "value": {"stringValue": text} if text else _message(value, {})}


_CONVERTERS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("resourceSpans", "scopeSpans", "events", "links", "entityRefs"), _messages),
    **dict.fromkeys(("resource", "scope", "status"), lambda message: _message(message, {})),
    **dict.fromkeys(("startTimeUnixNano", "endTimeUnixNano", "timeUnixNano", "intValue"), str),
    **dict.fromkeys(("idKeys", "descriptionKeys"), list),
    "spans": _spans,
    "traceId": _hex_of(16),
    "spanId": _hex_of(8),
    "parentSpanId": _hex_of(8),
    "attributes": _attributes,
    "arrayValue": lambda array: {"values": _messages(array.values)},
    "kvlistValue": lambda pairs: {"values": _attributes(pairs.values)},
    "doubleValue": lambda number: number if math.isfinite(number) else json.dumps(number),
    "bytesValue": lambda raw: base64.b64encode(raw).decode(),
}


def by_trace(request: Json) -> dict[str, bytes]:
    """A request for each trace, with that trace's spans."""
    parts: dict[str, list[Json]] = {}
    for resource, scope in _scopes(request):
        spans: dict[str, list[Json]] = {}
        for span in scope["spans"]:
            spans.setdefault(formats.trace_id(span["traceId"]), []).append(span)
        for trace_id, own in spans.items():
            parts.setdefault(trace_id, []).append(_holding(own, resource, scope))
    return {trace_id: codec.encode({"resourceSpans": own}) for trace_id, own in parts.items()}


def joined(requests: list[bytes], without: set[str]) -> bytes:
    """One request with the spans of all, less those of these ids."""
    parts = [
        _holding(spans, resource, scope)
        for request in requests
        for resource, scope in _scopes(codec.decode(request))
        if (spans := [s for s in scope["spans"] if formats.span_id(s["spanId"]) not in without])
    ]
    return codec.encode({"resourceSpans": parts}) + b"\n"


def _scopes(request: Json) -> Iterator[tuple[Json, Json]]:
    """Each scope that has spans, after its resource."""
    for resource in request.get("resourceSpans") or ():
        for scope in resource.get("scopeSpans") or ():
            if scope.get("spans"):
                yield resource, scope


def _holding(spans: list[Json], resource: Json, scope: Json) -> Json:
    return {**resource, "scopeSpans": [{**scope, "spans": spans}]}
