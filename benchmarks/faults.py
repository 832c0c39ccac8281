"""Runs agents against loopback providers that fail in every way, and checks what must hold.

    python -m benchmarks.faults [--runs 10000] [--seed 0]

The seed fixes each run's faults and how it is interrupted; the exact moment is up to the clock.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import socket
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx
from aiohttp import web
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from agent_otel import (
    Agent,
    AgentFailed,
    AgentPrompted,
    Event,
    Failover,
    ProviderError,
    RunContext,
    TextDelta,
    TextRetracted,
)
from agent_otel.testing import FakeProvider, call

FAULTS = ("reset", "429", "503", "stall", "cut", "stall midway")
ANSWER = "All three charges went through."
Faulty = Callable[[dict[str, Any]], str | None]


class Server:
    """A strict fake behind a socket that misbehaves as `fault` says."""

    def __init__(self, format: str, fault: Faulty) -> None:
        self.fake = FakeProvider(format, self._script)
        self.fault = fault
        self.requests = self.busy = 0
        self.http = web.Server(self._handle, handler_cancellation=True, access_log=None)

    @staticmethod
    def _script(body: dict[str, Any]) -> object:
        """Goes by the history alone, so a lost result would make it ask for the same call again."""
        done = json.dumps(body).count("receipt-")
        if done == 0:
            return [call("charge", number=0), call("charge_in_thread", number=1)]
        return call("charge", number=2) if done == 2 else ANSWER

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        runner = web.ServerRunner(self.http, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.requests += 1
        self.busy += 1
        try:
            return await self._answer(request)
        except ConnectionError:
            return web.Response(status=499)
        finally:
            self.busy -= 1

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        content = await request.read()
        fault = self.fault(json.loads(content))
        if fault in ("429", "503"):
            return web.json_response({"error": {"message": "Busy"}}, status=int(fault))
        if fault == "stall":
            await asyncio.Event().wait()
        if fault == "reset" and request.transport:
            request.transport.abort()
        url = f"http://127.0.0.1{request.raw_path}"
        sent = httpx.Request("POST", url, headers=request.raw_headers, content=content)
        answer = await self.fake.http_client.send(sent)
        self.fake.requests.clear()
        reply = web.StreamResponse(status=answer.status_code)
        reply.content_type = answer.headers["content-type"]
        await reply.prepare(request)
        await reply.write(answer.content[: len(answer.content) // 2] if fault else answer.content)
        if fault == "stall midway":
            await asyncio.Event().wait()
        return reply


class Tally(SpanProcessor):
    def __init__(self) -> None:
        self.open_spans: collections.Counter[int] = collections.Counter()
        self.terminal: collections.Counter[str] = collections.Counter()
        self.charges: collections.Counter[tuple[str, int]] = collections.Counter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)

    def on_start(self, span: Any, parent_context: object = None) -> None:
        self.open_spans[span.context.span_id] += 1

    def on_end(self, span: Any) -> None:
        self.open_spans[span.context.span_id] -= 1

    def hear(self, event: Event) -> None:
        if isinstance(event, (AgentPrompted, AgentFailed)):
            self.terminal[event.invocation_id] += 1

    def agent(self, models: list[Any], failover: Failover | None = None) -> Agent:
        def charge_in_thread(run: RunContext, number: int) -> str:
            self.charges[run.invocation_id, number] += 1
            return f"receipt-{number}"

        async def charge(run: RunContext, number: int) -> str:
            await asyncio.sleep(0.001)
            return charge_in_thread(run, number)

        return Agent(
            models,
            name="cashier",
            tools=[charge, charge_in_thread],
            failover=failover,
            listeners=[self.hear],
            tracer_provider=self.provider,
        )


async def in_parallel(count: int, workers: int, job: Callable[[int], Awaitable[None]]) -> None:
    numbers = iter(range(count))

    async def work() -> None:
        for number in numbers:
            await job(number)

    await asyncio.gather(*(work() for _ in range(workers)))


async def consume(agent: Agent, prompt: str, streamed: bool, leave_after: int | None) -> str:
    if not streamed:
        assert (await agent.run(prompt)).text == ANSWER
        return "completed"
    shown, count = "", 0
    async with agent.stream(prompt) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                shown += event.text
            elif isinstance(event, TextRetracted):
                shown = shown.removesuffix(event.text)
            if (count := count + 1) == leave_after:
                return "abandoned"
    assert shown == events.result.text == ANSWER, shown
    return "completed"


async def fault_run(runs: int, seed: int) -> dict[str, int]:
    """Returns how the runs ended and which faults they met."""
    seen: collections.Counter[str] = collections.Counter()
    dice: dict[str, random.Random] = {}

    def fault(body: dict[str, Any]) -> str | None:
        rng = dice[json.dumps(body).split("#")[1]]
        chosen = rng.choice(FAULTS) if rng.random() < 0.35 else None
        seen[f"fault: {chosen}"] += 1
        return chosen

    async def one(number: int) -> None:
        rng = dice[str(number)] = random.Random(f"{seed} {number}")
        chain = rng.sample(models, rng.randint(1, 3))
        policy = Failover(restart_streams=rng.random() < 0.5, backoff=0.002, cooldown=0.05)
        leave_after = rng.randint(1, 20) if rng.random() < 0.25 else None
        cancel_after = rng.expovariate(20) if rng.random() < 0.15 else None
        run = consume(tally.agent(chain, policy), f"#{number}#", rng.random() < 0.6, leave_after)
        try:
            async with asyncio.timeout(cancel_after):
                seen[await run] += 1
        except TimeoutError:
            seen["cancelled"] += 1
        except ProviderError:
            seen["failed"] += 1

    tally, tasks_before = Tally(), asyncio.all_tasks()
    servers = [Server(name, fault) for name in ("openai", "anthropic", "chat", "gemini", "bedrock")]
    async with contextlib.AsyncExitStack() as stack:
        refusing = stack.enter_context(socket.socket())  # Bound, and never listening.
        refusing.bind(("127.0.0.1", 0))
        urls = [await stack.enter_async_context(server.serving()) for server in servers]
        urls.append(f"http://127.0.0.1:{refusing.getsockname()[1]}")
        models = [
            server.fake.model(base_url=url, http_client=None, timeout=0.25)
            for server, url in zip([*servers, servers[0]], urls, strict=True)
        ]
        workers = 25
        await in_parallel(runs, workers, one)
        for _ in range(500):  # A stalled handler ends only when its client hangs up.
            if not any(server.busy for server in servers):
                break
            await asyncio.sleep(0.01)
        assert not any(server.busy for server in servers), "a request was left open"
        assert all(len(s.http.connections) <= workers for s in servers), "connections piled up"
    await asyncio.sleep(0.01)

    assert not [why for server in servers for why in server.fake.refusals], "a history was refused"
    assert set(tally.charges.values()) == {1}, "a tool ran twice"
    assert set(tally.open_spans.values()) == {0}, "a span did not end exactly once"
    assert set(tally.terminal.values()) == {1}, "a run ended twice"
    assert len(tally.terminal) == runs, "a run had no terminal event"
    assert asyncio.all_tasks() <= tasks_before, "a task was left running"
    return {"spans": len(tally.open_spans), "tool calls": len(tally.charges), **seen}


async def outage(runs: int) -> dict[str, float]:
    """A chain whose first provider hangs, against one whose first is healthy; default settings."""
    hanging, healthy = Server("chat", lambda body: "stall"), Server("chat", lambda body: None)
    times: dict[str, list[float]] = {"outage": [], "healthy": []}
    async with hanging.serving() as down, healthy.serving() as up:
        stuck = hanging.fake.model(base_url=down, http_client=None, timeout=0.5)
        first, second = (healthy.fake.model(n, base_url=up, http_client=None) for n in "ab")
        agents = {
            "outage": Tally().agent([stuck, second]),
            "healthy": Tally().agent([first, second]),
        }

        async def pair(_: int) -> None:
            for name, agent in agents.items():
                started = time.perf_counter()
                await agent.run("go")
                times[name].append(time.perf_counter() - started)

        await in_parallel(runs, 10, pair)
    medians = {name: statistics.median(seconds[runs // 10 :]) for name, seconds in times.items()}
    return {
        "requests to the hanging provider": hanging.requests,
        "their share of all requests": hanging.requests / (hanging.requests + healthy.requests / 2),
        "median time against a healthy chain": medians["outage"] / medians["healthy"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for figures in (asyncio.run(fault_run(options.runs, options.seed)), asyncio.run(outage(1000))):
        print(*(f"{name}: {value:g}" for name, value in sorted(figures.items())), "", sep="\n")


if __name__ == "__main__":
    main()
