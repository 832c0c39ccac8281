"""OTLP receivers on loopback, and programs that export to them.

`setup()` sets process-wide providers once, so whatever calls it runs in a process of its own.
"""

import contextlib
import gzip
import json
import math
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

ROOT = Path(__file__).parents[2]
HTTP, GRPC = PROTOCOLS = ("http/protobuf", "grpc")
RUN = ["chat scripted", "step", "invoke_agent support"]
slow = pytest.mark.skipif(
    not os.environ.get("AGENT_OTEL_TEST_DEPLOYMENTS"), reason="set AGENT_OTEL_TEST_DEPLOYMENTS=1"
)
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.UNIMPLEMENTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(get, seconds=20):
    """The first true result of `get()`."""
    deadline = time.monotonic() + seconds
    while not (result := get()):
        assert time.monotonic() < deadline, f"Nothing came in {seconds} seconds."
        time.sleep(0.05 if seconds <= 20 else 1)
    return result


def environment(env):
    """This process's, with these `OTEL_` variables and no others."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "AGENT_OTEL_"))} | env


def python(*arguments, env):
    """Run Python, and expect it to succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(env),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr
    return done


_OPENING = """
import os, signal, sys, time, agent_otel
from opentelemetry import metrics, trace
from agent_otel import Agent, flush, setup
from agent_otel.testing import ScriptedModel, call

def ask(name="support", prompt="hello", **options):
    return Agent(ScriptedModel(["hi"]), name=name).run_sync(prompt, **options)
"""


def program(source, env):
    """Run `source`, in which `ask()` is one run of three spans."""
    return python("-c", _OPENING + textwrap.dedent(source), env=env)


@contextlib.contextmanager
def started(command, env, **options):
    """A process with its three pipes. Text in place of a command is a source, as for `program`."""
    if isinstance(command, str):
        command = ["-uc", _OPENING + textwrap.dedent(command)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=environment(env),
        text=True,
        start_new_session=True,
        **{"cwd": ROOT} | pipes | options,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def pointing_at(url, protocol):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}


def plain(value):
    """An OTLP `AnyValue` as a Python value."""
    if value.HasField("array_value"):
        return [plain(item) for item in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


def attributes(holder):
    return {pair.key: plain(pair.value) for pair in holder.attributes}


def spans_in(*requests):
    """Everything that the spans of some OTLP requests say, by span id."""
    return {
        span.span_id.hex(): {
            "trace": span.trace_id.hex(),
            "parent": span.parent_span_id.hex(),
            "name": span.name,
            "kind": span.kind,
            "times": (span.start_time_unix_nano, span.end_time_unix_nano),
            "status": (span.status.code, span.status.message),
            "attributes": attributes(span),
            "events": [(event.name, attributes(event)) for event in span.events],
            "service": attributes(resource.resource)["service.name"],
        }
        for request in requests
        for resource in request.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }


class Receiver:
    """Takes OTLP over both protocols and keeps it. `status` sets each signal's answer."""

    def __init__(self, certificate=None, port=0):
        self.most_bytes = math.inf
        self.refusals = 0
        self.reply = b""
        self.answering = threading.Event()
        self.answering.set()
        self.documents = []
        self.status = {"traces": 200, "metrics": 200}
        self.content_type = "application/x-protobuf"
        self.requests = {"traces": [], "metrics": []}
        self.headers = []
        self._scheme = "https" if certificate else "http"
        self._http = self._serve_http(certificate, port)
        self._grpc, port = self._serve_grpc(certificate)
        self._ports = {HTTP: self._http.server_port, GRPC: port}

    def url(self, protocol=HTTP):
        return f"{self._scheme}://127.0.0.1:{self._ports[protocol]}"

    def env(self, protocol=HTTP):
        return pointing_at(self.url(protocol), protocol)

    @property
    def spans(self):
        return spans_in(*self.requests["traces"])

    @property
    def names(self):
        """The name of each span that came, repeats included."""
        each = [spans_in(request).values() for request in self.requests["traces"]]
        return [span["name"] for spans in each for span in spans]

    def metrics(self):
        """Each `(resource attributes, metric)` that came."""
        return [
            (attributes(resource.resource), metric)
            for request in self.requests["metrics"]
            for resource in request.resource_metrics
            for scope in resource.scope_metrics
            for metric in scope.metrics
        ]

    def close(self):
        self.answering.set()
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()

    def _take(self, signal, body, headers):
        if not self.answering.is_set():
            self.answering.wait()
            return 503
        status = 413 if len(body) > self.most_bytes else self.status.get(signal, 404)
        if status != 200:
            self.refusals += 1
        elif body.startswith(b"{"):
            self.documents.append(json.loads(body))
        else:
            kind = ExportTraceServiceRequest if signal == "traces" else ExportMetricsServiceRequest
            self.requests[signal].append(kind.FromString(body))
            self.headers.append({name.lower(): value for name, value in headers})
        return status

    def _serve_http(self, certificate, port):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.headers["content-encoding"] == "gzip":
                    body = gzip.decompress(body)
                signal = self.path.partition("?")[0].rpartition("/v1/")[2]
                self.send_response(receiver._take(signal, body, self.headers.items()))
                self.send_header("content-type", receiver.content_type)
                self.send_header("content-length", str(len(receiver.reply)))
                self.end_headers()
                self.wfile.write(receiver.reply)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.handle_error = lambda *_: None
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    def _serve_grpc(self, certificate):
        def handler(signal, service):
            def export(body, context):
                status = self._take(signal, body, context.invocation_metadata())
                why = "received message larger than max" if status == 413 else ""
                return self.reply if status == 200 else context.abort(_CODES[status], why)

            return grpc.method_handlers_generic_handler(
                f"opentelemetry.proto.collector.{service}",
                {"Export": grpc.unary_unary_rpc_method_handler(export)},
            )

        handlers = [
            handler("traces", "trace.v1.TraceService"),
            handler("metrics", "metrics.v1.MetricsService"),
        ]
        server = grpc.server(ThreadPoolExecutor(2), handlers)  # with the default 4 MiB limit
        if certificate:
            pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
            port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        return server, port


class Rotel:
    """A real OTLP receiver. What it understood, it forwards to `sink`."""

    def __init__(self, sink):
        self.sink = sink
        self._ports = {protocol: free_port() for protocol in PROTOCOLS}
        self._process = subprocess.Popen(
            [
                "rotel-agent",
                "start",
                f"--otlp-grpc-endpoint=127.0.0.1:{self._ports[GRPC]}",
                f"--otlp-http-endpoint=127.0.0.1:{self._ports[HTTP]}",
                f"--otlp-exporter-endpoint={sink.url()}",
                "--otlp-exporter-protocol=http",
                "--batch-timeout=20ms",
            ],
            env={"PATH": os.environ["PATH"]},
            stdout=subprocess.DEVNULL,
        )

    def url(self, protocol=HTTP):
        return f"http://127.0.0.1:{self._ports[protocol]}"

    def env(self, protocol=HTTP):
        return pointing_at(self.url(protocol), protocol)

    def listening(self):
        with contextlib.suppress(OSError):
            for port in self._ports.values():
                socket.create_connection(("127.0.0.1", port)).close()
            return True

    def spans(self, count):
        """The spans that came through, by id, once there are `count`."""
        eventually(lambda: len(self.sink.spans) >= count)
        return self.sink.spans

    def close(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def receiver():
    with contextlib.closing(Receiver()) as made:
        yield made


@pytest.fixture
def rotel():
    if not shutil.which("rotel-agent"):
        pytest.skip("rotel-agent is not on the PATH")
    with contextlib.closing(Receiver()) as sink, contextlib.closing(Rotel(sink)) as made:
        eventually(made.listening)
        yield made


@pytest.fixture
def silent_url():
    """A port that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"
