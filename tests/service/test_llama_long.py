"""A conversation outgrows a real window. Opt in as for test_llama_server.py, with `-c 2048`."""

import attrs
import httpx
import pytest

from agent_otel import Agent, HistoryCompacted, Message, Middleware, Settings, Text, ToolCall
from agent_otel.providers import OpenAI
from agent_otel.sql import SQLStore
from tests.runtime.support import of, told
from tests.service.test_llama_server import FORMATS, URL

pytestmark = pytest.mark.skipif(not URL, reason="set AGENT_OTEL_TEST_LLAMA_URL")

SHORT = Settings(temperature=0, max_tokens=4)


@pytest.fixture
def window():
    props = httpx.get(f"{URL}/props", trust_env=False).json()
    if (size := props["default_generation_settings"]["n_ctx"]) > 4096:
        pytest.skip("start llama-server with -c 2048")
    return size


def tokens(text):
    counted = httpx.post(f"{URL}/tokenize", json={"content": text}, trust_env=False, timeout=60)
    return len(counted.json()["tokens"])


class ShortSummaries(Middleware):
    """A tiny model rambles for as long as it may."""

    async def around_model(self, run, model, request, call_next):
        if (request.instructions or "").startswith("Summarise"):
            request = attrs.evolve(request, settings=SHORT)
        return await call_next(request)


def forecast(days):
    return "".join(f"Day {day} is sunny and warm with a light wind. " for day in range(days))


@pytest.mark.parametrize(("kind", "path"), FORMATS)
def test_a_stored_conversation_goes_on_to_ten_windows(traces, window, kind, path):
    returned = []

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        returned.append(forecast(window // 6 if len(returned) == 2 else window // 50))
        return returned[-1]

    class KeepCalling(Middleware):
        """The server reads every request, but a tiny model cannot be trusted to go on calling."""

        async def around_model(self, run, model, request, call_next):
            response = await call_next(request)
            if not request.tools.loaded:  # A summary.
                return response
            call = ToolCall(f"call{len(returned)}", "get_weather", {"city": "Paris"})
            message = Message("assistant", [call] if len(returned) < 16 else [Text("Sunny.")])
            return attrs.evolve(response, message=message, finish_reason="stop")

    agent = Agent(
        kind("local", base_url=URL + path, api_key="none"),
        name="weather",
        max_steps=20,
        settings=SHORT,
        middleware=[ShortSummaries()],
        conversation_store=SQLStore("sqlite://"),
    )
    working = agent.replace(tools=[get_weather], middleware=[KeepCalling(), ShortSummaries()])
    result = working.run_sync("What is the weather in Paris?", conversation_id="c")
    prompts = []
    while len(prompts) < 6 or tokens("".join(returned + prompts)) < 10 * window:
        prompts.append(f"{forecast(window // 50)}Is it warm?")
        result = agent.run_sync(prompts[-1], conversation_id="c")

    assert told(result.messages) == returned and len(returned) == 16
    assert tokens(returned[2]) > window
    assert [message.text for message in result.messages if message.role == "user"][1:] == prompts
    assert len(of(traces.events, HistoryCompacted)) >= 5
    assert "compact\n      chat local" in traces.tree()
    # The server states its window once, and later runs compact before it would refuse.
    assert sum("error.type" in span.attributes for span in traces.all("chat *")) <= 3


# The server's Responses API reports such a reply as completed.
@pytest.mark.parametrize(("kind", "path"), [each for each in FORMATS if each[0] is not OpenAI])
def test_a_reply_that_the_window_cuts_short_is_asked_for_again(traces, window, kind, path):
    model = kind("local", base_url=URL + path, api_key="none", options={"ignore_eos": True})
    agent = Agent(model, name="a", settings=SHORT, middleware=[ShortSummaries()])
    # The server's Messages API drops `ignore_eos`, so the text has to keep the model talking.
    # After one word said two thousand times, its answer is empty.
    line, prompt = " The dragon flew over the hills and the sea.", "Write a long story."
    story = line * ((window - 60) // tokens(line))
    history = [Message.user(prompt), Message.assistant(story)]
    room = window - agent.run_sync(prompt, history=history).usage.input_tokens

    longer = agent.replace(settings=Settings(temperature=0, max_tokens=room + 10))
    assert longer.run_sync(prompt, history=history).steps[-1].usage.output_tokens == room + 10
    assert len(of(traces.events, HistoryCompacted)) == 1
