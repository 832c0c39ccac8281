"""Keeps batches until their receiver has taken them, and counts what is lost."""

import itertools
import logging
import math
import random
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable

import attrs

from agent_otel.telemetry import internals
from agent_otel.telemetry.export.batches import Batch
from agent_otel.telemetry.export.settings import Signal
from agent_otel.telemetry.export.transports import Answer, Outcome, Transport
from agent_otel.telemetry.guards import report

_log = logging.getLogger("agent_otel")

_COMPRESS_ABOVE_BYTES = 4 * 1024 * 1024
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_RETRY_AFTER = 0.2, 4.0, 60.0
_LOG_EVERY_SECONDS = 30.0
_ASK_DOCTOR = "`agent-otel doctor` may tell why."
_SLIMMED = "A span was too large for the receiver, and went without its long values."
_ITEMS = {"traces": "spans", "metrics": "metrics"}

Loss = Callable[[int, str], None]


@attrs.frozen
class Limits:
    """What an outbox may hold before its oldest batches go."""

    bytes: float
    items: float = math.inf


@attrs.frozen
class _Entry:
    number: int
    batch: Batch
    compressed: bool


class Outbox:
    """Sends batches in order from its own thread, again and again while there is hope."""

    def __init__(self, signal: Signal, transport: Transport, limits: Limits, lost: Loss) -> None:
        self.accepted_at = 0.0
        self.losses = 0
        self._items, self._transport, self._limits = _ITEMS[signal], transport, limits
        self._on_loss = lost
        self._changed = threading.Condition()
        self._waiting: deque[_Entry] = deque()
        self._held_bytes = self._held_items = 0
        self._numbers = itertools.count(1)
        self._newest = 0
        self._sending: _Entry | None = None
        self._overflowed = False
        self._hurry = threading.Event()
        self._unlogged: Counter[str] = Counter()
        self._log_at = self._warn_at = 0.0
        internals.start_untraced_thread("agent-otel outbox", self._work)

    def put(self, batch: Batch) -> None:
        # Only a backlog is worth the CPU. A trace repeats itself, so it shrinks several times.
        compress = self._held_bytes > _COMPRESS_ABOVE_BYTES
        if compress:
            batch = attrs.evolve(batch, body=zlib.compress(batch.body, 1))
        with self._changed:
            self._newest = next(self._numbers)
            self._waiting.append(_Entry(self._newest, batch, compress))
            self._held_bytes += len(batch.body)
            self._held_items += batch.count
            while len(self._waiting) > 1 and (
                self._held_bytes > self._limits.bytes or self._held_items > self._limits.items
            ):
                self.lose(self._take().batch.count, "backlog_full")
                self._overflowed = True
            self._changed.notify_all()

    def hurry(self) -> Callable[[float], bool]:
        """Try again now. The function returned waits that many seconds for what is here now."""
        last = self._newest
        self._hurry.set()

        def gone() -> bool:
            oldest = self._sending or (self._waiting[0] if self._waiting else None)
            return oldest is None or oldest.number > last

        def wait(seconds: float) -> bool:
            with self._changed:
                return self._changed.wait_for(gone, min(seconds, threading.TIMEOUT_MAX))

        return wait

    def lose(self, count: int, reason: str) -> None:
        with self._changed:
            self.losses += count
            self._unlogged[reason] += count
        self._on_loss(count, reason)

    def log_losses(self, *, now: bool = False) -> None:
        """Say what was lost since the last time, but not too often."""
        with self._changed:
            if not self._unlogged or (not now and time.monotonic() < self._log_at):
                return
            losses, self._unlogged = self._unlogged, Counter()
            self._log_at = time.monotonic() + _LOG_EVERY_SECONDS
        for reason, count in losses.items():
            _log.warning("%d %s were dropped (%s).", count, self._items, reason)

    def log_unsent(self) -> None:
        sending = self._sending
        count = self._held_items + (sending.batch.count if sending else 0)
        _log.warning("%d %s were left unsent. %s", count, self._items, _ASK_DOCTOR)

    def _take(self) -> _Entry:
        entry = self._waiting.popleft()
        self._held_bytes -= len(entry.batch.body)
        self._held_items -= entry.batch.count
        return entry

    def _work(self) -> None:
        while True:
            with self._changed:
                self._sending = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                self._sending = entry = self._take()
                self._overflowed = False
            batch = entry.batch
            if entry.compressed:
                batch = attrs.evolve(batch, body=zlib.decompress(batch.body))
            self._deliver(batch)

    def _deliver(self, batch: Batch) -> None:
        wait = 0.0
        while True:
            self._hurry.clear()
            answer = self._send(batch)
            if answer.outcome is Outcome.TOO_LARGE:
                if batch.count > 1:
                    for half in batch.halves():
                        self._deliver(half)
                    return
                if batch.signal == "metrics":
                    self.lose(1, "too_large")  # The next export has the same totals.
                    return
                if (answer := self._send(batch.slim())).outcome is Outcome.ACCEPTED:
                    self._warn(_SLIMMED)
            # If even a slim span is too large, the receiver refuses every size for now.
            if answer.outcome not in (Outcome.UNREACHED, Outcome.BUSY, Outcome.TOO_LARGE):
                if answer.outcome is not Outcome.ACCEPTED:
                    self.lose(batch.count, str(answer.status))
                elif answer.rejected:
                    self.lose(answer.rejected, "rejected")
                return
            if not wait:
                self._log_outage(answer)
            wait = min(max(2 * wait, _FIRST_WAIT), _LONGEST_WAIT)
            asked = min(answer.retry_after, _LONGEST_RETRY_AFTER)
            if self._hurry.wait(max(wait * random.uniform(0.8, 1.2), asked)):
                wait = _FIRST_WAIT
            if self._overflowed:  # Newer batches have been dropped, and this one is the oldest.
                self.lose(batch.count, "backlog_full")
                return

    def _send(self, batch: Batch) -> Answer:
        try:
            answer = self._transport.send(batch)
        except Exception as error:
            report(error)
            return Answer(Outcome.REFUSED, type(error).__name__)
        if answer.outcome is Outcome.ACCEPTED:
            self.accepted_at = time.monotonic()
        return answer

    def _log_outage(self, answer: Answer) -> None:
        self._warn(
            f"The receiver takes no {self._items} now ({answer.status}). They are kept, and sent "
            f"when it does. {_ASK_DOCTOR}"
        )

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _LOG_EVERY_SECONDS
            _log.warning(message)
