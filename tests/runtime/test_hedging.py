"""Middleware that has two requests going at once."""

import asyncio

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
)
from agent_otel.testing import call

from .support import add, hang, scripted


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


async def test_the_span_of_a_cancelled_request_has_nothing_of_the_one_that_won(traces):
    class Race(Middleware):
        async def around_model(self, run, model, request, call_next):
            slow, quick = (asyncio.create_task(call_next(request)) for _ in "12")
            await quick
            slow.cancel()
            await asyncio.wait([slow])
            return quick.result()

    async def silent(request):
        await hang()

    agent = scripted(silent, "Quick.", middleware=[Race()])
    async for _ in agent.stream("go", capture_content=True):
        pass
    won, lost = (span.attributes for span in traces.spans if span.name == "chat m")
    own = {"gen_ai.response.time_to_first_chunk", "gen_ai.output.messages"}
    assert own <= won.keys() and own.isdisjoint(lost)
