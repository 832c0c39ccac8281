"""Ends a request whose server has stopped making progress."""

import asyncio
import contextvars
import math
from typing import Self

KEEP_ALIVE_FACTOR = 4
"""How many times the limit on silence a server may go on sending nothing but keep-alives."""
_GRACE = 0.005  # If the loop was blocked, the silence was ours: it gets this long to read.


class Silence:
    """Like `asyncio.timeout`, for a server that is silent too long or sends only keep-alives.

    The reader sets `heard` for any bytes and `progressed` for news, so a chunk costs no timer.
    """

    expired = False
    was_due = False

    def __init__(self, watch: Watch, limit: float) -> None:
        self._watch = watch
        self.restart(limit)

    def restart(self, limit: float, keep_alive_factor: float = KEEP_ALIVE_FACTOR) -> None:
        self._limit, self._keep_alive_limit = limit, limit * keep_alive_factor
        self.heard = self.progressed = now = self._watch.loop.time()
        if now + limit < self._watch.next_look:
            self._watch.look_at(now + limit)

    @property
    def due(self) -> float:
        return min(self.heard + self._limit, self.progressed + self._keep_alive_limit)

    def describe(self) -> str:
        """What the server did to run out of time."""
        if self.due < self.heard + self._limit:
            return f"sent only keep-alives for {self._keep_alive_limit:g} s"
        return f"sent nothing for {self._limit:g} s"

    def __enter__(self) -> Self:
        task = asyncio.current_task(self._watch.loop)
        assert task
        self._task, self._cancelling = task, task.cancelling()
        self._watch.silences.add(self)
        return self

    def __exit__(self, kind: object, _: object, __: object) -> None:
        self._watch.silences.discard(self)
        is_only_cause = self.expired and self._task.uncancel() <= self._cancelling
        if is_only_cause and kind is asyncio.CancelledError:
            raise TimeoutError

    def expire(self) -> None:
        self.expired = True
        self._watch.silences.discard(self)
        self._task.cancel()


class Watch:
    """One timer for all of a loop's requests, since a timer for each would rarely ring."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.silences: set[Silence] = set()
        self.next_look = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def look_at(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        # The timer outlives the run that set it, and must not keep that run's spans.
        self._timer = self.loop.call_at(when, self._look, context=contextvars.Context())
        self.next_look = when

    def _look(self) -> None:
        now, self.next_look = self.loop.time(), math.inf
        for silence in list(self.silences):
            is_due = silence.due <= now
            if is_due and silence.was_due:
                silence.expire()
            silence.was_due = is_due
        if self.silences:
            self.look_at(max(min(silence.due for silence in self.silences), now + _GRACE))
