"""Gemini's format. Recordings are real traffic; every reply written out here is synthetic."""

import base64
import dataclasses
import json

import pytest

from agent_otel import (
    Agent,
    ConfigurationError,
    ProviderError,
    Tool,
    ToolError,
    ToolSearch,
    Usage,
    dump_messages,
    load_messages,
)
from agent_otel.core.events import ReasoningDelta, TextDelta
from agent_otel.core.messages import (
    Attachment,
    HostedCall,
    HostedResult,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from agent_otel.core.model import ModelRequest, ProviderTool, Settings
from agent_otel.providers import Gemini
from tests import recorded

EXCHANGES = [
    pytest.param(exchange["response"], id=f"{name}-{number}")
    for name in recorded.names("gemini") + recorded.names("handoff")
    for number, exchange in enumerate(recorded.exchanges(name))
    if exchange["dialect"] == "gemini"
]


def chunk(*parts, finish="STOP", **candidate):
    candidate |= {"content": {"role": "model", "parts": list(parts)}, "finishReason": finish}
    usage = {"promptTokenCount": 7, "candidatesTokenCount": 3}
    return {"candidates": [candidate], "usageMetadata": usage}


def plain(*parts, **fields):
    return {"body": chunk(*parts, **fields)}


def sse(*chunks):
    return {"sse": "".join(f"data: {json.dumps(c)}\r\n\r\n" for c in chunks)}


OK = plain({"text": "ok"})


def gemini(*responses, model="gemini-3-flash", **options):
    wire = recorded.Replay(responses)
    return Gemini(model, api_key="key", http_client=wire.client, **options), wire


def weather(city: str) -> str:
    """Get the weather."""
    return "sunny"


class Heard:
    def __init__(self):
        self.texts, self.thoughts = [], []
        self.text, self.reasoning = self.texts.append, self.thoughts.append

    def tool_call(self, call_id, name, text):
        pass


async def complete(model, response, *history):
    heard = Heard() if "sse" in response else None
    return await model.complete(ModelRequest((Message.user("hi"), *history), deltas=heard)), heard


def read(response):
    """What a recording holds, found without the product's code."""
    lines = response.get("sse", "").replace("\r", "").split("\n")
    chunks = [json.loads(x[5:]) for x in lines if x.startswith("data:")] or [response["body"]]
    candidates = [c for each in chunks for c in each.get("candidates", [])]
    parts = [p for c in candidates for p in c.get("content", {}).get("parts", [])]
    reason = candidates[-1]["finishReason"] if candidates else "SAFETY"
    return parts, reason, chunks[-1]


def said(parts, thought=False):
    return "".join(p.get("text", "") for p in parts if p.get("thought", False) == thought)


@pytest.mark.parametrize("response", EXCHANGES)
async def test_a_recording_parses_to_what_it_holds(response):
    model, _ = gemini(response)
    if response["status"] != 200:
        with pytest.raises(ProviderError) as caught:
            await complete(model, response)
        error = response["body"]["error"]
        assert (caught.value.status, caught.value.code) == (error["code"], error["status"])
        return
    parts, reason, last = read(response)
    counts = last["usageMetadata"]
    if reason in ("UNEXPECTED_TOOL_CALL", "MALFORMED_FUNCTION_CALL"):
        with pytest.raises(ProviderError) as caught:
            await complete(model, response)
        billed = caught.value.billed
        assert caught.value.code == reason
        assert billed.input_tokens + billed.output_tokens == counts["totalTokenCount"]
        return

    reply, heard = await complete(model, response)

    calls = [p["functionCall"] for p in parts if "functionCall" in p]
    assert reply.text == said(parts)
    assert [(c.name, c.arguments) for c in reply.tool_calls] == [
        (c["name"], c.get("args", {})) for c in calls
    ]
    assert len({c.id for c in reply.tool_calls if c.id}) == len(calls)
    words = {"STOP": "tool_call" if calls else "stop", "MAX_TOKENS": "length"}
    assert reply.finish_reason == words.get(reason, "content_filter")
    assert (reply.id, reply.model) == (last.get("responseId"), last["modelVersion"])
    if "totalTokenCount" in counts:
        usage = reply.usage
        assert usage.input_tokens + usage.output_tokens == counts["totalTokenCount"]
        assert usage.reasoning_tokens == counts.get("thoughtsTokenCount")
        visible = usage.output_tokens - (usage.reasoning_tokens or 0)
        assert visible == counts.get("candidatesTokenCount", 0)
        assert usage.cache_read_tokens == counts.get("cachedContentTokenCount")
    else:
        assert reply.usage == Usage()
    if heard:
        assert ("".join(heard.texts), "".join(heard.thoughts)) == (said(parts), said(parts, True))


def without_call_ids(parts):
    """The parts that must come back as they were: all but unsigned text."""
    kept = [p for p in parts if not p.keys() <= {"text", "thought"}]
    return [
        p | {"functionCall": {"args": {}} | p["functionCall"] | {"id": ""}}
        if "functionCall" in p
        else p
        for p in kept
    ]


@pytest.mark.parametrize(
    "response",
    [e for e in EXCHANGES if e.values[0]["status"] == 200 and read(e.values[0])[1] == "STOP"],
)
async def test_a_stored_reply_goes_back_with_each_signature_on_its_part(response):
    model, wire = gemini(response, OK)
    reply, _ = await complete(model, response)
    results = [ToolResult(call.id, call.name, "done") for call in reply.tool_calls]
    following = Message("tool", results) if results else Message.user("more")

    await complete(model, OK, *load_messages(dump_messages([reply.message, following])))

    parts = read(response)[0]
    _, replayed, answers = (content["parts"] for content in wire.sent[1]["contents"])
    assert without_call_ids(replayed) == without_call_ids(parts)
    assert (said(replayed), said(replayed, True)) == (said(parts), said(parts, True))
    assert [p["functionCall"]["id"] for p in replayed if "functionCall" in p] == [
        p["functionResponse"]["id"] for p in answers if "functionResponse" in p
    ]


async def test_a_streamed_run_sends_the_follow_up_that_was_recorded():
    first, second = recorded.exchanges("gemini/thought-signature-stream")
    model, wire = gemini(first["response"], second["response"])
    country = Tool("get_country", "", {"type": "object", "properties": {}}, lambda: "Mexico")

    async with Agent(model, name="a", tools=[country]).stream("Capital?") as events:
        text = "".join([event.text async for event in events if isinstance(event, TextDelta)])

    assert text == events.result.text == "The capital of Mexico is Mexico City."
    (ours,), (theirs,) = (
        body["contents"][1]["parts"] for body in (wire.sent[1], second["request"]["body"])
    )
    signature = base64.b64decode(ours["thoughtSignature"], validate=True)
    assert signature == base64.urlsafe_b64decode(theirs["thoughtSignature"])
    answer = {"id": ours["functionCall"]["id"], "name": "get_country"}
    assert wire.sent[1]["contents"][2] == {
        "role": "user",
        "parts": [{"functionResponse": answer | {"response": {"output": "Mexico"}}}],
    }
    assert wire.requests[0].url.raw_path.endswith(b":streamGenerateContent?alt=sse")


async def test_code_execution_is_the_providers_own_call():
    response = recorded.exchanges("gemini/code-execution-stream")[0]["response"]
    reply, _ = await complete(gemini(response)[0], response)
    call, result, text = reply.message.parts
    assert (type(call), type(result), type(text)) == (HostedCall, HostedResult, Text)
    assert (call.name, call.id, result.error) == ("code_execution", result.call_id, None)


SEARCHED = [
    {"toolCall": {"id": "s", "toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["rain"]}}},
    {"toolResponse": {"id": "s", "toolType": "GOOGLE_SEARCH_WEB", "response": {}}},
]


@pytest.mark.parametrize("shown", [[], SEARCHED])
async def test_a_web_search_shows_once_and_only_its_parts_go_back(shown):
    grounded = plain(*shown, {"text": "Wet."}, groundingMetadata={"webSearchQueries": ["rain"]})
    model, wire = gemini(grounded, OK)
    agent = Agent(model, name="a", tools=[weather, ProviderTool.web_search()])

    result = await agent.run("Rain?")
    await agent.run("More", history=result.messages)

    (call,) = [part for part in result.messages[1].parts if type(part) is HostedCall]
    assert (call.name, call.arguments) == ("web_search", {"queries": ["rain"]})
    assert wire.sent[0]["tools"][1] == {"googleSearch": {}}
    assert wire.sent[0]["toolConfig"] == {"includeServerSideToolInvocations": True}
    assert wire.sent[1]["contents"][1]["parts"] == [*shown, {"text": "Wet."}]


async def test_unknown_parts_and_reasons_are_kept():
    novel = {"hologram": {"x": 1}, "thoughtSignature": "c2ln"}
    model, wire = gemini(plain(novel, {"text": "See."}, finish="SOMETHING_NEW"), OK)
    agent = Agent(model, name="a")
    await agent.run("More", history=(await agent.run("Hi")).messages)
    assert wire.sent[1]["contents"][1]["parts"] == [novel, {"text": "See."}]


async def test_a_foreign_history_is_signed_and_its_turns_are_joined():
    history = [
        Message.assistant("Welcome."),
        Message("assistant", [Reasoning("hm", native="x"), ToolCall("c1", "weather")], "other"),
        Message("tool", [ToolResult("c1", "weather", "no city", is_error=True)]),
    ]
    model, wire = gemini(OK)
    await Agent(model, name="a").run("Go on", history=history)

    stand_in = base64.b64encode(b"skip_thought_signature_validator").decode()
    call = {"id": "c1", "name": "weather"}
    assert [(c["role"], c["parts"]) for c in wire.sent[0]["contents"]] == [
        ("user", [{"text": "(start)"}]),
        (
            "model",
            [
                {"text": "Welcome."},
                {"functionCall": call | {"args": {}}, "thoughtSignature": stand_in},
            ],
        ),
        ("user", [{"functionResponse": call | {"response": {"error": "no city"}}}]),
        ("user", [{"text": "Go on"}]),
    ]


async def test_a_name_that_starts_with_a_digit_works():
    def fail():
        raise ToolError("expired")

    model, wire = gemini(plain({"functionCall": {"name": "tool.2fa"}}), OK)
    tool = Tool("2fa", "Send a code.", {"type": "object", "properties": {}}, fail)

    result = await Agent(model, name="a", tools=[tool], tool_choice="2fa").run("Hi")

    assert result.steps[0].tool_calls[0].name == "2fa"
    assert wire.sent[0]["tools"][0]["functionDeclarations"][0]["name"] == "tool.2fa"
    forced = {"mode": "ANY", "allowedFunctionNames": ["tool.2fa"]}
    assert wire.sent[0]["toolConfig"] == {"functionCallingConfig": forced}
    answer = wire.sent[1]["contents"][2]["parts"][0]["functionResponse"]
    assert answer["name"] == "tool.2fa" and "expired" in answer["response"]["error"]


async def test_a_searched_tool_is_declared_and_the_last_step_forbids_calls():
    search = plain({"functionCall": {"name": "search_tools", "args": {"query": "weather"}}})
    call = plain({"functionCall": {"name": "weather", "args": {"city": "Oslo"}}})
    model, wire = gemini(search, call, OK)
    tools = [ToolSearch([weather], mode="auto")]
    await Agent(model, name="a", tools=tools, max_steps=2).run("Hi")
    names = [[f["name"] for f in body["tools"][0]["functionDeclarations"]] for body in wire.sent]
    assert names == [["search_tools"], *[["search_tools", "weather"]] * 2]
    assert wire.sent[2]["toolConfig"] == {"functionCallingConfig": {"mode": "NONE"}}


@pytest.mark.parametrize(
    ("name", "effort", "thinking"),
    [
        ("gemini-2.5-flash-lite", "none", {"includeThoughts": False, "thinkingBudget": 0}),
        ("gemini-2.5-flash", "none", {"includeThoughts": False, "thinkingBudget": 128}),
        ("gemini-2.5-pro", "none", {"includeThoughts": False, "thinkingBudget": 128}),
        ("gemini-3-flash", "high", {"includeThoughts": True, "thinkingLevel": "HIGH"}),
    ],
)
async def test_settings(name, effort, thinking):
    model, wire = gemini(OK, model=name, options={"generationConfig": {"topK": 3}})
    settings = Settings(max_tokens=50, temperature=0, reasoning_effort=effort)
    await Agent(model, name="a", instructions="Be brief.", settings=settings).run("Hi")
    config = {"maxOutputTokens": 50, "temperature": 0, "thinkingConfig": thinking, "topK": 3}
    assert wire.sent[0] == {
        "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "generationConfig": config,
    }


@dataclasses.dataclass
class City:
    population: int


@pytest.mark.parametrize(("name", "native"), [("gemini-3-flash", True), ("gemini-2.5-pro", False)])
async def test_typed_output_beside_tools_is_asked_for_in_words_on_older_models(name, native):
    model, wire = gemini(plain({"text": '{"population": 5}'}), model=name)
    result = await Agent(model, name="a", tools=[weather], output_type=City).run("Hi")
    assert result.output == City(5)
    assert ("population" in str(wire.sent[0].get("generationConfig"))) is native
    assert ("population" in str(wire.sent[0].get("systemInstruction"))) is not native


async def test_attachments_in_a_prompt_and_a_tool_result():
    def scan() -> Attachment:
        """Scan a page."""
        return Attachment("application/pdf", b"%PDF")

    model, wire = gemini(plain({"functionCall": {"name": "scan"}}), OK)
    agent = Agent(model, name="a", tools=[scan])
    await agent.run(["Look", Attachment.from_url("https://example.com/a.png")])

    prompt, _, _, files = (content["parts"] for content in wire.sent[1]["contents"])
    linked = {"mimeType": "image/png", "fileUri": "https://example.com/a.png"}
    assert prompt[1] == {"fileData": linked}
    assert files[1] == {"inlineData": {"mimeType": "application/pdf", "data": "JVBERg=="}}
    with pytest.raises(ConfigurationError, match="convert it to PNG"):
        await agent.run([Attachment("image/svg+xml", b"<svg/>")])


@pytest.mark.parametrize(
    ("base_url", "expected"),
    [
        (None, "https://generativelanguage.googleapis.com/v1beta"),
        ("http://v1/", "http://v1/v1beta"),
        ("http://proxy/v1beta", "http://proxy/v1beta"),
        ("http://proxy/v1/publishers/google", "http://proxy/v1/publishers/google"),
    ],
)
async def test_the_url_has_one_version_and_a_quoted_name(base_url, expected, monkeypatch):
    monkeypatch.delenv("GOOGLE_GEMINI_BASE_URL", raising=False)
    model, wire = gemini(OK, model="models/a b?c", base_url=base_url)
    await Agent(model, name="a").run("Hi")
    assert str(wire.requests[0].url) == f"{expected}/models/a%20b%3Fc:generateContent"
    assert wire.requests[0].headers["x-goog-api-key"] == "key"


THINKING = chunk({"text": "hm", "thought": True}, finish=None)


@pytest.mark.parametrize(
    ("response", "code"),
    [
        (sse(THINKING), "incomplete_stream"),
        (sse(THINKING, {"error": {"code": 503, "status": "UNAVAILABLE"}}), "UNAVAILABLE"),
        (sse(THINKING, chunk(finish="MALFORMED_FUNCTION_CALL")), "MALFORMED_FUNCTION_CALL"),
        (sse(THINKING, chunk(finish="OTHER")), "OTHER"),
    ],
)
async def test_a_failed_stream_fails_over_and_is_billed(response, code):
    broken, _ = gemini(response)
    backup, _ = gemini(sse(chunk({"text": "ok"})), model="backup")
    async with Agent([broken, backup], name="a").stream("Hi") as events:
        seen = [event async for event in events]
    assert {e.exception.code for e in seen if hasattr(e, "exception")} == {code}
    assert [e.text for e in seen if isinstance(e, ReasoningDelta)] == ["hm"]
    assert (events.result.text, events.result.usage.input_tokens) == ("ok", 14)


@pytest.mark.parametrize("body", [{}, {"candidates": []}, {"candidates": [{}]}, [], "hello"])
async def test_a_200_that_is_no_reply_is_an_error(body):
    with pytest.raises(ProviderError):
        await Agent(gemini({"body": body})[0], name="a", retries=0).run("Hi")


async def test_a_gateways_done_event_is_no_part_of_the_reply():
    without_usage = {"candidates": chunk({"text": "Hi."})["candidates"]}
    model, _ = gemini({"sse": sse(without_usage)["sse"] + "data: [DONE]\r\n\r\n"})
    async with Agent(model, name="a", retries=0).stream("Hi") as events:
        assert [event.text async for event in events if isinstance(event, TextDelta)] == ["Hi."]
