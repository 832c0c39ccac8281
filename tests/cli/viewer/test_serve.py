"""`agent-otel serve`, over HTTP."""

import base64
import gzip
import json
import resource
import socket
import subprocess
import sys

import pytest
from google.protobuf.json_format import MessageToDict
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from agent_otel import Agent
from agent_otel.cli import main
from agent_otel.testing import ScriptedModel, call
from tests.cli.otlp import chat, document, span
from tests.cli.viewer.served import (
    Server,
    agent_span,
    environment,
    recorded,
    refund,
    support,
    trace_id,
)

PROGRAM = """
import agent_otel
from agent_otel.testing import ScriptedModel
agent_otel.setup("shop")
agent_otel.Agent(ScriptedModel(["Hello."]), name="greeter").run_sync("Hi")
assert agent_otel.flush()
"""


@pytest.fixture(scope="module")
def server():
    """Shared, so each test uses trace ids of its own."""
    with Server("--allow-host", "Dev.Example") as server:
        yield server
        assert "Traceback" not in server.kill()


def batch(*spans):
    return json.dumps(document(*spans)).encode()


def test_a_program_that_calls_setup_is_listed_with_no_complaint(server):
    variables = environment(OTEL_EXPORTER_OTLP_ENDPOINT=server.url)
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    [entry] = [entry for entry in server.entries() if entry["agent"] == "greeter"]
    assert (entry["status"], entry["steps"], entry["service"]) == ("ok", 1, "shop")


def test_protobuf_is_kept_whole_as_otlp_json(server):
    request = ExportTraceServiceRequest()
    scope = request.resource_spans.add(schema_url="a").scope_spans.add(scope={"version": "2"})
    values = [
        {"string_value": ""},
        {"int_value": -(2**63)},
        {"bool_value": False},
        {"double_value": float("-inf")},
        {"bytes_value": b"\xff"},
        {"array_value": {"values": [{"double_value": 0.5}, {}]}},
        {"kvlist_value": {"values": [{"key": "k", "value": {"string_value": "é"}}]}},
    ]
    attributes = [{"key": f"a{n}", "value": value} for n, value in enumerate(values)]
    ids = {"trace_id": b"\x11" * 16, "span_id": b"\x22" * 8}
    scope.spans.add(
        **ids,
        name="everything",
        kind=3,
        start_time_unix_nano=1,
        attributes=attributes,
        events=[{"name": "e", "time_unix_nano": 2, "attributes": attributes}],
        links=[ids],
        status={"code": 2, "message": "no"},
    )
    body = gzip.compress(request.SerializeToString())
    assert server.post(body, "x-protobuf", content_encoding="gzip").status_code == 200

    expected = MessageToDict(request, use_integers_for_enums=True)
    [own] = expected["resourceSpans"][0]["scopeSpans"][0]["spans"]
    for holder in (own, *own["links"]):
        holder |= {"traceId": "11" * 16, "spanId": "22" * 8}
    assert server.get(f"download/{'11' * 16}") == expected
    assert server.get(f"view/{'11' * 16}")["rows"][0]["name"] == "everything"


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b'{"resourceSpans": [', {}, 400, "cut short"),
        (b'{"resourceSpans": 7}', {}, 400, "not a trace"),
        (b'{"resource_spans": []}', {}, 400, "under resourceSpans"),
        (b"[]", {}, 400, "under resourceSpans"),
        (batch(span(1, "a", trace="not an id")), {}, 400, "not 16 bytes"),
        (b"plain", {"content_encoding": "gzip"}, 400, "not compressed"),
        (b"{}", {"kind": "xml"}, 415, "Content-Type"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(server, body, headers, status, cause):
    response = server.post(body, **headers)
    assert response.status_code == status
    assert cause in response.json()["message"]
    assert cause in server.changes()["problem"]


def test_protobuf_is_refused_in_protobuf_and_size_counts_once_unpacked(server):
    short_id = ExportTraceServiceRequest(
        resource_spans=[{"scope_spans": [{"spans": [{"trace_id": b"1", "span_id": b"2"}]}]}]
    )
    for body, status, cause in [
        (b"\xff\xff", 400, "not an OTLP export request"),
        (short_id.SerializeToString(), 400, "is not 16 bytes"),
        (bytes(65 * 2**20), 413, "over 64 MiB"),
    ]:
        response = server.post(gzip.compress(body, 1), "x-protobuf", content_encoding="gzip")
        assert response.status_code == status
        assert cause in Status.FromString(response.content).message
    assert server.post(b"", "x-protobuf").status_code == 200


def test_a_client_that_speaks_grpc_does_no_harm(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert server.post(b"{}").json() == {}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:9999", "origin": "http://localhost:9999"}, 200),
        ({"host": "[::1]:4318"}, 200),
        ({"host": "dev.example"}, 200),
        ({"host": "evil.example:4318"}, 403),
        ({"host": "localhost.evil.example"}, 403),
        ({"host": "192.0.2.1"}, 403),
        ({"origin": "http://evil.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_other_sites_can_neither_read_nor_write(server, headers, status):
    assert server.http.get("/api/changes", headers=headers).status_code == status
    assert server.post(b"{}", **headers).status_code == status


def test_a_port_in_use_is_one_line_and_leaves_the_file_alone(server, tmp_path, capsys):
    port = str(server.http.base_url.port)
    assert main(["serve", "--port", port, "--save", str(tmp_path / "runs.jsonl")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"{port}: the port is in use" in line
    assert not list(tmp_path.iterdir())


def test_a_page_is_told_only_what_changed_and_a_resent_span_counts_once(server):
    seen = server.changes()
    model_call = chat(2, "m", 1, (1, 2), (7, 3)) | {"traceId": trace_id(20)}
    server.send(model_call)
    server.send(model_call, agent_span(20))
    [trace] = server.changes(epoch=seen["epoch"], since=seen["version"])["traces"]
    assert [(e["agent"], e["tokensIn"]) for e in trace["entries"]] == [("support", "7")]


def test_the_attempts_of_a_durable_run_are_one_run(server):
    ours = {"agent_otel.invocation.id": "job-1"}
    server.send(agent_span(30, "durable", ours, failed=True))
    server.changes()
    link = {"traceId": trace_id(30), "spanId": f"{1:016x}"}
    server.send(agent_span(31, "durable", ours) | {"links": [link]})
    assert [e["status"] for e in server.entries() if e["agent"] == "durable"] == ["ok"]
    for number in (30, 31):
        assert server.get(f"view/{trace_id(number)}")["traces"] == [trace_id(30), trace_id(31)]


def test_a_download_has_one_run_and_reads_back(server, tmp_path, capsys):
    own = {"traceId": trace_id(40), "parentSpanId": f"{9:016x}"}
    first, second = agent_span(40, "one") | own, agent_span(40, "two") | own
    in_base64 = base64.b64encode((3).to_bytes(8)).decode()  # As protobuf's own JSON has ids.
    server.send(agent_span(40, "three") | own | {"spanId": in_base64})
    server.send(span(9, "job", trace=trace_id(40)), first, second | {"spanId": f"{2:016x}"})
    path = tmp_path / "run.json"
    path.write_text(json.dumps(server.get(f"download/{trace_id(40)}/{2:016x}")))
    assert main(["runs", str(path), "--json"]) == 0
    assert [run["agent"] for run in json.loads(capsys.readouterr().out)["runs"]] == ["two"]


def test_a_download_replays(server, tmp_path):
    def agent(model):
        return Agent(model, name="replayed", tools=[refund])

    server.post(recorded(agent(ScriptedModel([call("refund", order=7), "Refunded."]))))
    [entry] = [entry for entry in server.entries() if entry["agent"] == "replayed"]
    (path := tmp_path / "run.json").write_text(
        json.dumps(server.get(f"download/{entry['address']}"))
    )
    assert agent(ScriptedModel.from_trace(path)).run_sync("Refund order 41").text == "Refunded."


def test_search_reads_values_and_not_their_names(server):
    server.post(recorded(support(order=90210)))
    server.send(agent_span(50, more={"input.value": json.dumps({"city": "Ærøskøbing 🙂"})}))
    server.changes()
    assert len(server.get("search", q='"order": 90210 ZOË')) == 1
    assert server.get("search", q="ærøskøbing 🙂") == [f"{trace_id(50)}/{1:016x}"]
    assert server.get("search", q="gen_ai.agent.name") == []


def test_what_was_acknowledged_survives_a_kill_in_the_middle_of_a_write(tmp_path, cli):
    path = tmp_path / "runs.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + batch(agent_span(1, "saved")) + b"\r\n\r\n{}")
    with Server("--save", path) as server:
        server.post(json.dumps(document(agent_span(2, "acknowledged")), indent=2))
    with path.open("ab") as file:
        file.write(batch(agent_span(3, "torn"))[:-40])
    before = path.read_bytes()
    with Server("--save", path) as server:
        server.send(agent_span(4, "later"))
        assert [entry["agent"] for entry in server.entries()] == ["saved", "acknowledged", "later"]
        assert f"line 5 of {path}: it is cut short" in server.kill()
    assert path.read_bytes().startswith(before)
    listed = cli("runs", path, "--json")
    assert [run["agent"] for run in listed["runs"]] == ["saved", "acknowledged", "later"]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(document(agent_span(1)), indent=2).encode(),
        batch(agent_span(1)).decode().encode("utf-16"),
        batch(span(1, "a", trace="not an id")),
    ],
    ids=["indented", "utf-16", "whole but wrong"],
)
def test_another_kind_of_file_is_left_as_it_is(tmp_path, capsys, data):
    (path := tmp_path / "trace.json").write_bytes(data)
    assert main(["serve", "--port", "0", "--save", str(path)]) == 1
    assert "it is not OTLP JSON Lines" in capsys.readouterr().err
    assert path.read_bytes() == data


def test_a_full_disk_refuses_the_batch_and_memory_lets_the_oldest_go(tmp_path):
    path = tmp_path / "runs.jsonl"
    with Server("--save", path, "--memory", 1) as server:
        for number in range(1, 9):
            server.send(agent_span(number, f"a{number}", {"text": "x" * 100_000}))
            changes = server.changes()
        assert [entry["agent"] for entry in server.entries()] == ["a5", "a6", "a7", "a8"]
        assert changes["letGo"] == 4
        assert "let go" in server.http.get(f"/api/view/{trace_id(1)}").text

        size = path.stat().st_size
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size + 50, size + 50))
        assert server.post(batch(agent_span(9))).status_code == 503
        assert (path.stat().st_size, path.stat().st_mode & 0o777) == (size, 0o600)
