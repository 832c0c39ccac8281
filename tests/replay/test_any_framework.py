"""`FakeProvider.from_trace` gives any framework's recorded answers to any client."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from agent_otel import Agent, ConfigurationError, ProviderError, ToolSearch
from agent_otel.testing import FakeProvider, ScriptedModel, ScriptError, call, reasoning, search

from .support import refund, support

TRACES = Path(__file__).parents[1] / "cli" / "frameworks"
FORMATS = ["openai", "chat", "anthropic", "gemini", "bedrock"]


@pytest.mark.parametrize("path", sorted(TRACES.glob("*.json")), ids=lambda path: path.stem)
async def test_each_trace_plays_in_each_format(path):
    def issue_refund(order: int) -> str:
        refunded.append(order)
        return "ok"

    for format in FORMATS:
        refunded = []
        agent = support(FakeProvider.from_trace(format, path).model(), [issue_refund])
        result = await agent.run("Refund order 41")
        assert (refunded, result.usage.input_tokens) == ([41], 2200) and "efunded" in result.text
    with pytest.raises(ScriptError, match="more answers"):
        await agent.run("Again")


@pytest.mark.skipif(
    "AGENT_OTEL_TEST_FRAMEWORKS" not in os.environ, reason="needs an environment with them"
)
@pytest.mark.parametrize(
    ("framework", "format", "trace"),
    [
        ("pydantic_ai", "chat", "pydantic_ai"),
        ("openai_agents", "openai", "openai_agents_otel"),
        ("langchain", "chat", "langchain_openinference"),
    ],
)
def test_the_real_frameworks_run_offline(framework, format, trace):
    fake = FakeProvider.from_trace(format, TRACES / f"{trace}.json")
    python = Path(os.environ["AGENT_OTEL_TEST_FRAMEWORKS"], "bin", "python")
    with fake.serve() as url:
        command = [python, Path(__file__).with_name("clients.py"), framework, url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("refunding 41\n") and "efunded" in done.stdout, done.stderr
    assert (len(fake.requests), fake.refusals) == (2, [])


@pytest.mark.parametrize("format", FORMATS)
async def test_our_own_long_answers_and_searches_come_back(recorder, format):
    tools, answer = [ToolSearch([refund], mode="auto")], "Done. " * 2000
    script = [search("refund", "refund"), [reasoning("Hm."), call("refund", order=1)], answer]
    await support(ScriptedModel(script), tools, **recorder.on).run("go")
    model = FakeProvider.from_trace(format, recorder.save()).model()
    result = await support(model, tools).run("go")
    assert (result.text, result.messages[-2].parts[-1].content) == (answer, "refunded 1")


async def test_agents_that_ran_side_by_side_may_ask_in_another_order(recorder):
    def boss(model, helpers_model, late, **options):
        async def ask(word: str) -> str:
            await asyncio.sleep(0.05 * (word == late))
            return (await Agent(helpers_model, name="helper").run(word)).text

        return support(model, [ask], **options)

    script = ScriptedModel([[call("ask", word="a"), call("ask", word="b")], "Done."])
    await boss(script, ScriptedModel(["A", "B"]), late="b", **recorder.on).run("go")
    model = FakeProvider.from_trace("chat", recorder.save()).model()
    result = await boss(model, model, late="a").run("go")
    assert [part.content for part in result.messages[2].parts] == ["A", "B"]


async def test_a_failure_that_ended_the_run_is_served_again(recorder):
    with pytest.raises(ProviderError):
        model = ScriptedModel([call("refund", order=1), ProviderError(status=529)])
        await support(model, retries=0, **recorder.on).run("go")
    with pytest.raises(ProviderError, match="529"):
        await support(FakeProvider.from_trace("anthropic", recorder.save()).model()).run("go")


async def test_a_trace_without_content_is_refused(recorder):
    await support(ScriptedModel(["Hi."]), **recorder.on).run("go", capture_content=False)
    with pytest.raises(ConfigurationError, match="model call 1 of support has no content"):
        FakeProvider.from_trace("chat", recorder.save())


async def test_a_deeply_nested_request_is_answered():
    fake = FakeProvider.from_trace("chat", TRACES / "pydantic_ai.json")
    nested = "[" * 2000 + "]" * 2000
    body = f'{{"model": "m", "messages": [{{"role": "user", "content": "Go"}}], "x": {nested}}}'
    response = await fake.http_client.post("http://fake.invalid/chat/completions", content=body)
    assert response.status_code == 200
