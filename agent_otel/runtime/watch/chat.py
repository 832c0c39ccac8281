"""The `chat` span, its children and the step events around it."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

from opentelemetry.trace import SpanKind

from agent_otel.core import codec, events
from agent_otel.core.errors import ProviderError
from agent_otel.core.messages import HOSTED_SEARCH, HostedCall, HostedResult, Message, search_query
from agent_otel.core.model import Location, ModelInfo, ModelRequest, Settings
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage
from agent_otel.runtime.watch.spans import SearchSpan
from agent_otel.runtime.watch.watcher import Watcher
from agent_otel.telemetry import attributes as names, failure, spans
from agent_otel.telemetry.content import Content


class Target:
    """The model that a call goes to."""

    def __init__(
        self, provider: str, model: str, info: ModelInfo, location: Location | None = None
    ) -> None:
        self.provider, self.model, self.info = provider, model, info
        self.seller = provider if info.list_prices else ""
        """Whose price list applies. A server of the user's own is on none."""
        self.labels: codec.Json = {
            names.OPERATION: "chat",
            names.PROVIDER: provider,
            names.REQUEST_MODEL: model,
        }
        if location and location.address:
            self.labels[names.SERVER_ADDRESS] = location.address
            if location.port:
                self.labels[names.SERVER_PORT] = location.port
        self.span_name = f"chat {model}"
        self.attributes = {**self.labels, **info.span_attributes}


class ChatSpan:
    """One model's try at a step, retries included."""

    def __init__(
        self, watcher: Watcher, target: Target, request: ModelRequest, cache_break: str | None
    ) -> None:
        self._watcher = watcher
        self._request = request
        self._labels = target.labels
        self._span: spans.Span | None = None
        step = max(watcher.step_number, 0)
        self._event = (watcher.id, step, target.provider, target.model, watcher.final_step)
        watcher.chats += 1
        options = _options(request.settings, target.info)
        if watcher.hearers:
            shown = {"tool_choice": request.tool_choice, **options}
            watcher.emit(events.StartingStep(*self._event, request.messages, shown))
        if watcher.tracing:
            attributes = target.attributes.copy()
            if options:
                attributes |= _sampling(options)
            if request.deltas:
                attributes[names.REQUEST_STREAM] = True
            if request.output:
                attributes[names.OUTPUT_TYPE] = "json"
            if cache_break:
                attributes[names.CACHE_BREAK] = cache_break
            if watcher.compacting and target.info.context_window:
                attributes[names.CONTEXT_WINDOW] = target.info.context_window
            self._span = watcher.tracing.start(target.span_name, attributes, SpanKind.CLIENT)
        self._started = perf_counter()

    def retried(self, error: ProviderError, since: int, attempt: int, wait: float) -> None:
        watcher = self._watcher
        if watcher.metrics:
            watcher.metrics.retry(self._labels, failure.error_type(error))
        attributes: codec.Json = {names.RESEND_COUNT: attempt, names.RETRY_WAIT: wait}
        if error.adapted:
            attributes[names.ADAPTED] = (error.adapted,)
        if watcher.tracing and (span := watcher.tracing.start("retry", attributes, since=since)):
            span.end(None, error)

    def hosted(self, reply: Message, history: Iterable[Message]) -> None:
        """Show the tools that the provider ran. Their spans mark no duration: none is reported."""
        if HostedResult not in map(type, reply.parts):
            return
        results = [part for part in reply.parts if type(part) is HostedResult]
        parts = [part for message in itertools.chain(history, [reply]) for part in message.parts]
        calls = {part.id: part for part in parts if type(part) is HostedCall}
        for result in results:
            if call := calls.get(result.call_id):
                code = result.error
                error = ProviderError("The provider's tool failed.", code=code) if code else None
                if call.name == HOSTED_SEARCH:
                    self._hosted_search(call, result, error)
                else:
                    self._hosted_tool(call, error)

    def _hosted_search(
        self, call: HostedCall, result: HostedResult, error: Exception | None
    ) -> None:
        search = self._request.tools.search
        strategy = search.strategy if search else "unknown"
        span = SearchSpan(self._watcher, "hosted", strategy, search_query(call.arguments))
        with contextlib.suppress(ProviderError), span:
            span.found = result.tools_found or ()
            if error:
                raise error

    def _hosted_tool(self, call: HostedCall, error: Exception | None) -> None:
        name = failure.identifier(call.name) or "unknown"
        attributes = {
            names.OPERATION: "execute_tool",
            names.TOOL_NAME: name,
            names.TOOL_TYPE: "extension",
            names.TOOL_CALL_ID: failure.identifier(call.id) or "unknown",
        }
        tracing = self._watcher.tracing
        if tracing and (span := tracing.start(f"execute_tool {name}", attributes)):
            captured: codec.Json = {}
            if span.content:
                span.content.value(captured, names.TOOL_ARGUMENTS, call.arguments)
            span.end(captured, error)

    def end(
        self,
        response: ModelResponse | None,
        error: BaseException | None,
        usage: Usage,
        cost: float | None,
        chunks: Sequence[float],
        unfinished: Message | None,
    ) -> None:
        """`chunks` says when each piece came, and `unfinished` what a stopped answer had said."""
        seconds = perf_counter() - self._started
        watcher, labels = self._watcher, self._labels
        answered_as = failure.identifier(response.model) if response else None
        fault = error if error is None else watcher.failure(error)
        first_chunk = chunks[0] - self._started if chunks else None
        if watcher.metrics:
            kind = None if fault is None else failure.error_type(fault)
            labels = {**labels, names.RESPONSE_MODEL: answered_as} if answered_as else labels
            watcher.metrics.chat(watcher.agent, labels, seconds, usage, cost, kind)
            if first_chunk is not None:
                gaps = len(chunks) - 1
                mean_gap = (chunks[-1] - chunks[0]) / gaps if gaps else None
                watcher.metrics.chunks(labels, first_chunk, mean_gap)
        if self._span:
            reason = response.finish_reason if response else "error" if fault else "interrupted"
            attributes = _spending(usage, cost)
            # A list, since the SDK's check of a tuple against `Sequence` is never cached.
            attributes[names.FINISH_REASONS] = [failure.identifier(reason) or "stop"]
            if first_chunk is not None:
                attributes[names.TIME_TO_FIRST_CHUNK] = first_chunk
            if answered_as:
                attributes[names.RESPONSE_MODEL] = answered_as
            if response:
                _identify(response, attributes)
            if self._span.content:
                answer = response.message if response else None
                self._capture(self._span.content, attributes, answer or unfinished, reason)
            self._span.end(attributes, fault)
        if response:
            watcher.last_sent = self._request.messages
            watcher.last_instructions = self._request.instructions
        if watcher.hearers:
            if response:
                watcher.emit(events.StepCompleted(*self._event, response, seconds * 1000))
            elif error is not None:
                watcher.emit(events.StepFailed(*self._event, error, seconds * 1000))

    def _capture(
        self, content: Content, into: codec.Json, answer: Message | None, reason: str
    ) -> None:
        request, watcher = self._request, self._watcher
        if request.messages:
            watcher.capture_input(content, into, request.messages)
        if not into.get(names.INPUT_OFFSET) or request.instructions != watcher.last_instructions:
            content.instructions(into, request.instructions)
        if answer:
            content.answer(into, answer, reason, whole=True)


def _spending(usage: Usage, cost: float | None) -> codec.Json:
    known: codec.Json = {}
    if usage.input_tokens is not None:
        known[names.INPUT_TOKENS] = usage.input_tokens
    if usage.output_tokens is not None:
        known[names.OUTPUT_TOKENS] = usage.output_tokens
    if usage.cache_read_tokens:
        known[names.CACHE_READ_TOKENS] = usage.cache_read_tokens
    elif usage.cache_read_tokens == 0:
        known[names.CACHE_MISSED] = True
    if written := usage.cache_write_tokens:
        known[names.CACHE_WRITE_TOKENS] = known[names.CACHE_CREATION_TOKENS] = written
    if usage.reasoning_tokens:
        known[names.REASONING_TOKENS] = usage.reasoning_tokens
    if cost is not None:
        known[names.COST] = cost
    return known


def _identify(response: ModelResponse, into: codec.Json) -> None:
    for name, value in (
        (names.RESPONSE_ID, response.id),
        (names.REQUEST_ID, response.raw and response.raw.request_id),
        (names.SERVICE_TIER, response.service_tier),
    ):
        if value and failure.identifier(value):
            into[name] = value
    if response.adapted:
        into[names.ADAPTED] = response.adapted


def _options(settings: Settings, info: ModelInfo) -> Mapping[str, Any]:
    """The agent's sampling settings, under the model's own request fields."""
    chosen: codec.Json = {}
    if settings.max_tokens is not None:
        chosen["max_tokens"] = settings.max_tokens
    if settings.temperature is not None:
        chosen["temperature"] = settings.temperature
    if settings.reasoning_effort is not None:
        chosen["reasoning_effort"] = settings.reasoning_effort
    return {**chosen, **info.options} if chosen else info.options


def _sampling(options: Mapping[str, Any]) -> codec.Json:
    return {
        _SAMPLING[name]: float(value) if name == "temperature" and type(value) is int else value
        for name, value in options.items()
        if name in _SAMPLING and isinstance(value, (int, float, str))
    }


_SAMPLING = {
    "max_tokens": names.MAX_TOKENS,
    "max_output_tokens": names.MAX_TOKENS,
    "max_completion_tokens": names.MAX_TOKENS,
    "temperature": names.TEMPERATURE,
    "reasoning_effort": names.REASONING_LEVEL,
}
