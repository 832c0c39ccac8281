"""`agent-otel doctor`: show the export settings, send a test span, and say why if that fails."""

import contextlib
import importlib.util
import os
import re
import time
from typing import Any
from urllib.parse import urlsplit

import attrs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext

from agent_otel.cli.terminal import safe
from agent_otel.providers.registry import key_variables
from agent_otel.telemetry import attributes
from agent_otel.telemetry.export import settings
from agent_otel.telemetry.export.batches import Batch
from agent_otel.telemetry.export.settings import GRPC, HTTP, Target
from agent_otel.telemetry.export.transports import Answer, Outcome, transport_to

_SECONDS = 3.0
_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"

# What the text of a connection error means, in the words of both HTTP and gRPC clients.
_CONNECTION_CAUSES = {
    r"refused": f"Connection refused: nothing listens there. Start a receiver, or fix {_ENDPOINT}.",
    r"nameresolution|dns resolution|errors resolving": (
        f"The host name was not found. Fix {_ENDPOINT}."
    ),
    r"certificate.required": (
        "TLS: the server wants a client certificate. "
        "Set OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY."
    ),
    r"certificate.verify.failed|not in peer certificate|hostname verification": (
        "TLS: the server's certificate is not trusted for this host. Check the host name, "
        "or set OTEL_EXPORTER_OTLP_CERTIFICATE to the file of its authority."
    ),
    r"wrong.version.number|record.layer.failure": (
        f"TLS: the server does not use it. Start {_ENDPOINT} with http://."
    ),
    r"timeout|timed out|deadline": (
        f"Timed out: no answer in {_SECONDS:g} seconds. Check the address, and any firewall."
    ),
}


def main() -> int:
    """Print the report. The status is 0 only if a receiver accepted the test span."""
    _show_variables()
    _show_keys()
    print("\nExport")
    fault = _check_export()
    print(f"\nFAILED. {safe(fault)}" if fault else "\nOK. The test span was accepted.")
    return 1 if fault else 0


def _row(label: str, value: str) -> None:
    print(f"  {label:<12}{safe(value)}")


def _show_variables() -> None:
    print("Variables")
    names = sorted(name for name in os.environ if name.startswith(("OTEL_", "AGENT_OTEL_")))
    for name in names:
        value = os.environ[name]
        if name.endswith(("_ENDPOINT", "_URL")):
            value = _public_url(value)
        elif re.search("HEADERS|KEY|TOKEN|SECRET|PASSWORD", name) or "-----BEGIN" in value:
            value = "(hidden)"
        print(" ", safe(f"{name}={value}"))
    if not names:
        print("  No OTEL_ variable is set.")


def _show_keys() -> None:
    print("\nProvider keys")
    for name in (*key_variables(), "AWS_ACCESS_KEY_ID"):
        _row("set" if os.environ.get(name, "").strip() else "not set", name)


def _public_url(url: str) -> str:
    return re.sub(r"[?#].*", "?(hidden)", re.sub(r"^(\w+://)?.*@", r"\1(hidden)@", url))


def _check_export() -> str | None:
    if settings.sdk_disabled():
        return "OTEL_SDK_DISABLED is true, so nothing is exported."
    read = settings.read()
    if read.problems:
        return " ".join(read.problems)
    try:
        SpanLimits()
    except ValueError as error:
        return f"{error}."
    if not read.spans.targets:
        return "OTEL_TRACES_EXPORTER leaves out otlp, so no span is sent to a receiver."
    resource = Resource.create()
    _row("service", f"{resource.attributes['service.name']!s}, unless setup() names one")
    _row("sampler", os.environ.get("OTEL_TRACES_SAMPLER") or "parentbased_always_on")
    _row("prices", "installed" if importlib.util.find_spec("genai_prices") else "no `cost` extra")
    for target in read.spans.targets:
        _row("traces", f"{_public_url(target.url)} over {target.protocol}")
        _row("headers", ", ".join(target.headers) or "none")
        if fault := _send_span(target, resource):
            return fault
    metrics = [*map(_metrics, read.metrics.targets), *read.metrics.others]
    _row("metrics", ", ".join(metrics) or "none")
    return None


def _send_span(target: Target, resource: Resource) -> str | None:
    ids, now = RandomIdGenerator(), time.time_ns()
    context = SpanContext(ids.generate_trace_id(), ids.generate_span_id(), is_remote=False)
    span = ReadableSpan(
        "agent-otel doctor",
        context,
        resource=resource,
        start_time=now,
        end_time=now,
        instrumentation_scope=InstrumentationScope(attributes.SCOPE),
    )
    answer = _send(target, Batch("traces", encode_spans([span]).SerializeToString(), 1))
    if answer.outcome is not Outcome.ACCEPTED:
        return _cause(target, answer)
    if answer.rejected:
        return "The server took the request, but rejected the span. See its log."
    _row("trace id", f"{context.trace_id:032x}")
    return None


def _metrics(target: Target) -> str:
    answer = _send(target, Batch("metrics"))
    if answer.outcome is Outcome.UNSERVED:
        return "not sent: the receiver takes traces only"
    where = f"{_public_url(target.url)} over {target.protocol}"
    return where if answer.outcome is Outcome.ACCEPTED else f"{where}. {_cause(target, answer)}"


def _send(target: Target, batch: Batch) -> Answer:
    with contextlib.closing(transport_to(attrs.evolve(target, timeout=_SECONDS))) as transport:
        return transport.send(batch)


def _probe(target: Target, **changes: Any) -> Answer:
    """Send an empty request in another way than was asked for, and so with no credentials."""
    return _send(attrs.evolve(target, headers={}, **changes), Batch("traces"))


def _cause(target: Target, answer: Answer) -> str:
    status = answer.status
    if status in (401, 403, "UNAUTHENTICATED", "PERMISSION_DENIED"):
        return f"The server refused the credentials ({status}). Check OTEL_EXPORTER_OTLP_HEADERS."
    known = (
        cause for text, cause in _CONNECTION_CAUSES.items() if re.search(text, answer.detail, re.I)
    )
    if answer.outcome is Outcome.UNREACHED and (cause := next(known, None)):
        return cause
    if mismatch := _mismatch(target, answer):
        return mismatch
    if answer.outcome is Outcome.UNSERVED:
        return (
            f"The server takes no traces at this address ({status}). {_ENDPOINT} is the base URL, "
            "without /v1/traces; OTEL_EXPORTER_OTLP_TRACES_ENDPOINT is the whole URL."
        )
    if isinstance(status, int) and status < 400:
        return f"A web page or a redirect came back ({status}). OTLP is usually on port 4318."
    if isinstance(status, int):
        return f"The server answered {status}. See its log."
    # The error's own text is left out: it can quote a header or the URL.
    return f"The request failed ({status})."


def _mismatch(target: Target, answer: Answer) -> str | None:
    """Try the same port in the ways that it was not addressed."""
    if isinstance(answer.status, int) and answer.status not in (400, 415, 505):
        return None
    address = urlsplit(target.url if "://" in target.url else f"//{target.url}")
    host = address.netloc.rpartition("@")[2]
    url = f"{'https' if target.tls else 'http'}://{host}"
    if target.protocol != GRPC:
        other = _probe(target, protocol=GRPC, url=url)
        if other.status in ("OK", "UNAUTHENTICATED", "PERMISSION_DENIED"):
            return (
                "HTTP was sent to a gRPC port. "
                "Set OTEL_EXPORTER_OTLP_PROTOCOL=grpc, or use the HTTP port (usually 4318)."
            )
    else:
        other = _probe(target, protocol=HTTP, url=f"{url}/v1/traces")
        if other.status in (200, 202, 204, 401, 403):
            return (
                "gRPC was sent to an HTTP port. "
                f"Set OTEL_EXPORTER_OTLP_PROTOCOL={HTTP}, or use the gRPC port (usually 4317)."
            )
    if not target.tls:
        secure = _probe(target, url=f"https://{host}", tls=True)
        if secure.outcome is not Outcome.UNREACHED or re.search("certificate", secure.detail, re.I):
            return f"TLS: the server requires it. Start {_ENDPOINT} with https://."
    return None
