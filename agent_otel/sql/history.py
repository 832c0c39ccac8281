"""A conversation as it was at one moment, fetched and decoded from its end as far as it is read."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

from agent_otel.core.errors import AgentError
from agent_otel.core.messages import Message
from agent_otel.core.stored import load_messages
from agent_otel.sql.tables import EVERY_BATCH, Batch

PAGE = 250  # Batches fetched at a time, and decoded between two turns of the event loop.

Fetch = Callable[[int, int], Future[list[Batch]]]


class History:
    """`fetch(newest, count)` reads back from a batch. `batches` are the newest, newest first."""

    def __init__(self, batches: list[Batch], fetch: Fetch, *, whole: bool = False) -> None:
        self._batches = batches
        self._fetch = fetch
        self.whole = whole or not batches or batches[-1].number == 0
        self._decoded: dict[int, list[Message]] = {}
        self._lock = threading.Lock()

    async def recent(self, enough: Callable[[Message], bool]) -> list[Message]:
        tail: list[Message] = []
        at = 0
        while at < len(self._batches) or await self.fetch_more(max(at, PAGE)):
            for message in reversed(self._decode(self._batches[at])):
                tail.append(message)
                if enough(message):
                    return tail[::-1]
            at += 1
            if at % PAGE == 0:
                await asyncio.sleep(0)
        return tail[::-1]

    def everything(self) -> list[Message]:
        """Blocks for one query, unless every batch has been fetched."""
        if not self.whole:
            oldest = self._batches[-1]
            self._add(oldest, EVERY_BATCH, self._fetch(oldest.number, EVERY_BATCH).result())
        return [message for batch in reversed(self._batches) for message in self._decode(batch)]

    async def fetch_more(self, count: int = EVERY_BATCH) -> bool:
        """Whether there were older batches."""
        if self.whole:
            return False
        oldest = self._batches[-1]
        self._add(oldest, count, await asyncio.wrap_future(self._fetch(oldest.number, count)))
        # An empty page is not the start: someone may have deleted rows by hand.
        return self._batches[-1] is not oldest or await self.fetch_more()

    def _add(self, oldest: Batch, count: int, fetched: list[Batch]) -> None:
        # Each fetch overlaps what is known by one batch, which shows that nothing has changed.
        if fetched[:1] != [oldest]:
            raise AgentError(
                "The conversation was deleted before its older messages were read. "
                "To keep them, read `messages` before deleting it."
            )
        with self._lock:
            known = self._batches[-1].number
            self._batches += [batch for batch in fetched if batch.number < known]
            self.whole |= count == EVERY_BATCH or fetched[-1].number == 0

    def _decode(self, batch: Batch) -> list[Message]:
        if batch.number not in self._decoded:
            self._decoded[batch.number] = load_messages(batch.text)
        return self._decoded[batch.number]
