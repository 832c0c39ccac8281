"""Server-sent events, from bytes that may be split anywhere."""

import re

# From the value of an event's first data line to the event's end. `^` would take twice as long.
_DATA = re.compile(rb"\n(?:\xef\xbb\xbf)?data:[ \t]*+(.*+(?:\n.++)*+)")
_KEEP_ALIVE = re.compile(
    rb'"type":\s*"(?:ping|keep[-_]?alive|heartbeat)"'
    rb'|"choices":\s*\[\s*\]|"delta":\s*\{(?:\s*"\w+":\s*(?:""|null|"assistant"),?)*\s*\}'
    rb"|\A\{\s*\}\Z"
)


def is_keep_alive(data: bytes) -> bool:
    """Whether an event adds nothing to the reply: a ping, or an empty Chat Completions chunk."""
    return len(data) < 1000 and _KEEP_ALIVE.search(data) is not None


class SSEParser:
    """Gives each event's data. Every format repeats its name there, so names are skipped."""

    def __init__(self) -> None:
        self._unread = bytearray(b"\n")  # It always starts with the line break before it.
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if chunk and (self._after_cr or b"\r" in chunk):
            is_split_crlf = self._after_cr and chunk.startswith(b"\n")
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk[is_split_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        unread, searched = self._unread, len(self._unread) - 1
        unread += chunk
        if (end := unread.rfind(b"\n\n", searched)) < 0:
            return []
        events: list[bytes] = _DATA.findall(unread, 0, end)
        del unread[: end + 1]
        return list(map(_data_lines, events)) if b"\n" in b"".join(events) else events

    def close(self) -> list[bytes]:
        """The last event, if the body ended without a blank line."""
        return self.feed(b"\n\n\n")


def _data_lines(event: bytes) -> bytes:
    first, *rest = event.split(b"\n")
    return b"\n".join([first, *(line[5:] for line in rest if line.startswith(b"data:"))])
