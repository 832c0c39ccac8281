"""A stored conversation, as a client sees it."""

import base64
from collections.abc import Iterable, Sequence

import attrs

from agent_otel.core import codec
from agent_otel.core.messages import SEARCH_TOOL, Attachment, Message, Part, Record, Text
from agent_otel.core.records import CallsGivenUp, OutcomeUnknown, Reworded, RunEnded, RunStarted
from agent_otel.frontends.view import (
    FAILED,
    STORED,
    Call,
    Show,
    covers,
    distinct_id,
    reasoning_of,
    run_metadata,
)
from agent_otel.runtime.outcomes import NOT_RUN, UNKNOWN
from agent_otel.runtime.state import CallState, State


@attrs.frozen
class Question:
    id: str
    parts: list[str | Attachment]


@attrs.frozen
class Answer:
    """One step: what a model said, and the calls that it made."""

    id: str
    metadata: codec.Json
    reasoning: str = ""
    text: str = ""
    calls: list[Call] = attrs.Factory(list)


def origin_of(messages: Iterable[Message], invocation_id: str) -> dict[str, str] | None:
    """The origin of one of this conversation's runs, for `score()`. None for any other id."""
    origins = [
        record.origin
        for message in messages
        for record in message.records
        if type(record) is RunStarted and record.invocation_id == invocation_id
    ]
    return origins[-1] if origins else None


def conversation(messages: Sequence[Message], show: Show) -> list[Question | Answer]:
    """The calls that wait for approval, sub-agents' too, come last, in a step of their own."""
    seen: list[Question | Answer] = []
    metadata: codec.Json = {}
    state = State()
    made: list[_MadeCall] = []
    latest: list[_MadeCall] = []
    for position, message in enumerate(messages):
        state.apply(message)
        message_id = f"{STORED}{position}"
        if message.role == "user":
            seen.append(Question(message_id, _asked(message.parts)))
        elif message.role == "assistant":
            thoughts = reasoning_of(message) if show.reasoning else ""
            seen.append(answer := Answer(message_id, metadata, thoughts, message.text))
            latest = [_MadeCall(answer, each) for each in state.calls.values()]
            made += latest
        for record in message.records:
            if type(record) is RunEnded and record.text and state.answer_stands:
                # Middleware spoke at a sub-agent's later pause, which has no answer of its own.
                seen.append(Answer(f"{message_id}-{len(seen)}", metadata, text=record.text))
            state.apply(record)
            if type(record) is RunStarted:
                metadata = run_metadata(record.origin)
            elif type(record) is Reworded and seen and type(said := seen[-1]) is Answer:
                seen[-1] = attrs.evolve(said, reasoning="", text=record.text)
            for each in latest:
                each.note(record)

    taken: set[str] = set()
    for each in made:
        if each.state.call.name != SEARCH_TOOL and not each.is_waiting:
            each.answer.calls.append(each.shown(taken, show))
    waiting = [
        Call(distinct_id(call.id, taken), call.name, call.arguments, "waiting", approval_id=call.id)
        for call in state.pending()
    ]
    seen.append(Answer(f"{STORED}{len(messages)}", metadata, calls=waiting))
    return [e for e in seen if isinstance(e, Question) or e.reasoning or e.text or e.calls]


@attrs.define
class _MadeCall:
    answer: Answer
    state: CallState
    in_doubt: bool = False
    """It may have acted, though its result is an error."""

    @property
    def is_waiting(self) -> bool:
        return bool(self.state.request and not (self.state.decision or self.state.result))

    def note(self, record: Record) -> None:
        if (type(record) is CallsGivenUp and self.state.call.id in record.call_ids) or (
            type(record) is OutcomeUnknown and record.key == self.state.key
        ):
            self.in_doubt = True

    def shown(self, taken: set[str], show: Show) -> Call:
        state, made = self.state, self.state.call
        call = Call(distinct_id(made.id, taken), made.name)
        if state.request:
            call.approval_id = made.id
        if state.request or covers(show.arguments, made.name):
            call.arguments = made.arguments
        if state.decision and not state.decision.approved:
            call.deny()
        elif result := state.result:
            # A history from 0.1.0 has no records, and says it only in words.
            unknown = self.in_doubt or state.suspended or result.content == UNKNOWN
            in_brief = UNKNOWN if unknown else FAILED
            call.finish(result, show, in_brief if state.started else NOT_RUN)
        return call


def _asked(parts: Iterable[Part]) -> list[str | Attachment]:
    """Files that the service attached by URL are left out: such a URL may be signed."""
    asked = [part.text if type(part) is Text else part for part in parts]
    return [p for p in asked if isinstance(p, str) or (type(p) is Attachment and p.data)]


def base64_of(file: Attachment) -> str:
    return base64.b64encode(file.data or b"").decode()
