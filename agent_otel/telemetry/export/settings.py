"""Reads the `OTEL_*` variables. A bad value is noted and passed over, as the specification asks."""

import math
import os
import re
from importlib.metadata import entry_points
from typing import Literal
from urllib.parse import unquote

import attrs

Signal = Literal["traces", "metrics"]
HTTP, JSON, GRPC = "http/protobuf", "http/json", "grpc"
MAX_BACKLOG_BYTES = 128 * 1024 * 1024

_OTLP_EXPORTERS = {"otlp": None, "otlp_proto_http": HTTP, "otlp_proto_grpc": GRPC}
_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*=(.*)", re.ASCII)
_ONE_LINE = re.compile(r"[ -~\xa0-\xff]*")


@attrs.frozen
class Target:
    """An OTLP receiver. The last three are paths of PEM files."""

    signal: Signal
    protocol: str
    url: str = attrs.field(repr=False)
    tls: bool
    headers: dict[str, str] = attrs.field(repr=False)
    timeout: float
    compression: str
    authority: str | None
    client_key: str | None
    client_certificate: str | None


@attrs.frozen
class Exporters:
    """Where one signal goes: to OTLP receivers, and to other packages' exporters, by name."""

    targets: tuple[Target, ...] = ()
    others: tuple[str, ...] = ()


@attrs.frozen
class Settings:
    """`setup()` logs the `problems`, and `doctor` fails on them. None quotes a secret."""

    spans: Exporters
    metrics: Exporters
    span_delay: float
    """In seconds, as is `metric_interval`."""
    batch_spans: float
    most_spans: float
    backlog_bytes: float
    metric_interval: float
    temporality: str
    exponential_histograms: bool
    exemplars: str
    problems: tuple[str, ...]


def read(*, spans: bool = True, metrics: bool = True, to_file: bool = False) -> Settings:
    """`spans` and `metrics` say which providers are ours to make."""
    env = _Reader()
    span_exporters = metric_exporters = Exporters()
    if spans:
        span_exporters = env.exporters("traces", default=not to_file or bool(endpoint("traces")))
    if metrics:
        # Metrics go to the default address only if traces do: else, nothing says that it is up.
        beside_spans = bool(span_exporters.targets) and not endpoint("traces")
        metric_exporters = env.exporters("metrics", beside_spans or bool(endpoint("metrics")))
    histograms = env.choice(
        "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION",
        ["explicit_bucket_histogram", "base2_exponential_bucket_histogram"],
    )
    return Settings(
        spans=span_exporters,
        metrics=metric_exporters,
        span_delay=env.number("OTEL_BSP_SCHEDULE_DELAY", 1000) / 1000,
        batch_spans=env.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512, least=1),
        most_spans=env.number("OTEL_BSP_MAX_QUEUE_SIZE", math.inf, least=1),
        backlog_bytes=env.number("AGENT_OTEL_MAX_BACKLOG_BYTES", MAX_BACKLOG_BYTES, least=1),
        metric_interval=env.number("OTEL_METRIC_EXPORT_INTERVAL", 60_000) / 1000,
        temporality=env.choice(
            "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
            ["cumulative", "delta", "lowmemory"],
        ),
        exponential_histograms=histograms.startswith("base2"),
        exemplars=env.choice(
            "OTEL_METRICS_EXEMPLAR_FILTER", ["trace_based", "always_on", "always_off"]
        ),
        problems=tuple(dict.fromkeys(env.problems)),
    )


def sdk_disabled() -> bool:
    return _text("OTEL_SDK_DISABLED").lower() == "true"


def endpoint(signal: Signal) -> str:
    return _text(_variable(signal, "ENDPOINT"))


def has_own_endpoint(signal: Signal) -> bool:
    return bool(_text(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT"))


class _Reader:
    def __init__(self) -> None:
        self.problems: list[str] = []

    def number(self, name: str, default: float, least: float = 0) -> float:
        text = _text(name)
        try:
            value = float(text or default)
        except ValueError:
            value = math.nan
        if value >= least:
            return value
        self.problems.append(f"{name} is {text!r}, and is ignored: use a number from {least:g} up.")
        return default

    def choice(self, name: str, choices: list[str]) -> str:
        """The first of the choices is the default."""
        value = _text(name).lower() or choices[0]
        if value in choices:
            return value
        self.problems.append(f"{name} is {value!r}, and is ignored: use {' or '.join(choices)}.")
        return choices[0]

    def exporters(self, signal: Signal, default: bool) -> Exporters:
        """Those that are named and installed. With none, OTLP if it is the `default`."""
        variable = f"OTEL_{signal.upper()}_EXPORTER"
        asked = dict.fromkeys(_text(variable).lower().replace(",", " ").split())
        if "none" in asked:
            return Exporters()
        installed = entry_points(group=f"opentelemetry_{signal}_exporter").names if asked else ()
        self.problems += [
            f"{variable} names {name!r}, which is not installed, and is ignored. "
            f"Installed are {', '.join(sorted(installed))}."
            for name in asked
            if name not in installed
        ]
        names = [name for name in asked if name in installed] or (["otlp"] if default else [])
        targets = [self._target(signal, name) for name in names if name in _OTLP_EXPORTERS]
        others = [name for name in names if name not in _OTLP_EXPORTERS]
        return Exporters(tuple({each.protocol: each for each in targets}.values()), tuple(others))

    def _target(self, signal: Signal, exporter: str) -> Target:
        url = endpoint(signal)
        usual = [GRPC, HTTP, JSON] if re.search(r":4317(/|$)", url) else [HTTP, GRPC, JSON]
        protocol = _OTLP_EXPORTERS[exporter] or self.choice(_variable(signal, "PROTOCOL"), usual)
        url = url or f"http://localhost:{4317 if protocol == GRPC else 4318}"
        tls = not url.lower().startswith("http://")
        if protocol != GRPC:
            url = self._http_url(signal, url)
        elif not url.lower().startswith("https://"):
            insecure = ["false", "true"] if tls else ["true", "false"]
            tls = self.choice(_variable(signal, "INSECURE"), insecure) == "false"
        return Target(
            signal,
            protocol,
            url,
            tls,
            self._headers(_variable(signal, "HEADERS")),
            self.number(_variable(signal, "TIMEOUT"), 10) or math.inf,
            self.choice(_variable(signal, "COMPRESSION"), ["none", "gzip", "deflate"]),
            self._file(_variable(signal, "CERTIFICATE")),
            self._file(_variable(signal, "CLIENT_KEY")),
            self._file(_variable(signal, "CLIENT_CERTIFICATE")),
        )

    def _http_url(self, signal: Signal, url: str) -> str:
        if not url.lower().startswith(("http://", "https://")):
            self.problems.append(
                f"{_variable(signal, 'ENDPOINT')} is no URL, so nothing can be sent. "
                "Start it with http:// or https://, as in http://localhost:4318."
            )
        if has_own_endpoint(signal):
            return url
        base, mark, query = url.partition("?")
        return f"{base.removesuffix('/')}/v1/{signal}{mark}{query}"

    def _headers(self, name: str) -> dict[str, str]:
        """Not the SDK's parser, which logs a header that it cannot read, key and all."""
        headers = {}
        for pair in filter(str.strip, _text(name).split(",")):
            found = _HEADER.fullmatch(pair)
            if found and _ONE_LINE.fullmatch(value := unquote(found[2]).strip()):
                headers[found[1].lower()] = value
            else:
                self.problems.append(f"Part of {name} is ignored: write name=value, on one line.")
        return headers

    def _file(self, name: str) -> str | None:
        # The path stays, so that nothing is sent with other trust than was asked for.
        path = _text(name)
        if path and not os.path.exists(path):
            self.problems.append(f"{name} names no file, so nothing can be sent over TLS.")
        return path or None


def _variable(signal: Signal, option: str) -> str:
    """The name of a signal's own OTLP variable if that is set, or else of the shared one."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{option}"
    return own if _text(own) else f"OTEL_EXPORTER_OTLP_{option}"


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()
