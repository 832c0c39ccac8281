"""A recorded run plays again offline, and a run that departs from it says where."""

import asyncio
import contextlib
import json

import pytest

from agent_otel import Agent, ConfigurationError, ProviderError, TextDelta, ToolSearch, Usage, tool
from agent_otel.core.messages import Attachment, Message
from agent_otel.testing import ScriptedModel, ScriptError, call, reasoning, reply, search

from .support import facts, refund, support


@pytest.fixture
def refunded(recorder):
    script = [call("refund", order=41), call("refund", order=42), "Both are done."]
    support(ScriptedModel(script), **recorder.on).run_sync("Refund 41 and 42")
    return recorder


async def test_answers_usage_and_finish_reasons_come_back(recorder):
    script = [
        reply(reasoning("hm"), "Wait.", call("refund", order=41), usage=Usage(900, 30, 800, 50, 9)),
        reply("Готово, але", usage=Usage(), finish_reason="length"),
    ]
    model = ScriptedModel(script, provider="acme", model="big")
    original = await support(model, **recorder.on).run("Refund 41")
    replay = recorder.replay()
    assert (replay.remaining, replay.prompt) == (2, "Refund 41")
    assert facts(await support(replay).run("Refund 41")) == facts(original)
    replay.assert_finished()


async def test_a_replay_streams(refunded):
    async with support(refunded.replay()).stream("Refund 41 and 42") as events:
        pieces = [event.text async for event in events if isinstance(event, TextDelta)]
    assert pieces == ["Both", " are", " done."]


@pytest.mark.parametrize("mode", ["hosted", "local"])
async def test_searches_come_back(recorder, mode):
    tools = [ToolSearch([refund], mode=mode)]
    script = [search("refund", found=["refund"]), call("refund", order=1), "Done."]
    original = await support(ScriptedModel(script), tools, **recorder.on).run("Refund 1")
    assert facts(await support(recorder.replay(), tools).run("Refund 1")) == facts(original)


async def test_a_failed_over_call_is_left_out(recorder):
    first = ScriptedModel([call("refund", order=1), ProviderError(status=503)], model="first")
    original = await support([first, ScriptedModel(["Done."], model="second")], **recorder.on).run(
        "go"
    )
    assert facts(await support(recorder.replay()).run("go")) == facts(original)


async def test_a_failure_that_ended_the_run_happens_again(recorder):
    model = ScriptedModel([call("refund", order=1), ProviderError(status=529, code="overloaded")])
    with pytest.raises(ProviderError):
        await support(model, retries=0, **recorder.on).run("go")
    with pytest.raises(ProviderError) as caught:
        await support(recorder.replay()).run("go")
    assert (caught.value.status, caught.value.code) == (529, "overloaded")


async def test_parallel_sub_agents_get_their_own_answers_in_any_order(recorder):
    """Both have one name and one prompt, so only the call that started each tells them apart."""

    def boss(model, helpers_model, late, **options):
        helper, other_is_done = Agent(helpers_model, name="helper"), asyncio.Event()

        async def ask(which: int) -> str:
            if which == late:
                await other_is_done.wait()
            result = await helper.run("Pick a colour")
            other_is_done.set()
            return result.text

        return support(model, [ask], **options)

    script = ScriptedModel([[call("ask", which=1), call("ask", which=2)], "Done."])
    await boss(script, ScriptedModel(["red", "blue"]), late=2, **recorder.on).run("go")
    replay = recorder.replay()
    result = await boss(replay, replay, late=1).run("go")
    assert [part.content for part in result.messages[2].parts] == ["red", "blue"]
    replay.assert_finished()


async def test_sub_agents_of_one_sync_call_are_told_apart_by_their_prompts(recorder):
    def boss(model, helpers_model, order, **options):
        def ask() -> dict[str, str]:
            helper = Agent(helpers_model, name="helper")
            return dict(sorted((word, helper.run_sync(word).text) for word in order))

        return support(model, [ask], **options)

    await boss(
        ScriptedModel([call("ask"), "ok"]), ScriptedModel(["A", "B"]), "ab", **recorder.on
    ).run("go")
    replay = recorder.replay()
    result = await boss(replay, replay, "ba").run("go")
    assert result.messages[2].parts[0].content == '{"a":"A","b":"B"}'


async def test_a_sub_agent_that_timed_out_does_so_again(recorder):
    def boss(model, helpers_model, **options):
        return support(
            model, [Agent(helpers_model, name="helper").as_tool(timeout=0.05)], **options
        )

    slow = ScriptedModel(lambda request: asyncio.sleep(60))
    await boss(ScriptedModel([call("helper", prompt="hi"), "No luck."]), slow, **recorder.on).run(
        "go"
    )
    replay = recorder.replay()
    assert (await boss(replay, replay).run("go")).text == "No luck."
    replay.assert_finished()


async def test_the_recorded_history_can_be_passed_back(recorder):
    history = [Message.user("Hello"), Message.assistant("Hi")]
    await support(ScriptedModel(["Bye"]), **recorder.on).run("Goodbye", history=history)
    with pytest.raises(ScriptError, match="step 0 of support"):
        await support(recorder.replay()).run("Goodbye")
    replay = recorder.replay()
    assert (await support(replay).run(replay.prompt, history=replay.history)).text == "Bye"


async def test_redacted_text_and_attachments_are_compared_as_they_were_recorded(recorder):
    options = {"redact": lambda text: text.replace("4111", "****")}
    prompt = ["Card 4111", Attachment("image/png", b"\x89PNG")]
    await support(ScriptedModel(["Noted."]), **options, **recorder.on).run(prompt)
    assert (await support(recorder.replay(), **options).run(prompt)).text == "Noted."


async def test_another_prompt_is_a_departure(refunded):
    with pytest.raises(ScriptError) as caught:
        await support(refunded.replay()).run("Refund 7")
    assert str(caught.value) == (
        "The run departs from the recording at step 0 of support: the prompt differs.\n"
        "  recorded: 'Refund 41 and 42'\n"
        "  this run: 'Refund 7'"
    )


async def test_another_tool_result_is_a_departure_unless_not_strict(refunded):
    def changed(order: int) -> str:
        return "refused" if order == 42 else refund(order)

    tools = [tool(changed, name="refund")]
    with pytest.raises(ScriptError, match="step 2 of support: the result of refund differs"):
        await support(refunded.replay(), tools).run("Refund 41 and 42")
    assert (await support(refunded.replay(strict=False), tools).run("?")).text == "Both are done."


async def test_a_smaller_step_budget_is_a_departure(refunded):
    with pytest.raises(ScriptError, match=r"step 1 of support: .* Check max_steps"):
        await support(refunded.replay(), max_steps=2).run("Refund 41 and 42")


async def test_an_extra_step_is_a_departure(recorder):
    def broken(order: int) -> str:
        raise KeyError(order)

    model = ScriptedModel([call("refund", order=1)])
    with pytest.raises(KeyError):
        await support(model, [tool(broken, name="refund")], **recorder.on).run("go")
    with pytest.raises(ScriptError, match=r"step 1 of support: .* had ended \(KeyError\)"):
        await support(recorder.replay()).run("go")


async def test_a_run_that_ends_early_is_not_finished(refunded):
    replay = refunded.replay()
    await support(replay, [tool(refund, needs_approval=True)]).run("Refund 41 and 42")
    with pytest.raises(ScriptError, match="step 1 of support: the run never got there"):
        replay.assert_finished()


async def test_a_second_run_is_a_departure(refunded):
    agent = support(refunded.replay())
    await agent.run("Refund 41 and 42")
    with pytest.raises(ScriptError, match="only once"):
        await agent.run("Refund 41 and 42")


@pytest.fixture
def delegated(recorder):
    helper = Agent(ScriptedModel(["yes"]), name="helper").as_tool()
    model = ScriptedModel([call("helper", prompt="well?"), "Done."])
    support(model, [helper], **recorder.on).run_sync("go")
    return recorder


async def test_a_sub_agent_that_no_longer_runs_is_a_departure(delegated):
    def helper(prompt: str) -> str:
        return "yes"

    with pytest.raises(ScriptError, match="step 1 of support: helper has a recorded step 0"):
        await support(delegated.replay(), [helper]).run("go")


async def test_a_departure_inside_a_sub_agent_names_it(delegated):
    replay = delegated.replay()

    async def helper(prompt: str) -> str:
        return (await Agent(replay, name="helper").run(prompt.upper())).text

    with pytest.raises(ScriptError, match=r"step 0 of helper \(called by support\): the prompt"):
        await support(replay, [helper]).run("go")


async def test_a_sub_agent_can_be_replayed_alone(delegated):
    assert (await Agent(delegated.replay(run="helper"), name="helper").run("well?")).text == "yes"


async def test_one_of_several_runs_is_chosen(recorder):
    agent = support(ScriptedModel(["one", "two"]), **recorder.on)
    first, second = await agent.run("go"), await agent.run("go")
    with pytest.raises(
        ConfigurationError, match=f"2 runs. .*{first.invocation_id}.*{first.trace_id}"
    ):
        recorder.replay()
    with pytest.raises(ConfigurationError, match="no run 'other'"):
        recorder.replay(run="other")
    assert (await support(recorder.replay(run=first.trace_id)).run("go")).text == "one"
    assert (await support(recorder.replay(run=second.invocation_id)).run("go")).text == "two"


async def test_a_trace_without_content_names_the_switch(recorder):
    await support(ScriptedModel(["hi"]), **recorder.on).run("go", capture_content=False)
    with pytest.raises(ConfigurationError, match=r"no content.*capture_content=True"):
        recorder.replay()


def test_content_that_the_backend_cut_names_its_limit(refunded):
    document = json.loads(refunded.save().read_bytes())
    for span in document["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for attribute in span["attributes"]:
            if attribute["key"] == "gen_ai.output.messages":
                attribute["value"]["stringValue"] = attribute["value"]["stringValue"][:30]
    refunded.path.write_text(json.dumps(document))
    with pytest.raises(ConfigurationError, match=r"cut .* after export.*max_attribute_bytes"):
        ScriptedModel.from_trace(refunded.path)


def test_a_trace_with_lost_spans_says_so(refunded):
    path = refunded.save(lambda span: span.attributes.get("agent_otel.step.number") != 1)
    with pytest.raises(ConfigurationError, match="step 1 of support is missing"):
        ScriptedModel.from_trace(path)
    with pytest.raises(ConfigurationError, match="no invoke_agent span"):
        ScriptedModel.from_trace(refunded.save(lambda span: span.parent))


async def test_a_run_that_ends_before_the_recorded_failure_is_not_finished(recorder):
    model = ScriptedModel([call("refund", order=1), ProviderError(status=400)])
    with pytest.raises(ProviderError):
        await support(model, **recorder.on).run("go")
    early, whole = recorder.replay(), recorder.replay()
    await support(early, [tool(refund, needs_approval=True)]).run("go")
    with pytest.raises(ScriptError, match="step 1 of support: the run never got there"):
        early.assert_finished()
    with pytest.raises(ProviderError):
        await support(whole).run("go")
    whole.assert_finished()


async def test_a_departure_that_the_application_catches_is_not_lost(refunded):
    replay = refunded.replay()

    async def checked(order: int) -> str:
        with contextlib.suppress(Exception):
            await Agent(replay, name="checker").run("Is this right?")
        return refund(order)

    await support(replay, [tool(checked, name="refund")]).run(replay.prompt)
    with pytest.raises(ScriptError, match="the start of checker"):
        replay.assert_finished()


async def test_a_prompt_and_a_history_with_attachments_can_be_passed_back(recorder):
    history = [Message.user(["See", Attachment("image/png", b"x" * 500)]), Message.assistant("Hm")]
    prompt = ["And", "this", Attachment("image/png", url="https://example.com/a.png")]
    await support(ScriptedModel(["Same."]), **recorder.on).run(prompt, history=history)
    replay = recorder.replay()
    assert replay.prompt == prompt
    assert (await support(replay).run(replay.prompt, history=replay.history)).text == "Same."


async def test_a_repaired_typed_answer_comes_back(recorder):
    typed = {"output_type": list[int]}
    script = ScriptedModel(["no JSON", '{"value": [1]}'])
    original = await support(script, **typed, **recorder.on).run("go")
    replay = recorder.replay()
    assert (await support(replay, **typed).run("go")).output == original.output == [1]
    replay.assert_finished()


async def test_a_paused_run_and_its_resumption_each_replay(recorder):
    tools = [tool(refund, needs_approval=True)]
    agent = support(ScriptedModel([call("refund", order=1), "Done."]), tools, **recorder.on)
    paused = await agent.run("go")
    decisions = {paused.pending_approvals[0].id: True}
    resumed = await agent.run(history=paused.messages, decisions=decisions)
    first, second = (recorder.replay(run=run.invocation_id) for run in (paused, resumed))
    again = await support(first, tools).run("go")
    result = await support(second, tools).run(history=again.messages, decisions=decisions)
    assert facts(result) == facts(resumed)
