"""Sends every span, event and metric of the process to the captures that are open.

The global tracer provider can be set only once, and that turn belongs to the application. So
while a capture is open, every tracer is tapped. The application's exporters get what they always
would.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision, Sampler, SamplingResult

from agent_otel.core import hooks
from agent_otel.runtime import breaker
from agent_otel.runtime.watch import listeners
from agent_otel.telemetry import attributes as names, internals
from agent_otel.telemetry.guards import once_for_each_provider
from agent_otel.testing.traces import Traces

_lock = threading.Lock()
_open: list[Traces] = []
_taps = contextlib.ExitStack()


@contextlib.contextmanager
def capture() -> Iterator[Traces]:
    """Record the spans, events and metrics of every thread, until the block ends.

    It then raises `AssertionError` if a span is still open or a listener raised.
    """
    __tracebackhide__ = True
    traces = Traces()
    internals.enabled(traces._meters)  # Test suites often turn the SDK off.
    with _lock:
        if not _open:
            _install()
        _open.append(traces)
        _measure()
    stop_listening = listeners.listen(traces.events.append)
    try:
        yield traces
        traces._verify()
    finally:
        stop_listening()
        with _lock:
            _open.remove(traces)
            _measure()
            if not _open:
                _taps.close()
                breaker.reset()


def _install() -> None:
    provider = internals.enabled(sdk.TracerProvider(ALWAYS_ON, shutdown_on_exit=False))

    def tap(tracer: sdk.Tracer) -> tuple[Sampler, sdk.SpanProcessor]:
        sampler = _Tap(tracer, tuple(_open))
        return sampler, sampler.processors

    @once_for_each_provider
    def is_tapped(given: trace.TracerProvider) -> bool:
        """The SDK's own providers are, and so are those that wrap one, as Logfire's does."""
        takes_processors = hasattr(given, "add_span_processor")
        return takes_processors and not isinstance(given.get_tracer(names.SCOPE), trace.NoOpTracer)

    def listener_failed(error: Exception) -> None:
        for traces in tuple(_open):
            traces.listener_errors.append(error)

    _taps.enter_context(internals.tap_tracers(tap, provider.get_tracer("agent_otel.testing")))
    _taps.callback(setattr, hooks, "tracer_provider", None)
    _taps.callback(setattr, hooks, "listener_failed", None)
    hooks.tracer_provider = lambda given: given if is_tapped(given) else provider
    hooks.listener_failed = listener_failed


def _measure() -> None:
    """Have runs record their metrics in the open captures too."""
    captures = [traces._meters for traces in _open]

    @once_for_each_provider  # The runtime makes its instruments once for each provider.
    def with_captures(given: metrics.MeterProvider) -> Any:
        return _Each(*captures) if internals.is_placeholder(given) else _Each(given, *captures)

    hook: Any = with_captures if captures else None
    hooks.meter_provider = hook


class _Tap(Sampler, sdk.SpanProcessor):
    """Records one span whatever its tracer's sampler says, and passes it on if that agreed."""

    def __init__(self, tracer: sdk.Tracer, captures: Sequence[Traces]) -> None:
        self._tracer = tracer
        self._captures = captures
        self.processors = sdk.SynchronousMultiSpanProcessor()  # type: ignore[no-untyped-call]
        self.processors.add_span_processor(self)

    def get_description(self) -> str:
        return self._tracer.sampler.get_description()

    def should_sample(self, *args: Any, **options: Any) -> SamplingResult:
        result = self._tracer.sampler.should_sample(*args, **options)
        if result.decision is Decision.DROP:
            kept = ALWAYS_ON.should_sample(*args, **options)
            return SamplingResult(Decision.RECORD_ONLY, kept.attributes, result.trace_state)
        self.processors.add_span_processor(self._tracer.span_processor)
        return result

    def on_start(self, span: sdk.Span, parent_context: Any = None) -> None:
        for traces in self._captures:
            traces._on_start(span)

    def on_end(self, span: sdk.ReadableSpan) -> None:
        for traces in self._captures:
            traces._on_end(span)


class _Each:
    """Stands for several meter providers, and so for their meters and their instruments."""

    def __init__(self, *targets: Any) -> None:
        self._targets = targets

    def __getattr__(self, name: str) -> Any:
        methods = [getattr(target, name) for target in self._targets]
        return lambda *args, **options: _Each(*[method(*args, **options) for method in methods])
