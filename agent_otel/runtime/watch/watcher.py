"""Who watches a run, and its `invoke_agent` span with its first and last events."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping, Sized
from typing import TYPE_CHECKING, Any

import msgspec

from agent_otel.core import codec, events
from agent_otel.core.messages import Message, Prompt
from agent_otel.core.records import Spending
from agent_otel.core.results import RunResult, StopReason
from agent_otel.runtime import breaker
from agent_otel.runtime.concurrency.channel import Channel, Stopped
from agent_otel.runtime.watch import listeners
from agent_otel.runtime.watch.listeners import Listener
from agent_otel.telemetry import attributes as names, failure, spans
from agent_otel.telemetry.content import Content, environment_says_capture
from agent_otel.telemetry.metrics import metrics_for
from agent_otel.telemetry.redaction import Redact

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import Tracer, TracerProvider


class Privacy(msgspec.Struct, frozen=True):
    capture: bool | None = None
    redact: Redact | None = None

    def within(self, outer: Privacy) -> Privacy:
        """An inner run may be handed the outer one's secrets, so it is at least as private."""
        capture = outer.capture if self.capture is None or outer.capture is False else self.capture
        own, theirs = self.redact, outer.redact
        if own and theirs and own is not theirs:
            return Privacy(capture, lambda text: own(theirs(text)))
        return Privacy(capture, own or theirs)


class Audience(msgspec.Struct, frozen=True, kw_only=True):
    """Where a run's telemetry and events go."""

    listeners: tuple[Listener, ...] = ()
    channels: tuple[Channel, ...] = ()
    attributes: Mapping[str, Any] | None = None
    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None

    def within(self, outer: Audience) -> Audience:
        return Audience(
            listeners=listeners.merged(self.listeners + outer.listeners),
            channels=self.channels + outer.channels,
            attributes={**(outer.attributes or {}), **(self.attributes or {})},
            tracer_provider=self.tracer_provider or outer.tracer_provider,
            meter_provider=self.meter_provider or outer.meter_provider,
        )


class Origin(dict[str, str]):
    """An origin that has not left its process, and so still knows its run's tracer and redactor."""

    tracer: Tracer
    redact: Redact | None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Watcher:
    """One run's tracer, meters and listeners, and what its earlier spans have said."""

    def __init__(
        self,
        agent: str,
        invocation_id: str,
        conversation_id: str | None,
        audience: Audience,
        privacy: Privacy,
    ) -> None:
        self.agent, self.id, self.audience = agent, invocation_id, audience
        self.hearers: Sized = audience.listeners or audience.channels or listeners.everywhere
        """Empty while an event would reach nobody, and so is not worth building."""
        self.metrics = metrics_for(audience.meter_provider, breaker.states)
        self.tracing: spans.Tracing | None = None
        if tracer := spans.tracer_for(audience.tracer_provider):
            common = spans.caller_attributes(audience.attributes) if audience.attributes else {}
            common[names.AGENT_NAME] = agent
            common[names.INVOCATION_ID] = spans.label(invocation_id)
            if conversation_id is not None:
                common[names.CONVERSATION_ID] = spans.label(str(conversation_id))
            capture = environment_says_capture() if privacy.capture is None else privacy.capture
            content = Content(privacy.redact) if capture else None
            self.tracing = spans.Tracing(tracer, common, content)
        self.span: spans.Span | None = None
        self.step_number, self.final_step = -1, False
        self.compacting = False
        self.chats = self.tool_calls = 0
        self.calls_seen: dict[int, int] = {}
        self.last_sent: tuple[Message, ...] = ()
        """The messages of the last request that was answered."""
        self.compacted_from: list[tuple[Message, ...]] = []
        """What would have been sent before each compaction. A replay compares these."""
        self.last_instructions: str | None = None
        self.instructions: str | None = None
        self.tool_names: Collection[str] = ()
        self.tool_error: BaseException | None = None
        self._failovers = 0
        self._skipped: dict[str, None] = {}
        self._linked: set[str | None] = set()

    def emit(self, event: events.Event) -> None:
        listeners.notify(self.audience.listeners, event)
        for channel in self.audience.channels:
            if not channel.finished:
                channel.put(event)

    def failure(self, error: BaseException | None) -> BaseException | None:
        """`error`, unless it only says that whoever read the run has left or stopped it."""
        if isinstance(error, asyncio.CancelledError):
            left = any(channel.abandoned for channel in self.audience.channels)
        elif isinstance(error, GeneratorExit):  # The loop is a generator, and was closed.
            left = error is not self.tool_error
        else:
            left = isinstance(error, Stopped)
        return None if left else error

    def capture_input(
        self, content: Content, into: codec.Json, messages: tuple[Message, ...]
    ) -> None:
        """Only what is new since the last answer, or a trace would grow with its steps squared."""
        seen = self.last_sent
        into[names.INPUT_OFFSET] = offset = len(seen) if messages[: len(seen)] == seen else 0
        content.input(into, messages[offset:])

    def started(self, attributes: codec.Json, origin: Mapping[str, str] | None) -> None:
        """Open the run's span. With an `origin` it starts a trace, which links back."""
        self._only_model = attributes.get(names.REQUEST_MODEL)
        if self.tracing:
            links = None
            if origin is not None:
                links = spans.links_to(origin)
                self._linked.add(origin.get("traceparent"))
            self.span = self.tracing.start(f"invoke_agent {self.agent}", attributes, links=links)

    def origin(self, trace_headers: Mapping[str, str], **ids: str) -> dict[str, str]:
        """What leads back to one of the run's spans, and says whether it captures content."""
        if not self.tracing:
            return {"invocation_id": self.id, **ids}
        origin = Origin(trace_headers, invocation_id=self.id, **ids)
        origin.tracer, origin.redact = self.tracing.tracer, None
        if content := self.tracing.content:
            origin["content"] = "redacted" if content.redact else "plain"
            origin.redact = content.redact
        return origin

    def link(self, origin: Mapping[str, str]) -> None:
        if self.span and origin.get("traceparent") not in self._linked:
            self._linked.add(origin.get("traceparent"))
            for link in spans.links_to(origin):
                self.span.otel.add_link(link.context, link.attributes)

    def skipped(self, provider: str, model: str) -> None:
        self._skipped[f"{provider}:{model}"] = None

    def failed_over(self, provider: str, model: str, error: BaseException) -> None:
        self._failovers += 1
        if self.metrics:
            self.metrics.failover(self.agent, provider, model, failure.error_type(error))
        self.emit(events.AgentFailedOver(self.id, provider, model, error))

    def ended(
        self,
        prompt: Prompt | None,
        result: RunResult[Any] | None,
        error: BaseException | None,
        spent: Spending,
        earlier: Spending | None,
    ) -> None:
        if self.metrics:
            kind = None if error is None else failure.error_type(error)
            self.metrics.run(
                self.agent, self._only_model, spent.seconds, self.chats, self.tool_calls, kind
            )
        if not self.span:
            return
        if result is None:
            reason = "error"
        elif result.stop_reason is StopReason.ABANDONED:
            reason = "interrupted"
        else:
            reason = result.steps[-1].finish_reason if result.steps else "stop"
        usage = spent.whole_usage
        known = {
            names.STOP_REASON: result and result.stop_reason.value,
            names.FINISH_REASONS: [reason],
            names.TOTAL_INPUT_TOKENS: usage.input_tokens,
            names.TOTAL_OUTPUT_TOKENS: usage.output_tokens,
            names.EARLIER_INPUT_TOKENS: earlier and earlier.usage.input_tokens,
            names.USAGE_PARTIAL: True if earlier and earlier.partial else None,
            names.TOTAL_COST: spent.whole_cost,
            names.FAILOVER_COUNT: self._failovers,
            names.FAILOVER_SKIPPED: tuple(self._skipped) or None,
        }
        attributes = {name: value for name, value in known.items() if value is not None}
        if content := self.span.content:
            content.instructions(attributes, self.instructions)
            content.tools(attributes, self.tool_names)
            if prompt is not None:
                content.prompt(attributes, prompt)
            if result and result.text:
                content.answer(attributes, Message.assistant(result.text), reason)
        self.span.end(attributes, error)
