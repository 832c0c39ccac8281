"""`--from`, against stand-ins for Tempo and Jaeger. tests/export/test_backends.py has real ones."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.cli.otlp import document
from tests.cli.test_runs import attempts, simple_run
from tests.export.servers import free_port


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.heard.append(self.headers)
        status, body = self.server.answer(url.path, dict(parse_qsl(url.query)))
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Tempo(ThreadingHTTPServer):
    """`cap` is a limit on a search's results that the server does not mention."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.traces, self.starts, self.heard, self.cap, self.extra = {}, {}, [], 10**6, {}

    def add(self, spans, seconds_ago=10):
        trace_id, start = spans[0]["traceId"], int(time.time()) - seconds_ago
        shift = start * 10**9 - min(int(span["startTimeUnixNano"]) for span in spans)
        for span in spans:
            span |= {key: int(value) + shift for key, value in span.items() if key.endswith("Nano")}
        self.traces[trace_id], self.starts[trace_id] = spans, start

    def within(self, query, unit):
        start, end = (int(query[edge]) / unit for edge in ("start", "end"))
        found = [trace_id for trace_id, at in self.starts.items() if start <= at < end]
        return found[: min(int(query["limit"]), self.cap)]

    def answer(self, path, query):
        if path == "/api/search":
            hits = [(each.lstrip("0"), self.starts[each] * 10**9) for each in self.within(query, 1)]
            return 200, {"traces": [{"traceID": i, "startTimeUnixNano": str(t)} for i, t in hits]}
        spans = self.traces.get(path.removeprefix("/api/v2/traces/"))
        return (200, {"trace": document(*spans), **self.extra}) if spans else (404, "not found")


class Jaeger(Tempo):
    def answer(self, path, query):
        if path == "/api/services":
            return 200, {"data": ["shop", "database"]}
        if not path.startswith("/api/traces"):
            return 200, "<!doctype html>"
        ids = self.within(query, 10**6) if query else [path.rpartition("/")[2]]
        data = [document(*self.traces[each]) for each in ids if each in self.traces]
        return 200 if data or query else 404, {"data": data}


@pytest.fixture(params=[Tempo, Jaeger])
def backend(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with request.param() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_trace_is_fetched_by_id_with_its_earlier_attempts(cli, failure, backend):
    first, second = attempts()
    backend.add(first, 60)
    backend.add(second)
    [run] = cli("show", f"{2:032x}", "--from", backend.url, "--json")["runs"]
    assert (run["attempts"], run["input_tokens"]) == (2, 300)
    assert "has no trace 0000" in failure("show", f"{3:032x}", "--from", backend.url)


@pytest.mark.parametrize("cap", [7, 10**6])
def test_every_run_of_the_period_is_found_whatever_the_servers_cap(cli, backend, cap):
    backend.cap = cap
    for number in range(1, 41):
        backend.add(simple_run(number), seconds_ago=100 * number + 50)
    found = cli("runs", "--from", backend.url, "--by", "agent", "--json")
    assert [(g["count"], g["cost_usd"]) for g in found["groups"]] == [(35, 17.5)]
    assert found["complete"]


@pytest.mark.parametrize(
    ("cap", "limit", "said"), [(5, 99, "at most 5"), (99, 4, "only the newest 4")]
)
def test_what_was_capped_is_said_and_has_no_total(cli, backend, cap, limit, said):
    backend.cap = cap
    for number in range(1, 13):
        backend.add(simple_run(number), seconds_ago=10 if number > 2 else 500)
    backend.starts |= dict.fromkeys(list(backend.starts)[2:], int(time.time()) - 10)
    command = ("runs", "--from", backend.url, "--by", "agent", "--limit", limit)
    found = cli(*command, "--json")
    assert (found["complete"], found["groups"][0]["cost_usd"]) == (False, None)
    assert "0+\nIncomplete: " in (shown := cli(*command)) and said in shown


@pytest.mark.parametrize("backend", [Tempo], indirect=True)
def test_a_partial_trace_has_no_total(cli, backend):
    backend.add(simple_run(1))
    backend.extra = {"status": "PARTIAL"}
    found = cli("show", f"{1:032x}", "--from", backend.url, "--json")
    assert (found["complete"], found["runs"][0]["cost_usd"]) == (False, None)


@pytest.mark.parametrize(
    ("options", "start"), [((), "21:13:20"), (("--since", "5m", "--by", "agent"), "22:08:20")]
)
def test_an_empty_search_names_its_period_and_the_lag(cli, backend, monkeypatch, options, start):
    monkeypatch.setattr(time, "time", lambda: 1_700_000_000)
    assert cli("runs", "--from", backend.url, *options) == (
        f"Nothing was found from 2023-11-14 {start} UTC until now. "
        "Recent traces can take a while to become searchable.\n"
    )


def test_headers_are_sent_with_every_request(cli, backend, monkeypatch):
    monkeypatch.setenv("AGENT_OTEL_QUERY_HEADERS", "Authorization=Bearer%20k==")
    backend.add(simple_run(1))
    cli("runs", "--from", backend.url, "--header", "X-Scope-OrgID: acme")
    sent = {(headers["authorization"], headers["x-scope-orgid"]) for headers in backend.heard}
    assert sent == {("Bearer k==", "acme")}


@pytest.mark.parametrize("backend", [Tempo], indirect=True)
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, ""), "answered 401: give it credentials"),
        ((302, ""), "it redirects"),
        ((500, "out of\n\x1b[2Jmemory"), r"answered 500: out of \x1b[2Jmemory"),
        ((200, "<html>"), "is not the query API of Tempo or Jaeger"),
        ((200, '{"traces": [1'), "not a list of search results"),
        ((200, '{"traces": [{}]}'), "not a list of search results"),
    ],
)
def test_a_bad_answer_is_one_line(failure, backend, answer, cause):
    backend.answer = lambda *_: answer
    assert cause in failure("runs", "--from", backend.url)


def test_an_unreachable_backend_is_one_line_without_its_password(failure, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    address = f"127.0.0.1:{free_port()}"
    line = failure("runs", "--from", f"http://me:secret@{address}?key=secret")
    assert f"Cannot reach http://{address}: " in line and "secret" not in line
    assert "secret" not in failure("runs", "--from", address, "--header", "Bearer secret")
