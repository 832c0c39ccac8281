"""Each contender, written the way its own documentation has a service use it.

All build their agent and HTTP client once, have async tools, and stream only when asked to.
A function imports its library itself, since each runs in an environment of its own.
"""
# mypy: disable-error-code="import-not-found"

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.measure import Run
from benchmarks.workload import INSTRUCTIONS, MODEL, PROMPT, Workload

Functions = list[Callable[..., Any]]


def ours(url: str, workload: Workload, functions: Functions) -> Run:
    from agent_otel import Agent, TextDelta
    from agent_otel.providers import OpenAICompatible

    agent = Agent(
        OpenAICompatible(MODEL, base_url=url, api_key="unused"),
        name="bench",
        instructions=INSTRUCTIONS,
        tools=functions,
        max_steps=workload.steps + 1,
    )

    async def run() -> list[str]:
        return [(await agent.run(PROMPT)).text]

    async def stream() -> list[str]:
        async with agent.stream(PROMPT) as events:
            return [event.text async for event in events if isinstance(event, TextDelta)]

    return stream if workload.stream else run


def by_hand(url: str, workload: Workload, functions: Functions) -> Run:
    """No framework: httpx on aiohttp, stdlib JSON, two spans a step, and no validation."""
    import httpx
    from httpx_aiohttp import AiohttpTransport
    from opentelemetry import trace

    tracer = trace.get_tracer("by-hand")
    transport = AiohttpTransport(limits=httpx.Limits(max_connections=10_000))
    client = httpx.AsyncClient(transport=transport, timeout=300)
    url += "/chat/completions"
    by_name = {function.__name__: function for function in functions}
    schema = {
        "type": "object",
        "properties": {"key": {"type": "string"}, "limit": {"type": "integer"}},
        "required": ["key"],
    }
    definitions = [{"name": n, "description": f.__doc__} for n, f in by_name.items()]
    tools = [{"type": "function", "function": {**d, "parameters": schema}} for d in definitions]

    async def ask(body: dict[str, Any]) -> tuple[list[str], list[Any]]:
        if not workload.stream:
            response = (await client.post(url, json=body)).raise_for_status()
            message = response.json()["choices"][0]["message"]
            return [message["content"]], message.get("tool_calls", [])
        pieces, calls = [], []
        async with client.stream("POST", url, json={**body, "stream": True}) as response:
            async for line in response.raise_for_status().aiter_lines():
                for choice in json.loads(line[6:])["choices"] if line[:7] == "data: {" else ():
                    if text := choice["delta"].get("content"):
                        pieces.append(text)
                    for call in choice["delta"].get("tool_calls", ()):
                        if "id" in call:
                            calls.append(call)
                        else:
                            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        return pieces, calls

    async def run() -> list[str]:
        messages: list[Any] = [
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": PROMPT},
        ]
        with tracer.start_as_current_span("invoke_agent bench"):
            while True:
                with tracer.start_as_current_span(f"chat {MODEL}"):
                    text, calls = await ask({"model": MODEL, "messages": messages, "tools": tools})
                if not calls:
                    return text
                messages.append({"role": "assistant", "tool_calls": calls})
                for call in calls:
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    with tracer.start_as_current_span(f"execute_tool {name}"):
                        result = await by_name[name](**json.loads(arguments))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    return run


def agno(url: str, workload: Workload, functions: Functions) -> Run:
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat
    from openinference.instrumentation import TraceConfig
    from openinference.instrumentation.agno import AgnoInstrumentor

    AgnoInstrumentor().instrument(config=TraceConfig(hide_inputs=True, hide_outputs=True))
    agent = Agent(
        model=OpenAIChat(id=MODEL, base_url=url, api_key="unused"),
        name="bench",
        instructions=INSTRUCTIONS,
        tools=functions,
        telemetry=False,
    )

    async def run() -> list[str]:
        return [(await agent.arun(PROMPT)).content]

    async def stream() -> list[str]:
        events = agent.arun(PROMPT, stream=True)
        return [e.content async for e in events if e.event == "RunContent" and e.content]

    return stream if workload.stream else run


def strands(url: str, workload: Workload, functions: Functions) -> Run:
    from openai import AsyncOpenAI
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    # Without a client of ours, Strands would build one for every request.
    client = AsyncOpenAI(base_url=url, api_key="unused")
    model = OpenAIModel(client=client, model_id=MODEL, stream=workload.stream)
    tools = [tool(function) for function in functions]

    def agent() -> Any:
        """A Strands agent is one conversation, so each run needs its own."""
        return Agent(
            model, name="bench", system_prompt=INSTRUCTIONS, tools=tools, callback_handler=None
        )

    async def run() -> list[str]:
        return [(await agent().invoke_async(PROMPT)).message["content"][0]["text"]]

    async def stream() -> list[str]:
        return [event["data"] async for event in agent().stream_async(PROMPT) if "data" in event]

    return stream if workload.stream else run


def openai_agents(url: str, workload: Workload, functions: Functions) -> Run:
    import agents
    from openai import AsyncOpenAI
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
    from opentelemetry.instrumentation.genai.openai_agents import OpenAIAgentsInstrumentor

    agents.set_trace_processors([])  # The default one uploads every trace to OpenAI.
    OpenAIAgentsInstrumentor().instrument(disable_openai_trace_export=True)
    OpenAIInstrumentor().instrument()  # The `chat` spans come from this one.
    agent = agents.Agent(
        model=agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="unused")),
        name="bench",
        instructions=INSTRUCTIONS,
        tools=[agents.function_tool(function) for function in functions],
    )
    turns = workload.steps + 1

    async def run() -> list[str]:
        return [(await agents.Runner.run(agent, PROMPT, max_turns=turns)).final_output]

    async def stream() -> list[str]:
        events = agents.Runner.run_streamed(agent, PROMPT, max_turns=turns).stream_events()
        raw = (event.data async for event in events if event.type == "raw_response_event")
        return [e.delta async for e in raw if e.type == "response.output_text.delta" and e.delta]

    return stream if workload.stream else run


def langchain(url: str, workload: Workload, functions: Functions) -> Run:
    from langchain.agents import create_agent
    from langchain.tools import tool
    from langchain_openai import ChatOpenAI
    from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument()
    agent = create_agent(
        ChatOpenAI(model=MODEL, base_url=url, api_key="unused", use_responses_api=False),
        name="bench",
        system_prompt=INSTRUCTIONS,
        tools=[tool(function, parse_docstring=True) for function in functions],
    )
    state = {"messages": [("user", PROMPT)]}

    async def run() -> list[str]:
        return [(await agent.ainvoke(state))["messages"][-1].content]

    async def stream() -> list[str]:
        events = agent.astream(state, stream_mode="messages")
        return [m.content async for m, _ in events if m.type == "AIMessageChunk" and m.content]

    return stream if workload.stream else run


def pydantic_ai(url: str, workload: Workload, functions: Functions) -> Run:
    from pydantic_ai import Agent, InstrumentationSettings, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    Agent.instrument_all(InstrumentationSettings(include_content=False))
    agent = Agent(
        OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="unused")),
        name="bench",
        instructions=INSTRUCTIONS,
        tools=functions,
    )
    limits = UsageLimits(request_limit=workload.steps + 1)

    async def run() -> list[str]:
        return [(await agent.run(PROMPT, usage_limits=limits)).output]

    async def stream() -> list[str]:
        async with agent.run_stream(PROMPT, usage_limits=limits) as result:
            return [text async for text in result.stream_text(delta=True, debounce_by=None) if text]

    return stream if workload.stream else run


class Contender(NamedTuple):
    build: Callable[[str, Workload, Functions], Run]
    requirements: str
    """What uv installs beside the OpenTelemetry SDK. The report gives the version of each."""


_OTEL = "opentelemetry-instrumentation-genai"
CONTENDERS = {
    "agent-otel": Contender(ours, "agent-otel"),
    "by-hand": Contender(by_hand, "httpx httpx-aiohttp"),
    "agno": Contender(agno, "agno==3.3.* openai openinference-instrumentation-agno"),
    "strands": Contender(strands, "strands-agents[openai]==1.73.* openai"),
    "openai-agents": Contender(
        openai_agents, f"openai-agents==0.33.* openai {_OTEL}-openai-agents {_OTEL}-openai"
    ),
    "langchain": Contender(langchain, f"langchain==1.7.* langchain-openai {_OTEL}-langchain"),
    "pydantic-ai": Contender(pydantic_ai, "pydantic-ai-slim[openai]==2.86.* openai"),
}

ENVIRONMENT = {
    # Nothing is reported to a vendor, and nothing looks for credentials or updates.
    "AGNO_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    # Content is off for openai-agents and for Strands.
    "OPENAI_AGENTS_TRACE_INCLUDE_SENSITIVE_DATA": "false",
    "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_unredacted_attributes=",
}
"""A contender's whole environment: none of the caller's keys, proxies or settings reach it."""
