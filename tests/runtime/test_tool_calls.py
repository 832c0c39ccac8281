import asyncio
import contextvars
import threading

import httpx
import pytest

from agent_otel import (
    Agent,
    AgentFailed,
    Attachment,
    Middleware,
    RunContext,
    StepCompleted,
    Tool,
    ToolCall,
    ToolError,
    ToolFailed,
    ToolInvoked,
    ToolTimeout,
    tool,
)
from agent_otel.providers import OpenAICompatible
from agent_otel.testing import FakeProvider, call

from .support import add, hang, of, results, scripted, told


def test_calls_run_side_by_side_and_results_keep_their_order(run):
    everyone = threading.Barrier(40, timeout=20)

    def meet(n: int) -> int:
        everyone.wait()
        return n

    result = run(scripted([call("meet", n=n) for n in range(40)], "Done.", tools=[meet]), "go")
    assert [answer.content for answer in results(result.messages)] == [str(n) for n in range(40)]


async def test_a_sequential_tool_runs_alone():
    log = []

    async def work(n: int) -> None:
        log.append(n)
        await asyncio.sleep(0)
        log.append(-n)

    calls = [call("work", n=1), call("work", n=2), call("alone", n=3), call("work", n=4)]
    tools = [work, tool(work, name="alone", sequential=True)]
    await scripted(calls, "Done.", tools=tools).run("go")
    assert log == [1, 2, -1, -2, 3, -3, 4, -4]


def refuse() -> None:
    raise ToolError("No such order.")


@pytest.mark.parametrize(
    ("asked", "span", "told"),
    [
        (call("refuse"), "execute_tool refuse", "No such order."),
        (call("add", a="one", b=2), "execute_tool add", "Invalid arguments"),
        (ToolCall("c", "add", malformed='{"a": 1'), "execute_tool add", "not a valid JSON"),
        (call("made_up"), "execute_tool unknown", "no tool named 'made_up'"),
        (call("slow"), "execute_tool slow", "timed out"),
    ],
)
def test_a_mistake_goes_back_to_the_model_and_fails_only_its_span(traces, asked, span, told):
    async def slow() -> None:
        await hang()

    agent = scripted(asked, "Sorry.", tools=[add, refuse, tool(slow, timeout=0.01)])
    result = agent.run_sync("go")

    [answer] = results(result.messages)
    assert answer.is_error and told in answer.content
    assert [s.name for s in traces.spans if "error.type" in s.attributes] == [span]
    [failed] = of(traces.events, ToolFailed)
    assert (failed.tool is None) == (span == "execute_tool unknown")


@pytest.mark.parametrize(
    "error", [ValueError("boom"), TimeoutError(), SystemExit(3), GeneratorExit()]
)
def test_any_other_exception_reaches_the_caller_unchanged(run, traces, error):
    def fail() -> None:
        raise error

    with pytest.raises(type(error)) as raised:
        run(scripted(call("fail"), tools=[tool(fail, timeout=60)]), "go")

    assert raised.value is error
    [failed] = of(traces.events, AgentFailed)
    assert failed.usage.input_tokens > 0
    traces.assert_tree("""
        invoke_agent support ERROR
          step ERROR
            chat m
            execute_tool fail ERROR
    """)


@pytest.mark.parametrize("who", ["listener", "tool"])
@pytest.mark.parametrize("calls", [1, 2])
async def test_nothing_more_is_done_after_a_cancellation_that_nothing_waited_for(who, calls):
    acted = []

    async def charge() -> str:
        acted.append("charge")
        task.cancel()
        return "charged"

    def listener(event):
        if type(event) is StepCompleted:
            acted.append("answer")
            if who == "listener":
                task.cancel()

    model = FakeProvider("chat", [[call("charge")] * calls, "Done."]).model()
    agent = Agent(model, name="support", tools=[charge], listeners=[listener])
    task = asyncio.create_task(agent.run("go"))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert acted == (["answer", "charge"] if who == "tool" else ["answer"])


@pytest.mark.parametrize("source", ["script", "mock transport", "cache"])
async def test_a_run_that_never_has_to_wait_can_be_timed_out(source):
    acted, cached = [], []

    async def charge() -> None:
        acted.append("charge")
        deadline.reschedule(0)

    class Cache(Middleware):
        async def around_model(self, run, model, request, call_next):
            cached[:] = cached or [await call_next(request)]
            return cached[0]

    agent = scripted(*[call("charge")] * 8, "Done.", tools=[charge])
    if source != "script":
        asks = {"tool_calls": [{"function": {"name": "charge", "arguments": "{}"}}]}
        wire = httpx.MockTransport(
            lambda _: httpx.Response(200, json={"choices": [{"message": asks}]})
        )
        client = httpx.AsyncClient(transport=wire)
        model = OpenAICompatible("m", base_url="http://127.0.0.1", api_key="", http_client=client)
        agent = agent.replace(model=model, middleware=[Cache()] if source == "cache" else [])
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            await agent.run("go")
    assert acted == ["charge"]


async def test_a_stop_comes_between_sequential_calls_that_never_wait():
    acted = []

    @tool(sequential=True)
    async def charge(n: int) -> None:
        acted.append(n)

    agent = scripted([call("charge", n=n) for n in range(5)], "Done.", tools=[charge])
    async with agent.stream("go") as stream:
        async for event in stream:
            if type(event) is ToolInvoked:
                stream.stop()
    assert acted == [0]


async def test_an_approved_call_does_not_act_once_the_time_is_up():
    acted = []

    @tool(needs_approval=True)
    async def charge() -> None:
        acted.append("charge")

    agent = scripted(call("charge"), "Done.", tools=[charge])
    paused = await agent.run("go")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            yes = {paused.pending_approvals[0].id: True}
            await agent.run(history=paused.messages, decisions=yes)
    assert acted == []


async def test_a_failure_cancels_async_siblings_and_keeps_sync_siblings_results(traces):
    cancelled = threading.Event()

    async def fail() -> None:
        raise ValueError

    async def wait() -> None:
        try:
            await hang()
        finally:
            cancelled.set()

    def charge() -> str:
        assert cancelled.wait(20)
        return "charged"

    agent = scripted([call("fail"), call("wait"), call("charge")], tools=[fail, wait, charge])
    with pytest.raises(ValueError):
        await agent.run("go")

    answers = results(of(traces.events, AgentFailed)[0].messages)
    assert [answer.is_error for answer in answers] == [True, True, False]
    assert answers[2].content == "charged"
    assert traces.one("execute_tool wait").attributes["error.type"] == "CancelledError"


class Stuck:
    """A sync tool that waits to be let go, then notes whether it was told of a cancellation."""

    def __init__(self):
        self.started, self.release, self.done = (threading.Event() for _ in range(3))

    def __call__(self, run: RunContext) -> None:
        self.started.set()
        self.release.wait(20)
        self.told = run.cancelled
        self.done.set()

    def was_told(self):
        self.release.set()
        return self.done.wait(20) and self.told


async def test_cancellation_leaves_a_thread_and_records_its_outcome_as_unknown(traces):
    stuck = Stuck()
    task = asyncio.create_task(scripted(call("Stuck"), tools=[stuck]).run("go"))
    await asyncio.to_thread(stuck.started.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task

    assert stuck.was_told()
    assert traces.one("execute_tool Stuck").attributes["agent_otel.tool.outcome"] == "unknown"
    assert "unknown" in results(of(traces.events, AgentFailed)[0].messages)[0].content
    for name in ("invoke_agent support", "step", "execute_tool Stuck"):
        assert traces.one(name).attributes["error.type"] == "CancelledError"


def test_a_sync_tools_timeout_ends_the_run(run):
    stuck = Stuck()
    with pytest.raises(ToolTimeout) as raised:
        run(scripted(call("Stuck"), "unreached", tools=[tool(stuck, timeout=0.01)]), "go")

    assert stuck.was_told()
    assert "unknown" in results(raised.value.messages)[0].content


def test_a_sub_agents_timeout_ends_the_run_while_its_thread_still_works():
    stuck = Stuck()
    child = scripted(call("Stuck"), name="child", tools=[stuck])
    parent = scripted(call("child", prompt="go"), "unreached", tools=[child.as_tool(timeout=0.5)])
    with pytest.raises(ToolTimeout):
        parent.run_sync("go")
    assert stuck.was_told()


def test_each_call_gets_its_own_copy_of_the_callers_context(run):
    tenant = contextvars.ContextVar("tenant")

    def in_thread() -> str:
        return tenant.set("changed").old_value

    async def in_task() -> str:
        return in_thread()

    tenant.set("acme")
    script = [call("in_task"), [call("in_thread"), call("in_task")], "Done."]
    result = run(scripted(*script, tools=[in_thread, in_task]), "go")
    assert [answer.content for answer in results(result.messages)] == ["acme"] * 3
    assert tenant.get() == "acme"


def test_a_tool_sees_its_run_and_its_deps(traces):
    def who(run: RunContext[dict]) -> list:
        assert RunContext.current().tool_invocation_id == run.tool_invocation_id
        return [run.invocation_id, run.tool_invocation_id, run.deps["user"]]

    agent = scripted(call("who"), "Done.", tools=[who])
    result = agent.run_sync("go", deps={"user": "ann"}, invocation_id="r1")

    tool_id = traces.one("execute_tool who").attributes["agent_otel.tool_invocation.id"]
    assert results(result.messages)[0].content == f'["r1","{tool_id}","ann"]'
    assert RunContext.current() is None


def test_a_result_may_hold_attachments():
    image = Attachment("image/png", b"\x89PNG")

    def chart():
        return ["Sales", image]

    [answer] = results(scripted(call("chart"), "Up.", tools=[chart]).run_sync("go").messages)
    assert (answer.content, answer.attachments) == ("Sales", (image,))


def test_an_exception_that_is_falsy_still_ends_the_run(traces):
    class Problems(Exception):
        def __len__(self):
            return 0

    def check() -> None:
        raise Problems

    with pytest.raises(Problems):
        scripted(call("check"), tools=[check]).run_sync("go")


@pytest.mark.parametrize(
    ("make", "sent"),
    [
        (lambda: map(str.upper, "ab"), '["A","B"]'),
        (lambda: {"names": {"a": 1}.keys(), "pages": range(2)}, '{"names":["a"],"pages":[0,1]}'),
    ],
)
def test_lazy_and_awkward_results_reach_the_model(make, sent):
    result = scripted(call("t"), "Done.", tools=[tool(make, name="t")]).run_sync("go")
    assert results(result.messages)[0].content == sent


def test_a_ready_schema_in_geminis_capitals_is_checked_like_any_other():
    schema = {"type": "OBJECT", "properties": {"n": {"type": "INTEGER"}}}
    double = Tool("double", "Double.", schema, lambda n: 2 * n)
    agent = scripted([call("double", n=2), call("double", n="x")], "Done.", tools=[double])
    good, bad = results(agent.run_sync("go").messages)
    assert good.content == "4" and bad.is_error


def test_a_tool_sees_the_providers_id_for_its_call():
    def who(run: RunContext) -> str:
        return run.tool_call_id

    result = scripted(ToolCall("call_7", "who"), "Done.", tools=[who]).run_sync("go")
    assert results(result.messages)[0].content == "call_7"


def test_a_file_is_attached_with_its_type_and_name(tmp_path):
    (tmp_path / "Bill.PDF").write_bytes(b"%PDF")
    bill = Attachment.from_path(tmp_path / "Bill.PDF")
    sent = scripted("Paid.").run_sync(["Read this", bill]).messages[0].parts[1]
    assert sent == Attachment("application/pdf", b"%PDF", name="Bill.PDF")


async def test_a_made_up_tool_does_not_keep_its_neighbours_apart():
    together = asyncio.Barrier(2)

    async def meet(n: int) -> int:
        await asyncio.wait_for(together.wait(), 5)
        return n

    calls = [call("meet", n=1), call("nope"), call("meet", n=2)]
    result = await scripted(calls, "Done.", tools=[meet]).run("go")
    assert told(result.messages)[::2] == ["1", "2"]
