"""Streams answers as server-sent events.

uvicorn examples.fastapi_service:app
curl -N localhost:8000/ask --json '{"prompt": "Where is order 41?"}'
"""

import json
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.responses import StreamingResponse
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor

import agent_otel
from agent_otel import AgentError, TextDelta
from examples.support import support

agent_otel.setup("support-api")
app = FastAPI()
FastAPIInstrumentor.instrument_app(app, exclude_spans=["receive", "send"])


def message(event: str, **data: object) -> str:
    return f"event: {event}\ndata: {json.dumps(data)}\n\n"


async def answer(prompt: str) -> AsyncIterator[str]:
    # A client that disconnects cancels this generator, and with it the run and its request.
    try:
        async with support.stream(prompt) as events:
            async for event in events:
                # Other events hold the history and tools' results, which are not the client's.
                if isinstance(event, TextDelta):
                    yield message("text", text=event.text)
    except AgentError as error:
        yield message("error", type=type(error).__name__)
    else:
        yield message("done", trace_id=events.result.trace_id)


@app.post("/ask")
async def ask(prompt: Annotated[str, Body(embed=True)]) -> StreamingResponse:
    return StreamingResponse(answer(prompt), media_type="text/event-stream")
