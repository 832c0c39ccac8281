"""What the server holds in memory, up to a bound in bytes.

Spans stay as OTLP JSON, which is a fraction of the size of their objects, and are read again when
a run is opened. Taking a batch only files it: `read_next` brings the list up to date.
"""

import itertools
import secrets
import sys
from collections import OrderedDict

import attrs

from agent_otel.cli.viewer import batches
from agent_otel.cli.viewer.groups import Group, grouped
from agent_otel.cli.viewer.listing import Listed, listed
from agent_otel.core.codec import Json
from agent_otel.traces.arrange import arrange
from agent_otel.traces.conventions import is_ours
from agent_otel.traces.files import parse_spans
from agent_otel.traces.tree import Trace

_OVERHEAD = 1000
"""Roughly the bytes that Python needs to keep one trace, or one line of the list."""


@attrs.define
class _Held:
    """One trace. `group` has the ids of the traces that open with it."""

    batches: list[bytes] = attrs.Factory(list)
    lines: list[Listed] = attrs.Factory(list)
    group: tuple[str, ...] = ()
    size: int = 0
    version: int = 0


class Store:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._traces = OrderedDict[str, _Held]()  # In the order of their versions.
        self._unread = OrderedDict[str, None]()
        self._size = 0
        self._let_go = 0
        self._epoch = secrets.token_hex(4)
        self._version = 0
        self._horizon = 0

    def add(self, request: Json) -> None:
        for trace_id, batch in batches.by_trace(request).items():
            if trace_id not in self._traces:
                self._traces[trace_id] = _Held()
                self._changed(trace_id, _OVERHEAD)
            self._traces[trace_id].batches.append(batch)
            self._unread[trace_id] = None
            self._changed(trace_id, sys.getsizeof(batch))
        self._make_room()

    @property
    def unread(self) -> int:
        return len(self._unread)

    def read_next(self) -> None:
        """List the runs of the trace that has waited longest."""
        trace_id, _ = self._unread.popitem(last=False)
        group = self.group(trace_id)
        assert group is not None
        ids = tuple(trace.id for trace in group.traces)
        lines = list(listed(group))
        for each in ids:
            held = self._traces[each]
            before = _weight(held.lines)
            held.lines, held.group = lines if each == ids[0] else [], ids
            self._changed(each, _weight(held.lines) - before)
        self._make_room()

    def group(self, trace_id: str) -> Group | None:
        """A trace, with those that it shares a durable run with: a later attempt links back."""
        traces: dict[str, Trace] = {}
        wanted = [trace_id]
        for each in wanted:
            if each not in traces and (held := self._traces.get(each)):
                trace = traces[each] = arrange(parse_spans(b"\n".join(held.batches)))
                wanted += held.group
                wanted += [link.trace_id for s in trace.spans for link in s.links if is_ours(s)]
        groups = grouped(list(traces.values()))
        return next((group for group in groups if traces[trace_id] in group.traces), None)

    def batches_of(self, group: Group) -> list[bytes]:
        return [batch for trace in group.traces for batch in self._traces[trace.id].batches]

    def changes(self, epoch: str, since: int) -> Json:
        """What a page lacks that has seen all up to one version.

        It should forget the traces whose version is not above `horizon`, and all of them if
        `epoch` has changed: that is another server.
        """
        since = since if epoch in ("", self._epoch) else 0
        newest_first = reversed(self._traces.items())
        changed = itertools.takewhile(lambda item: item[1].version > since, newest_first)
        return {
            "epoch": self._epoch,
            "version": self._version,
            "horizon": self._horizon,
            "letGo": self._let_go,
            "unread": self.unread,
            "traces": [
                {"id": id, "version": held.version, "entries": [line.entry for line in held.lines]}
                for id, held in changed
            ],
        }

    def search(self, query: str) -> list[str]:
        """The addresses of the runs that have every word."""
        words = query.lower().split()
        lines = (line for held in self._traces.values() for line in held.lines)
        return [line.entry.address for line in lines if all(w in line.text for w in words)]

    def _changed(self, trace_id: str, growth: int) -> None:
        held = self._traces[trace_id]
        self._version += 1
        held.version = self._version
        held.size += growth
        self._size += growth
        self._traces.move_to_end(trace_id)

    def _make_room(self) -> None:
        while self._size > self.max_bytes:
            trace_id, held = self._traces.popitem(last=False)
            self._unread.pop(trace_id, None)
            self._size -= held.size
            self._horizon = held.version
            self._let_go += 1


def _weight(lines: list[Listed]) -> int:
    return sum(_OVERHEAD + sys.getsizeof(line.text) for line in lines)
