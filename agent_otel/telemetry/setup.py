"""Export over OTLP, for a program that does not configure OpenTelemetry itself."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opentelemetry import trace

from agent_otel.core.errors import ConfigurationError
from agent_otel.telemetry import content, internals, workers
from agent_otel.telemetry.guards import harmless
from agent_otel.telemetry.workers import Export, Parcel

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from agent_otel.telemetry.export.pipeline import Pipeline

_log = logging.getLogger("agent_otel")
_pipeline: Pipeline | None = None
_exports: list[Export] = []
"""The calls that a worker repeats."""


def setup(
    service_name: str | None = None,
    *,
    redact: Callable[[str], str] | None = None,
    file: str | os.PathLike[str] | None = None,
) -> TracerProvider | None:
    """Export traces and metrics as the `OTEL_*` variables say, and flush them at exit and SIGTERM.

    A provider that the application has set stays as it is, and a second call adds no second
    exporter and warns of another service name. `redact` rewrites captured content, whoever exports
    it. Spans are appended to `file` as OTLP JSON Lines, and then go to a receiver only if a
    variable names one. Workers that `multiprocessing` starts later inherit all but `redact`, and
    withhold text in its place.

    Returns the global tracer provider, to add span processors to, if it is the SDK's.
    """
    internals.import_sdk()
    from opentelemetry.sdk.trace import TracerProvider

    path = None if file is None else str(_writable(Path(file)))
    if redact is not None:
        if not callable(redact):
            raise ConfigurationError("redact must be a function from str to str.")
        content.default_redact = redact
    with workers.lock:
        if _pipeline and service_name and service_name != _pipeline.service_name():
            _log.warning(
                "setup() ignores the service name %r: this process already exports as %r. "
                "Give the name where tracing is first set up.",
                service_name,
                _pipeline.service_name(),
            )
        try:
            # A worker that is given no more than a redactor still exports as its parent does.
            exports = () if service_name or path else _inherited()
            if all(export.file_only for export in exports):
                # Only a redactor can stand in for the processors that guard the parent's file.
                exports = exports if redact else ()
                first = exports[0] if exports else Export(service_name, path)
                _export(first._replace(file_only=False))
            for export in exports:
                _export(export)
        finally:
            _hand_down(_exports)
    provider = trace.get_tracer_provider()
    return provider if isinstance(provider, TracerProvider) else None


def inherit() -> None:
    """In a worker, repeat the parent's `setup()` once."""
    if workers.received():
        with workers.lock:
            if received := workers.received():
                exports = _inherited()
                # The processors of a provider that the parent set itself may rewrite text too.
                if any(export.file_only for export in exports):
                    content.default_redact = content.default_redact or _withhold
                for export in exports:
                    harmless(_export)(export)
                _hand_down(_exports or received.exports)


def _inherited() -> Sequence[Export]:
    return () if _pipeline or _has_provider() else (workers.received() or Parcel()).exports


def _export(export: Export) -> None:
    global _pipeline
    internals.import_sdk()
    from agent_otel.telemetry.export import settings
    from agent_otel.telemetry.export.pipeline import Pipeline

    if settings.sdk_disabled():
        return
    if _pipeline is None:
        _pipeline = Pipeline(*export)
        _pipeline.set_providers()
    _pipeline.write_to(export.path)
    if _pipeline.file_only:
        # Workers would lack the sampler and the processors that guard the application's receivers.
        export = Export(_pipeline.service_name(), export.path, file_only=True)
    if (export.path or not export.file_only) and export not in _exports:
        _exports.append(export)


def _hand_down(exports: Sequence[Export]) -> None:
    """Leave these for workers. If only the parent has a redactor, withhold text from now on."""
    if (workers.received() or Parcel()).redacts:
        content.default_redact = content.default_redact or _withhold
    workers.hand_down(exports, content.default_redact is not None)


def _withhold(_: str) -> str:
    _warn()
    return "<withheld>"


@functools.cache
def _warn() -> None:
    _log.warning(
        "This worker withholds captured text, since it lacks its parent's redact function or "
        "span processors. Call setup(redact=) in the worker, as a pool's initializer."
    )


def _has_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def flush(timeout: float = 5.0) -> bool:
    """Send what is waiting, and block for at most `timeout` seconds.

    False means that time ran out, or that something was lost since the last flush. For a provider
    that the application set, the answer is that of its own `force_flush`.
    """
    from agent_otel.telemetry.export import flushing

    return flushing.flush([collector.flush for collector in flushing.COLLECTORS], timeout)


def _writable(path: Path) -> Path:
    path = path.expanduser().absolute()  # The program may change its folder later.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise ConfigurationError(f"Traces cannot be written to {path}: {error.strerror}.") from None
    return path
