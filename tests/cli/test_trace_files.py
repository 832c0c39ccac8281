"""Every supported file reads to the same spans, and anything else names its cause."""

import base64
import gzip
import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Link, StatusCode

from agent_otel.core.errors import ConfigurationError
from agent_otel.telemetry.trace_files import to_otlp_json
from agent_otel.traces.files import MAX_FILE_BYTES, read_traces
from tests.cli.otlp import EPOCH, TRACE, chat, document, span

ROOT = span(1, "root", attributes={"n": 7, "word": "привіт"})
CHILD = span(2, "child", 1, (2, 4), failed=True)
OTLP = document(ROOT, CHILD)
TEXT = json.dumps(OTLP, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(data):
        data = data if isinstance(data, (str, bytes)) else json.dumps(data)
        (tmp_path / "file").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_traces(tmp_path / "file")

    return read


def tree(trace):
    return [(span.depth, span.name) for span in trace.spans]


def in_base64(original):
    ids = ("traceId", "spanId", "parentSpanId")
    status = {"code": "STATUS_CODE_ERROR"} if original["status"] else {}
    changed = {key: base64.b64encode(bytes.fromhex(original[key])).decode() for key in ids}
    return {**original, **changed, "status": status}


def as_grafana(original):
    times = {key: float(value) for key, value in original.items() if key.endswith("Nano")}
    return {**original, **times, "parentSpanId": original["parentSpanId"] or "0" * 16}


TEMPO = document(in_base64(ROOT), in_base64(CHILD))
GRAFANA_BATCH = {
    "resource": OTLP["resourceSpans"][0]["resource"],
    "instrumentationLibrarySpans": [{"spans": [as_grafana(ROOT), as_grafana(CHILD)]}],
}
JAEGER = {
    "processes": {"p1": {"serviceName": "shop"}},
    "spans": [
        {
            "traceID": TRACE.lstrip("0"),
            "spanID": "2",
            "operationName": "child",
            "references": [{"refType": "CHILD_OF", "traceID": TRACE, "spanID": "1"}],
            "startTime": EPOCH // 1000 + 2000,
            "duration": 2000,
            "tags": [{"key": "error", "type": "bool", "value": True}],
            "processID": "p1",
        },
        {
            "traceID": TRACE,
            "spanID": "1",
            "operationName": "root",
            "references": None,
            "startTime": EPOCH // 1000,
            "duration": 10_000,
            "tags": [{"key": "n", "value": 7}, {"key": "word", "value": "привіт"}],
            "logs": None,
            "processID": "p1",
        },
    ],
}
LINES = [json.dumps(one) for one in (document(CHILD), {"resourceMetrics": []}, document(ROOT))]
FORMS = {
    "otlp": OTLP,
    "indented": json.dumps(OTLP, indent=2).replace("\n", "\r\n"),
    "json lines": "\n".join(LINES),
    "bom, crlf and blank lines": "\ufeff\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
    "joined files, each with a bom": "".join(f"\ufeff{line}\r\n" for line in LINES),
    "powershell's utf-16": TEXT.encode("utf-16"),
    "sent twice": f"{TEXT}\n{TEXT}",
    "array": [document(CHILD), document(ROOT)],
    "a scope with no name": TEXT.replace('"spans"', '"scope": {"name": null}, "spans"'),
    "upper-case ids": TEXT.replace(TRACE, TRACE.upper()),
    "tempo v1": {"batches": TEMPO["resourceSpans"]},
    "tempo v2": {"trace": TEMPO, "metrics": {"inspectedBytes": "1"}},
    "grafana": {"batches": [GRAFANA_BATCH]},
    "jaeger": {"data": [JAEGER], "total": 0, "errors": None},
    "jaeger, bare": JAEGER,
    "jaeger's spans alone": [
        {**one, "process": {"serviceName": "shop"}} for one in JAEGER["spans"]
    ],
    "jaeger v3": {"result": OTLP},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(read, form):
    [trace] = read(FORMS[form])
    root, child = trace.spans
    assert (trace.id, tree(trace)) == (TRACE, [(0, "root"), (1, "child")])
    assert (root.service, root.parent_id, root.failed, child.failed) == ("shop", None, False, True)
    assert root.attributes == {"n": 7, "word": "привіт"}
    assert (child.start - EPOCH, child.end - EPOCH) == pytest.approx((2e6, 4e6), abs=256)


def test_missing_parents_and_cycles_lose_no_span(read):
    spans = [span(1, "orphan", 9), span(2, "a", 3), span(3, "b", 2), span(4, "own parent", 4)]
    [trace] = read(document(*spans, span(5, "below", 3)))
    assert tree(trace) == [(0, "orphan"), (0, "a"), (1, "b"), (2, "below"), (0, "own parent")]


def test_traces_stay_apart_and_come_oldest_first(read):
    traces = read(document(span(1, "late", ms=(5, 6)), span(1, "early", trace="ab" * 16)))
    assert [tree(trace) for trace in traces] == [[(0, "early")], [(0, "late")]]


def test_a_chain_may_be_deeper_than_the_stack(read):
    [trace] = read(document(*[span(n + 1, "link", n) for n in range(3000)]))
    assert trace.spans[-1].depth == 2999


def test_half_an_emoji_is_replaced(read):
    assert read(document(span(1, "cut \ud83e")))[0].spans[0].name == "cut \ufffd"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (" \n", "it is empty"),
        ("404 page not found", "not valid JSON at line 1"),
        (f"{TEXT}\n{{oops}}\n{TEXT}", "not valid JSON at line 2"),
        (TEXT[:100], "cut short at line 1"),
        (f"{TEXT[:100]}\n{TEXT}\noops", "not valid JSON at line 3"),
        (f"{TEXT}\n" * 500 + "{oops}\n", "not valid JSON at line 501"),
        (gzip.compress(TEXT.encode()), "not UTF-8 text"),
        ({"name": "package"}, "holds no spans"),
        ({"data": None, "errors": [{"code": 404}]}, "holds no spans"),
        ([1, 2], "not a trace"),
        (
            {
                "name": "x",
                "context": {"trace_id": "0x1", "span_id": "0x1"},
                "start_time": "2026-01-01T00:00:00Z",
                "resource": {"attributes": 5},
            },
            "not a trace",
        ),
        (document({"name": "x"}), "missing required field `traceId`"),
        (document({**ROOT, "spanId": "not an id"}), "'not an id' is not 8 bytes"),
        (document({**ROOT, "startTimeUnixNano": "1e99"}), "not a time"),
        ('{"trace":' * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_anything_else_names_its_cause_in_one_line(read, data, cause):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        read(data)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("after", [b"", b"\n" + LINES[0].encode(), LINES[0].encode() + b"\n"])
def test_a_line_may_be_torn_at_any_byte_and_others_may_follow(tmp_path, after):
    last = span(3, 'torn {"привіт"}\n\x00', 1, attributes={"share": -1.5e-9, "yes": True})
    line = json.dumps(document(last), ensure_ascii=False).encode()
    for size in range(1, len(line)):
        data = LINES[2].encode() + b"\n" + line[:size] + after
        (path := tmp_path / "file").write_bytes(data)
        gaps = []
        [trace] = read_traces(path, report=gaps.append)
        assert tree(trace) == [(0, "root"), (1, "child")][: 2 if after else 1], line[:size]
        assert gaps == [f"line 2 of {path} is cut short, and was left out"]


@pytest.mark.parametrize("command", [["show"], ["runs"], ["runs", "--by", "agent"]])
def test_the_commands_say_which_lines_were_torn(tmp_path, cli, failure, command):
    line = json.dumps(document(chat(1, "m", None, (0, 1), (100, 10))))
    (tmp_path / "a.jsonl").write_text(f"{line}\n" * 500 + line[:-9])
    (tmp_path / "b.jsonl").write_text(line[:-9])
    places = [f"501 of {tmp_path}/a.jsonl", f"1 of {tmp_path}/b.jsonl"]
    gaps = [f"line {place} is cut short, and was left out" for place in places]
    *shown, first, second = cli(*command, tmp_path).splitlines()
    assert "100" in "".join(shown) and [first, second] == [f"Incomplete: {gap}." for gap in gaps]
    assert cli(*command, tmp_path, "--json")["left_out"] == gaps
    assert "cut short at line 1" in failure(*command, tmp_path / "b.jsonl")


def test_utf_16_may_be_torn_inside_a_character(read):
    with pytest.warns(UserWarning, match="line 2 of"):
        assert len(read(f"{TEXT}\n{TEXT}".encode("utf-16")[:-41])) == 1


def test_a_file_past_the_limit_is_refused(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ConfigurationError, match="limit of 512 MiB"):
        read_traces(tmp_path / "huge")


def test_the_console_exporters_output_is_read(tmp_path):
    provider = TracerProvider(shutdown_on_exit=False)
    with open(tmp_path / "console.txt", "w") as out:
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=out)))
        tracer = provider.get_tracer("test")
        with tracer.start_as_current_span("root", start_time=EPOCH + 1000):
            for _ in range(200):
                with tracer.start_as_current_span("child", attributes={"n": 7}) as child:
                    child.set_status(StatusCode.ERROR, "why")
    [trace] = read_traces(tmp_path / "console.txt")
    assert tree(trace) == [(0, "root")] + [(1, "child")] * 200
    assert trace.start == EPOCH + 1000
    assert (trace.spans[1].status_message, trace.spans[1].attributes) == ("why", {"n": 7})

    (tmp_path / "killed.txt").write_text((tmp_path / "console.txt").read_text()[:-50])
    with pytest.warns(UserWarning, match="is cut short"):
        assert tree(read_traces(tmp_path / "killed.txt")[0]) == [(0, "child")] * 200


def test_a_folder_is_read_whole_less_what_is_no_trace(tmp_path):
    (tmp_path / "inner").mkdir()
    files = {"a.json": LINES[0], "inner/b.jsonl": LINES[2], "c.json": "", "notes.txt": "Hello"}
    for name, text in {**files, "._a.json": "\0"}.items():
        (tmp_path / name).write_text(text)
    assert [tree(trace) for trace in read_traces(tmp_path)] == [[(0, "root"), (1, "child")]]


def test_an_event_that_came_by_way_of_zipkin_has_its_attributes(read):
    log = {"timestamp": 1, "fields": [{"key": "event", "value": '{"exception": {"n": 1}}'}]}
    [trace] = read({"spans": [{**JAEGER["spans"][1], "logs": [log]}]})
    assert trace.spans[0].events == [("exception", 1000, {"n": 1})]


def test_written_otlp_has_hex_ids_and_reads_back(read):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    attributes = {"list": ["a"], "zero": 0, "half": 0.5, "no": False, "empty": ""}
    with tracer.start_as_current_span("root") as root:
        links = [Link(root.get_span_context())]
        with tracer.start_as_current_span("child", attributes=attributes, links=links) as child:
            child.set_status(StatusCode.ERROR, "why")
            child.add_event("exception", {"exception.type": "KeyError"}, timestamp=5)
    written = to_otlp_json(exporter.get_finished_spans())

    [trace] = read(written)
    first, second = trace.spans
    assert f'"parentSpanId":"{root.context.span_id:016x}"'.encode() in written
    assert trace.id == f"{root.context.trace_id:032x}"
    assert (second.parent, second.failed, second.status_message) == (first, True, "why")
    assert (second.attributes, second.links) == (attributes, [(trace.id, first.id)])
    assert second.events == [("exception", 5, {"exception.type": "KeyError"})]
