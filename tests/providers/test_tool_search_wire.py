"""Tool search as OpenAI and Anthropic are sent it. Cases that name no recording are synthetic."""

import pytest

from agent_otel import ConfigurationError, ToolSearch, ToolsSearched, tool
from agent_otel.providers import Anthropic, AzureOpenAI, OpenAI, OpenAICompatible
from tests.providers import replies
from tests.providers.replies import (
    agent,
    anthropic,
    function_call,
    get_exchange_rate,
    message,
    openai,
    ping,
    response,
    said,
    stock_lookup,
    text,
    tool_use,
)

DEFERRED = [get_exchange_rate, stock_lookup]
GPT_OK, CLAUDE_OK = response(said("ok")), message(text("ok"))
BOTH = pytest.mark.parametrize(("make", "ok"), [(openai, GPT_OK), (anthropic, CLAUDE_OK)])


async def first_request(make, ok, *tools, **keywords):
    model, wire = make(ok)
    await agent(model, tools=tools, **keywords).run("Hi")
    return wire.sent[0]


async def replay(make, name, search):
    """Run a recording, and give its result, requests and searches."""
    responses = replies.responses_of(name)
    model, wire = make(*responses)
    events = []
    runner = agent(model, tools=[search], listeners=[events.append])
    if "sse" in responses[0]:
        result, _ = await replies.streamed(runner)
    else:
        result = await runner.run("Hi")
    return result, wire.sent, [event for event in events if isinstance(event, ToolsSearched)]


def claude_search(strategy):
    name = f"tool_search_tool_{strategy}"
    return {"type": f"{name}_20251119", "name": name}


@pytest.mark.parametrize(
    ("make", "ok", "strategy", "entry"),
    [
        (openai, GPT_OK, [], {"type": "tool_search"}),
        (openai, GPT_OK, ["bm25"], {"type": "tool_search"}),
        (anthropic, CLAUDE_OK, [], claude_search("regex")),
        (anthropic, CLAUDE_OK, ["bm25"], claude_search("bm25")),
    ],
)
async def test_wrapped_tools_follow_the_search_entry_deferred(make, ok, strategy, entry):
    plain = (await first_request(make, ok, ping, *DEFERRED))["tools"]
    sent = await first_request(make, ok, ping, ToolSearch(DEFERRED, *strategy))
    assert sent["tools"] == [plain[0], entry, *[{**t, "defer_loading": True} for t in plain[1:]]]
    assert not any("defer_loading" in definition for definition in plain)


@BOTH
async def test_the_wrapper_may_hold_every_tool(make, ok):
    sent = await first_request(make, ok, ToolSearch(DEFERRED))
    assert [entry.get("defer_loading") for entry in sent["tools"]] == [None, True, True]


@pytest.mark.parametrize("mode", ["hosted", "local"])
async def test_provider_options_go_on_that_providers_search_entry_only(mode):
    cache = {"type": "ephemeral"}
    options = {"anthropic": {"cache_control": cache}}
    search = ToolSearch(DEFERRED, mode=mode, provider_options=options)
    claude = await first_request(anthropic, CLAUDE_OK, ping, search)
    gpt = await first_request(openai, GPT_OK, ping, search)
    assert [entry.get("cache_control") for entry in claude["tools"]] == [None, cache, None, None]
    assert "cache_control" not in str(gpt)


@BOTH
async def test_an_empty_wrapper_sends_nothing(make, ok):
    assert await first_request(make, ok, ToolSearch([])) == await first_request(make, ok)
    assert not (await first_request(make, ok)).keys() & {"tools", "tool_choice"}
    beside = await first_request(make, ok, ping, ToolSearch([]))
    assert [entry["name"] for entry in beside["tools"]] == ["ping"]


def test_a_bad_strategy_and_a_second_wrapper_are_refused():
    with pytest.raises(ConfigurationError, match="regex"):
        ToolSearch(DEFERRED, "fuzzy")
    with pytest.raises(ConfigurationError, match="ToolSearch"):
        agent(OpenAI("gpt-5.4"), tools=[ToolSearch([ping]), ToolSearch(DEFERRED)])


@pytest.mark.parametrize("tools", [[], DEFERRED])
@pytest.mark.parametrize(
    "model",
    [
        AzureOpenAI("prod"),
        OpenAICompatible("local", base_url="http://127.0.0.1:1"),
        OpenAI("gpt-5.4", options={"store": False}),
        OpenAI("gpt-4o", tool_search=False),
        Anthropic("claude-3-7-sonnet-latest", tool_search=False),
    ],
    ids=repr,
)
def test_a_chain_without_hosted_search_is_refused_when_built(model, tools):
    with pytest.raises(ConfigurationError, match='mode="auto"'):
        agent([OpenAI("gpt-5.4"), model], tools=[ToolSearch(tools)])


async def test_auto_searches_locally_without_storage_and_by_a_function_without_deferral():
    search = [ToolSearch(DEFERRED, mode="auto")]
    unstored, native = openai(GPT_OK, options={"store": False})
    older, plain = openai(GPT_OK, tool_search=False)
    await agent(unstored, tools=search).run("Hi")
    await agent(older, tools=search).run("Hi")
    assert native.sent[0]["tools"][0]["execution"] == "client"
    assert [(t["type"], t["name"]) for t in plain.sent[0]["tools"]] == [
        ("function", "search_tools")
    ]


@pytest.mark.parametrize("name", ["tool-search", "tool-search-stream"])
async def test_openai_gets_its_recorded_search_and_namespace_back(name):
    name = f"openai-responses/{name}"
    result, sent, searches = await replay(openai, name, ToolSearch(DEFERRED))

    first = replies.responses_of(name)[0]
    body = first.get("body") or replies.events_of(first)[-1]["response"]
    _, *replayed, answer = sent[1]["input"]
    assert replayed == body["output"]
    assert replayed[-1]["namespace"] == "get_exchange_rate"
    call_id = replayed[-1]["call_id"]
    assert answer == {"type": "function_call_output", "call_id": call_id, "output": "0.92"}
    assert [(s.mode, s.query, s.tools_found) for s in searches] == [
        ("hosted", "get_exchange_rate", ("get_exchange_rate",))
    ]
    assert len(result.steps) == 2
    assert sent[1]["tools"] == sent[0]["tools"]


async def test_a_recorded_namespace_is_flattened_and_kept():
    [first] = replies.responses_of("openai-responses/tool-search-namespace")
    model, wire = openai(first, GPT_OK)
    search = ToolSearch([*DEFERRED, tool(ping, name="mortgage_calculator")])
    result = await agent(model, tools=[search]).run("Hi")
    call, outcome, _ = result.messages[1].parts
    assert outcome.call_id == call.id
    assert outcome.tools_found == ("get_exchange_rate", "stock_lookup", "mortgage_calculator")
    assert wire.sent[1]["input"][3]["namespace"] == "tools"


@pytest.mark.parametrize("name", ["tool-search-bm25", "tool-search-bm25-stream"])
async def test_anthropic_gets_its_recorded_search_back_unanswered(name):
    name = f"anthropic/{name}"
    result, sent, searches = await replay(anthropic, name, ToolSearch(DEFERRED, "bm25"))

    _, asked, answered = sent[1]["messages"]
    _, their_asked, their_answered = replies.requests_of(name)[1]["messages"]
    blocks = [{k: v for k, v in block.items() if k != "caller"} for block in asked["content"]]
    assert blocks == their_asked["content"]
    assert [b["tool_use_id"] for b in answered["content"]] == [
        b["tool_use_id"] for b in their_answered["content"]
    ]
    assert [(s.mode, s.query, s.tools_found) for s in searches] == [
        ("hosted", blocks[1]["input"]["query"], ("get_exchange_rate",))
    ]
    assert len(result.steps) == 2


CLAUDE_FAILED = message(
    {
        "type": "server_tool_use",
        "id": "s",
        "name": "tool_search_tool_regex",
        "input": {"pattern": "("},
    },
    {
        "type": "tool_search_tool_result",
        "tool_use_id": "s",
        "content": {"type": "tool_search_tool_result_error", "error_code": "invalid_tool_input"},
    },
    text("ok"),
)
GPT_FAILED = response(
    {"type": "tool_search_call", "id": "tsc_1", "execution": "server", "status": "failed"},
    said("ok"),
)


@pytest.mark.parametrize(
    ("make", "reply", "code"),
    [(anthropic, CLAUDE_FAILED, "invalid_tool_input"), (openai, GPT_FAILED, "failed")],
)
async def test_a_failed_search_fails_only_its_span(make, reply, code, traces):
    result = await agent(make(reply)[0], tools=[ToolSearch(DEFERRED)]).run("Hi")
    outcome = result.messages[1].parts
    assert [(p.error, p.tools_found) for p in outcome if hasattr(p, "error")] == [(code, ())]
    traces.assert_tree(f"""
        invoke_agent test
          step
            chat {result.model}
              tool_search ERROR
    """)


async def test_openais_recorded_client_search_is_answered_with_definitions():
    name = "openai-responses/tool-search-client"
    result, sent, _ = await replay(openai, name, ToolSearch([get_exchange_rate], mode="local"))

    entry, definition = sent[0]["tools"]
    assert (entry["type"], entry["execution"]) == ("tool_search", "client")
    assert entry["parameters"]["required"] == ["query"]
    theirs = replies.requests_of(name)[2]["input"]
    assert sent[2]["input"][1:3] == [theirs[1], {**theirs[2], "tools": [definition]}]
    assert sent[2]["input"][3]["namespace"] == "get_exchange_rate"
    assert sent[0]["tools"] == sent[1]["tools"] == sent[2]["tools"]
    assert "0.92" in result.text


async def test_anthropics_recorded_client_search_is_answered_with_references():
    name = "anthropic/tool-search-client"
    result, sent, _ = await replay(anthropic, name, ToolSearch([get_exchange_rate], mode="local"))

    assert [(t["name"], t.get("defer_loading")) for t in sent[0]["tools"]] == [
        ("search_tools", None),
        ("get_exchange_rate", True),
    ]
    [theirs] = replies.requests_of(name)[1]["messages"][2]["content"]
    [ours] = sent[1]["messages"][2]["content"]
    assert {**ours, "is_error": False} == theirs
    assert sent[0]["tools"] == sent[1]["tools"] == sent[2]["tools"]
    assert "0.92" in result.text


def client_search(query):
    item = {"type": "tool_search_call", "id": "tsc_1", "call_id": "call_s", "execution": "client"}
    return {**item, "arguments": {"query": query}}


async def test_a_local_search_that_finds_nothing_is_still_answered():
    search = [ToolSearch(DEFERRED, mode="local")]
    gpt, gpt_wire = openai(response(client_search("zebra")), GPT_OK)
    claude, claude_wire = anthropic(message(tool_use("search_tools", query="zebra")), CLAUDE_OK)
    await agent(gpt, tools=search).run("Hi")
    await agent(claude, tools=search).run("Hi")
    output = gpt_wire.sent[1]["input"][-1]
    assert (output["type"], output["tools"]) == ("tool_search_output", [])
    [result] = claude_wire.sent[1]["messages"][-1]["content"]
    assert [block["type"] for block in result["content"]] == ["text"]


async def test_a_users_own_search_tools_is_an_ordinary_function():
    model, wire = openai(response(function_call("search_tools")), GPT_OK)
    await agent(model, tools=[tool(ping, name="search_tools")]).run("Hi")
    _, call, output = wire.sent[1]["input"]
    assert (call, output["output"]) == (function_call("search_tools"), "pong")


@pytest.mark.parametrize("tools", [[], DEFERRED], ids=["no tools", "undeferred"])
@pytest.mark.parametrize(
    ("make", "ok", "name", "mode"),
    [
        (openai, GPT_OK, "openai-responses/tool-search", "hosted"),
        (openai, GPT_OK, "openai-responses/tool-search-client", "local"),
        (anthropic, CLAUDE_OK, "anthropic/tool-search-bm25", "hosted"),
        (anthropic, CLAUDE_OK, "anthropic/tool-search-client", "local"),
    ],
)
async def test_a_request_without_search_has_no_trace_of_one(make, ok, name, mode, tools):
    result, _, _ = await replay(make, name, ToolSearch(DEFERRED, mode=mode))
    model, wire = make(ok)
    await agent(model, tools=tools).run("Again", history=result.messages)
    sent = wire.requests[0].content.decode()
    for word in ("tool_search", "server_tool_use", "tool_reference", "namespace", "defer_loading"):
        assert word not in sent
    assert "search_tools" in sent
    assert "get_exchange_rate" in sent


async def test_a_forced_deferred_tool_is_loaded_first_and_namespaced_once_deferred_again():
    model, wire = openai(response(function_call("get_exchange_rate")), GPT_OK)
    await agent(model, tools=[ToolSearch(DEFERRED)], tool_choice="get_exchange_rate").run("Hi")
    loaded, later = (
        next(t for t in body["tools"] if t.get("name") == "get_exchange_rate") for body in wire.sent
    )
    assert "defer_loading" not in loaded
    assert ("namespace" in wire.sent[1]["input"][1]) == ("defer_loading" in later)
