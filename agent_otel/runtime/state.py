"""What a journal adds up to. `State.apply` is the only way to change it.

A journal's entries are messages and records. In a store or a history, each record rides on the
message before it, so that a history still counts as the conversation reads. A save that begins
with records puts them on a `tool` message with no parts.
"""

import zlib
from collections.abc import Iterable, Sequence

import attrs
import msgspec

from agent_otel.core import records
from agent_otel.core.messages import (
    ApprovalDecision,
    ApprovalRequest,
    Message,
    Part,
    Reasoning,
    Record,
    Text,
    ToolCall,
    ToolResult,
)
from agent_otel.core.results import ModelResponse, StopReason, rebuilt

Entry = Message | Record

FREE_SEARCH_STEPS = 5
"""Steps that only search and don't count towards `max_steps`."""


class CallState(msgspec.Struct):
    """One call of the latest answer."""

    call: ToolCall
    started: bool = True
    """It may have acted. That is so of every call in a history that has no records."""
    key: str | None = None
    offered: bool = True
    request: ApprovalRequest | None = None
    decision: ApprovalDecision | None = None
    sub_agent: list[Message] | None = None
    """The journal of its `as_tool()` sub-agent."""
    result: ToolResult | None = None
    suspended: bool = False

    @property
    def finished(self) -> bool:
        return self.result is not None and not self.suspended

    @property
    def approved(self) -> ToolCall:
        """The call, with the approver's arguments if they gave any."""
        if self.decision and self.decision.arguments is not None:
            return attrs.evolve(self.call, arguments=self.decision.arguments)
        return self.call


class RunProgress(msgspec.Struct):
    """How far one run has come, over all its attempts."""

    started: records.RunStarted | None = None
    prompted: bool = False
    steps: list[ModelResponse] = []
    steps_used: int = 0
    searches: int = 0
    repairs: int = 0
    last_was_empty: bool = False
    text: str = ""
    provider: str | None = None
    model: str | None = None
    called: set[str] = set()
    """The tools called in this turn, which is what meets a `tool_choice`."""
    unknown: list[records.OutcomeUnknown] = []
    spending: records.Spending | None = None
    ended: records.RunEnded | None = None
    length: int = 0
    """How many messages the conversation had when the run ended."""


class State:
    def __init__(self, history: Iterable[Message] = ()) -> None:
        self.run = RunProgress()
        self.runs: dict[str, RunProgress] = {}
        self.calls: dict[str, CallState] = {}
        """The calls of the latest answer, until the conversation moves on."""
        self.decisions: dict[str, ApprovalDecision] = {}
        self.task: Message | None = None
        """The latest prompt."""
        self.held: tuple[Message, ...] = ()
        self.answered: records.ModelAnswered | None = None
        self.compacted: records.Compacted | None = None
        self.usage_is_current = False
        """Whether the usage of `answered` tells the size of the view: none since a compaction."""
        self.tools_were_changed = False
        self.answer_stands = False
        """A run has ended since the latest answer, so its middleware has had its say."""
        self._messages: list[Message] = []
        self._records: list[tuple[int, Record]] = []
        """Each with the number of messages before it."""
        self._view: list[Message] = []
        self._viewed: tuple[Message, ...] | None = None
        self._results: Message | None = None
        self._answer: Message | None = None
        self._has_records = False
        """Whether the latest answer has records, which say which of its calls have started."""
        for message in history:
            if message.parts or message.role != "tool":  # Otherwise it only carries records.
                self.apply(message)
            for record in message.records:
                self.apply(record)

    # Reading.

    def view(self) -> tuple[Message, ...]:
        """What a model is sent."""
        if self._viewed is None:
            self._viewed = tuple(self._view) + self._open_results()
        return self._viewed

    def messages(self) -> list[Message]:
        """The conversation as users see it. Another `State` can be rebuilt from it."""
        messages = [*self._messages, *self._open_results()]
        riding: dict[int, list[Record]] = {}
        for before, record in self._records:
            riding.setdefault(max(before - 1, 0), []).append(record)
        last = len(messages) - 1
        for call in self.unfinished():
            notes = riding.setdefault(last, [])
            if call.sub_agent is not None:
                notes.append(records.SubAgentWrote(call.call.id, _as_reworded(call.sub_agent, {})))
            if call.suspended:
                notes.append(records.CallSuspended(call.call.id, call.started))
        return [carrying(m, riding[i]) if i in riding else m for i, m in enumerate(messages)]

    def unfinished(self) -> list[CallState]:
        return [call for call in self.calls.values() if not call.finished]

    def pending(self) -> list[ToolCall]:
        """The calls that wait for a decision, sub-agents' included."""
        waiting: list[ToolCall] = []
        for call in self.calls.values():
            if (call.request is None and call.sub_agent is None) or call.finished:
                continue
            if call.request and not call.decision:
                waiting.append(call.call)
            elif call.sub_agent:
                nested = State(call.sub_agent).pending()
                waiting += [inner for inner in nested if inner.id not in self.decisions]
        return waiting

    def may_know(self, name: str) -> bool:
        """Whether a run or an approval from before the last compaction may have had this id."""
        return self.compacted is not None and checksum(name) in self.compacted.earlier_ids

    def _open_results(self) -> tuple[Message, ...]:
        if self._results is None:
            if not (results := [call.result for call in self.calls.values() if call.result]):
                return ()
            self._results = Message("tool", results)
        return (self._results,)

    # Advancing.

    def apply(self, entry: Entry) -> None:
        self._viewed = None
        if not isinstance(entry, Message):
            self._apply_record(entry)
        elif entry.role == "tool":
            self._apply_results(entry)
        else:
            self._apply_turn(carrying(entry, ()) if entry.records else entry)

    def _apply_turn(self, message: Message) -> None:
        # A prompt that was added to a paused history by hand must not make the pause vanish.
        if self.calls and not (message.role == "user" and self.pending()):
            self._close_calls()
        self._messages.append(message)
        self._view.append(message)
        if message.role == "user":
            self.task, self.held = message, ()
            return
        self._answer, self._has_records, self.run.text = message, False, ""
        self.calls, self.answer_stands = {}, False
        for part in message.parts:
            if type(part) is ToolCall:
                self.calls[part.id] = CallState(part)
                self.run.called.add(part.name)
            elif type(part) is Text:
                self.run.text += part.text
        if not (self.calls or self.run.started):  # No record will say that this turn is over.
            self.run.called.clear()

    def _apply_results(self, message: Message) -> None:
        approvals: list[Part] = []
        strays: list[Part] = []
        for part in message.parts:
            if (
                type(part) is ToolResult
                and (call := self.calls.get(part.call_id))
                and not call.finished
            ):
                call.result, call.suspended, self._results = part, False, None
            elif isinstance(part, (ApprovalRequest, ApprovalDecision)):
                self._apply_approval(part)
                approvals.append(part)
            else:
                strays.append(part)
        if approvals:
            self._messages.append(Message("tool", approvals))
        if strays:  # From a history that was cut. Each format makes of them what it can.
            self._close_calls()
            self._messages.append(Message("tool", strays))
            self._view.append(self._messages[-1])

    def _apply_approval(self, part: ApprovalRequest | ApprovalDecision) -> None:
        call = self.calls.get(part.call_id)
        if isinstance(part, ApprovalDecision):
            self.decisions[part.call_id] = part
            self.run.steps_used = self.run.searches = 0
            if call and call.request:
                call.decision = part
        elif call and call.sub_agent is None:
            call.request = part
        if not self._has_records:
            # Version 1: no call starts before the decisions, and any may after.
            for each in self.calls.values():
                each.started = isinstance(part, ApprovalDecision)

    def _apply_record(self, record: Record) -> None:
        run = self.run
        match record:
            case records.ModelAnswered():
                self._apply_answer(record)
            case records.Spending():
                run.spending = record
            case records.CallStarted() if (
                call := self.calls.get(record.call_id)
            ) and not call.finished:
                call.started, call.key = True, record.key
                call.result, call.suspended, self._results = None, False, None
            case records.RunStarted():
                self._apply_start(record)
            case records.Prompted():
                run.prompted, run.steps_used = True, 0
            case records.RunEnded():
                if record.stop_reason is not StopReason.APPROVAL:
                    self._close_calls()
                if record.text is not None:
                    run.text = record.text
                self.answer_stands = True
                run.ended, run.length = record, len(self._messages) + len(self._open_results())
            case records.CallSuspended() if call := self.calls.get(record.call_id):
                call.suspended, call.started = True, record.started
                return  # `messages()` writes these two anew, for as long as the call is open.
            case records.SubAgentWrote() if call := self.calls.get(record.call_id):
                call.sub_agent = call.sub_agent or []
                call.sub_agent += record.messages
                return
            case records.CallsGivenUp():
                self._close_calls()
            case records.OutcomeUnknown():
                run.unknown.append(record)
            case records.PromptHeld():
                run.prompted, self.held = True, record.messages
            case records.Aside():
                self._apply_aside(record)
                if record.reason == "replaced":
                    return
            case records.Reworded() if answer := self._answer:
                self._answer, run.text = reworded(answer, record.text), record.text
                for messages in (self._messages, self._view):
                    messages[:] = [self._answer if m is answer else m for m in messages]
                if run.steps:
                    run.steps[-1] = rebuilt(run.steps[-1], self._answer, raw=None)
            case records.Compacted():
                self._close_calls()
                self._view, self.compacted, self.usage_is_current = (
                    list(record.messages),
                    record,
                    False,
                )
        self._records.append((len(self._messages), record))

    def _apply_start(self, record: records.RunStarted) -> None:
        before = self.run
        if record.again and (run := self.runs.get(record.invocation_id)):
            if run.ended:  # What it said as it paused has been given, and is not said again.
                run.text = ""
            if run is not before:
                run.unknown += before.unknown  # That run found out what this one had left.
        else:
            run = self.runs[record.invocation_id] = RunProgress()
            # What an unfinished turn has done binds the run that carries it on.
            reason = before.ended.stop_reason if before.ended else None
            unprompted = record.prompt is None and reason in (None, StopReason.ABANDONED)
            if unprompted or reason is StopReason.APPROVAL:
                run.unknown = list(before.unknown)
            if unprompted or reason in (None, StopReason.APPROVAL):
                run.called = set(before.called)
        run.started, run.ended, self.run = record, None, run
        self._has_records = self._has_records or any(
            not call.started for call in self.calls.values()
        )

    def _apply_answer(self, record: records.ModelAnswered) -> None:
        run, response = self.run, record.response
        if self._answer is not None and not response.message.parts:  # They are stored apart.
            response = rebuilt(response, self._answer, response.raw)
        run.steps.append(response)
        run.last_was_empty = self._answer is None
        self._has_records, self.tools_were_changed = True, record.tools_were_changed
        if record.model is not None:
            run.provider, run.model = record.provider, record.model
            self.answered, self.usage_is_current = record, True
        for call in self.calls.values():
            call.started, call.offered = False, call.call.id not in record.unoffered
            if not call.offered:
                run.called.discard(call.call.name)
        if record.only_searched and run.searches < FREE_SEARCH_STEPS:
            run.searches += 1
        elif self.calls:
            run.steps_used += 1

    def _apply_aside(self, record: records.Aside) -> None:
        self._close_calls()
        self._view += record.messages
        self._answer = record.messages[0] if record.messages else None
        self.run.repairs += record.reason == "repair"
        self.run.text = ""

    def _close_calls(self) -> None:
        for results in self._open_results():
            self._messages.append(results)
            self._view.append(results)
        self.calls, self._results = {}, None


def carrying(message: Message, riding: Iterable[Record]) -> Message:
    return Message(message.role, message.parts, message.source, records=tuple(map(bare, riding)))


def reworded(answer: Message, text: str) -> Message:
    """An answer's calls under other words. It is no longer the provider's own, signed one."""
    rest = [part for part in answer.parts if type(part) not in (Text, Reasoning)]
    return Message("assistant", [Text(text), *rest] if text else rest)


def _as_reworded(
    journal: Sequence[Message], texts: dict[tuple[str, ...], str], path: tuple[str, ...] = ()
) -> tuple[Message, ...]:
    """A sub-agent's journal without the words that its `Reworded` records overrule.

    It is read backwards, since those of a deeper sub-agent come in a later save than the answer.
    `texts` has the ones still to be placed, by the `path` of call ids that leads to their journal.
    """
    messages = []
    for message in reversed(journal):
        riding = []
        for record in reversed(message.records):
            if type(record) is records.Reworded:
                texts.setdefault(path, record.text)
            elif type(record) is records.SubAgentWrote:
                inner = _as_reworded(record.messages, texts, (*path, record.call_id))
                record = records.SubAgentWrote(record.call_id, inner)
            riding.append(record)
        if message.role == "assistant" and path in texts:
            message = reworded(message, texts.pop(path))
        messages.append(carrying(message, reversed(riding)))
    return tuple(reversed(messages))


def bare(record: Record) -> Record:
    """An answer's record leaves the process without a copy of its text, or its headers."""
    if not isinstance(record, records.ModelAnswered):
        return record
    response = rebuilt(record.response, records.STORED_APART, raw=None)
    return msgspec.structs.replace(record, response=response)


def checksum(name: str) -> str:
    return f"{zlib.crc32(name.encode(errors='replace')):08x}"


def pending_approvals(messages: Iterable[Message]) -> list[ToolCall]:
    """The calls that a history waits on, each with the `id` that `decisions=` takes."""
    return State(messages).pending()


def transcript(stored: Iterable[Message]) -> list[Message]:
    """What a store was given, as `result.messages` shows it: one message an answer's results."""
    return State(stored).messages()
