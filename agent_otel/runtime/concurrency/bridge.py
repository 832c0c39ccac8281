"""Runs the async loop for sync callers.

Each caller borrows a thread with an event loop of its own, so one blocked loop holds up no other
caller. The loops are kept, and with them their open connections.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.process import BackgroundLoop, after_fork
from agent_otel.runtime.concurrency import threads

_MAX_IDLE = 64


_idle: list[BackgroundLoop] = []
_inherited: list[BackgroundLoop] = []


class Job[T]:
    """A coroutine that runs as a task of `loop`, with the context of the job's creator."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        start: Callable[[], Coroutine[Any, Any, T]],
        on_done: Callable[[], None],
    ) -> None:
        self.done: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Resolved after `on_done` was called."""
        self.done.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self._loop = loop
        self._on_done = on_done
        self._error: BaseException | None = asyncio.CancelledError()
        self._task: asyncio.Task[None] | None = None
        self._call(self._begin, start)

    def cancel(self) -> None:
        # Two hops, so that the task has taken its first step and can end its run properly.
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._call(self._loop.call_soon, lambda: self._task and self._task.cancel())

    def wait(self) -> None:
        waiter = threads.Waiter()
        self.done.add_done_callback(waiter.wake)
        waiter.wait()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    def _call(self, callback: Callable[..., object], argument: object) -> None:
        here = threads.running_loop() is self._loop
        (self._loop.call_soon if here else self._loop.call_soon_threadsafe)(callback, argument)

    def _begin(self, start: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._task = self._loop.create_task(self._main(start))
        _running.add(self._task)  # A loop holds its tasks only weakly.
        self._task.add_done_callback(self._end)

    async def _main(self, start: Callable[[], Coroutine[Any, Any, T]]) -> None:
        try:
            self._value = await start()
            self._error = None
        except BaseException as error:  # Even SystemExit belongs to the caller, not to the loop.
            self._error = error

    def _end(self, task: asyncio.Task[None]) -> None:
        _running.discard(task)
        self._on_done()
        self.done.set_result(None)


_running: set[asyncio.Task[None]] = set()


def submit[T](
    start: Callable[[], Coroutine[Any, Any, T]], on_done: Callable[[], None] = lambda: None
) -> Job[T]:
    """Start a coroutine on a loop that this thread does not block."""
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("threading"):
        raise ConfigurationError(
            "run_sync and stream_sync need real threads, and gevent has patched them away. Use a "
            "worker that has threads, such as gunicorn's gthread or Celery's prefork or threads."
        )
    work = threads.current()
    if work is not None and threads.running_loop() is None:
        # A sync tool's loop is waiting for it. Sharing it shares its HTTP clients, and lets the
        # parent's cancellation reach the sub-agent.
        with work.lock:
            if not work.left:
                job = Job(work.loop, start, on_done)
                running = {done: cancel for done, cancel in work.jobs.items() if not done.done()}
                work.jobs = {**running, job.done: job.cancel}
                return job

    try:
        host = _idle.pop()
    except IndexError:
        host = BackgroundLoop("agent_otel loop")

    def give_back() -> None:
        if len(_idle) < _MAX_IDLE:
            _idle.append(host)
        else:
            host.stop()
        on_done()

    return Job(host.loop, start, give_back)


def run_sync[T](start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    job = submit(start)
    try:
        job.wait()
    except BaseException:  # Ctrl-C, or a worker's time limit.
        job.cancel()
        job.wait()
        raise
    return job.result()


@atexit.register
def _close() -> None:
    hosts, _idle[:] = list(_idle), []
    for host in hosts:
        host.stop()
    for host in hosts:
        host.thread.join(1)


def _forget() -> None:
    # Kept, never closed: the loops' sockets and selectors are still the parent's.
    _inherited.extend(_idle)
    _idle.clear()


after_fork(_forget)
