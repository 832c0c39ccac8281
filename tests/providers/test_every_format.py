"""What must hold alike in all five formats. All traffic here is synthetic."""

import base64
import gzip
import io
import json
from pathlib import Path

import attrs
import httpx
import pytest
from aiohttp import test_utils, web

from agent_otel import (
    Attachment,
    ConfigurationError,
    Message,
    Middleware,
    ProviderError,
    Settings,
    TextDelta,
    ToolCall,
    ToolSearch,
)
from agent_otel.core.messages import ToolResult
from agent_otel.providers import Anthropic, AzureOpenAI, Bedrock, Gemini, OpenAI, OpenAICompatible
from agent_otel.testing import FakeProvider, call, search
from tests.providers import replies, test_anthropic, test_bedrock
from tests.providers.replies import agent, ping, streamed

every_format = pytest.mark.parametrize(
    "format", ["openai", "chat", "anthropic", "gemini", "bedrock"]
)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("name", "format", "key", "url", "provider"),
    [
        ("openai", "openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", "openai"),
        ("azure", "openai", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "azure.ai.openai"),
        ("anthropic", "anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "anthropic"),
        ("gemini", "gemini", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "gcp.gemini"),
        (
            "bedrock",
            "bedrock",
            "AWS_BEARER_TOKEN_BEDROCK",
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
            "aws.bedrock",
        ),
        ("openai-chat", "chat", "OPENAI_API_KEY", "OPENAI_BASE_URL", "openai"),
        ("groq", "chat", "GROQ_API_KEY", "GROQ_BASE_URL", "groq"),
        ("deepseek", "chat", "DEEPSEEK_API_KEY", "DEEPSEEK_BASE_URL", "deepseek"),
        ("mistral", "chat", "MISTRAL_API_KEY", "MISTRAL_BASE_URL", "mistral"),
        ("openrouter", "chat", "OPENROUTER_API_KEY", "OPENROUTER_BASE_URL", "openrouter"),
        ("xai", "chat", "XAI_API_KEY", "XAI_BASE_URL", "x_ai"),
        ("ollama", "chat", "OLLAMA_API_KEY", "OLLAMA_BASE_URL", "ollama"),
    ],
)
async def test_each_name_finds_a_deferred_tool_with_its_usual_variables(
    monkeypatch, name, format, key, url, provider, streams
):
    fake = FakeProvider(format, [[search("ping", ["ping"]), call("ping")], "Done."])

    async def relay(got):
        assert any(value.endswith("its-key") for value in got.headers.values())
        answer = await fake.http_client.post(
            str(got.url), headers=got.raw_headers, content=await got.read()
        )
        return web.Response(status=answer.status_code, body=answer.content)

    async with test_utils.RawTestServer(relay) as server:
        monkeypatch.setenv(key, "its-key")
        monkeypatch.setenv(url, str(server.make_url("")))
        runner = agent(f"{name}:m", tools=[ToolSearch([ping], mode="auto")])
        result = (await streamed(runner))[0] if streams else await runner.run("Hi")

    assert (result.text, result.provider) == ("Done.", provider)
    assert result.messages[-2].parts[0].content == "pong"
    assert ("search_tools" in json.dumps(fake.requests[0])) == (name not in ("openai", "anthropic"))


@every_format
async def test_an_invented_name_is_made_legal_for_its_own_model_unless_it_is_signed(format):
    fake = FakeProvider(format, [call("multi_tool_use.parallel"), "ok"])
    await agent(fake.model(), tools=[ping]).run("Hi")
    sent = json.dumps(fake.requests[1])
    signed = format == "gemini"  # Which takes dots.
    assert ('"name": "multi_tool_use_parallel"' in sent) != signed
    assert ('"name": "multi_tool_use.parallel"' in sent) == signed


@every_format
async def test_a_file_waits_for_results_that_come_in_a_later_message(format):
    image = Attachment("image/png", b"png")
    history = [
        Message.user("Hi"),
        Message("assistant", [ToolCall("a", "ping"), ToolCall("b", "ping")]),
        Message("tool", [ToolResult("a", "ping", "", attachments=(image,))]),
        Message("tool", [ToolResult("b", "ping", "pong")]),
    ]
    fake = FakeProvider(format, ["ok"])
    assert (await agent(fake.model(), tools=[ping]).run(history=history)).text == "ok"
    assert json.dumps(fake.requests).count(base64.b64encode(b"png").decode()) == 1


@every_format
@pytest.mark.parametrize("greeting", ["", "Hello."])
async def test_a_history_may_open_with_the_assistant(format, greeting):
    fake = FakeProvider(format, ["ok"])
    result = await agent(fake.model()).run("Hi", history=[Message.assistant(greeting)])
    assert result.text == "ok"


async def test_gemini_gets_no_empty_text():
    fake = FakeProvider("gemini", ["ok"])
    await agent(fake.model()).run("")
    assert fake.requests[0]["contents"] == [{"role": "user", "parts": [{"text": "(empty)"}]}]


@every_format
async def test_middleware_may_hand_the_choice_back_with_auto(format):
    class Release(Middleware):
        async def around_model(self, run, model, request, call_next):
            return await call_next(attrs.evolve(request, tool_choice="auto"))

    fake = FakeProvider(format, ["ok", "ok"])
    await agent(fake.model(), tools=[ping]).run("Hi")
    await agent(fake.model(), tools=[ping], tool_choice="ping", middleware=[Release()]).run("Hi")
    assert fake.requests[0] == fake.requests[1]


def data(*events):
    return {"sse": "".join(f"data: {json.dumps(event)}\n\n" for event in events)}


HALVES = ["a\ud83e", "\udd8ab"]
SPLIT_EMOJI = {
    OpenAI: data(
        *({"type": "response.output_text.delta", "delta": half} for half in HALVES),
        {"type": "response.completed", "response": {"output": [replies.said("a🦊b")]}},
    ),
    OpenAICompatible: data(
        *({"choices": [{"delta": {"content": half}}]} for half in HALVES),
        {"choices": [{"finish_reason": "stop"}]},
    ),
    Anthropic: data(test_anthropic.START, *test_anthropic.words(*HALVES), *test_anthropic.ending()),
    Gemini: data(
        *({"candidates": [{"content": {"parts": [{"text": half}]}}]} for half in HALVES),
        {"candidates": [{"finishReason": "STOP"}]},
    ),
    Bedrock: test_bedrock.stream(
        *(test_bedrock.delta(0, text=half) for half in HALVES), test_bedrock.END
    ),
}


@pytest.mark.parametrize("kind", SPLIT_EMOJI)
async def test_no_delta_holds_half_an_emoji(kind):
    model, _ = replies.serve(kind, "m", [SPLIT_EMOJI[kind]], base_url="http://127.0.0.1:1")
    result, events = await streamed(agent(model))
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["a", "🦊b"]
    assert result.text == "a🦊b"


@pytest.mark.parametrize("format", ["openai", "chat"])
@pytest.mark.parametrize(("name", "kept"), [("gpt-5.4", False), ("o3", False), ("qwen3", True)])
async def test_only_openais_reasoning_models_lose_their_temperature(format, name, kept):
    fake = FakeProvider(format, ["ok"])
    settings = Settings(temperature=0, reasoning_effort="low")
    await agent(fake.model(name), settings=settings).run("Hi")
    assert ("temperature" in fake.requests[0]) == kept


FIELDS = "additionalModelRequestFields"


def claude(format, name, thinking):
    fake = FakeProvider(format, [call("ping"), "ok", "ok"])
    options = {"thinking": thinking} if format == "anthropic" else {FIELDS: {"thinking": thinking}}
    return fake.model(name, options=options), fake


def thinking_sent(fake):
    return [body.get(FIELDS, body).get("thinking") for body in fake.requests]


BUDGET = {"type": "enabled", "budget_tokens": 2000}
claude_formats = pytest.mark.parametrize("format", ["anthropic", "bedrock"])


@claude_formats
async def test_a_prompt_straight_after_foreign_results_does_not_turn_thinking_on(format):
    model, fake = claude(format, "claude-sonnet-4-5", BUDGET)
    runner = agent(model, tools=[ping])
    first = await runner.run("Go on", history=[Message.user("Hi"), *test_bedrock.FOREIGN])
    await runner.run("More", history=first.messages)
    assert thinking_sent(fake) == [None, None, BUDGET]


@claude_formats
async def test_adaptive_thinking_stays_beside_a_forced_call(format):
    model, fake = claude(format, "claude-sonnet-4-6", {"type": "adaptive"})
    await agent(model, tools=[ping], tool_choice="required").run("Hi")
    assert thinking_sent(fake) == [{"type": "adaptive"}] * 2


@claude_formats
async def test_thinking_in_options_takes_the_temperature_away(format):
    model, fake = claude(format, "claude-sonnet-4-5", BUDGET)
    await agent(model, tools=[ping], settings=Settings(temperature=0)).run("Hi")
    assert "temperature" not in json.dumps(fake.requests)
    assert thinking_sent(fake) == [BUDGET] * 2


def test_options_must_be_a_dict():
    with pytest.raises(ConfigurationError, match="options is a dict"):
        OpenAI("m", options=Settings(temperature=0))


@pytest.mark.parametrize(
    ("keyword", "value", "advice"),
    [("headers", [("x-team", "a")], "headers is a dict"), ("price", (1, 2), "price is a Price")],
)
def test_a_keyword_of_the_wrong_type_is_named(keyword, value, advice):
    with pytest.raises(ConfigurationError, match=advice):
        OpenAI("m", **{keyword: value})


@pytest.mark.parametrize(
    ("cls", "path", "keywords"),
    [
        (OpenAI, "/v1", {}),
        (AzureOpenAI, "", {}),
        (Anthropic, "/v1", {}),
        (Anthropic, "/v1/projects/p/locations/global", {}),
        (Gemini, "/v1beta", {}),
        (Gemini, "", {"project": "p"}),
        (OpenAICompatible, "", {"provider": "groq"}),
    ],
)
async def test_a_query_in_the_base_url_changes_nothing_else(monkeypatch, cls, path, keywords):
    urls = []

    def refuse(request):
        urls.append(str(request.url))
        return httpx.Response(400)

    client = httpx.AsyncClient(transport=httpx.MockTransport(refuse))
    for query in ("", "?team=a/"):
        url = f"http://127.0.0.1{path}{query}"
        monkeypatch.setenv("GROQ_BASE_URL", url)
        given = None if cls is OpenAICompatible else url
        with pytest.raises(ProviderError):
            await agent(cls("m", api_key="k", base_url=given, http_client=client, **keywords)).run(
                "Hi"
            )
    assert urls[1] == f"{urls[0]}?team=a/"


@pytest.mark.parametrize("data", [Path("cat.png"), io.BytesIO(b"png")])
def test_an_attachments_data_must_be_bytes(data):
    with pytest.raises(ConfigurationError, match="data is bytes"):
        Attachment("image/png", data)


def test_a_compressed_file_is_not_taken_for_what_it_holds(tmp_path):
    path = tmp_path / "orders.csv.gz"
    path.write_bytes(gzip.compress(b"city"))
    with pytest.raises(ConfigurationError, match="unpack"):
        Attachment.from_path(path)


@pytest.mark.parametrize(
    "given",
    [{"url": "data:text/plain,caf%C3%A9%20au,lait"}, {"data": memoryview("café au,lait".encode())}],
)
async def test_a_text_file_is_read_from_any_data_url_or_buffer(given):
    fake = FakeProvider("chat", ["Read."])
    await agent(fake.model()).run(["Read it.", Attachment("text/plain", **given)])
    assert "<file>\ncafé au,lait\n</file>" in fake.requests[0]["messages"][-1]["content"][1]["text"]


async def test_a_count_that_is_no_number_is_unknown():
    said = {"type": "message", "content": [{"type": "output_text", "text": "Hi."}]}
    usage = {"input_tokens": "10", "output_tokens": 5}
    body = {"status": "completed", "output": [said], "usage": usage}
    client = httpx.AsyncClient(
        transport=httpx.MockTransport(lambda _: httpx.Response(200, json=body))
    )
    model = OpenAI("m", api_key="k", base_url="http://127.0.0.1", http_client=client)
    result = await agent(model).run("Hi")
    assert (result.text, result.usage.input_tokens, result.usage.output_tokens) == ("Hi.", None, 5)


def test_max_tokens_read_from_a_setting_is_named():
    with pytest.raises(ConfigurationError, match="not '100'"):
        Settings(max_tokens="100")
