"""Runs blocking functions in threads.

The pool has no limit of its own. When the system can start no more threads, a call waits its
turn. A tool's thread that only waits for a sub-agent then does that sub-agent's work itself, or
all threads could end up waiting for work that none is free to do.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import queue
import random
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from agent_otel.core.process import after_fork

_IDLE_SECONDS = 60
_SHORTAGE_SECONDS = 1.0  # After a thread could not start, none is tried for this long.

Inbox = queue.SimpleQueue["Work[Any] | None"]

_idle: list[Inbox] = []
_short_until = 0.0
_local = threading.local()
_lenders: contextvars.ContextVar[list[Inbox] | None] = contextvars.ContextVar(
    "agent_otel lenders", default=None
)


class Work[T]:
    """One call in a thread, with a copy of the caller's context variables."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.loop = asyncio.get_running_loop()
        self.left = False
        """The caller was cancelled and no longer waits."""
        self.jobs: dict[concurrent.futures.Future[None], Callable[[], None]] = {}
        """What the function runs on `loop`, and how to cancel each. Grows only until `left`."""
        self.lock = threading.Lock()
        self.lenders: list[Inbox] = []
        """Holds this work's own thread while that waits for one of its jobs."""
        self._function = function
        self._context = contextvars.copy_context()
        self._done: asyncio.Future[None] = self.loop.create_future()
        self._error: BaseException | None = None

    async def run(self) -> T:
        await self.start()
        return await self.result()

    async def start(self) -> None:
        pause = 0.005
        while (inbox := _take(_idle) or _new_thread() or _take(_lenders.get() or [])) is None:
            await asyncio.sleep(pause * random.random())
            pause = min(2 * pause, 0.2)
        inbox.put(self)

    async def result(self) -> T:
        try:
            await self._done
        except asyncio.CancelledError:
            with self.lock:
                self.left = True
            for cancel in self.jobs.values():
                cancel()
            await outlast(asyncio.gather(*map(asyncio.wrap_future, self.jobs)))
            raise
        if self._error is not None:
            raise self._error
        return self._value

    def _execute(self, then: Callable[[], object]) -> None:
        outer, _local.work = current(), self
        try:
            self._context.run(_lenders.set, self.lenders)
            self._value = self._context.run(self._function)
        except BaseException as error:
            self._error = error
        _local.work = outer
        then()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(resolve, self._done)


class Waiter:
    """Blocks a thread until `wake`. A tool's thread is lent to its sub-agents meanwhile."""

    def __init__(self) -> None:
        self._inbox: Inbox = queue.SimpleQueue()

    def wake(self, *_: object) -> None:
        self._inbox.put(None)

    def wait(self) -> None:
        inbox = self._inbox
        if (own := current()) is None:
            inbox.get()
            return
        own.lenders.append(inbox)
        while work := inbox.get():
            work._execute(lambda: own.lenders.append(inbox))
        if _take(own.lenders) is None and (work := inbox.get()):  # It was borrowed just now.
            work._execute(lambda: None)


def current() -> Work[Any] | None:
    """The work that this thread is doing."""
    return getattr(_local, "work", None)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def outlast(future: asyncio.Future[Any], deadline: float | None = None) -> None:
    """Wait for `future`, or until a monotonic `deadline`. A cancellation is raised only then."""
    cancelled = None
    while not future.done():
        left = None if deadline is None else deadline - time.monotonic()
        if left is not None and left <= 0:
            break
        # A scope of anyio's, such as Starlette's, would cancel again at every turn of the loop.
        anyio = sys.modules.get("anyio") if cancelled else None
        try:
            with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
                await asyncio.wait([future], timeout=left)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


def _take(inboxes: list[Inbox]) -> Inbox | None:
    try:
        return inboxes.pop()
    except IndexError:
        return None


def _new_thread() -> Inbox | None:
    global _short_until
    if time.monotonic() < _short_until:
        return None
    inbox: Inbox = queue.SimpleQueue()
    try:
        threading.Thread(target=_serve, args=[inbox], name="agent_otel tool", daemon=True).start()
    except RuntimeError:
        _short_until = time.monotonic() + _SHORTAGE_SECONDS
        return None
    return inbox


def _serve(inbox: Inbox) -> None:
    while True:
        # After a shortage, idle threads go soon: the rest of the process needs some too.
        was_short = _short_until and time.monotonic() < _short_until + _IDLE_SECONDS
        try:
            work = inbox.get(timeout=0.5 if was_short else _IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Someone has just taken this thread.
                _idle.remove(inbox)
                return
            continue
        if work:
            work._execute(lambda: _idle.append(inbox))
        del work


@after_fork
def _forget() -> None:
    _idle.clear()
    _local.work = None  # A tool that forks leaves its loop behind.
