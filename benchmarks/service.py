"""Each contender as a service runs it: streamed, exporting spans and metrics, with a history.

The conversation is in the PostgreSQL at DATABASE_URL, kept by the library's own store. Strands and
pydantic-ai have none for it, so they get `Table`, the least that would do.
"""
# mypy: disable-error-code="import-not-found"

import json
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from opentelemetry import metrics, trace

from benchmarks.contenders import Functions
from benchmarks.measure import Run, check
from benchmarks.workload import INSTRUCTIONS, MODEL, Workload, numbered_prompt

Turn = Callable[[str, str], Awaitable[list[str]]]
"""Streams the answer to a prompt, in the conversation with that id."""


def database(driver: str = "") -> str:
    return os.environ["DATABASE_URL"].replace(":", f"+{driver}:" if driver else ":", 1)


def export() -> None:
    """The SDK's own OTLP exporters, as the peers' documentation sets them up."""
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    tracing = TracerProvider()
    tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(tracing)
    metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())]))


class Table:
    """One read before a run and one write after it, with no lock and nothing saved on the way."""

    async def open(self) -> Table:
        import asyncpg

        self._pool = await asyncpg.create_pool(database(), min_size=4, max_size=4)
        await self._pool.execute(
            "SELECT pg_advisory_xact_lock(0);"  # Two contenders start at once.
            "CREATE TABLE IF NOT EXISTS turns (id text, n serial, json bytea, PRIMARY KEY (id, n))"
        )
        return self

    async def read(self, conversation: str) -> list[bytes]:
        rows = await self._pool.fetch("SELECT json FROM turns WHERE id=$1 ORDER BY n", conversation)
        return [row["json"] for row in rows]

    async def add(self, conversation: str, data: bytes) -> None:
        await self._pool.execute("INSERT INTO turns (id, json) VALUES ($1, $2)", conversation, data)


async def ours(url: str, workload: Workload, functions: Functions) -> Turn:
    from agent_otel import Agent, TextDelta, setup
    from agent_otel.providers import OpenAICompatible
    from agent_otel.sql import SQLStore

    setup("bench")
    agent = Agent(
        OpenAICompatible(MODEL, base_url=url, api_key="unused", provider="openai"),
        name="bench",
        instructions=INSTRUCTIONS,
        tools=functions,
        max_steps=workload.steps + 1,
        conversation_store=SQLStore(database("psycopg")),
    )

    async def turn(prompt: str, conversation: str) -> list[str]:
        async with agent.stream(prompt, conversation_id=conversation) as events:
            pieces = [event.text async for event in events if isinstance(event, TextDelta)]
        check("a known cost", events.result.cost_usd is not None, True)
        return pieces

    return turn


async def agno(url: str, workload: Workload, functions: Functions) -> Turn:
    from agno.agent import Agent
    from agno.db.postgres import AsyncPostgresDb
    from agno.models.openai import OpenAIChat
    from openinference.instrumentation import TraceConfig
    from openinference.instrumentation.agno import AgnoInstrumentor

    export()
    AgnoInstrumentor().instrument(config=TraceConfig(hide_inputs=True, hide_outputs=True))
    agent = Agent(
        model=OpenAIChat(id=MODEL, base_url=url, api_key="unused"),
        name="bench",
        instructions=INSTRUCTIONS,
        tools=functions,
        db=AsyncPostgresDb(db_url=database("psycopg_async")),
        add_history_to_context=True,
        num_history_runs=workload.turns,
        telemetry=False,
    )

    async def turn(prompt: str, conversation: str) -> list[str]:
        events = agent.arun(prompt, session_id=conversation, stream=True)
        return [e.content async for e in events if e.event == "RunContent" and e.content]

    return turn


async def strands(url: str, workload: Workload, functions: Functions) -> Turn:
    from openai import AsyncOpenAI
    from strands import Agent, tool
    from strands.agent.conversation_manager import NullConversationManager
    from strands.models.openai import OpenAIModel

    export()
    table = await Table().open()
    model = OpenAIModel(client=AsyncOpenAI(base_url=url, api_key="unused"), model_id=MODEL)
    tools = [tool(function) for function in functions]

    async def turn(prompt: str, conversation: str) -> list[str]:
        history = [m for data in await table.read(conversation) for m in json.loads(data)]
        agent = Agent(
            model,
            name="bench",
            system_prompt=INSTRUCTIONS,
            tools=tools,
            messages=[*history],
            conversation_manager=NullConversationManager(),
            callback_handler=None,
        )
        pieces = [event["data"] async for event in agent.stream_async(prompt) if "data" in event]
        await table.add(conversation, json.dumps(agent.messages[len(history) :]).encode())
        return pieces

    return turn


async def openai_agents(url: str, workload: Workload, functions: Functions) -> Turn:
    import agents
    from agents.extensions.memory import SQLAlchemySession
    from openai import AsyncOpenAI
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
    from opentelemetry.instrumentation.genai.openai_agents import OpenAIAgentsInstrumentor
    from sqlalchemy.ext.asyncio import create_async_engine

    export()
    agents.set_trace_processors([])  # The default one uploads every trace to OpenAI.
    OpenAIAgentsInstrumentor().instrument(disable_openai_trace_export=True)
    OpenAIInstrumentor().instrument()
    engine = create_async_engine(database("asyncpg"), pool_size=workload.at_once)
    await SQLAlchemySession("none", engine=engine, create_tables=True).get_items()
    agent = agents.Agent(
        model=agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="unused")),
        name="bench",
        instructions=INSTRUCTIONS,
        tools=[agents.function_tool(function) for function in functions],
    )

    async def turn(prompt: str, conversation: str) -> list[str]:
        session = SQLAlchemySession(conversation, engine=engine)
        run = agents.Runner.run_streamed(
            agent, prompt, max_turns=workload.steps + 1, session=session
        )
        raw = (e.data async for e in run.stream_events() if e.type == "raw_response_event")
        return [e.delta async for e in raw if e.type == "response.output_text.delta" and e.delta]

    return turn


async def langchain(url: str, workload: Workload, functions: Functions) -> Turn:
    from langchain.agents import create_agent
    from langchain.tools import tool
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    export()
    LangChainInstrumentor().instrument()
    connection = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    pool = AsyncConnectionPool(database(), kwargs=connection, open=False)
    await pool.open()
    saver = AsyncPostgresSaver(pool)
    await saver.setup()
    agent = create_agent(
        ChatOpenAI(model=MODEL, base_url=url, api_key="unused", use_responses_api=False),
        name="bench",
        system_prompt=INSTRUCTIONS,
        tools=[tool(function, parse_docstring=True) for function in functions],
        checkpointer=saver,
    )

    async def turn(prompt: str, conversation: str) -> list[str]:
        thread = {"configurable": {"thread_id": conversation}}
        events = agent.astream({"messages": [("user", prompt)]}, thread, stream_mode="messages")
        return [m.content async for m, _ in events if m.type == "AIMessageChunk" and m.content]

    return turn


async def pydantic_ai(url: str, workload: Workload, functions: Functions) -> Turn:
    from pydantic_ai import Agent, InstrumentationSettings, ModelMessagesTypeAdapter
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    export()
    table = await Table().open()
    Agent.instrument_all(InstrumentationSettings(include_content=False))
    agent = Agent(
        OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="unused")),
        name="bench",
        instructions=INSTRUCTIONS,
        tools=functions,
    )

    async def turn(prompt: str, conversation: str) -> list[str]:
        turns = map(ModelMessagesTypeAdapter.validate_json, await table.read(conversation))
        history = [message for messages in turns for message in messages]
        async with agent.run_stream(prompt, message_history=history) as result:
            texts = result.stream_text(delta=True, debounce_by=None)
            pieces = [text async for text in texts if text]
        await table.add(conversation, result.new_messages_json())
        return pieces

    return turn


class Service(NamedTuple):
    build: Callable[[str, Workload, Functions], Awaitable[Turn]]
    requirements: str
    """What it needs beside the contender's own."""


_OTLP = "opentelemetry-exporter-otlp-proto-http"
SERVICES = {
    "agent-otel": Service(ours, "agent-otel[cost,sql] psycopg[binary]"),
    "agno": Service(agno, f"{_OTLP} sqlalchemy[asyncio] psycopg[binary]"),
    "strands": Service(strands, f"{_OTLP} asyncpg"),
    "openai-agents": Service(openai_agents, f"{_OTLP} sqlalchemy[asyncio] asyncpg"),
    "langchain": Service(langchain, f"{_OTLP} langgraph-checkpoint-postgres psycopg[binary,pool]"),
    "pydantic-ai": Service(pydantic_ai, f"{_OTLP} asyncpg"),
}


async def conversation(name: str, url: str, workload: Workload, functions: Functions) -> Run:
    """A contender's run of one whole conversation, so that every sample has the same histories."""
    turn = await SERVICES[name].build(url, workload, functions)
    answer = workload.answer()

    async def run() -> list[str]:
        conversation_id = uuid.uuid4().hex
        for number in range(workload.turns):
            check("answer", await turn(numbered_prompt(number), conversation_id), answer)
        return answer

    return run


class Received:
    """The spans that reach the OTLP receiver. Only one contender works at a time."""

    def __init__(self) -> None:
        self._count = 0

    def take_count(self) -> int:
        from urllib.request import urlopen  # Here, so that it is no part of anyone's start-up.

        for provider in (trace.get_tracer_provider(), metrics.get_meter_provider()):
            provider.force_flush()  # type: ignore[union-attr]
        with urlopen(f"{os.environ['OTEL_EXPORTER_OTLP_ENDPOINT']}/stats") as stats:
            before, self._count = self._count, int(json.load(stats)["spans"])
        return self._count - before
