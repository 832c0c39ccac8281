"""Turns a run's events into changes to what a client sees. It does no I/O.

An answer is a draft until its tools start or the run ends. Neither protocol can take back part of
one, so a retraction clears the draft and writes what is left of it again. One that calls a
sub-agent may stay open after that: `around_run` is given its text if the sub-agent pauses.
"""

import collections
from typing import Any

import attrs

from agent_otel.core import events
from agent_otel.core.errors import ToolError, ToolTimeout
from agent_otel.core.messages import SEARCH_TOOL, Message, ToolCall, ToolResult
from agent_otel.core.results import StopReason
from agent_otel.frontends.request import ChatRequest
from agent_otel.frontends.view import FAILED, Call, Show, as_data, covers, distinct_id, reasoning_of
from agent_otel.frontends.writer import Ending, Writer
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.outcomes import NOT_RUN, UNKNOWN
from agent_otel.runtime.toolbox import Delegate
from agent_otel.tools.results import result_of
from agent_otel.tools.tool import Tool


@attrs.define
class _Draft:
    reasoning: list[str] = attrs.Factory(list)
    text: list[str] = attrs.Factory(list)
    calls: dict[str, Call] = attrs.Factory(dict)
    arguments: dict[Call, list[str]] = attrs.Factory(dict)
    answered: str | None = None
    """The text that its reasoning led to. A history keeps no reasoning beside any other."""
    stays_open: bool = False

    @property
    def is_replaced(self) -> bool:
        return "".join(self.text) != self.answered


class Relay:
    """A client sees the run's own work and a handoff's. Of other sub-agents it sees only the
    calls that need approval, and their progress, under the call that they work for.

    With `hold`, words are sent only once they cannot change, so nothing is ever cleared.
    """

    def __init__(
        self, writer: Writer, request: ChatRequest, show: Show, hold: bool, config: AgentConfig
    ) -> None:
        self._writer = writer
        self._show = show
        self._hold = hold
        self._config = config
        self._decisions = request.decisions
        self._draft: _Draft | None = None
        self._open: _Draft | None = None
        self._in_step = False
        self._taken = set(request.screen.call_ids)
        # Calls that the client has, and that have not started:
        self._from_before = [attrs.evolve(call) for call in request.screen.open_calls]
        self._unstarted: list[Call] = []
        # By a run's invocation id:
        self._speakers: set[str] = set()  # The run itself, and its handoffs.
        self._approved: dict[str, set[str | None]] = collections.defaultdict(set)
        self._works_for: dict[str, str | None] = {}  # The tool that started it.
        # By a tool's invocation id:
        self._running: dict[str, Call] = {}
        self._reports_to: dict[str | None, Call | None] = {}  # The call that shows its progress.
        self._handoffs: set[str] = set()
        self._paused: set[str | None] = set()

    def take(self, event: events.Event) -> None:
        speaks = event.invocation_id in self._speakers
        match event:
            case events.TextDelta() if self._draft and self._draft.calls and not self._draft.text:
                # Text that a validator held back comes after its calls, and belongs before them.
                self._redraw(text=[event.text])
            case events.TextDelta():
                self._drafting().text.append(event.text)
                if not self._hold:
                    self._write().text(event.text)
            case events.ReasoningDelta() if self._show.reasoning:
                self._drafting().reasoning.append(event.text)
                if not self._hold:
                    self._write().reasoning(event.text)
            case events.ToolCallDelta() if event.tool_name != SEARCH_TOOL:
                self._draft_call(event)
            case events.TextRetracted() if self._draft and self._draft.text:
                if left := "".join(self._draft.text).removesuffix(event.text):
                    self._redraw(text=[left])
                else:
                    self._clear()
            case events.TextRetracted() if self._open and self._paused & self._running.keys():
                self._open.text = ["".join(self._open.text).removesuffix(event.text)]
            case events.ToolCallRetracted() if self._draft:
                if self._draft.calls.pop(event.tool_call_id, None):
                    self._redraw()
            case events.StartingStep() if speaks:
                if self._draft and not self._draft.text:
                    self._clear()  # It was refused, and reasoning is never retracted.
                if self._open and not self._running:
                    self._draft = None  # A handoff that failed left it in an inner step.
                self._drafting().answered = None
            case events.StepCompleted() if speaks:
                self._answered(event.response.message)
            case events.StepFailed() if speaks:
                self._clear()  # None of it is stored, though the run may not retract it.
            case events.ToolsSearched(mode="local") if speaks:
                self._let_stand()
            case events.PromptingAgent():
                self._works_for[event.invocation_id] = event.parent_tool_invocation_id
                if not self._speakers or event.parent_tool_invocation_id in self._handoffs:
                    self._speakers.add(event.invocation_id)
            case events.AgentPrompted():
                if event.result.stop_reason in (StopReason.APPROVAL, StopReason.ABANDONED):
                    self._paused.add(self._works_for[event.invocation_id])
            case events.ToolApprovalResolved() if event.id in self._decisions:
                self._decided(event)
            case events.InvokingTool():
                self._started(event, speaks)
            case events.ToolProgress() if call := self._reports_to[event.tool_invocation_id]:
                self._writer.progress(call, event.to_dict()["data"])
            case events.ToolInvoked() | events.ToolFailed():
                self._finished(event)

    def end(self, ending: Ending) -> None:
        """Approvals are asked for only now, when the pause is stored."""
        if ending.stop_reason is StopReason.EMPTY:
            self._clear()
        if self._open:
            self._reword(self._open, ending)
        if ending.pending and self._draft and self._draft.calls:
            # The AI SDK sends decisions only if their step has no other unfinished call.
            self._redraw(calls={})
        self._let_stand()
        self._in_step, self._open = False, None
        waiting = []
        for asked in ending.pending:
            # Never a call that the client has: it must approve these very arguments.
            call = self._new_call(asked.id, asked.name, asked.arguments)
            call.state, call.approval_id = "waiting", asked.id
            waiting.append(call)
        if not waiting:
            for call in (*self._unstarted, *self._running.values()):
                self._give_up(call)
        self._writer.end(ending, waiting)

    # The draft.

    def _write(self) -> Writer:
        """A step is opened only when it has something to show."""
        if not self._in_step:
            self._writer.step(inner=self._open is not None)
            self._in_step = True
        return self._writer

    def _drafting(self) -> _Draft:
        if self._draft is None:
            self._draft, self._in_step = _Draft(), False
            if not self._running:  # The run has gone on, so its sub-agents did not pause.
                self._open = None
        return self._draft

    def _draft_call(self, event: events.ToolCallDelta) -> None:
        draft = self._drafting()
        if self._config.guards and not (self._running or draft.stays_open):
            # Middleware may have added a tool, and that may be a sub-agent too.
            tool = self._config.toolbox.by_name.get(event.tool_name)
            draft.stays_open = tool is None or bool((sub := Delegate.of(tool)) and sub.may_pause)
        if not covers(self._show.arguments, event.tool_name):  # It appears when it starts.
            return
        if (call := draft.calls.get(event.tool_call_id)) is None:
            call = Call(distinct_id(event.tool_call_id, self._taken), event.tool_name)
            draft.calls[event.tool_call_id] = call
        draft.arguments.setdefault(call, []).append(event.text)
        if not self._hold:
            self._write().arguments(call, event.text)

    def _answered(self, answer: Message) -> None:
        draft, thought = self._drafting(), reasoning_of(answer)
        draft.answered, streamed = answer.text, "".join(draft.reasoning)
        if streamed != thought and streamed.endswith(thought):  # The start is a failed try's.
            self._redraw(reasoning=[thought] if thought else [])

    def _redraw(self, **changes: Any) -> None:
        self._draft = attrs.evolve(self._drafting(), **changes)
        if not self._hold:
            if self._in_step:
                self._writer.clear_step()
            self._write_whole(self._draft)

    def _clear(self) -> None:
        if (draft := self._draft) and (draft.reasoning or draft.text or draft.calls):
            self._redraw(reasoning=[], text=[], calls={})

    def _reword(self, answer: _Draft, ending: Ending) -> None:
        """Make the open answer read as `around_run` has left it."""
        after = self._draft.text if self._draft else []
        if ending.pending:
            answer.text, after = answer.text + after, []
        elif self._running and ending.stop_reason not in (None, StopReason.ABANDONED):
            answer.answered = None  # It answered in place of the pause.
        if answer.is_replaced:
            self._clear()
            self._writer.reword("".join(answer.text))
            self._draft = self._open = None
            self._redraw(text=after)

    def _write_whole(self, draft: _Draft) -> None:
        if draft.reasoning:
            self._write().reasoning("".join(draft.reasoning))
        if draft.text:
            self._write().text("".join(draft.text))
        for call in draft.calls.values():
            self._write().arguments(call, "".join(draft.arguments[call]))

    def _let_stand(self) -> None:
        if self._draft and self._draft.reasoning and self._draft.is_replaced:
            self._redraw(reasoning=[])
        if (draft := self._draft) is None:
            return
        self._draft = None
        if draft.stays_open:
            writer = self._write()
            self._open, draft.answered = draft, "".join(draft.text)
            if self._hold:
                writer.reserve("".join(draft.reasoning), draft.answered)
        elif self._hold:
            self._write_whole(draft)
        for call in draft.calls.values():
            arguments = as_data("".join(draft.arguments[call]).strip())
            call.arguments = arguments if isinstance(arguments, dict) else {}
            self._writer.call(call)
            self._unstarted.append(call)

    # Calls.

    def _call(self, call_id: str, name: str, arguments: Any) -> Call:
        """The call as the client has it, after writing it if the client doesn't."""
        for calls in (self._unstarted, self._from_before):
            for call in calls:
                if call.stands_for(call_id, name):
                    calls.remove(call)
                    return call
        return self._new_call(call_id, name, arguments)

    def _new_call(self, call_id: str, name: str, arguments: Any) -> Call:
        call = Call(distinct_id(call_id, self._taken), name, arguments)
        self._write().call(call)
        return call

    def _give_up(self, call: Call) -> None:
        why = NOT_RUN if call in self._unstarted else UNKNOWN
        call.finish(ToolResult(call.id, call.name, why, is_error=True), self._show, why)
        self._writer.outcome(call)

    def _decided(self, event: events.ToolApprovalResolved) -> None:
        if event.approved:
            self._approved[event.invocation_id].add(event.id)
        else:
            call = self._call(event.id, event.name, event.arguments)
            call.deny()
            self._writer.outcome(call)

    def _started(self, event: events.InvokingTool, speaks: bool) -> None:
        run, tool_id = event.invocation_id, event.tool_invocation_id
        approved = event.tool_call_id in self._approved[run]
        self._approved[run].discard(event.tool_call_id)  # A later call may have the same id.
        if not (speaks or approved):
            self._reports_to[tool_id] = self._reports_to.get(self._works_for[run])
            return
        self._let_stand()
        visible = approved or covers(self._show.arguments, event.tool_name)
        arguments = event.arguments if visible else {}
        call = self._call(event.tool_call_id or tool_id, event.tool_name, arguments)
        self._running[tool_id] = self._reports_to[tool_id] = call
        if speaks and (delegate := _delegate(event)) and delegate.handoff:
            self._handoffs.add(tool_id)

    def _finished(self, event: events.ToolInvoked | events.ToolFailed) -> None:
        tool_id = event.tool_invocation_id
        if tool_id not in self._running or (tool_id in self._paused and _delegate(event)):
            return
        # A handoff runs alone, so later calls are its own: those of a pause that it turned down.
        while tool_id in self._handoffs and (last := next(reversed(self._running))) != tool_id:
            self._give_up(self._running.pop(last))
        call = self._running.pop(tool_id)
        if isinstance(event, events.ToolInvoked):
            call.finish(result_of(ToolCall(call.id, call.name), event.result), self._show)
        else:
            result = ToolResult(call.id, call.name, _as_told(event.exception), is_error=True)
            call.finish(result, self._show, UNKNOWN if _may_have_acted(event) else FAILED)
        self._writer.outcome(call)


def _delegate(
    event: events.InvokingTool | events.ToolInvoked | events.ToolFailed,
) -> Delegate | None:
    return Delegate.of(event.tool) if isinstance(event.tool, Tool) else None


def _was_cut_off(error: BaseException) -> bool:
    return isinstance(error, ToolTimeout) or not isinstance(error, Exception)


def _may_have_acted(event: events.ToolFailed) -> bool:
    """Then a person must not be told that it failed. A sub-agent may fail after its tools ran."""
    if isinstance(event.exception, ToolError):
        return event.exception.outcome_unknown
    return _was_cut_off(event.exception) or _delegate(event) is not None


def _as_told(error: BaseException) -> str:
    """In the words that a history has, which leave another exception's message out."""
    if isinstance(error, ToolError):
        return str(error)
    return UNKNOWN if _was_cut_off(error) else f"The tool raised {type(error).__name__}."
