import attrs

from agent_otel import Agent, Message, Middleware, ModelResponse, TextDelta
from agent_otel.testing import ScriptedModel, call

from .support import of, overloaded, scripted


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
