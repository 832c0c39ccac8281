"""Runs a store's database work in threads, in order, across outages, and within a time limit.

A sync driver waits for ever on a connection that has gone silent. So a supervisor thread watches
each attempt, gives up on one that takes too long, and has another worker try again. The attempt
given up may still reach the database, so all work must be safe to do twice.

The threads are daemons that end when idle. A `ThreadPoolExecutor` would refuse work once the main
thread has returned, and would keep the process alive for a silent connection.
"""

import collections
import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any

import attrs
import sqlalchemy as sa

from agent_otel.sql.database import Database
from agent_otel.sql.tables import Tables

_log = logging.getLogger("agent_otel")

_LINGER = 600.0  # Seconds for which a write goes on after its caller has stopped waiting.
_SILENCE = 2.0  # Seconds without an answer after which an attempt is given up.
_TICK = 0.1  # Seconds between the supervisor's rounds, and between attempts.
_IDLE = 2.0  # Seconds after which a thread with nothing to do ends.
_MAX_STUCK = 32  # Threads that may still be inside attempts that were given up.


@attrs.define(eq=False)
class _Job:
    lane: str
    work: Callable[[Tables], Any]
    lingers: bool
    future: Future[Any] = attrs.Factory(Future)
    waiting_since: float = attrs.Factory(time.monotonic)
    tried: bool = False
    silence: float = _SILENCE
    error: Exception | None = None

    @property
    def unwanted(self) -> bool:
        return self.future.done() and not self.lingers


@attrs.define(eq=False)
class _Attempt:
    job: _Job
    started: float = attrs.Factory(time.monotonic)
    given_up: bool = False
    driver: Any = None
    """The driver's connection, while the attempt has one."""


class Jobs:
    """The jobs of one lane run one at a time, in order. A job's future ends within `timeout`."""

    def __init__(self, database: Database, timeout: float) -> None:
        self._database = database
        self._timeout = timeout
        self._lock = threading.RLock()
        self._has_ready = threading.Condition(self._lock)
        self._lanes: dict[str, collections.deque[_Job]] = {}
        self._ready: collections.deque[_Job] = collections.deque()
        self._attempts: set[_Attempt] = set()
        self._workers = 0
        self._stuck = 0
        self._supervised = False
        self._last_answer = 0.0

    def submit[T](
        self, lane: str, work: Callable[[Tables], T], *, lingers: bool = False, urgent: bool = False
    ) -> Future[T]:
        """Work that `lingers` goes on after its future is cancelled or has timed out."""
        job = _Job(lane, work, lingers)
        with self._lock:
            if not self._supervised:
                _start_thread(self._supervise)
                self._supervised = True
            waiting = self._lanes.setdefault(lane, collections.deque())
            waiting.append(job)
            if len(waiting) == 1:
                self._make_ready(job, urgent=urgent)
        return job.future

    def delay(self, lane: str) -> float:
        """For how many seconds the lane's oldest job has waited."""
        with self._lock:
            waiting = self._lanes.get(lane)
            return time.monotonic() - waiting[0].waiting_since if waiting else 0.0

    def drain(self, deadline: float) -> None:
        """Block until no job lingers, or until `deadline` by the monotonic clock."""
        while time.monotonic() < deadline:
            with self._lock:
                if not any(job.lingers for lane in self._lanes.values() for job in lane):
                    return
            time.sleep(0.01)

    # Workers.

    def _work(self) -> None:
        while attempt := self._next_attempt():
            self._try(attempt)
            if attempt.given_up:  # Another worker has taken this one's place.
                with self._lock:
                    self._stuck -= 1
                return

    def _next_attempt(self) -> _Attempt | None:
        with self._lock:
            while self._has_ready.wait_for(lambda: self._ready, _IDLE):
                job = self._ready.popleft()
                if job.unwanted:
                    self._remove(job)
                    continue
                self._excuse_backlog(job)
                job.tried = True
                attempt = _Attempt(job)
                self._attempts.add(attempt)
                return attempt
            self._workers -= 1
            return None

    def _try(self, attempt: _Attempt) -> None:
        job, result, error, again = attempt.job, None, None, False
        try:
            result = self._database.run(job.work, lambda driver: self._watch(attempt, driver))
        except Exception as raised:
            error, again = raised, self._database.may_pass(raised)
            if again and not getattr(error, "connection_invalidated", False):
                time.sleep(_TICK)  # The worker rests, so an outage costs the same for any backlog.
        with self._lock:
            if attempt.given_up:
                return
            self._attempts.remove(attempt)
            if again:
                job.error = error
                self._make_ready(job)
                return
            self._last_answer = time.monotonic()
            self._remove(job)
        if not _settle(job.future, result, error) and error and job.lingers:
            _log.warning("A write to the conversation store failed: %s", type(error).__name__)

    @contextlib.contextmanager
    def _watch(self, attempt: _Attempt, driver: Any) -> Iterator[None]:
        """Let the supervisor interrupt the driver."""
        with self._lock:
            if attempt.given_up:
                raise self._no_answer()
            attempt.driver = driver
        try:
            yield
        finally:
            with self._lock:
                attempt.driver = None

    # The supervisor.

    def _supervise(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                if not self._lanes and not self._workers:
                    self._supervised = False
                    return
                now = time.monotonic()
                if not self._database.is_sqlite:  # A second thread could only wait for the first.
                    for attempt in list(self._attempts):
                        if now - attempt.started > attempt.job.silence:
                            self._give_up(attempt)
                for job in [job for lane in self._lanes.values() for job in lane]:
                    self._enforce_limits(job, now)
                self._hire()

    def _give_up(self, attempt: _Attempt) -> None:
        attempt.given_up = True
        self._attempts.remove(attempt)
        self._workers -= 1
        self._stuck += 1
        if hasattr(attempt.driver, "fileno"):
            attempt.job.silence *= 2  # The statement may just be slow.
            _hang_up(attempt.driver)
        self._make_ready(attempt.job)

    def _enforce_limits(self, job: _Job, now: float) -> None:
        self._excuse_backlog(job)
        waited = now - job.waiting_since
        if waited > self._timeout and not job.future.done():
            cause = job.error or self._lanes[job.lane][0].error
            _settle(job.future, None, cause or self._no_answer())
        if waited > self._timeout + _LINGER and job.lingers:
            job.lingers = False
            _log.warning("A write to the conversation store was dropped: the database is away.")
        if job.unwanted and job is not self._lanes[job.lane][0]:
            self._remove(job)

    def _no_answer(self) -> Exception:
        return sa.exc.TimeoutError(
            f"The conversation store's database did not answer within {self._timeout:g} s."
        )

    # What follows needs the lock.

    def _excuse_backlog(self, job: _Job) -> None:
        """Waiting for a worker while the database answers others is no outage."""
        if not job.tried and job is self._lanes[job.lane][0]:
            job.waiting_since = max(job.waiting_since, self._last_answer)

    def _make_ready(self, job: _Job, *, urgent: bool = False) -> None:
        if urgent:
            self._ready.appendleft(job)
        else:
            self._ready.append(job)
        self._has_ready.notify()
        self._hire()

    def _hire(self) -> None:
        wanted = min(len(self._ready) + len(self._attempts), self._database.connections)
        if self._workers < wanted and self._stuck < _MAX_STUCK:
            with contextlib.suppress(RuntimeError):  # Out of threads: the supervisor tries again.
                _start_thread(self._work)
                self._workers += 1

    def _remove(self, job: _Job) -> None:
        waiting = self._lanes[job.lane]
        was_first = waiting[0] is job
        waiting.remove(job)
        if not waiting:
            del self._lanes[job.lane]
        elif was_first:
            self._make_ready(waiting[0])


def _hang_up(driver: Any) -> None:
    with contextlib.suppress(Exception):  # A driver raises its own errors once it has no socket.
        number = driver.fileno()
        with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as link:
            if driver.fileno() == number:  # Or the number may have gone to another socket.
                link.shutdown(socket.SHUT_RDWR)


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="agent_otel.sql", daemon=True).start()


def _settle(future: Future[Any], result: Any, error: Exception | None) -> bool:
    """Whether anyone was still waiting."""
    try:
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)
    except InvalidStateError:
        return False
    return True
