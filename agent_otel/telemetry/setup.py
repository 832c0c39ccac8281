"""Export over OTLP, for a program that does not configure OpenTelemetry itself."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from opentelemetry import trace

from agent_otel.core.errors import ConfigurationError
from agent_otel.telemetry import content, internals, workers
from agent_otel.telemetry.guards import harmless

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from agent_otel.telemetry.export.pipeline import Pipeline

_lock = threading.Lock()
_pipeline: Pipeline | None = None
_exports: list[workers.Export] = []
"""The calls that a worker repeats."""


def setup(
    service_name: str | None = None,
    *,
    redact: Callable[[str], str] | None = None,
    file: str | os.PathLike[str] | None = None,
) -> TracerProvider | None:
    """Export traces and metrics as the `OTEL_*` variables say, and flush them at exit and SIGTERM.

    A provider that the application has set stays as it is, and a second call adds no second
    exporter. `redact` rewrites captured content, whoever exports it. Spans are appended to `file`
    as OTLP JSON Lines, and then go to a receiver only if a variable names one. Workers that
    `multiprocessing` starts later inherit all but `redact`, and withhold text in its place.

    Returns the global tracer provider, to add span processors to, if it is the SDK's.
    """
    internals.import_sdk()
    from opentelemetry.sdk.trace import TracerProvider

    path = None if file is None else str(_writable(Path(file)))
    if redact is not None:
        if not callable(redact):
            raise ConfigurationError("redact must be a function from str to str.")
        content.default_redact = redact
    with _lock:
        try:
            # A worker that is given no more than a redactor still exports as its parent does.
            inherited = () if service_name or path else _inherited()
            for export in inherited or [(service_name, path)]:
                _export(*export)
        finally:
            workers.hand_down(_exports)
    provider = trace.get_tracer_provider()
    return provider if isinstance(provider, TracerProvider) else None


def inherit() -> None:
    """In a worker that has no provider of its own, repeat the parent's `setup()` once."""
    if workers.received():
        with _lock:
            if received := workers.received():
                for export in _inherited():
                    harmless(_export)(*export)
                workers.hand_down(_exports or received[0])


def _inherited() -> tuple[workers.Export, ...]:
    exports, _ = workers.received() or ((), False)
    return () if _pipeline or _has_provider() else exports


def _export(service_name: str | None, path: str | None) -> None:
    global _pipeline
    internals.import_sdk()
    from agent_otel.telemetry.export import settings
    from agent_otel.telemetry.export.pipeline import Pipeline

    if settings.sdk_disabled():
        return
    # Workers would lack the sampler and the processors of a provider that the application set.
    if (_exports or not _has_provider()) and (service_name, path) not in _exports:
        _exports.append((service_name, path))
    _pipeline = _pipeline or Pipeline(service_name, to_file=path is not None)
    if path:
        _pipeline.write_to(Path(path))


def _has_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def flush(timeout: float = 5.0) -> bool:
    """Send what is waiting, and block for at most `timeout` seconds.

    False means that time ran out, or that something was lost since the last flush. For a provider
    that the application set, the answer is that of its own `force_flush`.
    """
    from agent_otel.telemetry.export import flushing

    ours = [collector.flush for collector in _pipeline.collectors] if _pipeline else []
    return flushing.flush(ours, timeout)


def _writable(path: Path) -> Path:
    path = path.expanduser().absolute()  # The program may change its folder later.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise ConfigurationError(f"Traces cannot be written to {path}: {error.strerror}.") from None
    return path
