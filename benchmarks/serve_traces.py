"""What `serve.py` sends: the demo's run, with its content, under as many ids as are wanted."""

import itertools
import os
import time
from unittest import mock

import httpx
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import ReadableSpan

from agent_otel import Agent
from agent_otel.cli import demo
from agent_otel.testing import ScriptedModel, call, capture
from agent_otel.traces import units
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.sdk import to_sdk

BATCH_SPANS = 512
"""What the SDK's batch processor sends at most."""


class Sample:
    def __init__(self) -> None:
        [trace] = demo.run(None, content=True).traces
        [run] = read_runs([trace])
        self.size = len(trace.spans)
        self.tokens_in = units.tokens(run.totals.input_tokens.total)
        self._start = trace.start
        # Spans are exported as they end.
        spans = sorted(trace.spans, key=lambda span: span.end)
        self._request = encode_spans([to_sdk(span) for span in spans])
        self._numbers = itertools.count(1)

    def batches(self, runs: int) -> list[bytes]:
        """In protobuf, with each run starting now."""
        each = BATCH_SPANS // self.size
        return [self._batch(min(each, runs - done)) for done in range(0, runs, each)]

    def _batch(self, runs: int) -> bytes:
        request = ExportTraceServiceRequest()
        request.CopyFrom(self._request)
        scope = request.resource_spans[0].scope_spans[0]
        originals = self._request.resource_spans[0].scope_spans[0].spans
        del scope.spans[:]
        for number in itertools.islice(self._numbers, runs):
            prefix, shift = number.to_bytes(4), time.time_ns() - self._start
            for original in originals:
                span = scope.spans.add()
                span.CopyFrom(original)
                span.trace_id = prefix + span.trace_id[4:]
                span.span_id = prefix + span.span_id[4:]
                span.parent_span_id = span.parent_span_id and prefix + span.parent_span_id[4:]
                span.start_time_unix_nano += shift
                span.end_time_unix_nano += shift
                for pair in span.attributes:
                    if pair.key.endswith((".id", "_id")):
                        pair.value.string_value += f"-{number}"
        return request.SerializeToString()

    @staticmethod
    def long_run() -> list[ReadableSpan]:
        """100 steps with a result of 20 KB each, captured whole."""

        def read(page: int) -> str:
            """Read a page."""
            return f"Line of page {page:05}\n" * 1050

        script = [*(call("read", page=page) for page in range(99)), "Done."]
        with (
            mock.patch.dict(os.environ, AGENT_OTEL_MAX_CONTENT_BYTES="100000"),
            capture() as traces,
        ):
            agent = Agent(ScriptedModel(script), name="reader", tools=[read], max_steps=100)
            agent.run_sync("Read it all.", capture_content=True)
        return list(traces.spans)

    @staticmethod
    def post(http: httpx.Client, batch: bytes) -> None:
        headers = {"Content-Type": "application/x-protobuf"}
        http.post("/v1/traces", content=batch, headers=headers).raise_for_status()
