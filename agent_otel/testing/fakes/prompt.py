"""A request as the model reads it: how many tokens it has, and how many of them were cached."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from agent_otel.testing.fakes.models import Traits
from agent_otel.testing.script import tokens

_MARKS = ("cache_control", "prompt_cache_breakpoint")
_IMAGE_TOKENS = 1500
_LOOK_BACK = 20
"""How many blocks before a mark are searched for a stored prefix."""
_PREFIX_STEP = 128
"""A cache that needs no marks reports its reads in whole steps of tokens."""


@attrs.frozen
class Block:
    """A tool, a message or a part of one."""

    content: Any
    marked: bool = False
    joins_previous: bool = False
    """Whether the look-back counts it and the block before it as one."""


@attrs.frozen
class Level:
    """The tools, instructions or messages. Other `settings` lose the cache from here on."""

    blocks: Sequence[Block]
    settings: Any = None


@attrs.frozen
class Prefix:
    """The prompt up to the end of one block."""

    digest: bytes
    tokens: int
    position: int
    marked: bool


def unmarked(value: Any) -> Any:
    """A copy without cache marks, which may move without changing the prompt."""
    text = json.dumps(value)  # The parser goes far deeper than Python's recursion does.
    return json.loads(text, object_hook=lambda item: {k: item[k] for k in item if k not in _MARKS})


def block(content: Any, joins_previous: bool = False) -> Block:
    plain = unmarked(content)
    return Block(plain, plain != content, joins_previous)


def mark_last(blocks: list[Block]) -> None:
    blocks[-1] = attrs.evolve(blocks[-1], marked=True)


def prefixes(levels: Iterable[Level], images: Callable[[Any], list[str]]) -> list[Prefix]:
    """`images` finds the base64 of a block's images, whose tokens do not go by their size."""
    found: list[Prefix] = []
    digest, count, position = hashlib.sha256(), 0, 0
    for level in levels:
        digest.update(json.dumps(level.settings, sort_keys=True).encode())
        for item in level.blocks:
            text = json.dumps(item.content, ensure_ascii=False, separators=(",", ":"))
            digest.update(text.encode(errors="surrogatepass"))
            pictures = images(item.content)
            count += tokens(len(text) - sum(map(len, pictures))) + _IMAGE_TOKENS * len(pictures)
            position += not item.joins_previous
            found.append(Prefix(digest.digest(), count, position, item.marked))
    return found


class PromptCache:
    """The prefixes that earlier requests stored. They never expire."""

    def __init__(self) -> None:
        self._stored: set[bytes] = set()
        self._lock = threading.Lock()

    def use(self, prompt: Sequence[Prefix], traits: Traits) -> tuple[int, int]:
        """Read and then write, and give the tokens that are billed as read and as written."""
        long_enough = [prefix for prefix in prompt if prefix.tokens >= traits.cache_minimum]
        marks = [prefix for prefix in long_enough if prefix.marked or traits.cache == "prefix"]
        reach = _LOOK_BACK if traits.cache == "marks" else len(prompt)
        with self._lock:
            hits = (
                prefix.tokens
                for prefix in reversed(long_enough)
                if prefix.digest in self._stored
                and any(
                    prefix.tokens <= mark.tokens and mark.position - prefix.position < reach
                    for mark in marks
                )
            )
            read = next(hits, 0)
            self._stored.update(mark.digest for mark in marks)
        if traits.cache == "prefix":
            return read - read % _PREFIX_STEP, 0
        return read, marks[-1].tokens - read if marks else 0
