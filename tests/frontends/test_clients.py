"""The npm clients end with the messages that the server has stored, whatever a run does."""

import asyncio
import base64
import contextlib
import os
import random
import threading

import attrs
import pytest
from aiohttp import web

from agent_otel import (
    Agent,
    Failover,
    Middleware,
    ProviderError,
    Retry,
    RunContext,
    StopReason,
    ToolCall,
    ToolError,
    ToolSearch,
    Toolset,
    tool,
)
from agent_otel.frontends import BadRequest, Show, ag_ui, vercel
from agent_otel.sql import SQLStore
from agent_otel.testing import FakeProvider, ScriptedModel, call, reasoning, reply, search

from .pages import Page, needs_npm, node

pytestmark = needs_npm
DEFAULT = Show()
EVERYTHING = Show(arguments=True, results=True, errors=True)
OVERLOADED = ProviderError("Overloaded", status=503)
RESTART = Failover(restart_streams=True, backoff=0, failure_threshold=10**6)


def find(order: int) -> dict[str, int]:
    if order < 0:
        raise ToolError("No such order.")
    return {"found": order}


@tool(needs_approval=True)
def refund(order: int) -> str:
    return "Refunded."


@tool(ends_run=True)
def farewell() -> str:
    return "Goodbye."


def polite(answer):
    if "Rude" in answer:
        raise Retry("Be polite.")


class Site:
    """Serves whichever agent a test gives it. It is aiohttp, to show that any framework will do."""

    def __init__(self, process):
        self._process = process
        self.store = SQLStore("sqlite://")

    async def start(self):
        app = web.Application(client_max_size=10**8)
        app.router.add_post("/{protocol}/chats", self._chat)
        app.router.add_get("/{protocol}/chats/{chat}", self._reload)
        self.runner = web.AppRunner(app)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()

    def page(self, client, model, show=DEFAULT, **arguments):
        arguments = {"tools": [find, refund, farewell], "failover": RESTART} | arguments
        model = ScriptedModel(model) if isinstance(model, list) else model
        self._agent = Agent(model, name="desk", conversation_store=self.store, **arguments)
        self._show, self._options = show, {"hold": True} if client == "ai6" else {}
        return Page(self._process, client, f"http://127.0.0.1:{self.runner.addresses[0][1]}")

    async def _chat(self, http):
        frontend = vercel if http.match_info["protocol"] == "vercel" else ag_ui
        try:
            request = frontend.read(await http.read())
        except BadRequest as error:
            return web.Response(status=400, text=str(error))
        response = web.StreamResponse(headers=frontend.HEADERS)
        await response.prepare(http)
        options = {"conversation_id": request.chat_id, "show": self._show, **self._options}
        async with contextlib.aclosing(frontend.respond(self._agent, request, **options)) as body:
            async for frame in body:
                await response.write(frame)
        return response

    async def _reload(self, http):
        frontend = vercel if http.match_info["protocol"] == "vercel" else ag_ui
        messages = await self.store.read(http.match_info["chat"])
        return web.json_response(frontend.history(messages, show=self._show))


@pytest.fixture(scope="module")
def site():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    with node() as process:
        site = Site(process)
        asyncio.run_coroutine_threadsafe(site.start(), loop).result()
        yield site
    asyncio.run_coroutine_threadsafe(site.runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["ai", "ai6", "ag-ui"])
def client(request):
    return request.param


class Censor(Middleware):
    async def around_run(self, run, prompt, call_next):
        result = await call_next(prompt)
        return attrs.evolve(result, text="[removed]") if "secret" in result.text else result


def random_model(rng, failing):
    def answer(request):
        parts = [reasoning("Let me think.")] * rng.randint(0, 1)
        parts += rng.choice([[], ["Some words 🙂."], ["A secret."]])
        if request.tool_choice != "none":
            for number in range(rng.choice([0, 0, 1, 2, 3])):
                name = rng.choice(["find", "find", "find", "refund", "refund", "farewell", "nope"])
                arguments = {} if name == "farewell" else {"order": rng.randint(-1, 2)}
                parts.append(ToolCall(f"call_{number}", name, arguments))  # As some servers do.
        if not any(isinstance(part, str | ToolCall) for part in parts):
            parts.append("Done.")
        return reply(*parts, *[OVERLOADED] * (rng.random() < failing))

    return answer


@pytest.mark.parametrize("show", [DEFAULT, EVERYTHING], ids=["default", "everything"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("AGENT_OTEL_TEST_CHATS", 4))))
def test_a_random_chat_ends_as_it_reloads(site, client, show, seed):
    rng = random.Random(seed)
    models = (ScriptedModel(random_model(rng, 0.3)), ScriptedModel(random_model(rng, 0)))
    page = site.page(client, models, show, middleware=[Censor()], retries=0)
    for turn in range(3):
        page.do("send", f"Question {turn}")
        while any(line.endswith(" waiting") for line in page.lines):
            page = page.reloaded() if rng.random() < 0.3 else page
            page.do("decide", rng.random() < 0.7)
        assert page.error is None
        # A call that needs approval is shown before those that waited beside it.
        assert sorted(page.lines) == sorted(page.reloaded().lines)
        assert words(page) == words(page.reloaded())


def words(page):
    return [line for line in page.lines if line.startswith(("user:", "assistant:", "reasoning:"))]


def test_an_approval_deep_inside_a_handoff_can_be_asked_for_twice(site, client):
    clerk = ScriptedModel(
        [call("find", order=1), call("refund", order=1), call("refund", order=2), "Psst."]
    )
    clerk = Agent(clerk, name="clerk", tools=[find, refund]).as_tool()
    billing = ScriptedModel([["Asking.", call("clerk", prompt="Both")], "One of two."])
    billing = Agent(billing, name="billing", tools=[clerk]).as_tool(handoff=True)
    page = site.page(client, [call("billing")], tools=[billing])
    page.do("send", "Refund both")
    assert page.do("decide", True)[-1] == 'refund({"order": 2}) waiting'
    assert page.do("decide", False) == [
        "user: Refund both",
        "billing() done",
        "clerk() done",
        'refund({"order": 1}) done',
        'refund({"order": 2}) denied',
        "assistant: One of two.",
    ]
    assert page.reloaded().lines == [
        "user: Refund both",
        "billing() done",
        "assistant: One of two.",
    ]


class CensorAll(Middleware):
    """Each way in which `around_run` can change what was said."""

    def __init__(self, how):
        self._how = how

    async def around_run(self, run, prompt, call_next):
        result = await call_next(prompt)
        if result.text in ("Done.", "Refunded."):
            return result
        if self._how is None:
            raise PermissionError
        return attrs.evolve(result, **self._how)


ANSWER_INSTEAD = {"text": "No.", "stop_reason": StopReason.COMPLETED, "pending_approvals": []}


@pytest.mark.parametrize("show", [DEFAULT, EVERYTHING], ids=["default", "everything"])
@pytest.mark.parametrize("handoff", [False, True])
@pytest.mark.parametrize(
    "how", [{"text": "[removed]"}, {"text": "A secret. [AI]"}, {"text": ""}, ANSWER_INSTEAD, None]
)
def test_text_that_is_changed_when_a_sub_agent_pauses_changes_on_the_page(
    site, client, show, handoff, how
):
    steps = [["Looking.", call("find", order=2)], ["Found.", call("refund", order=2)], "Refunded."]
    clerk = Agent(ScriptedModel(steps), name="clerk", tools=[find, refund])
    asked = call("clerk") if handoff else call("clerk", prompt="Refund")
    script = [["First.", call("find", order=0)], [reasoning("Hm."), "A secret.", asked], "Done."]
    options = {"tools": [find, clerk.as_tool(handoff=handoff)], "middleware": [CensorAll(how)]}
    page = site.page(client, script, show, **options)
    page.do("send", "Hi")

    said = [f"assistant: {how['text']}"] if how and how["text"] else []
    assert words(page) == ["user: Hi", "assistant: First.", *said] == words(page.reloaded())
    if client == "ai6":
        assert set(page.seen) == {"First.", *(line.removeprefix("assistant: ") for line in said)}
    order = [line.partition("(")[0] for line in page.lines[3:] if "refund" not in line]
    calls = ["clerk", "find"] if handoff else ["clerk"]
    assert order == (calls + said if how is ANSWER_INSTEAD else said + calls)
    assert all(" done" in line for line in page.lines if line.startswith("find"))
    if how and how is not ANSWER_INSTEAD:
        page.do("decide", True)
        assert page.error is None and words(page) == words(page.reloaded())
        assert page.lines[-1] == ("assistant: Refunded." if handoff else "assistant: Done.")


@pytest.mark.parametrize("handoff", [False, True])
def test_what_around_run_says_at_each_pause_of_a_sub_agent_survives_a_reload(site, client, handoff):
    class Sign(Middleware):
        async def around_run(self, run, prompt, call_next):
            result = await call_next(prompt)
            return attrs.evolve(result, text=f"{result.text}[AI]")

    steps = [*(call("refund", order=n) for n in range(3)), "Done."]
    clerk = Agent(ScriptedModel(steps), name="clerk", tools=[refund]).as_tool(handoff=handoff)
    script = [["Asking.", call("clerk", prompt="Refund")], "Done."]
    page = site.page(client, script, tools=[clerk], middleware=[Sign()])
    page.do("send", "Hi")
    for said in ["[AI]", "[AI]", "Done.[AI]"]:
        page.do("decide", True)
        assert words(page) == words(page.reloaded()) and words(page)[-1] == f"assistant: {said}"


@pytest.mark.parametrize("validate", [None, len], ids=["streamed", "validated"])
@pytest.mark.parametrize("how", [{"text": "A secret. [AI]"}, ANSWER_INSTEAD, None])
@pytest.mark.parametrize(
    "answer",
    [
        ["A secret."],
        [call("refund", order=1)],
        [call("clerk", prompt="Refund")],
        ["A secret.", call("find", order=1), call("clerk", prompt="Refund")],
    ],
    ids=["final", "approval", "sub-agent", "second call"],
)
def test_reasoning_goes_with_the_answer_that_is_replaced(site, client, answer, how, validate):
    clerk = Agent(ScriptedModel([call("refund", order=2)]), name="clerk", tools=[refund])
    options = {"tools": [find, refund, clerk.as_tool()], "middleware": [CensorAll(how)]}
    page = site.page(client, [[reasoning("Hm."), *answer]], validate=validate, **options)
    page.do("send", "Hi")
    assert words(page)[1:] == words(page.reloaded())[1:]  # A refused turn has no stored prompt.
    if how or "A secret." in answer:
        assert "reasoning: Hm." not in page.lines
        assert client != "ai6" or not {"Hm.", "A secret."} & {*page.seen}


@pytest.mark.parametrize("first", [["Rude."], []], ids=["refused", "empty"])
@pytest.mark.parametrize("second", [["Hello."], []], ids=["answered", "empty"])
def test_reasoning_goes_with_an_answer_that_is_asked_for_again(site, client, first, second):
    script = [[reasoning("One."), *first], [reasoning("Two."), *second], "Hello."]
    page = site.page(client, script, validate=polite)
    assert page.do("send", "Hi") == page.reloaded().lines


@pytest.mark.parametrize("thought", [[reasoning("Whole.")], []], ids=["thinks", "does not"])
def test_reasoning_goes_with_a_request_that_is_retried(site, client, thought):
    page = site.page(client, [reply(reasoning("Half"), OVERLOADED), [*thought, "Hello."]])
    assert page.do("send", "Hi") == page.reloaded().lines


def test_a_sub_agent_shows_its_progress_while_the_text_before_it_may_change(site, client):
    async def wait(run: RunContext) -> None:
        run.progress("waiting")
        await asyncio.to_thread(release.wait, 5)

    release = threading.Event()
    clerk = Agent(ScriptedModel([call("wait")]), name="clerk", tools=[wait, refund])
    options = {"tools": [clerk.as_tool()], "middleware": [Censor()]}
    page = site.page(client, [["Asking.", call("clerk", prompt="Go")]], **options)
    page.do("send", "Hi", stop_at="waiting")
    release.set()
    assert page.lines[-1] == "clerk() running"
    assert ("Asking." in page.seen) == (client != "ai6")


def test_a_sub_agent_that_middleware_adds_may_pause_too(site, client):
    class Adding(Censor):
        async def around_model(self, run, model, request, call_next):
            return await call_next(attrs.evolve(request, tools=Toolset((clerk.as_tool(),))))

    clerk = Agent(ScriptedModel([call("refund", order=2)]), name="clerk", tools=[refund])
    page = site.page(client, [["A secret.", call("clerk", prompt="Go")]], middleware=[Adding()])
    page.do("send", "Hi")
    assert words(page) == ["user: Hi", "assistant: [removed]"] == words(page.reloaded())


def test_text_changes_in_its_own_step_after_a_handoff_that_failed(site, client):
    clerk = ScriptedModel([reply("It is", finish_reason="length"), call("refund", order=2)])
    clerk = Agent(clerk, name="clerk", tools=[refund]).as_tool(handoff=True)
    script = [["First.", call("clerk")], ["A secret.", call("clerk")]]
    page = site.page(client, script, tools=[clerk], middleware=[Censor()])
    assert page.do("send", "Hi")[:5] == page.reloaded().lines[:5]
    assert words(page) == ["user: Hi", "assistant: First.", "assistant: [removed]"]


def test_a_handoff_that_answers_in_place_of_a_pause_leaves_the_answer_before_it(site, client):
    clerk = Agent(ScriptedModel([call("refund", order=2)]), name="clerk", tools=[refund])
    options = {"tools": [clerk.as_tool()], "middleware": [CensorAll(ANSWER_INSTEAD)]}
    billing = Agent(ScriptedModel([call("clerk", prompt="Go")]), name="billing", **options)
    options = {"tools": [billing.as_tool(handoff=True)], "middleware": [Censor()]}
    page = site.page(client, [[reasoning("Hm."), call("billing")]], **options)
    page.do("send", "Hi")
    assert words(page) == ["user: Hi", "reasoning: Hm.", "assistant: No."] == words(page.reloaded())


def test_a_failover_inside_a_handoff_leaves_the_text_before_it(site, client):
    models = [ScriptedModel([reply("Let me see.", OVERLOADED)]), ScriptedModel(["Done."])]
    clerk = Agent(models, name="clerk", tools=[refund], retries=0, failover=RESTART)
    options = {"tools": [clerk.as_tool(handoff=True)], "middleware": [Censor()]}
    page = site.page(client, [[reasoning("Hm."), "Let me see.", call("clerk")]], **options)
    lines = ["reasoning: Hm.", "assistant: Let me see.", "clerk() done", "assistant: Done."]
    assert page.do("send", "Hi")[1:] == lines == page.reloaded().lines[1:]


def test_a_failed_answer_goes_and_a_retry_asks_once(site, client):
    page = site.page(client, [reply("Half an", ProviderError("Secret", status=400)), "Whole."])
    assert page.do("send", "Hi") == ["user: Hi"] and page.error == "The run failed."
    assert page.do("retry") == ["user: Hi", "assistant: Whole."] == page.reloaded().lines


def test_a_run_that_fails_after_an_approval_does_not_block_the_chat(site, client):
    page = site.page(client, [call("refund", order=1), ProviderError(status=400), "Hello."])
    page.do("send", "Refund")
    page.do("decide", True)
    assert page.error == "The run failed."
    lines = ["user: Refund", 'refund({"order": 1}) done', "user: Hi", "assistant: Hello."]
    assert page.do("send", "Hi") == lines == page.reloaded().lines


@pytest.mark.parametrize("client", ["ai", "ai6"])  # An AG-UI client refuses that itself.
def test_a_prompt_during_a_pause_brings_the_approval_back(site, client):
    page = site.page(client, [call("refund", order=1), "Done."])
    page.do("send", "Refund")
    assert page.do("send", "Well?")[-1] == 'refund({"order": 1}) waiting'
    assert page.error.startswith("Approve or deny")
    assert page.do("decide", True)[-1] == "assistant: Done."
    assert page.reloaded().lines == [
        "user: Refund",
        'refund({"order": 1}) done',
        "assistant: Done.",
    ]


def test_a_second_tab_that_approves_too_repeats_nothing(site, client):
    page = site.page(client, [call("refund", order=1), "Done."])
    page.do("send", "Refund")
    other = page.reloaded()
    page.do("decide", True)
    assert other.do("decide", True)[-1] == "assistant: Done." and other.error is None
    assert other.reloaded().lines == page.lines


def test_a_file_a_hundred_steps_and_large_results(site, client):
    def fetch(number: int) -> str:
        return "x" * 20_000

    script = [call("fetch", number=n) for n in range(100)] + [reply("No", OVERLOADED), "Read."]
    page = site.page(client, script, tools=[fetch], max_steps=200, compaction=False)
    data = base64.b64encode(b"a,b\n" * 250_000).decode()
    lines = page.do("send", "Read it", [{"type": "text/csv", "name": "ü.csv", "data": data}])
    assert lines == ["file: ü.csv", "user: Read it", *["fetch() done"] * 100, "assistant: Read."]
    assert page.reloaded().lines == lines


@pytest.mark.parametrize("wire", ["openai", "chat", "anthropic", "gemini", "bedrock"])
def test_a_search_and_a_refused_answer_leave_no_trace_in_any_format(site, client, wire):
    script = [search("find", "find"), ["Looking.", call("find", order=1)], "Rude.", "Found."]
    model = FakeProvider(wire, script).model()
    page = site.page(
        client, model, EVERYTHING, tools=[ToolSearch([find], mode="auto")], validate=polite
    )
    lines = ["user: Hi", "assistant: Looking.", 'find({"order": 1}) done {"found":1}']
    assert page.do("send", "Hi") == [*lines, "assistant: Found."] == page.reloaded().lines
    assert not any("Rude" in text for text in page.seen)


def test_a_handoff_that_is_cut_short_takes_its_text_back(site, client):
    billing = Agent(ScriptedModel([reply("It is", finish_reason="length")]), name="billing")
    page = site.page(client, [call("billing"), "Sorry."], tools=[billing.as_tool(handoff=True)])
    lines = ["user: Hi", "billing() failed The tool failed.", "assistant: Sorry."]
    assert page.do("send", "Hi") == lines == page.reloaded().lines
