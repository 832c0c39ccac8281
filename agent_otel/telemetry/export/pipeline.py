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
from agent_otel.telemetry.export.collectors import MetricCollector, SpanCollector

_log = logging.getLogger("agent_otel")
_providers: list[TracerProvider | sdk_metrics.MeterProvider] = []

_EXEMPLAR_FILTERS: dict[str, type[sdk_metrics.ExemplarFilter]] = {
    "trace_based": sdk_metrics.TraceBasedExemplarFilter,
    "always_on": sdk_metrics.AlwaysOnExemplarFilter,
    "always_off": sdk_metrics.AlwaysOffExemplarFilter,
}


class Pipeline:
    def __init__(self, service_name: str | None, path: str | None, file_only: bool) -> None:
        self._files: set[str] = set()
        self.provider = trace.get_tracer_provider()
        no_tracer = isinstance(self.provider, trace.ProxyTracerProvider)
        no_meter = internals.is_placeholder(metrics.get_meter_provider())
        self.file_only = file_only or not no_tracer
        self._settings = settings.read(
            spans=not self.file_only, metrics=no_meter and not file_only, to_file=path is not None
        )
        for problem in self._settings.problems:
            _log.warning(problem)
        self._resource = Resource.create({"service.name": service_name} if service_name else {})
        if no_tracer:
            self.provider = self._tracer_provider()
        _empty_at_exit()

    def set_providers(self) -> None:
        if self.provider is not trace.get_tracer_provider():
            trace.set_tracer_provider(self.provider)
        if self._settings.metrics.targets or self._settings.metrics.others:
            self._set_meter_provider()

    def write_to(self, path: str | None) -> None:
        if path is None or path in self._files:
            return
        if not hasattr(self.provider, "add_span_processor"):
            raise ConfigurationError("file= needs the SDK's tracer provider, and another is set.")
        self._files.add(path)
        collector = SpanCollector(functools.partial(transports.File, Path(path)), self._settings)
        flushing.COLLECTORS.append(collector)
        self.provider.add_span_processor(collector)

    def service_name(self) -> str | None:
        name = getattr(self.provider, "resource", self._resource).attributes.get("service.name")
        return str(name) if name else None

    def _tracer_provider(self) -> TracerProvider:
        provider = TracerProvider(
            resource=self._resource, span_limits=span_limits(), shutdown_on_exit=False
        )
        for target in self._settings.spans.targets:
            connect = functools.partial(transports.transport_to, target)
            flushing.COLLECTORS.append(collector := SpanCollector(connect, self._settings))
            provider.add_span_processor(collector)
        for name in self._settings.spans.others:
            with _starting(name):
                provider.add_span_processor(BatchSpanProcessor(_exporter("traces", name)))
        _providers.append(provider)
        return provider

    def _set_meter_provider(self) -> None:
        readers = []
        for name in self._settings.metrics.others:
            with _starting(name):
                made = _exporter("metrics", name)  # Prometheus's is a reader, since it is scraped.
                is_reader = isinstance(made, MetricReader)
                readers.append(made if is_reader else PeriodicExportingMetricReader(made))
        exemplars = _EXEMPLAR_FILTERS[self._settings.exemplars]()
        provider = sdk_metrics.MeterProvider(
            readers, self._resource, exemplars, shutdown_on_exit=False
        )
        for target in self._settings.metrics.targets:
            flushing.COLLECTORS.append(MetricCollector(target, provider, self._settings))
        _providers.append(provider)
        metrics.set_meter_provider(provider)


@functools.cache
def _empty_at_exit() -> None:
    atexit.register(_shut_down)
    exits.before_abrupt_exit(_last_flush, collectors.DRAIN_SECONDS + collectors.STALL_SECONDS)
    if "multiprocessing.forkserver" in sys.modules:
        # The fork server imports the main module, and so may get here. Our threads begin anew
        # in each child, but under `-W error` Python's warning about them would end the server.
        warnings.filterwarnings(
            "ignore", ".* is multi-threaded", DeprecationWarning, r"multiprocessing\.forkserver"
        )


def _drain() -> None:
    open_spans.cut_short()
    collectors.drain(flushing.COLLECTORS)


def _last_flush() -> None:
    _drain()
    # For other processors than ours: those of the global providers, and of a worker's stand-in.
    in_use = trace.get_tracer_provider(), metrics.get_meter_provider()
    stand_ins = [each.force_flush for each in _providers if each not in in_use]
    flushing.flush(stand_ins, collectors.STALL_SECONDS)


def _shut_down() -> None:
    _drain()
    for provider in _providers:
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
