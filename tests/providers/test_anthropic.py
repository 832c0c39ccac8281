"""The Messages format. Cases that name no recording are synthetic."""

import dataclasses
import json
from typing import Annotated

import msgspec
import pytest

from agent_otel import ProviderError, StepLimitReached, ToolError, Usage
from agent_otel.core.messages import Attachment, HostedResult
from agent_otel.core.model import ModelRequest, ProviderTool, Settings
from tests.providers import replies
from tests.providers.replies import (
    THINKING,
    WEB_RESULT,
    WEB_SEARCH,
    agent,
    anthropic,
    message,
    ping,
    sse,
    streamed,
    text,
    tool_use,
)

RECORDED = replies.exchanges("anthropic")
ANSWERED = [name for name in RECORDED if RECORDED[name]["response"]["status"] == 200]
OK = message(text("ok"))


def body_of(recorded):
    """The reply, with a stream's events folded in the plainest way."""
    if "body" in recorded:
        return recorded["body"]
    events = replies.events_of(recorded)
    body, last = events[0]["message"], events[-2]
    for start in (event for event in events if event["type"] == "content_block_start"):
        block = start["content_block"]
        deltas = [e["delta"] for e in events if e.get("index") == start["index"] and "delta" in e]
        for field in block.keys() & {"text", "thinking", "signature"}:
            block[field] += "".join(delta.get(field, "") for delta in deltas)
        if arguments := "".join(delta.get("partial_json", "") for delta in deltas):
            block["input"] = json.loads(arguments)
        if citations := [delta["citation"] for delta in deltas if "citation" in delta]:
            block["citations"] = citations
        body["content"].append(block)
    return {**body, **last["delta"], "usage": {**body["usage"], **last["usage"]}}


@pytest.mark.parametrize("name", ANSWERED)
async def test_a_recording_parses_to_what_it_holds(name):
    recorded = RECORDED[name]["response"]
    body = body_of(recorded)
    blocks, usage = body["content"], body["usage"]
    read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]

    reply, heard = await replies.parse(anthropic(recorded)[0], recorded)

    assert reply.text == "".join(block.get("text", "") for block in blocks)
    if heard:
        assert "".join(heard.texts) == reply.text
        assert "".join(heard.thoughts) == "".join(block.get("thinking", "") for block in blocks)
    fields = [part.native.keys() for part in reply.message.parts if "type" in part.native]
    assert fields == [block.keys() for block in blocks]
    assert [(call.id, call.name, call.arguments) for call in reply.tool_calls] == [
        (b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"
    ]
    reasons = {"tool_use": "tool_call", "pause_turn": "pause"}
    reasons |= {"end_turn": "stop", "stop_sequence": "stop"}
    assert reply.finish_reason == reasons[body["stop_reason"]]
    assert (reply.id, reply.model) == (body["id"], body["model"])
    assert reply.usage == Usage(
        input_tokens=usage["input_tokens"] + read + written,
        output_tokens=usage["output_tokens"],
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=usage.get("output_tokens_details", {}).get("thinking_tokens"),
    )


@pytest.mark.parametrize("name", sorted(RECORDED.keys() - ANSWERED))
async def test_a_recorded_error_is_raised_with_its_status_and_type(name):
    recorded = RECORDED[name]["response"]
    with pytest.raises(ProviderError) as raised:
        await agent(anthropic(recorded)[0]).run("Hi")
    assert raised.value.status == recorded["status"]
    assert raised.value.code == recorded["body"]["error"]["type"]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in ANSWERED
        if "tool_search" not in json.dumps(RECORDED[name]["response"])
        and body_of(RECORDED[name]["response"])["content"][0].get("tool_use_id") is None
    ],
)
async def test_a_reply_is_replayed_whole_and_covers_the_recorded_follow_up(name):
    recorded = RECORDED[name]["response"]
    model, wire = anthropic(recorded, OK)
    reply, _ = await replies.parse(model, recorded)
    await model.complete(ModelRequest((reply.message,)))

    ours = wire.sent[1]["messages"][0]
    blocks = body_of(recorded)["content"]
    assert ours["content"] == [block for block in blocks if block.get("text", "x").strip()]
    file, number = name.split("#")
    if follow_up := RECORDED.get(f"{file}#{int(number) + 1}"):
        turns = follow_up["request"]["body"]["messages"]
        theirs = turns[len(RECORDED[name]["request"]["body"]["messages"])]["content"]
        for key in ("type", "id", "text", "input", "signature", "data", "tool_use_id"):
            assert [b.get(key) for b in ours["content"]] == [b.get(key) for b in theirs]


async def test_cached_tokens_are_part_of_the_input():
    usage = {"input_tokens": 4, "output_tokens": 1}
    usage |= {"cache_read_input_tokens": 1000, "cache_creation_input_tokens": 200}
    result = await agent(anthropic(message(text("ok"), usage=usage))[0]).run("Hi")
    assert result.usage == Usage(1204, 1, 1000, 200)


async def test_an_advisors_tokens_are_not_billed_as_the_models():
    advice = {"type": "advisor_message", "input_tokens": 2518, "output_tokens": 22}
    usage = {"input_tokens": 2390, "output_tokens": 121, "iterations": [advice]}
    result = await agent(anthropic(message(text("ok"), usage=usage))[0]).run("Hi")
    assert result.usage == Usage(2390, 121)


async def test_the_plainest_request():
    model, wire = anthropic(OK)
    await agent(model, instructions="Be brief.").run("Hi")
    [request] = wire.requests
    assert str(request.url) == "https://api.anthropic.com/v1/messages"
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert request.headers["x-api-key"] == "key"
    assert "anthropic-beta" not in request.headers
    assert wire.sent[0] == {
        "model": "claude-sonnet-4-6",
        "max_tokens": 16000,
        "system": "Be brief.",
        "messages": [{"role": "user", "content": [text("Hi")]}],
    }


@pytest.mark.parametrize(
    "keywords", [{"version": "2026-10-21"}, {"headers": {"Anthropic-Version": "2026-10-21"}}]
)
async def test_the_version_can_be_changed(keywords):
    model, wire = anthropic(OK, **keywords)
    await agent(model, settings=Settings(temperature=0)).run("Hi")
    assert wire.requests[0].headers.get_list("anthropic-version") == ["2026-10-21"]
    assert "temperature" not in wire.sent[0]


@pytest.mark.parametrize("url", ["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"])
async def test_a_token_and_a_url_from_the_environment(url, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    model, wire = anthropic(OK, api_key=None)
    await agent(model).run("Hi")
    assert str(wire.requests[0].url) == "http://127.0.0.1:1/v1/messages"
    assert wire.requests[0].headers["authorization"] == "Bearer token"


async def test_results_share_one_turn_and_no_text_is_blank():
    def quiet() -> str:
        return ""

    def fail() -> str:
        raise ToolError("Gone.")

    calls = [tool_use("quiet", "a"), tool_use("fail", "b")]
    model, wire = anthropic(message(text("\n"), *calls), message(), message(), OK)
    runner = agent(model, tools=[quiet, fail])
    await runner.run(" ", history=(await runner.run("Hi")).messages)
    assert [turn["content"] for turn in wire.sent[3]["messages"][1:]] == [
        calls,
        [
            {"type": "tool_result", "tool_use_id": "a"},
            {
                "type": "tool_result",
                "tool_use_id": "b",
                "content": [text("Gone.")],
                "is_error": True,
            },
            text("(empty)"),
        ],
    ]


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "content_filter"),
        ("a_reason_of_the_future", "completed"),
    ],
)
async def test_stop_reasons(reason, stop):
    result = await agent(anthropic(message(text("So"), stop_reason=reason))[0]).run("Hi")
    assert (result.stop_reason, result.text) == (stop, "So")


async def test_a_reply_that_broke_its_schema_is_billed_and_runs_nothing():
    model, wire = anthropic(message(tool_use("ping"), stop_reason="schema_enforcement_failed"))
    with pytest.raises(ProviderError) as raised:
        await agent(model, tools=[ping]).run("Hi")
    assert (raised.value.code, raised.value.billed) == ("schema_enforcement_failed", Usage(10, 5))
    assert len(wire.requests) == 1


@pytest.mark.parametrize("signature", ["", "signed"])
async def test_a_reply_cut_while_thinking_is_not_replayed(signature):
    cut = message({**THINKING, "signature": signature}, stop_reason="max_tokens")
    model, wire = anthropic(cut, OK)
    await agent(model).run("Two", history=(await agent(model).run("One")).messages)
    assert wire.sent[1]["messages"] == [{"role": "user", "content": [text("One"), text("Two")]}]


START = {"type": "message_start", "message": message(stop_reason=None)["body"]}


def block_events(index, block, kind, field, *pieces):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    for piece in pieces:
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: piece}}
    yield {"type": "content_block_stop", "index": index}


def words(*pieces):
    return block_events(0, text(""), "text_delta", "text", *pieces)


def ending(reason="end_turn"):
    usage = {"input_tokens": None, "output_tokens": 7}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


OK_STREAM = sse(START, *words("ok"), *ending())
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


async def test_a_stream_joins_a_split_emoji_and_keeps_counts_that_it_does_not_restate():
    model, _ = anthropic(sse(START, *words("\ud83e", "\udd14"), *ending()))
    result, _ = await streamed(agent(model))
    assert (result.text, result.usage) == ("🤔", Usage(10, 7))


async def test_a_stream_without_its_last_event_is_an_error():
    model, _ = anthropic(sse(START, *words("The answer is"), next(ending())))
    with pytest.raises(ProviderError) as raised:
        await streamed(agent(model))
    assert (raised.value.code, raised.value.billed) == ("incomplete_stream", Usage(10, 7))


async def test_an_error_in_a_stream_fails_over_only_before_any_text():
    early, _ = anthropic(sse(START, OVERLOADED), model="early")
    late, _ = anthropic(sse(START, *words("The"), OVERLOADED), model="late")
    spare, wire = anthropic(OK_STREAM, model="spare")
    result, _ = await streamed(agent([early, spare]))
    assert result.text == "ok"
    with pytest.raises(ProviderError, match="overloaded_error"):
        await streamed(agent([late, spare]))
    assert len(wire.requests) == 1


async def test_malformed_streamed_arguments_are_refused_and_replayed_as_an_object():
    call = block_events(0, tool_use("ping"), "input_json_delta", "partial_json", '{"a": ', "x")
    model, wire = anthropic(sse(START, *call, *ending("tool_use")), OK_STREAM)
    await streamed(agent(model, tools=[ping]))
    _, asked, answered = wire.sent[1]["messages"]
    assert asked["content"] == [tool_use("ping")]
    assert answered["content"][0]["is_error"]


async def test_a_recorded_pause_continues_inside_its_step():
    first, second = replies.responses_of("anthropic/pause-turn-shortened")
    model, wire = anthropic(first, second, OK)
    runner = agent(model, tools=[ProviderTool.web_search()])
    result = await runner.run("Search")
    await runner.run("Thanks", history=result.messages)

    paused, rest = first["body"]["content"], second["body"]["content"]
    assert wire.sent[1]["messages"][1:] == [{"role": "assistant", "content": paused}]
    assert (len(result.steps), result.stop_reason) == (1, "completed")
    kept = [block for block in paused + rest if block.get("text", "x").strip()]
    assert wire.sent[2]["messages"][1]["content"] == kept


async def test_a_streamed_pause_is_resent_with_its_input():
    search = block_events(0, WEB_SEARCH, "input_json_delta", "partial_json", '{"query"', ': "a"}')
    model, wire = anthropic(sse(START, *search, *ending("pause_turn")), OK_STREAM)
    await streamed(agent(model, tools=[ProviderTool.web_search()]))
    assert wire.sent[1]["messages"][-1]["content"] == [{**WEB_SEARCH, "input": {"query": "a"}}]


async def test_pauses_are_bounded():
    model, wire = anthropic(*[message(text("More."), stop_reason="pause_turn")] * 100)
    with pytest.raises(StepLimitReached):
        await agent(model).run("Hi")
    assert 1 < len(wire.requests) < 100


async def test_a_hosted_call_beside_a_local_one_gets_its_result_a_reply_later():
    failed = {**WEB_RESULT, "content": {"error_code": "max_uses_exceeded"}}
    first, second = [WEB_SEARCH, tool_use("ping")], [failed, text("ok")]
    model, wire = anthropic(message(*first), message(*second), OK)
    runner = agent(model, tools=[ping, ProviderTool.web_search()])
    result = await runner.run("Hi")
    await runner.run("Thanks", history=result.messages)
    assert [turn["content"] for turn in wire.sent[2]["messages"][1::2]] == [first, second]
    outcome = HostedResult("srvtoolu_1", "max_uses_exceeded", native=failed)
    assert result.messages[-1].parts[0] == outcome


def budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


BINDING = "thinking-binding-controls-2026-08-01"
ADAPTIVE = {"type": "adaptive"}
DROP = {**ADAPTIVE, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}


@pytest.mark.parametrize(
    ("name", "effort", "limit", "expected"),
    [
        ("claude-sonnet-4-6", None, 99, {"temperature": 0}),
        ("claude-sonnet-4-6", "none", 99, {"temperature": 0, "thinking": {"type": "disabled"}}),
        (
            "claude-sonnet-4-6",
            "low",
            99,
            {"thinking": ADAPTIVE, "output_config": {"effort": "low"}},
        ),
        (
            "claude-sonnet-4-5",
            "high",
            None,
            {"thinking": budget(16000), "max_tokens": 32000, "stream": True},
        ),
        ("claude-sonnet-4-20250514", "high", 4000, {"thinking": budget(2000)}),
        ("claude-3-7-sonnet-latest", "low", 1500, {"thinking": budget(1024)}),
        ("claude-haiku-4-5-20251001", "low", 1000, {"temperature": 0}),
        ("claude-opus-4-8", None, 99, {}),
        ("claude-opus-5-5", "none", 99, {"thinking": DROP, "output_config": {"effort": "low"}}),
        ("claude-fable-5", "none", 99, {"thinking": ADAPTIVE, "output_config": {"effort": "low"}}),
    ],
)
async def test_settings_fit_the_model(name, effort, limit, expected):
    model, wire = anthropic(OK, model=name)
    settings = Settings(reasoning_effort=effort, max_tokens=limit, temperature=0)
    await agent(model, settings=settings).run("Hi")
    [body] = wire.sent
    assert body == {"model": name, "messages": body["messages"], "max_tokens": limit, **expected}


@pytest.mark.parametrize(
    ("keywords", "drops"),
    [
        ({}, True),
        ({"base_url": "http://127.0.0.1:1"}, False),
        ({"headers": {"Anthropic-Beta": "another"}}, False),
        ({"base_url": "http://127.0.0.1:1", "headers": {"Anthropic-Beta": f"a,{BINDING}"}}, True),
    ],
)
async def test_stale_thinking_is_waived_only_along_with_its_header(keywords, drops):
    model, wire = anthropic(OK, model="claude-fable-5-1", **keywords)
    await agent(model).run("Hi")
    assert ("block_binding" in wire.sent[0]["thinking"]) == drops
    assert ("thinking-binding" in wire.requests[0].headers.get("anthropic-beta", "")) == drops


async def test_recorded_thinking_stays_on_through_its_own_tool_turn():
    def get_user_country() -> str:
        return "Mexico"

    name = "anthropic/thinking-tool-call"
    model, wire = anthropic(*replies.responses_of(name), options={"thinking": budget(3000)})
    await agent(model, tools=[get_user_country]).run("Largest city?")
    assert [body["thinking"] for body in wire.sent] == [budget(3000)] * 2
    assert wire.sent[1]["messages"][1] == replies.requests_of(name)[1]["messages"][1]


@pytest.mark.parametrize(
    ("choice", "sent"), [("required", {"type": "any"}), ("ping", {"type": "tool", "name": "ping"})]
)
async def test_budgeted_thinking_sits_out_a_turn_that_opens_with_a_forced_call(choice, sent):
    model, wire = anthropic(message(tool_use("ping")), OK, OK, options={"thinking": budget(2000)})
    result = await agent(model, tools=[ping], tool_choice=choice).run("Hi")
    await agent(model, tools=[ping]).run("Again", history=result.messages)
    assert [body.get("tool_choice") for body in wire.sent] == [sent, None, None]
    assert [body.get("thinking") for body in wire.sent] == [None, None, budget(2000)]


async def test_prompt_caching_leaves_the_history_alone():
    model, wire = anthropic(message(tool_use("ping")), OK)
    await agent(model, tools=[ping], settings=Settings(prompt_caching=True)).run("Hi")
    assert [body["cache_control"] for body in wire.sent] == [{"type": "ephemeral"}] * 2
    assert wire.sent[1]["messages"][:1] == wire.sent[0]["messages"]


@dataclasses.dataclass
class City:
    city: str
    country: str
    population: Annotated[int, msgspec.Meta(ge=1)]


@dataclasses.dataclass
class Tree:
    children: list[Tree]


async def test_typed_output_moves_refused_limits_into_the_description():
    name = "anthropic/structured-output"
    model, wire = anthropic(*replies.responses_of(name))
    result = await agent(model, output_type=City).run("London")
    expected = replies.requests_of(name)[0]["output_config"]
    expected["format"]["schema"]["properties"]["population"]["description"] = '{"minimum":1}'
    assert wire.sent[0]["output_config"] == expected
    assert result.output.city == "London"


@pytest.mark.parametrize(
    ("kind", "answer", "output"),
    [(dict[str, int], '{"a": 1}', {"a": 1}), (Tree, '{"children": []}', Tree([]))],
)
async def test_a_type_that_the_grammar_cannot_express_is_asked_for_in_words(kind, answer, output):
    model, wire = anthropic(message(text(answer)))
    result = await agent(model, instructions="Count.", output_type=kind).run("Hi")
    assert result.output == output
    assert "output_config" not in wire.sent[0]
    assert wire.sent[0]["system"].startswith("Count.\n\n")
    assert '"type":"object"' in wire.sent[0]["system"]


async def test_attachments_in_a_prompt_and_a_result():
    def scan() -> Attachment:
        return Attachment("application/pdf", b"pdf")

    model, wire = anthropic(message(tool_use("scan")), OK)
    url = "https://example.com/a.png"
    await agent(model, tools=[scan]).run(["Look", Attachment.from_url(url)])
    prompt, _, results = wire.sent[1]["messages"]
    assert prompt["content"][1] == {"type": "image", "source": {"type": "url", "url": url}}
    source = {"type": "base64", "media_type": "application/pdf", "data": "cGRm"}
    assert results["content"][0]["content"][-1] == {"type": "document", "source": source}
