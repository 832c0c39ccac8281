"""A run and a tool call as they execute: who they are, and what they inherit."""

import asyncio
import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, Self, TypedDict

import attrs
import msgspec

from agent_otel.core import codec, events
from agent_otel.core.errors import AgentError
from agent_otel.core.messages import Message, Prompt
from agent_otel.core.model import ToolDefinition
from agent_otel.core.results import RunResult, StopReason
from agent_otel.runtime.budget import Budget, Ledger
from agent_otel.runtime.concurrency.channel import Channel
from agent_otel.runtime.consumer import CallerSide, Consumer
from agent_otel.runtime.journal import Journal
from agent_otel.runtime.state import State
from agent_otel.runtime.watch.spans import ToolSpan
from agent_otel.runtime.watch.watcher import Audience, Privacy, Watcher
from agent_otel.schema.output import OutputSchema
from agent_otel.telemetry import attributes as names, spans
from agent_otel.telemetry.setup import inherit


class RunOptions(TypedDict, total=False):
    conversation_id: str | None
    invocation_id: str | None
    attributes: Mapping[str, Any] | None
    deps: Any
    origin: Mapping[str, str] | None
    capture_content: bool | None


@attrs.frozen(kw_only=True)
class RunConfig:
    """What all runs of one agent, or of one hand-written loop, have in common."""

    name: str
    budget: Budget | None = None
    audience: Audience
    privacy: Privacy
    description: str | None = None
    version: str | None = None
    only_model: str | None = None
    output: OutputSchema | None = None
    validated: bool = False

    @functools.cached_property
    def span_attributes(self) -> codec.Json:
        known = {
            names.OPERATION: "invoke_agent",
            names.AGENT_DESCRIPTION: self.description,
            names.AGENT_VERSION: self.version,
            names.REQUEST_MODEL: self.only_model,
            names.OUTPUT_TYPE: "json" if self.output else None,
        }
        return {name: spans.label(value) for name, value in known.items() if value}


class Place(msgspec.Struct):
    """Where code stands: in a run, and perhaps in one of its tool calls."""

    run: Run | None
    """None once it has ended. A pooled connection keeps the context that opened it, for ever."""
    call: RunningCall | None
    privacy: Privacy


current: ContextVar[Place | None] = ContextVar("agent_otel", default=None)


_ITS_TEXT = object()


def new_id() -> str:
    return os.urandom(16).hex()


def _new_ids() -> list[str]:
    """Many for one system call, which is slow and lets other threads in."""
    return os.urandom(256).hex(" ", 16).split()


class Run:
    """Entering it starts the run; leaving it sends exactly one terminal event."""

    def __init__(
        self,
        config: RunConfig,
        prompt: Prompt | None,
        options: RunOptions,
        history: tuple[Message, ...] = (),
        channel: Channel | None = None,
        delegated: bool = False,
    ) -> None:
        inherit()  # Before the clock starts.
        self.config = config
        self.prompt = prompt
        self.channel = channel
        self.ids = itertools.chain.from_iterable(iter(_new_ids, None))
        self.id = str(options.get("invocation_id") or next(self.ids))
        self.is_named = bool(options.get("invocation_id"))
        self.deps: Any = options.get("deps")
        self.cancelled = False
        self.result: RunResult[Any] | None = None

        self._outer = outer = current.get()
        self._origin = options.get("origin")
        if self._origin is None and outer and outer.call and outer.call.ended:
            self._origin = outer.call.origin()
        inside = outer if self._origin is None else None
        self.parent: Run | None = inside.run if inside else None
        self.parent_call: RunningCall | None = inside.call if inside else None

        parent, privacy, audience = self.parent, config.privacy, config.audience
        if (capture := options.get("capture_content")) is not None:
            privacy = Privacy(capture, privacy.redact)
        if channel or options.get("attributes"):
            channels = (channel,) if channel else ()
            audience = msgspec.structs.replace(
                audience, channels=channels, attributes=options.get("attributes")
            )
        self.conversation_id: str | None = options.get("conversation_id")
        if parent:
            privacy, audience = privacy.within(parent.privacy), audience.within(parent.audience)
            self.conversation_id = self.conversation_id or parent.conversation_id
        elif outer:  # It is no sub-agent, yet it may hold that run's secrets: only limits pass on.
            off = False if outer.privacy.capture is False else None
            privacy = privacy.within(Privacy(off, outer.privacy.redact))
        self.privacy: Privacy = privacy
        self.audience: Audience = audience
        self.ledger: Ledger = Ledger(config.budget, parent.ledger if parent else None)
        self.journal = Journal(history, self.ledger.total)
        self.watcher = Watcher(config.name, self.id, self.conversation_id, audience, privacy)
        caller = None
        if call := self.parent_call:
            caller = CallerSide(call.run.consumer if delegated else None, call.handoff)
        self.consumer: Consumer = Consumer(
            self.id, channel, audience.channels, caller, config.validated
        )
        self.holds: dict[tuple[int, str], Callable[[Run], Awaitable[None]]] = {}
        """By store and conversation that it has open: what a run inside it calls to get that."""

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    def is_durable(self) -> bool:
        return self.is_named and self.journal.is_kept

    def around(self) -> list[Run]:
        """The runs that this one started in, even those that it only links back to."""
        outer = self._outer.run if self._outer else None
        return [outer, *outer.around()] if outer else []

    def with_ancestors(self) -> list[Run]:
        """This run and those above it, innermost first."""
        return [self, *self.parent.with_ancestors()] if self.parent else [self]

    def origin(self) -> dict[str, str]:
        return self.watcher.origin(self._trace_headers)

    def outcome(self, stop_reason: StopReason, output: Any = _ITS_TEXT) -> RunResult[Any]:
        """The result of the run as its journal stands."""
        state, spent, origin = self.state, self.ledger.total(), self.origin()
        if output is _ITS_TEXT:
            output = None if self.config.output else state.run.text
        return RunResult(
            text=state.run.text,
            output=output,
            messages=self.journal.messages(),
            steps=list(state.run.steps),
            usage=spent.whole_usage,
            cost_usd=spent.whole_cost,
            stop_reason=stop_reason,
            provider=state.run.provider,
            model=state.run.model,
            invocation_id=self.id,
            trace_id=trace_id_of(origin),
            pending_approvals=state.pending() if stop_reason is StopReason.APPROVAL else [],
            origin=origin,
        )

    def __enter__(self) -> Self:
        self.ledger.check_depth()
        parent, call, watcher = self.parent, self.parent_call, self.watcher
        attributes = dict(self.config.span_attributes)
        if parent:
            attributes[names.PARENT_INVOCATION_ID] = spans.label(parent.id)
        if call:
            attributes[names.PARENT_TOOL_INVOCATION_ID] = call.id
            call.watched.delegated(self.config.name, call.handoff)
        watcher.started(attributes, self._origin)
        self._trace_headers = spans.origin_of(watcher.span.otel) if watcher.span else {}
        self._place = Place(self, None, self.privacy)
        current.set(self._place)
        if watcher.hearers:
            parents = (parent.id if parent else None, call.id if call else None)
            watcher.emit(events.PromptingAgent(self.id, self.config.name, self.prompt, *parents))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if (now := current.get()) and now.run is self:
            current.set(self._outer)
        self._place.run = None
        watcher, failure = self.watcher, error if error is None else self.watcher.failure(error)
        if failure is None:
            reason = StopReason.COMPLETED if error is None else StopReason.ABANDONED
            self.result = self.result or self.outcome(reason)
        else:
            self.result = None
            self.cancelled = isinstance(failure, (asyncio.CancelledError, KeyboardInterrupt))
            self.describe(failure)
        watcher.ended(self.prompt, self.result, failure, self.ledger.attempt(), self.ledger.earlier)
        if self.channel:
            self.channel.result = self.result
        if watcher.hearers and self.result:
            watcher.emit(events.AgentPrompted(self.id, self.result))
        elif watcher.hearers and failure is not None:
            messages, usage = self.journal.messages(), self.ledger.total().whole_usage
            watcher.emit(events.AgentFailed(self.id, self.prompt, failure, messages, usage))

    def describe(self, error: BaseException) -> None:
        """Tell one of our errors what the run had done, and where its trace is."""
        if isinstance(error, AgentError):
            error.messages = self.journal.messages()
            error.usage = self.ledger.total().whole_usage
            error.invocation_id, error.trace_id = self.id, trace_id_of(self.origin())


class RunningCall:
    """One tool call. An agent that starts inside it is its sub-agent."""

    def __init__(
        self,
        run: Run,
        name: str,
        arguments: Mapping[str, Any],
        tool: ToolDefinition | None,
        call_id: str | None = None,
        *,
        key: str | None = None,
        deferred: bool = False,
        handoff: bool = False,
        counted: bool = False,
    ) -> None:
        """`counted` says that an earlier attempt already took this call from the budget."""
        self.run = run
        self.id = next(run.ids)
        self.call_id = call_id
        self.key = key or self.id
        self.handoff = handoff
        self.ended = self.cancelled = False
        self.thread_left = False
        """A thread under this call may still be working."""
        self.outcome: str | None = None
        """`unknown`, `cancelled` or `paused`, when it ended with no result."""
        self.loop: asyncio.AbstractEventLoop | None = None
        """Its run's, if that must be told of an agent that the tool starts."""
        self._has_agent = False
        self._counted = counted
        self._described = (name, arguments, tool, call_id, deferred)

    def record(self, result: Any) -> None:
        """Note what the tool returned."""
        self.watched.returned(result)

    def origin(self) -> dict[str, str]:
        span = self.watched.span
        where = spans.origin_of(span.otel) if span else {}
        return self.run.watcher.origin(where, tool_invocation_id=self.id)

    async def note_agent(self) -> None:
        """Store that the run's spending is partial while its hand-written tool runs an agent."""
        if self.loop and self.loop is not asyncio.get_running_loop():
            self.note_agent_soon()  # Not awaited: the tool may be blocking that loop.
        elif self.loop and not (self._has_agent or self.ended):
            self._has_agent = True
            self.run.ledger.set_unrecorded(self, True)
            self.run.journal.add(self.run.ledger.total())
            await self.run.journal.save()

    def note_agent_soon(self) -> None:
        if self.loop:
            asyncio.run_coroutine_threadsafe(self.note_agent(), self.loop)

    def leave_thread(self) -> None:
        self.thread_left = True
        for run in self.run.with_ancestors():
            if run.parent_call:
                run.parent_call.thread_left = True

    def __enter__(self) -> Self:
        run = self.run
        if not self._counted:
            run.ledger.add_tool_call()
        self.watched: ToolSpan = ToolSpan(run.watcher, self.id, *self._described)
        self._outer = current.get()
        current.set(Place(run, self, run.privacy))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.ended = True
        if self._has_agent:
            self.run.ledger.set_unrecorded(self, False)
        self.cancelled = self.thread_left or isinstance(error, asyncio.CancelledError)
        if (now := current.get()) and now.call is self:
            current.set(self._outer)
        if self.cancelled:
            self.outcome = "unknown" if self.thread_left else "cancelled"
        self.watched.end(error, self.outcome)


def trace_id_of(origin: Mapping[str, str]) -> str | None:
    if "traceparent" not in origin:
        return None
    _version, trace_id, *_ = origin["traceparent"].split("-")
    return trace_id
