"""`RunContext`: a run's identity, and the way to its spans and events."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from agent_otel.core import events
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Prompt
from agent_otel.core.model import ModelInfo, Price
from agent_otel.core.records import ModelAnswered
from agent_otel.runtime.budget import Budget
from agent_otel.runtime.model_call import check_price
from agent_otel.runtime.own_call import OwnCall
from agent_otel.runtime.run import Run, RunConfig, RunningCall, RunOptions, current
from agent_otel.runtime.watch.chat import Target
from agent_otel.runtime.watch.listeners import Listener, checked
from agent_otel.runtime.watch.spans import StepSpan
from agent_otel.runtime.watch.watcher import Audience, Privacy
from agent_otel.telemetry.redaction import Redact
from agent_otel.telemetry.spans import label
from agent_otel.tools.callables import Injected
from agent_otel.tools.tool import Tool

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


class RunContext[Deps = Any](Injected):
    """A run, as seen from one place in it. A tool gets it by annotating a parameter."""

    __slots__ = ("_run", "_tool")

    def __init__(self, run: Run, tool: RunningCall | None = None) -> None:
        self._run = run
        self._tool = tool

    def __repr__(self) -> str:
        return f"RunContext({self.agent_name!r}, invocation_id={self.invocation_id!r})"

    @staticmethod
    def current() -> RunContext[Any] | None:
        """The innermost run around this code, if there is one."""
        now = current.get()
        return RunContext(now.run, now.call) if now and now.run else None

    @staticmethod
    @contextlib.contextmanager
    def start(
        name: str,
        prompt: Prompt | None = None,
        *,
        budget: Budget | None = None,
        listeners: Iterable[Listener] = (),
        redact: Redact | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        **options: Unpack[RunOptions],
    ) -> Iterator[RunContext[Any]]:
        """Trace a loop of your own as a run."""
        check_options(options, RunOptions.__optional_keys__)
        audience = Audience(
            listeners=checked(listeners),
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
        )
        config = RunConfig(
            name=checked_name(name), budget=budget, audience=audience, privacy=Privacy(None, redact)
        )
        with Run(config, prompt, options) as run:
            if run.parent_call:
                run.parent_call.note_agent_soon()
            yield RunContext(run)

    def step(self, *, final: bool = False) -> StepSpan:
        """One turn of the loop. Steps are numbered from 0."""
        return StepSpan(self._run.watcher, final)

    @contextlib.contextmanager
    def chat(
        self,
        provider: str,
        model: str,
        *,
        messages: object = (),
        instructions: object = None,
        price: Price | None = None,
    ) -> Iterator[OwnCall]:
        """One model call. Call `record` on it with the answer.

        `messages` and `instructions` are as you give them to the vendor's SDK, or are our own.
        """
        run, target = self._run, Target(label(provider), label(model), ModelInfo(price=price))
        check_price(run, target)
        with OwnCall(run, target, OwnCall.sdks.read_request(messages, instructions)) as call:
            yield call
            if call.response is None:
                call.record()
        assert call.response
        answered = ModelAnswered(call.response, target.provider, target.model, prefix=call.prefix)
        run.journal.add(call.response.message, answered)
        run.ledger.check()

    def tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, call_id: str | None = None
    ) -> RunningCall:
        """One tool call. Call `record` on it with the result."""
        try:
            described = Tool(name, "", {"type": "object"}, _run_by_the_caller)
        except ConfigurationError:  # No provider accepts such a name, so the model made it up.
            described = None
        return RunningCall(self._run, name, arguments or {}, described, call_id)

    @property
    def agent_name(self) -> str:
        return self._run.config.name

    @property
    def invocation_id(self) -> str:
        return self._run.id

    @property
    def conversation_id(self) -> str | None:
        return self._run.conversation_id

    @property
    def tool_invocation_id(self) -> str | None:
        """Our id for the tool call that is running."""
        tool = self._call
        return tool.id if tool else None

    @property
    def tool_call_id(self) -> str | None:
        """The provider's id for that call."""
        tool = self._call
        return tool.call_id if tool else None

    @property
    def parent_invocation_id(self) -> str | None:
        return self._run.parent.id if self._run.parent else None

    @property
    def parent_tool_invocation_id(self) -> str | None:
        return self._run.parent_call.id if self._run.parent_call else None

    @property
    def deps(self) -> Deps:
        """What the caller passed as `deps=`."""
        deps: Deps = self._run.deps
        return deps

    @property
    def cancelled(self) -> bool:
        """Nobody waits for this work any more. A long sync tool should check it and stop."""
        if (call := self._call) and call.cancelled:
            return True
        return any(
            run.cancelled or (run.parent_call and run.parent_call.cancelled)
            for run in self._run.with_ancestors()
        )

    @property
    def idempotency_key(self) -> str | None:
        """For the services that a tool calls. It stays the same when its call is tried again."""
        call = self._call
        return call.key if call else None

    def progress(self, data: Any) -> None:
        """From a tool, sync or async: send a `ToolProgress` to streams and listeners."""
        if (call := self._call) is None:
            raise ConfigurationError("progress() reports on a tool call: call it inside a tool.")
        if not call.ended:
            self._run.watcher.emit(events.ToolProgress(self._run.id, call.id, data))

    def origin(self) -> dict[str, str]:
        """Strings to send through a queue, for `origin=` on a run that links back to here."""
        return (self._call or self._run).origin()

    @property
    def _call(self) -> RunningCall | None:
        if self._tool is None and (now := current.get()) and now.run is self._run:
            return now.call
        return self._tool


def _run_by_the_caller(**arguments: Any) -> None:
    raise ConfigurationError("This Tool only describes a call that a hand-written loop made.")


def checked_name(name: str) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise ConfigurationError(f"An agent's name is one line of text, not {name!r}.")
    return name


def check_options(options: Mapping[str, Any], known: frozenset[str]) -> None:
    for option in options.keys() - known:
        raise TypeError(f"Unexpected keyword argument {option!r}: use any of {sorted(known)}.")
    check_switch(options.get("capture_content"))
    for option in ("attributes", "origin", "decisions"):
        if (value := options.get(option)) is not None and not isinstance(value, Mapping):
            raise ConfigurationError(f"{option} must be a dict, not {type(value).__name__}.")


def check_switch(capture_content: object) -> None:
    # The string "false", read from a setting, would turn capture on.
    if capture_content is not None and not isinstance(capture_content, bool):
        raise ConfigurationError(
            f"capture_content is True, False or None, not {capture_content!r}."
        )
