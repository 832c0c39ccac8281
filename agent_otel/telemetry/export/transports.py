"""Sends one batch, once, over HTTP or gRPC or to a file, and says what came of it."""

import contextlib
import enum
import gzip
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import attrs
import requests
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from agent_otel.core import codec
from agent_otel.telemetry.export.batches import Batch
from agent_otel.telemetry.export.settings import GRPC, JSON, Target


class Outcome(enum.Enum):
    ACCEPTED = enum.auto()
    UNREACHED = enum.auto()
    BUSY = enum.auto()
    TOO_LARGE = enum.auto()
    UNSERVED = enum.auto()  # The server is there, and does not take this signal.
    REFUSED = enum.auto()


# By HTTP status and gRPC code. Any other is a refusal, which OTLP says not to repeat.
_OUTCOMES = {
    status: outcome
    for outcome, statuses in {
        Outcome.ACCEPTED: (200, 201, 202, 204),
        Outcome.UNREACHED: ("UNAVAILABLE", "DEADLINE_EXCEEDED"),
        Outcome.BUSY: (
            *(408, 429, 502, 503, 504),
            *("RESOURCE_EXHAUSTED", "ABORTED", "CANCELLED", "DATA_LOSS", "OUT_OF_RANGE"),
        ),
        Outcome.TOO_LARGE: (413,),
        Outcome.UNSERVED: (404, 405, 501, "UNIMPLEMENTED"),
    }.items()
    for status in statuses
}
# gRPC has one code for a rate limit and for a size limit, so only its text tells them apart.
_GRPC_TOO_LARGE = re.compile("larger than|too large|exceeds max", re.IGNORECASE)
_COMPRESS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
_NO_PROXIES: Any = {"http": None, "https": None, "all": None}


@attrs.frozen
class Answer:
    """`status` is an HTTP status, a gRPC code or an error's class. `detail` may quote a secret."""

    outcome: Outcome
    status: int | str
    detail: str = attrs.field(default="", repr=False)
    retry_after: float = 0.0
    rejected: int = 0
    """How many items an accepting receiver says that it threw away."""


class Transport(Protocol):
    def send(self, batch: Batch) -> Answer: ...


def transport_to(target: Target) -> Http | Grpc:
    return Grpc(target) if target.protocol == GRPC else Http(target)


class Http:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._session = requests.Session()

    def send(self, batch: Batch) -> Answer:
        target = self._target
        body, kind = (batch.json(), "json") if target.protocol == JSON else (batch.body, None)
        headers = {"content-type": f"application/{kind or 'x-protobuf'}", **target.headers}
        if compress := _COMPRESS.get(target.compression):
            body, headers["content-encoding"] = compress(body), target.compression
        certificate, key = target.client_certificate, target.client_key
        try:
            local = urlsplit(target.url).hostname in ("localhost", "127.0.0.1", "::1")
            response = self._session.post(
                target.url,
                body,
                headers=headers,
                timeout=_timeout(target),
                verify=target.authority or True,
                cert=(certificate, key) if certificate and key else certificate,
                proxies=dict(_NO_PROXIES) if local else None,
                allow_redirects=False,
            )
        except ValueError as error:  # The address is no URL.
            return _failed(Outcome.REFUSED, error)
        except OSError as error:
            return _failed(Outcome.UNREACHED, error)
        status, wait = response.status_code, response.headers.get("retry-after", "")
        outcome = _OUTCOMES.get(status, Outcome.REFUSED)
        content_type = response.headers.get("content-type", "")
        if outcome is Outcome.ACCEPTED and "text/html" in content_type:
            outcome = Outcome.REFUSED  # A web page, such as a login form.
        read = _rejected if "protobuf" in content_type else _rejected_in_json
        rejected = read(response.content)
        return Answer(outcome, status, "", float(wait) if wait.isdecimal() else 0.0, rejected)

    def close(self) -> None:
        self._session.close()


class Grpc:
    """Connects at the first send, since gRPC is best not started before a fork."""

    def __init__(self, target: Target) -> None:
        import grpc  # It is slow to import, and most programs use HTTP.

        self._grpc, self._target = grpc, target
        self._channel: Any = None

    def send(self, batch: Batch) -> Answer:
        target = self._target
        service = "trace.v1.Trace" if batch.signal == "traces" else "metrics.v1.Metrics"
        method = f"/opentelemetry.proto.collector.{service}Service/Export"
        try:
            self._channel = self._channel or self._connect()
            reply = self._channel.unary_unary(method)(
                batch.body, metadata=tuple(target.headers.items()), timeout=_timeout(target)
            )
        except self._grpc.RpcError as error:
            code, detail = error.code().name, error.details() or ""
            outcome = _OUTCOMES.get(code, Outcome.REFUSED)
            if outcome is Outcome.BUSY and _GRPC_TOO_LARGE.search(detail):
                outcome = Outcome.TOO_LARGE
            if outcome is Outcome.UNREACHED:
                self.close()  # The channel would wait up to two minutes to connect again.
            return Answer(outcome, code, detail)
        except ValueError as error:  # A header is not legal in gRPC.
            return _failed(Outcome.REFUSED, error)
        except OSError as error:
            return _failed(Outcome.UNREACHED, error)
        return Answer(Outcome.ACCEPTED, "OK", rejected=_rejected(reply))

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _connect(self) -> Any:
        grpc, target = self._grpc, self._target
        address = re.sub(r"(?i)^https?://([^/]*).*", r"\1", target.url)
        # Channels share their connections otherwise, and so their waits too.
        options = [("grpc.use_local_subchannel_pool", 1)]
        compression = getattr(grpc.Compression, target.compression.title(), None)
        if not target.tls:
            return grpc.insecure_channel(address, options, compression)
        paths = (target.authority, target.client_key, target.client_certificate)
        files = (Path(path).read_bytes() if path else None for path in paths)
        credentials = grpc.ssl_channel_credentials(*files)
        return grpc.secure_channel(address, credentials, options, compression)


@attrs.frozen
class File:
    """Appends OTLP JSON Lines. A line is one write, so several processes can share the file."""

    path: Path

    def send(self, batch: Batch) -> Answer:
        line = batch.json() + b"\n"
        try:
            with self.path.open("a+b", buffering=0) as file:
                if file.seekable() and (end := file.tell()):
                    file.seek(end - 1)
                    if file.read(1) != b"\n":  # A writer was killed, or the disk was full.
                        line = b"\n" + line
                if file.write(line) != len(line):
                    return Answer(Outcome.BUSY, "the disk is full")
        except OSError as error:
            return _failed(Outcome.UNREACHED, error)
        return Answer(Outcome.ACCEPTED, "OK")


def _timeout(target: Target) -> float | None:
    return target.timeout if target.timeout < math.inf else None


def _failed(outcome: Outcome, error: Exception) -> Answer:
    return Answer(outcome, type(error).__name__, str(error))


def _rejected(reply: bytes) -> int:
    """The reply for metrics has the same fields, and counts data points."""
    with contextlib.suppress(DecodeError):
        return max(ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans, 0)
    return 0


def _rejected_in_json(reply: bytes) -> int:
    with contextlib.suppress(Exception):  # A proxy may answer with anything.
        partial = codec.decode(reply)["partialSuccess"]
        return max(int(partial.get("rejectedSpans") or partial["rejectedDataPoints"]), 0)
    return 0
