"""The queue between a streamed run and its consumer, which may be in different threads."""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from agent_otel.core.events import Event
from agent_otel.core.results import RunResult
from agent_otel.runtime.concurrency.threads import resolve, running_loop


class Stopped(BaseException):
    """Unwinds a run whose consumer called `stop()`. Like a cancellation, it is no `Exception`."""


def signal() -> tuple[asyncio.Future[None], Callable[[], None]]:
    """A future, and a function that resolves it from any thread."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def wake() -> None:
        if running_loop() is loop:
            resolve(future)
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(resolve, future)

    return future, wake


class Channel:
    """Putting never waits. The run waits in `caught_up` before each thing that it cannot undo."""

    def __init__(self, sub_agents: bool = False) -> None:
        self.sub_agents = sub_agents
        self.stopped = False
        self._on_stop: set[Callable[[], None]] = set()
        self.events: collections.deque[Event] = collections.deque()
        self.finished = False
        self.abandoned = False
        """The consumer has left or stopped the run, so a cancellation is no failure."""
        self.result: RunResult[Any] | None = None
        """Set before `AgentPrompted` is put, so that its consumer can read it."""
        self._readers: collections.deque[Callable[[], None]] = collections.deque()
        self._wake_run: Callable[[], None] | None = None

    def put(self, event: Event) -> None:
        self.events.append(event)
        if self._readers:
            self._wake_readers()

    def finish(self) -> None:
        self.finished = True
        self._wake_readers()

    def _wake_readers(self) -> None:
        while self._readers:
            try:
                wake = self._readers.popleft()
            except IndexError:  # Another thread was quicker.
                return
            wake()

    def want(self, wake: Callable[[], None]) -> None:
        """Ask for the next event: `wake` is called when there is one, or will be none."""
        self._readers.append(wake)
        if self.events or self.finished:  # It came from another thread just now.
            self._wake_readers()
        elif wake_run := self._wake_run:
            wake_run()

    async def caught_up(self) -> None:
        """Wait until the consumer has seen every event and asked for more."""
        while True:
            future, self._wake_run = signal()
            if self.stopped or (self._readers and not self.events):
                break
            await future
        self._wake_run = None

    def stop(self) -> None:
        """From any thread: have the run end once its running tools have."""
        self.stopped = self.abandoned = True
        for wake in (self._wake_run, *self._on_stop):
            if wake:
                wake()

    async def unless_stopped[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, but cancel it and raise `Stopped` as soon as the consumer says so."""
        stopped, wake = signal()
        scope = asyncio.timeout(None)

        def cancel(_: object) -> None:
            if wake in self._on_stop:
                scope.reschedule(0)

        self._on_stop.add(wake)
        stopped.add_done_callback(cancel)
        try:
            async with scope:
                if self.stopped:
                    raise Stopped
                return await work
        except TimeoutError:
            if scope.expired():
                raise Stopped from None
            raise
        finally:
            work.close()  # It may not have begun.
            self._on_stop.discard(wake)
            stopped.remove_done_callback(cancel)  # A cycle, which would outlive the run.
