"""The `step`, `execute_tool`, `tool_search` and `compact` spans, each with its events."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, Self

import msgspec

from agent_otel.core import codec, events
from agent_otel.core.messages import Message
from agent_otel.core.model import ToolDefinition
from agent_otel.runtime.watch.watcher import Watcher
from agent_otel.telemetry import attributes as names, failure, spans

_LONG_RESULT = 2000
_sorted_json = msgspec.json.Encoder(order="sorted", enc_hook=str).encode


class StepSpan(msgspec.Struct, eq=False):
    """One turn of the loop: a model's answer and the tools that it asked for."""

    _watcher: Watcher
    _final: bool
    _span: spans.Span | None = None

    def __enter__(self) -> Self:
        watcher = self._watcher
        watcher.step_number += 1
        watcher.final_step = self._final
        if watcher.tracing:
            attributes = {names.STEP_NUMBER: watcher.step_number, names.STEP_FINAL: self._final}
            self._span = watcher.tracing.start("step", attributes)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._span:
            self._span.end(None, error if error is None else self._watcher.failure(error))

    def approval(self, event: events.ToolApprovalRequested | events.ToolApprovalResolved) -> None:
        if self._span:
            attributes: codec.Json = {
                names.TOOL_NAME: event.name,
                names.TOOL_CALL_ID: failure.identifier(event.id) or "unknown",
            }
            kind = "requested"
            if isinstance(event, events.ToolApprovalResolved):
                kind, attributes[names.APPROVED] = "resolved", event.approved
            self._span.otel.add_event(f"agent_otel.approval.{kind}", attributes)
        self._watcher.emit(event)


class ToolSpan:
    """One tool call. `tool` is None when the model made its name up."""

    def __init__(
        self,
        watcher: Watcher,
        tool_invocation_id: str,
        name: str,
        arguments: Mapping[str, Any],
        tool: ToolDefinition | None,
        call_id: str | None,
        deferred: bool,
    ) -> None:
        self._watcher = watcher
        self._name = name if tool else "unknown"  # A name that the model made up is content.
        self._arguments = arguments
        self.span: spans.Span | None = None
        self.result_length = 0
        self._result: Any = None
        self._seconds: float | None = None
        self._event = (watcher.id, tool_invocation_id, tool, arguments, name, call_id)
        watcher.tool_calls += 1
        if watcher.tracing:
            attributes: codec.Json = {
                names.OPERATION: "execute_tool",
                names.TOOL_NAME: self._name,
                names.TOOL_TYPE: "function",
                names.TOOL_INVOCATION_ID: tool_invocation_id,
                names.TOOL_DEFERRED: deferred,
            }
            if shown_id := failure.identifier(call_id):
                attributes[names.TOOL_CALL_ID] = shown_id
            if tool and tool.description:
                attributes[names.TOOL_DESCRIPTION] = spans.label(tool.description)
            if repeats := count_call(watcher, name, arguments):
                attributes[names.TOOL_REPEATS] = repeats
            self.span = watcher.tracing.start(f"execute_tool {self._name}", attributes)
        if watcher.hearers:
            watcher.emit(events.InvokingTool(*self._event))
        self.started = perf_counter()

    def returned(self, result: Any) -> None:
        self._result, self._seconds = result, perf_counter() - self.started
        self.result_length = len(result) if isinstance(result, str) else 0

    def delegated(self, agent: str, handoff: bool) -> None:
        if self.span and self.span.otel.is_recording():
            mode = "pass_control" if handoff else "return_to_caller"
            self.span.otel.set_attributes({names.TRANSFER_TARGET: agent, names.TRANSFER_MODE: mode})

    def end(self, error: BaseException | None, outcome: str | None) -> None:
        seconds = perf_counter() - self.started if self._seconds is None else self._seconds
        watcher = self._watcher
        fault = error if error is None else watcher.failure(error)
        if watcher.metrics:
            kind = None if fault is None else failure.error_type(fault)
            watcher.metrics.tool(watcher.agent, self._name, seconds, kind)
        if self.span:
            attributes: codec.Json = {names.TOOL_OUTCOME: outcome} if outcome else {}
            if self.result_length >= _LONG_RESULT:
                attributes[names.TOOL_RESULT_LENGTH] = self.result_length
            if content := self.span.content:
                content.value(attributes, names.TOOL_ARGUMENTS, self._arguments)
                if error is None and outcome is None:
                    content.value(attributes, names.TOOL_RESULT, self._result)
            self.span.end(attributes, fault)
        if watcher.hearers:
            if error is None:
                watcher.emit(events.ToolInvoked(*self._event, self._result, seconds * 1000))
            else:
                watcher.emit(events.ToolFailed(*self._event, error, seconds * 1000))


def count_call(watcher: Watcher, name: str, arguments: Mapping[str, Any]) -> int:
    """How many earlier calls of the run had this tool and these arguments."""
    try:
        key = hash((name, _sorted_json(arguments)))
    except TypeError, ValueError, RecursionError:  # A hand-written loop may pass anything.
        return 0
    earlier = watcher.calls_seen.get(key, 0)
    watcher.calls_seen[key] = earlier + 1
    return earlier


class SearchSpan:
    """One tool search. Set `found` before leaving it."""

    def __init__(self, watcher: Watcher, mode: str, strategy: str, query: str) -> None:
        self._watcher = watcher
        self._mode, self._strategy, self._query = mode, strategy, query
        self._span: spans.Span | None = None
        self.found: Sequence[str] = ()

    def __enter__(self) -> Self:
        if tracing := self._watcher.tracing:
            attributes = {names.SEARCH_MODE: self._mode, names.SEARCH_STRATEGY: self._strategy}
            self._span = tracing.start("tool_search", attributes)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        watcher, found = self._watcher, tuple(self.found)
        if self._span:
            known = [name for name in found if name in watcher.tool_names]
            attributes: codec.Json = {names.TOOLS_FOUND: known}
            if self._span.content:
                self._span.content.text(attributes, names.SEARCH_QUERY, self._query)
            self._span.end(attributes, watcher.failure(error))
        watcher.emit(events.ToolsSearched(watcher.id, self._mode, self._query, found))


class CompactSpan:
    """One compaction. Set `tokens_after` before leaving it."""

    def __init__(
        self, watcher: Watcher, view: tuple[Message, ...], tokens_before: int, window: int | None
    ) -> None:
        self._watcher = watcher
        self._view = view
        self._attributes: codec.Json = {names.CONTEXT_WINDOW: window} if window else {}
        self._before = self.tokens_after = tokens_before

    def __enter__(self) -> Self:
        watcher, tracing = self._watcher, self._watcher.tracing
        watcher.compacting = True
        watcher.compacted_from.append(self._view)
        self._span = tracing and tracing.start("compact", {names.TOKENS_BEFORE: self._before})
        if self._span and self._span.content:  # No `chat` span will have these messages uncut.
            watcher.capture_input(self._span.content, self._attributes, self._view)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        watcher = self._watcher
        watcher.compacting = False
        if self._span:
            self._attributes[names.TOKENS_AFTER] = self.tokens_after
            self._span.end(self._attributes, watcher.failure(error))
        if error is None:
            watcher.emit(events.HistoryCompacted(watcher.id, self._before, self.tokens_after))
