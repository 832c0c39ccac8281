"""Programs that export real runs, and also save what they sent, to compare with what arrives."""

import base64
import json

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.export.servers import program, python, spans_in


def demo(env, folder):
    """The spans of `agent-otel demo`, with content. The export must succeed without a word."""
    path = folder / "demo.json"
    done = python("-m", "agent_otel.cli", "demo", "--content", "--save", path, env=env)
    assert (done.stderr, "Exported trace" in done.stdout) == ("", True)
    return _saved(path)


def trouble(env, folder):
    """What the demo lacks: a long prompt, a stream, a retry, a conversation and a failed run."""
    path = folder / "trouble.json"
    done = program(
        f"""
        import contextlib, pathlib
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from agent_otel.telemetry.trace_files import to_otlp_json

        setup().add_span_processor(SimpleSpanProcessor(sent := InMemorySpanExporter()))

        def charge():
            raise ValueError("declined")

        busy = agent_otel.ProviderError(status=429, headers={{"retry-after": "0"}})
        agent = Agent(ScriptedModel([busy, call("charge")]), name="billing", tools=[charge])
        with contextlib.suppress(ValueError), agent.stream_sync(
            'a "long" 語 prompt ' * 20_000,
            conversation_id="c-7",
            attributes={{"tenant": "acme"}},
            capture_content=True,
        ) as events:
            list(events)
        pathlib.Path({str(path)!r}).write_bytes(to_otlp_json(sent.get_finished_spans()))
        assert flush(30)
        """,
        env,
    )
    assert done.stderr == ""
    return _saved(path)


def from_json(document):
    """Spans from protobuf's JSON, in which ids are base64."""
    return spans_in(ParseDict(document, ExportTraceServiceRequest()))


def _saved(path):
    def rebased(fields):
        for key in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
            fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
        return fields

    return from_json(json.loads(path.read_bytes(), object_hook=rebased))
