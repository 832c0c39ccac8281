"""`setup()` and `flush()`, as a program sees them."""

import json
import os
import re
from collections import Counter
from importlib.metadata import version

import pytest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA

from agent_otel import ConfigurationError, setup
from agent_otel.traces.files import parse_spans
from tests.export.servers import GRPC, PROTOCOLS, RUN, free_port, pointing_at, program

both_protocols = pytest.mark.parametrize("protocol", PROTOCOLS)


def test_importing_loads_no_sdk_and_starts_no_thread():
    program(
        """
        import threading
        assert flush(1)
        assert threading.active_count() == 1
        assert not [m for m in sys.modules if m.startswith(("grpc", "opentelemetry.exporter"))]
        """,
        {},
    )


@both_protocols
def test_a_run_is_exported_once_at_exit_though_setup_is_called_twice(receiver, protocol):
    env = receiver.env(protocol) | {"OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%20b"}
    done = program("assert setup('shop') is setup('other') is setup('shop') is setup(); ask()", env)

    assert done.stderr.splitlines() == [
        "setup() ignores the service name 'other': this process already exports as 'shop'. "
        "Give the name where tracing is first set up."
    ]
    assert receiver.names == RUN
    assert {span["service"] for span in receiver.spans.values()} == {"shop"}
    assert "gen_ai.invoke_agent.duration" in {metric.name for _, metric in receiver.metrics()}
    assert {headers["x-key"] for headers in receiver.headers} == {"a b"}


def test_the_applications_providers_stay_and_still_get_redaction_and_flushes(receiver):
    program(
        """
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        trace.set_tracer_provider(own := TracerProvider())
        own.add_span_processor(BatchSpanProcessor(exported := InMemorySpanExporter()))
        metrics.set_meter_provider(meters := MeterProvider())

        assert setup(redact=lambda text: text.replace("4111", "####")) is own
        assert metrics.get_meter_provider() is meters
        ask(prompt="card 4111", capture_content=True)
        assert flush(30)
        text = "".join(span.to_json() for span in exported.get_finished_spans())
        assert "card ####" in text and "card 4111" not in text
        """,
        receiver.env(),
    )
    assert receiver.headers == []


def test_flush_gives_up_on_a_stuck_processor_and_exit_shuts_it_down(receiver):
    done = program(
        """
        import threading
        from opentelemetry.sdk.trace import SpanProcessor

        class Stuck(SpanProcessor):
            def force_flush(self, timeout_millis):
                threading.Event().wait()

            def shutdown(self):
                print("shut down")

        setup().add_span_processor(Stuck())
        assert not flush(0.05)
        """,
        receiver.env(),
    )
    assert done.stdout == "shut down\n"


def test_flush_has_delivered_everything_when_it_returns_true(receiver):
    program("setup(); ask(); assert flush(30); os._exit(0)", receiver.env())
    assert receiver.names == RUN
    assert receiver.metrics()


@both_protocols
def test_flush_reports_a_refused_batch_once(receiver, protocol):
    receiver.status["traces"] = 400
    program("setup(); ask(); assert not flush(30); assert flush(30)", receiver.env(protocol))


def test_flush_reports_spans_that_a_full_queue_dropped(receiver):
    done = program(
        """
        setup()
        for _ in range(2000):
            trace.get_tracer("test").start_span("span").end()
        assert not flush(30)
        """,
        receiver.env() | {"OTEL_BSP_MAX_QUEUE_SIZE": "2"},
    )
    dropped = sum(map(int, re.findall(r"(\d+) spans were dropped", done.stderr)))
    assert dropped + len(receiver.names) == 2000


@both_protocols
def test_a_hanging_collector_holds_up_no_run_flush_or_exit(silent_url, protocol):
    """The exporter would wait for ten minutes, far longer than the program is given."""
    done = program(
        """
        setup()
        from agent_otel.telemetry.export import collectors
        collectors.STALL_SECONDS = 0.1
        ask()
        assert not flush(0.1)
        assert ask().text == "hi"
        """,
        pointing_at(silent_url, protocol) | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"},
    )
    assert done.stderr.startswith("6 spans were left unsent. `agent-otel doctor` may tell why.")


@both_protocols
def test_a_receiver_of_traces_alone_causes_no_log_and_no_failed_flush(receiver, protocol):
    receiver.status["metrics"] = 404
    done = program("setup(); ask(); assert flush(30); ask()", receiver.env(protocol))
    assert done.stderr == ""
    assert receiver.names == RUN * 2


def test_an_endpoint_for_traces_alone_is_used_whole_and_turns_metrics_off(receiver):
    program(
        "setup(); ask(); assert not hasattr(metrics.get_meter_provider(), 'force_flush')",
        {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.url()}/v1/traces"},
    )
    assert receiver.names == RUN


@pytest.mark.parametrize(
    ("variable", "value", "spans", "metrics"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", False, False),
        ("OTEL_TRACES_EXPORTER", "none", False, True),
        ("OTEL_METRICS_EXPORTER", "none", True, False),
        ("OTEL_TRACES_SAMPLER", "always_off", False, True),
    ],
)
def test_each_off_switch_works(receiver, variable, value, spans, metrics):
    program("setup(); ask(); assert flush(30)", receiver.env() | {variable: value})
    assert (bool(receiver.names), bool(receiver.metrics())) == (spans, metrics)


def test_each_bad_setting_is_named_in_a_warning_and_export_goes_on(receiver):
    bad = {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "thrift",
        "OTEL_EXPORTER_OTLP_CERTIFICATE": "missing.pem",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%0ACANARY,x-key: CANARY,x-team=7",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "soon",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "zip",
        "OTEL_TRACES_EXPORTER": "jaeger",
        "OTEL_METRICS_EXPORTER": "otlp, carrier_pigeon",
        "OTEL_BSP_MAX_QUEUE_SIZE": "many",
        "OTEL_BSP_SCHEDULE_DELAY": "-1",
        "OTEL_METRIC_EXPORT_INTERVAL": "NaN",
        "OTEL_METRICS_EXEMPLAR_FILTER": "some",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "all",
    }
    done = program("setup(); ask()", receiver.env() | bad)
    assert [name for name in bad if name not in done.stderr] == []
    assert "CANARY" not in done.stderr
    assert receiver.names == RUN
    assert receiver.metrics()
    assert {headers["x-team"] for headers in receiver.headers} == {"7"}


def test_an_address_that_is_no_url_is_named_and_fails_the_flush():
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"127.0.0.1:{free_port()}"}
    done = program("setup(); ask(); assert not flush(30)", env)
    assert "OTEL_EXPORTER_OTLP_ENDPOINT is no URL" in done.stderr


def test_the_specifications_other_settings_are_honoured(receiver):
    done = program(
        "setup(); ask()",
        {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url(GRPC),
            "OTEL_TRACES_EXPORTER": "otlp_proto_grpc,Console",
            "OTEL_METRICS_EXPORTER": "otlp_proto_grpc",
            "OTEL_METRIC_EXPORT_INTERVAL": "Infinity",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "Delta",
            "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION": (
                "base2_exponential_bucket_histogram"
            ),
        },
    )
    assert done.stderr == ""
    assert receiver.names == re.findall(r'^    "name": "(.*)"', done.stdout, re.M) == RUN
    [runs] = [m for _, m in receiver.metrics() if m.name == "gen_ai.invoke_agent.duration"]
    assert runs.exponential_histogram.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA


def test_json_has_its_ids_in_hex_and_goes_to_loopback_past_a_proxy(receiver):
    env = receiver.env() | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
    env |= {"OTEL_EXPORTER_OTLP_COMPRESSION": "gzip", "HTTP_PROXY": receiver.url(GRPC)}
    done = program("setup(); print(ask().trace_id)", env)
    ids = re.findall(r'"traceId": "(.*?)"', json.dumps(receiver.documents))
    assert set(ids) == {done.stdout.strip()}
    assert {key for each in receiver.documents for key in each} == {
        "resourceSpans",
        "resourceMetrics",
    }


def test_several_processes_write_one_file_and_call_no_receiver(tmp_path):
    path = tmp_path / "new folder" / "traces.jsonl"
    done = program(
        f"""
        import multiprocessing
        setup(file={str(path)!r})
        with open({str(path)!r}, "a") as torn:
            torn.write('{{"resourceSp')
        with multiprocessing.get_context("fork").Pool(3) as pool:
            pool.map(ask, ["support"] * 60, 1)
        """,
        {"OTEL_BSP_SCHEDULE_DELAY": "0"},
    )
    assert done.stderr == ""
    torn, *lines = filter(None, path.read_bytes().splitlines())
    assert torn == b'{"resourceSp'
    assert Counter(span.name for line in lines for span in parse_spans(line)) == Counter(RUN * 60)


def test_the_file_may_be_a_pipe():
    done = program("setup(file='/dev/stdout'); ask()", {})
    assert done.stderr == ""
    assert [
        span.name for line in done.stdout.splitlines() for span in parse_spans(line.encode())
    ] == RUN


def test_a_file_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(ConfigurationError, match="cannot be written"):
        setup(file=tmp_path)


def test_what_otlp_cannot_carry_stops_nothing_else(receiver):
    program(
        """
        from agent_otel.testing import reply
        setup()
        metrics.get_meter("app").create_counter("huge").add(2**64)
        trace.get_tracer("app").start_span("half an emoji: \\ud83e").end()
        usage = agent_otel.Usage(2**64 - 1, 1)
        Agent(ScriptedModel([reply("hi", usage=usage)]), name="support").run_sync("hello")
        assert not flush(30)
        """,
        receiver.env(),
    )
    assert receiver.names == RUN
    last = {metric.name: metric for _, metric in receiver.metrics()}
    assert last["gen_ai.client.inference.operation.input_tokens"].histogram.data_points[0].sum == 0
    assert last["agent_otel.spans.dropped"].sum.data_points[0].as_int == 1


def test_spans_and_metrics_name_their_version_and_schema(receiver):
    program("setup(); ask()", receiver.env())
    [spans] = receiver.requests["traces"][0].resource_spans[0].scope_spans
    [metrics] = receiver.requests["metrics"][0].resource_metrics[0].scope_metrics
    for each in (spans, metrics):
        assert (each.scope.name, each.scope.version) == ("agent_otel", version("agent-otel"))
        assert each.schema_url.startswith("https://opentelemetry.io/schemas/")


def test_a_thousand_runs_at_once_drop_no_span(receiver):
    done = program(
        """
        import asyncio
        setup()

        async def wait():
            await together.wait()

        async def main():
            agents = [
                Agent(ScriptedModel([call("wait"), "hi"]), name="a", tools=[wait])
                for _ in range(1000)
            ]
            await asyncio.gather(*(agent.run("hello") for agent in agents))

        together = asyncio.Barrier(1000)
        asyncio.run(main())
        """,
        receiver.env(),
    )
    assert done.stderr == ""
    assert len(receiver.spans) == 6000


def test_large_content_is_split_into_batches_that_grpc_accepts(receiver):
    done = program(
        """
        setup()
        for _ in range(30):
            ask(prompt="語" * 60_000, capture_content=True)
        """,
        receiver.env(GRPC) | {"AGENT_OTEL_MAX_CONTENT_BYTES": "200000"},
    )
    assert done.stderr == ""
    assert sum(request.ByteSize() for request in receiver.requests["traces"]) > 4 * 2**20
    chats = [span for span in receiver.spans.values() if span["name"] == "chat scripted"]
    sent = [json.loads(chat["attributes"]["gen_ai.input.messages"]) for chat in chats]
    assert [messages[0]["parts"][0]["content"] for messages in sent] == ["語" * 60_000] * 30


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@both_protocols
def test_forked_children_export_their_own_work_and_not_their_parents(receiver, protocol):
    """The parent has a connection open, and spans still queued, when it forks."""
    program(
        """
        import multiprocessing
        setup()
        ask("sent")
        assert flush(30)
        ask("queued")
        if not (child := os.fork()):
            ask("forked")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        worker = multiprocessing.get_context("fork").Process(target=ask, args=["worker"])
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        """,
        receiver.env(protocol),
    )
    once = Counter(["sent", "queued", "forked", "worker"])
    runs = [name.split()[1] for name in receiver.names if name.startswith("invoke_agent")]
    assert Counter(runs) == once
    series = {
        (resource["service.instance.id"], pair.value.string_value)
        for resource, metric in receiver.metrics()
        if metric.name == "gen_ai.invoke_agent.duration"
        for point in metric.histogram.data_points
        for pair in point.attributes
        if pair.key == "gen_ai.agent.name"
    }
    assert Counter(agent for _, agent in series) == once
