"""The one place that sends a request, and that turns whatever goes wrong into a ProviderError."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs
import msgspec
from opentelemetry import baggage, context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agent_otel.core import codec
from agent_otel.core.errors import AgentError, ConfigurationError, ProviderError
from agent_otel.core.failures import CODE, error_from
from agent_otel.core.results import ModelResponse, Raw
from agent_otel.core.usage import NO_USAGE, Usage
from agent_otel.providers.formats.sse import is_keep_alive
from agent_otel.providers.http import compression, loops, urls
from agent_otel.providers.http.clients import ClientTransfer, HTTPClient
from agent_otel.providers.http.redaction import redactor
from agent_otel.providers.http.silence import Silence, Watch
from agent_otel.providers.http.transfer import Authorize, Transfer

MAX_REPLY_BYTES = 128 * 2**20
_MAX_ERROR_BYTES = 2**20
_MAX_MESSAGE = 2000
_LINGER = 0.25  # Seconds to wait for the end of a body after its last event, to reuse the socket.

_REQUEST_IDS = (
    "x-request-id",
    "request-id",
    "x-amzn-requestid",
    "apim-request-id",
    "mistral-correlation-id",
)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_TRACE_CONTEXT = TraceContextTextMapPropagator()  # The global one may send more.
_MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError)


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Headers with lower-case names. A bad one is never quoted, as it may be a key."""
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise ConfigurationError("A name in headers= is not a legal HTTP header name.")
        if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value.strip())):
            raise ConfigurationError(
                f"The value of the {name} header must be a string of printable ASCII: "
                "look for a line break or a stray character in the API key or in headers=."
            )
    return {name.lower(): value.strip() for name, value in headers.items()}


class Stream(Protocol):
    """Reads a reply that was asked for as a stream."""

    @property
    def finished(self) -> bool:
        """Whether the last event has come."""

    def feed(self, chunk: bytes, /) -> list[bytes]:
        """Take the next bytes, and give the data of the events that they complete."""

    def close(self) -> ModelResponse: ...

    def whole(self, body: Any, /) -> ModelResponse:
        """The reply in the parsed body of a server that did not stream it."""

    def usage(self) -> Usage: ...


@attrs.frozen(kw_only=True, repr=False)
class Route:
    """How one model is reached."""

    url: urls.BaseURL
    headers: Mapping[str, str]
    http_client: HTTPClient | None
    timeout: float
    propagate_trace: bool
    authorize: Authorize | None


class Endpoint:
    """Sends requests along a route, with all that stays the same between them worked out once."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.url = route.url
        self.address = self.url.host
        self.port = self.url.port
        self.proxy = None if route.http_client else urls.proxy_for(self.url)
        sent = {
            "content-type": "application/json",
            "accept-encoding": compression.ACCEPTED,
            **checked_headers(route.headers),
        }
        if self.url.login:
            sent["authorization"] = self.url.basic_auth
        self.headers: Mapping[str, str] = sent
        if not route.http_client:
            # Now, before the chat span starts, so that the import is not the model's time.
            from agent_otel.providers.http import pool

            self.headers = pool.prepared({"user-agent": "agent-otel", **sent})

    async def send(
        self, path: str, body: bytes, read: Callable[[bytes], ModelResponse], stream: Stream | None
    ) -> ModelResponse:
        """POST `body`. The reply is read by `stream` if there is one, and else by `read`."""
        route, headers, url = self.route, self.headers, self.url.join(path)
        if route.propagate_trace:
            headers = dict(headers)
            _TRACE_CONTEXT.inject(headers)
        connections = loops.connections(asyncio.get_running_loop())
        if (client := route.http_client) is None:
            transfer = connections.pool().transfer(url, headers, body, self.proxy)
        else:
            client = await connections.client(client) if callable(client) else client
            transfer = ClientTransfer(client, url, headers, body)
        exchange = _Exchange(self, transfer, read, stream)
        try:
            return await exchange.run(connections.watch)
        except ProviderError as error:
            failure = exchange.describe(error).with_traceback(error.__traceback__)
        # Raised out here, it has no chain of earlier exceptions, any of which may quote a key.
        raise failure


class _Exchange(msgspec.Struct):
    """One request and its response."""

    _endpoint: Endpoint
    _transfer: Transfer
    _read: Callable[[bytes], ModelResponse]
    _decoder: Stream | None
    _stream: Stream | None = None
    """`_decoder`, once the body has proved to be a stream."""
    _status: int | None = None
    _request_id: str | None = None
    _pieces: list[bytes] = []
    _size: int = 0
    _has_begun: bool = False

    async def run(self, watch: Watch) -> ModelResponse:
        route, transfer = self._endpoint.route, self._transfer
        broken = silence = None
        try:
            if route.authorize:
                await transfer.authorize(route.authorize)
            with Silence(watch, route.timeout) as silence:
                # An instrumented HTTP library would send the service's baggage on to the provider.
                token = context.attach(baggage.clear()) if baggage.get_all() else None
                try:
                    self._status = await transfer.start()
                finally:
                    if token:
                        context.detach(token)
                if request_id := next(filter(None, map(transfer.header, _REQUEST_IDS)), None):
                    self._request_id = codec.clean(request_id)
                silence.heard = silence.progressed = watch.loop.time()
                if (body := transfer.arrived()) is not None:
                    self._take(body, silence)
                else:
                    async for chunk in transfer.body():
                        silence.heard = watch.loop.time()
                        if not self._take(chunk, silence):
                            break
        except transfer.failures as error:
            broken = self._broken(error, silence)
        finally:
            await transfer.aclose()
        if self._status is not None and self._status >= 300:
            raise self._refusal()
        try:
            reply = self._reply()
        except ProviderError:
            if broken is None:
                raise
            # Nothing whole came before the break, so the break is the failure.
            self._status = None
            raise broken from None
        raw = Raw(self._status or 200, transfer.headers, self._request_id)
        object.__setattr__(reply, "raw", raw)  # It is frozen, but nobody else has it yet.
        return reply

    def _take(self, chunk: bytes, silence: Silence) -> bool:
        """Take the next piece of the body. False once a refusal has said enough."""
        refused = (self._status or 0) >= 300
        self._size += len(chunk)
        if self._size > MAX_REPLY_BYTES:
            message = f"The reply is larger than the limit of {MAX_REPLY_BYTES >> 20} MiB."
            raise ProviderError(message, code="reply_too_large")
        if self._decoder and not (refused or self._has_begun) and (start := chunk.lstrip()):
            self._has_begun = True
            # Servers ignore `stream` and mislabel bodies, but no stream starts as JSON does.
            if not start.startswith((b"{", b"[")):
                self._stream = self._decoder
                chunk = b"".join([*self._pieces, chunk])
        if self._stream:
            self._feed(self._stream, chunk, silence)
        else:
            self._pieces.append(chunk)
            if chunk.lstrip():  # Gateways keep a plain reply alive with blank space.
                silence.progressed = silence.heard
        return not (refused and self._size > _MAX_ERROR_BYTES)

    def _feed(self, stream: Stream, chunk: bytes, silence: Silence) -> None:
        was_finished = stream.finished
        try:
            events = stream.feed(chunk)
        except (ProviderError, *_MISSHAPEN) as error:
            if not stream.finished:  # Nothing after the last event can undo the reply.
                raise _no_completion(error) from None
        if stream.finished:
            if not was_finished:
                silence.restart(_LINGER, keep_alive_factor=1)
        # Looking at every event of a fast stream would cost more than it adds in precision.
        elif silence.heard - silence.progressed > 0.01 and not all(map(is_keep_alive, events)):
            silence.progressed = silence.heard

    def _reply(self) -> ModelResponse:
        try:
            if self._stream:
                return self._stream.close()
            data = b"".join(self._pieces)
            return self._decoder.whole(codec.decode(data)) if self._decoder else self._read(data)
        except _MISSHAPEN as error:
            body = None if self._stream else self._body(MAX_REPLY_BYTES)
            first = body[0] if isinstance(body, list) and body else body
            if isinstance(first, dict) and first.get("error"):
                raise error_from(body) from None
            raise _no_completion(error, None if self._stream else self._body()) from None

    def _body(self, limit: int = _MAX_ERROR_BYTES) -> Any:
        data = b"".join(self._pieces)[:limit]
        with contextlib.suppress(ValueError, RecursionError):
            return codec.decode(data)
        return data.decode(errors="replace")

    # Failures.

    def _refusal(self) -> ProviderError:
        if (self._status or 0) < 400:
            return ProviderError(
                "The server redirected the request, and a key never follows a redirect: "
                "set base_url to the final address.",
                code="redirect",
            )
        error = error_from(self._body())
        kind = (
            self._transfer.headers.get("x-amzn-errortype", "").partition(":")[0].rpartition("#")[2]
        )
        error.code = kind or error.code
        return error

    def _broken(self, error: Exception, silence: Silence | None) -> ProviderError:
        where = f"{self._endpoint.address}:{self._endpoint.port}"
        if silence and silence.expired:
            return ProviderError(f"{where} {silence.describe()}.", code="timeout")
        message = f"The connection to {where} failed: {_summary(error)}"
        return ProviderError(
            message, code="timeout" if self._transfer.is_timeout(error) else "connection_error"
        )

    def describe(self, error: ProviderError) -> ProviderError:
        """A copy of the error with the facts of this exchange, and none of its secrets."""
        endpoint = self._endpoint
        places = filter(None, (endpoint.url, endpoint.proxy))
        redact = redactor(self._transfer.sent.items(), places)
        body = None
        with contextlib.suppress(RecursionError):
            body = codec.map_strings(error.body, redact)
        in_body = body.get("request_id") if isinstance(body, dict) else None
        request_id = self._request_id or (in_body if isinstance(in_body, str) else None)
        billed = error.billed
        with contextlib.suppress(*_MISSHAPEN):
            billed = billed or (self._decoder.usage() if self._decoder else None)
        code = redact(str(error.code or ""))
        return ProviderError(
            redact(str(error.args[0]))[:_MAX_MESSAGE],
            status=self._status or error.status,
            code=code if CODE.fullmatch(code) else None,
            request_id=request_id and redact(request_id),
            headers={name.lower(): redact(value) for name, value in self._transfer.headers.items()},
            body=body,
            billed=None if billed == NO_USAGE else billed,
        )


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _no_completion(error: Exception, body: Any = None) -> Exception:
    if isinstance(error, AgentError):
        return error
    message = f"The response is not a model's reply ({_summary(error)})."
    return ProviderError(message, code="invalid_response", body=body)
