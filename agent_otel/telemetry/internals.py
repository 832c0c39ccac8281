"""Telemetry's uses of libraries' private parts. None has a public route, and each has a test."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from opentelemetry import context, metrics, trace
from opentelemetry.metrics._internal import _ProxyMeterProvider

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor, Tracer
    from opentelemetry.sdk.trace.sampling import Sampler


def import_sdk() -> None:
    """The SDK reads one limit on import, for an unused constant, and raises if it is bad."""
    try:
        importlib.import_module("opentelemetry.sdk.trace")
    except ValueError:
        variable = "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
        malformed = os.environ.pop(variable)
        try:
            importlib.import_module("opentelemetry.sdk.trace")
        finally:
            os.environ[variable] = malformed


def is_placeholder(provider: metrics.MeterProvider) -> bool:
    """Whether this is what the API hands out until a global meter provider is set."""
    return isinstance(provider, _ProxyMeterProvider)


def process_config() -> dict[str, Any]:
    """What `multiprocessing` copies to each process that this one starts. It is not imported."""
    process = getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)
    return getattr(process, "_config", {})


def until_a_provider_is_set(stand_in: Callable[[], trace.TracerProvider | None]) -> None:
    """Start with `stand_in()` the spans that the API would drop for lack of a global provider."""
    usual: Any = getattr(trace.ProxyTracer, "_tracer", None)

    def tracer(proxy: Any) -> Any:
        with contextlib.suppress(AttributeError):  # Under another API, the span is only dropped.
            if usual.fget(proxy) is proxy._noop_tracer and (provider := stand_in()):
                scope = proxy._instrumenting_module_name, proxy._instrumenting_library_version
                return provider.get_tracer(*scope, proxy._schema_url, proxy._attributes)
        return usual.fget(proxy)

    if isinstance(usual, property):
        trace.ProxyTracer._tracer = property(tracer)  # type: ignore[method-assign, assignment]


def start_untraced_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """A daemon thread whose requests no instrumented HTTP or gRPC client traces."""

    def run() -> None:
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        work()

    thread = threading.Thread(target=contextvars.Context().run, args=[run], name=name, daemon=True)
    thread.start()
    return thread


def enabled[Provider](provider: Provider) -> Provider:
    """Turn on one of the SDK's providers that was made under `OTEL_SDK_DISABLED`."""
    provider._disabled = False  # type: ignore[attr-defined]
    return provider


@contextlib.contextmanager
def tap_tracers(
    tap: Callable[[Tracer], tuple[Sampler, SpanProcessor]], fallback: trace.Tracer
) -> Iterator[None]:
    """Start each span of the process with the sampler and the processor that `tap` gives.

    This is for tests alone. A span processor would not do: it sees only one provider's spans, only
    those that are sampled, and cannot be removed. Where there is no provider, `fallback` is used.
    """
    from opentelemetry.sdk.trace import Tracer

    start_span, start_no_span = Tracer.start_span, trace.NoOpTracer.start_span

    def tapped(tracer: Tracer, *args: Any, **options: Any) -> trace.Span:
        view: Any = _TracerView(tracer, *tap(tracer))
        return start_span(view, *args, **options)

    def stand_in(_: trace.Tracer, *args: Any, **options: Any) -> trace.Span:
        return fallback.start_span(*args, **options)

    Tracer.start_span, trace.NoOpTracer.start_span = tapped, stand_in  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Tracer.start_span, trace.NoOpTracer.start_span = start_span, start_no_span  # type: ignore[method-assign]


class _TracerView:
    """A tracer with two other attributes. It is no copy, since other libraries pass proxies."""

    def __init__(self, tracer: Tracer, sampler: Sampler, span_processor: SpanProcessor) -> None:
        self._viewed, self.sampler, self.span_processor = tracer, sampler, span_processor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)
