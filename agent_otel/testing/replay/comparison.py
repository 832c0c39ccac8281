"""Finds where a run departs from its recording, and says how."""

import itertools
from collections.abc import Iterator, Sequence

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.messages import HostedResult, Message
from agent_otel.core.model import ModelRequest
from agent_otel.runtime.run import Run
from agent_otel.telemetry import attributes as names, content
from agent_otel.telemetry.redaction import Redact, Scrubber
from agent_otel.telemetry.shortening import CUT_MARK, body_of, digest
from agent_otel.testing.replay.reading import with_stand_in
from agent_otel.testing.replay.recordings import Recording, Turn
from agent_otel.testing.script import ScriptError
from agent_otel.traces.messages import shared_start


def departure(place: str, how: str) -> ScriptError:
    return ScriptError(f"The run departs from the recording at {place}: {how}")


def _uncompacted(request: ModelRequest, run: Run | None, seen: int) -> tuple[Message, ...]:
    """The request's messages as they were before the compactions that came after `seen` others."""
    return next(iter(run.watcher.compacted_from[seen:] if run else ()), request.messages)


def begins_with(recording: Recording, request: ModelRequest, run: Run | None) -> bool:
    turn = recording.upcoming(compacting=False)
    if turn is None:
        return False
    return turn.sent is None or not _difference(turn.sent, _uncompacted(request, run, 0), run)


def compare(recording: Recording, turn: Turn, request: ModelRequest, run: Run | None) -> None:
    """Raise `ScriptError` unless `request` is the one that `turn` answered."""
    place = recording.place(turn.step)
    for child in recording.children:
        if child.span.end <= turn.span.start and child.unplayed:
            raise departure(
                place,
                f"{child.name} has a recorded step {child.unplayed[0].step} before this, "
                "which was not played. If that agent ran, give it this model too.",
            )
    if turn.sent is not None:
        view = _uncompacted(request, run, recording.compactions_seen)
        # A span holds only what is new, unless the history was rewritten.
        has_only_new = (turn.compaction or turn.span).number(names.INPUT_OFFSET)
        skip = len(recording.seen) if has_only_new else 0
        if view[:skip] != recording.seen[:skip]:
            raise departure(place, "earlier messages were rewritten.")
        if how := _difference(turn.sent, view[skip:], run):
            raise departure(place, how)
    is_compacted = run is not None and len(run.watcher.compacted_from) > recording.compactions_seen
    if is_compacted != (turn.compaction is not None) and _has_true_sizes(recording, run):
        only = "this run" if is_compacted else "the recorded run"
        raise departure(place, f"only {only} was compacted here. Check compaction=.")
    calls = turn.answer.tool_calls if turn.answer else []
    was_last = turn.span.parent and turn.span.parent.flag(names.STEP_FINAL)
    if calls and request.tool_choice == "none" and not was_last:
        raise departure(
            place,
            f"the recorded model called {calls[0].name}, but this step allows no tool. "
            "Check max_steps and tool_choice.",
        )


def _has_true_sizes(recording: Recording, run: Run | None) -> bool:
    """An answer comes back shorter if it was redacted or held a provider's own tool's results.

    Then a compaction may come at another step, and that is no departure.
    """
    answers = (turn.answer.message for turn in recording.turns if turn.answer)
    has_hosted = any(type(part) is HostedResult for answer in answers for part in answer.parts)
    return not (has_hosted or _redactor(run))


def _redactor(run: Run | None) -> Redact | None:
    return (run.privacy.redact if run else None) or content.default_redact


@attrs.frozen
class _Said:
    """What a part is and says. Call ids are left out, since a run may rename them."""

    what: str
    text: str
    digest: str | None = None

    def is_met_by(self, now: _Said) -> bool:
        is_same = self.text == now.text or self.digest == digest(now.text.encode())
        return is_same and self.what == now.what


def _difference(recorded: list[Json], sent: Sequence[Message], run: Run | None) -> str | None:
    """The first way in which `sent` is not what was recorded."""
    redact = _redactor(run)
    plain = [*_said(Scrubber(None).messages(sent))]
    redacted = [*_said(Scrubber(redact).messages(sent))] if redact else plain
    # What came from the recording is redacted already, and a second pass might change it.
    for was, as_it_is, now in itertools.zip_longest(_said(recorded), plain, redacted):
        if was is None or now is None:
            only = was or now
            return f"{only.what} is {'missing' if was else 'extra'}: {_excerpt(only.text, 0)}"
        if not (was.is_met_by(as_it_is) or was.is_met_by(now)):
            return _contrast(was, now)
    return None


def _contrast(was: _Said, now: _Said) -> str:
    kept = was.text.rstrip(" ").removesuffix(CUT_MARK) if was.digest else was.text
    if was.digest and was.what == now.what and now.text.startswith(kept):
        return (
            f"{was.what} differs, somewhere after the {len(kept):,} characters that the trace kept."
            f"\n  recorded: {len(was.text.encode()):,} bytes"
            f"\n  this run: {len(now.text.encode()):,} bytes, ending in {now.text[-60:]!r}"
        )
    same = shared_start(kept, now.text)
    how = f"{was.what} differs"
    if was.what != now.what:
        how = f"{now.what} stands in place of {was.what}"
    return f"{how}.\n  recorded: {_excerpt(kept, same)}\n  this run: {_excerpt(now.text, same)}"


def _said(messages: list[Json]) -> Iterator[_Said]:
    called: dict[str, str] = {}
    for message in messages:
        for part in map(with_stand_in, message["parts"]):
            match kind := part["type"]:
                case "text" | "reasoning":
                    what = "the prompt" if message["role"] == "user" else "an earlier answer"
                    yield _Said(what, body_of(part), part.get("digest"))
                case "tool_call":
                    called[part["id"]] = part["name"]
                    yield _Said(f"the call of {part['name']}", body_of(part), part.get("digest"))
                case "tool_call_response":
                    what = f"the result of {called.get(part['id'], 'a tool')}"
                    yield _Said(what, body_of(part), part.get("digest"))
                case "server_tool_call":
                    arguments = codec.encode(part[kind]["arguments"]).decode()
                    yield _Said(f"the call of {part['name']}", arguments)
                case "uri" | "blob":
                    data = part.get("uri") or part["content"]
                    yield _Said("an attachment", f"{part['mime_type']} {data}")


def _excerpt(text: str, around: int) -> str:
    start = max(0, around - 60)
    return "..." * (start > 0) + repr(text[start : start + 200]) + "..." * (len(text) > start + 200)
