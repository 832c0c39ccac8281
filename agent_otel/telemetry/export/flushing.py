"""Flushes our collectors and the global providers together, within one timeout."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from opentelemetry import metrics, trace

if TYPE_CHECKING:
    from agent_otel.telemetry.export.collectors import Collector

COLLECTORS: list[Collector] = []
"""All of this process. A worker may have two pipelines: a stand-in, and then the global one."""
Flush = Callable[[int], bool]
"""Given a timeout in milliseconds, says whether all arrived."""


def flush(ours: Sequence[Flush], timeout: float) -> bool:
    # Even the providers that `setup()` made may have processors of the application's.
    providers = (trace.get_tracer_provider(), metrics.get_meter_provider())
    theirs = [provider.force_flush for provider in providers if hasattr(provider, "force_flush")]
    timeout = min(timeout, threading.TIMEOUT_MAX / 2)  # Waits overflow near the maximum.
    deadline = time.monotonic() + timeout
    outcomes: list[bool] = []

    def run(one: Flush) -> None:
        with contextlib.suppress(Exception):
            outcomes.append(one(int(timeout * 1000)) is not False)

    # The SDK's processors ignore the timeout that they are given, so they may be left behind.
    thread = functools.partial(threading.Thread, target=run, name="agent-otel flush", daemon=True)
    threads = [thread(args=[one]) for one in (*ours, *theirs)]
    for each in threads:
        each.start()
    for each in threads:
        each.join(deadline - time.monotonic())
    return outcomes.count(True) == len(threads)
