"""Asks for a provider's prompt cache: where the marks go, and the key.

A cache stores a prompt up to each mark, and from each mark looks some way back for a stored one.
So a mark at the end serves the run's next step, and those after the instructions and the tools
serve the next run.
"""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from agent_otel.core.codec import Json
from agent_otel.core.model import ModelRequest

MARK: Json = {"type": "ephemeral"}
BREAKPOINT: Json = {"prompt_cache_breakpoint": {"mode": "explicit"}}
SHORTEST_PREFIX_BYTES = 2_000
"""About 500 tokens. No model caches less."""

_MOST_MARKS = 4
_LOOK_BACK_BLOCKS = 18  # Claude's is 20, counted from the mark.
_MARK_FIELDS = ("cache_control", "cachePoint")


@attrs.frozen
class Marks:
    """What to mark beside the tools. `end` and `last_end` are places among the history's items."""

    instructions: bool
    end: int | None
    last_end: int | None

    @property
    def items(self) -> list[int]:
        return [at for at in (self.last_end, self.end) if at is not None]


def place(items: list[Json], answered: int, taken: int) -> Marks:
    """`answered` items were in the model's last request, and `taken` marks are placed already."""
    room = _MOST_MARKS - taken
    end = len(items) - 1
    while end >= 0 and items[end]["role"] == "assistant":  # A paused turn must go back unchanged.
        end -= 1
    # After many parallel calls, the last request's end is too far back to be found from this one's.
    is_far = 0 < answered <= end and sum(map(_blocks, items[answered:])) >= _LOOK_BACK_BLOCKS
    return Marks(
        end=end if room > 0 and end >= 0 else None,
        instructions=room > 1,
        last_end=answered - 1 if room > 2 and is_far else None,
    )


def _blocks(item: Json) -> int:
    content = item["content"]
    return (len(content) if isinstance(content, list) else 1) + len(item.get("tool_calls", ()))


def is_marked(block: Mapping[str, Any]) -> bool:
    return any(map(block.get, _MARK_FIELDS))


def count_marks(value: Any) -> int:
    """The marks in a user's options."""
    if isinstance(value, Mapping):
        return is_marked(value) + count_marks([*value.values()])
    return sum(map(count_marks, value)) if isinstance(value, (list, tuple)) else 0


def with_mark(item: Json, mark: Json) -> Json:
    """A copy of a message, with `cache_control` on its last block."""
    content = item["content"]
    *before, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**item, "content": [*before, {**last, "cache_control": mark}]}


def with_last_marked(tools: Iterable[Json], mark: Json) -> list[Json]:
    """A copy of a tool list, with `cache_control` on the last tool that is not deferred."""
    marked = list(tools)
    last = max(at for at, tool in enumerate(marked) if not tool.get("defer_loading"))
    marked[last] = {**marked[last], "cache_control": mark}
    return marked


def key(request: ModelRequest) -> str:
    """Sends requests whose prompts start alike to the machine that has that start cached."""
    if tools := request.tools.loaded:
        return _digest(tools[0].name, tools[0].description)
    return _digest((request.instructions or "")[:1000])


@functools.lru_cache(maxsize=256)
def _digest(*texts: str) -> str:
    return hashlib.sha256("".join(texts).encode(errors="replace")).hexdigest()[:32]
