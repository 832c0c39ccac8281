"""What belongs to one process: event loops in threads of their own, and resets after a fork."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any


def after_fork(reset: Callable[[], object]) -> Callable[[], object]:
    """Have `reset` called in each forked child, which has none of its parent's threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    return reset


def around_fork(locks: Callable[[], Iterable[contextlib.AbstractContextManager[Any]]]) -> None:
    """Have each fork hold `locks()`, so that no child sees the work they guard half done."""
    held: dict[int, contextlib.ExitStack] = {}

    def acquire() -> None:
        stack = held[threading.get_ident()] = contextlib.ExitStack()
        for lock in locks():
            stack.enter_context(lock)

    def release() -> None:
        held.pop(threading.get_ident()).close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)


class BackgroundLoop:
    """An event loop that runs in a daemon thread until it is stopped."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopped = asyncio.Event()
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        try:
            self.thread.start()
        except RuntimeError:
            self.loop.close()
            raise

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def stop(self) -> None:
        """Cancel the loop's tasks and close it, without waiting. Join `thread` to wait."""
        self.loop.call_soon_threadsafe(self._stopped.set)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._stopped.wait(), context=contextvars.Context())
