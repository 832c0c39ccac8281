"""What the fake formats share. One `Exchange` is one request and its answer."""

import abc
import base64
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from agent_otel.core.codec import Json
from agent_otel.core.messages import Reasoning, Text, ToolCall
from agent_otel.testing.fakes import models
from agent_otel.testing.fakes.prompt import Level
from agent_otel.testing.script import ScriptError, Search

Piece = Text | Reasoning | ToolCall | Search

_ids = itertools.count(1)


@attrs.define(auto_exc=True)
class Refusal(Exception):
    """An error as the real API gives it."""

    message: str
    status: int = 400
    code: str | None = None
    param: str | None = None
    body: Any = None
    """The whole body, where it has not the format's usual shape."""
    in_stream: bool = False
    """Whether a stream is answered with a 200 first."""


@attrs.frozen
class Counts:
    """A `Usage` in which nothing is unknown."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int

    @property
    def uncached_tokens(self) -> int:
        return self.input_tokens - self.cache_read_tokens - self.cache_write_tokens


@attrs.define
class Exchange(abc.ABC):
    path: str
    headers: Mapping[str, str]
    body: Json
    check_signatures: bool
    serves: str | None
    """The model that is really behind the name in the request."""

    model_class: ClassVar[str]
    """The name of this format's class in `agent_otel.providers`."""
    default_model: ClassVar[str]
    route: ClassVar[str]
    """A pattern for the end of the path."""
    request_id_header: ClassVar[str] = "x-request-id"
    stream_type: ClassVar[str] = "text/event-stream"
    closing_events: ClassVar[int] = 1
    """How many events are missing from a stream that fails."""

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def traits(self) -> models.Traits:
        return models.traits(self.serves or self.model)

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def tools(self) -> list[Json]:
        return self.body.get("tools") or []

    @property
    def hosts_search(self) -> bool:
        return False

    @abc.abstractmethod
    def check(self) -> None:
        """Raise `Refusal` where the real API would refuse."""

    @abc.abstractmethod
    def prompt(self) -> list[Level]:
        """What the model reads, in its order. A deferred tool is no part of it."""

    @abc.abstractmethod
    def images(self, value: Any) -> list[str]:
        """The data of the images in a part of the request."""

    @abc.abstractmethod
    def overflow(self, tokens: int, window: int) -> Refusal: ...

    @abc.abstractmethod
    def answer(self, parts: Sequence[Piece], finish: str, counts: Counts) -> Json: ...

    @abc.abstractmethod
    def events(self, answer: Json) -> Iterator[bytes]:
        """The same answer as a stream."""

    @abc.abstractmethod
    def error(self, refusal: Refusal) -> Json: ...

    def error_headers(self, refusal: Refusal) -> dict[str, str]:
        return {}

    def error_event(self, refusal: Refusal) -> bytes:
        return sse(self.error(refusal))

    @property
    def account(self) -> str:
        """Whose request this is. Tokens expire, so on Vertex and Azure the path tells."""
        if cloud := re.match(r".*/projects/[^/]+|/openai/", self.path):
            return cloud[0]
        names = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
        # A SigV4 header changes with each request, but not before its first slash.
        return " ".join(self.headers.get(name, "").partition("/")[0] for name in names)

    def sign(self, *content: Any) -> str:
        """A signature that holds only for this content, format, account and model."""
        signed = json.dumps([self.model_class, self.account, self.model, content], sort_keys=True)
        return base64.b64encode(hashlib.sha384(signed.encode()).digest()).decode()

    def verify(self, signature: str, *content: Any) -> None:
        require(
            signature and (not self.check_signatures or signature == self.sign(*content)),
            "Invalid signature: the reasoning was altered, or made for another model or key.",
        )


def require(condition: object, message: str, **details: Any) -> None:
    if not condition:
        raise Refusal(message, **details)


def check_keys(item: Json, allowed: str, what: str) -> None:
    extra = sorted(item.keys() - allowed.split())
    require(not extra, f"Unknown fields in {what}: {extra}.")


def check_names(names: Sequence[str], pattern: str, what: str) -> None:
    """Tool names, or call ids: each is legal, and none comes twice."""
    for name in names:
        require(re.fullmatch(pattern, name), f"The {what} {name!r} does not match {pattern}.")
    require(len(set(names)) == len(names), f"Each {what} must be unique.")


def check_tool_names(names: Sequence[str]) -> None:
    """By the rule of OpenAI and Bedrock."""
    check_names(names, r"[A-Za-z0-9_-]{1,64}", "tool name")


def check_pairs(turns: Iterable[tuple[list[str], list[str]]]) -> None:
    """Given each turn's calls and results: a turn answers just the calls of the one before."""
    waiting: list[str] = []
    for calls, results in [*turns, ([], [])]:
        for result in results:
            require(result in waiting, f"The result {result!r} has no call just before it.")
            waiting.remove(result)
        require(not waiting, f"The calls {waiting} have no results just after them.")
        waiting = list(calls)


def blocks(content: str | list[Json] | None) -> list[Json]:
    """A message's content, where a string is short for one block of text."""
    content = content or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def walk(value: Any) -> Iterator[Json]:
    """Every object in a JSON value, in the order written, except in Claude's calls' arguments."""
    waiting = [value]
    while waiting:  # No recursion: a call's arguments may nest to any depth.
        if isinstance(item := waiting.pop(), dict):
            yield item
            if item.get("type") not in ("tool_use", "server_tool_use"):
                waiting += reversed(item.values())
        elif isinstance(item, list):
            waiting += reversed(item)


def definitions(search: Search, deferred: Mapping[str, Json]) -> list[Json]:
    if missing := [name for name in search.found if name not in deferred]:
        raise ScriptError(f"search() finds {missing}, but the request defers {list(deferred)}.")
    return [deferred[name] for name in search.found]


def new_id(prefix: str) -> str:
    return f"{prefix}{next(_ids):09d}"


def arguments_text(call: ToolCall) -> str:
    return dumps(call.arguments) if call.malformed is None else call.malformed


def dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def sse(data: Json) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {dumps(data)}\n\n".encode()
