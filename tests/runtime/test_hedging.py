"""Several requests for one answer: each has its own span, and the stream stays true."""

import asyncio

import attrs
import pytest

from agent_otel import (
    Failover,
    InvokingTool,
    Middleware,
    ProviderError,
    ReasoningDelta,
    StartingStep,
    TextDelta,
    TextRetracted,
    ToolCallDelta,
    Toolset,
)
from agent_otel.testing import call

from .support import add, hang, results, scripted


async def test_a_request_that_middleware_left_going_adds_no_text_to_a_validated_answer():
    answered, requests = asyncio.Event(), []

    async def late(request):
        await answered.wait()
        return "Late."

    class Hedge(Middleware):
        async def around_model(self, run, model, request, call_next):
            requests.extend(asyncio.create_task(call_next(request)) for _ in "12")
            return await requests[1]

    texts = []
    agent = scripted(late, "Quick.", validate=len, middleware=[Hedge()])
    async for event in agent.stream("go"):
        if isinstance(event, TextDelta):
            texts.append(event.text)
            answered.set()
            await requests[0]
    assert texts == ["Quick."]


@pytest.mark.parametrize("validate", [None, len])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("at", [ToolCallDelta, InvokingTool, StartingStep, TextDelta])
async def test_a_request_that_middleware_left_going_reaches_no_stream(at, fails, validate):
    go_on, requests = asyncio.Event(), []

    async def late(request):
        await go_on.wait()
        request.deltas.reasoning("Hmm.")
        request.deltas.tool_call("late", "add", "{")
        request.deltas.text("Late.")
        if fails:
            raise ProviderError("Overloaded.", status=529)
        return "Late."

    class Hedge(Middleware):
        async def around_model(self, run, model, request, call_next):
            if requests:
                return await call_next(request)
            requests.extend(asyncio.create_task(call_next(request)) for _ in "12")
            return await requests[1]

    async def last(request):
        await asyncio.sleep(0)  # The reader hears that the step has begun.
        return "Quick."

    script = [late, call("add", a=1, b=1), last, last]
    policy = Failover(restart_streams=True, max_wait=0)
    agent = scripted(*script, tools=[add], validate=validate, failover=policy, middleware=[Hedge()])
    seen = {}
    async for event in agent.stream("go"):
        if isinstance(event, ReasoningDelta | TextDelta | TextRetracted | ToolCallDelta):
            seen[type(event)] = seen.get(type(event), "") + event.text
        if seen and isinstance(event, at):
            go_on.set()
            await requests[0]
    assert go_on.is_set()
    assert seen == {ToolCallDelta: '{"a":1,"b":1}', TextDelta: "Quick."}


@pytest.mark.parametrize("thinks", [False, True])
async def test_a_cancelled_requests_span_has_nothing_of_the_one_that_won(traces, thinks):
    class Race(Middleware):
        async def around_model(self, run, model, request, call_next):
            slow, quick = (asyncio.create_task(call_next(request)) for _ in "12")
            await quick
            slow.cancel()
            await asyncio.wait([slow])
            return quick.result()

    async def first(request):
        request.deltas.reasoning("Hmm." if thinks else "")
        await hang()

    agent = scripted(first, "Quick.", middleware=[Race()])
    async for _ in agent.stream("go", capture_content=True):
        pass
    won, lost = (span.attributes for span in traces.spans if span.name == "chat m")
    assert "gen_ai.output.messages" in won.keys() - lost.keys()
    assert ("gen_ai.response.time_to_first_chunk" in lost) == thinks


async def half(request):
    request.deltas.text("Do not ")
    await hang()


async def test_a_stopped_request_in_a_task_of_its_own_has_its_text_in_its_span(traces):
    class InTask(Middleware):
        async def around_model(self, run, model, request, call_next):
            task = asyncio.create_task(call_next(request))
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()

    async with scripted(half, middleware=[InTask()]).stream("go", capture_content=True) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                events.stop()
    assert "Do not " in traces.one("chat m").attributes["gen_ai.output.messages"]


async def test_middleware_that_keeps_the_deltas_adds_nothing_to_a_validated_answer():
    kept = []

    class Keep(Middleware):
        async def around_model(self, run, model, request, call_next):
            kept.append(request.deltas)
            return await call_next(request)

    text = ""
    async for event in scripted("Quick.", validate=len, middleware=[Keep()]).stream("go"):
        if isinstance(event, TextDelta) and (text := text + event.text) == "Quick.":
            kept[0].text("Unchecked.")
    assert text == "Quick."


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_second_request_retracts_the_firsts_text_only_if_that_was_given_up(cancel):
    class Again(Middleware):
        async def around_model(self, run, model, request, call_next):
            first = asyncio.create_task(call_next(request))
            await asyncio.sleep(0)
            if cancel:
                first.cancel()
            try:
                return await call_next(attrs.evolve(request, deltas=None))
            finally:
                first.cancel()

    agent = scripted(half, "Do not delete it.", middleware=[Again()])
    retracted = [e.text async for e in agent.stream("go") if isinstance(e, TextRetracted)]
    assert retracted == (["Do not "] if cancel else [])


@pytest.mark.parametrize("chosen_has_tools", [False, True])
def test_an_answer_may_call_the_tools_of_its_own_request(run, chosen_has_tools):
    class FirstOfTwo(Middleware):
        async def around_model(self, run, model, request, call_next):
            both = [attrs.evolve(request, tools=Toolset()), request]
            chosen = await call_next(both.pop(chosen_has_tools))
            await call_next(both.pop())
            return chosen

    script = [call("add", a=1, b=1), "No.", "Done.", "No."]
    result = run(scripted(*script, tools=[add], middleware=[FirstOfTwo()]), "go")
    assert [each.is_error for each in results(result.messages)] == [not chosen_has_tools]


async def test_a_stopped_requests_span_has_no_text_of_a_try_that_failed(traces):
    async def failing(request):
        request.deltas.text("Lost.")
        raise ProviderError("Overloaded.", status=529)

    agent = scripted(failing, half, failover=Failover(restart_streams=True, max_wait=0))
    async with agent.stream("go", capture_content=True) as events:
        async for event in events:
            if isinstance(event, TextDelta) and event.text == "Do not ":
                events.stop()
    assert '"content":"Do not "' in traces.one("chat m").attributes["gen_ai.output.messages"]
