"""Our library under each of its features: what a case is, and how it is built and timed."""

import asyncio
import functools
import itertools
import multiprocessing
import os
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import agent_otel
from agent_otel import Agent, TextDelta, ToolSearch, providers
from benchmarks import ways
from benchmarks.contenders import ENVIRONMENT, Functions
from benchmarks.measure import Run, Spans, check, sample
from benchmarks.workload import INSTRUCTIONS, MODEL, PROMPT, Tools, Workload

MODELS: dict[str, Callable[..., Any]] = {
    "chat": functools.partial(providers.OpenAICompatible, MODEL, provider="openai"),
    "openai": functools.partial(providers.OpenAI, "gpt-5.4"),
    "anthropic": functools.partial(providers.Anthropic, "claude-sonnet-4-6"),
    "gemini": functools.partial(providers.Gemini, "gemini-3-flash-preview"),
    "bedrock": functools.partial(
        providers.Bedrock, "us.anthropic.claude-sonnet-4-6", region="us-east-1"
    ),
}
HELPER = Workload(steps=2)
"""What a sub-agent does."""


class Case(NamedTuple):
    workload: Workload = Workload()
    wire: str = "chat"
    sync: bool = False
    """`run_sync` or `stream_sync`, from as many threads as there are runs at once."""
    sync_tools: bool = False
    telemetry: str = "spans"
    """`none`, `spans`, `metrics` (with spans), or export over `http/protobuf` or `grpc`."""
    cost: bool = False
    failover: bool = False
    """The first model answers 503 on every run."""
    rebuild: bool = False
    """Each run builds its own model and agent."""
    turns: int = 0
    """Runs to a conversation in an SQLite file."""
    agent: Callable[[], dict[str, Any]] = dict
    """Makes further keywords for `Agent`."""
    options: Callable[[], dict[str, Any]] = dict
    """Makes further keywords for each run, once."""
    signed: bool = False
    """Bedrock's SigV4, with made-up credentials, in place of a key."""
    result: Callable[[list[str]], Any] = "".join
    """Makes what a tool returns from the lines of its result."""
    tools: Callable[[Workload, Functions], list[Any]] | None = None
    """Makes the agent's tools from the workload's functions."""
    way: Callable[[Agent[Any], ways.Ask], Run] | None = None
    """Gets the answer, in place of one plain run."""


def isolated[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a new process: providers are global, and so is what earlier cases left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _reset_environment) as pool:
        return pool.submit(function, *arguments).result()


def _reset_environment() -> None:
    os.environ.clear()
    os.environ.update(ENVIRONMENT)


class Bench:
    """A case, ready to be timed. Make it inside `isolated`."""

    def __init__(self, case: Case, url: str, folder: str = "") -> None:
        self.case = case
        self._url = url
        self._client = httpx.Client(base_url=url, verify=False)  # Plain HTTP: load no CA file.
        if not case.cost:
            sys.modules["genai_prices"] = None  # type: ignore[assignment]  # As if not installed.
        if case.signed:
            os.environ.update(AWS_ACCESS_KEY_ID="unused", AWS_SECRET_ACCESS_KEY="unused")
        self._flush = self._start_telemetry()
        self.tools = Tools(case.workload, sync=case.sync_tools, shape=case.result)
        self._keywords = case.agent()
        if case.turns:
            from agent_otel.sql import SQLStore

            self._keywords["conversation_store"] = SQLStore(f"sqlite:///{folder}/turns.db")
        self.run = self._runner()

    async def sample(self, seconds: float) -> dict[str, float]:
        case, before = self.case, self._stats()["bytes"]
        # Whole conversations, so that the mean length of history is the same in every sample.
        run = functools.partial(self._in_turn, asyncio.Lock()) if case.turns else self.run
        workload = case.workload._replace(at_once=case.turns or case.workload.at_once)
        tools = None if case.tools is ways.over_mcp else self.tools
        found = await sample(run, workload, tools, self._flush, seconds)
        if case.telemetry != "none":
            least = 1 + 2 * workload.steps + workload.calls
            check("a span for each step, request and call", min(found.spans, least), least)
        return {**found._asdict(), "wire_kb": (self._stats()["bytes"] - before) / found.runs / 1000}

    async def _in_turn(self, lock: asyncio.Lock) -> list[str]:
        async with lock:
            return await self.run()

    def _stats(self) -> dict[str, int]:
        return dict(self._client.get("/stats").json())

    def _start_telemetry(self) -> Callable[[], int]:
        """Gives the function that exports what is waiting, and counts the spans since last time."""
        kind = self.case.telemetry
        if kind == "none":
            return lambda: 0
        if kind == "metrics":
            metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
        if kind in ("spans", "metrics"):
            return Spans().take_count
        grpc = f"http://127.0.0.1:{self._stats()['grpc_port']}"
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = grpc if kind == "grpc" else self._url
        os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = kind
        agent_otel.setup("bench")
        received = self._stats()["spans"]

        def flush() -> int:
            nonlocal received
            check("flush", agent_otel.flush(60), True)
            before, received = received, self._stats()["spans"]
            return received - before

        return flush

    def _agent(self, workload: Workload, name: str, **keywords: Any) -> Agent[Any]:
        wire = self.case.wire
        paths = ["down", wire] if self.case.failover else [wire]
        urls = [workload.url(self._url, path) for path in paths]
        tools: list[Any] = self.tools.functions
        if self.case.tools:
            tools = self.case.tools(workload, tools)
        elif workload.kind == "search":
            tools = [ToolSearch(tools, mode="local")]
        elif workload.kind in ("delegate", "handoff"):
            handoff = workload.kind == "handoff"
            helper = self._agent(HELPER._replace(stream=handoff and workload.stream), "helper")
            tools = [helper.as_tool(handoff=handoff)]
        key = None if self.case.signed else "unused"
        return Agent(
            [MODELS[wire](base_url=url, api_key=key) for url in urls],
            name=name,
            instructions=INSTRUCTIONS,
            tools=tools,
            max_steps=workload.steps + 1,
            **keywords,
        )

    def _runner(self) -> Run:
        case, workload = self.case, self.case.workload
        build = functools.partial(self._agent, workload, "bench", **self._keywords)
        agent = build if case.rebuild else itertools.repeat(build()).__next__
        threads = ThreadPoolExecutor(workload.at_once)

        async def ask_async(**options: Any) -> ways.Reply:
            if not workload.stream:
                return [(result := await agent().run(**options)).text], result
            async with agent().stream(**options) as events:
                return [e.text async for e in events if isinstance(e, TextDelta)], events.result

        def ask_sync(**options: Any) -> ways.Reply:
            if not workload.stream:
                return [(result := agent().run_sync(**options)).text], result
            with agent().stream_sync(**options) as events:
                return [e.text for e in events if isinstance(e, TextDelta)], events.result

        def ask(**options: Any) -> Awaitable[ways.Reply]:
            if case.sync:
                return asyncio.wrap_future(threads.submit(ask_sync, **options))
            return ask_async(**options)

        fixed, numbers = {"prompt": PROMPT, **case.options()}, itertools.count()

        async def run() -> list[str]:
            chat = {"conversation_id": str(next(numbers) // case.turns)} if case.turns else {}
            pieces, result = await ask(**fixed, **chat)
            check("a known cost", result.cost_usd is not None, case.cost)
            check("typed output", not isinstance(result.output, str), workload.kind == "typed")
            return pieces

        return case.way(agent(), ask) if case.way else run
