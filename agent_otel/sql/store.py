"""The store, and the conversation that a run holds."""

import asyncio
import atexit
import contextlib
import functools
import hashlib
import math
import time
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from urllib.parse import quote

import sqlalchemy as sa

from agent_otel.core.errors import AgentError, ConfigurationError, ConversationBusy
from agent_otel.core.messages import Message
from agent_otel.core.process import after_fork
from agent_otel.core.stored import dump_messages
from agent_otel.runtime.state import transcript
from agent_otel.sql.database import Database
from agent_otel.sql.history import PAGE, History
from agent_otel.sql.jobs import Jobs
from agent_otel.sql.leases import Lease, Leases
from agent_otel.sql.tables import EVERY_BATCH, Batch, Tables

_EXIT_WAIT = 5.0  # Seconds for which a process that is exiting waits for unfinished writes.


class SQLStore:
    """A conversation store on a SQLAlchemy URL or `Engine`. It connects at first use.

    A run waits up to `wait` seconds for its turn, then raises `ConversationBusy`. A conversation
    whose holder died is free again after at most `lease` seconds. A database that has gone away
    is tried for `timeout` seconds. For `wait` and `timeout`, None is no limit.
    """

    def __init__(
        self,
        database: str | sa.URL | sa.Engine,
        *,
        wait: float | None = 60.0,
        lease: float = 30.0,
        timeout: float | None = 30.0,
    ) -> None:
        self._wait = math.inf if wait is None else wait
        self._lease = lease
        self._timeout = math.inf if timeout is None else timeout
        numeric = all(isinstance(each, int | float) for each in (self._wait, lease, self._timeout))
        if not (numeric and self._wait >= 0 and self._timeout > 0 and 0 < lease <= 86400):
            raise ConfigurationError(
                "SQLStore needs numbers of seconds: wait >= 0 or None, timeout > 0 or None, and "
                f"0 < lease <= 86400. It got {wait=}, {timeout=} and {lease=}."
            )
        self._database = Database(database)
        self._histories: weakref.WeakKeyDictionary[History, str] = weakref.WeakKeyDictionary()
        self._start()
        _stores.add(self)
        weakref.finalize(self, self._database.close_idle_connections)

    def _start(self) -> None:
        """Set up what belongs to one process."""
        self._jobs = Jobs(self._database, self._timeout)
        self._leases = Leases(self._jobs, wait=self._wait, seconds=self._lease)
        _all_jobs.add(self._jobs)

    @contextlib.asynccontextmanager
    async def open(self, conversation_id: str) -> AsyncIterator[HeldConversation]:
        """Hold a conversation against every other task, thread and process."""
        key = _key(conversation_id)
        async with self._leases.hold(key, batches=PAGE) as lease:
            history = History(lease.found, functools.partial(self._fetch, key))
            if not history.whole:
                self._histories[history] = key
            yield HeldConversation(self._jobs, lease, history)

    async def read(self, conversation_id: str) -> list[Message]:
        """What is stored now, without waiting for a run. Empty for an unknown id."""
        fetch = functools.partial(self._fetch, _key(conversation_id))
        batches = await asyncio.wrap_future(fetch(EVERY_BATCH, EVERY_BATCH))
        return transcript(await History(batches, fetch, whole=True).recent(lambda _: False))

    async def delete(self, conversation_id: str) -> None:
        """Remove a conversation, once no run holds it."""
        key = _key(conversation_id)
        async with self._leases.hold(key, batches=0) as lease:
            # Results of earlier runs may not have read their older messages yet.
            for reference in self._histories.keyrefs():
                if (history := reference()) and self._histories[history] == key:
                    with contextlib.suppress(AgentError):  # Deleted before, by someone else.
                        await history.fetch_more()
            deleted = self._jobs.submit(key, lambda tables: tables.delete(key, lease.holder))
            await asyncio.wrap_future(deleted)

    def _fetch(self, key: str, newest: int, count: int) -> Future[list[Batch]]:
        return self._jobs.submit(key, lambda tables: tables.read(key, newest=newest, count=count))


class HeldConversation:
    """One run's hold on a conversation."""

    def __init__(self, jobs: Jobs, lease: Lease, history: History) -> None:
        self._jobs = jobs
        self._lease = lease
        self._history = history
        self._next = self._stored = lease.found[0].number + 1 if lease.found else 0
        self._failed: Batch | None = None
        self._messages: list[Message] | None = None

    @property
    def messages(self) -> list[Message]:
        """What was stored at the start. Blocks for a query if a long history is not yet fetched."""
        if self._messages is None:
            self._messages = self._history.everything()
        return self._messages

    async def recent(self, enough: Callable[[Message], bool]) -> Sequence[Message]:
        """The end of `messages`, from the newest one that is `enough`, or else all of them."""
        return await self._history.recent(enough)

    async def append(self, messages: Sequence[Message]) -> None:
        """Add to the history. It is committed when this returns; cancelling does not stop it."""
        if not messages:
            return
        batch = Batch(self._next, dump_messages(messages))
        if self._failed and self._failed.text == batch.text:
            batch = self._failed  # Under the same number, it cannot be stored twice.
        else:
            self._next += 1
        self._failed = None
        write = functools.partial(self._write, batch)
        try:
            await asyncio.wrap_future(self._jobs.submit(self._lease.key, write, lingers=True))
        except Exception:
            self._failed = batch
            raise

    def _write(self, batch: Batch, tables: Tables) -> None:
        if batch.number > self._stored:
            raise AgentError("These messages were not stored, because those before them were not.")
        if not tables.append(self._lease.key, self._lease.holder, batch):
            raise ConversationBusy(
                "This run's lease ran out and another run took the conversation, so its newest "
                "messages were not stored. If the process or the database can stall that long, "
                "raise SQLStore's lease=."
            )
        self._stored = max(self._stored, batch.number + 1)


def _key(conversation_id: str) -> str:
    """The id in a form that any database can index. Plain ids stay readable."""
    if not isinstance(conversation_id, str):
        raise ConfigurationError(
            f"conversation_id must be a string, not {type(conversation_id).__name__}."
        )
    key = quote(conversation_id, safe=":/@", errors="surrogatepass")
    return key if len(key) <= 255 else f"sha256 {hashlib.sha256(key.encode()).hexdigest()}"


_stores: weakref.WeakSet[SQLStore] = weakref.WeakSet()
_all_jobs: weakref.WeakSet[Jobs] = weakref.WeakSet()  # A store's writes may outlive it.


@after_fork
def _start_afresh() -> None:
    """A child has none of its parent's threads, and must leave its writes and leases alone."""
    _all_jobs.clear()
    for store in _stores:
        store._start()


@atexit.register
def _finish_writes() -> None:
    deadline = time.monotonic() + _EXIT_WAIT
    for jobs in list(_all_jobs):
        jobs.drain(deadline)
