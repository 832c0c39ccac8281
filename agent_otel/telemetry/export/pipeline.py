"""Builds the providers that the application has not set, and empties them as the process ends."""

import atexit
import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk import metrics as sdk_metrics
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from agent_otel.core.errors import ConfigurationError
from agent_otel.telemetry import internals, open_spans
from agent_otel.telemetry.export import collectors, exits, flushing, settings, transports
from agent_otel.telemetry.export.collectors import Collector, MetricCollector, SpanCollector

_log = logging.getLogger("agent_otel")

_EXEMPLAR_FILTERS: dict[str, type[sdk_metrics.ExemplarFilter]] = {
    "trace_based": sdk_metrics.TraceBasedExemplarFilter,
    "always_on": sdk_metrics.AlwaysOnExemplarFilter,
    "always_off": sdk_metrics.AlwaysOffExemplarFilter,
}


class Pipeline:
    def __init__(self, service_name: str | None, *, to_file: bool) -> None:
        self.collectors: list[Collector] = []
        self._providers: list[TracerProvider | sdk_metrics.MeterProvider] = []
        self._files: set[Path] = set()
        no_tracer = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        no_meter = internals.is_placeholder(metrics.get_meter_provider())
        self._settings = settings.read(spans=no_tracer, metrics=no_meter, to_file=to_file)
        for problem in self._settings.problems:
            _log.warning(problem)
        resource = Resource.create({"service.name": service_name} if service_name else {})
        if no_tracer:
            self._set_tracer_provider(resource)
        if self._settings.metrics.targets or self._settings.metrics.others:
            self._set_meter_provider(resource)
        atexit.register(self._shut_down)
        longest = collectors.DRAIN_SECONDS + collectors.STALL_SECONDS
        exits.before_abrupt_exit(self._last_flush, longest)
        if "multiprocessing.forkserver" in sys.modules:
            # The fork server imports the main module, and so may get here. Our threads begin anew
            # in each child, but under `-W error` Python's warning about them would end the server.
            warnings.filterwarnings(
                "ignore", ".* is multi-threaded", DeprecationWarning, r"multiprocessing\.forkserver"
            )

    def write_to(self, file: Path) -> None:
        provider = trace.get_tracer_provider()
        if not hasattr(provider, "add_span_processor"):
            raise ConfigurationError("file= needs the SDK's tracer provider, and another is set.")
        if file not in self._files:
            self._files.add(file)
            collector = SpanCollector(functools.partial(transports.File, file), self._settings)
            self.collectors.append(collector)
            provider.add_span_processor(collector)

    def _set_tracer_provider(self, resource: Resource) -> None:
        limits = span_limits()
        provider = TracerProvider(resource=resource, span_limits=limits, shutdown_on_exit=False)
        for target in self._settings.spans.targets:
            connect = functools.partial(transports.transport_to, target)
            self.collectors.append(collector := SpanCollector(connect, self._settings))
            provider.add_span_processor(collector)
        for name in self._settings.spans.others:
            with _starting(name):
                provider.add_span_processor(BatchSpanProcessor(_exporter("traces", name)))
        self._providers.append(provider)
        trace.set_tracer_provider(provider)

    def _set_meter_provider(self, resource: Resource) -> None:
        readers = []
        for name in self._settings.metrics.others:
            with _starting(name):
                made = _exporter("metrics", name)  # Prometheus's is a reader, since it is scraped.
                is_reader = isinstance(made, MetricReader)
                readers.append(made if is_reader else PeriodicExportingMetricReader(made))
        exemplars = _EXEMPLAR_FILTERS[self._settings.exemplars]()
        provider = sdk_metrics.MeterProvider(readers, resource, exemplars, shutdown_on_exit=False)
        for target in self._settings.metrics.targets:
            self.collectors.append(MetricCollector(target, provider, self._settings))
        self._providers.append(provider)
        metrics.set_meter_provider(provider)

    def _drain(self) -> None:
        open_spans.cut_short()
        collectors.drain(self.collectors)

    def _last_flush(self) -> None:
        self._drain()
        flushing.flush([], collectors.STALL_SECONDS)  # for the application's own processors

    def _shut_down(self) -> None:
        self._drain()
        for provider in self._providers:
            provider.shutdown()


def span_limits() -> SpanLimits:
    """As the variables say, unless one is malformed."""
    try:
        return SpanLimits()
    except ValueError as error:
        _log.warning("The limits on spans are the default ones: %s", error)
        return SpanLimits(128, 128, 128, 128, 128, 128, SpanLimits.UNSET, SpanLimits.UNSET)


def _exporter(signal: settings.Signal, name: str) -> Any:
    return entry_points(group=f"opentelemetry_{signal}_exporter")[name].load()()


@contextlib.contextmanager
def _starting(exporter: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Such as a port that another worker has taken.
        _log.warning("The %s exporter did not start: %r", exporter, error)
