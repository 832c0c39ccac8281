"""What `stream()` and `stream_sync()` return.

The run is a task of its own, so its spans are never current in the consumer's code.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self

from agent_otel.core.errors import AgentError
from agent_otel.core.events import Event
from agent_otel.core.results import Output_co, RunResult
from agent_otel.runtime.concurrency import bridge
from agent_otel.runtime.concurrency.channel import Channel, signal
from agent_otel.runtime.concurrency.threads import Waiter

# How a consumer is stopped from outside, as opposed to leaving.
_INTERRUPTS = (asyncio.CancelledError, KeyboardInterrupt)


class _Stream(Generic[Output_co]):
    def __init__(
        self, run: Callable[[Channel], Coroutine[Any, Any, RunResult[Output_co]]], sub_agents: bool
    ) -> None:
        self._channel = Channel(sub_agents)
        self._run = functools.partial(run, self._channel)
        self._job: bridge.Job[RunResult[Output_co]] | None = None
        self._closed = False

    @property
    def result(self) -> RunResult[Output_co]:
        """The run's result, partial if the stream was left. Raises what the run raised."""
        if self._job is None or not (self._channel.finished or self._channel.result):
            raise AgentError("The run has no result yet: read the stream to its end, or close it.")
        return self._channel.result or self._job.result()

    def stop(self) -> None:
        """Let running tools finish, ask the model nothing more, and end as `abandoned`.

        Call it from any task or thread. Leaving the stream afterwards cancels nothing.
        """
        self._channel.stop()

    def _leave(self, cause: BaseException | None = None) -> None:
        if self._job and not (self._closed or self._channel.finished or self._channel.stopped):
            self._channel.abandoned = not isinstance(cause, _INTERRUPTS)
            self._job.cancel()
        self._closed = True

    def _next(self) -> Event | None:
        """The next event, or None at the end. Raises the run's error once."""
        if self._closed:
            return None
        if self._channel.events:
            return self._channel.events.popleft()
        self._closed = True
        assert self._job
        self._job.result()
        return None

    def __del__(self) -> None:
        self._leave()


class RunStream(_Stream[Output_co]):
    """A run's events. It starts when entered or first read, and stops when left."""

    _entered = False

    def _start(self) -> None:
        if self._job is None and not self._closed:
            self._job = bridge.Job(asyncio.get_running_loop(), self._run, self._channel.finish)

    async def __aenter__(self) -> Self:
        self._entered = True
        self._start()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._close(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        channel = self._channel
        if channel.events and not self._closed:
            return channel.events.popleft()
        self._start()
        while not (channel.events or channel.finished or self._closed):
            future, wake = signal()
            channel.want(wake)
            try:
                await future
            except asyncio.CancelledError as cancelled:
                # Inside `async with`, a timed-out read may be tried again.
                if not self._entered:
                    await self._close(cancelled)
                raise
        if (event := self._next()) is None:
            raise StopAsyncIteration
        return event

    async def aclose(self) -> None:
        """Stop the run, and wait until its spans have ended."""
        await self._close(None)

    async def _close(self, cause: BaseException | None) -> None:
        self._leave(cause)
        if self._job and not self._channel.finished:
            await asyncio.wrap_future(self._job.done)


class SyncRunStream(_Stream[Output_co]):
    """A run's events. It starts when entered or first read, and stops when left."""

    def __enter__(self) -> Self:
        if self._job is None and not self._closed:
            self._job = bridge.submit(self._run, self._channel.finish)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(error)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        channel = self._channel
        if not channel.events:
            self.__enter__()
            try:
                while not (channel.events or channel.finished or self._closed):
                    waiter = Waiter()
                    channel.want(waiter.wake)
                    waiter.wait()
            except KeyboardInterrupt as interrupt:
                self._close(interrupt)
                raise
        if (event := self._next()) is None:
            raise StopIteration
        return event

    def close(self) -> None:
        """Stop the run, and wait until its spans have ended."""
        self._close(None)

    def _close(self, cause: BaseException | None) -> None:
        self._leave(cause)
        if self._job:
            self._job.wait()
