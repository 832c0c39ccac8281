import contextlib

import pytest

from agent_otel import Agent, Budget, BudgetExceeded, ConfigurationError, Price, RunContext, Usage
from agent_otel.testing import ScriptedModel, call, reply

from .support import add, hang, scripted


def spender(**options):
    answer = reply(call("add", a=1, b=1), usage=Usage(900, 100))
    model = ScriptedModel(lambda request: answer, price=Price(input=1000, output=1000))
    return Agent(model, name="spender", tools=[add], max_steps=50, **options)


@pytest.mark.parametrize(
    ("budget", "limit", "tokens", "calls"),
    [
        (Budget(tokens=2500), "tokens", 3000, 2),
        (Budget(cost_usd=1.5), "cost_usd", 2000, 1),
        (Budget(tool_calls=3), "tool_calls", 4000, 3),
    ],
)
def test_a_budget_stops_the_run_and_says_what_was_spent(run, traces, budget, limit, tokens, calls):
    with pytest.raises(BudgetExceeded) as raised:
        run(spender(budget=budget), "go")

    error = raised.value
    assert (error.limit, error.spent.tokens, error.spent.tool_calls) == (limit, tokens, calls)
    assert error.spent.cost_usd == tokens / 1000
    assert len(traces.tool_calls("add")) == calls
    assert error.messages[-1].role == "tool"
    assert traces.one("invoke_agent spender").attributes["agent_otel.budget.limit"] == limit


def test_a_reply_whose_calls_do_not_all_fit_runs_none(traces):
    with pytest.raises(BudgetExceeded):
        scripted([call("add", a=1, b=1)] * 3, tools=[add], budget=Budget(tool_calls=2)).run_sync(
            "go"
        )
    traces.assert_tool_not_called("add")


def own_loop():
    with RunContext.start("own") as run:
        for _ in range(50):
            with run.step(), run.chat("mine", "model") as chat:
                chat.record(usage=Usage(900, 100))


@pytest.mark.parametrize("child", [lambda: spender().run_sync("go"), own_loop])
def test_a_budget_covers_sub_agents_even_if_a_tool_swallows_the_error(child):
    def delegate() -> None:
        with contextlib.suppress(BudgetExceeded):
            child()

    script = [reply(call("delegate"), usage=Usage(5, 5)), "unreached"]
    with pytest.raises(BudgetExceeded) as raised:
        scripted(*script, tools=[delegate], budget=Budget(tokens=2500)).run_sync("go")
    assert raised.value.spent.tokens == 3010


def test_a_time_budget_interrupts_a_request(run):
    with pytest.raises(BudgetExceeded) as raised:
        run(scripted(hang, budget=Budget(seconds=0.01)), "go")
    assert raised.value.limit == "seconds"


def test_a_cost_budget_needs_a_price_for_every_model_before_anything_is_spent():
    priced = ScriptedModel(["Hi."], price=Price(1, 1))
    agent = Agent([priced, ScriptedModel([], model="backup")], name="a", budget=Budget(cost_usd=1))
    with pytest.raises(ConfigurationError, match="none is known for scripted:backup"):
        agent.run_sync("go")
    assert not priced.requests


def test_a_token_budget_is_not_silently_passed_by_a_model_that_reports_no_usage():
    with pytest.raises(ConfigurationError, match="no usage"):
        scripted(reply("Hi.", usage=Usage()), budget=Budget(tokens=10)).run_sync("go")


def test_one_unpriced_call_makes_the_total_unknown(traces):
    child = scripted("Fine.", name="auditor")
    model = ScriptedModel([call("auditor", prompt="x"), "Done."], model="paid", price=Price(1, 1))
    assert Agent(model, name="a", tools=[child.as_tool()]).run_sync("go").cost_usd is None
    assert "agent_otel.cost.total_usd" not in traces.one("invoke_agent a").attributes
    assert traces.all("chat paid")[0].attributes["agent_otel.cost.usd"] > 0


def test_a_refused_batch_stops_the_parent_even_if_a_tool_swallows_the_error():
    def delegate() -> None:
        with contextlib.suppress(BudgetExceeded):
            spender().run_sync("go")

    agent = scripted(call("delegate"), "unreached", tools=[delegate], budget=Budget(tool_calls=3))
    with pytest.raises(BudgetExceeded):
        agent.run_sync("go")
