"""Runs that end by a tool's result, a handoff, an empty answer or the user's stop."""

import asyncio

import pytest

from agent_otel import (
    Agent,
    Price,
    Retry,
    TextDelta,
    ToolError,
    ToolInvoked,
    Usage,
    tool,
)
from agent_otel.testing import FakeProvider, ScriptedModel, call, reply

from .support import JsonStore, add, hang, scripted, shown, told

FORMATS = ["openai", "chat", "anthropic", "gemini", "bedrock"]


@tool(ends_run=True)
def escalate(team: str) -> dict:
    if team != "billing":
        raise ToolError("No such team.")
    return {"team": team}


def test_a_result_that_ends_the_run_is_its_output_and_costs_no_request(run):
    script = [call("escalate", team="x"), [call("escalate", team="billing"), call("add", a=1, b=1)]]
    agent = scripted(*script, tools=[escalate, add], conversation_store=JsonStore())
    for _ in "12":
        result = run(agent, "go", conversation_id="c", invocation_id="r")
        assert (result.output, result.text) == ({"team": "billing"}, '{"team":"billing"}')
    assert told(result.messages) == ["No such team.", result.text, "2"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_handoff_gets_the_conversation_and_its_answer_is_the_runs_own(traces, format):
    theirs = FakeProvider(format, ["Refunded in full."])
    billing = Agent(theirs.model(), name="billing").as_tool(handoff=True)
    ours = FakeProvider(format, [[call("billing"), call("add", a=20, b=21)], "Bye."])
    agent = Agent(ours.model(), name="triage", tools=[add, billing])
    with agent.stream_sync("Refund my order", sub_agents=True) as stream:
        events = list(stream)

    result = stream.result
    assert (
        shown(events) == shown(events, result.invocation_id) == result.text == "Refunded in full."
    )
    assert all(word in str(theirs.requests[0]) for word in ("Refund my order", "41"))
    assert traces.one("execute_tool billing").attributes["gen_ai.transfer.mode"] == "pass_control"
    assert all(span.status.is_unset for span in traces.spans)
    assert agent.run_sync("Thanks", history=result.messages).text == "Bye."


def test_a_handoff_survives_a_pause_and_passes_the_parents_validator():
    def polite(answer):
        if "!" in answer:
            raise Retry("Calmly.")

    gated = tool(add, needs_approval=True)
    billing = scripted(call("add", a=1, b=1), "Done!", name="billing", tools=[gated])
    agent = scripted(
        call("billing"), "Done.", tools=[billing.as_tool(handoff=True)], validate=polite
    )
    paused = agent.run_sync("go")
    decisions = {paused.pending_approvals[0].id: True}
    events = list(agent.stream_sync(history=paused.messages, decisions=decisions))
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Done."]


@pytest.mark.parametrize(("script", "reason"), [([" ", "Hi."], "completed"), (["", "\n"], "empty")])
def test_an_empty_answer_is_asked_for_once_more(run, script, reason):
    result = run(scripted(*script), "go")
    assert (result.stop_reason, result.text, len(result.steps)) == (reason, script[1].strip(), 2)
    assert all(message.text.strip() for message in result.messages)


async def half_an_answer(request):
    request.deltas.text("I will refund $50")
    try:
        await hang()
    finally:
        if request.messages[0].text == "reported":
            request.deltas.usage(Usage(150_000, 1))


@pytest.mark.parametrize("how", ["break", "cancel", "stop"])
async def test_the_text_that_a_reader_saw_is_stored_however_it_leaves(how):
    store = JsonStore()

    async def read():
        async with scripted(half_an_answer, conversation_store=store).stream(
            "go", conversation_id="c"
        ) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    if how == "break":
                        break
                    (events.stop if how == "stop" else asyncio.current_task().cancel)()

    await asyncio.wait([asyncio.create_task(read())])
    assert store.texts() == ["go", "I will refund $50"]


@pytest.mark.parametrize(("prompt", "tokens"), [("reported", 150_100), ("silent", None)])
def test_a_request_that_was_left_counts_as_reported_or_makes_the_total_unknown(prompt, tokens):

    script = [reply(call("add", a=1, b=1), usage=Usage(100, 0)), half_an_answer]
    agent = Agent(ScriptedModel(script, price=Price(1, 0)), name="a", tools=[add])
    with agent.stream_sync(prompt) as events:
        next(event for event in events if isinstance(event, TextDelta))
    assert events.result.usage.input_tokens == tokens
    assert events.result.cost_usd == (tokens and pytest.approx(0.1501))


@pytest.mark.parametrize("leave", [False, True])
@pytest.mark.parametrize("nested", [False, True])
async def test_stop_lets_running_tools_finish_and_asks_nothing_more(traces, leave, nested):
    paying, store = asyncio.Event(), JsonStore()

    async def pay() -> str:
        paying.set()
        await asyncio.sleep(0.02)
        return "paid"

    script, tools = [[call("pay"), call("add", a=1, b=1)]], [tool(pay, sequential=True), add]
    if nested:
        tools = [scripted(*script, name="clerk", tools=tools).as_tool()]
        script = [call("clerk", prompt="x")]
    async with scripted(*script, tools=tools, conversation_store=store).stream(
        "go", conversation_id="c"
    ) as events:
        reader = asyncio.create_task(anext(e async for e in events if isinstance(e, ToolInvoked)))
        await paying.wait()
        events.stop()
        if leave:
            reader.cancel()
        await asyncio.wait([reader])

    assert events.result.stop_reason == "abandoned"
    stored = told(store.messages)
    assert "pay({})" in stored[0] if nested else stored == ["paid", "This call was not run."]
    traces.assert_tool_not_called("add")
    assert all(span.status.is_unset for span in traces.spans)
