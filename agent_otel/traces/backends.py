"""Fetches traces from the query API of Tempo or Jaeger. It finds out which from the answers."""

import functools
import ssl
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import httpx
import msgspec
import truststore

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.telemetry import attributes as names
from agent_otel.traces import conventions, formats
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.files import parse_spans
from agent_otel.traces.tree import Trace, amount

_PAGE = 500
_PARALLEL_FETCHES = 8
_WEEK = 7 * 86400
"""The longest search that a default Tempo takes."""


class _Window(NamedTuple):
    """In whole seconds since 1970, as Tempo takes them."""

    start: int
    end: int

    @property
    def is_one_second(self) -> bool:
        return self.end - self.start <= 1

    def halves(self, near: float) -> list[_Window]:
        middle = int(near) if self.start < int(near) < self.end else (self.start + self.end) // 2
        return [_Window(self.start, middle), _Window(middle, self.end)]


_Search = Callable[[_Window, int], dict[str, float]]
"""Gives the ids of up to so many traces in a window, each with the second at which it began."""


class Backend:
    """A server's traces. Failures are one-line `ConfigurationError`s.

    `gaps` says what was left out, if anything. `progress` is told how far a long fetch has come.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str], progress: Callable[[str], None]
    ) -> None:
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL:
            raise ConfigurationError("--from needs a URL such as http://localhost:3200.") from None
        self.name = str(address.copy_with(userinfo=b"", query=None)).rstrip("/")
        self.gaps: list[str] = []
        self._progress = progress
        self._from_search: dict[str, Trace] = {}
        self._client = httpx.Client(
            base_url=self.name,
            params=address.params,
            auth=(address.username, address.password) if address.userinfo else None,
            headers={"accept": "application/json", **headers},
            timeout=httpx.Timeout(60, connect=5),
            verify=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def by_id(self, ids: Sequence[str]) -> list[Trace]:
        """These traces, and those that hold the earlier attempts of their runs."""
        found = self._fetch_all(ids)
        if missing := set(ids) - {trace.id for trace in found}:
            raise ConfigurationError(f"{self.name} has no trace {min(missing)}.")
        return self._with_earlier_attempts(found)

    def search(self, start: float, end: float, service: str | None, limit: int) -> list[Trace]:
        """The newest traces of a period, up to `limit`."""
        seconds = range(max(int(start), 1), int(end) + 1, _WEEK)
        windows = [_Window(at, min(at + _WEEK, int(end) + 1)) for at in seconds]
        found: dict[str, float] = {}
        for search in self._searches(service, windows[-1]):
            found |= self._every_page(search, windows, limit)
        newest = sorted(found, key=found.__getitem__, reverse=True)[:limit]
        if len(found) > limit:
            self.gaps.append(f"only the newest {limit:,} traces were read; raise --limit for more")
        traces = self._fetch_all(newest)
        if lost := len(newest) - len(traces):
            self.gaps.append(f"{lost:,} traces that {self.name} listed could not be fetched")
        return self._with_earlier_attempts(traces)

    def _get(self, path: str, **params: Any) -> bytes | None:
        """A JSON answer, or None if there is nothing at that path."""
        try:
            response = self._client.get(path, params=self._client.params.merge(params))
        except httpx.HTTPError as error:
            # A protocol error may quote a header, and so a key.
            said = "" if isinstance(error, httpx.LocalProtocolError) else str(error)
            cause = said.rstrip(".") or type(error).__name__
            raise ConfigurationError(f"Cannot reach {self.name}: {cause}.") from None
        status = response.status_code
        if status in (200, 404):
            # Jaeger answers any path that it doesn't know with its page.
            is_json = status == 200 and response.content.lstrip().startswith(b"{")
            return response.content if is_json else None
        cause = " ".join(response.text[:200].split()).rstrip(".") or response.reason_phrase
        if status in (401, 403):
            cause = "give it credentials with --header 'Authorization: ...'"
        elif response.is_redirect:
            cause = "it redirects, perhaps to a login; give --from its query API's own address"
        raise ConfigurationError(f"{self.name} answered {status}: {cause}.")

    def _traces_in(self, body: bytes | None) -> list[Trace]:
        try:
            return traces_of(parse_spans(body or b""))
        except ValueError as error:
            raise self._unreadable(str(error)) from None

    def _unreadable(self, cause: str) -> ConfigurationError:
        return ConfigurationError(f"Cannot read the answer of {self.name}: {cause}.")

    def _fetch(self, trace_id: str) -> Trace | None:
        if trace_id in self._from_search:
            return self._from_search[trace_id]
        body = self._get(f"/api/v2/traces/{trace_id}") or self._get(f"/api/traces/{trace_id}")
        trace = next(iter(self._traces_in(body)), None)
        if trace and body and b"PARTIAL" in body and codec.decode(body).get("status") == "PARTIAL":
            self.gaps.append(f"{self.name} returned only a part of trace {trace_id}")
            return msgspec.structs.replace(trace, partial=True)
        return trace

    def _fetch_all(self, ids: Sequence[str]) -> list[Trace]:
        traces = []
        with ThreadPoolExecutor(_PARALLEL_FETCHES) as pool:
            for done, trace in enumerate(pool.map(self._fetch, dict.fromkeys(ids)), 1):
                self._progress(f"Fetched {done:,} of {len(ids):,} traces")
                traces += [trace] if trace else []
        return traces

    def _with_earlier_attempts(self, traces: list[Trace]) -> list[Trace]:
        seen = {trace.id for trace in traces}
        for trace in traces:  # It grows as attempts are found.
            for run in read_runs([trace]):
                run_id = run.span.text(names.INVOCATION_ID)
                for link in run.attempts[0].links if run_id else ():
                    earlier = None if link.trace_id in seen else self._fetch(link.trace_id)
                    # A link may also lead to whoever started the run, which is another run.
                    spans = earlier.spans if earlier else ()
                    if earlier and any(span.text(names.INVOCATION_ID) == run_id for span in spans):
                        seen.add(earlier.id)
                        traces.append(earlier)
        return sorted(traces, key=lambda trace: trace.start)

    def _searches(self, service: str | None, window: _Window) -> Iterator[_Search]:
        """One search for Tempo. Jaeger needs one for each service."""
        marks = " || ".join(f"span.{name} != nil" for name in conventions.MARKS_OF_A_RUN)
        only = f" && resource.service.name = {codec.encode(service).decode()}" if service else ""
        query = f"{{ ({marks}){only} }}"
        if self._get("/api/search", q=query, limit=1, **window._asdict()):
            yield functools.partial(self._search_tempo, query)
        elif services := self._get("/api/services"):
            for name in [service] if service else self._list(services, "data"):
                yield functools.partial(self._search_jaeger, name)
        else:
            raise ConfigurationError(f"{self.name} is not the query API of Tempo or Jaeger.")

    def _list(self, body: bytes | None, key: str) -> list[Any]:
        try:
            return list(codec.decode(body or b"").get(key) or ())
        except ValueError, TypeError:
            raise self._unreadable("it is not a list of search results") from None

    def _search_tempo(self, query: str, window: _Window, limit: int) -> dict[str, float]:
        body = self._get("/api/search", q=query, limit=limit, spss=1, **window._asdict())
        try:
            return {
                formats.trace_id(hit["traceID"]): (amount(hit.get("startTimeUnixNano")) or 0) / 1e9
                for hit in self._list(body, "traces")
            }
        except ValueError, TypeError, LookupError:
            raise self._unreadable("it is not a list of search results") from None

    def _search_jaeger(self, service: str, window: _Window, limit: int) -> dict[str, float]:
        period = {"start": window.start * 10**6, "end": window.end * 10**6}
        traces = self._traces_in(self._get("/api/traces", service=service, limit=limit, **period))
        self._from_search |= {trace.id: trace for trace in traces}
        return {trace.id: trace.start / 1e9 for trace in traces}

    def _every_page(self, search: _Search, windows: list[_Window], limit: int) -> dict[str, float]:
        """Neither API has a cursor, so a window that may hold more than it gave is split in two.

        A server may have a cap of its own and not say so. The longest page is therefore split
        too: if more traces turn up than it had, its length is the cap.
        """
        found: dict[str, float] = {}
        pages: dict[_Window, dict[str, float]] = {}
        longest = 0
        while windows and len(found) <= limit:
            window = max(windows)  # The newest first.
            page = pages[window] = search(window, _PAGE)
            longest = max(longest, len(page))
            if len(page) == _PAGE and window.is_one_second:
                page = pages[window] = search(window, max(limit + 1, _PAGE))
            first = not found
            found |= page
            self._progress(f"Found {len(found):,} traces")
            windows = [other for other in windows if other != window]
            cap = min(longest, _PAGE) if first or len(found) > longest else _PAGE
            for full in [w for w in pages if len(pages[w]) >= max(cap, 2) and not w.is_one_second]:
                windows += full.halves(statistics.median(pages.pop(full).values()))
        capped = len(found) > longest >= 2 or longest == _PAGE
        if capped and any(len(page) == longest for page in pages.values()):
            self.gaps.append(f"{self.name} gave at most {longest:,} of the traces of one second")
        return found
