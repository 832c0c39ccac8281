"""Plays back the model's side of a recorded run. The tools really run."""

import asyncio
import os
import threading
from typing import Any, NoReturn

import attrs

from agent_otel.core.errors import ContextOverflow
from agent_otel.core.messages import Message, Prompt, Text
from agent_otel.core.model import ModelInfo, ModelRequest
from agent_otel.core.records import ModelAnswered, Prefix
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage
from agent_otel.runtime.run import Run, current
from agent_otel.telemetry import attributes as names
from agent_otel.testing.replay.comparison import begins_with, compare, departure
from agent_otel.testing.replay.reading import (
    failure_of,
    naming_the_file,
    read_messages,
    recorded,
    whole_number,
)
from agent_otel.testing.replay.recordings import Recording, Turn, read_recordings
from agent_otel.testing.script import ScriptError, stream
from agent_otel.traces import messages
from agent_otel.traces.tree import Span

_NOTHING = ModelResponse(Message("assistant", ()), Usage(0, 0))


class Replay:
    """A recorded model. Give the same one to the agent and to its sub-agents.

    `prompt` and `history` are what the recorded run began with.
    """

    supports_tool_search = True

    def __init__(self, path: str | os.PathLike[str], run: str | None, strict: bool) -> None:
        with naming_the_file(path):
            self._recordings = read_recordings(path, run, strict)
            self.prompt, self.history = _opening(self._recordings[0])
        self._strict = strict
        self._playing: dict[Run | None, Recording] = {}
        self._departures: list[ScriptError] = []
        self._lock = threading.Lock()
        self.requests: list[ModelRequest] = []
        chats = [turn.span for recording in self._recordings for turn in recording.turns]
        self._first_chat = chats[0]
        self._unpriced = {
            chat.text(names.REQUEST_MODEL)
            for chat in chats
            if chat.number(names.INPUT_TOKENS) and chat.number(names.COST) is None
        }

    def __repr__(self) -> str:
        return f"Replay({self.model!r})"

    # Each call goes under the name of the model that answered it, and so costs the same.

    @property
    def provider(self) -> str:
        return self._upcoming_chat().text(names.PROVIDER)

    @property
    def model(self) -> str:
        return self._upcoming_chat().text(names.REQUEST_MODEL)

    @property
    def info(self) -> ModelInfo:
        """The recorded model's window where that run was compacted, and a price if it had one."""
        turn = self._upcoming()
        sized = turn and (turn.span if turn.is_summary else turn.compaction)
        window = whole_number(sized, names.CONTEXT_WINDOW) if sized else None
        return ModelInfo(list_prices=self.model not in self._unpriced, context_window=window)

    @property
    def remaining(self) -> int:
        return sum(len(recording.unplayed) for recording in self._recordings)

    def assert_finished(self) -> None:
        """Fail if the run ended before the recording did, or departed and the error was caught."""
        if self._departures:
            raise self._departures[0]
        for recording in self._recordings:
            if unplayed := recording.unplayed:
                raise departure(recording.place(unplayed[0].step), "the run never got there.")

    async def complete(self, request: ModelRequest, /) -> ModelResponse:
        self.requests.append(request)
        try:
            response = await self._play(request, _current_run())
        except ScriptError as error:
            self._departures.append(error)
            raise
        await stream(response.message.parts, request.deltas)
        return response

    def _upcoming_chat(self) -> Span:
        turn = self._upcoming()
        return turn.span if turn else self._first_chat

    def _upcoming(self) -> Turn | None:
        if (run := _current_run()) is None:
            return None
        recording = self._playing.get(run) or next(iter(self._candidates(run)), None)
        if not recording or not recording.turns:
            return None
        return recording.upcoming(run.watcher.compacting) or recording.turns[-1]

    def _candidates(self, run: Run | None) -> list[Recording]:
        """The recordings that a run which has just begun could be, the likeliest first."""
        if run is None:
            return [top for top in self._recordings[:1] if top.is_free]
        above = run.parent
        while above and above not in self._playing:
            above = above.parent
        # A resumed run starts its sub-agents before it asks anything itself.
        pool = self._playing[above].children if above else self._recordings
        found = [r for r in pool if r.is_free and r.name == run.config.name]
        call_id = run.parent_call.call_id if run.parent_call else None
        if same_call := [r for r in found if r.call_id == call_id]:
            return same_call
        # The first run to begin is the recorded one, even if its agent has been renamed.
        return found if found or self._playing else self._candidates(None)

    def _claim(self, run: Run | None, request: ModelRequest) -> Recording:
        with self._lock:
            if run not in self._playing:
                if not (candidates := self._candidates(run)):
                    raise departure(
                        f"the start of {run.config.name if run else 'a run'}",
                        "the recording has no such run left. It can be played only once.",
                    )
                # One tool call may start several sub-agents, in any order.
                alike = (r for r in candidates if begins_with(r, request, run))
                recording = next(alike, candidates[0]) if len(candidates) > 1 else candidates[0]
                recording.claim()
                self._playing[run] = recording
            return self._playing[run]

    async def _play(self, request: ModelRequest, run: Run | None) -> ModelResponse:
        recording = self._claim(run, request)
        compacting = run is not None and run.watcher.compacting
        turn = recording.upcoming(compacting)
        if compacting and not (turn and turn.is_summary):
            return _NOTHING  # How many requests a summary takes is the library's own affair.
        if turn is None:
            if recording.turns and recording.turns[-1].is_empty:
                return _NOTHING  # In a trace from 0.1.0, the first empty answer ends the run.
            await _outlast_if_cancelled(recording)
            place = recording.place(run.watcher.step_number if run else recording.played)
            span = recording.span
            ending = span.text(names.ERROR_TYPE) or span.text(names.STOP_REASON) or "unfinished"
            raise departure(place, f"the recorded run had ended ({ending}) before this step.")
        if self._strict and not compacting:
            compare(recording, turn, request, run)
        error = failure_of(turn.span)
        if error and not isinstance(error, ContextOverflow):
            recording.failed_again = True
            raise error
        recording.played = recording.turns.index(turn, recording.played) + 1
        if run and not compacting:
            recording.compactions_seen = len(run.watcher.compacted_from)
        if error:
            raise error
        if turn.answer is None:
            await _cut_off(recording, turn, request)
        if not compacting:
            recording.seen = request.messages
        return turn.answer


async def _cut_off(recording: Recording, turn: Turn, request: ModelRequest) -> NoReturn:
    """Play a call that was cancelled, or whose stream was stopped, and wait for the same again."""
    await _outlast_if_cancelled(recording)
    if request.deltas:
        said = messages.parts_of(messages.answered(turn.span), "text")
        await stream([Text(messages.text_of(said))], request.deltas)
        await _outlast(turn.span)
    ending = turn.span.text(names.ERROR_TYPE) or "a stream that was left"
    raise departure(recording.place(turn.step), f"the recorded call ended in {ending}.")


async def _outlast_if_cancelled(recording: Recording) -> None:
    """A sub-agent is cancelled when its tool times out, or a sibling fails."""
    if recording.cancelled and recording.parent and not recording.parent.cancelled:
        await _outlast(recording.span)


async def _outlast(span: Span) -> None:
    """Wait to be cancelled, as the recorded span was."""
    await asyncio.sleep(span.length / 1e9 + 1)


def _opening(top: Recording) -> tuple[Prompt | None, list[Message]]:
    """The prompt and the history that a recorded run began with."""
    first = next((turn for turn in top.turns if not turn.is_summary), None)
    history = read_messages(first.sent or []) if first else []
    if history and history[-1].role != "user":  # It went on from a pause or a failure.
        return None, history
    asked = history[-1:]
    # The run's own span has the prompt as the caller gave it, before any middleware.
    if messages.is_intact(began := top.run.attempts[0], names.INPUT_MESSAGES):
        asked = read_messages(recorded(began, names.INPUT_MESSAGES, f"the start of {top.name}"))
    parts: list[Any] = [p.text if type(p) is Text else p for m in asked for p in m.parts]
    prompt = parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts
    return prompt or None, _with_usage(history, top.turns)[:-1]


def _with_usage(view: list[Message], turns: list[Turn]) -> list[Message]:
    """Whether a run is compacted at its start depends on the usage that its history records.

    A trace has no such records, so this makes one that leads to the same decision.
    """
    if len(view) < 2:
        return view
    first = turns[0]
    compactions = (turn.compaction for turn in turns if turn.step == first.step)
    compaction = next(filter(None, compactions), None)
    tokens = whole_number(compaction, names.TOKENS_BEFORE) if compaction else 1
    response = ModelResponse(Message("assistant", ()), Usage(tokens))
    provider, model = map(first.span.text, (names.PROVIDER, names.REQUEST_MODEL))
    prefix = Prefix(instructions=0, tools=0, length=len(view), first_and_last=0, time=0)
    record = ModelAnswered(response, provider, model, prefix=prefix)
    return [attrs.evolve(view[0], records=(record,)), *view[1:]]


def _current_run() -> Run | None:
    now = current.get()
    return now.run if now else None
