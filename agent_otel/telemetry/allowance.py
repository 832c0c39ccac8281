"""Bounds the content of a whole trace. Past 5 MB a default Tempo drops spans, and tells nobody."""

import collections
import enum
import logging
import os
import weakref

from agent_otel.core import codec

DEFAULT_MAX_TRACE_BYTES = 3_500_000
"""The rest of Tempo's limit is for the spans that are still to come, and other libraries'."""

_log = logging.getLogger("agent_otel")


class Need(enum.Enum):
    """How full a trace may be, for each kind of content to be written. Results are shed first."""

    RESULTS = 0.4
    DETAILS = 0.7
    REPLAY = 1.0


class Allowance:
    """How large one trace has grown, by the runs of this process."""

    def __init__(self, trace_id: int) -> None:
        given = os.environ.get("AGENT_OTEL_MAX_TRACE_BYTES", "")
        self._limit = int(given) if given.isdecimal() else DEFAULT_MAX_TRACE_BYTES
        self._trace_id = trace_id
        self._used = 0
        self._warned = False

    def count(self, value: object, overhead: int = 0) -> None:
        self._used += overhead + len(codec.encode(value))

    def has_room(self, size: int, need: Need) -> bool:
        return self._used + size <= self._limit * need.value

    def take(self, size: int, need: Need) -> bool:
        self._used += size  # First, so that another thread cannot count on the same room.
        if not (fits := self.has_room(0, need)):
            self._used -= size
        return fits

    def warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "Trace %032x is large, so some of its content is left out, results first. "
                "If your backend takes more than %d bytes, raise AGENT_OTEL_MAX_TRACE_BYTES.",
                self._trace_id,
                self._limit,
            )


_by_trace: weakref.WeakValueDictionary[int, Allowance] = weakref.WeakValueDictionary()
_recent: collections.deque[Allowance] = collections.deque(maxlen=1024)
"""An open run holds its own allowance. These outlive it, for the trace's next run."""


def allowance_of(trace_id: int) -> Allowance:
    if (allowance := _by_trace.get(trace_id)) is None:
        allowance = _by_trace.setdefault(trace_id, Allowance(trace_id))
        _recent.append(allowance)
    return allowance
