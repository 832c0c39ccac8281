"""Who holds which conversation: in this process by a queue, and among processes by a lease."""

import asyncio
import collections
import contextlib
import functools
import logging
import os
import random
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future

import attrs

from agent_otel.core.errors import ConversationBusy
from agent_otel.runtime.concurrency.threads import outlast, running_loop
from agent_otel.sql.jobs import Jobs
from agent_otel.sql.tables import Batch, Tables

_log = logging.getLogger("agent_otel")

_RELEASE_WAIT = 1.0  # Seconds for which a run that is ending waits for the database.
_DOUBT = 120.0  # Seconds for which a network may still deliver a request that was given up.
_RENEWALS = " renewals"  # A lane that is no conversation's: keys never start with a space.


@attrs.define(eq=False)
class Lease:
    """One run's claim on a conversation. `found` is its newest batches when it was taken."""

    key: str
    holder: str = attrs.Factory(lambda: os.urandom(16).hex())
    found: list[Batch] = attrs.Factory(list)
    unanswered: int = 0  # Requests for it that were sent, and may yet reach the database.


class Leases:
    def __init__(self, jobs: Jobs, *, wait: float, seconds: float) -> None:
        self._jobs = jobs
        self._wait = wait
        self._seconds = seconds
        self._lock = threading.RLock()
        self._queues: dict[str, collections.deque[Future[None]]] = {}
        self._held: set[str] = set()
        self._in_doubt: dict[str, float] = {}  # Holders, and until when to release them again.
        self._tending = False

    @contextlib.asynccontextmanager
    async def hold(self, key: str, *, batches: int) -> AsyncIterator[Lease]:
        """Hold a conversation, and read its newest `batches` on the same trip to a worker."""
        lease = Lease(key)
        take = functools.partial(self._take, lease, batches)
        deadline = time.monotonic() + self._wait
        async with self._turn(key, deadline):
            try:
                pause = 0.01
                while (found := await asyncio.wrap_future(self._jobs.submit(key, take))) is None:
                    if time.monotonic() >= deadline:
                        raise self._busy()
                    await asyncio.sleep(random.uniform(0.5, 1) * pause)
                    pause = min(2 * pause, 0.25)
                lease.found = found
                with self._lock:
                    self._held.add(lease.holder)
                    self._start_tending()
                yield lease
            finally:
                await self._release(lease)

    def _take(self, lease: Lease, batches: int, tables: Tables) -> list[Batch] | None:
        lease.unanswered += 1
        granted = tables.take(lease.key, lease.holder, self._seconds)
        lease.unanswered -= 1
        # A statement of its own: one that also took the lease would read from a snapshot made
        # before it had it, and could miss the last holder's last save.
        return tables.read(lease.key, count=batches) if granted else None

    async def _release(self, lease: Lease) -> None:
        with self._lock:
            self._held.discard(lease.holder)
        deadline = time.monotonic() + _RELEASE_WAIT - self._jobs.delay(lease.key)
        job = self._jobs.submit(lease.key, functools.partial(self._free, lease), lingers=True)
        if running_loop() is None:  # It was closed with the run still pending.
            return
        released = asyncio.wrap_future(job)
        try:
            await outlast(released, deadline)
        finally:
            if not released.done():
                released.cancel()  # It goes on in the background.
            elif error := released.exception():  # The run's work is stored, and the lease runs out.
                _log.warning("Could not release a conversation: %s", type(error).__name__)

    def _free(self, lease: Lease, tables: Tables) -> None:
        tables.release(lease.key, lease.holder)
        if lease.unanswered:
            # A request that the network held up could take the lease again, for nobody.
            with self._lock:
                self._in_doubt[lease.holder] = time.monotonic() + _DOUBT
                self._start_tending()

    def _busy(self) -> ConversationBusy:
        return ConversationBusy(
            f"Another run still holds the conversation after {self._wait:g} s: "
            "try again later, or raise SQLStore's wait=."
        )

    @contextlib.asynccontextmanager
    async def _turn(self, key: str, deadline: float) -> AsyncIterator[None]:
        """Queue this process's runs in order of arrival, so that only one polls the database."""
        ticket: Future[None] = Future()
        with self._lock:
            queue = self._queues.setdefault(key, collections.deque())
            queue.append(ticket)
            first = len(queue) == 1
        try:
            if not first:
                try:
                    async with asyncio.timeout(deadline - time.monotonic()):
                        await asyncio.wrap_future(ticket)
                except TimeoutError:
                    raise self._busy() from None
            yield
        finally:
            with self._lock:
                first = queue[0] is ticket
                queue.remove(ticket)
                if not queue:
                    self._queues.pop(key, None)
                elif first and queue[0].set_running_or_notify_cancel():
                    queue[0].set_result(None)

    def _start_tending(self) -> None:
        # A thread and not a task: a busy or blocked event loop must not cost a run its lease.
        if not self._tending:
            threading.Thread(target=self._tend, name="agent_otel.sql.leases", daemon=True).start()
            self._tending = True

    def _tend(self) -> None:
        """Renew the leases that are held, and release again those that are in doubt."""
        renewed = time.monotonic()
        while True:
            time.sleep(min(self._seconds / 3, 1))
            now = time.monotonic()
            with self._lock:
                self._in_doubt = {who: end for who, end in self._in_doubt.items() if now < end}
                if not self._held and not self._in_doubt:
                    self._tending = False
                    return
                due = list(self._held) if now - renewed >= self._seconds / 3 else []
                doubted = list(self._in_doubt)
            if due or doubted:
                work = functools.partial(self._upkeep, due, doubted)
                error = self._jobs.submit(_RENEWALS, work, urgent=True).exception()
                if due and error:
                    _log.warning("Could not renew conversation leases: %s", type(error).__name__)
                if due:
                    renewed = now

    def _upkeep(self, due: list[str], doubted: list[str], tables: Tables) -> None:
        tables.renew(due, self._seconds)
        tables.release_all(doubted)
