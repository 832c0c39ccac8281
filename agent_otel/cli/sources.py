"""The options that say where traces come from, and the traces that they give."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING
from urllib.parse import unquote

from agent_otel.core.errors import ConfigurationError
from agent_otel.traces import files, formats
from agent_otel.traces.assemble import stream_runs
from agent_otel.traces.runs import Run
from agent_otel.traces.shares import Share, shares_of
from agent_otel.traces.tree import Trace

if TYPE_CHECKING:
    from agent_otel.traces.backends import Backend


HEADERS_VARIABLE = "AGENT_OTEL_QUERY_HEADERS"

_MOST_PROCESSES = 4
_OWN_FILES = ("/dev/fd/", "/dev/stdin", "/proc/")  # In another process, these name other files.
_HEADER = re.compile(r"\s*([\w-]+)\s*[:=]\s*([ -~]*?)\s*", re.ASCII).fullmatch
_TRACE_ID = re.compile(r"(?:0x)?([0-9a-fA-F]{16,32})").fullmatch
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--from", dest="url", help="the query API of Tempo or Jaeger")
    command.add_argument(
        "--header",
        action="append",
        default=[],
        metavar="'NAME: VALUE'",
        help=f"send this to --from; or set {HEADERS_VARIABLE}",
    )
    command.add_argument("--json", action="store_true", help="print JSON")


def period(text: str) -> float:
    """The seconds in a period such as `90m` or `1h30m`."""
    if not re.fullmatch(r"(\d{1,6}(\.\d+)?[smhdw])+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a period such as 30m, 1h or 7d")
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+)(\w)", text))


class Sources:
    """Reads what a command was pointed at. `gaps` then says what was left out."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.gaps: list[str] = []
        _collect_rarely()

    def traces(self, sources: Sequence[str]) -> list[Trace]:
        paths, ids = self._split(sources)
        return files.read_traces(*paths, report=self.gaps.append) + self._by_id(ids)

    def runs(self, source: str) -> Iterator[Run]:
        """In no particular order, and without holding a large file's all at once."""
        if not _can_be_read_twice(source):
            return stream_runs([self.traces([source])])
        [share] = shares_of([source])
        return stream_runs(share.traces(self.gaps.append))

    def digest[T](self, sources: Sequence[str], digest: Callable[[Iterator[Run]], T]) -> list[T]:
        """What `digest` makes of the runs. For large files, one result from each process."""
        if not all(map(_can_be_read_twice, sources)):
            return [digest(stream_runs([self.traces(sources)]))]
        alone = any(map(_is_own_file, sources))
        shares = shares_of(
            sources, 1 if alone else min(os.process_cpu_count() or 1, _MOST_PROCESSES)
        )
        if len(shares) == 1:
            results = [_digest_share(digest, shares[0])]
        else:
            with multiprocessing.get_context("spawn").Pool(len(shares), _collect_rarely) as pool:
                results = pool.map(functools.partial(_digest_share, digest), shares)
        self.gaps += dict.fromkeys(gap for _, gaps in results for gap in gaps)
        return [result for result, _ in results]

    def search(self, seconds: float, service: str | None, limit: int) -> Iterator[Run]:
        with self._backend() as backend:
            traces = backend.search(time.time() - seconds, time.time(), service, limit)
        return stream_runs([traces])

    def _split(self, sources: Sequence[str]) -> tuple[list[str], list[str]]:
        paths, ids = [], []
        for source in sources:
            if os.path.exists(source) or not (match := _TRACE_ID(source)):
                paths.append(source)
            elif self._options.url:
                ids.append(formats.trace_id(match[1]))
            else:
                raise ConfigurationError(f"To fetch trace {source}, add --from URL.")
        return paths, ids

    def _by_id(self, ids: list[str]) -> list[Trace]:
        if not ids:
            return []
        with self._backend() as backend:
            return backend.by_id(ids)

    @contextlib.contextmanager
    def _backend(self) -> Iterator[Backend]:
        from agent_otel.traces.backends import Backend  # Files need no HTTP client.

        with Backend(self._options.url, self._headers(), _progress) as backend:
            try:
                yield backend
            finally:
                _progress("")
        self.gaps += backend.gaps

    def _headers(self) -> dict[str, str]:
        listed = filter(str.strip, os.environ.get(HEADERS_VARIABLE, "").split(","))
        matches = [_HEADER(header) for header in [*map(unquote, listed), *self._options.header]]
        if not all(matches):  # The header is not quoted, since it may hold a key.
            raise ConfigurationError("Write a header as 'Name: value', in ASCII on one line.")
        return {match[1].lower(): match[2] for match in matches if match}


def _is_own_file(path: str) -> bool:
    if os.path.abspath(path).startswith(_OWN_FILES):
        return True
    folder = os.path.dirname(path)
    return os.path.islink(path) and _is_own_file(os.path.join(folder, os.readlink(path)))


def _can_be_read_twice(source: str) -> bool:
    return os.path.isfile(source) or os.path.isdir(source)


def _digest_share[T](digest: Callable[[Iterator[Run]], T], share: Share) -> tuple[T, list[str]]:
    """The result, and what was left out."""
    gaps: list[str] = []
    return digest(stream_runs(share.traces(gaps.append))), gaps


def _collect_rarely() -> None:
    """Spans come by the million, and by default Python looks for garbage every few hundred."""
    gc.set_threshold(100_000)


def _progress(text: str) -> None:
    """One line that is written over and over, and only for a person."""
    if sys.stderr.isatty():
        print(f"\r{text:<40}\r", end="", file=sys.stderr, flush=True)
