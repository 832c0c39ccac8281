import contextlib

import attrs
import pytest

from agent_otel import (
    Agent,
    ConfigurationError,
    Message,
    Middleware,
    ModelResponse,
    ProviderError,
    TextDelta,
    TextRetracted,
)
from agent_otel.sql import SQLStore
from agent_otel.testing import ScriptedModel, call

from .support import add, of, overloaded, results, scripted


class Noting(Middleware):
    def __init__(self, name, log):
        self.name, self.log = name, log

    async def around_run(self, run, prompt, call_next):
        self.log.append((self.name, run.invocation_id, run.parent_invocation_id))
        result = await call_next(f"{prompt} {self.name}")
        return attrs.evolve(result, text=f"{result.text} {self.name}")

    async def around_model(self, run, model, request, call_next):
        self.log.append((self.name, model.model))
        return await call_next(attrs.evolve(request, instructions=self.name))


def test_middleware_wraps_the_run_and_each_model_tried_outermost_first(run, traces):
    log, b = [], ScriptedModel(["Hi"], model="b")
    layers = [Noting("outer", log), Noting("inner", log)]
    agent = Agent([ScriptedModel([overloaded()], model="a"), b], name="a", middleware=layers)
    result = run(agent, "go", invocation_id="r1")

    assert log == [
        *[("outer", "r1", None), ("inner", "r1", None)],
        *[("outer", "a"), ("inner", "a"), ("outer", "b"), ("inner", "b")],
    ]
    assert (b.requests[0].messages[0].text, b.requests[0].instructions) == (
        "go outer inner",
        "inner",
    )
    assert result.text == traces.events[-1].result.text == "Hi inner outer"


def test_a_sub_agents_middleware_sees_its_parent():
    log = []
    child = scripted("Fine.", name="auditor", middleware=[Noting("m", log)])
    agent = scripted(call("auditor", prompt="x"), "Done.", tools=[child.as_tool()])
    assert agent.run_sync("go").invocation_id == log[0][2]


def test_an_answer_from_a_cache_is_streamed_and_claims_no_model_call(traces):
    class Cache(Middleware):
        async def around_model(self, run, model, request, call_next):
            return ModelResponse(Message.assistant("Cached."))

    events = list(scripted(middleware=[Cache()]).stream_sync("go"))
    assert [event.text for event in of(events, TextDelta)] == ["Cached."]
    traces.assert_tree("invoke_agent support\n  step")


def test_middleware_that_asks_again_splices_no_answers():
    class SecondThoughts(Middleware):
        async def around_model(self, run, model, request, call_next):
            await call_next(request)
            return await call_next(request)

    events = scripted("A", "B", middleware=[SecondThoughts()]).stream_sync("go")
    shown = [(type(event), event.text) for event in of(events, (TextDelta, TextRetracted))]
    assert shown == [(TextDelta, "A"), (TextRetracted, "A"), (TextDelta, "B")]


def test_calls_that_middleware_made_up_get_a_result_each():
    class Plan(Middleware):
        async def around_model(self, run, model, request, call_next):
            if len(request.messages) > 1:
                return await call_next(request)
            return ModelResponse(Message("assistant", [call("add", a=1, b=n) for n in (1, 2)]))

    result = scripted("Done.", tools=[add], middleware=[Plan()]).run_sync("go")
    assert [answer.content for answer in results(result.messages)] == ["2", "3"]


@pytest.mark.parametrize("method", ["around_run", "around_model"])
def test_middleware_that_returns_the_wrong_thing_is_named(traces, method):
    async def wrong(self, *arguments):
        return "Blocked."

    with pytest.raises(ConfigurationError, match="wrong returned str"):
        scripted(middleware=[type("Guard", (Middleware,), {method: wrong})()]).run_sync("go")
    assert not traces.open_spans


@pytest.mark.parametrize("stored", [False, True])
def test_middleware_that_retries_a_run_carries_on_and_asks_nothing_twice(stored):
    class Retry(Middleware):
        async def around_run(self, run, prompt, call_next):
            while True:
                with contextlib.suppress(ProviderError):
                    return await call_next(prompt)

    script = [overloaded(), call("add", a=1, b=1), overloaded(), "2"]
    store = SQLStore("sqlite://") if stored else None
    agent = scripted(
        *script, tools=[add], retries=0, middleware=[Retry()], conversation_store=store
    )
    messages = agent.run_sync("go", conversation_id="c").messages
    assert [message.role for message in messages] == ["user", "assistant", "tool", "assistant"]
