"""Tools that a model must search for before it sees their definitions."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import attrs

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import SEARCH_TOOL
from agent_otel.tools.functions import tool
from agent_otel.tools.tool import Tool

if TYPE_CHECKING:
    from agent_otel.tools.ranking import Rank, Ranker

MAX_QUERY = 2000
"""Characters of a query that are read."""

# This text is part of every prompt's cached prefix, so it names no catalogue and never varies.
_DESCRIPTION = (
    "Search for more tools. You have others that are not listed yet: when no listed tool fits "
    "the task, search before you say that it cannot be done. The best matches become callable. "
    "Search for one capability at a time, and try other words if nothing fits."
)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "query": {
            "type": "string",
            "description": "A few keywords for the action and its object, or a tool's name.",
        }
    },
    "required": ["query"],
    "additionalProperties": False,
}
_NAME = re.compile(r"[a-zA-Z0-9_-]+")


def _as_tools(tools: Iterable[Callable[..., Any]]) -> tuple[Tool, ...]:
    if isinstance(tools, (str, Mapping)) or not isinstance(tools, Iterable):
        raise ConfigurationError("ToolSearch takes a list of tools, as in ToolSearch([refund]).")
    made: dict[str, Tool] = {}
    for item in tools:
        if isinstance(item, ToolSearch):
            raise ConfigurationError("A ToolSearch cannot hold another: put all the tools in one.")
        found = tool(item)
        if found.name in made or found.name == SEARCH_TOOL:
            raise ConfigurationError(
                f"Two tools are named {found.name!r}"
                f"{' (one is the search itself)' if found.name == SEARCH_TOOL else ''}: "
                "rename one with tool(fn, name=...)."
            )
        made[found.name] = found
    return tuple(made.values())


def _as_options(options: Mapping[str, Mapping[str, Any]] | None) -> Mapping[str, Mapping[str, Any]]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(
        key in ("openai", "anthropic") and isinstance(fields, Mapping)
        for key, fields in options.items()
    ):
        raise ConfigurationError(
            "provider_options maps 'openai' or 'anthropic' to fields for its search entry, as in "
            "{'anthropic': {'cache_control': {'type': 'ephemeral'}}}."
        )
    copy: codec.Json = codec.to_builtins(options)
    return copy


class _Index:
    """A catalogue's ranking, built by the first search that needs it."""

    def __init__(self, tools: tuple[Tool, ...], ranker: Ranker | None) -> None:
        self._tools, self._ranker = tools, ranker
        self._lock = threading.Lock()
        self._rank: Rank | None = None
        self._by_name: dict[str, Tool] = {}

    def search(self, query: str, limit: int = 5) -> list[Tool]:
        if not isinstance(query, str) or not isinstance(limit, int) or limit < 0:
            raise ConfigurationError("search() takes a string, and a limit of 0 or more.")
        query = codec.clean(query[:MAX_QUERY]).strip()
        if not (query and limit and self._tools):
            return []
        ranked = list(itertools.islice(self._built()(query, limit), limit))
        if not all(isinstance(t, Tool) and self._by_name.get(t.name) is t for t in ranked):
            raise ConfigurationError("A ranker must return Tools from the list that it indexed.")
        # In a sentence, "search" is a word even if a tool has that name; "find_order" is not.
        words = _NAME.findall(query)
        names = [w for w in words if w == query or "_" in w or not w[1:].islower()]
        named = [self._by_name[name] for name in names if name in self._by_name]
        return list(dict.fromkeys(named + ranked))[:limit]

    def _built(self) -> Rank:
        with self._lock:
            if self._rank is None:
                from agent_otel.tools.ranking import lexical_rank

                self._by_name = {found.name: found for found in self._tools}
                index = lexical_rank if self._ranker is None else self._ranker.index
                self._rank = index(self._tools)
            return self._rank


@attrs.frozen(eq=False)
class ToolSearch:
    """Defers `tools`: a model sees only the definitions that it searches for.

    `mode` says who searches: the provider (`hosted`), this library (`local`), or the provider
    where it can (`auto`). `strategy` is for Anthropic's hosted search, `ranker` for local search.
    `provider_options` are extra fields for a provider's search entry.
    """

    tools: tuple[Tool, ...] = attrs.field(converter=_as_tools, repr=lambda t: f"<{len(t)} tools>")
    strategy: Literal["regex", "bm25"] = "regex"
    mode: Literal["hosted", "local", "auto"] = attrs.field(default="hosted", kw_only=True)
    provider_options: Mapping[str, Mapping[str, Any]] = attrs.field(
        default=None, converter=_as_options, kw_only=True
    )
    ranker: Ranker | None = attrs.field(default=None, kw_only=True)
    tool: Tool = attrs.field(init=False, repr=False)
    _index: _Index = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.strategy not in ("regex", "bm25"):
            raise ConfigurationError(f"Unknown strategy {self.strategy!r}: use 'regex' or 'bm25'.")
        if self.mode not in ("hosted", "local", "auto"):
            raise ConfigurationError(
                f"Unknown mode {self.mode!r}: use 'hosted', 'local' or 'auto'."
            )
        if self.ranker is not None and (
            isinstance(self.ranker, (type, str)) or not hasattr(self.ranker, "index")
        ):
            raise ConfigurationError(
                "A ranker is an object with an index(tools) method, such as HybridRanker()."
            )
        index = _Index(self.tools, self.ranker)
        definition = Tool(
            SEARCH_TOOL,
            _DESCRIPTION,
            _PARAMETERS,
            lambda query: [found.name for found in index.search(query)],
        )
        object.__setattr__(self, "_index", index)
        object.__setattr__(self, "tool", definition)

    def search(self, query: str, limit: int = 5) -> list[Tool]:
        """The tools that a local search finds, best first. A tool's exact name comes first."""
        return self._index.search(query, limit)
