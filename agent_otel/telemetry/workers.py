"""Carries `setup()`'s arguments to the processes that `multiprocessing` starts without a fork.

Every worker imports this module as it starts, so it imports little. The redactor stays behind:
a copy might lack the secrets that the parent has loaded, and let them through unnoticed.
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from opentelemetry import trace

from agent_otel.telemetry import internals

lock = threading.Lock()
"""Held while a pipeline is built."""

_KEY = "agent_otel"
_LOCK_SECONDS = 2.0
_own: Parcel | None = None
_stand_in: trace.TracerProvider | None = None


class Export(NamedTuple):
    """One call of `setup()`. It is `file_only` if the application had set the provider."""

    service_name: str | None
    path: str | None
    file_only: bool = False


class Parcel(NamedTuple):
    exports: tuple[Export, ...] = ()
    redacts: bool = False

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, tuple(self)


def received() -> Parcel | None:
    """What the parent left, until this process hands down something of its own."""
    left: Parcel | None = internals.process_config().get(_KEY)
    return None if left is _own else left


def hand_down(exports: Iterable[Export], redacts: bool) -> None:
    import multiprocessing  # noqa: F401  The program may import it only later.

    global _own
    internals.process_config()[_KEY] = _own = Parcel(tuple(exports), redacts)


def _arrive(exports: tuple[Export, ...], redacts: bool) -> Parcel:
    """Runs as a worker starts. It sets no provider, since an initializer could then set none."""
    if exports:
        internals.until_a_provider_is_set(lambda: _stand_in or _build_stand_in(exports))
    return Parcel(exports, redacts)


def _build_stand_in(exports: tuple[Export, ...]) -> trace.TracerProvider | None:
    """A provider that exports as the parent does, and is not the global one."""
    global _stand_in
    internals.import_sdk()
    from agent_otel.telemetry.export.pipeline import Pipeline
    from agent_otel.telemetry.guards import report

    # The holder of the lock may be waiting for this span, if a resource detector started it.
    if lock.acquire(timeout=_LOCK_SECONDS):
        try:
            if _stand_in is None:
                pipeline = Pipeline(*exports[0])
                for export in exports:
                    pipeline.write_to(export.path)
                _stand_in = pipeline.provider
        except Exception as error:
            report(error)
            _stand_in = trace.NoOpTracerProvider()
        finally:
            lock.release()
    return _stand_in
