"""A receiver that is down, busy or particular about sizes still gets every span."""

import contextlib
import re
import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.export.servers import (
    GRPC,
    HTTP,
    RUN,
    Receiver,
    eventually,
    free_port,
    pointing_at,
    program,
    started,
)

ASK_THEN_WAIT = """
    setup()
    for _ in range(5):
        ask()
    print(flush(0.1))
    input()
    assert flush(30)
"""


def finish(process):
    """Let the program go on from its `input()`, and give what it logged."""
    _, logged = process.communicate("\n", timeout=60)
    assert process.returncode == 0, logged
    return logged


@pytest.mark.parametrize(("protocol", "status"), [(HTTP, 429), (HTTP, 413), (GRPC, 429)])
def test_spans_wait_while_the_receiver_refuses_them_all(receiver, protocol, status):
    receiver.status["traces"] = status
    with started(ASK_THEN_WAIT, receiver.env(protocol)) as process:
        assert process.stdout.readline() == "False\n"
        eventually(lambda: receiver.refusals > 1)
        receiver.status["traces"] = 200
        assert "dropped" not in finish(process)
    assert receiver.names == RUN * 5


def test_spans_wait_for_a_receiver_that_is_not_there_yet():
    port = free_port()
    with started(ASK_THEN_WAIT, pointing_at(f"http://127.0.0.1:{port}", HTTP)) as process:
        assert process.stdout.readline() == "False\n"
        with contextlib.closing(Receiver(port=port)) as receiver:
            assert "They are kept" in finish(process)
    assert receiver.names == RUN * 5


@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_a_size_limit_costs_no_span_and_only_the_values_that_cannot_fit(receiver, protocol):
    receiver.most_bytes = 5000
    done = program(
        """
        setup()
        for size in [10] * 20 + [9000, 3000]:
            attributes = {"size": size, "text": "x" * size}
            trace.get_tracer("app").start_span("span", attributes=attributes).end()
        """,
        receiver.env(protocol),
    )
    assert [
        (span["attributes"]["size"], "text" in span["attributes"])
        for span in receiver.spans.values()
    ] == [(10, True)] * 20 + [(9000, False), (3000, True)]
    assert "too large" in done.stderr


def test_past_the_bound_the_oldest_spans_go_and_are_counted(receiver):
    receiver.status["traces"] = 503
    source = """
        setup()
        for number in range(100):
            attributes = {"text": os.urandom(50_000).hex()}
            trace.get_tracer("app").start_span(str(number), attributes=attributes).end()
            flush(0)
        print("made")
        input()
        flush(30)
    """
    with started(source, receiver.env() | {"AGENT_OTEL_MAX_BACKLOG_BYTES": "5000000"}) as process:
        process.stdout.readline()
        time.sleep(0.1)
        receiver.status["traces"] = 200
        logged = finish(process)
    lost = sum(map(int, re.findall(r"(\d+) spans were dropped \(backlog_full\)", logged)))
    assert 0 < lost < 50, "A backlog is compressed, so more than the bound's worth stays."
    assert receiver.names == [str(number) for number in range(lost, 100)]
    counted = [m for _, m in receiver.metrics() if m.name == "agent_otel.spans.dropped"]
    assert counted[-1].sum.data_points[0].as_int == lost


def test_spans_that_an_accepting_receiver_rejects_are_counted(receiver):
    receiver.reply = ExportTraceServiceResponse(
        partial_success={"rejected_spans": 2}
    ).SerializeToString()
    env = receiver.env() | {"OTEL_METRICS_EXPORTER": "none"}
    done = program("setup(); ask(); assert not flush(30)", env)
    assert done.stderr == "2 spans were dropped (rejected).\n"


@pytest.mark.parametrize("count", ['"2"', "2"])
def test_spans_that_are_rejected_in_json_are_counted(receiver, count):
    receiver.content_type = "application/json"
    receiver.reply = f'{{"partialSuccess": {{"rejectedSpans": {count}}}, "new": 1}}'.encode()
    env = pointing_at(receiver.url(), "http/json") | {"OTEL_METRICS_EXPORTER": "none"}
    done = program("setup(); ask(); assert not flush(30)", env)
    assert done.stderr == "2 spans were dropped (rejected).\n"


def test_a_span_with_a_huge_name_or_status_holds_up_no_other(receiver):
    """The SDK copies an exception's message into the status, however long."""
    receiver.most_bytes = 5000
    program(
        """
        setup()
        span = trace.get_tracer("app").start_span("n" * 9000)
        span.add_event("e" * 9000)
        span.set_status(trace.StatusCode.ERROR, "é" * 9000)
        span.end()
        ask()
        assert flush(5)
        """,
        receiver.env(),
    )
    assert receiver.names == ["n" * 256, *RUN]


def test_a_span_that_is_refused_without_its_long_values_is_dropped(receiver):
    receiver.most_bytes, receiver.status["traces"] = 5000, 400
    source = "setup(); trace.get_tracer('app').start_span('a', attributes={'a': 'x' * 9000}).end()"
    assert program(source, receiver.env()).stderr == "1 spans were dropped (400).\n"


def test_a_flush_may_wait_without_limit(receiver):
    program("setup(); ask(); assert flush(float('inf'))", receiver.env())
    assert receiver.names == RUN
