"""Reads files of any size in little memory, and in shares that processes can take in parallel.

A trace's spans may lie anywhere. So a quick first pass, which reads only ids, notes the last piece
of the files that mentions each trace. The second holds a trace's spans only until that piece.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence

import attrs

from agent_otel.core import codec
from agent_otel.traces import files, formats
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.tree import Span, Trace

_TRACE_IDS = re.compile(rb'trace(?:Id|ID|_id)"\s*:\s*"(?:0x)?([^"]*)').findall
_LINKS = re.compile(rb'links"\s*:\s*\[\s*\{').search


@attrs.frozen
class Share:
    """The traces whose last piece is in `own`. `places` has every piece that they need."""

    own: range
    places: dict[int, files.Place]
    last_piece: dict[str, int]

    def traces(self, report: files.Report) -> Iterator[list[Trace]]:
        """A few at a time. Traces that link to one another come together."""
        waiting: dict[int, list[Span]] = {}
        for number, place in self.places.items():
            for span in place.read().spans(report):
                if (last := self.last_piece.get(span.trace_id, number)) in self.own:
                    waiting.setdefault(last, []).append(span)
            yield traces_of(waiting.pop(number, ()))


def shares_of(
    sources: Sequence[files.Source], most: int = 1, least_bytes: int = 2**24
) -> list[Share]:
    """Up to `most` shares of these files and folders, each of `least_bytes`. No pipes."""
    places: list[files.Place] = []
    mentions: list[set[str]] = []
    links: dict[str, set[str]] = {}
    for source in sources:
        before = len(places)
        for piece in files.pieces_of(source):
            places.append(piece.place)
            mentions.append(_trace_ids(piece.data))
            for one, other in _linked_traces(piece):
                links.setdefault(one, set()).add(other)
                links.setdefault(other, set()).add(one)
        if not any(mentions[before:]):
            files.read_spans(source, _ignore)  # This says what is wrong with it.
    last = {trace_id: number for number, ids in enumerate(mentions) for trace_id in ids}
    for together in _connected(links):
        last |= dict.fromkeys(together, max(last.get(trace_id, 0) for trace_id in together))
    count = min(most, sum(place.size for place in places) // least_bytes or 1)
    shares = []
    for n in range(count):
        own = range(len(places) * n // count, len(places) * (n + 1) // count)
        needed = {
            number: places[number]
            for number in range(own.stop)
            if number in own or any(last[trace_id] in own for trace_id in mentions[number])
        }
        shares.append(Share(own, needed, last))
    return shares


def _connected(links: dict[str, set[str]]) -> Iterator[list[str]]:
    """The traces that lead to one another, directly or not. This empties `links`."""
    while links:
        first, waiting = links.popitem()
        found = [first]
        while waiting:
            if (other := waiting.pop()) in links:
                found.append(other)
                waiting |= links.pop(other)
        yield found


def _linked_traces(piece: files.Piece) -> list[tuple[str, str]]:
    data = piece.data
    if not (b"links" in data and _LINKS(data)) and b"FOLLOWS_FROM" not in data:
        return []
    with contextlib.suppress(ValueError):
        return formats.links_in_otlp(data)
    return [(span.trace_id, link.trace_id) for span in piece.spans(_ignore) for link in span.links]


def _ignore(gap: str) -> None:
    """The second pass reports it."""


def _trace_ids(data: bytes) -> set[str]:
    found = set()
    for written in set(_TRACE_IDS(data)):
        with contextlib.suppress(ValueError):  # The second pass says what is wrong.
            found.add(formats.trace_id(codec.decode(b'"%s"' % written)))
    return found
