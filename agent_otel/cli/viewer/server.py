"""`agent-otel serve`: receives OTLP over HTTP, and serves the page and its data."""

import asyncio
import contextlib
import errno
import gc
import logging
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from aiohttp import web
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped, unused-ignore]

from agent_otel.cli import terminal
from agent_otel.cli.viewer import batches, page
from agent_otel.cli.viewer.comparison import comparison
from agent_otel.cli.viewer.groups import Group
from agent_otel.cli.viewer.guard import same_site_only
from agent_otel.cli.viewer.journal import Journal
from agent_otel.cli.viewer.store import Store
from agent_otel.cli.viewer.view import view_of
from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.traces.runs import Run

MAX_BATCH_BYTES = 64 * 2**20

_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_READERS = {_JSON: batches.from_json, _PROTOBUF: batches.from_protobuf}
_PAUSE_SECONDS = 0.05
"""How long batches gather before the list is brought up to date."""


def serve(host: str, port: int, names: Sequence[str], save: Path | None, megabytes: int) -> None:
    """Run until the process is interrupted."""
    with contextlib.ExitStack() as closing:
        # The port comes first, so that a second server never touches the first one's file.
        listener = closing.enter_context(_listen(host, port))
        store, journal = Store(megabytes * 10**6), None
        if save:
            journal = closing.enter_context(contextlib.closing(Journal(save)))
            for request in journal.read():
                store.add(request)
        logging.getLogger("aiohttp.server").addFilter(_in_one_line)
        # Each batch makes thousands of short-lived objects, and each would set off a collection.
        gc.set_threshold(50_000)
        asyncio.run(_Server(store, journal).run(listener, [host, *names]))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        cause = str(error)
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            cause = "the port is in use, perhaps by a collector. Stop that, or use --port"
        raise ConfigurationError(f"Cannot listen on {host}:{port}: {cause}.") from None


def _in_one_line(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each client that speaks something other than HTTP/1."""
    _, error, _ = record.exc_info or (None, None, None)
    if isinstance(error, web.RequestPayloadError | ConnectionError):
        return False  # The batch was refused with its reason, or its sender has gone.
    if getattr(error, "code", None) != 400:
        return True
    terminal.warn(
        "Refused a request that it cannot read. Send http/protobuf, plain or gzip; not gRPC or TLS."
    )
    return False


class _Server:
    def __init__(self, store: Store, journal: Journal | None) -> None:
        self._store = store
        self._journal = journal
        self._arrived = asyncio.Event()
        self._problem = ""

    async def run(self, listener: socket.socket, names: Sequence[str]) -> None:
        app = web.Application(middlewares=[same_site_only(names)], client_max_size=MAX_BATCH_BYTES)
        app.add_routes(
            [
                web.post("/v1/traces", self._receive),
                web.post("/v1/{signal:metrics|logs}", self._drop),
                web.post("/", self._misdirected),
                web.get("/", self._page),
                web.get("/api/changes", self._changes),
                web.get("/api/search", self._search),
                web.get("/api/view/{trace}", self._view),
                web.get("/api/download/{trace}", self._download),
                web.get("/api/download/{trace}/{span}", self._download),
                web.get("/api/compare/{trace}/{span}/{other_trace}/{other_span}", self._compare),
            ]
        )
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            site = web.SockSite(runner, listener)
            await site.start()
            advice = "Send OTLP/HTTP to the same address."
            print(f"Open {site.name} to see your runs. {advice}", flush=True)
            await self._keep_reading()
        finally:
            await runner.cleanup()

    async def _keep_reading(self) -> None:
        while True:
            longest = 0.0
            for _ in range(self._store.unread):
                began = time.monotonic()
                try:
                    if self._store.unread:  # Some may have been let go meanwhile.
                        self._store.read_next()
                except Exception as error:  # One odd trace must not stop the others.
                    self._report(f"Could not read a trace: {error!r}")
                longest = max(longest, time.monotonic() - began)
                await asyncio.sleep(0)
            if not self._store.unread:
                self._arrived.clear()
                await self._arrived.wait()
            # A huge trace is read anew as it grows, which must leave time to receive the rest.
            await asyncio.sleep(_PAUSE_SECONDS + longest / 2)

    def _report(self, problem: str) -> None:
        self._problem = f"{time.strftime('%H:%M:%S')} {problem}"
        terminal.warn(problem)

    async def _receive(self, request: web.Request) -> web.Response:
        if request.content_type not in _READERS:
            return self._refuse(request, 415, f"its Content-Type is not {_PROTOBUF} or {_JSON}")
        try:
            batch = _READERS[request.content_type](await request.read())
        except web.HTTPRequestEntityTooLarge:
            limit = f"{MAX_BATCH_BYTES // 2**20} MiB"
            return self._refuse(request, 413, f"it is over {limit}; send fewer spans at a time")
        except web.RequestPayloadError:
            return self._refuse(request, 400, "it is not compressed as its Content-Encoding says")
        except ValueError as error:
            return self._refuse(request, 400, str(error))
        if self._journal and batch.get("resourceSpans"):
            try:
                self._journal.append(batch)
            except OSError as error:
                return self._refuse(request, 503, f"cannot save it: {error.strerror}")
        self._store.add(batch)
        self._arrived.set()
        return _acknowledge(request)

    async def _drop(self, request: web.Request) -> web.Response:
        """Exporters send metrics and logs to the same address, and complain of a refusal."""
        await request.release()
        return _acknowledge(request)

    async def _misdirected(self, request: web.Request) -> web.Response:
        return self._refuse(request, 404, "it was sent to /, and spans go to /v1/traces")

    def _refuse(self, request: web.Request, status: int, reason: str) -> web.Response:
        self._report(message := f"Refused a batch: {reason}.")
        if request.content_type == _PROTOBUF:
            body = Status(message=message).SerializeToString()
            response = web.Response(status=status, body=body, content_type=_PROTOBUF)
        else:
            response = _json({"message": message}, status)
        response.force_close()  # What is left of the body may be unreadable.
        return response

    async def _page(self, _: web.Request) -> web.Response:
        return web.Response(body=page.render_live(), content_type="text/html", charset="utf-8")

    async def _changes(self, request: web.Request) -> web.Response:
        since = request.query.get("since", "")
        changes = self._store.changes(
            request.query.get("epoch", ""), int(since) if since.isdecimal() else 0
        )
        return _json(
            changes
            | {
                "problem": self._problem,
                "megabytes": self._store.max_bytes // 10**6,
                "savedIn": self._journal and str(self._journal.path),
            }
        )

    async def _search(self, request: web.Request) -> web.Response:
        return _json(self._store.search(request.query.get("q", "")))

    async def _view(self, request: web.Request) -> web.Response:
        return _json(view_of(self._group(request.match_info["trace"])))

    async def _download(self, request: web.Request) -> web.Response:
        """A trace as OTLP JSON. With a span, the runs that it is not in are left out."""
        group = self._group(request.match_info["trace"])
        wanted = group.run_with(request.match_info.get("span", ""))
        others = {s.id for run in group.runs if wanted and run is not wanted for s in run.all_spans}
        return web.Response(
            body=batches.joined(self._store.batches_of(group), without=others),
            content_type=_JSON,
            headers={"Content-Disposition": f'attachment; filename="{group.traces[0].id}.json"'},
        )

    async def _compare(self, request: web.Request) -> web.Response:
        asked = request.match_info
        first = self._run(asked["trace"], asked["span"])
        return _json(comparison(first, self._run(asked["other_trace"], asked["other_span"])))

    def _group(self, trace_id: str) -> Group:
        if group := self._store.group(trace_id):
            return group
        raise web.HTTPNotFound(text="This trace has not arrived, or it was let go.")

    def _run(self, trace_id: str, span_id: str) -> Run:
        group = self._group(trace_id)
        if run := group.run_with(span_id) or next(iter(group.runs), None):
            return run
        raise web.HTTPNotFound(text="This trace has no run.")


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=codec.encode(value), content_type=_JSON)


def _acknowledge(request: web.Request) -> web.Response:
    return web.Response(content_type=_PROTOBUF) if request.content_type == _PROTOBUF else _json({})
