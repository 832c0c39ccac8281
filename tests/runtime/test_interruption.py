"""A run with a slow store is stopped at each turn of the event loop in turn, in every way."""

import asyncio
import collections
import contextlib
import itertools

import anyio
import pytest

from agent_otel import (
    AgentFailed,
    AgentPrompted,
    PromptingAgent,
    ToolApprovalRequested,
    tool,
)
from agent_otel.testing import call

from .support import JsonStore, add, of, results, scripted


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


class Store:
    def __init__(self):
        self.messages, self.held = (), False

    @contextlib.asynccontextmanager
    async def open(self, conversation_id):
        await turns(2)
        self.held = True
        try:
            yield self
        finally:
            self.held = False
            await turns(2)

    async def append(self, messages):
        await turns(3)
        self.messages += tuple(messages)
        await turns(3)


async def plain(agent):
    await agent.run("go", conversation_id="c")


async def streamed(agent):
    async with agent.stream("go", conversation_id="c") as events:
        async for _ in events:
            pass


async def cancel(agent, consume, after, again=0):
    task = asyncio.create_task(consume(agent))
    await turns(after)
    stopped = task.cancel()
    while again and not task.done():
        await turns(again)
        task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() == stopped
    return stopped


async def keep_cancelling(agent, consume, after):
    return await cancel(agent, consume, after, again=2)


async def cancel_scope(agent, consume, after):
    finished = []

    async def work():
        await consume(agent)
        finished.append(True)

    async with anyio.create_task_group() as group:
        group.start_soon(work)
        await turns(after)
        group.cancel_scope.cancel()
    return not finished


async def abandon(agent, consume, after):
    async with agent.stream("go", conversation_id="c") as events:
        reader = asyncio.create_task(_drain(events))
        await turns(after)
    await reader
    return events.result.stop_reason == "abandoned"


async def _drain(events):
    return [event async for event in events]


@pytest.mark.parametrize(
    ("stop", "consume"),
    [
        *itertools.product([cancel, keep_cancelling, cancel_scope], [plain, streamed]),
        (abandon, None),
    ],
)
async def test_a_stopped_run_ends_once_and_keeps_a_true_record(traces, caplog, stop, consume):
    started, finished = [], []

    async def charge(card: str) -> str:
        started.append(card)
        await turns(2)
        finished.append(card)
        return "charged"

    for after in itertools.count():
        store, started[:], finished[:] = Store(), [], []
        clerk = scripted(call("charge", card="b"), "Charged.", name="clerk", tools=[charge])
        script = [[call("charge", card="a"), call("clerk", prompt="x")], "All done."]
        agent = scripted(*script, tools=[charge, clerk.as_tool()], conversation_store=store)

        stopped = await stop(agent, consume, after)
        await turns(30)  # A stream's run ends by itself if its consumer may not wait for it.

        assert not store.held and not traces.open_spans and len(asyncio.all_tasks()) == 1
        told = [result.content for result in results(store.messages)]
        assert len(told) == sum(len(message.tool_calls) for message in store.messages)
        if "a" in started:
            assert told[0] == "charged" if "a" in finished else "unknown" in told[0]
        else:
            assert not told or "not run" in told[0]
        if not stopped:
            break

    ends = of(traces.events, (AgentPrompted, AgentFailed))
    assert collections.Counter(event.invocation_id for event in ends) == {
        event.invocation_id: 1 for event in of(traces.events, PromptingAgent)
    }
    assert after > 30 and not caplog.records


async def test_a_stream_left_at_an_approval_request_is_paused_not_abandoned():
    gated = tool(add, needs_approval=True)
    agent = scripted(call("add", a=1, b=1), "2", tools=[gated], conversation_store=Store())
    async with agent.stream("go", conversation_id="c") as events:
        async for event in events:
            if isinstance(event, ToolApprovalRequested):
                break

    assert events.result.stop_reason == "approval"
    [pending] = events.result.pending_approvals
    assert (await agent.run(conversation_id="c", decisions={pending.id: True})).text == "2"


async def test_a_save_that_fails_after_its_run_was_cancelled_logs_no_messages(caplog):
    failed = asyncio.Event()

    class Failing(Store):
        async def append(self, messages):
            run.cancel()
            await turns(5)
            failed.set()
            raise OSError(f"Could not insert {messages}")

    run = asyncio.create_task(plain(scripted("Hi.", conversation_store=Failing())))
    await asyncio.wait([run])
    await turns(5)
    assert run.cancelled() and failed.is_set() and not caplog.records


async def test_a_store_that_never_waits_works_with_eager_tasks():
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    store = JsonStore()
    await plain(scripted(call("add", a=1, b=2), "3", tools=[add], conversation_store=store))
    assert store.texts() == ["go", "3"] and len(store.saves) == 3
