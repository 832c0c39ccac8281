"""Carries `setup()`'s arguments to the processes that `multiprocessing` starts without a fork."""

import logging
import threading
from collections.abc import Iterable
from typing import Any

from agent_otel.telemetry import content, internals
from agent_otel.telemetry.redaction import Redact

type Export = tuple[str | None, str | None]
"""The service name and the file of one call."""
type Pickled = bytes | str
"""A redactor, or why there is none."""

_KEY = "agent_otel"
_log = logging.getLogger("agent_otel")


def received() -> tuple[tuple[Export, ...], Pickled | None] | None:
    """What the parent left, until this process hands down something of its own."""
    left = internals.process_config().get(_KEY)
    return left if type(left) is tuple else None


def hand_down(exports: Iterable[Export]) -> None:
    """Leave these and the redactor for workers. Without a redactor, take the parent's first."""
    import multiprocessing  # noqa: F401  The program may import it only later.

    _, pickled = received() or ((), None)
    if pickled and content.default_redact is None:
        content.default_redact = _ParentsRedactor(pickled)
    internals.process_config()[_KEY] = _Parcel(tuple(exports))


class _Parcel:
    """Pickled as each worker starts, so it has the redactor as it is then. It arrives a tuple."""

    def __init__(self, exports: tuple[Export, ...]) -> None:
        self._exports = exports

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ((self._exports, _pickled(content.default_redact)),)


def _pickled(redact: Redact | None) -> Pickled | None:
    import pickle

    if isinstance(redact, _ParentsRedactor):
        return redact.pickled
    try:
        return None if redact is None else pickle.dumps(redact)
    except Exception as error:  # Its message may quote a secret.
        return f"pickling it raised {type(error).__name__}"


class _ParentsRedactor:
    """Loaded for the first text, so a worker that captures none is not warned."""

    def __init__(self, pickled: Pickled) -> None:
        self.pickled = pickled
        self._redact: Redact | None = None
        self._loading = threading.RLock()

    def __call__(self, text: str) -> str:
        if self._redact is None:
            with self._loading:
                if self._redact is None:
                    self._redact = _loaded(self.pickled)
        return self._redact(text)


def _loaded(pickled: Pickled) -> Redact:
    import pickle

    if isinstance(pickled, bytes):
        try:
            redact: Redact = pickle.loads(pickled)
            return redact
        except Exception as error:
            pickled = f"loading it raised {type(error).__name__}"
    _log.warning(
        "This worker withholds captured text, since it lacks its parent's redact function: %s. "
        "Define it with def at a module's top level, outside `if __name__ == '__main__'`, "
        "or call setup(redact=) in the worker.",
        pickled,
    )
    return lambda _: "<withheld>"
