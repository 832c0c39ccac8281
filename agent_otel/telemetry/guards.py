"""Keeps other people's providers, processors and instrumentors from failing a run."""

import functools
import logging
from collections.abc import Callable

from agent_otel.telemetry import failure

_KEPT_PROVIDERS = 16

_log = logging.getLogger("agent_otel")


def report(error: Exception) -> None:
    """Log an error without its message, which may quote content or a header."""
    _log.warning("Telemetry raised %s:\n%s", failure.class_name(error), failure.stack(error))


def harmless[**P, T](function: Callable[P, T]) -> Callable[P, T | None]:
    """Log what the function raises, and return None."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            report(error)
            return None

    return guarded


def once_for_each_provider[T](make: Callable[..., T]) -> Callable[..., T | None]:
    """Cache by the first argument's identity: a provider may be unhashable, or equal another."""
    made: dict[int, tuple[object, T | None]] = {}

    def cached(provider: object, *more: object) -> T | None:
        if (known := made.get(id(provider))) is None:
            if len(made) >= _KEPT_PROVIDERS:
                made.clear()
            # The provider is held too, so that no other object can get its id.
            known = made[id(provider)] = provider, harmless(make)(provider, *more)
        _, value = known
        return value

    return cached
