"""The answers of any framework's recorded runs, as a script for a `FakeProvider`."""

import os
import threading
from collections.abc import Iterator
from typing import Any

import attrs

from agent_otel.core.codec import Json
from agent_otel.core.errors import ContextOverflow, ProviderError
from agent_otel.core.messages import Part, Reasoning, Text, ToolCall, search_query
from agent_otel.runtime.compaction import summaries
from agent_otel.telemetry import attributes as names
from agent_otel.testing.replay.reading import (
    failure_of,
    is_summary,
    naming_the_file,
    overflowed,
    recorded,
    runs_named,
    was_answered,
)
from agent_otel.testing.script import Reply, ScriptError, Search
from agent_otel.traces import conventions, messages
from agent_otel.traces.calls import ModelCall
from agent_otel.traces.conventions import is_ours
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span

_SUMMARY_REQUEST = summaries.INSTRUCTIONS.partition("{")[0]


@attrs.frozen
class _Answer:
    reply: Reply
    start: int
    is_summary: bool
    cues: set[str]
    """The texts and call ids of the last message that it answered."""


class RecordedAnswers:
    """A script function. It plays answers in their order, and compares no request.

    Only agents that ran side by side are told apart, by the last message that each had sent.
    """

    def __init__(self, path: str | os.PathLike[str], run: str | None) -> None:
        self._name = os.fspath(path)
        self._lock = threading.Lock()
        with naming_the_file(path):
            runs = [each for top in runs_named(path, run, lambda _: True) for each in top.family]
            self._waiting = {run: answers for run in runs if (answers := [*_answers(run)])}
            if not self._waiting:
                raise ValueError("it has no model call that was answered.")

    def __call__(self, body: Json) -> Reply:
        said = _strings(body)
        with self._lock:
            waiting = self._waiting
            if not (runs := sorted(waiting, key=lambda run: waiting[run][0].start)):
                raise ScriptError(f"The client asked for more answers than {self._name} has.")
            side_by_side = (run for run in runs if _outer(run).start < _outer(runs[0]).end)
            cued = (run for run in side_by_side if (cues := waiting[run][0].cues) and cues <= said)
            run = next(cued, runs[0])
            wants_summary = any(text.startswith(_SUMMARY_REQUEST) for text in said)
            reply = _take(waiting[run], wants_summary)
            if not waiting[run]:
                del waiting[run]
            return reply


def _take(answers: list[_Answer], wants_summary: bool) -> Reply:
    """How many requests one of our compactions takes depends on the format, so those may differ."""
    if wants_summary and not answers[0].is_summary:
        return Reply()
    while answers[0].is_summary and answers[1:] and not wants_summary:
        del answers[0]
    error = answers[0].reply.error
    if error is not None and not isinstance(error, ContextOverflow):
        return answers[0].reply  # It stays, for the client's retries.
    return answers.pop(0).reply


def _outer(run: Run) -> Span:
    """The tool call that started a run, or else the run's own span."""
    caller = run.span.parent
    return caller if caller and conventions.kind(caller) == "tool" else run.span


def _strings(body: Json) -> set[str]:
    values: list[Any] = [body]
    for value in values:  # It grows.
        if isinstance(value, (list, dict)):
            values += value.values() if isinstance(value, dict) else value
    return {value for value in values if isinstance(value, str)}


def _answers(run: Run) -> Iterator[_Answer]:
    calls = [call for call in run.own_model_calls if not call.is_embedding]
    last_call = calls[-1] if calls and run.parent is None else None
    for number, call in enumerate(calls, 1):
        if was_answered(call.span):
            reply = _reply(call, f"model call {number} of {run.label}")
        elif (overflowed(call.span) or call is last_call) and (error := _failure(call)):
            reply = Reply(error=error)
        else:
            continue
        last = messages.without_system(call.sent)[-1:]
        cues = [part.get("id") or part.get("content") for m in last for part in m["parts"]]
        texts = {cue for cue in cues if isinstance(cue, str)}
        yield _Answer(reply, call.span.start, is_summary(call.span), texts)


def _failure(call: ModelCall) -> ProviderError | None:
    return next(filter(None, map(failure_of, call.spans)), None)


def _reply(call: ModelCall, place: str) -> Reply:
    if ours := next(filter(is_ours, call.spans), None):
        recorded(ours, names.OUTPUT_MESSAGES, place)
    if not (choices := call.answered):
        raise ValueError(
            f"{place} has no answer that can be read. Record it with the instrumentation's "
            "content capture on, and check that no backend cut it."
        )
    # Some libraries write each item of one answer as a message of its own.
    shown = [part for message in choices for part in message["parts"]]
    parts = tuple(filter(None, (_part(part, shown) for part in shown)))
    reason = call.finish_reason if call.finish_reason in ("length", "content_filter") else None
    return Reply(parts, call.usage if call.usage.input_tokens else None, reason)


def _part(part: Json, answer: list[Json]) -> Part | Search | None:
    """None for what a fake cannot send, such as the work of a provider's web search."""
    kind, text = part["type"], str(part.get("content") or "")
    if kind in ("text", "reasoning", "thinking") and text:
        return Text(text) if kind == "text" else Reasoning(text)
    if kind == "tool_call":
        arguments: Any = part["arguments"] or {}
        call = ToolCall(str(part["id"] or ""), part["name"])
        if isinstance(arguments, dict):
            return attrs.evolve(call, arguments=arguments)
        return attrs.evolve(call, malformed=str(arguments))
    match part:
        case {"id": search_id, "server_tool_call_response": {"tools_found": [*found]}}:
            calls = {p["id"]: p["server_tool_call"] for p in answer if "server_tool_call" in p}
            return Search(search_query(calls.get(search_id, {}).get("arguments", {})), tuple(found))
    return None
