"""ScriptedModel, and the switches that redirect agents that are already built."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_otel import (
    Agent,
    Budget,
    BudgetExceeded,
    ConfigurationError,
    Message,
    ModelRequest,
    ModelResponse,
    Price,
    ProviderError,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallRetracted,
    ToolSearch,
    ToolsSearched,
    Usage,
)
from agent_otel.providers import OpenAI
from agent_otel.testing import (
    FakeProvider,
    ScriptedModel,
    ScriptError,
    block_requests,
    call,
    reasoning,
    reply,
    search,
    swap_model,
)


def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"


def agent(model, **options):
    return Agent(model, **{"name": "support", "tools": [refund]} | options)


async def test_each_request_takes_one_entry_and_is_kept():
    twice = call("refund", order=2)
    model = ScriptedModel([call("refund", order=1), ["Two more.", twice, twice], "Done."])
    result = await agent(model, instructions="Be brief.").run("Refund them")
    assert [step.text for step in result.steps] == ["", "Two more.", "Done."]
    assert [step.finish_reason for step in result.steps] == ["tool_call", "tool_call", "stop"]
    assert len({c.id for step in result.steps for c in step.tool_calls}) == 3
    assert [len(request.messages) for request in model.requests] == [1, 3, 5]
    assert model.requests[0].instructions == "Be brief."
    assert model.remaining == 0


def test_call_takes_an_argument_called_name():
    assert call("greet", name="Ada").arguments == {"name": "Ada"}


@pytest.mark.parametrize("text", ["Hello there,  world\n", "Hello", " 世界"])
async def test_text_streams_in_several_deltas(text):
    async with agent(ScriptedModel([[reasoning("Hm, well."), text]])).stream("Hi") as stream:
        events = [event async for event in stream]
    pieces = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(pieces) > 1
    assert "".join(pieces) == stream.result.text == text
    assert "".join(e.text for e in events if isinstance(e, ReasoningDelta)) == "Hm, well."


async def test_running_out_is_neither_retried_nor_failed_over():
    first, spare = ScriptedModel([call("refund", order=1)], model="a"), ScriptedModel(["unused"])
    with pytest.raises(ScriptError, match=r"ScriptedModel\('a'\) ran out.* its 1\."):
        await agent([first, spare]).run("Go")
    assert (len(first.requests), spare.requests) == (2, [])


async def test_an_exception_is_classified_like_a_real_one():
    busy, bad = ProviderError("Busy", status=529), ProviderError("Bad", status=400)
    assert (await agent([ScriptedModel([busy]), ScriptedModel(["ok"])]).run("Go")).text == "ok"
    with pytest.raises(ProviderError) as caught:
        await agent([ScriptedModel([bad]), ScriptedModel(["unused"])]).run("Go")
    assert caught.value is bad
    with pytest.raises(KeyError):
        await agent(ScriptedModel([KeyError])).run("Go")


async def test_calls_stream_once_each_under_their_own_ids():
    model = ScriptedModel([[call("find", order=1), call("find", order=2)], "Done."])
    async with agent(model).stream("Hi") as stream:
        events = [e async for e in stream if isinstance(e, ToolCallDelta | ToolCallRetracted)]
    first, second = stream.result.steps[0].tool_calls
    assert [e.tool_call_id for e in events] == [first.id, second.id]
    assert [e.text for e in events] == ['{"order":1}', '{"order":2}']


async def test_the_estimate_follows_a_history_that_was_cut_in_the_middle():
    model, cache, last = ScriptedModel(lambda _: "ok"), {}, Message.user("Go on")
    requests = [ModelRequest((Message.user(text), last), cache=cache) for text in ("x" * 4000, "x")]
    long, short = [(await model.complete(request)).usage.input_tokens for request in requests]
    assert long > 1000 and short < 10


async def test_an_exception_after_text_cuts_the_stream():
    seen = []
    with pytest.raises(ProviderError):
        async with agent(ScriptedModel([["Half an", ProviderError()]])).stream("Go") as events:
            async for event in events:
                seen += [event.text] if isinstance(event, TextDelta) else []
    assert "".join(seen) == "Half an"


async def test_reply_and_model_response_set_usage_and_finish_reason():
    cut = reply("Well", usage=Usage(1000, 10), finish_reason="length")
    result = await agent(ScriptedModel([cut], price=Price(3, 15))).run("Go")
    assert (result.usage, result.stop_reason) == (Usage(1000, 10), "length")
    assert result.cost_usd == pytest.approx(0.00315)
    whole = ModelResponse(Message.assistant("As is"), id="r1")
    assert (await agent(ScriptedModel([whole])).run("Go")).steps == [whole]


async def test_estimated_usage_repeats_grows_with_the_history_and_meets_a_budget():
    async def inputs(**options):
        model = ScriptedModel([call("refund", order=1)] * 3 + ["Done."])
        result = await agent(model, **options).run("x" * 400)
        return [step.usage.input_tokens for step in result.steps]

    first = await inputs()
    assert first == await inputs() == sorted(set(first))
    assert 100 < first[0] < 200
    with pytest.raises(BudgetExceeded):
        await inputs(budget=Budget(tokens=first[0] + first[1]))


async def test_a_function_can_be_the_script_or_an_entry():
    async def later(request):
        await asyncio.sleep(0)
        return request.messages[-1].parts[0].content

    echo = ScriptedModel(lambda request: request.messages[-1].text.upper())
    assert [(await agent(echo).run(word)).text for word in "ab"] == ["A", "B"]
    mixed = ScriptedModel([call("refund", order=7), later])
    assert (await agent(mixed).run("Go")).text == "refunded 7"


def test_threads_share_a_script_without_losing_or_repeating_an_entry():
    texts = [str(number) for number in range(200)]
    shared = agent(ScriptedModel(texts))
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: shared.run_sync("Go").text, texts))
    assert sorted(answers, key=int) == texts


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(("hosts", "mode", "requests"), [(True, "hosted", 2), (False, "local", 3)])
async def test_one_script_searches_in_either_mode(traces, together, hosts, mode, requests):
    steps = [search("refund", found=["refund"]), call("refund", order=1)]
    model = ScriptedModel([*([steps] if together else steps), "Done."], supports_tool_search=hosts)
    await agent(model, tools=[ToolSearch([refund], mode="auto")]).run("Go")
    [searched] = [event for event in traces.events if isinstance(event, ToolsSearched)]
    assert (searched.mode, searched.query, searched.tools_found) == (mode, "refund", ("refund",))
    assert traces.tool_calls("refund") == [{"order": 1}]
    assert len(model.requests) == requests


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda: ScriptedModel("hello"), r"try \['hello'\]"),
        (lambda: ScriptedModel(call("refund")), "a list or a function"),
        (lambda: ScriptedModel(itertools.cycle(["ok"])), "a list or a function"),
        (lambda: ScriptedModel([{"order": 1}]), "cannot hold {'order': 1}"),
        (lambda: ScriptedModel([[KeyError(), "late"]]), "cannot hold KeyError"),
        (lambda: reply("x", finish_reason="end_turn"), "Unknown finish_reason"),
        (lambda: swap_model("openai:gpt-5.4").__enter__(), "takes a model object"),
    ],
)
def test_a_bad_script_is_refused_where_it_is_written(make, hint):
    with pytest.raises(ConfigurationError, match=hint):
        make()


def test_swap_model_reaches_built_agents_and_is_undone():
    auditor = Agent(ScriptedModel(["own"]), name="auditor")
    support = Agent("openai:gpt-5.4", name="support")
    with swap_model(ScriptedModel(["named"] * 2), agent=auditor):
        with swap_model(ScriptedModel(["any"]), agent=None):
            assert [a.run_sync("Go").text for a in (auditor, support)] == ["named", "any"]
        with swap_model([ScriptedModel(["inner"])], agent="auditor"):
            assert auditor.run_sync("Go").text == "inner"
        assert auditor.run_sync("Go").text == "named"
    assert auditor.run_sync("Go").text == "own"


async def test_block_requests_stops_real_requests_but_not_fakes():
    fake = FakeProvider("openai", ["in process", "on a socket", "unblocked"])
    with fake.serve() as url:
        other = OpenAI("gpt-5.4", api_key="k", base_url=url.replace("127.0.0.1", "localhost"))
        with block_requests():
            with pytest.raises(AssertionError, match=r"real request to openai:gpt-5\.4"):
                await agent([other, ScriptedModel(["unused"])]).run("Go")
            direct = fake.model(http_client=fake.http_client)
            assert (await agent(direct).run("Go")).text == "in process"
            assert (await agent(fake.model()).run("Go")).text == "on a socket"
        assert (await agent(other).run("Go")).text == "unblocked"


def test_leaving_a_repeated_swap_restores_the_one_just_outside_it():
    a, b = ScriptedModel(["a"]), ScriptedModel(["b"])
    with swap_model(a), swap_model(b):
        with swap_model(a):
            pass
        assert agent(a).run_sync("Go").text == "b"


async def test_block_requests_lets_a_function_make_the_mock_client():
    fake = FakeProvider("openai", ["mocked"])
    with block_requests():
        model = fake.model(http_client=lambda: fake.http_client)
        assert (await agent(model).run("Go")).text == "mocked"
