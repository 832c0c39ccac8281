"""A provider's API in the test's own process."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import httpx

from agent_otel import providers
from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError, ContextOverflow, ProviderError
from agent_otel.core.messages import ToolCall
from agent_otel.core.usage import Usage
from agent_otel.testing import switches
from agent_otel.testing.fakes import anthropic, bedrock, chat, gemini, responses, server, wire
from agent_otel.testing.fakes.prompt import Level, Prefix, PromptCache, prefixes
from agent_otel.testing.replay.answers import RecordedAnswers
from agent_otel.testing.script import Entries, Reply, Script, ScriptError, size, tokens

if TYPE_CHECKING:
    from agent_otel.providers.base import HTTPModel

FORMATS: dict[str, type[wire.Exchange]] = {
    "openai": responses.Responses,
    "chat": chat.Chat,
    "anthropic": anthropic.Messages,
    "gemini": gemini.GenerateContent,
    "bedrock": bedrock.Converse,
}


class FakeProvider:
    """Plays a script in one wire format, and answers 400 where the real API would.

    The script is that of a `ScriptedModel`, but a function in it gets the parsed body. A
    `ProviderError` becomes an HTTP error, or a lost connection if it has no status.
    `check_signatures=False` admits reasoning that a real provider signed. `serves` names the model
    behind every name, as behind an Azure deployment or an ARN. A prompt of more tokens than
    `context_window` gets the API's overflow error. `prompt_cache=True` reports in usage what the
    API would read from its cache and write to it.
    """

    def __init__(
        self,
        format: str,
        script: Entries,
        *,
        check_signatures: bool = True,
        serves: str | None = None,
        context_window: int | None = None,
        prompt_cache: bool = False,
    ) -> None:
        if format not in FORMATS:
            raise ConfigurationError(f"Unknown format {format!r}: use one of {tuple(FORMATS)}.")
        self.format = format
        self.requests: list[Json] = []
        self.refusals: list[str] = []
        self.http_client = httpx.AsyncClient(transport=httpx.MockTransport(self._handle))
        self._script = Script(script, repr(self))
        self._check_signatures = check_signatures
        self._serves = serves
        self._window = context_window
        self._cache = PromptCache() if prompt_cache else None
        self._key = wire.new_id("fake-key-")  # Signatures and circuit breakers go by the key.
        self._url: str | None = None

    @classmethod
    def from_trace(
        cls, format: str, path: str | os.PathLike[str], *, run: str | None = None, **options: Any
    ) -> FakeProvider:
        """A fake that gives the answers in a trace, whichever framework and provider made it.

        `run` chooses by invocation id, trace id or agent name. Without it, all are played in order.
        """
        return cls(format, RecordedAnswers(path, run), **options)

    def __repr__(self) -> str:
        return f"FakeProvider({self.format!r})"

    def model(self, name: str | None = None, **options: Any) -> HTTPModel:
        """The format's real model class, talking to this fake. `options` are its keywords."""
        kind = FORMATS[self.format]
        model_class: type[HTTPModel] = getattr(providers, kind.model_class)
        wiring: Json = {"api_key": self._key, "base_url": self._url}
        if self._url is None:  # Nothing is sent, so the model may act as it does at its vendor's.
            url = model_class.default_url or "http://fake.invalid"
            wiring |= {"base_url": url, "http_client": self.http_client}
        model = model_class(name or kind.default_model, **wiring | options)
        if self._url is not None:
            with _no_proxy():  # None could reach this port.
                _ = model.endpoint  # A model chooses its proxy once, here.
        return model

    @contextlib.contextmanager
    def serve(self) -> Iterator[str]:
        """Answer on a loopback port, and give the base URL. `model()` then uses the socket."""
        with server.serving(self._handle) as url:
            self._url = url
            switches.fake_urls.add(url)
            try:
                yield url
            finally:
                switches.fake_urls.discard(url)
                self._url = None

    async def _handle(self, request: httpx.Request) -> httpx.Response:
        path = request.url.raw_path.decode().partition("?")[0]
        kind = FORMATS[self.format]
        exchange = kind(path, request.headers, {}, self._check_signatures, self._serves)
        if not re.search(f"({exchange.route})$", path):
            return _failure(exchange, wire.Refusal(f"No such path: {path}", 404))
        try:
            prompt = self._admit(exchange, request.content)
        except wire.Refusal as refusal:
            self.refusals.append(refusal.message)
            if refusal.in_stream and exchange.streams:
                return _respond(exchange, Reply(), Usage(), refusal)
            return _failure(exchange, refusal)
        reply = await self._script.play(exchange.body, exchange.hosts_search)
        error = reply.error
        if isinstance(error, ContextOverflow):  # Clients know it only by the API's own words.
            window = error.window or prompt[-1].tokens - 1
            return _failure(exchange, exchange.overflow(max(prompt[-1].tokens, window + 1), window))
        if isinstance(error, ProviderError) and error.status is None:
            error = httpx.ReadError(error.args[0])
        has_begun = bool(reply.parts) or getattr(error, "status", None) == 200
        if error is not None and not (has_begun and exchange.streams):
            if isinstance(error, ProviderError):
                return _scripted_failure(exchange, error)
            raise error
        read, written = self._cache.use(prompt, exchange.traits) if self._cache else (0, 0)
        usage = reply.usage or Usage(prompt[-1].tokens, tokens(size(reply.parts)), read, written)
        cut = _refusal(error) if isinstance(error, ProviderError) else error
        return _respond(exchange, reply, usage, cut)

    def _admit(self, exchange: wire.Exchange, content: bytes) -> list[Prefix]:
        """Read and check a request, and give each prefix of its prompt."""
        try:
            exchange.body = json.loads(content)
            self.requests.append(exchange.body)
            wire.require(exchange.model, "model must not be empty.")
            exchange.check()
            owner = Level((), [exchange.account, exchange.model])
            prompt = prefixes([owner, *exchange.prompt()], exchange.images)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise wire.Refusal(f"Malformed body: {error!r}.") from error
        if self._window is not None and prompt[-1].tokens > self._window:
            raise exchange.overflow(prompt[-1].tokens, self._window)
        return prompt


@contextlib.contextmanager
def _no_proxy() -> Iterator[None]:
    """`mock.patch.dict` would empty the whole environment for an instant, in all threads."""
    previous, os.environ["no_proxy"] = os.environ.get("no_proxy"), "*"
    try:
        yield
    finally:
        if previous is None:
            del os.environ["no_proxy"]
        else:
            os.environ["no_proxy"] = previous


def _respond(
    exchange: wire.Exchange, reply: Reply, usage: Usage, cut: BaseException | None
) -> httpx.Response:
    """`cut` ends a stream early: a refusal as an event, and any other error by being raised."""
    counts = wire.Counts(**{name: count or 0 for name, count in attrs.asdict(usage).items()})
    answer = exchange.answer([_piece(part) for part in reply.parts], reply.finish, counts)
    if not exchange.streams:
        return _response(exchange, 200, [wire.dumps(answer).encode()])
    events = list(exchange.events(answer))
    if cut is not None:
        del events[-exchange.closing_events :]
    if isinstance(cut, wire.Refusal):
        events.append(exchange.error_event(cut))
        cut = None
    return _response(exchange, 200, events, {"content-type": exchange.stream_type}, cut)


def _piece(part: object) -> wire.Piece:
    if isinstance(part, ToolCall):
        return attrs.evolve(part, arguments=codec.to_builtins(part.arguments))
    if not isinstance(part, wire.Piece):
        raise ScriptError(f"A FakeProvider cannot send {part!r}: use a ScriptedModel.")
    return part


def _refusal(error: ProviderError) -> wire.Refusal:
    status = error.status if error.status and error.status != 200 else 500
    return wire.Refusal(error.args[0], status, error.code, body=error.body)


def _failure(exchange: wire.Exchange, refusal: wire.Refusal) -> httpx.Response:
    body = exchange.error(refusal) if refusal.body is None else refusal.body
    headers = exchange.error_headers(refusal)
    return _response(exchange, refusal.status, [wire.dumps(body).encode()], headers)


def _scripted_failure(exchange: wire.Exchange, error: ProviderError) -> httpx.Response:
    response = _failure(exchange, _refusal(error))
    response.status_code = error.status or response.status_code
    response.headers.update(error.headers)
    if error.request_id:
        response.headers[exchange.request_id_header] = error.request_id
    return response


def _response(
    exchange: wire.Exchange,
    status: int,
    chunks: list[bytes],
    headers: dict[str, str] | None = None,
    error: BaseException | None = None,
) -> httpx.Response:
    usual = {"content-type": "application/json", exchange.request_id_header: wire.new_id("req_")}
    return httpx.Response(status, headers=usual | (headers or {}), stream=_Body(chunks, error))


@attrs.define
class _Body(httpx.AsyncByteStream):
    chunks: list[bytes]
    error: BaseException | None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self.chunks:
            yield chunk
            await asyncio.sleep(0)  # The consumer may leave between two chunks.
        if self.error is not None:
            raise self.error
