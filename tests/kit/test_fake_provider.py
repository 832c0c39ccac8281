"""FakeProvider plays one script in every format, in the process and on a socket."""

import asyncio
import contextlib
import socket

import httpx
import pytest

from agent_otel import (
    Agent,
    ConfigurationError,
    ProviderError,
    ReasoningDelta,
    TextDelta,
    ToolSearch,
    ToolsSearched,
    Usage,
)
from agent_otel.testing import FakeProvider, ScriptError, call, reasoning, reply, search

every_format = pytest.mark.parametrize(
    "format", ["openai", "chat", "anthropic", "gemini", "bedrock"]
)
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


@pytest.fixture(params=["in process", "on a socket"])
def make(request):
    with contextlib.ExitStack() as stack:

        def make(format, script):
            fake = FakeProvider(format, script)
            if request.param == "on a socket":
                stack.enter_context(fake.serve())
            return fake

        yield make


async def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"


async def run(fake, streamed, events=None, **options):
    agent = Agent(fake.model(), name="support", retries=0, **{"tools": [refund]} | options)
    if not streamed:
        return await agent.run("Go")
    async with agent.stream("Go") as stream:
        async for event in stream:
            if events is not None:
                events.append(event)
    return stream.result


@every_format
@both_ways
async def test_text_reasoning_calls_and_usage_arrive(make, format, streamed):
    calls = [reasoning("Let me see."), "Größe 🙂", call("refund", order=1), call("refund", order=2)]
    last = reply("All done.", usage=Usage(1000, 50, cache_read_tokens=600), finish_reason="length")
    fake, events = make(format, [calls, last]), []
    result = await run(fake, streamed, events)
    first, second = result.steps
    assert (first.text, first.finish_reason) == ("Größe 🙂", "tool_call")
    assert [c.arguments for c in first.tool_calls] == [{"order": 1}, {"order": 2}]
    assert first.usage.input_tokens > 0
    assert (result.text, result.stop_reason) == ("All done.", "length")
    usage = second.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens) == (1000, 50, 600)
    assert ["refunded 2" in str(body) for body in fake.requests] == [False, True]
    if streamed:
        assert [e.text for e in events if type(e) is TextDelta][-2:] == ["All", " done."]
        assert "".join(e.text for e in events if type(e) is ReasoningDelta) == "Let me see."


@every_format
@both_ways
@pytest.mark.parametrize("mode", ["auto", "local"])
async def test_a_search_is_hosted_where_the_request_asks(traces, format, streamed, mode):
    fake = FakeProvider(format, [search("refund", ["refund"]), call("refund", order=1), "Done."])
    await run(fake, streamed, tools=[ToolSearch([refund], mode=mode)])
    hosted = mode == "auto" and format in ("openai", "anthropic")
    [searched] = [event for event in traces.events if isinstance(event, ToolsSearched)]
    assert (searched.mode, searched.tools_found) == ("hosted" if hosted else "local", ("refund",))
    assert len(fake.requests) == (2 if hosted else 3)
    traces.assert_tool_called("refund", order=1)


@every_format
@both_ways
async def test_a_provider_error_becomes_an_http_error(make, format, streamed):
    slow = ProviderError("Slow", status=429, code="Halt", request_id="r1", headers={"x-hint": "7"})
    with pytest.raises(ProviderError, match="Slow") as caught:
        await run(make(format, [slow]), streamed)
    error = caught.value
    assert error is not slow
    assert (error.status, error.code, error.headers["x-hint"]) == (429, "Halt", "7")
    assert error.request_id == "r1"


@every_format
@pytest.mark.parametrize("status", [503, None], ids=["error event", "lost connection"])
async def test_an_error_after_text_comes_inside_the_stream(make, format, status):
    events = []
    with pytest.raises(ProviderError, match="Busy" if status else None) as caught:
        await run(make(format, [["Half an", ProviderError("Busy", status=status)]]), True, events)
    assert caught.value.status in (200, status)
    if status:  # A client may drop what it had buffered when a connection is lost.
        assert "".join(e.text for e in events if type(e) is TextDelta) == "Half an"


@pytest.mark.parametrize("error", [ProviderError("Gone"), httpx.ConnectError("Gone")])
async def test_an_error_with_no_status_is_a_lost_connection(make, error):
    with pytest.raises(ProviderError) as caught:
        await run(make("anthropic", [error]), False)
    assert caught.value.status is None


@pytest.mark.parametrize(
    ("format", "event"),
    [
        ("openai", b"event: response.function_call_arguments.delta"),
        ("chat", b'"function":{"arguments"'),
        ("anthropic", b"input_json_delta"),
        ("bedrock", b'"toolUse":{"input"'),
    ],
)
async def test_arguments_are_streamed_in_several_pieces(format, event):
    fake, bodies = FakeProvider(format, [call("refund", order=41), "Done."]), []

    async def keep(response):
        bodies.append(b"".join([chunk async for chunk in response.stream]))

    fake.http_client.event_hooks["response"].append(keep)
    await run(fake, True)
    assert bodies[0].count(event) >= 4


async def test_a_paused_turn_is_taken_back():
    fake = FakeProvider("anthropic", [reply("One, ", finish_reason="pause"), "two."])
    assert (await run(fake, False)).text == "One, two."
    assert fake.requests[1]["messages"][-1]["role"] == "assistant"


async def test_a_script_that_runs_out_says_so(make):
    with pytest.raises((ScriptError, ProviderError), match="ran out") as caught:
        await run(make("gemini", []), False)
    assert getattr(caught.value, "status", 400) == 400


async def test_a_search_cannot_find_what_was_not_deferred():
    fake = FakeProvider("openai", [[search("x", ["typo"]), "Hm."]])
    with pytest.raises(ScriptError, match=r"\['typo'\].*\['refund'\]"):
        await run(fake, False, tools=[ToolSearch([refund])])


async def test_a_function_gets_the_body():
    assert (await run(FakeProvider("chat", lambda body: body["model"]), False)).text == "gpt-4.1"


async def test_serving_ends_even_with_a_request_hanging():
    fake = FakeProvider("chat", lambda _: asyncio.sleep(3600))
    with fake.serve() as url:
        hanging = asyncio.create_task(run(fake, False))
        while not fake.requests:
            await asyncio.sleep(0.001)
    with pytest.raises(ProviderError):
        await hanging
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", httpx.URL(url).port))


def test_an_unknown_format_names_the_known_ones():
    with pytest.raises(ConfigurationError, match="'anthropic'"):
        FakeProvider("claude", [])


async def test_a_served_fake_is_reached_without_the_environments_proxy(monkeypatch):
    fake, proxy = FakeProvider("chat", ["direct"]), FakeProvider("chat", ["proxied"])
    with fake.serve(), proxy.serve() as url:
        monkeypatch.setenv("http_proxy", url)
        assert (await Agent(fake.model(), name="a").run("Go")).text == "direct"


@every_format
@both_ways
async def test_deeply_nested_arguments_go_there_and_back(format, streamed):
    order = 1
    for _ in range(2000):
        order = {"of": order}
    fake = FakeProvider(format, [call("refund", order=order), "Done."])
    assert (await run(fake, streamed)).text == "Done."
