import contextvars
import gc
import inspect
import json
import pickle
import weakref

import pytest

from agent_otel import (
    Agent,
    AgentError,
    Attachment,
    Budget,
    ConfigurationError,
    Message,
    Middleware,
    ModelResponse,
    Settings,
    StartingStep,
    StepLimitReached,
    Tool,
    ToolCall,
    ToolInvoked,
    Usage,
    dump_messages,
    listen,
    load_messages,
    tool,
)
from agent_otel.core.messages import Text
from agent_otel.testing import ScriptedModel, call, reply

from .support import add, kinds, of, overloaded, results, scripted


def test_a_run_has_the_same_tree_and_events_through_every_interface(run, traces):
    result = run(scripted(call("add", a=1, b=2), "It is 3.", tools=[add]), "1 + 2?")

    assert (result.text, result.output, result.stop_reason) == ("It is 3.", "It is 3.", "completed")
    assert [step.finish_reason for step in result.steps] == ["tool_call", "stop"]
    assert result.steps[0].tool_calls[0].arguments == {"a": 1, "b": 2}
    assert [message.role for message in result.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert result.trace_id == f"{traces.one('invoke_agent support').context.trace_id:032x}"
    traces.assert_tree("""
        invoke_agent support
          step
            chat m
            execute_tool add
          step
            chat m
    """)
    assert kinds(traces.events) == [
        *("PromptingAgent", "StartingStep", "StepCompleted", "InvokingTool", "ToolInvoked"),
        *("StartingStep", "StepCompleted", "AgentPrompted"),
    ]
    ids = {span.attributes["agent_otel.invocation.id"] for span in traces.spans}
    assert ids == {event.invocation_id for event in traces.events} == {result.invocation_id}
    for event in traces.events:
        assert json.loads(json.dumps(event.to_dict()))["type"] == type(event).__name__


@pytest.mark.parametrize(("tools", "steps"), [(0, 5), (3, 5), (5, 8), (16, 24), (200, 25)])
def test_the_default_budget_follows_the_number_of_tools(tools, steps):
    assert scripted(tools=[tool(add, name=f"t{n}") for n in range(tools)]).max_steps == steps


def test_the_last_step_keeps_its_tools_and_asks_for_an_answer(run, traces):
    model = ScriptedModel([call("add", a=1, b=1), "Two, I think."])
    result = run(Agent(model, name="a", tools=[add], max_steps=2), "go")

    assert (result.text, result.stop_reason) == ("Two, I think.", "max_steps")
    assert [request.tool_choice for request in model.requests] == [None, "none"]
    assert [t.name for t in model.requests[1].tools.loaded] == ["add"]
    assert [s.attributes["agent_otel.step.final"] for s in traces.all("step")] == [False, True]


def test_a_call_on_the_last_step_raises_and_leaves_no_call_unanswered(run, traces):
    agent = scripted(call("add", a=1, b=1), call("add", a=2, b=2), tools=[add], max_steps=2)
    with pytest.raises(StepLimitReached) as raised:
        run(agent, "go")

    assert [result.is_error for result in results(raised.value.messages)] == [False, True]
    assert raised.value.usage.input_tokens > 0
    assert traces.tool_calls("add") == [{"a": 1, "b": 1}]


def test_an_agent_without_tools_completes_in_one_step():
    assert scripted("Hi.", max_steps=1).run_sync("Hello").stop_reason == "completed"


@pytest.mark.parametrize(
    ("choice", "sent"),
    [("required", ["required", None, None]), ("add", ["add", "add", None]), ("none", ["none"] * 3)],
)
def test_a_forced_choice_is_released_once_met(choice, sent):
    model = ScriptedModel([call("other", a=1, b=1), call("add", a=1, b=1), "Done."])
    Agent(model, name="a", tools=[add, tool(add, name="other")], tool_choice=choice).run_sync("go")
    assert [request.tool_choice for request in model.requests] == sent


@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_calls_in_a_cut_reply_never_run(traces, reason):
    cut = reply("Let me", call("add", a=1, b=1), finish_reason=reason)
    result = scripted(cut, tools=[add]).run_sync("go")

    assert (result.text, result.stop_reason) == ("Let me", reason)
    assert results(result.messages)[0].is_error
    traces.assert_tool_not_called("add")


def test_a_paused_turn_continues_inside_its_step(traces):
    first = reply("One, ", finish_reason="pause", usage=Usage(10, 1))
    model = ScriptedModel([first, reply("two.", usage=Usage(20, 2))])
    result = Agent(model, name="a").run_sync("Count")

    assert (result.text, len(result.steps), result.usage) == ("One, two.", 1, Usage(30, 3))
    assert model.requests[1].messages[-1].role == "assistant"
    assert traces.one("chat scripted").attributes["gen_ai.usage.input_tokens"] == 30


def test_a_turn_cannot_pause_for_ever():
    model = ScriptedModel(lambda request: reply("and ", finish_reason="pause"))
    with pytest.raises(StepLimitReached, match="paused"):
        Agent(model, name="a").run_sync("go")


def test_a_dumped_history_continues_a_conversation():
    first = scripted(call("add", a=1, b=2), "3", tools=[add]).run_sync("1 + 2?")
    history = load_messages(dump_messages(first.messages))
    model = ScriptedModel(["4"])
    second = Agent(model, name="a").run_sync("And one more?", history=history)

    assert history == first.messages == second.messages[:4]
    assert list(model.requests[0].messages) == second.messages[:5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[]", "list indices"),
        ('{"version": 99, "messages": []}', "version is 99"),
        ('{"version": 1, "messages": [{"role": "user", "parts": [{"type": "x"}]}]}', "'x'"),
    ],
)
def test_a_bad_dump_is_refused_with_its_cause(text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        load_messages(text)


def test_a_dump_saved_with_a_bom_loads():
    history = [Message.user("Привіт")]
    assert load_messages("\ufeff" + dump_messages(history) + "\r\n") == history


def test_a_history_that_ends_in_calls_gets_results_and_runs_nothing(traces):
    history = [Message.user("go"), Message("assistant", [ToolCall("c", "add", {"a": 1, "b": 1})])]
    result = scripted("Unsure.", tools=[add]).run_sync(history=history)

    assert "unknown" in results(result.messages)[0].content
    traces.assert_tool_not_called("add")


def test_calls_that_share_an_id_get_a_result_each():
    twins = [ToolCall("same", "add", {"a": n, "b": n}) for n in (1, 2)]
    result = scripted(twins, "Done.", tools=[add]).run_sync("go")

    answers = results(result.messages)
    assert [answer.content for answer in answers] == ["2", "4"]
    assert [answer.call_id for answer in answers] == [c.id for c in result.steps[0].tool_calls]
    assert answers[0].call_id != answers[1].call_id


def test_a_model_of_ones_own_needs_no_streaming(run):
    class Echo:
        provider, model, supports_tool_search = "mine", "echo", False

        async def complete(self, request):
            return ModelResponse(Message("assistant", [Text(request.messages[-1].text)]))

    result = run(Agent(Echo(), name="a"), "ping")
    assert (result.text, result.provider, result.model) == ("ping", "mine", "echo")
    assert (result.usage.input_tokens, result.cost_usd) == (None, None)


def test_starting_step_has_a_snapshot_and_the_resolved_options(traces):
    settings = Settings(temperature=0, max_tokens=50)
    agent = scripted(call("add", a=1, b=1), "2", tools=[add], tool_choice="add", settings=settings)
    agent.run_sync("go")

    first, second = of(traces.events, StartingStep)
    assert (len(first.messages), len(second.messages)) == (1, 3)
    assert first.options == {"tool_choice": "add", "temperature": 0, "max_tokens": 50}
    assert traces.all("chat m")[0].attributes["gen_ai.request.max_tokens"] == 50


def test_a_listener_hears_each_event_once_however_it_was_given():
    heard = []
    undo = listen(heard.append)
    scripted("Hi.", listeners=[heard.append]).run_sync("go")
    undo()
    scripted("Hi.").run_sync("go")
    assert kinds(heard) == ["PromptingAgent", "StartingStep", "StepCompleted", "AgentPrompted"]


def test_a_listener_that_raises_is_logged_without_its_message(caplog):
    def broken(event):
        raise ValueError("card 4111")

    agent = scripted(call("add", a=1, b=1), "2", tools=[add], listeners=[broken])
    assert results(agent.run_sync("go").messages)[0].content == "2"
    assert "ValueError" in caplog.text
    assert "card 4111" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add, add]}, "Two tools are named 'add'"),
        ({"tools": [add], "max_steps": 1}, "max_steps=1"),
        ({"tools": add}, "takes a list"),
        ({"tools": [add], "tool_choice": "sub"}, "names no tool"),
        ({"tool_choice": "required"}, "no tools"),
        ({"listeners": [Tool("t", "", {}, print).requires_approval]}, "async"),
        ({"name": ""}, "name"),
        ({"retries": -1}, "retries"),
        ({"capture_content": "false"}, "True, False or None"),
        ({"settings": {"temperature": 0}}, "Settings"),
        ({"tools": None}, "takes a list"),
        ({"middleware": Middleware()}, "takes a list"),
        ({"redact": "card"}, "Callable"),
        ({"conversation_store": "sqlite://"}, "SQLStore"),
    ],
)
def test_bad_configuration_is_refused_when_the_agent_is_built(options, message):
    with pytest.raises(ConfigurationError, match=message):
        scripted(**options)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (None, {}, "nothing to answer"),
        (41, {}, "not int"),
        ("go", {"history": [{"role": "user"}]}, "takes Messages"),
        ([], {}, "empty list"),
        ("go", {"history": [Message("user", "Hello")]}, "takes Messages"),
        ("go", {"history": [Message("system", [Text("Be brief.")])]}, "instructions="),
        ("go", {"attributes": ["a"]}, "must be a dict"),
    ],
)
def test_bad_arguments_to_a_run_are_refused(run, prompt, options, message):
    with pytest.raises(ConfigurationError, match=message):
        run(scripted("Hi."), prompt, **options)


def test_an_agent_is_immutable():
    with pytest.raises(AttributeError):
        scripted().name = "other"


def test_an_attachment_refuses_text_for_data():
    with pytest.raises(ConfigurationError, match="bytes"):
        Attachment("image/png", "iVBORw0KGgo=")


@pytest.mark.parametrize("method", ["run", "run_sync", "stream", "stream_sync"])
def test_every_interface_shows_its_keywords_and_their_defaults(method):
    parameters = inspect.signature(getattr(scripted(), method)).parameters
    assert ", ".join(f"{name}={p.default}" for name, p in parameters.items()) == (
        "prompt=None, history=(), conversation_id=None, invocation_id=None, attributes=None, "
        "deps=None, decisions=None, origin=None, capture_content=None"
    ) + (", sub_agents=False" if "stream" in method else "")
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    defaults.pop("sub_agents", None)
    assert scripted("Hi.").run_sync(**{**defaults, "prompt": "go"}).text == "Hi."


@pytest.mark.parametrize(
    "build",
    [
        lambda: Agent([ScriptedModel([overloaded()]) for _ in "ab"], name="a", retries=0),
        lambda: scripted("Hi.", budget=Budget(tokens=1)),
        lambda: scripted(*["no"] * 3, output_type=int),
    ],
)
def test_an_error_crosses_processes_whole(build):
    with pytest.raises(AgentError) as raised:
        build().run_sync("go")
    error, copy = raised.value, pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy), repr(vars(copy))) == (type(error), str(error), repr(vars(error)))


def test_an_event_is_json_whatever_the_tool_returned(traces):
    def ring() -> list:
        items = ["a"]
        items.append(items)
        return items

    scripted(call("ring"), "Done.", tools=[ring]).run_sync("go")
    assert of(traces.events, ToolInvoked)[0].to_dict()["result"] == "['a', [...]]"


async def test_a_connection_that_outlives_a_run_does_not_keep_it_in_memory():
    """asyncio gives each connection a copy of the context that opened it."""
    connections, deps = [], set()
    alive = weakref.ref(deps)
    agent = scripted(lambda request: connections.append(contextvars.copy_context()) or "Hi.")
    await agent.run("go", deps=deps)
    del deps
    gc.collect()
    assert connections and alive() is None
