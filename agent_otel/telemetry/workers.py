"""Carries `setup()`'s arguments to the processes that `multiprocessing` starts without a fork.

They go as plain data, so a worker that runs no agent imports nothing. The redactor stays behind:
a copy might lack the secrets that the parent has loaded, and let them through unnoticed.
"""

import functools
import logging
from collections.abc import Iterable

from agent_otel.telemetry import content, internals

type Export = tuple[str | None, str | None]
"""The service name and the file of one call."""
type Parcel = tuple[tuple[Export, ...], bool]
"""A process's calls, and whether it has a redactor."""

_KEY = "agent_otel"
_own: Parcel | None = None


def received() -> Parcel | None:
    """What the parent left, until this process hands down something of its own."""
    left: Parcel | None = internals.process_config().get(_KEY)
    return None if left is _own else left


def hand_down(exports: Iterable[Export]) -> None:
    """Leave these for workers. If only the parent has a redactor, withhold text from now on."""
    import multiprocessing  # noqa: F401  The program may import it only later.

    global _own
    _, parent_redacts = received() or ((), False)
    if parent_redacts and content.default_redact is None:
        content.default_redact = _withhold
    parcel = tuple(exports), content.default_redact is not None
    internals.process_config()[_KEY] = _own = parcel


def _withhold(_: str) -> str:
    _warn()
    return "<withheld>"


@functools.cache
def _warn() -> None:
    logging.getLogger("agent_otel").warning(
        "This worker withholds captured text, since it lacks its parent's redact function. "
        "Call setup(redact=) in the worker, as a pool's initializer."
    )
