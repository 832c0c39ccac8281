"""A model provider on loopback, in a process of its own so that its CPU time is not measured.

It keeps no state and parses no request: the URL gives the workload, and counting the calls in the
body gives the step. Replies are encoded once. So it keeps up with thousands of runs at once.
"""

import asyncio
import contextlib
import functools
import json
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiohttp import web

from benchmarks.workload import DESCRIPTION, MODEL, PROMPT, RESULT, Workload


@contextlib.contextmanager
def running() -> Iterator[str]:
    """Start the provider, and give its URL."""
    # Children inherit this, and 2,000 connections are more than the usual limit.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    command, pipe = [sys.executable, "-m", "benchmarks.provider"], subprocess.PIPE
    root = Path(__file__).parent.parent
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=root) as process:
        assert process.stdout
        yield process.stdout.readline().strip() or sys.exit("The provider did not start.")


def chat_reply(workload: Workload, step: int, stream: bool) -> list[bytes]:
    """A Chat Completions body, or the events of a stream."""
    calls = [
        (f"call_{step}_{n}", name, json.dumps(arguments))
        for n, (name, arguments) in enumerate(workload.tool_calls(step))
    ]
    words = [] if calls else workload.answer()
    finish = "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": 900, "completion_tokens": 30, "total_tokens": 930}

    def encode(kind: str, choices: list[Any], **rest: Any) -> bytes:
        head = {"id": f"chatcmpl-{step}", "object": kind, "created": 1_750_000_000, "model": MODEL}
        return json.dumps({**head, "choices": choices, **rest}, separators=(",", ":")).encode()

    def call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
        function = {"name": name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    if not stream:
        message: dict[str, Any] = {"role": "assistant", "content": "".join(words) or None}
        if calls:
            message["tool_calls"] = [call(*fields) for fields in calls]
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return [encode("chat.completion", [choice], usage=usage)]

    deltas: list[Any] = [{"role": "assistant", "content": ""}, *({"content": w} for w in words)]
    for index, (call_id, name, arguments) in enumerate(calls):
        deltas.append({"tool_calls": [{"index": index, **call(call_id, name, "")}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": arguments}}]})
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish})
    events = [encode("chat.completion.chunk", [choice]) for choice in choices]
    events += [encode("chat.completion.chunk", [], usage=usage), b"[DONE]"]
    return [b"data: %s\n\n" % event for event in events]


@functools.cache
def reply(wire: str, workload: Workload, step: int) -> tuple[str, list[bytes]]:
    """The content type, and the chunks to write."""
    content_type = "text/event-stream" if workload.stream else "application/json"
    return content_type, chat_reply(workload, step, workload.stream)


def shortfall(workload: Workload, body: bytes, turn: bytes, calls: int) -> str | None:
    """What a request left out that would make its sender look faster."""
    if workload.kind != "tools":
        return None
    if body.count(DESCRIPTION.encode()) != workload.tools:
        return "The request does not offer every tool."
    if turn.count(RESULT.encode()) != calls or len(turn) < calls * workload.result_bytes:
        return "The request does not hold every tool result in full."
    return None


async def answer(request: web.Request) -> web.StreamResponse:
    workload = Workload.from_url(request.match_info["workload"])
    body = await request.read()
    turn = body.rpartition(PROMPT.encode())[2]  # Earlier turns of a conversation don't count.
    calls = turn.count(workload.key.encode())
    if problem := shortfall(workload, body, turn, calls):
        return web.json_response({"error": {"message": problem}}, status=400)
    content_type, chunks = reply(request.match_info["wire"], workload, calls // workload.parallel)
    if workload.delay_ms:
        await asyncio.sleep(workload.delay_ms / 1000)
    if not workload.stream:
        return web.Response(body=chunks[0], content_type=content_type)
    response = web.StreamResponse(headers={"content-type": content_type})
    await response.prepare(request)
    with contextlib.suppress(ConnectionError):  # Some clients hang up at the last event.
        for chunk in chunks:
            await response.write(chunk)
    return response


async def serve() -> None:
    app = web.Application(client_max_size=2**30)
    app.router.add_post("/{wire}/{workload}/{path:.*}", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # It closes when the parent ends, however that is.
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(serve())
