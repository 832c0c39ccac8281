"""OTLP requests as bytes: made from the SDK's records, and made smaller for a receiver."""

import base64
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from agent_otel.core import codec
from agent_otel.telemetry.export.settings import Signal
from agent_otel.telemetry.guards import report

MAX_BYTES = 2 * 1024 * 1024
"""Half of what a gRPC server accepts by default."""
_SLIM_VALUE_BYTES = 256
_IDS = {"traceId", "spanId", "parentSpanId"}


@attrs.frozen
class Batch:
    """One request in protobuf, with `count` spans or metrics."""

    signal: Signal
    body: bytes = b""
    count: int = 0

    def halves(self) -> list[Batch]:
        middle = self.count // 2
        return [self._part(0, middle), self._part(middle, self.count)]

    def slim(self) -> Batch:
        """The same spans with long names and statuses cut, and long attributes dropped."""
        request = self._parse()
        for span in itertools.chain(*self._lists(request)):
            span.status.message = span.status.message[:_SLIM_VALUE_BYTES]
            for named in (span, *span.events):
                named.name = named.name[:_SLIM_VALUE_BYTES]
            for holder in (span, *span.events, *span.links):
                for at in reversed(range(len(holder.attributes))):
                    if holder.attributes[at].ByteSize() > _SLIM_VALUE_BYTES:
                        del holder.attributes[at]
                        holder.dropped_attributes_count += 1
        return attrs.evolve(self, body=request.SerializeToString())

    def json(self) -> bytes:
        document = MessageToDict(self._parse(), use_integers_for_enums=True)
        _write_ids_in_hex(document)
        return codec.encode(document)

    def _part(self, start: int, stop: int) -> Batch:
        request, passed = self._parse(), 0
        for items in self._lists(request):
            length = len(items)
            del items[max(stop - passed, 0) :]
            del items[: max(start - passed, 0)]
            passed += length
        return Batch(self.signal, request.SerializeToString(), stop - start)

    def _parse(self) -> Any:
        if self.signal == "traces":
            return trace_service_pb2.ExportTraceServiceRequest.FromString(self.body)
        return metrics_service_pb2.ExportMetricsServiceRequest.FromString(self.body)

    def _lists(self, request: Any) -> list[Any]:
        """The spans or the metrics, in one list for each scope."""
        if self.signal == "traces":
            return [scope.spans for by in request.resource_spans for scope in by.scope_spans]
        return [scope.metrics for by in request.resource_metrics for scope in by.scope_metrics]


def encoded[T](
    signal: Signal, items: Sequence[T], encode: Callable[[Sequence[T]], Any]
) -> Iterator[Batch]:
    """The items in batches of at most `MAX_BYTES`, less any one that OTLP cannot carry."""
    try:
        body = encode(items).SerializeToString()
    except Exception as error:  # Such as a count above 2**63.
        if len(items) == 1:
            report(error)
            return
        middle = len(items) // 2
        yield from encoded(signal, items[:middle], encode)
        yield from encoded(signal, items[middle:], encode)
    else:
        yield from _fitted(Batch(signal, body, len(items)))


def _fitted(batch: Batch) -> list[Batch]:
    if len(batch.body) <= MAX_BYTES or batch.count == 1:
        return [batch]
    return [part for half in batch.halves() for part in _fitted(half)]


def _write_ids_in_hex(message: codec.Json) -> None:
    """OTLP departs here from protobuf's JSON, which has them in base64."""
    for key, value in message.items():
        if key in _IDS:
            message[key] = base64.b64decode(value).hex()
        elif key != "attributes":
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, dict):
                    _write_ids_in_hex(child)
