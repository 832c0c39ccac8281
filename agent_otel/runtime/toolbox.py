"""An agent's tools, and how each model is offered them."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import SEARCH_TOOL, HostedResult, Message, ToolCall, ToolResult
from agent_otel.core.model import Model, ProviderTool, Search, Toolset, info_of
from agent_otel.tools.functions import tool as as_tool
from agent_otel.tools.search import ToolSearch
from agent_otel.tools.tool import Tool

ToolLike = Callable[..., Any] | Tool | ToolSearch | ProviderTool

Searcher = Literal["nobody", "hosted", "local", "appended"]
"""Who searches deferred tools. `appended` is `local` for a model that cannot defer definitions."""

_CHOICES = (None, "auto", "none", "required")


class Toolbox:
    def __init__(
        self, given: Iterable[ToolLike], tool_choice: str | None, off: Collection[str] = ()
    ) -> None:
        self._given, self._tool_choice = tuple(given), tool_choice
        self.search: ToolSearch | None = None
        self.by_name: dict[str, Tool] = {}
        self.deferred: dict[str, Tool] = {}
        self._hosted: list[ProviderTool] = []
        for entry in self._given:
            if isinstance(entry, ProviderTool):
                self._hosted.append(entry)
            elif not isinstance(entry, ToolSearch):
                self._add(as_tool(entry))
            elif self.search is None:
                self.search = entry
                # A tool that the model is forced to call must be in sight.
                self.deferred = {
                    t.name: t for t in map(self._add, entry.tools) if t.name != tool_choice
                }
            else:
                raise ConfigurationError("An agent takes one ToolSearch: put all the tools in it.")
        self._check_names()
        for name in off:
            del self.by_name[name]
            self.deferred.pop(name, None)
        self.optional = [tool for tool in self.by_name.values() if tool.enabled is not True]
        self._toolsets: dict[tuple[Searcher, str], Toolset] = {}
        self.without = functools.lru_cache(maxsize=64)(self._without)

    def _add(self, tool: Tool) -> Tool:
        if tool.name in self.by_name:
            raise ConfigurationError(
                f"Two tools are named {tool.name!r}: rename one with tool(fn, name=...)."
            )
        self.by_name[tool.name] = tool
        return tool

    def _check_names(self) -> None:
        choice = self._tool_choice
        if choice not in _CHOICES and choice not in self.by_name:
            raise ConfigurationError(
                f"tool_choice {choice!r} names no tool: use a tool's name, "
                "'required', 'auto' or 'none'."
            )
        if choice == "required" and not self._given:
            raise ConfigurationError("tool_choice is 'required', but the agent has no tools.")
        if self.deferred and SEARCH_TOOL in self.by_name:
            raise ConfigurationError(
                f"ToolSearch keeps the name {SEARCH_TOOL!r} for itself: "
                "rename yours with tool(fn, name=...)."
            )

    def __iter__(self) -> Iterator[ToolLike]:
        return iter(self._given)

    def choosing(self, tool_choice: str | None) -> Toolbox:
        return self if tool_choice == self._tool_choice else Toolbox(self._given, tool_choice)

    def _without(self, off: frozenset[str]) -> Toolbox:
        return Toolbox(self._given, self._tool_choice, off)

    def check(self, model: Model) -> None:
        """Refuse a model now, and not during the outage that first reaches it."""
        info = info_of(model)
        if self.search is not None and self.search.mode == "hosted" and not _hosts_search(model):
            raise ConfigurationError(
                f"ToolSearch cannot be hosted on {model.provider}:{model.model}: "
                f'{info.no_search_reason.rstrip(".")}. Use mode="auto" to search locally there.'
            )
        if (own := info.format) and not all(own in tool.definitions for tool in self._hosted):
            raise ConfigurationError(
                f"A ProviderTool has no definition for {model.provider}:{model.model}: "
                f"give it one with {own}=..., or {own}={{}} to go without it there."
            )

    def toolset(self, model: Model) -> Toolset:
        """What `model` is offered before anything is found. Shared, so it is encoded once."""
        info = info_of(model)
        searcher: Searcher = "nobody"
        if self.search is not None and self.deferred:
            if self.search.mode != "local" and _hosts_search(model):
                searcher = "hosted"
            else:
                searcher = "local" if info.defers_tools else "appended"
        if (key := (searcher, info.format)) not in self._toolsets:
            self._toolsets[key] = self._build(searcher, info.format)
        return self._toolsets[key]

    def _build(self, searcher: Searcher, format: str) -> Toolset:
        loaded = tuple(tool for name, tool in self.by_name.items() if name not in self.deferred)
        hosted = tuple(tool for tool in self._hosted if tool.definitions.get(format, True))
        if (given := self.search) is None or searcher == "nobody":
            return Toolset(loaded, hosted=hosted)
        if searcher == "appended":
            return Toolset((*loaded, given.tool), hosted=hosted)
        search = Search(searcher, given.strategy, given.provider_options, given.tool)
        return Toolset(loaded, self.deferred, search, hosted)


def _hosts_search(model: Model) -> bool:
    return bool(getattr(model, "supports_tool_search", False))


class FoundTools:
    """One run's toolsets. For a model that cannot defer tools, those found are appended."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._found: dict[str, Tool] = {}
        self._scanned: tuple[Message, ...] = ()
        self._grown: dict[Toolset, Toolset] = {}

    def toolset(self, model: Model, view: tuple[Message, ...]) -> Toolset:
        base, deferred = self._toolbox.toolset(model), self._toolbox.deferred
        if base.deferred or not deferred:
            return base
        seen = len(self._scanned) if view[: len(self._scanned)] == self._scanned else 0
        self._found |= {name: deferred[name] for name in found_in(view[seen:], deferred)}
        self._scanned = view
        offered = self._grown.get(base, base)
        if len(offered.loaded) < len(base.loaded) + len(self._found):
            loaded = (*base.loaded, *self._found.values())
            offered = self._grown[base] = Toolset(loaded, hosted=base.hosted)
        return offered


def found_in(messages: Iterable[Message], deferred: Collection[str]) -> list[str]:
    """The deferred tools that were found or called, in order."""
    named: list[str] = []
    for message in messages:
        for part in message.parts:
            if isinstance(part, (ToolResult, HostedResult)):
                named += part.tools_found or ()
            elif isinstance(part, ToolCall):
                named.append(part.name)
    return [name for name in dict.fromkeys(named) if name in deferred]


class Delegate:
    """The owner of an `as_tool()` tool's handler. The run keeps that sub-agent's journal."""

    def __init__(self, toolbox: Toolbox, handoff: bool) -> None:
        self.toolbox = toolbox
        self.handoff = handoff

    @property
    def may_pause(self) -> bool:
        return any(
            tool.needs_approval or ((inner := Delegate.of(tool)) and inner.may_pause)
            for tool in self.toolbox.by_name.values()
        )

    @staticmethod
    def of(tool: Tool | None) -> Delegate | None:
        owner = getattr(tool.handler, "__self__", None) if tool else None
        return owner if isinstance(owner, Delegate) else None
