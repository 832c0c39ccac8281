"""Connections belong to the event loop that opened them. This keeps each loop's, and ends them."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import threading
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.process import after_fork
from agent_otel.providers.http.silence import Watch

if TYPE_CHECKING:
    from agent_otel.providers.http.clients import AsyncClient
    from agent_otel.providers.http.pool import Pool

_MAX_STOPPED_LOOPS = 8


class Connections:
    """One loop's pool, the clients that users' functions made for it, and their requests' timer."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.watch = Watch(loop)
        self.thread = threading.current_thread()
        self._pool: Pool | None = None
        self._clients: dict[int, tuple[Callable[[], object], AsyncClient]] = {}
        # asyncio's only shutdown hook: it closes each async generator that is suspended.
        self._lifetime = self._live()
        with contextlib.suppress(StopIteration):
            self._lifetime.asend(None).send(None)

    def pool(self) -> Pool:
        if self._pool is None:
            from agent_otel.providers.http.pool import Pool

            self._pool = Pool()
        return self._pool

    async def client(self, make: Callable[[], AsyncClient]) -> AsyncClient:
        known = self._clients.get(id(make))
        if known and known[0]() is make:
            return known[1]
        client = make()
        if not hasattr(client, "aclose"):
            raise ConfigurationError(
                f"The http_client function gave a {type(client).__name__}: "
                "it must return an httpx.AsyncClient."
            )
        # A service that writes a new function for each request must not pile up clients.
        gone = [key for key, (maker, _) in self._clients.items() if maker() is None]
        unused = [self._clients.pop(key)[1] for key in gone]
        self._clients[id(make)] = (weakref.ref(make), client)
        for old in unused:
            if not any(old is kept for _, kept in self._clients.values()):
                await old.aclose()
        return client

    async def _live(self) -> AsyncGenerator[None]:
        loop = self.watch.loop
        try:
            yield
        finally:
            if _BY_LOOP.get(loop) is self:
                _BY_LOOP.pop(loop, None)
            if self._pool:
                await self._pool.aclose()
            for _, client in list(self._clients.values()):
                await client.aclose()

    async def close(self) -> None:
        await self._lifetime.aclose()

    def drop(self) -> None:
        """Let go without the loop, which will not run again in this process."""
        pool, self._pool = self._pool, None
        self._clients.clear()
        if pool:
            pool.drop()
        with contextlib.suppress(StopIteration, RuntimeError):
            self._lifetime.aclose().send(None)


_BY_LOOP: dict[asyncio.AbstractEventLoop, Connections] = {}


def connections(loop: asyncio.AbstractEventLoop) -> Connections:
    """Those of the running loop."""
    found = _BY_LOOP.get(loop)
    if found is None:
        _sweep()
        found = _BY_LOOP[loop] = Connections(loop)
    return found


def _sweep() -> None:
    """Forget loops that were closed by hand, or left unclosed in great numbers."""
    left = []
    for loop, found in _BY_LOOP.copy().items():
        if loop.is_closed():
            if _BY_LOOP.pop(loop, None):
                found.drop()
        elif not loop.is_running() and (
            found.thread is threading.current_thread() or not found.thread.is_alive()
        ):
            left.append(loop)
    for loop in left[:-_MAX_STOPPED_LOOPS]:
        _BY_LOOP.pop(loop, None)  # The collector closes such a loop, and its sockets with it.


def _at_exit() -> None:
    for loop, found in _BY_LOOP.copy().items():
        if loop.is_running():  # On a daemon thread.
            with contextlib.suppress(Exception):
                asyncio.run_coroutine_threadsafe(found.close(), loop).result(1)
        else:
            found.drop()


def _after_fork() -> None:
    for found in list(_BY_LOOP.values()):
        found.drop()
    _BY_LOOP.clear()


atexit.register(_at_exit)
after_fork(_after_fork)
