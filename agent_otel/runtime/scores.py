"""`score()`: a verdict on a run, as a span under it."""

import logging
import math
from collections.abc import Mapping
from typing import SupportsFloat

from opentelemetry import trace

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.runtime.run import current
from agent_otel.runtime.watch.watcher import Origin, Privacy
from agent_otel.telemetry import attributes as names, content, spans
from agent_otel.telemetry.guards import harmless
from agent_otel.telemetry.redaction import Redact
from agent_otel.telemetry.setup import inherit

_log = logging.getLogger("agent_otel")


def score(
    origin: Mapping[str, str],
    name: str,
    value: float | None = None,
    *,
    label: str | None = None,
    explanation: str | None = None,
    redact: Redact | None = None,
) -> None:
    """Add a verdict to a run's trace, at any later time and from any process.

    `origin` is `RunResult.origin` or `RunContext.origin()`. `explanation` is kept only if that
    run captured content. If it had a redactor, another process needs `redact`, or `setup()`'s.
    """
    if not (isinstance(origin, Mapping) and origin.keys() & {"traceparent", "invocation_id"}):
        raise ConfigurationError("score() takes result.origin or RunContext.origin() first.")
    if not (isinstance(name, str) and name.strip()):
        raise ConfigurationError(f"A score's name is some text, not {name!r}.")
    if value is None and label is None:
        raise ConfigurationError("A score needs a value, a label or both.")
    known = {
        names.INVOCATION_ID: origin.get("invocation_id"),
        names.EVALUATION_NAME: name,
        names.EVALUATION_VALUE: None if value is None else _number(value),
        names.EVALUATION_LABEL: None if label is None else str(label),
    }
    inherit()
    writer = _content_of(origin, redact) if explanation else None
    _write(origin, spans.caller_attributes(known), writer, explanation)


def _number(value: float) -> float:
    """Always a float, since TraceQL compares no float with a whole number."""
    if not (isinstance(value, SupportsFloat) and math.isfinite(value)):
        raise ConfigurationError(f"A score's value is a finite number, not {value!r}: try label=.")
    return float(value)


def _content_of(origin: Mapping[str, str], redact: Redact | None) -> content.Content | None:
    """An explanation is as private as the run that it is about, and the run that it comes from."""
    privacy = Privacy(origin.get("content") in ("plain", "redacted"), redact)
    if isinstance(origin, Origin):
        privacy = privacy.within(Privacy(None, origin.redact))
    has_redactor = privacy.redact or content.default_redact
    if origin.get("content") == "redacted" and not has_redactor:
        _log.warning("Left out a score's explanation: its run had a redactor. Pass it as redact=.")
        return None
    if place := current.get():
        privacy = Privacy(privacy.capture, has_redactor).within(place.privacy)
    return content.Content(privacy.redact) if privacy.capture else None


@harmless
def _write(
    origin: Mapping[str, str],
    attributes: codec.Json,
    writer: content.Content | None,
    explanation: str | None,
) -> None:
    tracer = origin.tracer if isinstance(origin, Origin) else spans.tracer_for(None)
    if not (tracer and (links := spans.links_to(origin))):  # That run was not traced.
        return
    run = links[0].context
    if writer:
        writer.span_started(run.trace_id, attributes)
        writer.text(attributes, names.EVALUATION_EXPLANATION, explanation)
    parent = trace.set_span_in_context(trace.NonRecordingSpan(run))
    name = f"score {attributes[names.EVALUATION_NAME]}"
    tracer.start_span(name, parent, attributes=attributes).end()
