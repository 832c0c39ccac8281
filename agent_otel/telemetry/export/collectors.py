"""Gathers ended spans and current metrics at intervals, and puts them into an outbox."""

import functools
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk import metrics
from opentelemetry.sdk.metrics import view
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    InMemoryMetricReader,
    Metric,
    MetricsData,
    ResourceMetrics,
    ScopeMetrics,
)
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from agent_otel.core.process import after_fork, around_fork
from agent_otel.telemetry import internals
from agent_otel.telemetry.export import batches
from agent_otel.telemetry.export.batches import Batch
from agent_otel.telemetry.export.outbox import Limits, Outbox
from agent_otel.telemetry.export.settings import Settings, Target, has_own_endpoint
from agent_otel.telemetry.export.transports import Answer, Outcome, Transport, transport_to
from agent_otel.telemetry.guards import harmless
from agent_otel.telemetry.metrics import count_dropped_spans

STALL_SECONDS = 3.0
DRAIN_SECONDS = 20.0
_UNENCODED = 100_000  # The spans of 1,000 runs of 25 steps with two tools each
_ASK_AGAIN_SECONDS = 600.0
_DELTA_INSTRUMENTS: dict[str, list[type]] = {
    "cumulative": [],
    "delta": [metrics.Counter, metrics.Histogram, metrics.ObservableCounter],
    "lowmemory": [metrics.Counter, metrics.Histogram],
}


class Collector:
    """A thread that calls `collect` at intervals and on demand. It never waits for a receiver."""

    def __init__(self, interval: float) -> None:
        self._interval = interval if 0 < interval < threading.TIMEOUT_MAX else None
        self._begin()
        after_fork(self._begin)

    def _begin(self) -> None:
        """A forked child begins anew: its parent's connection and backlog are not its own."""
        self.outbox = self.new_outbox()
        self.given_up = False
        self._reported = 0
        self._wake = threading.Event()
        self._collecting = threading.RLock()
        internals.start_untraced_thread("agent-otel collector", self._work)

    def new_outbox(self) -> Outbox:
        raise NotImplementedError

    def collect(self) -> None:
        raise NotImplementedError

    def start_flush(self) -> Callable[[float], bool]:
        """Send now. The function returned waits that many seconds, and says if all arrived."""
        reported = self._reported
        self._collect_now()
        sent = self.outbox.hurry()

        def wait(seconds: float) -> bool:
            done = sent(seconds)
            self.outbox.log_losses(now=True)
            self._reported = self.outbox.losses
            return done and self._reported == reported

        return wait

    def flush(self, timeout_millis: float) -> bool:
        """For the provider's `force_flush`. Once `drain` has given up, it waits no more."""
        return self.start_flush()(0 if self.given_up else timeout_millis / 1000)

    @harmless
    def _collect_now(self) -> None:
        with self._collecting:
            self.collect()

    def _work(self) -> None:
        while True:
            self._wake.wait(self._interval)
            self._wake.clear()
            self._collect_now()
            self.outbox.log_losses()


def drain(collectors: Sequence[Collector]) -> None:
    """Send what is left, for as long as receivers keep accepting it."""
    began = time.monotonic()
    for collector in collectors:
        collector.start_flush()
    for collector in collectors:
        box = collector.outbox
        sent = box.hurry()
        while not collector.given_up and not sent(0.05):
            stalled_at = max(began, box.accepted_at) + STALL_SECONDS
            if time.monotonic() > min(stalled_at, began + DRAIN_SECONDS):
                collector.given_up = True
                box.log_unsent()
        box.log_losses(now=True)


class SpanCollector(Collector, SpanProcessor):
    def __init__(self, connect: Callable[[], Transport], settings: Settings) -> None:
        self._connect = connect
        self._limits = Limits(settings.backlog_bytes, settings.most_spans)
        self._most_ended = settings.most_spans if settings.most_spans < math.inf else _UNENCODED
        self._batch = int(min(settings.batch_spans, self._most_ended))
        self._wake_at = self._batch if settings.span_delay else 1
        super().__init__(settings.span_delay)

    def _begin(self) -> None:
        self._ended: deque[ReadableSpan] = deque()
        super()._begin()

    def new_outbox(self) -> Outbox:
        return Outbox("traces", self._connect(), self._limits, count_dropped_spans)

    def on_end(self, span: ReadableSpan) -> None:
        if not span.context.trace_flags.sampled:
            return
        if len(self._ended) >= self._most_ended:
            self.outbox.lose(1, "queue_full")
            return
        self._ended.append(span)
        if len(self._ended) >= self._wake_at and not self._wake.is_set():
            self._wake.set()

    def collect(self) -> None:
        left = len(self._ended)  # Later spans wait, or a flush under load would never end.
        while left:
            taken = [self._ended.popleft() for _ in range(min(left, self._batch))]
            left -= len(taken)
            unencoded = len(taken)
            for batch in batches.encoded("traces", taken, encode_spans):
                self.outbox.put(batch)
                unencoded -= batch.count
            if unencoded:
                self.outbox.lose(unencoded, "unencodable")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.flush(timeout_millis)

    def shutdown(self) -> None:
        drain([self])


class MetricCollector(Collector):
    def __init__(self, target: Target, provider: metrics.MeterProvider, settings: Settings) -> None:
        self._target, self._provider = target, provider
        self._temporality = dict.fromkeys(
            _DELTA_INSTRUMENTS[settings.temporality], AggregationTemporality.DELTA
        )
        self._aggregation: dict[type, view.Aggregation] = {}
        if settings.exponential_histograms:
            self._aggregation[metrics.Histogram] = view.ExponentialBucketHistogramAggregation()
        self._reader: _Reader | None = None
        super().__init__(settings.metric_interval)
        # A fork in the middle of a collection would copy the SDK's locks while they are held.
        around_fork(lambda: [self._collecting])

    def _begin(self) -> None:
        # A new reader counts from zero. The parent's would report the parent's totals again.
        if self._reader:
            self._provider.remove_metric_reader(self._reader)
        self._reader = _Reader(self, self._temporality, self._aggregation)
        self._provider.add_metric_reader(self._reader)
        super()._begin()

    def new_outbox(self) -> Outbox:
        transport: Transport = transport_to(self._target)
        if not has_own_endpoint("metrics"):
            transport = _IfServed(transport)
        return Outbox("metrics", transport, Limits(4 * batches.MAX_BYTES), lambda *_: None)

    def collect(self) -> None:
        data = self._reader.get_metrics_data() if self._reader else None
        for by in data.resource_metrics if data else ():
            items = [(scope, metric) for scope in by.scope_metrics for metric in scope.metrics]
            for batch in batches.encoded("metrics", items, functools.partial(_encode, by.resource)):
                self.outbox.put(batch)


def _encode(resource: Resource, items: Sequence[tuple[ScopeMetrics, Metric]]) -> Any:
    scopes = [
        ScopeMetrics(scope, [metric for _, metric in group], scope.schema_url or "")
        for scope, group in itertools.groupby(items, lambda item: item[0].scope)
    ]
    return encode_metrics(MetricsData([ResourceMetrics(resource, scopes, resource.schema_url)]))


class _Reader(InMemoryMetricReader):
    def __init__(self, collector: Collector, *preferences: Any) -> None:
        super().__init__(*preferences)
        self._collector = collector

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return self._collector.flush(timeout_millis)


class _IfServed:
    """Discards metrics quietly for a receiver of traces alone, as Jaeger and Tempo are."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._ask_at = 0.0

    def send(self, batch: Batch) -> Answer:
        if time.monotonic() >= self._ask_at:
            answer = self._transport.send(batch)
            if answer.outcome is not Outcome.UNSERVED:
                return answer
            self._ask_at = time.monotonic() + _ASK_AGAIN_SECONDS
        return Answer(Outcome.ACCEPTED, "OK")
