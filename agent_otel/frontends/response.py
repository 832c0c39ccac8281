"""The run behind one HTTP response, as server-sent events."""

import asyncio
import contextlib
import hashlib
import logging
import traceback
from collections.abc import AsyncGenerator
from typing import Any

import anyio

from agent_otel.agent import Agent
from agent_otel.core import codec, events
from agent_otel.core.errors import (
    AlreadyDecided,
    ApprovalPending,
    ConfigurationError,
    ConversationBusy,
)
from agent_otel.frontends.relay import Relay
from agent_otel.frontends.request import ChatRequest
from agent_otel.frontends.stored import origin_of
from agent_otel.frontends.view import Show, run_metadata
from agent_otel.frontends.writer import Ending, Writer
from agent_otel.runtime.run import RunOptions, new_id
from agent_otel.runtime.streams import RunStream

SSE_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Or nginx holds the events back.
}
KEEP_ALIVE_SECONDS = 10.0
"""Proxies close a silent connection, and some servers notice a disconnect only as they write."""
STALLED_SECONDS = 30.0
"""A server may drop a response without closing it, and its run would hold the conversation."""

_FRAME_BYTES = 16_384  # Few enough for a slow client to take before it counts as stalled.
_log = logging.getLogger("agent_otel")
_FOR_THE_USER: dict[type, str] = {
    ApprovalPending: "Approve or deny the waiting calls, then send your message again.",
    AlreadyDecided: "This was decided already: reload the chat, or send a new message.",
    ConversationBusy: "This chat is still busy with another message.",
}


class Response:
    _ending: Ending
    """Set when a stream has been followed to its end."""

    def __init__(
        self,
        agent: Agent[Any],
        request: ChatRequest,
        options: RunOptions,
        writer: Writer,
        show: Show,
        hold: bool = False,
    ) -> None:
        if "conversation_id" not in options:
            raise ConfigurationError(
                "respond() needs conversation_id=: join the signed-in user's id to request.chat_id."
            )
        self._id = str(options.get("invocation_id") or _invocation_id(request, options))
        options = {**options, "invocation_id": self._id}
        prompt = request.prompt
        if prompt and len(prompt) == 1 and isinstance(prompt[0], str):
            prompt = prompt[0]  # Middleware gets plain text as it does from any other caller.
        # A stream starts only when it is read, but it checks its arguments now.
        self._streams = [agent.stream(prompt, decisions=request.decisions, **options)]
        if request.prompt and request.decisions:
            # A client that missed the end of a response sends its decisions again with its next
            # prompt, which must not be lost for that.
            self._streams.append(agent.stream(prompt, **options))
        self._writer = writer
        self._show = show
        self._relay = Relay(writer, request, show, hold, agent._config)

    async def frames(self) -> AsyncGenerator[bytes]:
        self._writer.start({"invocationId": self._id})
        yield self._written()
        for stream in self._streams:
            async with contextlib.aclosing(self._follow(stream)) as frames:
                async for frame in frames:
                    yield frame
            if self._ending.error_code != AlreadyDecided.__name__:
                break
        self._relay.end(self._ending)
        yield self._written() + self._writer.last_frame

    async def _follow(self, stream: RunStream[Any]) -> AsyncGenerator[bytes]:
        async with stream:
            try:
                while (frame := await self._next_frame(stream)) is not None:
                    stalled = asyncio.get_running_loop().call_later(STALLED_SECONDS, stream.stop)
                    try:
                        yield frame
                    finally:
                        stalled.cancel()
            finally:
                # Waiting keeps the request open, so a server that shuts down waits for the tools.
                stream.stop()
                with anyio.CancelScope(shield=True):
                    await stream.aclose()

    async def _next_frame(self, stream: RunStream[Any]) -> bytes | None:
        """The events that are ready, since each write costs the server. None at the run's end."""
        out, ready = self._writer.out, stream._channel.events
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                while not out or (ready and len(out) < _FRAME_BYTES):
                    event = await anext(stream)
                    self._relay.take(event)
                    if event.invocation_id == self._id and (ending := self._ending_in(event)):
                        self._ending = ending
                        return None
        except TimeoutError:
            return b": keep-alive\n\n"
        return self._written()

    def _ending_in(self, event: events.Event) -> Ending | None:
        if isinstance(event, events.AgentPrompted):
            result = event.result
            metadata = run_metadata(result.origin) | {"stopReason": result.stop_reason}
            return Ending(metadata, result.pending_approvals, result.stop_reason)
        return self._failure(event) if isinstance(event, events.AgentFailed) else None

    def _failure(self, event: events.AgentFailed) -> Ending:
        error = event.exception
        metadata = run_metadata(origin_of(event.messages, self._id) or {"invocation_id": self._id})
        if trace_id := getattr(error, "trace_id", None):
            metadata["traceId"] = trace_id
        code = type(error).__name__
        if advice := _FOR_THE_USER.get(type(error)):
            pending = error.pending_approvals if isinstance(error, ApprovalPending) else ()
            return Ending(metadata, pending, error=advice, error_code=code)
        # Only our own messages are sure to hold no content.
        what = f"{code}: {error}" if isinstance(error, ConfigurationError) else code
        where = "".join(traceback.format_tb(error.__traceback__, -1))
        _log.error("A chat's run failed with %s %s\n%s", what, metadata, where.rstrip())
        if self._show.errors:
            return Ending(metadata, error=str(error) or code, error_code=code)
        return Ending(metadata, error="The run failed.", error_code="RunFailed")

    def _written(self) -> bytes:
        frames = bytes(self._writer.out)
        self._writer.out.clear()
        return frames


def _invocation_id(request: ChatRequest, options: RunOptions) -> str:
    """The same for a request that comes again, which makes its run happen once."""
    if request.prompt and not request.message_id:
        return new_id()
    asked = [request.message_id, request.prompt] if request.prompt else sorted(request.decisions)
    return hashlib.sha256(codec.encode([options["conversation_id"], asked])).hexdigest()[:32]
