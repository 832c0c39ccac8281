"""How a run ends: the journal and the stream are made to say what the caller really gets."""

import asyncio
import contextlib
from typing import Any

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.errors import ProviderError
from agent_otel.core.messages import ApprovalDecision, Message
from agent_otel.core.records import RunEnded
from agent_otel.core.results import RunResult, StopReason
from agent_otel.runtime import outcomes
from agent_otel.runtime.answers import Draft
from agent_otel.runtime.concurrency.channel import Stopped
from agent_otel.runtime.run import Run


def accept(
    run: Run, draft: Draft | None, given: RunResult[Any] | None, result: RunResult[Any]
) -> RunResult[Any]:
    """End the run with the `result` that its middleware made of what it was `given`."""
    text = result.text if given and result.text != given.text else None
    if not run.state.pending():
        text = text if draft else result.text or None
    elif result is given or _has_decided(run, result):
        run.journal.add(RunEnded(StopReason.APPROVAL))
        return result
    elif result.stop_reason is StopReason.APPROVAL:
        if text is not None:
            _reword(run, text)
            result = _saying(run, text, given, result)
        run.journal.add(RunEnded(StopReason.APPROVAL, text=text))
        return result
    else:  # Middleware answered in place of the pause, which the caller then never hears of.
        _reword(run, "")
        text = result.text

    if text is not None:
        _replace(run, draft, text)
        result = _saying(run, text, given, result)
    elif draft and not run.consumer.shown:  # It was held back until middleware had seen it.
        run.consumer.show(result.text)
    value = _as_data(result.output) if draft and not draft.answered else None  # A tool's is kept.
    run.journal.add(RunEnded(result.stop_reason, value))
    return result


def _saying(
    run: Run, text: str, given: RunResult[Any] | None, result: RunResult[Any]
) -> RunResult[Any]:
    """The result with the new answer in its steps and messages too."""
    steps = list(run.state.run.steps) if given and result.steps is given.steps else result.steps
    return attrs.evolve(result, text=text, steps=steps, messages=run.journal.messages())


def withdraw(run: Run, draft: Draft) -> None:
    """Take a final answer out of the journal and the stream."""
    run.journal.rewind(draft.journal_length)
    run.consumer.show("")


def interrupt(
    run: Run, draft: Draft | None, error: BaseException, judged: RunResult[Any] | None
) -> None:
    """Leave a history that is true, and that any provider accepts.

    `judged` is the result that `around_run` had been given, and did not let through.
    """
    cut_off = isinstance(error, (asyncio.CancelledError, Stopped))
    reader_left = run.watcher.failure(error) is None and not run.journal.is_nested
    # The next attempt will have this answer judged, or its handoff give it again.
    will_be_given_again = run.is_durable and not reader_left and (draft or run.state.unfinished())
    seen = run.consumer.shown if cut_off and not will_be_given_again else ""

    if draft is None:
        if seen or not isinstance(error, ProviderError):
            run.consumer.show(seen)
    elif run.consumer.answers_for_parent or (judged and not seen):
        withdraw(run, draft)
    elif cut_off and not reader_left:  # All was done but the saving.
        accept(run, draft, draft.result, draft.result)

    if run.state.pending():
        if judged and judged.text and not reader_left:
            _reword(run, "")
        if reader_left:
            run.journal.add(RunEnded(StopReason.APPROVAL))
        return
    if reader_left or seen:
        outcomes.give_up_all(run)
    else:
        outcomes.suspend_all(run)
    if seen and draft is None:
        run.journal.add(Message.assistant(seen))
    if reader_left:
        run.journal.add(RunEnded(StopReason.ABANDONED))


def _reword(run: Run, text: str) -> None:
    """Change what was said beside the calls that wait for approval."""
    if not run.state.answer_stands:
        run.journal.reword(text)
    run.consumer.reword(text)


def _has_decided(run: Run, result: RunResult[Any]) -> bool:
    """Whether middleware went on from the pause itself, in a run of its own."""
    waiting = {call.id for call in run.state.pending()}
    parts = (part for message in result.messages for part in message.parts)
    return any(type(part) is ApprovalDecision and part.call_id in waiting for part in parts)


def _replace(run: Run, draft: Draft | None, text: str) -> None:
    answer = Message.assistant(text)
    if draft:
        run.journal.rewind(draft.journal_length)
    outcomes.give_up_all(run)  # Middleware may have answered after a failure.
    run.journal.add(answer)
    if draft and (answered := draft.answered):
        response = attrs.evolve(answered.response, message=answer)
        run.journal.add(msgspec.structs.replace(answered, response=response))
    run.consumer.show(text)


def _as_data(output: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # A tool may return anything.
        return None if isinstance(output, str) else codec.decode(codec.encode(output))
    return None
