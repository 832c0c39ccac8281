"""Runs of real size replay under the default settings, and fit a default Tempo."""

import hashlib
import json
import os
import time

import httpx
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

from agent_otel import Agent, ConfigurationError, Message, ToolCall, ToolResult
from agent_otel.testing import ScriptedModel, ScriptError, call

from .support import support

TEMPO_LIMIT = 5_000_000
ANSWER = "Усе прочитано. " * 380


def page_text(page):
    rows = [{"order": page * 1000 + n, "note": 'left "next door"'} for n in range(500)]
    return json.dumps(rows)[:20_000]


def reader(model, changed=None, **options):
    async def fetch(page: int) -> str:
        return page_text(page)[:-1] + ("!" if page == changed else ".")

    return support(model, [fetch], max_steps=500, **options)


def reading(steps, results):
    calls = [[call("fetch", page=s * results + r) for r in range(results)] for s in range(steps)]
    return ScriptedModel([*calls, ANSWER])


def earlier_turns(count):
    def turn(n):
        yield Message.user(f"Question {n}. " * 50)
        yield Message("assistant", [ToolCall(f"old_{n}", "fetch", {"page": n})])
        yield Message("tool", [ToolResult(f"old_{n}", "fetch", page_text(n))])
        yield Message.assistant(f"Answer {n}. " * 200)

    return [message for n in range(count) for message in turn(n)]


def size(spans):
    return encode_spans(spans).ByteSize()


def having(recorder, key):
    return [span for span in recorder.spans if key in span.attributes]


def assert_replays(path, changed):
    replay = ScriptedModel.from_trace(path)
    assert reader(replay).run_sync(replay.prompt, history=replay.history).text == ANSWER
    replay.assert_finished()
    replay = ScriptedModel.from_trace(path)
    with pytest.raises(ScriptError, match="the result of fetch differs, somewhere after"):
        reader(replay, changed).run_sync(replay.prompt, history=replay.history)
    return replay


@pytest.fixture
def long_run(recorder):
    agent = reader(reading(59, 2), **recorder.on)
    return agent.run_sync("Read it all. " * 400, history=earlier_turns(10))


def test_a_long_run_replays_and_its_last_byte_counts(recorder, long_run):
    replay = assert_replays(recorder.save(), changed=77)
    assert (replay.prompt, replay.history) == ("Read it all. " * 400, earlier_turns(10))
    assert size(recorder.spans) < 1_000_000 and not having(recorder, "agent_otel.content.shed")
    for span in recorder.spans:
        for key, value in span.attributes.items():
            texts = value if isinstance(value, tuple) else [value]
            assert all(len(str(text).encode()) <= 2048 for text in texts), key
            if key.endswith(("put.messages", ".arguments", ".result")):
                assert json.loads(value)


@pytest.mark.skipif("AGENT_OTEL_TEST_TEMPO_URL" not in os.environ, reason="needs Tempo")
def test_it_does_so_from_a_real_tempo(recorder, long_run):
    api = os.environ["AGENT_OTEL_TEST_TEMPO_URL"]
    otlp = os.environ.get("AGENT_OTEL_TEST_TEMPO_OTLP_URL", "http://127.0.0.1:4318")
    OTLPSpanExporter(f"{otlp}/v1/traces").export(recorder.spans)
    for _ in range(30):
        time.sleep(1)
        recorder.path.write_bytes(httpx.get(f"{api}/api/v2/traces/{long_run.trace_id}").content)
        if arrived := recorder.path.read_bytes().count(b'"spanId"'):
            break
    assert arrived == len(recorder.spans)
    assert_replays(recorder.path, changed=77)


def test_a_trace_sheds_results_to_stay_whole(recorder, monkeypatch, caplog):
    monkeypatch.setenv("AGENT_OTEL_MAX_CONTENT_BYTES", "200000")
    reader(reading(30, 5), **recorder.on).run_sync("go")
    assert size(recorder.spans) < TEMPO_LIMIT / 2
    shed = having(recorder, "agent_otel.content.shed")
    assert {key for span in shed for key in span.attributes["agent_otel.content.shed"]} == {
        "gen_ai.input.messages",
        "gen_ai.tool.call.result",
    }
    assert caplog.text.count("AGENT_OTEL_MAX_TRACE_BYTES") == 1
    assert_replays(recorder.save(), changed=149)


def test_sub_agents_and_other_runs_of_a_trace_share_its_bound(recorder):
    writer = Agent(ScriptedModel(lambda _: "w" * 300_000), name="writer").as_tool()
    with recorder.on["tracer_provider"].get_tracer("app").start_as_current_span("request"):
        for _ in range(4):
            model = ScriptedModel([[call("writer", prompt="Write")] * 5, "Done."])
            last = support(model, [writer], **recorder.on).run_sync("go")
    assert size(recorder.spans) < 0.75 * TEMPO_LIMIT
    with pytest.raises(ConfigurationError, match=r"shed at step 0 of writer.*MAX_TRACE_BYTES"):
        recorder.replay(run=last.invocation_id)


@pytest.mark.parametrize("limit", [300_000, 50_000], ids=["results", "everything"])
def test_a_history_that_does_not_fit_is_still_compared(recorder, monkeypatch, limit):
    monkeypatch.setenv("AGENT_OTEL_MAX_TRACE_BYTES", str(limit))
    history = earlier_turns(15)
    reader(reading(1, 1), **recorder.on).run_sync("go", history=history)
    assert size(recorder.spans) < limit
    replay = assert_replays(recorder.save(), changed=0)
    assert (replay.history[3] == history[3]) == (limit == 300_000)
    assert reader(recorder.replay()).run_sync("go", history=history).text == ANSWER
    history[2] = Message("tool", [ToolResult("old_0", "fetch", page_text(0) + " ")])
    with pytest.raises(ScriptError, match="step 0 of support: the result of fetch differs"):
        reader(recorder.replay()).run_sync("go", history=history)


def test_pieces_and_digests_are_of_redacted_text(recorder):
    def echo(text: str) -> str:
        return json.dumps([*["a\nb"] * 3000, text + "\n4111 end"])

    def redact(text):  # It finds a number only at the start of a line, and is not idempotent.
        return text.replace("\n4111", "\n<card>").replace("end", "end.")

    text = "x" * 5000 + "\n4111 end"
    agent = support(ScriptedModel([call("echo", text=""), text]), [echo], redact=redact)
    agent.replace(instructions=text, **recorder.on).run_sync(text)
    values = [value for span in recorder.spans for value in span.attributes.values()]
    exported = "".join("".join(value) for value in values if isinstance(value, (str, tuple)))
    assert "4111 end" not in exported and exported.count("<card>") == 5
    assert hashlib.sha256(echo("").encode()).hexdigest()[:16] not in exported
    replay = recorder.replay()
    assert agent.replace(model=replay).run_sync(replay.prompt).text == redact(text)


@pytest.mark.parametrize(
    ("name", "key", "part"),
    [
        ("invoke_agent", "gen_ai.input.messages", {"content": "go"}),
        ("chat", "gen_ai.output.messages", {"type": "text", "content": ["Hi."]}),
    ],
)
def test_a_message_that_was_edited_out_of_shape_is_named(recorder, name, key, part):
    support(ScriptedModel(["Hi."]), []).replace(**recorder.on).run_sync("go")
    document = json.loads(recorder.save().read_text("utf-8"))
    spans = document["resourceSpans"][0]["scopeSpans"][0]["spans"]
    [span] = [span for span in spans if span["name"].startswith(name)]
    [value] = [each["value"] for each in span["attributes"] if each["key"] == key]
    value["stringValue"] = json.dumps([{"role": "user", "parts": [part]}])
    recorder.path.write_text(json.dumps(document))
    with pytest.raises(ConfigurationError, match=f"Cannot replay .*{key} was changed after export"):
        ScriptedModel.from_trace(recorder.path)


def test_a_shorter_limit_of_the_sdk_cuts_no_piece(recorder, monkeypatch):
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "500")
    recorder = type(recorder)(recorder.path)
    reader(reading(2, 2), **recorder.on).run_sync("go")
    assert_replays(recorder.save(), changed=3)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda text: text.replace("output.pieces", "dropped"), "changed after export"),
        (lambda text: text.replace('"intValue":"2"', '"intValue":"3"'), "Upgrade agent_otel"),
    ],
)
def test_pieces_that_cannot_be_read_never_give_a_shorter_answer(recorder, edit, complaint):
    reader(reading(0, 0), **recorder.on).run_sync("go")
    recorder.path.write_text(edit(recorder.save().read_text("utf-8")), "utf-8")
    with pytest.raises(ConfigurationError, match=complaint):
        ScriptedModel.from_trace(recorder.path, strict=False)
