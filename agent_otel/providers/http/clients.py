"""A user's own client, from httpx or from httpx2, which has the same API and its own classes."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import sys
from collections.abc import AsyncIterable, Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from agent_otel.providers.http import compression
from agent_otel.providers.http.transfer import Authorize
from agent_otel.providers.http.urls import CONNECT_TIMEOUT

if TYPE_CHECKING:
    import httpx
    import httpx2

    AsyncClient = httpx.AsyncClient | httpx2.AsyncClient
else:
    AsyncClient = Any  # Whoever has a client has imported its library. Others need not wait for it.

HTTPClient = AsyncClient | Callable[[], AsyncClient]

# These replace the client's timeouts. Its default of 5 s is too short for a model, and cannot be
# told from a 5 that was chosen.
_TIMEOUTS = {"connect": CONNECT_TIMEOUT, "read": None, "write": None, "pool": None}
_sending = contextvars.ContextVar("agent_otel.sending", default=False)


def is_mock(client: AsyncClient) -> bool:
    # The one private part of httpx that we use: nothing public tells a client's transport.
    return isinstance(getattr(client, "_transport", None), _library(client).MockTransport)


def _library(client: AsyncClient) -> Any:
    httpx2 = sys.modules.get("httpx2")
    return httpx2 if httpx2 and isinstance(client, httpx2.AsyncClient) else sys.modules["httpx"]


class ClientTransfer:
    """A `Transfer` through a client, so that its headers, auth, hooks and transport apply."""

    def __init__(
        self, client: AsyncClient, url: str, headers: Mapping[str, str], body: bytes
    ) -> None:
        self._client = cast("httpx.AsyncClient", client)
        self._library = _library(client)
        self._request = self._client.build_request(
            "POST", url, headers=headers, content=body, extensions={"timeout": {**_TIMEOUTS}}
        )
        self._response: httpx.Response | None = None
        self.sent = self._request.headers
        self.headers: Mapping[str, str] = {}
        self.failures = (OSError, self._library.HTTPError, self._library.StreamError)

    def is_timeout(self, error: Exception) -> bool:
        return isinstance(error, (TimeoutError, self._library.TimeoutException))

    async def authorize(self, authorize: Authorize) -> None:
        await authorize(self._request)

    async def start(self) -> int:
        request = self._request
        if request.url.query:
            logging.getLogger(self._library.__name__).addFilter(_hide_query)  # Added only once.
        token = _sending.set(True)
        try:
            response = await self._client.send(request, stream=True, follow_redirects=False)
        except self._library.HTTPStatusError as error:  # From one of the client's hooks.
            response = error.response
        finally:
            _sending.reset(token)
        self._response, self.headers = response, response.headers
        return response.status_code

    def header(self, name: str) -> str | None:
        return self.headers.get(name)

    def arrived(self) -> None:
        return None

    def body(self) -> AsyncIterable[bytes]:
        assert self._response is not None
        if self._response.is_stream_consumed:  # By a hook, or it is a mock's.
            return self._response.aiter_bytes()
        chunks = cast("AsyncIterable[bytes]", self._response.stream)
        return compression.unpacked(chunks, self.header("content-encoding"))

    async def aclose(self) -> None:
        if self._response is not None:
            with contextlib.suppress(*self.failures):
                await self._response.aclose()
            # It points back at the response, a cycle that would keep the request's body alive.
            self._response.stream = self._library.ByteStream(b"")


def _hide_query(record: logging.LogRecord) -> bool:
    """A client logs each URL, and a gateway's key may be in the query. Only ours are changed.

    httpx has no setting or hook for this that works with every transport.
    """
    if _sending.get() and isinstance(record.args, tuple):
        record.args = tuple(
            str(value).partition("?")[0] if hasattr(value, "query") else value
            for value in record.args
        )
    return True
