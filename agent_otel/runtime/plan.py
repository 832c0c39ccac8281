"""What each step may use. The request and the calls that answer it read the same plan."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import SEARCH_TOOL, ToolCall
from agent_otel.core.model import Deltas, Model, ModelRequest, Settings, Toolset
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.run import Run
from agent_otel.runtime.toolbox import FoundTools, Toolbox
from agent_otel.tools.search import ToolSearch
from agent_otel.tools.tool import Tool


class Offer(msgspec.Struct, frozen=True):
    """The tools that an answer's calls may run."""

    tools: Mapping[str, Tool]
    deferred: Mapping[str, Tool]
    search: ToolSearch | None
    """Set when the model may call the library's search."""

    def is_search(self, call: ToolCall) -> bool:
        return call.name == SEARCH_TOOL and self.search is not None


class Planner:
    """Makes one run's requests from its state."""

    def __init__(
        self, config: AgentConfig, run: Run, toolbox: Toolbox, instructions: str | None
    ) -> None:
        self._config = config
        self._run = run
        self.toolbox = toolbox
        self.instructions = instructions
        self.everything = Offer(
            toolbox.by_name, toolbox.deferred, toolbox.search if toolbox.deferred else None
        )
        self._found = FoundTools(toolbox)
        self._last_model: Model | None = None
        self._planned: set[Toolset] = set()
        self._cache: dict[object, Any] = {}
        self.settings = config.settings
        if self.settings.prompt_caching is None:
            sent_again = bool(toolbox.by_name or run.journal.is_kept or run.state.task)
            self.settings = _with_caching(self.settings, sent_again)
        run.watcher.instructions, run.watcher.tool_names = instructions, toolbox.by_name

    @classmethod
    async def for_run(cls, config: AgentConfig, run: Run) -> Planner:
        """Ask the agent's functions what this run's instructions and tools are."""
        toolbox, instructions = config.toolbox, config.instructions
        if callable(instructions):
            instructions = await settled(instructions(RunContext(run)))
            if not (instructions is None or isinstance(instructions, str)):
                raise ConfigurationError(
                    f"The instructions function returned {type(instructions).__name__}: "
                    "return a string or None."
                )
        off = []
        verdicts: dict[int, Any] = {}  # Many tools may share one predicate, which is asked once.
        for tool in toolbox.optional:
            if (key := id(enabled := tool.enabled)) not in verdicts:
                verdicts[key] = callable(enabled) and await settled(enabled(RunContext(run)))
            if not verdicts[key]:
                off.append(tool.name)
        return cls(config, run, toolbox.without(frozenset(off)) if off else toolbox, instructions)

    @property
    def is_last_step(self) -> bool:
        return self._run.journal.state.run.steps_used >= self._config.max_steps - 1

    def tools(self, model: Model) -> Toolset:
        if model is not self._last_model or self.toolbox.deferred:
            self._last_model = model
            self._tools = self._found.toolset(model, self._run.state.view())
            self._planned.add(self._tools)
        return self._tools

    def request(self, model: Model, deltas: Deltas | None) -> ModelRequest:
        tools = self.tools(model)
        return ModelRequest(
            self._run.journal.state.view(),
            self.instructions,
            tools,
            self._tool_choice() if tools.loaded or tools.deferred or tools.hosted else None,
            self.settings,
            self._config.run.output,
            deltas,
            self._cache,
        )

    def offer(self, sent: Toolset) -> Offer:
        """What a request offered. If middleware changed its tools, exactly those may run."""
        if sent in self._planned:
            return self.everything
        tools = {t.name: t for t in (*sent.loaded, *sent.deferred.values()) if isinstance(t, Tool)}
        search, deferred = self.everything.search, self.everything.deferred
        if sent.search:
            return Offer(tools, {n: t for n, t in tools.items() if n in sent.deferred}, search)
        if search and tools.get(SEARCH_TOOL) is search.tool:
            del tools[SEARCH_TOOL]
            return Offer(tools, deferred, search)
        return Offer(tools, {}, None)

    def _tool_choice(self) -> str | None:
        choice, tools = self._config.tool_choice, self.toolbox.by_name
        if choice == "none" or (tools and self.is_last_step):
            return "none"
        if choice is None:
            return None
        called = self._run.state.run.called
        if choice == "required":
            met = called - {SEARCH_TOOL} if self.everything.search else called
            return None if met else choice
        return choice if choice in tools and choice not in called else None


@functools.lru_cache(maxsize=256)
def _with_caching(settings: Settings, on: bool) -> Settings:
    return attrs.evolve(settings, prompt_caching=on)


async def settled(value: Any) -> Any:
    """What a user's function gave, whether it is sync or async."""
    return await value if inspect.isawaitable(value) else value
