"""Remembers outages between runs: one circuit breaker for each endpoint, key and model."""

import threading
from time import monotonic

import attrs
import msgspec

from agent_otel.core.model import Model
from agent_otel.core.process import after_fork

_MAX_REMEMBERED = 10_000


@attrs.define
class _Outage:
    model: Model  # Held, so that its id is never reused while it is a key.
    failures: int = 0
    open_until: float | None = None
    probe: object = None


# Only models whose last call failed are here, so a healthy call takes no lock.
_outages: dict[object, _Outage] = {}
_lock = threading.Lock()


class Circuit(msgspec.Struct, frozen=True):
    """One model's breaker. Models that state one `identity` share it."""

    model: Model
    identity: str | None

    @property
    def key(self) -> object:
        return self.identity or id(self.model)


def _available(outage: _Outage) -> bool:
    return outage.open_until is None or (outage.probe is None and monotonic() >= outage.open_until)


def available(circuit: Circuit) -> bool:
    outage = _outages.get(circuit.key)
    return outage is None or _available(outage)


def admit(circuit: Circuit, caller: object) -> bool:
    """Whether to try the model. After a cooldown, one caller is let in until it calls `release`."""
    if not _outages or (outage := _outages.get(circuit.key)) is None:
        return True
    with _lock:
        admitted = _available(outage)
        if admitted and outage.open_until is not None:
            outage.probe = caller
        return admitted


def release(circuit: Circuit, caller: object) -> None:
    if _outages and (outage := _outages.get(circuit.key)) and outage.probe is caller:
        outage.probe = None


def succeeded(circuit: Circuit) -> None:
    if _outages:
        with _lock:
            _outages.pop(circuit.key, None)


def failed(circuit: Circuit, threshold: int, cooldown: float) -> None:
    with _lock:
        outage = _outages.setdefault(circuit.key, _Outage(circuit.model))
        outage.failures += 1
        if outage.failures >= threshold:
            outage.open_until = monotonic() + cooldown
        if len(_outages) > _MAX_REMEMBERED:
            del _outages[next(iter(_outages))]


def states() -> dict[tuple[str, str], int]:
    """1 for each provider and model that has an open breaker."""
    with _lock:
        tripped = [outage.model for outage in _outages.values() if outage.open_until is not None]
    return {(model.provider, model.model): 1 for model in tripped}


def reset() -> None:
    """Forget every outage."""
    global _lock
    _lock = threading.Lock()
    _outages.clear()


after_fork(reset)
