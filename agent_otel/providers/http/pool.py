"""The default connections. They are aiohttp's: httpx's own pool is quadratic in their number."""

from __future__ import annotations

import asyncio
import functools
import io
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import aiohttp
from aiohttp import hdrs
from aiohttp.connector import Connection
from multidict import CIMultiDict, istr
from yarl import URL

from agent_otel.providers.http import compression, internals, trust
from agent_otel.providers.http.sockets import Socket, kept_alive
from agent_otel.providers.http.transfer import Authorize, Transfer
from agent_otel.providers.http.urls import CONNECT_TIMEOUT, BaseURL

if TYPE_CHECKING:
    import httpx

_LARGE_BODY = 2**20  # aiohttp wants more than this written in pieces.
# After this many reads in so short a time, a stream is left to fill the socket's buffer.
_QUICK_READS, _QUICK_SECONDS, _REST_SECONDS = 4, 0.002, 0.004


class Pool:
    """One loop's connections, to any number of hosts and with no limit."""

    def __init__(self) -> None:
        self.connector = _Connector()
        self.session = aiohttp.ClientSession(
            connector=self.connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # One pool serves every key and tenant.
            max_field_size=2**16,
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
        )

    def transfer(
        self, url: str, headers: Mapping[str, str], body: bytes, proxy: BaseURL | None
    ) -> Transfer:
        return _Transfer(self, url, headers, body, proxy)

    async def aclose(self) -> None:
        # A polite close waits on the peer, which the loop may not live to hear from.
        for known in self.connector.opened.values():
            known.transport.abort()
        await self.session.close()
        await asyncio.sleep(0)

    def drop(self) -> None:
        """Close this process's sockets. The loop is gone, or its poller is a parent process's."""
        self.session.detach()
        for transport, known in self.connector.opened.items():
            internals.close_without_loop(transport, known.transport)


def prepared(headers: Mapping[str, str]) -> Mapping[str, str]:
    """Headers in the form that aiohttp would otherwise give them for each request."""
    return CIMultiDict({istr(name): value for name, value in headers.items()})


class _Transfer:
    failures = (OSError, aiohttp.ClientError, aiohttp.http.HttpProcessingError)

    def __init__(
        self,
        pool: Pool,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        proxy: BaseURL | None,
    ) -> None:
        self._pool = pool
        self._url = url
        self._body = body
        self._proxy = proxy
        self._response: aiohttp.ClientResponse | None = None
        self.sent = headers
        self.headers: Mapping[str, str] = {}
        self.header: Callable[[str], str | None] = self.headers.get

    def is_timeout(self, error: Exception) -> bool:
        return isinstance(error, TimeoutError)

    async def authorize(self, authorize: Authorize) -> None:
        import httpx  # Only here and for a reply's headers, as it is slow to import.

        request = httpx.Request(
            "POST", _httpx_url(self._url), headers=self.sent, content=self._body
        )
        await authorize(request)
        self.sent = dict(request.headers.items())

    async def start(self) -> int:
        url, proxy, body = self._url, self._proxy, self._body
        secure = url.startswith("https") or (proxy is not None and proxy.scheme == "https")
        response = self._response = await self._pool.session.request(
            "POST",
            _url(url),
            headers=self.sent,
            data=body if len(body) <= _LARGE_BODY else io.BytesIO(body),
            allow_redirects=False,
            proxy=_proxy_url(proxy) if proxy else None,
            ssl=trust.context() if secure else True,
        )
        self.headers = _LazyHeaders(response.headers)
        self.header = response.headers.get
        return response.status

    def arrived(self) -> bytes | None:
        assert self._response is not None
        content, is_packed = self._response.content, self.header(hdrs.CONTENT_ENCODING)
        return content.read_nowait() if content.is_eof() and not is_packed else None

    def body(self) -> AsyncIterable[bytes]:
        assert self._response is not None
        chunks = self._gathered(self._response)
        return compression.unpacked(chunks, self.header(hdrs.CONTENT_ENCODING))

    async def _gathered(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """A wake-up costs as much as a dozen deltas, so a very fast stream is read in batches."""
        reads, since = 0, time.monotonic()
        while chunk := await response.content.readany():
            yield chunk
            if (reads := reads + 1) == _QUICK_READS:
                transport = response.connection and response.connection.transport
                socket = self._pool.connector.opened.get(transport) if transport else None
                if socket and time.monotonic() - since < _QUICK_SECONDS:
                    await socket.rest(_REST_SECONDS)
                reads, since = 0, time.monotonic()

    async def aclose(self) -> None:
        # A body that came whole has given its connection back already.
        if self._response is not None and (connection := self._response.connection):
            if connection.transport:  # At once, with no TLS farewell, so that the model stops.
                connection.transport.abort()
            self._response.close()


class _LazyHeaders(Mapping[str, str]):
    """Vendors send dozens of headers, and few programs read any."""

    def __init__(self, raw: Mapping[str, str]) -> None:
        self._raw = raw

    @functools.cached_property
    def _parsed(self) -> httpx.Headers:
        import httpx

        pairs = self._raw.items()  # aiohttp keeps the bytes that are no UTF-8 as surrogates.
        return httpx.Headers([(n.encode(), v.encode(errors="surrogateescape")) for n, v in pairs])

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyHeaders, (CIMultiDict(self._raw),)  # aiohttp's view cannot be pickled.

    def __getitem__(self, name: str) -> str:
        return self._parsed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parsed)

    def __len__(self) -> int:
        return len(self._parsed.keys())

    def __repr__(self) -> str:
        return repr(self._parsed)


class _Connector(internals.UnfinalizedConnector):
    def __init__(self) -> None:
        super().__init__(limit=0, socket_factory=kept_alive)
        self.opened: dict[asyncio.Transport, Socket] = {}
        self._prune_at = 0

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        """A connection that the server has not closed, so that no request is sent twice."""
        while True:
            connection = await super().connect(*args, **kwargs)
            transport = connection.transport
            if transport is None:
                return connection
            if (known := self.opened.get(transport)) is None:
                self._remember(transport)
                return connection
            if known.is_idle():
                return connection
            transport.abort()
            connection.close()

    def _remember(self, transport: asyncio.Transport) -> None:
        if len(self.opened) >= self._prune_at:
            self.opened = {
                outer: known
                for outer, known in self.opened.items()
                if not known.transport.is_closing()
            }
            self._prune_at = 2 * len(self.opened)
        self.opened[transport] = Socket(internals.socket_transport(transport))


@functools.lru_cache(maxsize=256)
def _httpx_url(url: str) -> httpx.URL:
    import httpx

    return httpx.URL(url)


@functools.lru_cache(maxsize=256)
def _url(url: str) -> URL:
    return URL(url, encoded=True)


@functools.lru_cache(maxsize=16)
def _proxy_url(proxy: BaseURL) -> URL:
    user, _, password = (proxy.login or "").partition(":")
    url = URL(proxy.root).origin()
    return url.with_user(user).with_password(password) if proxy.login else url
