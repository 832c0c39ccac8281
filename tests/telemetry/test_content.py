import enum
import json
import logging
import re

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from agent_otel import Agent, Message, ToolCall, ToolSearch, tool
from agent_otel.testing import FakeProvider, ScriptedModel, call, search

from ..runtime.support import add, results, scripted
from .busy import busy_runs

SECRET = "canary4111"
SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT"
OLD_SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def exported(traces):
    return encode_spans(traces.spans).SerializeToString()


@pytest.mark.parametrize(
    "options", [{}, {"capture_content": True, "redact": lambda text: text.replace(SECRET, "#")}]
)
def test_a_secret_reaches_no_exported_byte_by_default_or_when_redacted(traces, caplog, options):
    caplog.set_level(logging.DEBUG)
    traces.allow_listener_errors()
    busy_runs(SECRET, **options)

    assert len(traces.spans) > 30 and caplog.records
    assert SECRET.encode() not in exported(traces)
    assert SECRET not in repr(traces.metrics) + caplog.text


def test_a_failure_shows_its_type_and_frames_and_no_source_text(traces):
    def charge() -> None:
        raise ValueError("card 4111")

    with pytest.raises(ValueError):
        scripted(call("charge"), tools=[charge]).run_sync("go")

    span = traces.one("execute_tool charge")
    [event] = span.events
    assert (event.name, event.attributes["exception.type"]) == ("exception", "ValueError")
    assert re.search(
        r'test_content.py", line \d+, in charge\n$', event.attributes["exception.stacktrace"]
    )
    assert span.status.description is None and b"card 4111" not in exported(traces)


def test_so_do_its_causes_within_one_attribute(traces):
    def deep(levels):
        return deep(levels - 1) if levels else {}["card 4111"]

    def charge() -> None:
        try:
            deep(200)
        except KeyError as error:
            group = ExceptionGroup("card 4111", [error])
            error.__context__ = group
        raise ValueError("card 4111") from group

    with pytest.raises(ValueError):
        scripted(call("charge"), tools=[charge]).run_sync("go")

    stack = traces.one("execute_tool charge").events[0].attributes["exception.stacktrace"]
    chain = r"in charge\nCaused by ExceptionGroup:\nHolding KeyError:\n(  File .* in deep\n)+$"
    assert re.search(chain, stack) and len(stack.encode()) <= 2048
    assert b"card 4111" not in exported(traces)


def captured(traces, agent):
    return "gen_ai.input.messages" in traces.one(f"invoke_agent {agent}").attributes


@pytest.mark.parametrize(
    ("environment", "agent", "run", "sub_agent", "expected"),
    [
        ({SWITCH: "span_only"}, None, None, None, (True, True)),
        ({OLD_SWITCH: "SPAN_AND_EVENT"}, None, None, None, (True, True)),
        ({SWITCH: "NO_CONTENT", OLD_SWITCH: "SPAN_ONLY"}, None, None, None, (False, False)),
        ({SWITCH: "yes please"}, None, None, None, (False, False)),
        ({SWITCH: "SPAN_ONLY"}, False, None, True, (False, False)),
        ({}, True, False, True, (False, False)),
        ({}, False, True, None, (True, True)),
        ({}, True, None, False, (True, False)),
        ({}, None, None, True, (False, True)),
    ],
)
def test_who_decides_on_capture(traces, monkeypatch, environment, agent, run, sub_agent, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    child = scripted("Fine.", name="child", capture_content=sub_agent)
    parent = scripted(
        call("child", prompt="x"), "Ok.", tools=[child.as_tool()], capture_content=agent
    )
    parent.run_sync("go", capture_content=run)
    assert (captured(traces, "support"), captured(traces, "child")) == expected


def returning(value, **options):
    model = ScriptedModel([call("fetch"), "Done."])
    fetch = tool(lambda: value, name="fetch")
    return Agent(model, name="a", tools=[fetch], capture_content=True, **options).run_sync("Привіт")


@pytest.mark.parametrize(
    "value",
    ["ї" * 2_500_000, list(range(50_000)), {f"k{n}": ["x" * 99] * 9 for n in range(999)}],
    ids=type,
)
def test_large_content_is_capped_valid_and_marked_and_the_model_gets_it_whole(traces, value):
    sent = results(returning(value).messages)[0].content
    assert value == (sent if isinstance(value, str) else json.loads(sent))

    span = traces.one("execute_tool fetch").attributes
    assert span["agent_otel.content.cut"] == ("gen_ai.tool.call.result",)
    for text in (
        span["gen_ai.tool.call.result"],
        traces.all("chat *")[1].attributes["gen_ai.input.messages"],
    ):
        assert 200 < len(text.encode()) <= 2048 and json.loads(text) and "[truncated]" in text
    assert "Привіт" in traces.all("chat *")[0].attributes["gen_ai.input.messages"]


def test_what_lies_beyond_the_cap_is_never_walked(traces):
    seen = []
    rows = [{"n": n, "name": "Ann"} for n in range(50_000)]
    returning({"rows": rows, "total": 50_000}, redact=lambda text: seen.append(text) or text)

    shown = json.loads(traces.one("execute_tool fetch").attributes["gen_ai.tool.call.result"])
    assert shown["rows"][:9] == rows[:9] and shown["total"] == 50_000
    assert len(seen) < 5000


@pytest.mark.parametrize(
    "write",
    [
        dict,
        json.dumps,
        lambda value: f"Found: {json.dumps(value)}",
        lambda value: f'The 27" screen: {json.dumps(value)}',
        lambda value: json.dumps(value)[:-2],
    ],
)
def test_json_escapes_hide_no_secret_from_the_redactor(traces, write):
    value = write({"note": 'Card:\n41114111, "Madame Zoë"'})
    returning(value, redact=lambda text: re.sub(r'\b\d{8}\b|"Madame Zoë"', "#", text))

    assert b"41114111" not in exported(traces) and b"Madame" not in exported(traces)
    assert "Card:" in traces.all("chat *")[1].attributes["gen_ai.input.messages"]


def test_keys_that_are_redacted_alike_keep_their_values(traces):
    returning({"41114111": 1, "42224222": 2}, redact=lambda text: re.sub(r"\d{8}", "#", text))

    result = traces.all("execute_tool fetch")[0].attributes["gen_ai.tool.call.result"]
    assert json.loads(result) == {"#": 1, "# (2)": 2}


def test_the_cap_can_be_raised_and_never_passes_the_sdks_own(traces, monkeypatch):
    monkeypatch.setenv("AGENT_OTEL_MAX_CONTENT_BYTES", "100000")
    returning("x" * 5000)
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "500")
    returning("x" * 5000)
    whole, cut = (s.attributes["gen_ai.tool.call.result"] for s in traces.all("execute_tool fetch"))
    assert len(whole) == 5002 and len(cut) <= 500 and json.loads(cut).endswith("[truncated]")


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("\ud83e", '"\ufffd"'),
        (b"\x89PNG", '"<4 bytes>"'),
        ("data:image/png;base64,iVBORw0KGgo=", '"<image/png data>"'),
        ("data:image/svg+xml;charset=utf-8;base64,PHN2Zz4=", '"<image/svg+xml data>"'),
        ({("eu", 2027): {3}}, """{"['eu', 2027]":[3]}"""),
        (None, "null"),
    ],
)
def test_awkward_values_are_cleaned_and_the_batch_encodes(traces, caplog, value, shown):
    returning(value)
    scripted("Hi.").run_sync("go", attributes={"odd": value, 7: [value]}, conversation_id="\ud83e")

    assert traces.one("execute_tool fetch").attributes["gen_ai.tool.call.result"] == shown
    assert ("odd" in traces.one("chat m").attributes) == (value is not None)
    assert exported(traces) and not caplog.records


def test_a_long_runs_trace_grows_with_its_steps_not_their_square(traces, monkeypatch):
    monkeypatch.setenv("AGENT_OTEL_MAX_CONTENT_BYTES", "10000000")
    sizes = []
    for steps in (6, 60):
        script = [call("add", a=1, b=1)] * (steps - 1)
        scripted(*script, "Done.", tools=[add], max_steps=99, capture_content=True).run_sync("go")
        sizes.append(len(exported(traces)) - sum(sizes))
    assert sizes[1] < 11 * sizes[0]


def test_many_tools_messages_and_attributes_evict_nothing(traces):
    agent = scripted(
        "Hi.", tools=[tool(add, name=f"t{n}") for n in range(200)], capture_content=True
    )
    agent.run_sync(
        "go", history=[Message.user("x")] * 70, attributes={f"a{n}": n for n in range(200)}
    )

    assert not any(span.dropped_attributes for span in traces.spans)
    assert traces.one("chat m").attributes["gen_ai.usage.input_tokens"] > 0


def test_a_callers_attributes_fail_no_run_and_swamp_no_batch(traces):
    unprintable = type("Row", (), {"__str__": lambda self: 1 / 0})()
    given = {"plan": enum.Enum("Plan", {"PRO": "pro"}).PRO, "row": unprintable, "ids": [7] * 9999}
    scripted("Hi.").run_sync("go", attributes=given)

    span = traces.one("chat m").attributes
    assert (span["plan"], span["row"], span["ids"]) == ("pro", "<Row>", (7,) * 64)


def test_a_redactor_that_raises_lets_nothing_through(traces):
    agent = scripted(SECRET, capture_content=True, redact=lambda text: 1 / 0)
    assert agent.run_sync(SECRET).text == SECRET
    assert SECRET.encode() not in exported(traces)


@pytest.mark.parametrize("moment", ["on_start", "on_end"])
def test_a_broken_span_processor_fails_no_run(moment):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(type("Broken", (SpanProcessor,), {moment: lambda *a, **k: 1 / 0})())
    agent = scripted(call("add", a=1, b=1), "2", tools=[add], tracer_provider=provider)
    assert agent.run_sync("go").text == "2"


def test_providers_that_give_no_tracer_or_meter_fail_no_run(caplog):
    tracers, meters = TracerProvider(shutdown_on_exit=False), MeterProvider(shutdown_on_exit=False)
    tracers.get_tracer = meters.get_meter = lambda *_: 1 / 0
    agent = scripted("Hi.", tracer_provider=tracers, meter_provider=meters)
    assert agent.run_sync("go").text == "Hi."
    assert caplog.text.count("ZeroDivisionError") == 2


def test_prose_in_a_calls_id_and_names_from_no_catalogue_stay_out(traces):
    script = [
        [search("x", [SECRET, "add"]), ToolCall(f"card {SECRET}", "add", {"a": 1, "b": 1})],
        "2",
    ]
    scripted(*script, tools=[ToolSearch([add])]).run_sync("go")
    assert traces.one("tool_search").attributes["agent_otel.tool_search.tools_found"] == ("add",)
    assert SECRET.encode() not in exported(traces)


def test_a_key_in_a_base_urls_query_reaches_no_log(caplog):
    caplog.set_level(logging.INFO)
    model = FakeProvider("chat", ["Hi."]).model(base_url=f"http://fake.invalid/v1?key={SECRET}")
    Agent(model, name="a").run_sync("go")
    assert "fake.invalid/v1/chat/completions" in caplog.text and SECRET not in caplog.text
