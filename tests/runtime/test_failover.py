import asyncio

import pytest

from agent_otel import (
    Agent,
    AgentFailed,
    AgentFailedOver,
    AllModelsFailed,
    Failover,
    ProviderError,
    TextDelta,
    TextRetracted,
    Usage,
)
from agent_otel.testing import ScriptedModel, call, reply

from .support import QUICK, add, hang, kinds, of, overloaded, scripted


def chain(*scripts, **options):
    models = [
        ScriptedModel(script, model=name) for name, script in zip("abc", scripts, strict=False)
    ]
    return Agent(models, name="support", **{"failover": QUICK, **options}), models


def down(request):
    return overloaded()


def test_failover_repeats_the_request_and_never_the_tool(run, traces):
    agent, (_, b) = chain(
        [call("add", a=1, b=2), overloaded()], [call("add", a=3, b=4), "Done."], tools=[add]
    )
    result = run(agent, "go")

    assert (result.text, result.model) == ("Done.", "b")
    assert traces.tool_calls("add") == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert len(b.requests[0].messages) == 3
    traces.assert_tree("""
        invoke_agent support
          step
            chat a
            execute_tool add
          step
            chat a ERROR
            chat b
            execute_tool add
          step
            chat b
    """)
    step = traces.events[5:10]
    assert kinds(step) == [
        "StartingStep",
        "StepFailed",
        "AgentFailedOver",
        "StartingStep",
        "StepCompleted",
    ]
    assert {getattr(event, "step_number", 1) for event in step} == {1}
    attributes = traces.one("invoke_agent support").attributes
    assert attributes["agent_otel.failover.count"] == 1
    assert "gen_ai.request.model" not in attributes


def test_the_first_model_gets_another_turn_when_the_second_fails_later():
    agent, _ = chain([overloaded(), "Back."], [call("add", a=1, b=1), overloaded()], tools=[add])
    assert agent.run_sync("go").model == "a"


def test_only_the_last_model_is_retried_and_a_spent_chain_names_each_error(run, traces):
    agent, models = chain(down, down, down)
    with pytest.raises(AllModelsFailed) as raised:
        run(agent, "go")

    assert [len(model.requests) for model in models] == [1, 1, 3]
    assert [error.model for error in raised.value.errors] == ["a", "b", "c"]
    assert "scripted:b 529" in str(raised.value)
    assert [event.model for event in of(traces.events, AgentFailedOver)] == ["a", "b"]
    assert len(of(traces.events, AgentFailed)) == 1
    traces.assert_tree("""
        invoke_agent support ERROR
          step ERROR
            chat a ERROR
            chat b ERROR
            chat c ERROR
              retry ERROR
              retry ERROR
    """)


def test_a_retry_that_works_fails_nothing_but_its_own_span(traces):
    billed = overloaded(billed=Usage(7, 0), request_id="req_1", code="overloaded_error")
    result = scripted(billed, reply("Hi.", usage=Usage(10, 2)), failover=QUICK).run_sync("go")

    assert result.usage == Usage(17, 2)
    traces.assert_tree("invoke_agent support\n  step\n    chat m\n      retry ERROR")
    retry = traces.one("retry")
    assert retry.attributes["error.type"] == "overloaded_error"
    assert retry.events[0].attributes["http.response.status_code"] == 529
    assert retry.events[0].attributes["agent_otel.provider.request_id"] == "req_1"


@pytest.mark.parametrize(
    ("error", "requests"),
    [
        (overloaded(), 3),
        (overloaded(status=400), 1),
        (overloaded(status=429, code="insufficient_quota"), 1),
        (overloaded(headers={"retry-after": "3600"}), 1),
    ],
)
def test_a_chain_of_one_raises_its_own_error(error, requests):
    agent, [model] = chain(lambda request: error)
    with pytest.raises(ProviderError) as raised:
        agent.run_sync("go")
    assert raised.value is error and len(model.requests) == requests


def test_waits_follow_retry_after_or_else_double_with_jitter(traces):
    script = [overloaded(), overloaded(), overloaded(headers={"retry-after-ms": "3"}), "Hi."]
    scripted(*script, retries=3, failover=Failover(backoff=0.004)).run_sync("go")

    first, second, asked = (
        s.attributes["agent_otel.retry.wait_seconds"] for s in traces.all("retry")
    )
    assert 0.002 <= first <= 0.004 <= second <= 0.008
    assert asked == 0.003


def test_an_ordinary_400_fails_over_only_by_the_users_rule():
    with pytest.raises(ProviderError):
        chain([overloaded(status=400)], ["unreached"])[0].run_sync("go")

    rule = Failover(classify=lambda error: "failover" if error.status == 400 else None)
    agent, _ = chain([overloaded(status=400)], [overloaded()], ["Hi."], failover=rule)
    assert agent.run_sync("go").model == "c"


def test_text_that_was_streamed_is_never_spliced():
    agent, (_, b) = chain([reply("Half an", overloaded())], ["unreached"])
    with pytest.raises(ProviderError, match="Overloaded"):
        list(agent.stream_sync("go"))
    assert not b.requests


@pytest.mark.parametrize("models", [1, 2])
def test_a_restarted_stream_takes_its_text_back_first(models):
    script = [reply("Half an", overloaded()), "A whole answer."]
    scripts = [script] if models == 1 else [[entry] for entry in script]
    agent, _ = chain(*scripts, failover=Failover(restart_streams=True, backoff=0))

    shown = ""
    for event in agent.stream_sync("go"):
        if isinstance(event, TextDelta):
            shown += event.text
        elif isinstance(event, TextRetracted):
            assert shown == event.text == "Half an"
            shown = ""
    assert shown == "A whole answer."


def test_a_model_that_keeps_failing_is_skipped_and_the_trace_says_so(traces):
    agent, (a, _) = chain(down, lambda request: "Hi.")
    for _ in range(20):
        agent.run_sync("go")

    assert len(a.requests) == 5
    last = traces.all("invoke_agent support")[-1].attributes
    assert (last["agent_otel.failover.skipped"], last["agent_otel.failover.count"]) == (
        ("scripted:a",),
        0,
    )
    states = {
        p.attributes["gen_ai.request.model"]: p.value
        for p in traces.points("agent_otel.breaker.state")
    }
    assert states == {"a": 1, "b": 0}


async def test_one_run_probes_after_the_cooldown_even_if_an_earlier_probe_was_cancelled():
    probing, recover = asyncio.Event(), asyncio.Event()

    async def probe(request):
        probing.set()
        await recover.wait()
        return "Back."

    script = [overloaded(), hang, probe, "Back."]
    agent, (a, _) = chain(
        script, lambda request: "Hi.", failover=Failover(failure_threshold=1, cooldown=0)
    )
    await agent.run("go")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(agent.run("go"), 0.01)
    prober = asyncio.create_task(agent.run("go"))
    await probing.wait()

    others = await asyncio.gather(*(agent.run("go") for _ in range(10)))
    assert {result.model for result in others} == {"b"} and len(a.requests) == 3
    recover.set()
    assert (await prober).model == (await agent.run("go")).model == "a"


def test_the_request_is_still_tried_when_every_model_is_cooling_down():
    agent, _ = chain(down, [overloaded(), "Hi."], retries=0, failover=Failover(failure_threshold=1))
    with pytest.raises(AllModelsFailed):
        agent.run_sync("go")
    assert agent.run_sync("go").text == "Hi."


def test_an_error_that_ends_the_chain_early_names_those_before_it():
    with pytest.raises(ProviderError, match="Before it, scripted:a 529") as raised:
        chain([overloaded()], [overloaded(status=400)], ["unreached"])[0].run_sync("go")
    assert raised.value.status == 400
