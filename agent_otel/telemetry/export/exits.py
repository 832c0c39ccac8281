"""Runs a last flush where Python runs no `atexit`: at `os._exit`, and at death by SIGTERM.

Workers of `multiprocessing`, Celery and RQ leave by `os._exit`. Servers such as uvicorn take
SIGTERM, finish their requests, put the default action back and raise the signal again. They may
take it before `setup()` or after, and gunicorn resets it in each worker, so a handler installed
once would not be there when it counts. Python has a hook for neither, which is why three functions
of its library are wrapped here, and nowhere else.

Our handler stands in for the default action, and for nothing more. While the application has a
handler of its own, or ignores the signal, we do nothing.
"""

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from agent_otel.core.process import after_fork, around_fork
from agent_otel.telemetry import internals

# While these run, the main thread may hold a lock that the flush needs.
_LOCKING_MODULES = (
    "opentelemetry.sdk",
    "opentelemetry.attributes",
    "agent_otel.telemetry",
    "logging",
)
_NUDGES, _NUDGE_SECONDS = 60, 0.005


def before_abrupt_exit(flush: Callable[[], None], seconds: float) -> None:
    """Have `flush` run in a thread, for at most that long, before the process ends abruptly."""
    leave = os._exit

    def last_flush() -> None:
        # In a thread, since a signal handler may have interrupted the holder of any lock.
        internals.start_untraced_thread("agent-otel exit", flush).join(seconds)

    @functools.wraps(leave)
    def flush_and_leave(status: int) -> None:
        try:
            last_flush()
        finally:
            leave(status)

    os._exit = flush_and_leave  # type: ignore[assignment]
    if os.name == "posix":  # Windows has no SIGTERM to catch.
        _Sigterm(last_flush)


class _Sigterm:
    """Makes the default action of SIGTERM a flush, and then the same death as before."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._set, self._get = signal.signal, signal.getsignal
        self._handler = self._handle
        self._watch()
        self._install(self._get(signal.SIGTERM))
        signal.signal, signal.getsignal = self.signal, self.getsignal
        # Until a child has a watcher of its own, its signal would be lost or wake the parent's.
        after_fork(self._begin_child)
        around_fork(lambda: [_held_back()])

    def signal(self, signalnum: int, handler: Any) -> Any:
        if signalnum != signal.SIGTERM or not _in_main_thread():
            return self._set(signalnum, handler)
        previous = self.getsignal(signalnum)
        faulthandler.unregister(signalnum)
        self._set(signalnum, handler)
        self._install(handler)
        return previous

    def getsignal(self, signalnum: int) -> Any:
        handler = self._get(signalnum)
        return signal.SIG_DFL if handler is self._handler else handler

    def _install(self, wanted: Any) -> None:
        # Process 1, as in many containers, does not die of a signal that it has no handler for.
        if wanted not in (signal.SIG_DFL, self._handler) or os.getpid() == 1:
            return
        faulthandler.unregister(signal.SIGTERM)
        if _in_main_thread():  # No other may set a handler. The watcher then does all.
            self._set(signal.SIGTERM, self._handler)
        # Python runs handlers only between the main thread's instructions. faulthandler writes to
        # the watcher the moment that the signal comes, and leaves `set_wakeup_fd` to event loops.
        faulthandler.register(signal.SIGTERM, self._alarm, False, chain=_in_main_thread())
        signal.siginterrupt(signal.SIGTERM, True)

    def _watch(self) -> None:
        self._ear, self._alarm = socket.socketpair()
        self._alarm.setblocking(False)
        internals.start_untraced_thread("agent-otel SIGTERM", self._wait_for_signal)

    def _wait_for_signal(self) -> None:
        """Have the handler try again for a moment, and then do without it.

        The main thread may have had a lock when the signal came, or be stuck in C code.
        """
        try:
            if not self._ear.recv(1):
                return
        except OSError:  # A daemon closed every file as it started.
            return
        for _ in range(_NUDGES):
            time.sleep(_NUDGE_SECONDS)
            if self._get(signal.SIGTERM) is self._handler:
                os.kill(os.getpid(), signal.SIGTERM)
        try:
            self._flush()
        finally:
            _terminate()

    def _handle(self, signalnum: int, frame: FrameType | None) -> None:
        """Stop the main thread here, as the default action would, or else wake the watcher."""
        modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
        if not any(name.startswith(_LOCKING_MODULES) for name in modules):
            with contextlib.suppress(Exception):  # Under gevent, a handler may not wait.
                self._flush()
                _terminate()
        with contextlib.suppress(OSError):
            self._alarm.send(b"!")

    def _begin_child(self) -> None:
        inherited = self._ear, self._alarm
        self._watch()
        self._install(self._get(signal.SIGTERM))
        for end in inherited:
            end.close()


def _terminate() -> None:
    # Unlike `signal.signal`, this puts the default action back from any thread.
    ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
    os.kill(os.getpid(), signal.SIGTERM)


@contextlib.contextmanager
def _held_back() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
