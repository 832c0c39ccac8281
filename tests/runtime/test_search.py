import pytest

from agent_otel import Agent, ConfigurationError, ToolSearch, ToolsSearched
from agent_otel.core.messages import HostedCall, HostedResult
from agent_otel.testing import ScriptedModel, call, search

from .support import add, of, results, scripted


def issue_refund(order: int) -> str:
    """Give a customer their money back."""
    return "refunded"


def change_plan(plan: str) -> str:
    """Move a subscription to another plan."""
    return "changed"


def offered(model):
    return [[tool.name for tool in request.tools.loaded] for request in model.requests]


def test_a_hosted_search_adds_no_step_and_shows_under_its_chat(run, traces):
    script = [[search("refund", ["issue_refund"]), call("issue_refund", order=41)], "Done."]
    result = run(scripted(*script, tools=[ToolSearch([issue_refund, change_plan])]), "go")

    assert len(result.steps) == 2
    traces.assert_tree("""
        invoke_agent support
          step
            chat m
              tool_search
            execute_tool issue_refund
          step
            chat m
    """)
    [searched] = of(traces.events, ToolsSearched)
    assert (searched.mode, searched.query) == ("hosted", "refund")
    attributes = traces.one("tool_search").attributes
    assert attributes["agent_otel.tool_search.tools_found"] == ("issue_refund",)
    assert "agent_otel.tool_search.query" not in attributes
    assert traces.one("execute_tool issue_refund").attributes["agent_otel.tool.deferred"]


def test_a_failed_search_and_a_providers_own_tool_have_spans(traces):
    parts = [
        *(HostedCall("s", "tool_search", {"query": "x"}), HostedResult("s", "unavailable", ())),
        *(HostedCall("w", "web_search"), HostedResult("w")),
    ]
    scripted([*parts, "Sorry."], tools=[ToolSearch([issue_refund])]).run_sync("go")
    traces.assert_tree("""
        invoke_agent support
          step
            chat m
              tool_search ERROR
              execute_tool web_search
    """)
    assert traces.one("tool_search").attributes["error.type"] == "unavailable"


def test_found_tools_are_appended_in_order_and_stay_found_in_later_runs(traces):
    model = ScriptedModel([search("subscription"), search("money back"), "Found.", "Again."])
    agent = Agent(
        model, name="a", tools=[add, ToolSearch([issue_refund, change_plan], mode="local")]
    )
    agent.run_sync("again", history=agent.run_sync("go").messages)

    everything = ["add", "search_tools", "change_plan", "issue_refund"]
    assert offered(model) == [everything[:2], everything[:3], everything, everything]
    assert traces.all("tool_search")[0].parent.span_id == traces.all("step")[0].context.span_id


def test_search_steps_have_a_bounded_allowance_of_their_own():
    model = ScriptedModel(
        lambda request: "None." if request.tool_choice == "none" else search("zzz")
    )
    agent = Agent(model, name="a", tools=[ToolSearch([issue_refund], mode="local")], max_steps=2)
    result = agent.run_sync("go")

    assert (len(result.steps), result.stop_reason) == (7, "max_steps")
    assert "No tool matched" in results(result.messages)[0].content


def test_a_search_does_not_meet_a_forced_choice():
    model = ScriptedModel([search("money"), call("issue_refund", order=1), "Done."])
    tools = [ToolSearch([issue_refund], mode="local")]
    Agent(model, name="a", tools=tools, tool_choice="required").run_sync("go")
    assert [request.tool_choice for request in model.requests] == ["required", "required", None]


def test_a_forced_deferred_tool_is_sent_undeferred():
    model = ScriptedModel([call("change_plan", plan="pro"), "Done."])
    tools = [ToolSearch([issue_refund, change_plan])]
    Agent(model, name="a", tools=tools, tool_choice="change_plan").run_sync("go")
    assert offered(model)[0] == ["change_plan"]
    assert list(model.requests[0].tools.deferred) == ["issue_refund"]


@pytest.mark.parametrize("wrapped", [[], [issue_refund]])
def test_hosted_search_is_refused_at_once_for_any_model_that_lacks_it(wrapped):
    with pytest.raises(ConfigurationError, match=r'groq:llama.*mode="auto"'):
        Agent(["openai:gpt-5.4", "groq:llama"], name="a", tools=[ToolSearch(wrapped)])


def test_a_second_wrapper_is_refused():
    with pytest.raises(ConfigurationError, match="one ToolSearch"):
        scripted(tools=[ToolSearch([issue_refund]), ToolSearch([change_plan])])
