"""The sessions with one MCP server, on a thread and a loop of their own.

The SDK's session belongs to the loop that opened it, while tools are called from any loop.
"""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Mapping
from typing import Any

import attrs
import pydantic
from mcp import types
from mcp.shared import exceptions
from opentelemetry import metrics

from agent_otel.core.process import BackgroundLoop
from agent_otel.tools.mcp import sdk
from agent_otel.tools.mcp.errors import MCPServerError, MCPToolError
from agent_otel.tools.mcp.session import LOST, HTTPError, NotSent, Session, call_headers
from agent_otel.tools.mcp.targets import Http, Stdio

MAX_PAGES = 1000
MAX_SESSIONS = 100
MAX_ROUNDS = 10


@attrs.frozen
class Listing:
    tools: list[types.Tool]
    instructions: str | None


class Connection:
    """Connects at once, with `headers`. `listed` gives a `Listing`, or an `MCPServerError`."""

    def __init__(
        self,
        target: Stdio | Http,
        headers: Mapping[str, str],
        name: str,
        timeout: float,
        meters: metrics.MeterProvider | None,
    ) -> None:
        sdk.keep_content_out_of_logs()
        self._target, self._name, self._timeout, self._meters = target, name, timeout, meters
        self.listed: concurrent.futures.Future[Listing] = concurrent.futures.Future()
        self.listed.set_running_or_notify_cancel()
        self._shared: Session | None = None  # The only one, if the server keeps no sessions.
        self._by_headers: dict[object, Session] = {}  # The one used longest ago comes first.
        self._open: set[Session] = set()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()
        self._closed = False
        self._host = BackgroundLoop(sdk.THREAD)
        # In an empty context, so that the handshake is no part of the opener's trace.
        contextvars.Context().run(self._host.submit, self._serve(headers))

    def close(self) -> None:
        if self._host.thread.is_alive():
            with self._lock:
                self._closed = True
                self._host.loop.call_soon_threadsafe(self._closing.set)

    def join(self) -> None:
        self._host.thread.join()

    async def call(
        self, tool: str, arguments: dict[str, Any], headers: Mapping[str, str]
    ) -> types.CallToolResult:
        if not self._host.thread.is_alive():
            raise MCPServerError(f"{self._name} was opened before a fork: open it in each worker.")
        with self._lock:  # A call submitted after the loop has stopped would wait for ever.
            if self._closed:
                raise MCPServerError(f"{self._name} is closed.")
            sent = self._host.submit(self._call(tool, arguments, headers))
        return await asyncio.wrap_future(sent)

    async def _serve(self, headers: Mapping[str, str]) -> None:
        listing = asyncio.create_task(self._publish_listing(headers))
        await self._closing.wait()
        listing.cancel()
        while self._open:
            session = self._open.pop()
            session.close()
            await session.task
        self._host.stop()

    async def _publish_listing(self, headers: Mapping[str, str]) -> None:
        try:
            session = await self._session(headers)
            self._shared = None if session.id else session
            self.listed.set_result(Listing(await _tools(session), session.client.instructions))
        except Exception as error:
            why = self._reason(error)
            if isinstance(error, HTTPError) and error.status in (401, 403):
                why += ". Check headers=. A function gets None for the run while this opens"
            self.listed.set_exception(MCPServerError(f"{self._name} cannot be opened: {why}."))

    async def _session(self, headers: Mapping[str, str]) -> Session:
        """Where a server keeps state, callers with other headers must not share a session."""
        if self._shared:
            return self._shared
        key = frozenset(headers.items())
        session = self._by_headers.pop(key, None)
        if session is None or session.task.done():
            session = started = Session(self._target, headers, self._timeout, self._meters)
            self._open.add(started)
            started.task.add_done_callback(lambda _: self._open.discard(started))
        self._by_headers[key] = session
        if len(self._by_headers) > MAX_SESSIONS:
            self._retire(next(iter(self._by_headers.values())))
        await session.ready()
        return session

    def _retire(self, session: Session) -> None:
        self._by_headers = {k: kept for k, kept in self._by_headers.items() if kept is not session}
        self._host.loop.call_later(self._timeout, session.close)  # Once its calls have ended.

    async def _call(
        self, tool: str, arguments: dict[str, Any], headers: Mapping[str, str]
    ) -> types.CallToolResult:
        call_headers.set(headers)
        session = None
        try:
            session = await self._session(headers)
            try:
                return await _result(session, tool, arguments)
            except exceptions.SessionNotFoundError:
                # The server restarted or let the session expire, so it did not run the call.
                self._retire(session)
                session = None
            session = await self._session(headers)
            return await _result(session, tool, arguments)
        except (exceptions.MCPError, pydantic.ValidationError, RuntimeError, OSError) as error:
            raise self._failure(tool, error, was_sent=session is not None) from None
        except asyncio.CancelledError as error:
            if self._closing.is_set():
                raise self._failure(tool, error, was_sent=True) from None
            raise

    def _failure(self, tool: str, error: BaseException, *, was_sent: bool) -> Exception:
        """What a failed call raises. Above all it says whether the tool may have acted."""
        why = self._reason(error)
        if self._closing.is_set():
            return MCPServerError(f"{self._name} was closed while {tool!r} ran.")
        if isinstance(error, HTTPError) and 400 <= error.status < 500:
            return MCPToolError(f"Not run: the server refused the call ({why}).", str(error.status))
        if not was_sent or isinstance(error, NotSent | exceptions.SessionNotFoundError):
            return MCPServerError(
                f"{self._name} cannot be reached, so {tool!r} did not run: {why}."
            )
        if type(error) is exceptions.MCPError and error.code != types.PARSE_ERROR:  # Its answer.
            return MCPToolError(error.message, str(error.code))
        kind = str(error.status) if isinstance(error, HTTPError) else type(error).__name__
        message = f"The server gave no result for {tool!r}, which may have run: {why}."
        return MCPToolError(message, kind, outcome_unknown=True)

    def _reason(self, error: BaseException) -> str:
        """In our own words, since other errors' text may quote the URL, a header or a result."""
        if isinstance(error, exceptions.RequestTimeoutError):
            return f"no answer came in {self._timeout:g} s. If it needs longer, raise timeout="
        if isinstance(error, LOST):
            cause = f" ({type(error.__cause__).__name__})" if error.__cause__ else ""
            return f"the connection closed{cause}. Check that the server runs, and its log"
        if isinstance(error, TimeoutError):
            return "it did not answer the handshake. Check that it is an MCP server"
        if isinstance(error, OSError):
            return f"{error.strerror}. Check cwd= and the command, and give each word apart"
        if isinstance(error, exceptions.MCPError) and error.code != types.PARSE_ERROR:
            return error.message
        if isinstance(error, MCPServerError):
            return str(error)
        return f"its answer is not valid MCP ({type(error).__name__})"


async def _tools(session: Session) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursors: list[str] = []
    while len(cursors) < MAX_PAGES:
        params = types.PaginatedRequestParams(cursor=cursors[-1]) if cursors else None
        page = await session.client.list_tools(params=params)
        tools += page.tools
        if not page.next_cursor:
            return tools
        if page.next_cursor in cursors:
            break
        cursors.append(page.next_cursor)
    raise MCPServerError(f"its list of tools repeats, or has over {MAX_PAGES} pages")


async def _result(session: Session, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
    """A server may hand back a state in place of a result, to be asked again with it."""
    state = None
    for _ in range(MAX_ROUNDS):
        result = await session.client.call_tool(
            tool, arguments, request_state=state, allow_input_required=True
        )
        if isinstance(result, types.CallToolResult):
            return result
        if result.input_requests:
            raise MCPToolError("The tool stopped to ask for input, which cannot be given here.")
        state = result.request_state
        await asyncio.sleep(0.25)
    raise MCPToolError(
        f"The tool had not finished after {MAX_ROUNDS} rounds.", outcome_unknown=True
    )
