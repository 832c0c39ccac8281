"""One session with an MCP server: its transport, its handshake, and the telemetry of requests."""

import asyncio
import contextlib
import contextvars
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import anyio
import attrs
import httpx2
import pydantic
from mcp import ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from opentelemetry import metrics, propagate, trace

from agent_otel.core import codec
from agent_otel.schema.standard import standard
from agent_otel.tools.mcp import sdk
from agent_otel.tools.mcp.targets import Http, Stdio

MAX_HANDSHAKE_SECONDS = 60
MAX_EVENT_BYTES = 64 * 1024 * 1024

LOST = (exceptions.ConnectionClosedError, exceptions.RequestTimeoutError)
_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)

call_headers: contextvars.ContextVar[Mapping[str, str]] = contextvars.ContextVar("mcp_headers")
"""The headers of the call being made, in place of the session's."""


class HTTPError(exceptions.MCPError):
    """A response that refuses the caller, or that holds no JSON-RPC answer."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(types.INTERNAL_ERROR, f"HTTP {status}{detail}")
        self.status = status


class NotSent(exceptions.ConnectionClosedError):
    """The connection was gone, or could not be made, so the server never got the request."""


@attrs.define
class _Exchange:
    """What is known of one request while it is under way."""

    span: trace.Span
    sent: bool = False
    responded: bool = False
    failure: HTTPError | None = None

    def on_send(self, request_id: object) -> None:
        self.sent = True
        self.span.set_attribute("jsonrpc.request.id", str(request_id))


_exchange: contextvars.ContextVar[_Exchange] = contextvars.ContextVar("mcp_exchange")


class Session:
    """Connects at once, and stays open until `close()`. Use it only on the loop that made it."""

    client: ClientSession

    def __init__(
        self,
        target: Stdio | Http,
        headers: Mapping[str, str],
        timeout: float,
        meters: metrics.MeterProvider | None,
    ) -> None:
        self._target, self._headers, self._timeout = target, headers, timeout
        self.id: str | None = None
        """Set when an HTTP server keeps state for this session."""
        self.labels: dict[str, Any] = {"network.transport": "pipe"}
        if isinstance(target, Http):
            self.labels = {
                "network.transport": "tcp",
                "network.protocol.name": "http",
                "server.address": target.host,
                "server.port": target.port,
            }
        meter = metrics.get_meter("agent_otel", meter_provider=meters)
        self.operations, self._durations = (
            meter.create_histogram(metric, "s", explicit_bucket_boundaries_advisory=_SECONDS)
            for metric in ("mcp.client.operation.duration", "mcp.client.session.duration")
        )
        self._scope = anyio.CancelScope()
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # The SDK's session must be entered and left by one task, which is no part of any trace.
        self.task = asyncio.create_task(self._hold(), context=contextvars.Context())

    async def ready(self) -> None:
        """Wait for the handshake, or raise what stopped it."""
        await asyncio.wait([self._ready])
        self._ready.result()

    def close(self) -> None:
        self._scope.cancel()  # Unlike task.cancel(), this lets the SDK finish its clean-up.

    async def _hold(self) -> None:
        labels = dict(self.labels)
        try:
            with _timed(self._durations, labels), self._scope:
                async with self._transport() as streams, self._client(streams) as self.client:
                    with anyio.fail_after(min(self._timeout, MAX_HANDSHAKE_SECONDS)):
                        await self._shake_hands()
                    self.labels["mcp.protocol.version"] = self.client.protocol_version
                    labels |= self.labels
                    self._ready.set_result(None)
                    await anyio.sleep_forever()
        except Exception as error:
            if not self._ready.done():
                self._ready.set_exception(_first(error))
                self._ready.exception()  # Those who waited may have gone, which is no fault.
        self._ready.cancel()

    def _client(self, streams: Any) -> ClientSession:
        # A result is passed on even if it breaks its schema: the tool has acted by then.
        return ClientSession(
            dispatcher=_Dispatcher(self, streams),
            read_timeout_seconds=self._timeout,
            validate_tool_results=False,
        )

    async def _shake_hands(self) -> None:
        """Ask in the newest way, and else in that of servers from before July 2026."""
        try:
            await self.client.discover()
        except NotSent:
            raise
        except exceptions.MCPError, pydantic.ValidationError, RuntimeError:
            try:
                await self.client.initialize()
            except exceptions.MCPError as error:
                if error.code != types.UNSUPPORTED_PROTOCOL_VERSION:
                    raise
                await self.client.discover()  # A new server, which was slow to start.

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        target = self._target
        if isinstance(target, Stdio):
            process = StdioServerParameters(**attrs.asdict(target))
            async with stdio_client(process, errlog=sys.__stderr__ or sys.stderr) as streams:
                yield streams
            return
        async with (
            httpx2.AsyncClient(
                timeout=httpx2.Timeout(min(self._timeout, 30), read=None, pool=None),
                event_hooks={"request": [self._add_headers], "response": [self._read_status]},
            ) as http,
            streamable_http_client(
                target.url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    async def _add_headers(self, request: httpx2.Request) -> None:
        is_per_caller = isinstance(self._target, Http) and callable(self._target.headers)
        if is_per_caller and self.id is None:  # Callers share this session, but not cookies.
            request.headers.pop("cookie", None)
        request.headers.update(call_headers.get(self._headers))

    async def _read_status(self, response: httpx2.Response) -> None:
        self.labels["network.protocol.version"] = response.http_version.removeprefix("HTTP/")
        if response.is_success:
            self.id = response.headers.get("mcp-session-id", self.id)
        if response.request.method == "POST" and (exchange := _exchange.get(None)):
            exchange.responded, exchange.failure = True, await _failure(response)


async def _failure(response: httpx2.Response) -> HTTPError | None:
    """The SDK turns such a response into a JSON-RPC error that the server never sent."""
    status, kind = response.status_code, response.headers.get("content-type", "").lower()
    if status == 200 and kind.startswith(("application/json", "text/event-stream")):
        return None
    said = None
    if status >= 400 and kind.startswith("application/json"):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            body = codec.decode(await response.aread())
            said = body["jsonrpc"] and str(body["error"]["message"])
    if said and status not in (401, 403, 429):
        return None
    detail = f", {said}" if said else ""
    if (wait := response.headers.get("retry-after", "")).isdigit():
        detail += f", retry after {wait} s"
    return HTTPError(status, detail)


class _Dispatcher(JSONRPCDispatcher[Any]):
    """Sends requests, and reports each on the `execute_tool` span and in the metrics."""

    def __init__(self, session: Session, streams: Any) -> None:
        super().__init__(*streams)
        self._session = session

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: Any = None, **more: Any
    ) -> dict[str, Any]:
        params = dict(params or {})
        params["_meta"] = dict(params.get("_meta") or {})
        propagate.inject(params["_meta"])
        span = trace.get_current_span()
        is_ours = method == "tools/call" and getattr(span, "name", "").startswith("execute_tool ")
        exchange = _Exchange(span if is_ours and span.is_recording() else trace.INVALID_SPAN)
        _exchange.set(exchange)
        session = self._session
        labels = session.labels | {"mcp.method.name": method}
        exchange.span.set_attributes(
            labels | ({"mcp.session.id": session.id} if session.id else {})
        )
        if method == "tools/call":
            labels |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": params["name"]}
        with _timed(session.operations, labels):
            try:
                options = sdk.without_span(opts, exchange.on_send)
                result = await super().send_raw_request(method, params, options, **more)
            except (*LOST, exceptions.SessionNotFoundError) as error:
                unreached = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
                if not exchange.sent or (unreached and not exchange.responded):
                    raise NotSent(error.code, error.message) from error.__cause__
                raise
            except exceptions.MCPError as error:
                if exchange.failure:
                    labels["error.type"] = str(exchange.failure.status)
                    raise exchange.failure from None
                labels["error.type"] = labels["rpc.status_code"] = str(error.code)
                exchange.span.set_attribute("rpc.status_code", str(error.code))
                raise
            if result.get("isError") is True:
                labels["error.type"] = "tool_error"
        if method == "tools/list" and isinstance(result.get("tools"), list):
            result["tools"] = [_mended(tool) for tool in result["tools"]]
        return result


def _mended(tool: Any) -> Any:
    """The SDK refuses a whole list for one faulty schema, even an output's, which we never read."""
    if not isinstance(tool, dict):
        return tool
    given = tool.get("inputSchema")
    schema = standard(given if isinstance(given, dict) else {})
    schema |= {"type": "object", "properties": schema.get("properties", {})}
    return {**tool, "inputSchema": schema, "outputSchema": None}


@contextlib.contextmanager
def _timed(histogram: metrics.Histogram, labels: dict[str, Any]) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    except BaseException as error:
        labels.setdefault("error.type", type(_first(error)).__qualname__)
        raise
    finally:
        histogram.record(time.perf_counter() - started, labels)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
