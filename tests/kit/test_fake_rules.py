"""The fakes take what the real APIs took, and each rule refuses a request that breaks it."""

import copy
import re

import pytest

from agent_otel import Agent, ToolSearch
from agent_otel.testing import FakeProvider, call, reasoning, search
from tests import recorded

from .bodies import post

FORMATS = {"openai-responses": "openai", "openai-chat": "chat"}
DIALECTS = ["openai-responses", "openai-chat", "anthropic", "gemini", "bedrock", "handoff"]


# Gemini 2.5 Flash took a thinking budget of 0 until December 2026, and InvokeModel has no fake.
NOT_REPLAYED = {"gemini/max-tokens", "anthropic/bedrock-invoke"}


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_requests_that_real_apis_accepted_are_accepted(dialect):
    for name in set(recorded.names(dialect)) - NOT_REPLAYED:
        for exchange in recorded.exchanges(name):
            if exchange["response"]["status"] == 200:
                response = await replay(exchange)
                assert response.status_code == 200, f"{name}: {response.text}"


@pytest.mark.parametrize("format", ["chat", "openai"])
async def test_a_client_may_send_null_for_no_tools(format):
    fields = {"tools": None, "stream_options": None}
    assert (await post(FakeProvider(format, ["Hi."]), "gpt-4.1", fields)).status_code == 200


@pytest.mark.parametrize(
    "name",
    [
        "bedrock/error-400-malformed-input",
        "bedrock/error-400-missing-field",
        "openai-responses/deepseek-error-400-interleaved-calls",
        "openai-responses/error-400-invalid-file-data",
        "openai-responses/error-400-orphan-reasoning",
    ],
)
async def test_histories_that_real_apis_refused_are_refused(name):
    exchanges = recorded.exchanges(name)
    statuses = [(await replay(exchange)).status_code for exchange in exchanges]
    assert statuses == [exchange["response"]["status"] for exchange in exchanges]


@pytest.mark.parametrize(
    "name",
    [
        "anthropic/error-400-bad-parameter",
        "bedrock/error-400-unsupported-block",
        "bedrock/error-400-unsupported-field",
        "openai-chat/error-400-invalid-content",
        "openai-chat/error-400-unsupported-option",
        "openai-chat/error-400-unsupported-role",
        "openai-responses/error-400-bad-parameter",
    ],
)
async def test_settings_and_media_are_refused_in_the_real_apis_words(name):
    exchange = recorded.exchanges(name)[-1]
    real, response = exchange["response"], await replay(exchange)
    real["body"].pop("request_id", None)
    assert (response.status_code, response.json()) == (real["status"], real["body"])


async def replay(exchange):
    dialect, request = exchange["dialect"], exchange["request"]
    fake = FakeProvider(FORMATS.get(dialect, dialect), ["ok"], check_signatures=False)
    headers = {"anthropic-version": "2023-06-01"}
    return await fake.http_client.post(request["url"], json=request["body"], headers=headers)


def lookup() -> str:
    """Look something up."""
    return "found"


def refund() -> str:
    """Refund an order."""
    return "refunded"


@pytest.mark.parametrize(
    "item",
    [
        {"type": "tool_reference", "tool_name": "absent"},
        {"type": "tool_reference"},
        {"cache_control": {"type": "ephemeral"}},
    ],
)
async def test_arguments_that_look_like_blocks_are_only_data(item):
    def save(items: list[dict]) -> str:
        return "saved"

    fake = FakeProvider("anthropic", [call("save", items=[item] * 5), "Done."])
    assert (await Agent(fake.model(), name="support", tools=[save]).run("Go")).text == "Done."


GONE = object()
THINKING = {"type": "enabled", "budget_tokens": 1024}
MARKED = {"type": "text", "text": "x", "cache_control": {"type": "ephemeral"}}
PDF = {"document": {"name": "a", "format": "pdf", "source": {"bytes": ""}}}

# A rule's words, then the edits that break it in the last request of a good run. In a path,
# `[x]` is the first item of a list whose repr holds x.
RULES = {
    ("anthropic", "claude-sonnet-4-6"): [
        ("Malformed.*max_tokens", {"max_tokens": GONE}),
        ("version header", {"@anthropic-version": ""}),
        ("no {'temperature'}", {"@anthropic-version": "2026-10-21", "temperature": 0}),
        ("no results", {"messages.2": GONE}),
        ("no call", {"messages.1.content.['tool_use']": GONE}),
        ("does not match", {"messages.1.content.['tool_use'].id": "a:b"}),
        ("call id must be unique", {"messages.1.content.+": "=messages.1.content.['tool_use']"}),
        ("Invalid signature", {"messages.1.content.0.thinking": "Altered."}),
        ("Invalid signature", {"model": "claude-opus-4-6"}),
        ("Invalid signature", {"@x-api-key": "another"}),
        ("Invalid signature", {"messages.1.content.0": {"type": "redacted_thinking", "data": "x"}}),
        ("server's own", {"messages.2.content.0.tool_use_id": "=messages.1.content.[srvtoolu].id"}),
        ("no server_tool_use", {"messages.1.content.[server_tool_use]": GONE}),
        (
            "lost its result",
            {
                "messages.1.content.[tool_references]": GONE,
                "messages.+": {"role": "assistant", "content": "Done."},
            },
        ),
        ("paused turn", {"messages.+": {"role": "assistant", "content": "Well,"}}),
        ("not found in available", {"tools.[refund]": GONE}),
        ("All tools", {"tools.[lookup]": GONE, "tools.[tool_search]": GONE}),
        ("cannot have cache_control", {"tools.[refund].cache_control": {"type": "ephemeral"}}),
        ("maximum of 4", {"system": [MARKED] * 5}),
        ("tool name 'a.b'", {"tools.[lookup].name": "a.b"}),
        ("blank", {"messages.0.content": " \n"}),
        ("empty content", {"messages.0.content": []}),
        ("Unexpected role", {"messages.0.role": "system"}),
        ("come first", {"messages.2.content": [MARKED, "=messages.2.content.0"]}),
        ("namespace", {"messages.1.content.['tool_use'].namespace": "refund"}),
        ("must be an object", {"messages.1.content.['tool_use'].input": "{}"}),
        (
            "not be empty",
            {"messages.2.content.0.is_error": True, "messages.2.content.0.content": ""},
        ),
        (
            "be mixed",
            {"messages.2.content.0.content.+": {"type": "tool_reference", "name": "refund"}},
        ),
        ("absent tool", {"tool_choice": {"type": "tool", "name": "x"}}),
        ("is forced", {"thinking": THINKING, "tool_choice": {"type": "any"}}),
        ("start with a thinking", {"thinking": THINKING, "messages.1.content.0": GONE}),
        ("out of range", {"thinking": THINKING, "max_tokens": 1024}),
        ("must be 1", {"thinking": THINKING, "temperature": 0}),
    ],
    ("anthropic", "claude-fable-5-1"): [
        ("has changed", {"thinking": GONE, "system": "New."}),
        ("has changed", {"thinking": GONE, "tools.[lookup]": GONE}),
        ("has changed", {"thinking": GONE, "messages.0.content": "Edited."}),
        ("beta header", {"@anthropic-beta": ""}),
    ],
    ("openai", "gpt-5.4"): [
        ("No output", {"input.[function_call_output]": GONE}),
        ("No call", {"input.['function_call']": GONE}),
        ("does not match", {"input.['function_call'].call_id": "c" * 65}),
        ("item id must be unique", {"input.+": "=input.['function_call']"}),
        ("call id must be unique", {"input.-1": "=input.-2", "input.-1.id": "fc_2"}),
        ("id like fc_", {"input.['function_call'].id": "toolu_1"}),
        ("Missing namespace", {"input.['function_call'].namespace": GONE}),
        ("Invalid signature", {"input.1.encrypted_content": "foreign"}),
        ("Invalid signature", {"@authorization": "Bearer another"}),
        ("following item", {"input.2.id": GONE}),
        ("without its reasoning", {"input.1": GONE}),
        ("store is false", {"input.1.encrypted_content": GONE, "store": False}),
        ("at least one deferred", {"tools.[refund]": GONE}),
        ("require tool_search", {"tools.[tool_search]": GONE}),
        ("absent tool", {"tool_choice": {"type": "function", "name": "x"}}),
        ("must be a string", {"input.['function_call'].arguments": {}}),
        ("No input_text", {"input.2.content": [{"type": "input_text", "text": "x"}]}),
        ("Unknown fields", {"input.['function_call'].caller_x": 1}),
        ("Unexpected role", {"input.0.role": "tool"}),
    ],
    ("chat", "gpt-4.1"): [
        ("no results", {"messages.2": GONE}),
        ("no call", {"messages.1": GONE}),
        ("does not match", {"messages.1.tool_calls.0.id": "c" * 41}),
        ("must be unique", {"messages.1.tool_calls.+": "=messages.1.tool_calls.0"}),
        ("must not be empty", {"messages.1.tool_calls": []}),
        ("content or tool_calls", {"messages.+": {"role": "assistant", "content": None}}),
        ("string of JSON", {"messages.1.tool_calls.0.function.arguments": '{"cut'}),
        ("only text", {"messages.2.content": [{"type": "image_url"}]}),
        ("1 to 128", {"tools": ["=tools.0"] * 129}),
        ("'tool_search'", {"tools.+": {"type": "tool_search"}}),
        ("defer_loading", {"tools.0.defer_loading": True}),
        ("needs tools", {"tools": GONE, "tool_choice": "none"}),
        ("Unknown tool_choice", {"tool_choice": "any"}),
        ("needs stream", {"stream_options": {}}),
        (r"\{9\}", {"model": "mistral-large"}),
        (
            "Missing reasoning_content",
            {"model": "deepseek-chat", "messages.1.reasoning_content": GONE},
        ),
        ("reserved", {"model": "grok-4", "tools.0.function.name": "tool_search"}),
    ],
    ("chat", "mistral-large"): [
        ("after role 'tool'", {"messages.+": {"role": "user", "content": "And?"}}),
    ],
    ("chat", "anthropic/claude-sonnet-4.6"): [
        ("Invalid signature", {"messages.1.reasoning_details.0.text": "Altered."}),
    ],
    ("gemini", "gemini-3-flash-preview"): [
        ("missing its thought", {"contents.1.parts.[functionCall].thoughtSignature": GONE}),
        ("Invalid signature", {"contents.1.parts.[functionCall].thoughtSignature": "Zm9yZWlnbg=="}),
        (
            "Invalid signature",
            {"contents.1.parts.0.thoughtSignature": "=contents.1.parts.-1.thoughtSignature"},
        ),
        ("no results", {"contents.2.parts": [{"text": "Never mind."}]}),
        ("no call", {"contents.2.parts.0.functionResponse.name": "other"}),
        ("after a user turn", {"contents.0": GONE}),
        ("last turn", {"contents.+": {"role": "model", "parts": [{"text": "Well,"}]}}),
        ("Unexpected role", {"contents.1.role": "assistant"}),
        ("parts must not", {"contents.0.parts": []}),
        ("one data field", {"contents.0.parts": [{}]}),
        ("must be an object", {"contents.2.parts.0.functionResponse.response": "text"}),
        ("does not match", {"tools.0.functionDeclarations.0.name": "1st"}),
        (
            "needs function",
            {"tools": GONE, "toolConfig": {"functionCallingConfig": {"mode": "ANY"}}},
        ),
    ],
    ("bedrock", "us.anthropic.claude-sonnet-4-6"): [
        ("need toolConfig", {"toolConfig": GONE}),
        ("needs tools", {"toolConfig.tools": []}),
        (r"\['none'\]", {"toolConfig.toolChoice": {"none": {}}}),
        ("description", {"toolConfig.tools.0.toolSpec.description": ""}),
        ("defer_loading", {"toolConfig.tools.0.toolSpec.defer_loading": True}),
        ("start with user", {"messages.0": GONE}),
        ("alternate", {"messages.+": "=messages.0"}),
        ("no results", {"messages.-1": GONE}),
        ("no call", {"messages.1.content.[toolUse]": GONE}),
        ("does not match", {"messages.1.content.-1.toolUse.toolUseId": "a/b"}),
        ("must be unique", {"messages.3.content.+": "=messages.1.content.-1"}),
        ("Invalid signature", {"messages.1.content.0.reasoningContent.reasoningText.text": "x"}),
        ("block is blank", {"messages.0.content.+": {"text": ""}}),
        ("blank content", {"messages.0.content": [{"text": "\n"}]}),
        ("needs a text block", {"messages.0.content": [PDF]}),
        ("name must be unique", {"messages.0.content": [{"text": "See."}, PDF, PDF]}),
        (
            "name 'a.pdf'",
            {"messages.0.content.+": PDF, "messages.0.content.1.document.name": "a.pdf"},
        ),
        (
            "start with a thinking",
            {"additionalModelRequestFields": {"thinking": THINKING}, "messages.1.content.0": GONE},
        ),
    ],
}


def locate(body, path):
    """The container that a dotted path ends in, and the key there."""
    container, key = {"": body}, ""
    for step in path.split("."):
        container, key = container[key], step
        if step.startswith("["):
            key = next(at for at, item in enumerate(container) if step[1:-1] in repr(item))
        elif isinstance(container, list):
            key = slice(len(container), None) if step == "+" else int(step)
    return container, key


def resolve(body, value):
    """`=path` stands for what is at that path."""
    if isinstance(value, str) and value.startswith("="):
        container, key = locate(body, value[1:])
        value = container[key]
    return [resolve(body, v) for v in value] if isinstance(value, list) else copy.deepcopy(value)


@pytest.mark.parametrize(
    ("format", "model", "words", "edits"),
    [
        pytest.param(*key, *rule, id=f"{key[0]} {rule[0]}")
        for key, rules in RULES.items()
        for rule in rules
    ],
)
async def test_a_broken_rule_is_refused(format, model, words, edits):
    first = [reasoning("Let me see."), "Looking.", search("refund", ["refund"]), call("refund")]
    fake, sent = FakeProvider(format, [first, "Done.", "Accepted."]), []

    async def keep(request):
        sent.append(request)

    fake.http_client.event_hooks["request"].append(keep)
    options = {"provider": "mistral"} if "mistral" in model else {}
    tools = [lookup, ToolSearch([refund], mode="auto")]
    await Agent(fake.model(model, **options), name="support", tools=tools).run("Go")
    body, url, headers = fake.requests[-1], sent[-1].url, dict(sent[-1].headers)
    headers.pop("content-length")
    assert (await fake.http_client.post(url, json=body, headers=headers)).status_code == 200

    for path, value in edits.items():
        if path.startswith("@"):
            headers[path[1:]] = value
            continue
        container, key = locate(body, path)
        if value is GONE:
            del container[key]
        else:
            container[key] = resolve(body, [value] if path.endswith("+") else value)
    response = await fake.http_client.post(url, json=body, headers=headers)
    assert response.status_code == 400
    [refusal] = fake.refusals
    assert re.search(words, refusal)
