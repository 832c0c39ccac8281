"""Other ways to give an agent its tools and to get its answer, for the cases of `wide`."""

import asyncio
import atexit
import contextlib
import gc
import itertools
import json
import re
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from agent_otel import Agent, RunResult, dump_messages, load_messages, tool
from benchmarks.contenders import Functions
from benchmarks.measure import Run
from benchmarks.workload import PROMPT, Tools, Workload

Reply = tuple[list[str], RunResult[Any]]
"""The answer in the pieces that its caller received, and the result."""
Ask = Callable[..., Awaitable[Reply]]
"""`run`, `run_sync`, `stream` or `stream_sync`, whichever the case uses."""


def needing_approval(_: Workload, functions: Functions) -> list[Any]:
    return [tool(function, needs_approval=True) for function in functions]


def approving(_: Agent[Any], ask: Ask) -> Run:
    """Each pause is stored as JSON, loaded again and approved."""

    async def run() -> list[str]:
        pieces, result = await ask(prompt=PROMPT)
        while pending := result.pending_approvals:
            history = load_messages(dump_messages(result.messages))
            pieces, result = await ask(history=history, decisions={c.id: True for c in pending})
        return pieces

    return run


def approving_stored(_: Agent[Any], ask: Ask) -> Run:
    numbers = itertools.count()

    async def run() -> list[str]:
        chat = str(next(numbers))
        pieces, result = await ask(prompt=PROMPT, conversation_id=chat)
        while pending := result.pending_approvals:
            pieces, result = await ask(
                conversation_id=chat, decisions={c.id: True for c in pending}
            )
        return pieces

    return run


def replacing(agent: Agent[Any], _: Ask) -> Run:
    async def run() -> list[str]:
        return [(await agent.replace(instructions="You work for one tenant.").run(PROMPT)).text]

    return run


def chatting(protocol: str, agent: Agent[Any], _: Ask) -> Run:
    """A chat's first request, from its JSON to the bytes of its response, with everything shown."""
    from agent_otel import frontends

    frontend, numbers = getattr(frontends, protocol), itertools.count()
    show = frontends.Show(arguments=True, results=True)
    message = {"id": "1", "role": "user", "content": PROMPT}
    message["parts"] = [{"type": "text", "text": PROMPT}]  # type: ignore[assignment]
    body = json.dumps({"id": "c", "threadId": "c", "runId": "r", "messages": [message]})
    text = re.compile(r'"(?:text-delta|TEXT_MESSAGE_CONTENT)","\w+":"\w+","delta":"([^"]*)')

    async def run() -> list[str]:
        chat = str(next(numbers))
        frames = frontend.respond(agent, frontend.read(body), conversation_id=chat, show=show)
        return text.findall(b"".join([frame async for frame in frames]).decode())

    return run


def queued(agent: Agent[Any], _: Ask) -> Run:
    """Through Redis, whose time is not counted, to a worker in this process."""
    from celery import Celery
    from celery.contrib.testing.worker import start_worker

    from agent_otel.celery import AgentQueue

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    stack.callback(subprocess.Popen(command, stdout=subprocess.DEVNULL).kill)
    stack.callback(gc.collect)  # A result that is collected later would wait 20 s for Redis.
    app = Celery(broker=f"redis://127.0.0.1:{port}", backend=f"redis://127.0.0.1:{port}")
    queue, numbers = AgentQueue(app, [agent]), itertools.count()
    stack.enter_context(start_worker(app, perform_ping_check=False))

    def run() -> list[str]:
        chat = {"conversation_id": str(next(numbers))} if agent._config.store else {}
        return [queue.send(agent, PROMPT, **chat).get(timeout=60)["text"]]

    return lambda: asyncio.to_thread(run)


def over_mcp(workload: Workload, _: Functions) -> list[Any]:
    """The tools of a server on stdio, which ends with this process. Its time is not counted."""
    from agent_otel.tools.mcp import MCPServer

    server = MCPServer.stdio(sys.executable, "-m", "benchmarks.ways", json.dumps(workload))
    return list(server.__enter__().tools)


def serve_mcp(workload: Workload) -> None:
    from mcp.server import MCPServer

    server = MCPServer("bench", log_level="ERROR")
    for function in Tools(workload).functions:
        server.add_tool(function, structured_output=False)
    server.run()


if __name__ == "__main__":
    serve_mcp(Workload(*json.loads(sys.argv[1])))
