"""`Agent`: a model, or a chain of them, with instructions and tools."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, get_args

import attrs

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Message, Part, Prompt, Role, legal_name
from agent_otel.core.model import Model, Settings
from agent_otel.core.results import RunResult
from agent_otel.providers.registry import resolve
from agent_otel.runtime.answers import as_validator
from agent_otel.runtime.budget import Budget
from agent_otel.runtime.concurrency import bridge
from agent_otel.runtime.config import AgentConfig, Compaction, Instructions
from agent_otel.runtime.context import check_options, check_switch, checked_name
from agent_otel.runtime.failover import Failover
from agent_otel.runtime.middleware import Middleware, overridden
from agent_otel.runtime.run import RunConfig
from agent_otel.runtime.session import AgentRunOptions, execute
from agent_otel.runtime.streams import RunStream, SyncRunStream
from agent_otel.runtime.sub_agents import SubAgent
from agent_otel.runtime.toolbox import Toolbox, ToolLike
from agent_otel.runtime.watch.listeners import Listener, checked
from agent_otel.runtime.watch.watcher import Audience, Privacy
from agent_otel.schema.output import OutputSchema
from agent_otel.tools.functions import tool
from agent_otel.tools.tool import Tool

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from agent_otel.runtime.journal import ConversationStore
    from agent_otel.telemetry.redaction import Redact

Output = TypeVar("Output", default=str, covariant=True)

_ROLES, _PARTS = get_args(Role), frozenset(get_args(Part))
_KINDS: dict[str, tuple[Any, str]] = {
    "description": (str | None, "a str"),
    "version": (str | None, "a str"),
    "tool_choice": (str | None, "a str"),
    "instructions": ((str, Callable, type(None)), "a str or a function of the RunContext"),
    "validate": ((Callable, type(None)), "a Callable"),
    "redact": ((Callable, type(None)), "a Callable"),
    "settings": (Settings | None, "a Settings"),
    "failover": (Failover | None, "a Failover"),
    "budget": (Budget | None, "a Budget"),
    "compaction": (Compaction | bool | None, "a Compaction or False"),
    "tools": (Iterable, "a list"),
    "listeners": (Iterable, "a list"),
    "middleware": (Iterable, "a list"),
}


@attrs.frozen(init=False, repr=False, eq=False)
class Agent(Generic[Output]):
    """Immutable: one instance serves any number of tasks, threads and event loops.

    `model` is `"provider:model"`, a model object, or a list of them to fail over along.
    """

    _config: AgentConfig
    _arguments: Mapping[str, Any]

    def __init__(
        self,
        model: str | Model | Sequence[str | Model],
        *,
        name: str,
        instructions: Instructions | None = None,
        description: str | None = None,
        version: str | None = None,
        tools: Iterable[ToolLike] = (),
        max_steps: int | None = None,
        tool_choice: str | None = None,
        output_type: type[Output] | None = None,
        validate: Callable[..., Any] | None = None,
        settings: Settings | None = None,
        retries: int = 2,
        failover: Failover | None = None,
        budget: Budget | None = None,
        compaction: Compaction | bool | None = None,
        listeners: Iterable[Listener] = (),
        middleware: Iterable[Middleware] = (),
        conversation_store: ConversationStore | None = None,
        capture_content: bool | None = None,
        redact: Redact | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        arguments = dict(locals())
        del arguments["self"]
        _check_arguments(arguments)
        models = _chain(model)
        toolbox = tools if isinstance(tools, Toolbox) else Toolbox(tools, tool_choice)
        toolbox = toolbox.choosing(tool_choice)
        for each in models:
            toolbox.check(each)
        middleware, listeners = tuple(middleware), checked(listeners)
        if not all(isinstance(layer, Middleware) for layer in middleware):
            raise ConfigurationError("middleware takes a list of Middleware objects.")
        if compaction is None or compaction is True:
            compaction = Compaction()
        output = None if output_type in (None, str) else OutputSchema(output_type)
        run = RunConfig(
            name=checked_name(name),
            description=description,
            version=version,
            only_model=models[0].model if len(models) == 1 else None,
            output=output,
            validated=validate is not None,
            budget=budget,
            audience=Audience(
                listeners=listeners, tracer_provider=tracer_provider, meter_provider=meter_provider
            ),
            privacy=Privacy(capture_content, redact),
        )
        summarizer = compaction.summarizer if compaction else None
        config = AgentConfig(
            run=run,
            models=models,
            instructions=instructions,
            toolbox=toolbox,
            max_steps=_step_budget(max_steps, len(toolbox.by_name)),
            tool_choice=tool_choice,
            validate=validate and as_validator(validate),
            settings=settings or Settings(),
            retries=retries,
            failover=failover or Failover(),
            guards=overridden(middleware, "around_run"),
            model_layers=overridden(middleware, "around_model"),
            store=conversation_store,
            compaction=compaction or None,
            summarizer=_chain(summarizer)[0] if summarizer else None,
        )
        # What is already built is given to a copy, which then shares its encoded tools.
        arguments |= {"model": models, "tools": toolbox}
        arguments |= {"middleware": middleware, "listeners": listeners}
        self.__attrs_init__(config, arguments)

    def __repr__(self) -> str:
        return f"Agent({list(self._config.models)!r}, name={self.name!r})"

    @property
    def name(self) -> str:
        return self._config.run.name

    @property
    def max_steps(self) -> int:
        return self._config.max_steps

    def replace(self, **arguments: Any) -> Agent[Any]:
        """A copy with other constructor arguments. It is cheap enough for each request."""
        return Agent(**{**self._arguments, **arguments})

    async def run(
        self, prompt: Prompt | None = None, **options: Unpack[AgentRunOptions]
    ) -> RunResult[Output]:
        """Run to the end."""
        self._check(prompt, options)
        return await execute(self._config, prompt, options)

    def run_sync(
        self, prompt: Prompt | None = None, **options: Unpack[AgentRunOptions]
    ) -> RunResult[Output]:
        """`run` for sync code. It works inside a tool, and inside a running loop too."""
        return bridge.run_sync(functools.partial(self.run, prompt, **options))

    def stream(
        self,
        prompt: Prompt | None = None,
        *,
        sub_agents: bool = False,
        **options: Unpack[AgentRunOptions],
    ) -> RunStream[Output]:
        """`run`, as events: use it in `async with`, then read `.result`.

        With `sub_agents`, their deltas come too, under their own `invocation_id`.
        """
        self._check(prompt, options)
        return RunStream(functools.partial(execute, self._config, prompt, options), sub_agents)

    def stream_sync(
        self,
        prompt: Prompt | None = None,
        *,
        sub_agents: bool = False,
        **options: Unpack[AgentRunOptions],
    ) -> SyncRunStream[Output]:
        """`stream` for sync code: use it in `with`."""
        self._check(prompt, options)
        return SyncRunStream(functools.partial(execute, self._config, prompt, options), sub_agents)

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = None,
        handoff: bool = False,
    ) -> Tool:
        """This agent as a tool with one argument, `prompt`. It gets its caller's `deps`.

        With `handoff` it gets the conversation so far, and its answer ends its caller's run.
        """
        sub_agent = SubAgent(self._config, handoff)
        default = f"Hand the conversation over to {self.name}." if handoff else f"Ask {self.name}."
        return tool(
            sub_agent.take_over if handoff else sub_agent.ask,
            name=name or legal_name(self.name),
            description=description or self._config.run.description or default,
            timeout=timeout,
            ends_run=handoff,
        )

    def _check(self, prompt: Prompt | None, options: AgentRunOptions) -> None:
        """Refuse bad arguments before a run starts."""
        check_options(options, AgentRunOptions.__optional_keys__)
        if prompt is not None and not isinstance(prompt, str):
            Message.user(prompt)
        has_store = self._config.store is not None
        if history := tuple(options.get("history") or ()):
            options["history"] = history
            if has_store:
                raise ConfigurationError(
                    "This agent's conversation_store keeps its history: "
                    "pass conversation_id=, not history=."
                )
            if not all(map(_is_message, history)):
                raise ConfigurationError(
                    "history takes Messages: use result.messages, load_messages(text), or "
                    "Message.user(...) and Message.assistant(...). "
                    "A system prompt is instructions=."
                )
        if has_store and options.get("conversation_id") == "":
            raise ConfigurationError(
                "conversation_id is empty, so all who lack an id would share one history: "
                "give an id, or None to store nothing."
            )


def _spell_out_options(*methods: Any) -> None:
    """Show `**options` keyword by keyword, for `help()` and `inspect.signature`."""
    optional = "conversation_id invocation_id attributes deps decisions origin capture_content"
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in {"history": (), **dict.fromkeys(optional.split())}.items()
    ]
    for method in methods:
        signature = inspect.signature(method)
        agent, prompt, *own, _ = signature.parameters.values()
        method.__signature__ = signature.replace(parameters=[agent, prompt, *keywords, *own])


_spell_out_options(Agent.run, Agent.run_sync, Agent.stream, Agent.stream_sync)


def _check_arguments(arguments: Mapping[str, Any]) -> None:
    for name, (kind, expected) in _KINDS.items():
        if not isinstance(value := arguments[name], kind):
            raise ConfigurationError(f"{name} takes {expected}, not {type(value).__name__}.")
    if (store := arguments["conversation_store"]) is not None and not hasattr(store, "open"):
        raise ConfigurationError(
            "conversation_store takes a store, such as agent_otel.sql.SQLStore(url), "
            f"not {type(store).__name__}."
        )
    if not isinstance(retries := arguments["retries"], int) or retries < 0:
        raise ConfigurationError(f"retries is a whole number from 0, not {retries!r}.")
    check_switch(arguments["capture_content"])


def _is_message(message: object) -> bool:
    return (
        type(message) is Message
        and message.role in _ROLES
        and _PARTS.issuperset(map(type, message.parts))
    )


def _chain(given: str | Model | Sequence[str | Model]) -> tuple[Model, ...]:
    entries = given if isinstance(given, (list, tuple)) else [given]
    models: Any = tuple(resolve(entry) if isinstance(entry, str) else entry for entry in entries)
    if not models:
        raise ConfigurationError("An agent needs a model, such as 'openai:gpt-5.4'.")
    for model in models:
        if not all(hasattr(model, name) for name in ("provider", "model", "complete")):
            raise ConfigurationError(
                f"A {type(model).__name__} is no model: give 'provider:model', "
                "or an object with provider, model and complete()."
            )
    return tuple(models)


def _step_budget(max_steps: int | None, tools: int) -> int:
    if max_steps is None:
        return min(25, max(5, math.ceil(1.5 * tools)))
    if not isinstance(max_steps, int) or max_steps < (2 if tools else 1):
        raise ConfigurationError(
            f"max_steps={max_steps!r} cannot work: give a whole number, "
            "with a step for the answer and one more for tools."
        )
    return max_steps
