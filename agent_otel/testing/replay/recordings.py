"""Lays the model calls of one of our runs out as turns for `Replay`."""

import os

import attrs

from agent_otel.core.codec import Json
from agent_otel.core.messages import Message
from agent_otel.core.results import ModelResponse
from agent_otel.runtime.answers import is_empty
from agent_otel.telemetry import attributes as names
from agent_otel.testing.replay.reading import (
    choices,
    failure_of,
    is_summary,
    outermost,
    overflowed,
    read_messages,
    recorded,
    runs_named,
    was_answered,
    whole_number,
)
from agent_otel.traces import conventions
from agent_otel.traces.calls import ModelCall
from agent_otel.traces.conventions import is_ours
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span


@attrs.frozen
class Turn:
    """A `chat` span. One with no answer overflowed, was stopped, or ended its run."""

    span: Span
    step: int
    answer: ModelResponse | None
    compaction: Span | None
    """The first `compact` span since the turn before."""
    sent: list[Json] | None
    """The new messages, before any compaction. None if they are not to be compared."""

    @property
    def is_summary(self) -> bool:
        return is_summary(self.span)

    @property
    def is_empty(self) -> bool:
        return bool(self.answer and not self.answer.tool_calls and is_empty(self.answer.message))

    @property
    def is_asked_again(self) -> bool:
        """Then the next request has nothing new but the library's own words and cuts."""
        return self.is_empty or overflowed(self.span)


@attrs.define(eq=False)
class Recording:
    """One agent's run, and how far it has been played."""

    run: Run
    parent: Recording | None
    turns: list[Turn] = attrs.Factory(list)
    children: list[Recording] = attrs.Factory(list)
    played: int = 0
    claims: int = 0
    """How many runs have played it. A durable run is played by one for each of its attempts."""
    failed_again: bool = False
    """The next turn's failure has been raised. The turn stays, for the run's retries."""
    seen: tuple[Message, ...] = ()
    """The messages of the last request that was answered."""
    compactions_seen: int = 0
    """How often the playing run had been compacted by the last turn."""

    @property
    def span(self) -> Span:
        return self.run.span

    @property
    def name(self) -> str:
        return self.span.text(names.AGENT_NAME)

    @property
    def call_id(self) -> str | None:
        """Of the tool call that started it."""
        if names.PARENT_TOOL_INVOCATION_ID not in self.span.attributes:
            return None
        tools = (span for span in self.span.ancestors() if names.TOOL_CALL_ID in span.attributes)
        return next((span.text(names.TOOL_CALL_ID) for span in tools), None)

    @property
    def is_free(self) -> bool:
        return self.claims < len(self.run.attempts)

    @property
    def cancelled(self) -> bool:
        return self.span.text(names.ERROR_TYPE) == "CancelledError"

    @property
    def unplayed(self) -> list[Turn]:
        if self._is_excused:
            return []
        owed = (turn for turn in self.turns[self.played :] if not turn.is_summary)
        return [t for t in owed if t.answer or (failure_of(t.span) and not self.failed_again)]

    @property
    def _is_excused(self) -> bool:
        """Whether this is a sub-agent that a faithful replay need not play to its end."""
        if (parent := self.parent) is None:
            return False
        if self.cancelled:  # How far it gets is a matter of timing.
            return True
        if self.claims:
            return False
        # A resumed run first finishes its calls. Their results are in the recorded history.
        came_first = any(self.span.end <= turn.span.start for turn in parent.turns[:1])
        return (came_first and self.call_id is not None) or parent._is_excused

    def upcoming(self, compacting: bool) -> Turn | None:
        """The turn for the next request. A summary that the run has no need of is passed over."""
        waiting = (turn for turn in self.turns[self.played :] if compacting or not turn.is_summary)
        return next(waiting, None)

    def claim(self) -> None:
        """A run begins to play it: the first, or a durable run's next attempt."""
        self.claims += 1
        if self.failed_again:  # That failure ended the attempt before.
            self.played += 1
        self.failed_again, self.compactions_seen = False, 0

    def place(self, step: int) -> str:
        caller = f" (called by {self.parent.name})" if self.parent else ""
        return f"step {step} of {self.name}{caller}"


def read_recordings(
    path: str | os.PathLike[str], wanted: str | None, strict: bool
) -> list[Recording]:
    """A run and all those inside it, outermost first."""
    found = runs_named(path, wanted, _is_our_run)
    if len(found) > 1:
        raise ValueError(f"it has {len(found)} runs. {choices(found)}")
    if not found or _lost_its_span(found[0]):
        raise ValueError(
            "it has no invoke_agent span from agent_otel. Download the whole trace, "
            "or use FakeProvider.from_trace for another framework's."
        )
    recordings = [Recording(found[0], None)]
    for recording in recordings:
        inside = outermost(recording.run.sub_runs, _is_our_run)
        recording.children = [Recording(run, recording) for run in inside]
        recordings += recording.children
        for attempt in recording.run.attempts:
            steps = {whole_number(span, names.STEP_NUMBER) for span in attempt.children} - {None}
            if lost := set(range(len(steps))) - steps:
                place = recording.place(min(lost))
                raise ValueError(f"{place} is missing. Download the whole trace.")
        _read_turns(recording, strict)
    if not any(recording.turns for recording in recordings):
        raise ValueError("the run has no chat span. Download the whole trace.")
    return recordings


def _is_our_run(run: Run) -> bool:
    return is_ours(run.span) and conventions.kind(run.span) == "agent"


def _lost_its_span(run: Run) -> bool:
    """A run that is stuck or was killed has no span either, but then a step is unfinished too."""
    ended = (span.name == "step" and not span.unfinished for span in run.span.children)
    return run.span.unfinished and all(ended)


def _read_turns(recording: Recording, strict: bool) -> None:
    run, turns = recording.run, recording.turns
    calls = {s: call for call in run.own_model_calls for s in call.spans if is_ours(s)}
    chats = [span for span in calls if not span.unfinished]
    last_by_attempt = {
        next((span for span in chat.ancestors() if span in run.attempts), None): chat
        for chat in chats
    }
    compactions = [span for span in run.spans if conventions.kind(span) == "compaction"]
    previous: Turn | None = None
    for chat in chats:
        # A failure that another model overcame is left out.
        if not (was_answered(chat) or overflowed(chat) or chat in last_by_attempt.values()):
            continue
        steps = (whole_number(span, names.STEP_NUMBER) for span in chat.ancestors())
        step = next((number for number in steps if number is not None), len(turns))
        place = recording.place(step)
        answer = _answer(calls[chat], chat, place) if was_answered(chat) else None
        compaction = sent = None
        if not is_summary(chat):
            since = previous.span.end if previous else 0
            compaction = next((s for s in compactions if since <= s.start <= chat.start), None)
            if not (previous and previous.is_asked_again):
                sent = _sent(compaction or chat, place, strict)
        turns.append(Turn(chat, step, answer, compaction, sent))
        previous = previous if turns[-1].is_summary else turns[-1]


def _answer(call: ModelCall, chat: Span, place: str) -> ModelResponse:
    output = read_messages(recorded(chat, names.OUTPUT_MESSAGES, place))
    usage = call.usage
    return ModelResponse(
        Message("assistant", [part for message in output for part in message.parts]),
        attrs.evolve(usage, cache_read_tokens=0) if chat.flag(names.CACHE_MISSED) else usage,
        next(iter(chat.strings(names.FINISH_REASONS)), "stop"),
        chat.text(names.RESPONSE_ID) or None,
        chat.text(names.RESPONSE_MODEL) or None,
        service_tier=chat.text(names.SERVICE_TIER) or None,
    )


def _sent(span: Span, place: str, strict: bool) -> list[Json] | None:
    if was_answered(span) and names.INPUT_OFFSET not in span.attributes:
        return None  # A hand-written loop need not pass its messages.
    try:
        return recorded(span, names.INPUT_MESSAGES, place)
    except ValueError:
        if strict:
            raise
    return None
