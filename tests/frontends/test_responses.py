"""What reaches a client, and what becomes of a run whose client has gone."""

import asyncio
import gc

import anyio
import pytest

from agent_otel import (
    Agent,
    Attachment,
    ConfigurationError,
    Failover,
    Middleware,
    ProviderError,
    RunContext,
    ToolCall,
    ToolError,
    ToolResult,
    tool,
)
from agent_otel.frontends import Show, ag_ui, origin_of, response, vercel
from agent_otel.testing import ScriptedModel, call, reasoning, reply

from .support import Chat, asking, deciding, events_in


def find(query: str) -> str:
    return "canary-result"


class Unchanged(Middleware):
    async def around_run(self, run, prompt, call_next):
        return await call_next(prompt)


def refuse() -> str:
    raise ToolError("canary-error")


def crash() -> str:
    raise KeyError("canary-crash")


@tool(needs_approval=True)
def refund(dollars: int) -> str:
    return "canary-refund"


async def test_middleware_gets_plain_text_as_a_string(frontend):
    class Seeing(Middleware):
        async def around_run(self, run, prompt, call_next):
            seen.append(type(prompt))
            return await call_next(prompt)

    seen = []
    await Chat(frontend, "Hi.", middleware=[Seeing()]).sent()
    assert seen == [str]


async def test_by_default_a_client_gets_names_and_states_and_nothing_behind_them(frontend, caplog):
    inner = ScriptedModel(
        [[reasoning("canary-thought"), call("find", query="canary")], "canary-answer"]
    )
    clerk = Agent(inner, name="clerk", tools=[find]).as_tool()
    calls = [call("find", query="canary-argument"), call("refuse"), call("clerk", prompt="canary")]
    chat = Chat(
        frontend, calls, call("crash"), tools=[find, refuse, crash, clerk], instructions="canary"
    )
    sent = await chat.sent(deps="canary-deps")
    for seen in (sent, await chat.reloaded()):
        assert all(name in seen for name in ("find", "refuse", "clerk", "The tool failed."))
        assert "canary" not in seen and "KeyError" not in seen and "traceparent" not in seen
    assert "The run failed." in sent
    assert "KeyError" in caplog.text and "in crash" in caplog.text


class Lost(ToolError):
    outcome_unknown = True


def lose() -> str:
    raise Lost("canary-error")


@tool(timeout=0.01)
async def hang() -> str:
    await asyncio.Event().wait()


def mimic() -> str:
    raise ToolError("This call was not run. It may have taken effect.")


UNKNOWN = "Whether it took effect is unknown."


async def test_a_call_that_failed_beside_one_that_was_given_up_still_reads_as_failed(frontend):
    async def wait() -> str:
        await asyncio.Event().wait()

    async def fail() -> str:
        raise KeyError

    chat = Chat(frontend, [call("wait"), call("fail")], "Hello.", tools=[wait, fail])
    await chat.sent()
    await chat.sent(asking(frontend, message_id="u2"))
    seen = await chat.reloaded()
    assert UNKNOWN in seen and "The tool failed." in seen


@pytest.mark.parametrize(
    ("name", "said"),
    [("lose", UNKNOWN), ("hang", UNKNOWN), ("clerk", UNKNOWN), ("mimic", "The tool failed.")],
)
async def test_a_call_that_may_have_acted_is_not_said_to_have_failed(frontend, name, said):
    inner = ScriptedModel([call("find", query="x"), ProviderError(status=400)])
    clerk = Agent(inner, name="clerk", tools=[find]).as_tool()
    made = call(name, prompt="Go") if name == "clerk" else call(name)
    chat = Chat(frontend, made, "Sorry.", "Hello.", tools=[lose, hang, mimic, clerk])
    seen = [await chat.sent(), await chat.reloaded()]
    await chat.sent(asking(frontend, message_id="u2"))
    assert all(said in each for each in (*seen, await chat.reloaded()))


async def test_a_call_that_never_started_is_said_not_to_have_run(frontend):
    tools = [tool(crash, sequential=True), find]
    chat = Chat(frontend, [call("crash"), call("find", query="x")], tools=tools)
    await chat.sent()
    seen = await chat.reloaded()
    assert seen.index("The tool failed.") < seen.index("This call was not run.")


async def test_show_opens_what_it_names_and_no_more(frontend):
    calls = [reasoning("canary-thought"), call("find", query="canary-argument"), call("refuse")]
    chat = Chat(frontend, calls, ProviderError("Bad key", status=401), tools=[find, refuse])
    show = Show(arguments=["refuse"], results=["find"], errors=True, reasoning=False)
    sent = await chat.sent(show=show)
    for seen in (sent, await chat.reloaded(show=show)):
        assert "canary-result" in seen and "canary-error" in seen
        assert "canary-argument" not in seen and "canary-thought" not in seen
    assert "Bad key" in sent
    with pytest.raises(ConfigurationError, match="list of tools' names"):
        Show(results="find")


async def test_a_client_gets_the_arguments_of_a_call_that_it_must_approve(frontend):
    calls = [ToolCall("c1", "refund", {"dollars": 7531}), call("find", query="canary")]
    same_id = ToolCall("c1", "find", {"query": "canary"})
    chat = Chat(frontend, calls, same_id, "Done.", tools=[refund, find])
    for seen in (await chat.sent(), await chat.reloaded()):
        assert "7531" in seen and "canary" not in seen
    assert "canary" not in await chat.sent(deciding(frontend, "c1"))
    assert (await chat.stored())[-1].text == "Done."
    assert "decided already" in await chat.sent()


async def test_a_file_that_the_service_attached_by_url_is_not_shown(frontend):
    chat = Chat(frontend, "Seen.")
    file = Attachment.from_url("https://files.invalid/a.png?signature=canary")
    await chat.agent.run(["Look", file], conversation_id="acme/chat")
    assert "Look" in (seen := await chat.reloaded()) and "canary" not in seen


@pytest.mark.parametrize(
    ("frontend", "options", "kinds"),
    [
        (
            vercel,
            {},
            "start start-step text-start reset-step text-start text-end finish-step finish",
        ),
        (vercel, {"hold": True}, "start start-step text-start text-end finish-step finish"),
        (
            ag_ui,
            {},
            "RUN_STARTED TEXT_MESSAGE_START TEXT_MESSAGE_END MESSAGES_SNAPSHOT "
            "TEXT_MESSAGE_START TEXT_MESSAGE_END RUN_FINISHED",
        ),
    ],
)
async def test_half_an_answer_is_taken_back(frontend, options, kinds):
    cut_off = reply("Half an", ProviderError(status=503))
    chat = Chat(frontend, cut_off, "Whole.", failover=Failover(restart_streams=True, backoff=0))
    events = events_in(await chat.sent(**options))
    assert [event["type"] for event in events if "delta" not in event] == kinds.split()


async def test_a_request_that_comes_again_goes_on_and_repeats_nothing(frontend):
    script = [call("find", query="x"), ProviderError(status=400), "Found.", "Again."]
    chat = Chat(frontend, *script, tools=[find])
    for _ in range(3):
        await chat.sent()
    await chat.sent(asking(frontend, message_id="u2"))
    assert [m.text for m in await chat.stored()] == ["Hi", "", "", "Found.", "Hi", "Again."]


async def test_a_run_is_found_only_in_its_own_conversation(frontend, traces):
    chat = Chat(frontend, "Ours.", "Theirs.")
    ends = [events_in(await chat.sent(conversation_id=c))[-1] for c in ("acme/chat", "globex/chat")]
    ours, theirs = [end.get("metadata") or end["messageMetadata"] for end in ends]
    stored = await chat.stored()
    assert ours["traceId"] in origin_of(stored, ours["invocationId"])["traceparent"]
    assert ours["traceId"] in await chat.reloaded()
    assert origin_of(stored, theirs["invocationId"]) is None


@pytest.mark.parametrize("failure", [call("crash"), ProviderError(status=400)])
async def test_a_failed_run_names_its_trace(frontend, traces, failure):
    sent = await Chat(frontend, failure, tools=[crash]).sent()
    assert f"{traces.one('invoke_agent desk').context.trace_id:032x}" in sent


def test_a_missing_conversation_id_is_refused_before_the_response_starts(frontend):
    with pytest.raises(ConfigurationError, match="needs conversation_id"):
        frontend.respond(Chat(frontend).agent, frontend.read(asking(frontend)))


class Payment:
    """A chat whose tool is at work until `release` is set."""

    def __init__(self, frontend):
        self.release = asyncio.Event()

        async def pay(run: RunContext) -> str:
            run.progress("paying")
            await self.release.wait()
            return "Paid."

        self.chat = Chat(frontend, call("pay"), "Never asked for.", tools=[pay])

    async def started(self):
        body = self.chat.respond()
        async for frame in body:
            if b"paying" in frame:
                return body

    def release_soon(self):
        asyncio.get_running_loop().call_later(0.05, self.release.set)

    async def assert_stored_and_stopped(self):
        *_, results = await self.chat.stored()
        assert [(type(p), p.content) for p in results.parts] == [(ToolResult, "Paid.")]
        assert len(self.chat.model.requests) == 1

    async def turn_is_over(self):
        async with self.chat.store.open("acme/chat"):
            pass


@pytest.mark.parametrize("how", ["closed", "cancelled", "cancel scope"])
async def test_a_disconnect_waits_for_the_running_tool_and_stores_the_turn(frontend, how):
    payment = Payment(frontend)
    body = await payment.started()
    payment.release_soon()
    if how == "closed":
        await body.aclose()
    elif how == "cancelled":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(body), 0.001)
    else:
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anext(body)
        assert scope.cancelled_caught
    await payment.assert_stored_and_stopped()


async def test_a_second_cancellation_does_not_reach_the_tool(frontend):
    payment = Payment(frontend)
    reading = asyncio.ensure_future(anext(await payment.started()))
    while not reading.done():
        await asyncio.sleep(0)
        reading.cancel()
    payment.release.set()
    await payment.turn_is_over()
    await payment.assert_stored_and_stopped()


async def test_a_response_that_is_dropped_unclosed_frees_its_conversation(frontend):
    payment = Payment(frontend)
    await payment.started()
    gc.collect()
    payment.release_soon()
    await payment.turn_is_over()
    await payment.assert_stored_and_stopped()


async def test_a_reader_that_stalls_frees_its_conversation(frontend, monkeypatch):
    payment = Payment(frontend)
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.001)
    body = await payment.started()
    monkeypatch.setattr(response, "STALLED_SECONDS", 0)
    assert await anext(body) == b": keep-alive\n\n"
    payment.release_soon()
    await payment.turn_is_over()
    await payment.assert_stored_and_stopped()
    assert b'"abandoned"' in [frame async for frame in body][-1]


async def test_a_disconnect_in_mid_answer_keeps_what_was_said(frontend):
    class Slow:
        provider, model = "test", "slow"

        async def complete(self, request):
            request.deltas.text("Half an")
            await asyncio.Event().wait()

    chat = Chat(frontend)
    chat.agent = chat.agent.replace(model=Slow())
    body = chat.respond()
    while b"Half an" not in await anext(body):
        pass
    await body.aclose()
    assert [message.text for message in await chat.stored()] == ["Hi", "Half an"]


async def test_events_that_come_together_are_written_together(frontend):
    async def count(run: RunContext) -> None:
        for number in range(1200):
            run.progress({"done": number})

    body = Chat(frontend, call("count"), "Done.", tools=[count]).respond()
    frames = [frame async for frame in body]
    assert b"".join(frames).count(b'{"done":') == 1200
    assert len(frames) < 100 and max(map(len, frames)) < 17_000


async def test_a_handoff_that_cannot_pause_sends_each_result_once():
    steps = [["Next.", call("find", query="a")]] * 5
    clerk = Agent(ScriptedModel([*steps, "Done."]), name="clerk", tools=[find], max_steps=6)
    options = {"tools": [clerk.as_tool(handoff=True)], "middleware": [Unchanged()]}
    chat = Chat(vercel, ["One moment.", call("clerk")], **options)
    assert (await chat.sent(show=Show(results=True))).count("canary-result") == 5
