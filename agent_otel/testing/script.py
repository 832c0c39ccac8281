"""What a scripted model or a fake provider is told to answer."""

import asyncio
import inspect
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import SEARCH_TOOL, Part, Reasoning, Text, ToolCall
from agent_otel.core.model import Deltas
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage

Entries = Sequence[Any] | Callable[[Any], Any]

_FINISH_REASONS = ("stop", "tool_call", "length", "content_filter", "pause")


class ScriptError(AssertionError):
    """A run went where its script does not. It is never retried or failed over."""


@attrs.frozen
class Search:
    query: str
    found: tuple[str, ...]


@attrs.frozen
class Reply:
    """Any entry, in one form. `error` is raised once `parts` have been streamed."""

    parts: tuple[Part | Search, ...] = ()
    usage: Usage | None = None
    finish_reason: str | None = None
    error: BaseException | None = None
    response: ModelResponse | None = None

    @property
    def finish(self) -> str:
        calls = any(type(part) is ToolCall for part in self.parts)
        return self.finish_reason or ("tool_call" if calls else "stop")


def call(name: str, /, **arguments: Any) -> ToolCall:
    """The model calls a tool. The call gets a new id each time it is played."""
    return ToolCall("", name, arguments)


def reasoning(text: str) -> Reasoning:
    """The model thinks. A fake provider signs or encrypts it as the real one does."""
    return Reasoning(text)


def search(query: str, found: Iterable[str] = ()) -> Search:
    """The model looks for tools. A hosted search gives `found`; a local one is really run."""
    return Search(query, (found,) if isinstance(found, str) else tuple(found))


def reply(*parts: Any, usage: Usage | None = None, finish_reason: str | None = None) -> Reply:
    """An answer with its own usage or finish reason. An exception at the end cuts it off."""
    if finish_reason not in (None, *_FINISH_REASONS):
        raise ConfigurationError(
            f"Unknown finish_reason {finish_reason!r}: use one of {_FINISH_REASONS}."
        )
    flat = [item for p in parts for item in (p if isinstance(p, (list, tuple)) else [p])]
    error = flat.pop() if flat and _is_error(flat[-1]) else None
    for part in flat:
        if not isinstance(part, str | Search | Part):
            raise ConfigurationError(
                f"A script cannot hold {part!r}: use text, call(), search(), reasoning(), "
                "a list of those, reply() or an exception."
            )
    return Reply(
        tuple([Text(part) if isinstance(part, str) else part for part in flat]),
        usage,
        finish_reason,
        error() if isinstance(error, type) else error,
    )


def _is_error(entry: object) -> bool:
    return issubclass(entry if isinstance(entry, type) else type(entry), BaseException)


def _read(entry: Any) -> Reply:
    if isinstance(entry, ModelResponse):
        return Reply(entry.message.parts, entry.usage, entry.finish_reason, response=entry)
    return entry if isinstance(entry, Reply) else reply(entry)


class Script:
    """Hands out entries, one a request, to any number of threads."""

    def __init__(self, entries: Entries, owner: str) -> None:
        # An iterator is refused too: it may be endless.
        if not callable(entries) and not isinstance(entries, (list, tuple)):
            fix = "list(...)" if isinstance(entries, Iterator) else f"[{entries!r}]"
            raise ConfigurationError(f"A script is a list or a function: try {fix}.")
        self._owner = owner
        self._function = entries if callable(entries) else None
        self._entries: deque[Reply | Callable[[Any], Any]] = deque(
            entry if callable(entry) and not _is_error(entry) else _read(entry)
            for entry in (() if callable(entries) else entries)
        )
        self._length = len(self._entries)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    async def play(self, request: Any, hosted: bool) -> Reply:
        """The next answer. It holds a `Search` only if the request offers a `hosted` one."""
        answer = await self._next(request)
        if not any(type(part) is Search for part in answer.parts):
            return answer
        if not hosted:
            return self._search_locally(answer)
        # A provider carries on after its own search, in the same reply.
        while type(answer.parts[-1]) is Search and self._entries and _may_go_on(answer):
            rest = await self._next(request)
            answer = attrs.evolve(
                rest,
                parts=answer.parts + rest.parts,
                usage=rest.usage or answer.usage,
                response=None,
            )
        return answer

    async def _next(self, request: Any) -> Reply:
        with self._lock:
            entry = self._entries.popleft() if self._entries else self._function
        if entry is None:
            raise ScriptError(
                f"The script of {self._owner} ran out: the run asked for one more answer than "
                f"its {self._length}. Add an entry, or check why the run went on."
            )
        if isinstance(entry, Reply):
            return entry
        made = entry(request)
        return _read(await made if inspect.isawaitable(made) else made)

    def _search_locally(self, answer: Reply) -> Reply:
        """What follows a search needs its result, so it waits for the next request."""
        end = 1 + max(at for at, part in enumerate(answer.parts) if type(part) is Search)
        if answer.parts[end:] and self._function is None:
            with self._lock:
                self._entries.appendleft(attrs.evolve(answer, parts=answer.parts[end:]))
            answer = Reply(answer.parts[:end])
        parts = [call(SEARCH_TOOL, query=p.query) if type(p) is Search else p for p in answer.parts]
        return attrs.evolve(answer, parts=tuple(parts))


def _may_go_on(answer: Reply) -> bool:
    return answer.error is None and answer.finish_reason is None and answer.finish == "stop"


async def stream(parts: Iterable[Part], deltas: Deltas | None) -> None:
    """Report an answer piece by piece, if the request is streamed."""
    if deltas is None:
        return
    for part in parts:
        if isinstance(part, ToolCall):
            arguments = part.malformed or codec.encode(part.arguments).decode()
            deltas.tool_call(part.id, part.name, arguments)
        elif isinstance(part, (Text, Reasoning)):
            for piece in pieces(part.text):
                (deltas.text if isinstance(part, Text) else deltas.reasoning)(piece)
                await asyncio.sleep(0)  # The consumer may leave between two pieces.


def pieces(text: str) -> list[str]:
    """Text as it is streamed: a word at a time, and a lone word in halves."""
    words = re.findall(r"\s*\S+|\s+", text)
    half = len(text) // 2
    return words if len(words) > 1 or not half else [text[:half], text[half:]]


def fragments(text: str) -> list[str]:
    """A call's arguments as they are streamed: cut with no regard for the JSON."""
    step = max(3, len(text) // 16)
    return [text[at : at + step] for at in range(0, len(text), step)]


def tokens(characters: int) -> int:
    """An estimate, at four characters a token."""
    return characters // 4 + 1


def size(parts: Iterable[object]) -> int:
    """The characters of text, arguments and results in some parts."""
    names = ("text", "name", "arguments", "content", "query")
    return sum(len(str(getattr(part, name, ""))) for part in parts for name in names)
