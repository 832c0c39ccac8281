"""Spans and traces, wherever they came from. Ids are hex, and times are nanoseconds since 1970."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from agent_otel.telemetry import attributes as names


class SpanEvent(NamedTuple):
    name: str
    time: int
    attributes: dict[str, Any]


class Link(NamedTuple):
    trace_id: str
    span_id: str


class Span(msgspec.Struct, eq=False):
    """One span. `arrange` sets `parent`, `children` and `depth`.

    `scope` names the library that wrote it. If its parent is not in the trace, `parent` is None
    or the run that it belongs to. An `unfinished` span ends where it was last known to be open.
    """

    trace_id: str
    id: str
    parent_id: str | None
    name: str
    start: int
    end: int
    attributes: dict[str, Any]
    resource: dict[str, Any]
    scope: str = ""
    failed: bool = False
    status_message: str = ""
    events: Sequence[SpanEvent] = ()
    links: Sequence[Link] = ()
    unfinished: bool = False
    parent: Span | None = None
    children: list[Span] = []
    depth: int = 0

    def __repr__(self) -> str:
        return f"<Span {self.name!r} {self.id}>"

    @property
    def service(self) -> str:
        return str(self.resource.get("service.name") or "")

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def error(self) -> str:
        """The kind of its error. Empty unless it failed."""
        return (self.text(names.ERROR_TYPE) or "error") if self.failed else ""

    def ancestors(self) -> Iterator[Span]:
        """Nearest first."""
        span = self
        while span.parent:
            yield (span := span.parent)

    # Some backends turn numbers and arrays into strings, so attributes are read through these.

    def text(self, key: str) -> str:
        value = self.attributes.get(key)
        return "" if value is None else str(value)

    def number(self, key: str) -> float | None:
        return amount(self.attributes.get(key))

    def flag(self, key: str) -> bool:
        return self.attributes.get(key) in (True, "true", "True")

    def strings(self, key: str) -> list[str]:
        return strings(self.attributes.get(key))


class Trace(msgspec.Struct, frozen=True, eq=False):
    """`spans` are in the order of a waterfall: each parent, then its children by start.

    `start` and `end` leave out scores, which may come days later. A `partial` trace is one that
    a backend said it had cut.
    """

    id: str
    spans: list[Span]
    start: int
    end: int
    partial: bool = False


def covered(outer: Span, periods: Iterable[tuple[int, int]]) -> int:
    """How much of a span passed during any of these periods, each a start and an end."""
    total, reached = 0, outer.start
    for start, end in sorted(periods):
        start, end = max(start, reached), min(end, outer.end)
        if end > start:
            total, reached = total + end - start, end
    return total


def amount(value: Any) -> float | None:
    """A count or an amount, or None if the value is neither."""
    if value is None:
        return None
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return number if 0 <= number < 2**63 else None


def strings(value: Any) -> list[str]:
    if isinstance(value, str):
        try:
            return msgspec.json.decode(value, type=list[str])
        except ValueError:
            return [value]
    return [str(item) for item in value] if isinstance(value, list) else []
