"""Reads traces from files and folders, in any of `formats`."""

import codecs
import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.traces import formats
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.tree import Span, Trace

Source = str | os.PathLike[str]
Report = Callable[[str], None]
"""Is told what was left out of a file."""

MAX_FILE_BYTES = 512 * 2**20
"""A larger file must be JSON Lines, with lines of at most `_MAX_LINE_BYTES`."""

_MAX_LINE_BYTES = 64 * 2**20
_PIECE_BYTES = 2**16
_ENDINGS = (".json", ".jsonl", ".ndjson")
_SOURCES = "OTLP, Tempo, Jaeger or the console exporter"
_BEFORE_A_RECORD = re.compile(rb"(?<=\n)(?=\{)")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')


def read_traces(*sources: Source, report: Report = warnings.warn) -> list[Trace]:
    """The traces of files and folders, oldest first. Raises a one-line `ConfigurationError`."""
    return traces_of(span for source in sources for span in read_spans(source, report))


def read_spans(source: Source, report: Report) -> list[Span]:
    """In a folder, a file may well have none. A source must have some."""
    spans: list[Span] = []
    any_text = False
    for piece in pieces_of(source):
        spans += piece.spans(report)
        any_text = any_text or bool(piece.data.strip())
    if not spans:
        cause = f"it holds no spans in the JSON of {_SOURCES}" if any_text else "it is empty"
        raise ConfigurationError(f"Cannot read {os.fspath(source)}: {cause}.")
    return spans


def pieces_of(source: Source) -> Iterator[Piece]:
    if not os.path.isdir(source):
        return _pieces(Path(source), in_folder=False)
    found = (path for path in Path(source).rglob("[!.]*") if path.suffix.lower() in _ENDINGS)
    if files := sorted(filter(Path.is_file, found)):
        return (piece for path in files for piece in _pieces(path, in_folder=True))
    raise ConfigurationError(f"Cannot read {os.fspath(source)}: it has no .json or .jsonl file.")


@attrs.frozen
class Place:
    """Where some whole JSON values lie in a file, in bytes."""

    path: Path
    offset: int
    size: int
    lines_before: int
    is_whole_source: bool = False

    def read(self) -> Piece:
        with _naming(self.path), open(self.path, "rb") as file:
            file.seek(self.offset)
            return Piece(self, file.read(self.size))


def _as_utf8(data: bytes) -> bytes:
    encoding = json.detect_encoding(data)
    if encoding == "utf-8":
        return data
    # Unlike `decode`, this accepts a file that ends in the middle of a character.
    return codecs.getincrementaldecoder(encoding)().decode(data).encode()


@attrs.frozen
class Piece:
    place: Place
    data: bytes = attrs.field(converter=_as_utf8)

    def spans(self, report: Report) -> list[Span]:
        """A torn line is left out and reported, unless the source has nothing else."""
        with contextlib.suppress(ValueError):
            return parse_spans(self.data)
        place = self.place
        whole, torn = without_torn_lines(self.data)
        if place.is_whole_source and not whole.strip():
            whole = self.data
        with _naming(place.path):
            spans = parse_spans(whole, place.lines_before)
        for number in torn:
            line = place.lines_before + number
            report(f"line {line} of {place.path} is cut short, and was left out")
        return spans


def without_torn_lines(data: bytes) -> tuple[bytes, list[int]]:
    """Blank out the objects that a writer did not finish, and give the lines where they began.

    The writer was killed, or is still at work. Such a line need not be the last, since another
    process may have added to the file since.
    """
    kept, torn, number = [], [], 1
    for record in _BEFORE_A_RECORD.split(data):
        # The Collector begins no new line when it starts again, so a whole batch may follow.
        last = record[max(record.rfind(b'{"resourceSpans"'), 0) :]
        whole = last if _open_braces(last) == 0 else b""
        lost = record.removesuffix(whole)
        if lost.startswith(b"{") and _open_braces(lost) > 0:
            torn.append(number)
            kept += [b"\n" * lost.count(b"\n"), whole]
        else:
            kept.append(record)
        number += record.count(b"\n")
    return b"".join(kept), torn


def _open_braces(text: bytes) -> int:
    bare = _STRING.sub(b"", text)
    return bare.count(b"{") - bare.count(b"}")


def _pieces(path: Path, in_folder: bool) -> Iterator[Piece]:
    with _naming(path), open(path, "rb", buffering=_PIECE_BYTES) as file:
        lines: list[bytes] = []
        offset = size = lines_before = 0
        is_huge = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
        limit = _MAX_LINE_BYTES if is_huge else MAX_FILE_BYTES
        while line := file.readline(limit + 1):
            # Inside a JSON value, one object never follows another without a comma.
            if size > _PIECE_BYTES and line[:1] == b"{" and lines[-1].endswith((b"}\n", b"}\r\n")):
                yield Piece(Place(path, offset, size, lines_before), b"".join(lines))
                lines_before += len(lines)
                lines, offset, size = [], offset + size, 0
            lines.append(line)
            size += len(line)
            if size > limit:
                raise ValueError(
                    f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB; a larger file must "
                    f"be JSON Lines, with lines of up to {_MAX_LINE_BYTES // 2**20} MiB"
                )
        data = b"".join(lines)
        lines.clear()
        yield Piece(Place(path, offset, size, lines_before, not (offset or in_folder)), data)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigurationError(f"Cannot read {path}: {cause}.") from None


def parse_spans(data: bytes, lines_before: int = 0) -> list[Span]:
    """The spans, if any, of a file or a batch in JSON. Raises a one-line `ValueError`."""
    try:
        try:
            return formats.spans_in(data)
        except ValueError:
            # The standard parser names the line at fault, and accepts an escape for half an emoji.
            text = data.decode(json.detect_encoding(data))
            return formats.spans_in(b"\n".join(map(codec.encode, _json_values(text, lines_before))))
    except UnicodeDecodeError as error:
        line = lines_before + data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not {error.encoding.upper()} text; "
            "a trace file is JSON, not protobuf or an archive"
        ) from None
    except msgspec.ValidationError as error:
        raise ValueError(f"it is JSON, but not a trace from {_SOURCES} ({error})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def _json_values(text: str, lines_before: int) -> Iterator[Any]:
    # Files that were joined each bring their byte order mark.
    decode, visible, end = json.JSONDecoder().raw_decode, re.compile(r"[^\s\ufeff]"), 0
    while first := visible.search(text, end):
        try:
            value, end = decode(text, first.start())
        except json.JSONDecodeError as error:
            cut = error.msg.startswith("Unterminated") or not visible.search(text, error.pos)
            cause = "it is cut short" if cut else "it is not valid JSON"
            line = lines_before + error.lineno
            raise ValueError(f"{cause} at line {line}, column {error.colno}") from None
        yield value
