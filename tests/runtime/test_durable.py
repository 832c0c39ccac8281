"""With a store, an `invocation_id` names a run that happens once."""

import asyncio
import dataclasses
import itertools

import pytest

from agent_otel import (
    Agent,
    AlreadyDecided,
    Budget,
    BudgetExceeded,
    ConfigurationError,
    ConversationBusy,
    Middleware,
    ProviderError,
    RunContext,
    Usage,
    tool,
)
from agent_otel.sql import SQLStore
from agent_otel.testing import ScriptedModel, call, reply
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.sdk import from_sdk

from .support import JsonStore, add, overloaded, scripted, told

ONCE = {"conversation_id": "c", "invocation_id": "r"}


@dataclasses.dataclass
class Total:
    amount: int


def durable(store, *script, **options):
    return scripted(*script, conversation_store=store, retries=0, **{"tools": [add], **options})


def test_a_run_that_ended_gives_its_result_again_with_no_request(run, traces):
    store, wrapped = JsonStore(), []

    class Count(Middleware):
        async def around_run(self, run, prompt, call_next):
            wrapped.append(prompt)
            return await call_next(prompt)

    script = [call("add", a=1, b=2), '{"amount": 3}', '{"amount": 4}']
    agent = durable(store, *script, output_type=Total, middleware=[Count()])
    first = run(agent, "go", **ONCE)
    run(agent, "more", conversation_id="c")

    assert run(agent, "go", **ONCE) == first and first.output == Total(3)
    assert wrapped == ["go", "more"] and len(traces.all("chat m")) == 3
    again = traces.all("invoke_agent support")[-1]
    assert "agent_otel.usage.input_tokens" not in again.attributes
    assert f"{again.links[0].context.trace_id:032x}" == first.trace_id


async def test_two_deliveries_at_once_run_once():
    agent = durable(JsonStore(), call("add", a=1, b=2), "3")
    both = await asyncio.gather(agent.run("go", **ONCE), agent.run("go", **ONCE))
    assert [result.text for result in both] == ["3", "3"]


@pytest.mark.parametrize("first", ["Hi.", overloaded()])
async def test_another_prompt_under_the_same_id_is_refused(first):
    agent = durable(JsonStore(), first)
    await asyncio.gather(agent.run("go", **ONCE), return_exceptions=True)
    with pytest.raises(ConfigurationError, match="another prompt"):
        await agent.run("stop", **ONCE)


def test_a_failed_sub_agent_goes_on_and_the_whole_run_is_counted_once(traces):
    spend = Usage(100, 10)
    script = [reply(call("add", a=1, b=2), usage=spend), overloaded(), reply("3", usage=spend)]
    clerk = scripted(*script, name="clerk", tools=[add], retries=0)
    script = [reply(call("clerk", prompt="x"), usage=spend), reply("Done.", usage=spend)]
    agent = durable(JsonStore(), *script, tools=[clerk.as_tool()])
    with pytest.raises(ProviderError) as raised:
        agent.run_sync("go", **ONCE)
    result = agent.run_sync("go", **ONCE)

    assert "add(" in told(raised.value.messages)[0]
    assert (told(result.messages), result.usage) == (["3"], Usage(400, 40))
    assert [message.role for message in result.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert len(traces.tool_calls("add")) == 1
    first, second = traces.all("invoke_agent support")
    assert second.links[0].context.span_id == first.context.span_id
    assert (raised.value.trace_id, raised.value.invocation_id) == (
        f"{first.context.trace_id:032x}",
        "r",
    )
    assert second.attributes["agent_otel.usage.input_tokens"] == 200


def test_a_budget_covers_all_attempts():
    asks = reply(call("add", a=1, b=1), usage=Usage(600, 0))
    agent = durable(JsonStore(), asks, overloaded(), asks, budget=Budget(tokens=1000))
    with pytest.raises(ProviderError):
        agent.run_sync("go", **ONCE)
    with pytest.raises(BudgetExceeded) as raised:
        agent.run_sync("go", **ONCE)
    assert (raised.value.spent.tokens, raised.value.spent.tool_calls) == (1200, 1)


def test_a_pause_is_given_again_until_it_is_decided_and_a_decision_may_come_twice(traces):
    script = [call("add", a=1, b=1), call("add", a=2, b=2), "Done."]
    agent = durable(JsonStore(), *script, tools=[tool(add, needs_approval=True)])
    paused = agent.run_sync("go", **ONCE)
    assert agent.run_sync("go", **ONCE) == paused

    for _ in "12":
        yes = {paused.pending_approvals[0].id: True}
        paused = agent.run_sync("go", decisions=yes, **ONCE)
        assert agent.run_sync(decisions=yes, **ONCE) == paused
    assert (paused.text, len(traces.tool_calls("add"))) == ("Done.", 2)
    with pytest.raises(AlreadyDecided):
        agent.run_sync(decisions=dict.fromkeys(yes, False), **ONCE)


async def died_in_a_tool(**options):
    """The store as a process leaves it that dies in the first of two calls."""
    store, left, keys = JsonStore(), [], []

    async def pay(run: RunContext) -> str:
        left.append(store.copy())
        keys.append(run.idempotency_key)
        return "paid"

    tools = [tool(pay, sequential=True, **options), add]
    await durable(store, [call("pay"), call("add", a=1, b=1)], "Done.", tools=tools).run(
        "go", **ONCE
    )
    return left[0], tools, keys


@pytest.mark.parametrize("idempotent", [False, True])
async def test_after_a_crash_only_an_idempotent_call_runs_again(idempotent):
    store, tools, keys = await died_in_a_tool(idempotent=idempotent)
    pay, added = told((await durable(store, "Done.", tools=tools).run("go", **ONCE)).messages)

    assert added == "2" and (pay == "paid" if idempotent else "unknown" in pay)
    assert keys == keys[:1] * (1 + idempotent)


async def test_an_attempt_links_to_one_that_died_in_its_first_request(traces):
    store, left = JsonStore(), []
    await durable(store, lambda request: left.append(store.copy()) or "Lost.").run("go", **ONCE)
    result = await durable(left[0], "Hi.").run("go", **ONCE)

    first, second = traces.all("invoke_agent support")
    assert [link.context.span_id for link in second.links] == [first.context.span_id]
    assert left[0].texts() == [message.text for message in result.messages] == ["go", "Hi."]


def is_partial(spans):
    """Whether the last attempt's span says that a request may be missing."""
    *_, own = (span for span in spans if span.name == "invoke_agent support")
    return own.attributes.get("agent_otel.usage.partial", False)


@pytest.mark.parametrize("handoff", [False, True])
async def test_a_death_in_any_request_and_in_no_tool_makes_the_total_partial(traces, handoff):
    """Each request and each tool notes what a kill would leave, in each attempt that follows."""
    deaths = []

    def note(in_request):
        deaths.append((store.copy(), traces.spans[begun:], in_request))

    def answering(name, *calls):
        def answer(request):
            note(in_request=True)
            done = len(told(request.messages))
            return reply(calls[done] if done < len(calls) else "Done.", usage=Usage(100, 10))

        return Agent(ScriptedModel(answer), name=name, tools=[pay])

    async def pay() -> str:
        note(in_request=False)
        return "paid"

    clerk = answering("clerk", call("pay")).as_tool(handoff=handoff)
    support = answering("support", call("pay"), call("clerk", prompt="x"))

    async def attempt(left):
        nonlocal store, begun
        store, begun = left, len(traces.spans)
        deaths.clear()
        agent = support.replace(tools=[pay, clerk], conversation_store=store)
        assert (await agent.run("go", **ONCE)).usage.input_tokens
        return list(deaths), traces.spans[begun:]

    store = begun = None
    for left, before, first in (await attempt(JsonStore()))[0]:
        later, spans = await attempt(left)
        [run] = read_runs(traces_of(map(from_sdk, before + spans)))
        assert is_partial(spans) == first == (run.totals.input_tokens.total is None)
        for left_again, _, second in later:
            assert is_partial((await attempt(left_again))[1]) == (first or second)


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_death_in_a_hand_written_sub_agent_is_partial_too(traces, in_thread, nested):
    store, left, loop = JsonStore(), [], asyncio.get_running_loop()

    async def answer(request):
        for _ in range(10):  # From a thread, the save is only under way.
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop))
        left.append(store.copy())
        return "Found."

    inner = Agent(ScriptedModel(answer), name="inner")

    async def awaited() -> str:
        return (await inner.run("x")).text

    def blocking() -> str:
        return inner.run_sync("x").text

    async def pay() -> None:
        left.append(store.copy())

    look = tool(blocking if in_thread else awaited, name="look")
    if nested:
        script = [call("look"), "Found.", "Found."]
        look = Agent(ScriptedModel(script), name="look", tools=[look]).as_tool()
    asked, tools = call("look", **({"prompt": "x"} if nested else {})), [look, pay]
    await durable(store, asked, call("pay"), "Done.", tools=tools).run("go", **ONCE)
    for saved, partial in zip([*left, store], [True, False, False], strict=True):
        await durable(saved, "Done.", tools=tools).run("go", **ONCE)
        assert is_partial(traces.spans) == partial


async def test_a_death_in_a_tools_own_loop_is_partial_too(traces):
    store, left = JsonStore(), []

    async def look() -> str:
        with RunContext.start("inner") as run, run.chat("openai", "gpt-4.1") as chat:
            for _ in range(10):  # The request.
                await asyncio.sleep(0)
            left.append(store.copy())
            chat.record(text="Found.", usage=Usage(100, 10))
        return "Found."

    await durable(store, call("look"), "Done.", tools=[look]).run("go", **ONCE)
    await durable(left[0], "Done.", tools=[look]).run("go", **ONCE)
    assert is_partial(traces.spans)


async def test_a_death_in_a_request_that_middleware_makes_after_a_tool_raised_is_partial(traces):
    store, left = JsonStore(), []

    class Again(Middleware):
        async def around_run(self, run, prompt, call_next):
            try:
                return await call_next(prompt)
            except ValueError:
                return await call_next(prompt)

    async def look() -> str:
        raise ValueError

    script = [call("look"), lambda request: left.append(store.copy()) or "Lost."]
    await durable(store, *script, tools=[look], middleware=[Again()]).run("go", **ONCE)
    await durable(left[0], "Done.", tools=[look]).run("go", **ONCE)
    assert is_partial(traces.spans)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("overtaken", [False, True])
async def test_a_failure_is_told_from_a_death(traces, steps, dies, overtaken):
    store, left = JsonStore(), []

    def fail(request):
        left.append(store.copy())
        raise overloaded()

    with pytest.raises(ProviderError):
        await durable(store, *[call("add", a=1, b=1)] * steps, fail).run("go", **ONCE)
    agent = durable(left[0] if dies else store, "Hello.", "Done.")
    if overtaken:
        await agent.run("Anyone?", conversation_id="c")
    await agent.run("go", **ONCE)
    assert is_partial(traces.spans) == dies


async def test_a_failure_is_no_death_when_a_fallback_agent_fails_too(traces):
    store = JsonStore()

    class Fallback(Middleware):
        async def around_run(self, run, prompt, call_next):
            try:
                return await call_next(prompt)
            except ProviderError:
                return await durable(store, overloaded()).run(prompt, conversation_id="c")

    failing = durable(store, call("add", a=1, b=1), overloaded(), middleware=[Fallback()])
    with pytest.raises(ProviderError):
        await failing.run("go", **ONCE)
    await durable(store, "Done.").run("go", **ONCE)
    assert not is_partial(traces.spans)


async def test_a_pause_is_no_death_but_the_request_after_a_denial_may_be_one(traces):
    store, left = JsonStore(), []
    script = [call("add", a=1, b=1), lambda request: left.append(store.copy()) or "Lost."]
    tools = [tool(add, needs_approval=True)]
    agent = durable(store, *script, tools=tools)
    no = {(await agent.run("go", **ONCE)).pending_approvals[0].id: False}
    await agent.run(decisions=no, **ONCE)
    assert not is_partial(traces.spans) and "partial" not in "".join(store.saves)
    await durable(left[0], "No.", tools=tools).run(decisions=no, **ONCE)
    assert is_partial(traces.spans)


async def test_whichever_spans_a_kill_loses_a_total_is_right_or_unknown(traces):
    """A run fails, goes on, and is delivered again. Each process may lose its last spans."""
    asks = reply(call("add", a=1, b=1), usage=Usage(100, 10))
    agent = durable(JsonStore(), asks, overloaded(), asks, reply("2", usage=Usage(200, 10)))
    exports = []
    for _ in range(3):
        await asyncio.gather(agent.run("go", **ONCE), return_exceptions=True)
        exports.append(traces.spans[sum(map(len, exports)) :])

    def total(*sizes):
        spans = [span for export, n in zip(exports, sizes, strict=True) for span in export[:n]]
        [run] = read_runs(traces_of(map(from_sdk, spans)))
        return run.totals.input_tokens.total

    first, second, _ = map(len, exports)
    for sizes in itertools.product(range(first + 1), range(second + 1), range(2)):
        if any(sizes[1:]):
            assert total(*sizes) in (400, None), sizes
    assert total(first, second, 1) == total(1, second, 0) == total(1, second - 1, 1) == 400
    assert total(first - 1, 0, 0) is None


@pytest.mark.parametrize("parents_spans_left", [False, True])
async def test_a_sub_agent_whose_process_died_is_no_run_of_its_own(traces, parents_spans_left):
    clerk = scripted(call("add", a=1, b=2), overloaded(), "3", name="clerk", tools=[add], retries=0)
    agent = durable(JsonStore(), call("clerk", prompt="x"), "Done.", tools=[clerk.as_tool()])
    await asyncio.gather(agent.run("go", **ONCE), return_exceptions=True)
    ended = [span for span in traces.spans if span.status.is_ok]
    before = len(traces.spans)
    await agent.run("go", **ONCE)

    left = [s for s in ended if parents_spans_left or s.attributes["gen_ai.agent.name"] == "clerk"]
    [run] = read_runs(traces_of(map(from_sdk, [*left, *traces.spans[before:]])))
    [sub_run] = run.sub_runs
    assert (len(sub_run.attempts), sub_run.status, len(sub_run.model_calls)) == (2, "ok", 2)


async def test_an_attempt_that_never_had_its_turn_is_part_of_its_run(traces):
    store = SQLStore("sqlite://", wait=0)
    agent = durable(store, "Hi.")
    async with store.open("c"):
        with pytest.raises(ConversationBusy):
            await agent.run("go", **ONCE)
    await agent.run("go", **ONCE)
    [run] = read_runs(traces_of(map(from_sdk, traces.spans)))
    assert (len(run.attempts), run.status) == (2, "ok")


def test_a_late_delivery_that_is_refused_does_not_make_its_run_a_failed_one(traces):
    script = [call("add", a=1, b=1), "Done."]
    agent = durable(JsonStore(), *script, tools=[tool(add, needs_approval=True)])
    [waiting] = agent.run_sync("go", **ONCE).pending_approvals
    agent.run_sync(conversation_id=ONCE["conversation_id"], decisions={waiting.id: True})
    with pytest.raises(AlreadyDecided):
        agent.run_sync("go", **ONCE)
    paused, _ = read_runs(traces_of(map(from_sdk, traces.spans)))
    assert (paused.status, len(paused.attempts)) == ("ok", 2)


def test_a_run_that_cannot_be_resumed_is_a_failed_one(traces):
    agent = durable(JsonStore(), call("add", a=1, b=1), tools=[tool(add, needs_approval=True)])
    [waiting] = agent.run_sync("go", **ONCE).pending_approvals
    with pytest.raises(ConfigurationError):
        agent.replace(tools=[]).run_sync(decisions={waiting.id: True}, **ONCE)
    [run] = read_runs(traces_of(map(from_sdk, traces.spans)))
    assert (run.status, len(run.attempts)) == ("error", 2)


def test_a_resumed_run_that_loses_its_conversation_midway_is_a_failed_one(traces):
    class Taken(JsonStore):
        async def append(self, messages):
            if self.is_taken:
                raise ConversationBusy("Another run took it.")
            await super().append(messages)

    store = Taken()
    store.is_taken = False
    agent = durable(store, call("add", a=1, b=1), tools=[tool(add, needs_approval=True)])
    [waiting] = agent.run_sync("go", **ONCE).pending_approvals

    def add_and_lose(a: int, b: int) -> int:
        store.is_taken = True
        return a + b

    agent = agent.replace(tools=[tool(add_and_lose, name="add", needs_approval=True)])
    with pytest.raises(ConversationBusy):
        agent.run_sync(decisions={waiting.id: True}, **ONCE)
    [run] = read_runs(traces_of(map(from_sdk, traces.spans)))
    assert (run.status, len(run.attempts)) == ("error", 2)


async def test_a_deploy_that_dropped_a_tool_names_it_and_loses_nothing():
    store, tools, _ = await died_in_a_tool()
    before = list(store.saves)
    with pytest.raises(ConfigurationError, match="'add'"):
        await durable(store, tools=tools[:1]).run("go", **ONCE)
    assert store.saves == before
    assert (await durable(store, "Done.", tools=tools[1:]).run("go", **ONCE)).text == "Done."


async def test_a_run_that_another_overtook_is_still_finished_and_repeats_nothing():
    store, tools, keys = await died_in_a_tool()
    agent = durable(store, "Hello.", call("pay"), "Unsure.", tools=tools)
    await agent.run("Anyone?", conversation_id="c")
    assert (await agent.run("go", **ONCE)).text == "Unsure."
    assert store.texts() == ["go", "Anyone?", "Hello.", "Unsure."] and len(keys) == 1


async def test_a_store_that_hangs_outlasts_no_budget():
    class Silent(JsonStore):
        async def append(self, messages):
            await asyncio.Event().wait()

    with pytest.raises(BudgetExceeded):
        async with asyncio.timeout(20):
            await durable(Silent(), "Hi.", budget=Budget(seconds=0.01)).run("go", **ONCE)


async def test_ten_times_the_steps_store_about_ten_times_the_bytes():
    async def stored(steps):
        store, script = JsonStore(), [call("add", a=n, b=1) for n in range(steps)]
        await durable(store, *script, "Done.", max_steps=999).run("go", **ONCE)
        return sum(map(len, store.saves))

    assert await stored(200) < 11 * await stored(20)


async def test_a_handoff_that_was_cancelled_as_it_streamed_goes_on(traces):
    async def interrupted(request):
        request.deltas.text("Half")
        task.cancel()
        await asyncio.Event().wait()

    async def read():
        return [event async for event in agent.stream("go", **ONCE)]

    billing = scripted(call("add", a=1, b=1), interrupted, "Whole.", name="billing", tools=[add])
    agent = durable(JsonStore(), call("billing"), tools=[billing.as_tool(handoff=True)])
    await asyncio.wait([task := asyncio.create_task(read())])
    assert (await agent.run("go", **ONCE)).text == "Whole." and len(traces.tool_calls("add")) == 1
