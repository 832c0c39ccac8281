import asyncio
import contextvars
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

from agent_otel import (
    Agent,
    AgentFailedOver,
    BudgetExceeded,
    PromptingAgent,
    ProviderError,
    RunContext,
    TextDelta,
    Usage,
    tool,
)
from agent_otel.testing import ScriptedModel, call, reply

from .support import hang, kinds, of, overloaded, scripted


def awaited(child):
    async def audit(prompt: str) -> str:
        return (await child.run(prompt)).text

    return audit


def from_a_sync_tool(child):
    def audit(prompt: str) -> str:
        return child.run_sync(prompt).text

    return audit


def blocking_the_loop(child):
    async def audit(prompt: str) -> str:
        return child.run_sync(prompt).text

    return audit


def streamed_in_a_sync_tool(child):
    def audit(prompt: str) -> str:
        return "".join(event.text for event in of(child.stream_sync(prompt), TextDelta))

    return audit


def in_the_users_pool(child):
    def audit(prompt: str) -> str:
        with ThreadPoolExecutor() as pool:
            return pool.submit(contextvars.copy_context().run, child.run_sync, prompt).result().text

    return audit


WAYS = [
    lambda child: child.as_tool(name="audit"),
    *(awaited, from_a_sync_tool, blocking_the_loop, streamed_in_a_sync_tool, in_the_users_pool),
]


@pytest.mark.parametrize("delegate", WAYS)
def test_an_agent_that_runs_in_a_tool_is_its_sub_agent(run, traces, delegate):
    heard = []
    child = scripted(reply("Fine.", usage=Usage(5, 1)), name="auditor")
    script = [
        reply(call("audit", prompt="Check"), usage=Usage(100, 10)),
        reply("Ok", usage=Usage(150, 20)),
    ]
    parent = scripted(*script, tools=[delegate(child)], listeners=[heard.append])
    result = run(parent, "go", conversation_id="c1", attributes={"tenant": "acme"})

    traces.assert_tree("""
        invoke_agent support
          step
            chat m
            execute_tool audit
              invoke_agent auditor
                step
                  chat m
          step
            chat m
    """)
    sub, audit = traces.one("invoke_agent auditor"), traces.one("execute_tool audit")
    assert sub.attributes["agent_otel.parent.invocation.id"] == result.invocation_id
    assert (
        sub.attributes["agent_otel.parent.tool_invocation.id"]
        == audit.attributes["agent_otel.tool_invocation.id"]
        == of(heard, PromptingAgent)[1].parent_tool_invocation_id
    )
    assert audit.attributes["gen_ai.transfer.target.name"] == "auditor"
    assert result.usage == Usage(255, 31)
    assert sum(s.attributes.get("gen_ai.usage.input_tokens", 0) for s in traces.spans) == 255
    assert traces.one("invoke_agent support").attributes["agent_otel.usage.input_tokens"] == 255
    for span in traces.spans:
        assert (span.attributes["gen_ai.conversation.id"], span.attributes["tenant"]) == (
            "c1",
            "acme",
        )


def delegating(request):
    """Passes the prompt down while there is a tool to pass it to."""
    last = request.messages[-1]
    if last.role == "tool":
        return last.parts[0].content
    return call("audit", prompt=last.text) if request.tools.loaded else last.text


@pytest.mark.parametrize("delegate", [from_a_sync_tool, blocking_the_loop])
async def test_a_hundred_parents_three_levels_deep_share_one_model(traces, delegate):
    model = ScriptedModel(delegating)
    agent = Agent(model, name="level 3")
    for level in (2, 1, 0):
        agent = Agent(model, name=f"level {level}", tools=[delegate(agent)])

    done = await asyncio.gather(*(agent.run(str(n)) for n in range(100)))

    assert [result.text for result in done] == [str(n) for n in range(100)]
    started = {event.invocation_id: event for event in of(traces.events, PromptingAgent)}
    assert len(started) == 400
    for event in started.values():
        assert (
            event.agent == "level 0" or started[event.parent_invocation_id].prompt == event.prompt
        )


async def test_a_parents_stream_has_a_sub_agents_events_and_not_its_text():
    child = scripted("Inner words.", name="auditor")
    parent = scripted(call("audit", prompt="x"), "Outer.", tools=[streamed_in_a_sync_tool(child)])
    seen = [event async for event in parent.stream("go")]

    assert "".join(event.text for event in of(seen, TextDelta)) == "Outer."
    inner = [event for event in seen if event.invocation_id != seen[0].invocation_id]
    assert kinds(inner) == ["PromptingAgent", "StartingStep", "StepCompleted", "AgentPrompted"]


def test_a_sub_agents_outage_never_makes_the_parent_fail_over(traces):
    child = scripted(overloaded(), name="auditor", retries=0)
    chain = [ScriptedModel([call("auditor", prompt="x")]), ScriptedModel(["unreached"])]
    with pytest.raises(ProviderError) as raised:
        Agent(chain, name="support", tools=[child.as_tool()]).run_sync("Parent's prompt")

    assert not of(traces.events, AgentFailedOver)
    assert raised.value.messages[0].text == "Parent's prompt"


async def test_cancelling_a_parent_stops_a_sub_agent_in_a_sync_tool(traces):
    asking, stopped = asyncio.Event(), threading.Event()

    async def slow(request):
        asking.set()
        try:
            await hang()
        finally:
            await asyncio.sleep(0.01)  # As closing a connection may.

    def audit() -> None:
        try:
            scripted(slow, name="auditor").run_sync("x")
        finally:
            stopped.set()

    task = asyncio.create_task(scripted(call("audit"), tools=[audit]).run("go"))
    await asking.wait()
    task.cancel()
    await asyncio.wait([task])

    assert not traces.open_spans and traces.spans[-1].name == "invoke_agent support"
    assert await asyncio.to_thread(stopped.wait, 20)
    assert traces.one("invoke_agent auditor").attributes["error.type"] == "CancelledError"


@pytest.mark.parametrize("queued", [False, True])
async def test_a_run_after_its_tool_or_beyond_a_queue_has_a_link_and_no_parent(traces, queued):
    later = []

    async def enqueue(run: RunContext) -> None:
        child = scripted("Sent.", name="mailer")
        if queued:
            later.append(child.run("x", origin=run.origin()))
        else:
            later.append(asyncio.create_task(child.run("x")))

    parent = await scripted(call("enqueue"), "Queued.", tools=[enqueue]).run("go")
    child = await later[0]

    span = traces.one("invoke_agent mailer")
    assert span.parent is None and child.trace_id != parent.trace_id
    assert "agent_otel.parent.invocation.id" not in span.attributes
    assert span.links[0].context.span_id == traces.one("execute_tool enqueue").context.span_id


def test_runaway_recursion_stops_at_a_stated_depth(traces):
    async def again() -> None:
        await agent.run("go")

    agent = Agent(ScriptedModel(lambda request: call("again")), name="a", tools=[again])
    with pytest.raises(BudgetExceeded, match="10 deep"):
        agent.run_sync("go")
    assert len(traces.all("invoke_agent a")) == 11


def test_a_hand_written_loop_gets_the_same_spans_events_and_linkage(traces):
    with (
        trace.get_tracer("app").start_as_current_span("request"),
        RunContext.start("support") as run,
        run.step(),
    ):
        with run.chat("openai", "gpt-5.4") as chat:
            chat.record(usage=Usage(input_tokens=900, output_tokens=30), finish_reason="tool_call")
        with run.tool("issue_refund", {"order": 41}) as refund:
            assert run.tool_invocation_id
            refund.record(
                scripted(reply("Fine.", usage=Usage(1, 1)), name="auditor").run_sync("x").text
            )

    traces.assert_tree("""
        request
          invoke_agent support
            step
              chat gpt-5.4
              execute_tool issue_refund
                invoke_agent auditor
                  ...
    """)
    traces.assert_tool_called("issue_refund", order=41)
    own = [event for event in traces.events if event.invocation_id == run.invocation_id]
    assert kinds(own) == [
        *("PromptingAgent", "StartingStep", "StepCompleted"),
        *("InvokingTool", "ToolInvoked", "AgentPrompted"),
    ]
    assert own[-1].result.usage == Usage(901, 31)
    assert traces.one("chat gpt-5.4").attributes["agent_otel.cost.usd"] > 0


def test_a_hand_written_loop_in_a_tool_is_a_sub_agent_and_its_failure_shows(traces):
    def own_loop() -> None:
        with RunContext.start("legacy") as run, run.step(), run.chat("openai", "gpt-5.4"):
            raise ConnectionError

    with pytest.raises(ConnectionError):
        scripted(call("own"), tools=[tool(own_loop, name="own")]).run_sync("go")

    traces.assert_parent("invoke_agent legacy", "execute_tool own")
    assert traces.one("chat gpt-5.4").attributes["error.type"] == "ConnectionError"
    assert kinds(traces.events)[-4:] == ["StepFailed", "AgentFailed", "ToolFailed", "AgentFailed"]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_process_forked_by_a_sync_tool_can_run_an_agent():
    def fan_out() -> int | None:
        child = multiprocessing.get_context("fork").Process(
            target=scripted("Hi.").run_sync, args=["x"], daemon=True
        )
        child.start()
        child.join(20)
        return child.exitcode

    result = scripted(call("fan_out"), "Done.", tools=[fan_out]).run_sync("go")
    assert result.messages[2].parts[0].content == "0"
