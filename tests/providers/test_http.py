"""The sender and the default transport, on real loopback sockets."""

import asyncio
import base64
import contextlib
import functools
import gc
import gzip
import json
import logging
import os
import pickle
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc
import zlib

import aiohttp
import httpx
import httpx2
import pytest
import trustme
from opentelemetry import baggage, context, propagate
from opentelemetry.sdk.trace import TracerProvider

from agent_otel import Agent, ConfigurationError, ProviderError, TextDelta
from agent_otel.providers import Bedrock, OpenAICompatible
from agent_otel.providers.http import sender

KEY = "sk-live-0123456789abcdef"
REPLY = json.dumps({"choices": [{"message": {"content": "ok"}}]}).encode()
TEXT = b'data: {"choices":[{"delta":{"content":"ok"}}]}\n\n'
STOP = b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\n'
DONE = b"data: [DONE]\n\n"


class Peer(socketserver.StreamRequestHandler):
    """One connection. The server's `answer` is given it after each request."""

    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(OSError):
            while line := self.rfile.readline().decode():
                fields = (
                    each.decode().partition(":") for each in iter(self.rfile.readline, b"\r\n")
                )
                self.headers = {name.lower(): value.strip() for name, _, value in fields}
                self.target = line.split()[1]
                self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
                self.server.requests.append((self.target, self.headers, self.body))
                if self.server.answer(self) == "close":
                    self.connection.shutdown(socket.SHUT_RDWR)
                    break
        self.server.closed.release()

    def reply(self, body=REPLY, status=200, headers=""):
        head = f"HTTP/1.1 {status} X\r\ncontent-length: {len(body)}\r\n{headers}\r\n"
        self.wfile.write(head.encode() + body)

    def start(self, *events):
        self.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        for event in events:
            self.chunk(event)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def cut(self, *events):
        self.start(*events)
        return "close"

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return "close"

    def tunnel(self):
        with socket.create_connection(("127.0.0.1", int(self.target.split(":")[1]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pipe, args=(far, self.connection), daemon=True).start()
            pipe(self.connection, far)
        return "close"


def pipe(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, answer, tls):
        super().__init__(("127.0.0.1", 0), Peer)
        self.answer, self.requests, self.connections = answer, [], 0
        self.closed = threading.Semaphore(0)
        self.origin = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.origin}/v1"
        if tls:
            self.socket = tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    async def saw_a_close(self):
        return await asyncio.to_thread(self.closed.acquire, timeout=10)


@pytest.fixture
def serve(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT"):
            monkeypatch.delenv(name)
    with contextlib.ExitStack() as stack:

        def start(answer=Peer.reply, tls=None):
            server = stack.enter_context(Server(answer, tls))
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    ca, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "ca.pem"
    ca.cert_pem.write_to_path(path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    return tls, str(path)


@pytest.fixture
def tls(serve, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority[1])
    return authority[0]


PLAIN_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Spares each client loading certificates.


def new_client(**options):
    return httpx.AsyncClient(verify=PLAIN_TLS, **options)


def new_httpx2_client(**options):
    return httpx2.AsyncClient(verify=PLAIN_TLS, **options)


@pytest.fixture(params=[None, new_client, new_httpx2_client], ids=["default", "httpx", "httpx2"])
def client(request):
    return request.param


def agent(url, client=None, tracer_provider=None, **options):
    model = OpenAICompatible("m", base_url=url, http_client=client, **{"api_key": KEY, **options})
    return Agent(model, name="a", retries=0, tracer_provider=tracer_provider)


async def stream(agent):
    async with agent.stream("Hi") as events:
        return "".join([event.text async for event in events if isinstance(event, TextDelta)])


async def failure(run):
    with pytest.raises(ProviderError) as caught:
        await run
    return caught.value


def all_of(error):
    assert error.__context__ is None and error.__cause__ is None
    return f"{error!r} {vars(error)} {''.join(traceback.format_exception(error))}"


async def test_models_share_a_connection_and_keep_no_cookies(serve):
    server = serve(lambda peer: peer.reply(headers="set-cookie: a=b\r\nX-Request-Id: r1\r\n"))
    for _ in range(3):
        result = await agent(server.url.replace("127.0.0.1", "localhost")).run("Hi")
    raw = pickle.loads(pickle.dumps(result)).steps[0].raw  # As from a worker process.
    assert (raw.status, raw.request_id, raw.headers["x-request-id"]) == (200, "r1", "r1")
    assert server.connections == 1
    assert "cookie" not in server.requests[-1][1]


async def test_streams_reuse_a_connection(serve, client):
    server = serve(lambda peer: peer.start(TEXT, DONE, b""))
    assert [await stream(agent(server.url, client)) for _ in range(3)] == ["ok"] * 3
    assert server.connections == 1


async def test_no_run_waits_for_a_connection(serve):
    """The server answers none until it has them all."""
    everyone = threading.Barrier(150, timeout=20)
    shared = agent(serve(lambda peer: (everyone.wait(), peer.reply())).url)
    results = await asyncio.gather(*(shared.run("Hi") for _ in range(150)))
    assert {result.text for result in results} == {"ok"}


async def test_a_query_a_login_and_headers_reach_the_server(serve, client):
    server = serve()
    url = f"http://me:p%40ss@{server.origin}/a b/?api-version=1"
    await agent(url, client, headers={"X-Team": "blue"}).run("Hi")
    [(target, headers, _)] = server.requests
    assert target == "/a%20b/chat/completions?api-version=1"
    assert headers["authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert headers["x-team"] == "blue"


async def test_large_requests_and_compressed_replies(serve, client):
    server = serve(lambda peer: peer.reply(gzip.compress(REPLY), 200, "content-encoding: gzip\r\n"))
    assert (await agent(server.url, client).run("x" * 3_000_000)).text == "ok"
    assert len(json.loads(server.requests[0][2])["messages"][0]["content"]) == 3_000_000


async def test_a_signature_reaches_the_server(serve, client, monkeypatch):
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "example")
    monkeypatch.setenv("AWS_SESSION_TOKEN", KEY)
    server = serve(lambda peer: peer.reply(json.dumps({"message": peer.headers}).encode(), 403))
    model = Bedrock("a:0", region="us-east-1", base_url=server.url, http_client=client)
    error = await failure(Agent(model, name="a").run("Hi"))
    [(target, headers, _)] = server.requests
    assert target == "/v1/model/a%3A0/converse"
    assert headers["authorization"].startswith("AWS4-HMAC-SHA256")
    assert KEY not in all_of(error)


async def test_only_trace_context_is_sent_and_only_when_asked(serve):
    server, tracing = serve(), TracerProvider()
    token = context.attach(baggage.set_baggage("user", "ann"))
    await agent(server.url, tracer_provider=tracing).run("Hi")
    result = await agent(server.url, tracer_provider=tracing, propagate_trace=True).run("Hi")
    context.detach(token)
    quiet, traced = (headers for _, headers, _ in server.requests)
    assert traced.keys() - quiet.keys() == {"traceparent"}
    assert result.trace_id in traced["traceparent"]


async def test_an_instrumented_library_sends_no_baggage(serve, monkeypatch):
    """Both inject the current context, as OpenTelemetry's instrumentations do."""

    async def into_aiohttp(session, state, request):
        propagate.inject(request.headers)

    async def into_httpx(request):
        propagate.inject(request.headers)

    hooks = aiohttp.TraceConfig()
    hooks.on_request_start.append(into_aiohttp)
    session = functools.partial(aiohttp.ClientSession, trace_configs=[hooks])
    monkeypatch.setattr(aiohttp, "ClientSession", session)
    server = serve()
    token = context.attach(baggage.set_baggage("user.email", "ann@example.com"))
    for client in None, lambda: new_client(event_hooks={"request": [into_httpx]}):
        await agent(server.url, client, TracerProvider()).run("Hi")
    assert baggage.get_baggage("user.email")
    context.detach(token)
    sent = [headers.keys() & {"traceparent", "baggage"} for _, headers, _ in server.requests]
    assert sent == [{"traceparent"}] * 2


async def test_keys_in_queries_are_not_logged_at_a_flat_cost(serve, client, caplog):
    caplog.set_level(logging.INFO)
    server = serve()
    for tenant in range(3):
        await agent(f"{server.url}/{tenant}?key={KEY}", client).run("Hi")
    async with new_client() as unrelated:
        await unrelated.get(f"{server.url}?page=2")
    assert KEY in server.requests[0][0] and KEY not in caplog.text
    assert "?page=2" in caplog.text
    assert len(logging.getLogger("httpx").filters) <= 1


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(TEXT) + gzip.compress(b"\n" * 2**17 + DONE) + b"\0"),
        ("deflate", zlib.compress(TEXT + DONE)),
        ("GZIP, gzip", gzip.compress(gzip.compress(TEXT + DONE))),
        ("utf-8", TEXT + DONE),
    ],
    ids=["members", "deflate", "twice", "mislabelled"],
)
async def test_a_compressed_stream(serve, encoding, body):
    server = serve(lambda peer: peer.reply(body, 200, f"content-encoding: {encoding}\r\n"))
    assert await stream(agent(server.url)) == "ok"


# Failures.


async def test_a_refused_connection(serve, client):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://me:{KEY}@127.0.0.1:{unheard.getsockname()[1]}/?key={KEY}"
        error = await failure(agent(url, client, api_key=None).run("Hi"))
    assert (error.status, error.code, error.model) == (None, "connection_error", "m")
    assert KEY not in all_of(error)


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (Peer.reset, "connection_error"),
        (lambda peer: peer.wfile.write(b"SSH-2.0\r\n\r\n"), "connection_error"),
        (lambda peer: peer.cut(TEXT), "connection_error"),
        (lambda peer: None, "timeout"),
        (lambda peer: peer.start(TEXT), "timeout"),
    ],
    ids=["reset", "not http", "cut", "silent", "stalled"],
)
async def test_a_broken_exchange_is_sent_once_and_closed(serve, client, answer, code):
    server = serve(answer)
    error = await failure(
        stream(agent(server.url, client, timeout=0.2 if code == "timeout" else 9))
    )
    assert (error.status, error.code) == (None, code)
    assert await server.saw_a_close()
    assert len(server.requests) <= 1


async def test_the_timeout_is_for_silence_and_holds_on_any_client():
    async def slowly(pauses):
        for pause in pauses:
            await asyncio.sleep(pause)
            yield TEXT
        yield DONE

    def mocked(pauses):
        transport = httpx.MockTransport(lambda _: httpx.Response(200, content=slowly(pauses)))
        return agent("http://127.0.0.1:1", httpx.AsyncClient(transport=transport), timeout=0.3)

    assert await stream(mocked([0.02] * 20)) == "ok" * 20
    assert (await failure(stream(mocked([0, 60])))).code == "timeout"


@pytest.mark.parametrize("make", [new_client, new_httpx2_client])
async def test_the_models_timeout_replaces_the_clients(serve, make):
    server = serve(lambda peer: (time.sleep(0.05), peer.reply()))
    assert (await agent(server.url, lambda: make(timeout=0.01)).run("Hi")).text == "ok"


def repeating(chunk, *first):
    def answer(peer):
        peer.start(*first)
        while True:
            peer.chunk(chunk)
            time.sleep(0.01)

    return answer


@pytest.mark.parametrize(
    "keep_alive",
    [
        b": keep-alive\n\n",
        b'event: ping\ndata: {"type": "ping"}\n\n',
        b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n',
        b" \n",
    ],
    ids=["comment", "ping", "empty chunk", "blank space"],
)
async def test_keep_alives_alone_hold_a_request_for_four_timeouts(serve, keep_alive):
    error = await failure(stream(agent(serve(repeating(keep_alive)).url, timeout=0.25)))
    assert error.code == "timeout"
    assert "only keep-alives for 1 s" in str(error)


async def test_output_among_keep_alives_holds_a_request_for_as_long_as_it_takes(serve):
    def answer(peer):
        peer.start()
        for chunk in [*[TEXT, *[b": wait\n\n"] * 9] * 4, DONE, b""]:
            peer.chunk(chunk)
            time.sleep(0.02)

    assert await stream(agent(serve(answer).url, timeout=0.15)) == "ok" * 4


@pytest.mark.parametrize("more", [b": keep-alive\n\n", b"data: nonsense\n\n"])
async def test_a_stream_is_done_at_its_last_event(serve, more):
    server = serve(repeating(more, TEXT, DONE))
    assert await asyncio.wait_for(stream(agent(server.url)), 10) == "ok"


async def test_each_request_keeps_its_own_timeout_beside_others(serve):
    url = serve(lambda peer: peer.rfile.read()).url
    patient = asyncio.create_task(agent(url, timeout=60).run("Hi"))
    errors = await asyncio.gather(*[failure(agent(url, timeout=s).run("Hi")) for s in (0.1, 0.05)])
    assert [str(error).partition("sent nothing ")[2] for error in errors] == [
        "for 0.1 s.",
        "for 0.05 s.",
    ]
    assert not patient.done()
    patient.cancel()
    with pytest.raises(asyncio.CancelledError):
        await patient


@pytest.mark.parametrize("secure", [False, True])
async def test_a_very_fast_stream_comes_whole_and_can_be_left(serve, tls, secure):
    def answer(peer):
        peer.start()
        for _ in range(300):
            peer.chunk(TEXT)
            time.sleep(0.00005)
        peer.chunk(DONE)
        peer.chunk(b"")

    server = serve(answer, tls if secure else None)
    assert [await stream(agent(server.url)) for _ in range(2)] == ["ok" * 300] * 2
    assert server.connections == 1
    async with agent(server.url).stream("Hi") as events:
        for _ in range(50):
            await anext(events)
    assert await server.saw_a_close()
    assert await stream(agent(server.url)) == "ok" * 300


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_very_fast_stream_keeps_its_end_when_tls_is_cut_after_it(serve, tls, loop):
    def answer(peer):
        peer.start()
        for _ in range(20):
            peer.chunk(TEXT)
            time.sleep(0.00005)
        peer.chunk(DONE)
        return "close"

    url = serve(answer, tls).url
    with asyncio.Runner(loop_factory=pytest.importorskip(loop).new_event_loop) as runner:
        assert {runner.run(stream(agent(url))) for _ in range(15)} == {"ok" * 20}


async def test_a_blocked_loop_is_not_the_servers_silence(serve):
    blocked, awake = threading.Event(), threading.Event()

    def answer(peer):
        peer.start(TEXT)
        blocked.wait(10)
        peer.chunk(TEXT)
        awake.wait(10)
        time.sleep(0.02)
        peer.chunk(DONE)
        peer.chunk(b"")

    async with agent(serve(answer).url, timeout=0.3).stream("Hi") as events:
        async for event in events:
            if isinstance(event, TextDelta) and not blocked.is_set():
                blocked.set()
                time.sleep(0.4)
                awake.set()
    assert events.result.text == "okok"


@pytest.mark.parametrize(
    ("answer", "timeout"),
    [
        (lambda peer: peer.cut(TEXT, STOP), 300),
        (lambda peer: peer.start(TEXT, STOP), 0.5),
        (lambda peer: peer.start(TEXT, DONE), 300),
    ],
    ids=["cut", "stalled before the marker", "stalled after it"],
)
async def test_a_break_after_the_end_loses_nothing(serve, client, answer, timeout):
    assert await stream(agent(serve(answer).url, client, timeout=timeout)) == "ok"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b'{"error": {"message": "Busy", "code": "overloaded"}}', "overloaded"),
        (b'{"choices": []}', "invalid_response"),
        (b'{"choices": [{"message": "ok"}]}', "invalid_response"),
        (b"[" * 100_000, "invalid_response"),
        (b"", "invalid_response"),
    ],
    ids=["error", "empty", "misshapen", "deep", "nothing"],
)
async def test_a_200_that_is_no_completion(serve, body, code):
    odd = agent(serve(lambda peer: peer.reply(body)).url)
    for error in await failure(odd.run("Hi")), await failure(stream(odd)):
        assert (error.status, error.code) == (200, code)


async def test_a_plain_reply_to_a_streamed_request_is_streamed(serve):
    assert await stream(agent(serve(lambda peer: peer.start(b"\n", REPLY, b"")).url)) == "ok"


async def test_an_endless_reply_is_refused(serve, monkeypatch):
    def endless(peer):
        peer.start(b"data: ")
        while True:
            peer.chunk(b"x" * 65536)

    monkeypatch.setattr(sender, "MAX_REPLY_BYTES", 2**20)
    assert (await failure(stream(agent(serve(endless).url)))).code == "reply_too_large"


async def test_a_small_body_that_unpacks_past_the_limit_is_refused_unread(
    serve, client, monkeypatch
):
    bomb = gzip.compress(b" " * 2**25)
    server = serve(lambda peer: peer.reply(bomb, 200, "content-encoding: gzip\r\n"))
    bombed = agent(server.url, client)
    monkeypatch.setattr(sender, "MAX_REPLY_BYTES", 2**20)
    await failure(bombed.run("Hi"))  # Imports are not to be counted.
    tracemalloc.start()
    error = await failure(bombed.run("Hi"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert error.code == "reply_too_large"
    assert peak < 2**23


async def test_an_event_of_many_lines_is_read(serve):
    event = (
        b'data: {"choices":\n' + b"data:\n" * 100_000 + b'data: [{"delta":{"content":"ok"}}]}\n\n'
    )
    assert await stream(agent(serve(lambda peer: peer.reply(event + DONE)).url)) == "ok"


@pytest.mark.parametrize("status", [200, 401])
async def test_an_echoed_key_is_redacted(serve, client, status):
    def echo(peer):
        body = {
            "error": {"message": "x" * 1970 + str(peer.headers["authorization"]), KEY: "OTHER-KEY"}
        }
        peer.reply(json.dumps(body).encode(), status, f"x-echo: {KEY}\r\n")

    echoed = agent(serve(echo).url, client, headers={"x-gateway-token": "OTHER-KEY"})
    text = all_of(await failure(echoed.run("Hi")))
    assert "[redacted]" in text
    assert KEY[:10] not in text and "OTHER-KEY" not in text


async def test_a_redirect_is_not_followed(serve):
    elsewhere = serve()
    server = serve(lambda peer: peer.reply(b"", 307, f"location: {elsewhere.url}\r\n"))
    for client in None, lambda: new_client(follow_redirects=True):
        error = await failure(agent(server.url, client).run("Hi"))
        assert (error.status, error.code) == (307, "redirect")
    assert not elsewhere.requests


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": f"{KEY}\nx: y"},
        {"api_key": f"{KEY}…"},
        {"api_key": KEY.encode()},
        {"headers": {"x-key": f"{KEY}\r\nx: y"}},
        {"headers": {f"Authorization: {KEY}": ""}},
        {"timeout": 0},
    ],
)
async def test_a_bad_option_is_refused_without_being_quoted(serve, options):
    server = serve()
    with pytest.raises(ConfigurationError) as caught:
        await agent(server.url, **options).run("Hi")
    assert KEY not in all_of(caught.value)
    assert not server.requests


@pytest.mark.parametrize(
    "url",
    ["", "localhost:8000", "ftp://a", "http://", f"http://u:{KEY}@a:b", "http://[", "http://a b"],
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(ConfigurationError, match="base_url") as caught:
        OpenAICompatible("m", base_url=url)
    assert KEY not in all_of(caught.value)


def test_a_sync_client_is_refused_at_once():
    with httpx.Client(verify=PLAIN_TLS) as sync, pytest.raises(ConfigurationError, match="Async"):
        OpenAICompatible("m", http_client=sync)


# Connections.


@pytest.mark.parametrize("how", ["cancelled", "abandoned", "429"])
@pytest.mark.parametrize("pool", [None, 2])
async def test_unfinished_streams_give_their_connections_up(serve, how, pool):
    def answer(peer):
        if len(server.requests) > 3:
            return peer.reply()
        return peer.reply(b"{}", 429) if how == "429" else peer.start(TEXT)

    async def listen():
        async with shared.stream("Hi") as events:
            async for event in events:
                if isinstance(event, TextDelta) and how == "abandoned":
                    break
                if isinstance(event, TextDelta):
                    asyncio.current_task().cancel()

    server = serve(answer)
    client = pool and (lambda: new_client(limits=httpx.Limits(max_connections=pool)))
    shared = agent(server.url, client, timeout=10)
    for _ in range(3):
        await asyncio.gather(listen(), return_exceptions=True)
        assert how == "429" or await server.saw_a_close()
    assert (await shared.run("Hi")).text == "ok"


@pytest.mark.parametrize("secure", [False, True])
async def test_a_connection_that_went_stale_unseen_is_not_used(serve, tls, secure):
    idle = threading.Event()
    server = serve(lambda peer: (peer.reply(), idle.wait(10), "close")[2], tls if secure else None)
    shared = agent(server.url)
    await shared.run("Hi")
    idle.set()
    assert server.closed.acquire(timeout=10)  # This blocks the loop, which so misses the close.
    assert (await shared.run("Hi")).text == "ok"
    assert len(server.requests) == 2


def test_each_loop_gets_a_client_of_its_own_which_is_closed_with_it(serve):
    server, made = serve(), []

    def make():
        made.append(new_client(headers={"x-team": "blue"}, auth=("me", "pw")))
        return made[-1]

    async def twice():
        return [(await shared.run("Hi")).text for _ in range(2)]

    shared = agent(server.url, make)
    assert asyncio.run(twice()) == asyncio.run(twice()) == ["ok", "ok"]
    assert [client.is_closed for client in made] == [True, True]
    headers = server.requests[0][1]
    assert (headers["x-team"], headers["authorization"][:5]) == ("blue", "Basic")


async def test_clients_of_discarded_functions_do_not_pile_up(serve):
    server, made = serve(), []
    for _ in range(3):
        await agent(server.url, lambda: made.append(new_client()) or made[-1]).run("Hi")
        gc.collect()
    assert [client.is_closed for client in made] == [True, True, False]


async def test_a_clients_hook_that_raises_for_status_still_gives_the_status(serve):
    async def check(response):
        response.raise_for_status()

    server = serve(lambda peer: peer.reply(b"{}", 400))
    hooked = agent(server.url, lambda: new_client(event_hooks={"response": [check]}))
    assert (await failure(hooked.run("Hi"))).status == 400


async def test_tls_is_verified_against_the_named_certificates(serve, authority, monkeypatch):
    server = serve(tls=authority[0])
    assert "CERTIFICATE_VERIFY_FAILED" in str(await failure(agent(server.url).run("Hi")))
    monkeypatch.setenv("SSL_CERT_FILE", authority[1])
    assert (await agent(server.url).run("Hi")).text == "ok"
    misnamed = agent(server.url.replace("127.0.0.1", "localhost"))
    assert (await failure(misnamed.run("Hi"))).code == "connection_error"
    monkeypatch.setenv("SSL_CERT_FILE", authority[1] + ".missing")
    with pytest.raises(ConfigurationError, match="SSL_CERT_FILE"):
        await agent(server.url).run("Hi")


@pytest.mark.skipif(sys.platform != "linux", reason="Others keep their trust in no file")
def test_an_authority_in_the_systems_store_is_trusted(serve, authority):
    program = f"""if True:
        import ssl
        from agent_otel import Agent
        from agent_otel.providers import OpenAICompatible

        ssl.SSLContext.set_default_verify_paths = lambda context: context.load_verify_locations(
            {authority[1]!r}
        )
        model = OpenAICompatible("m", base_url={serve(tls=authority[0]).url!r})
        Agent(model, name="a").run_sync("Hi")
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


async def test_connections_use_tcp_keep_alive(serve, monkeypatch):
    kept_alive, connect = [], socket.socket.connect

    def spy(sock, address):
        kept_alive.append(bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
        return connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect", spy)
    await agent(serve().url).run("Hi")
    assert kept_alive == [True]


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"])
async def test_https_goes_through_a_tunnel(serve, tls, monkeypatch, variable):
    server, proxy = serve(tls=tls), serve(Peer.tunnel)
    monkeypatch.setenv(variable, f"http://me:p%40ss@{proxy.origin}")
    assert (await agent(server.url).run("Hi")).text == "ok"
    [(target, headers, _)] = proxy.requests
    assert target == server.origin
    assert headers["proxy-authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert "authorization" not in headers
    assert "proxy-authorization" not in server.requests[0][1]


async def test_a_proxys_refusal_hides_its_password(serve, tls, monkeypatch):
    server, proxy = serve(tls=tls), serve(lambda peer: peer.reply(b"", 407))
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter%402@{proxy.origin}")
    text = all_of(await failure(agent(server.url).run("Hi")))
    assert "407" in text and "hunter" not in text


@pytest.mark.parametrize(
    ("rules", "host", "direct"),
    [
        ("", "127.0.0.1", False),
        ("*", "127.0.0.1", True),
        ("a.example, 127.0.0.1", "127.0.0.1", True),
        ("127.0.0.0/8", "127.0.0.1", True),
        ("10.0.0.0/8,127.0.0.1:1", "127.0.0.1", False),
        (".LOCALHOST", "localhost", True),
        ("host", "localhost", False),
    ],
)
async def test_no_proxy_exempts_hosts(serve, monkeypatch, rules, host, direct):
    server, proxy = serve(), serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.origin)
    monkeypatch.setenv("NO_PROXY", rules)
    await agent(server.url.replace("127.0.0.1", host)).run("Hi")
    assert (len(server.requests), len(proxy.requests)) == (direct, not direct)


async def test_a_socks_proxy_is_not_silently_skipped(serve, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    with pytest.raises(ConfigurationError, match="SOCKS"):
        await agent(serve().url).run("Hi")


PROGRAM = """
import asyncio, gc, logging, os, sys, threading, warnings
from agent_otel import Agent
from agent_otel.providers import OpenAICompatible

logging.getLogger("asyncio").setLevel("ERROR")  # Debug mode logs slow callbacks.
agents = [Agent(OpenAICompatible("m", base_url=url), name="a", retries=0) for url in sys.argv[1:]]

async def ask():
    for agent in agents:
        assert (await agent.run("Hi")).text == "ok"

asyncio.run(ask())
asyncio.run(ask())

for _ in range(3):  # Loops that are closed by hand.
    loop = asyncio.new_event_loop()
    loop.run_until_complete(ask())
    loop.close()
    gc.collect()

forever = asyncio.new_event_loop()
threading.Thread(target=forever.run_forever, daemon=True).start()
asyncio.run_coroutine_threadsafe(ask(), forever).result()
agents[0].run_sync("Hi")

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
if hasattr(os, "fork"):
    if not os.fork():
        asyncio.run(ask())
        agents[0].run_sync("Hi")
        gc.collect()
        os._exit(0)
    assert os.wait()[1] == 0
asyncio.run_coroutine_threadsafe(ask(), forever).result(10)

# A loop that is never closed. The subclass silences asyncio's warning about the loop itself.
class Unclosed(asyncio.SelectorEventLoop):
    def __del__(self, close=asyncio.SelectorEventLoop.close):
        close(self)
Unclosed().run_until_complete(ask())
"""


def test_loops_that_end_in_any_way_leave_no_warning(serve, tls):
    """This fails if asyncio or aiohttp changes a private part that `http.internals` uses."""
    servers = serve(), serve(tls=tls)
    command = [
        sys.executable,
        "-Xdev",
        "-Werror",
        "-c",
        PROGRAM,
        *(server.url for server in servers),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    # One for each loop: the child used none of its parent's, and left them working.
    assert servers[1].connections == 8
