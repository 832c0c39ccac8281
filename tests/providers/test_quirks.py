"""Replies that are unusual, and are read as they were meant. All traffic here is synthetic."""

import json

import pytest

from agent_otel import Attachment, ProviderTool, ReasoningDelta, Settings, TextDelta
from agent_otel.providers import Gemini, OpenAICompatible
from agent_otel.testing import FakeProvider, call, reasoning
from tests.providers import replies, test_anthropic
from tests.providers.replies import agent, streamed
from tests.providers.test_deltas import URL, calls_of, chat_piece
from tests.providers.test_every_format import data, every_format


def local(*responses, model="m", **keywords):
    return replies.serve(OpenAICompatible, model, responses, base_url=URL, **keywords)


def said(*pieces):
    chunks = ({"choices": [{"delta": {"content": piece}}]} for piece in pieces)
    return data(*chunks, {"choices": [{"finish_reason": "stop"}]})


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("written", "thought", "answer"),
    [
        ("\n<think>Is 1 < 2?</think>\n\nYes. <think>", "Is 1 < 2?", "Yes. <think>"),
        ("<thing>Yes.", "", "<thing>Yes."),
        ("Write <think> and </think>\n.", "", "Write <think> and </think>\n."),
        ("<t", "", "<t"),
    ],
)
async def test_a_thought_in_tags_is_no_part_of_the_answer(written, thought, answer, size):
    model, _ = local(said(*(written[at : at + size] for at in range(0, len(written), size))))
    result, events = await streamed(agent(model))
    assert (joined(events, ReasoningDelta), joined(events, TextDelta)) == (thought, answer)
    assert result.text == answer


async def test_a_thought_whose_tag_the_template_opened_is_none_either():
    model, _ = local(said("It is 2.\n</think>\n\n", '{"value": 3}'))
    assert (await streamed(agent(model, output_type=int)))[0].output == 3


async def test_commentary_before_a_final_answer_is_no_part_of_it():
    remark = replies.said("Let me see.") | {"phase": "commentary"}
    answer = replies.said('{"value": 3}') | {"phase": "final_answer", "id": "msg_2"}
    model, _ = replies.openai(replies.response(remark, answer))
    assert (await agent(model, output_type=int).run("Hi")).output == 3


@pytest.mark.parametrize(
    "pieces",
    [
        ["{}", '{"a": 1}'],
        ["{", "}", '{"a"', ": 1}"],
        ['{"a": 1}', "{}"],
        ['{"a"', ": 1}", '{"a": 1}'],
    ],
)
async def test_a_placeholder_or_a_repeat_adds_nothing_to_the_arguments(pieces):
    events = [chat_piece(0, name="f"), *(chat_piece(0, arguments=piece) for piece in pieces)]
    [made] = await calls_of(
        OpenAICompatible, data(*events, {"choices": [{"finish_reason": "stop"}]})
    )
    assert made.arguments == {"a": 1}


@pytest.mark.parametrize("beat", ["null", "[]", "ping", ": keepalive", '[\ndata: {"a":1}\ndata: ]'])
async def test_a_heartbeat_sent_as_data_is_skipped(beat):
    stream = data(test_anthropic.START, *test_anthropic.words("Hi."), *test_anthropic.ending())
    model, _ = replies.anthropic({"sse": f"data: {beat}\n\n{stream['sse']}"})
    assert (await streamed(agent(model)))[0].text == "Hi."


@pytest.mark.parametrize(
    ("late", "total"),
    [
        ({"input_tokens": 0, "cache_read_input_tokens": 0}, 1000),
        ({"input_tokens": 0, "cache_read_input_tokens": 1000}, 1000),
        ({"input_tokens": 1500}, 1600),
    ],
)
async def test_a_late_zero_keeps_the_input_tokens(late, total):
    usage = {"input_tokens": 900, "cache_read_input_tokens": 100}
    stream = data(
        {"type": "message_start", "message": {"usage": usage}},
        *test_anthropic.words("Hi."),
        {"type": "message_delta", "delta": {}, "usage": {**late, "output_tokens": 8}},
        {"type": "message_stop"},
    )
    assert (await streamed(agent(replies.anthropic(stream)[0])))[0].usage.input_tokens == total


async def test_gemini_goes_on_from_its_token_with_the_same_request():
    def hop(text, **candidate):
        content = {"parts": [{"text": text}]}
        usage = {"promptTokenCount": 5, "candidatesTokenCount": 7}
        return {"body": {"candidates": [{"content": content, **candidate}], "usageMetadata": usage}}

    hops = [hop(t, finishReason="CONTINUATION", continuationToken=t) for t in "ab"]
    model, wire = replies.serve(Gemini, "m", [*hops, *[hop("c", finishReason="STOP")] * 2])
    result = await agent(model).run("Hi")
    await agent(model).run("More", history=result.messages)

    first, *others, later = wire.sent
    assert others == [{**first, "continuationToken": token} for token in "ab"]
    assert (result.text, result.stop_reason, result.usage.output_tokens) == ("abc", "completed", 21)
    assert "oken" not in json.dumps(later)


async def test_geminis_signature_alone_is_no_answer():
    def reply(**part):
        return {"body": {"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]}}

    model, _ = replies.serve(Gemini, "m", [reply(text="", thoughtSignature="s"), reply(text="Hi.")])
    assert (await agent(model).run("Hi")).text == "Hi."


DONE = replies.message(replies.text("Done."))


@pytest.mark.parametrize(("expires_at", "sent"), [("2999-01-01T00:00:00Z", "c1"), ("2001", None)])
async def test_claudes_container_goes_back_until_it_expires(expires_at, sent):
    container = {"id": "c1", "expires_at": expires_at}
    model, wire = replies.anthropic(replies.message(replies.text("Hi."), container=container), DONE)
    runner = agent(model, tools=[ProviderTool(anthropic={"type": "code_execution_20260120"})])
    await runner.run("More", history=(await runner.run("Hi")).messages)
    assert wire.sent[1].get("container") == sent
    assert wire.sent[1]["messages"][1]["content"] == [replies.text("Hi.")]


async def test_claudes_timeout_is_resumed_by_its_token_or_else_is_a_cut():
    def timed_out(resumption):
        details = {"resumption": resumption}
        return replies.message(
            replies.text("Half. "), stop_reason="server_timeout", stop_details=details
        )

    model, wire = replies.anthropic(timed_out({"token": "t"}), DONE, timed_out({}))
    assert (await agent(model).run("Hi")).text == "Half. Done."
    assert wire.sent[1]["resumption"] == {"type": "enabled", "token": "t"}
    assert wire.sent[1]["messages"][-1] == {
        "role": "assistant",
        "content": [replies.text("Half. ")],
    }
    assert (await agent(model).run("Hi")).stop_reason == "length"


async def test_claudes_own_compaction_is_continued_and_counted():
    block = {"type": "compaction", "content": "So far."}
    step = {"type": "compaction", "input_tokens": 900, "output_tokens": 50}
    usage = {"input_tokens": 0, "output_tokens": 0, "iterations": [step]}
    model, wire = replies.anthropic(
        replies.message(block, stop_reason="compaction", usage=usage), DONE
    )
    result = await agent(model).run("Hi")
    assert wire.sent[1]["messages"][-1] == {"role": "assistant", "content": [block]}
    assert (result.text, result.usage.input_tokens) == ("Done.", 910)


async def test_fast_mode_has_its_own_price():
    def reply(**more):
        usage = {"input_tokens": 1000, "output_tokens": 1000, **more}
        return replies.message(replies.text("Hi."), usage=usage)

    runner = agent(replies.anthropic(reply(), reply(speed="fast"), model="claude-opus-5-5")[0])
    usual, fast = await runner.run("Hi"), await runner.run("Hi")
    assert fast.cost_usd == pytest.approx(2 * usual.cost_usd)


@pytest.mark.parametrize(("provider", "priced"), [(None, False), ("openai", True)])
async def test_a_server_of_your_own_is_not_billed_at_openais_prices(provider, priced):
    usage = {"prompt_tokens": 9, "completion_tokens": 9}
    body = {"choices": [{"message": {"content": "Hi."}}], "usage": usage}
    model, _ = local({"body": body}, model="gpt-4o", provider=provider)
    assert ((await agent(model).run("Hi")).cost_usd is not None) == priced


async def test_mistrals_signature_goes_back():
    thought = {"type": "thinking", "thinking": [replies.text("Hm.")], "signature": "signed"}
    body = {"choices": [{"message": {"content": [thought, replies.text("Hi.")]}}]}
    model, wire = local({"body": body}, {"body": body}, provider="mistral")
    await agent(model).run("More", history=(await agent(model).run("Hi")).messages)
    assert wire.sent[1]["messages"][1]["content"][0] == thought


@pytest.mark.parametrize(
    ("format", "name", "field"),
    [("openai", "gpt-5.4", '"summary": "auto"'), ("anthropic", "claude-opus-4-8", "summarized")],
)
async def test_a_stream_asks_for_reasoning_that_is_hidden_by_default(format, name, field):
    fake = FakeProvider(format, [[reasoning("Hm."), "ok"]])
    _, events = await streamed(agent(fake.model(name), settings=Settings(reasoning_effort="low")))
    assert field in json.dumps(fake.requests[0])
    assert joined(events, ReasoningDelta) == "Hm."


@every_format
async def test_text_files_reach_the_model_from_a_prompt_and_from_a_tool(format, tmp_path):
    path = tmp_path / "orders.csv"
    path.write_text("city\nMalmö", encoding="utf-16")

    def export() -> Attachment:
        """Export the totals."""
        return Attachment("application/json", b"[1234567]")

    fake = FakeProvider(format, [call("export"), "ok"])
    await agent(fake.model(), tools=[export]).run(["Look.", Attachment.from_path(path)])
    sent = json.dumps(fake.requests[1], ensure_ascii=False)
    assert all(words in sent for words in ("orders.csv", "Malmö", "[1234567]"))
