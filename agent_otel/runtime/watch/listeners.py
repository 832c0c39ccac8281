"""Delivers events to listeners."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterable

from agent_otel.core import hooks
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.events import Event
from agent_otel.telemetry import failure

Listener = Callable[[Event], object]

everywhere: list[Listener] = []
"""The process-wide listeners."""

_registered: dict[object, Listener] = {}
_lock = threading.Lock()
_log = logging.getLogger("agent_otel")


def listen(listener: Listener) -> Callable[[], None]:
    """Send every event of every run in this process to `listener`. Returns its own undo."""
    checked([listener])
    token = object()

    def update(add: bool = False) -> None:
        with _lock:
            if add:
                _registered[token] = listener
            else:
                _registered.pop(token, None)
            everywhere[:] = merged(_registered.values())

    update(add=True)
    return update


def checked(listeners: Iterable[Listener]) -> tuple[Listener, ...]:
    listeners = merged(listeners)
    for listener in listeners:
        if not callable(listener):
            raise ConfigurationError(f"A listener is a function, not {type(listener).__name__}.")
        if any(map(inspect.iscoroutinefunction, (listener, type(listener).__call__))):
            raise ConfigurationError(
                "A listener must be a plain function, not an async one. "
                "To await between events, use stream()."
            )
    return listeners


def merged(listeners: Iterable[Listener]) -> tuple[Listener, ...]:
    """Each listener once, however many ways it was given."""
    unique: list[Listener] = []
    for listener in listeners:
        if listener not in unique:
            unique.append(listener)
    return tuple(unique)


def notify(listeners: tuple[Listener, ...], event: Event) -> None:
    for listener in merged([*listeners, *everywhere]) if everywhere else listeners:
        try:
            listener(event)
        except Exception as error:
            # No exc_info: the exception's message may be content.
            _log.error(
                "A listener raised %s on %s:\n%s",
                failure.class_name(error),
                type(event).__name__,
                failure.stack(error),
            )
            if hooks.listener_failed:
                hooks.listener_failed(error)
