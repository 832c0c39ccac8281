"""How a run begins on a history that may hold an unfinished one, perhaps under its own id."""

import contextlib
import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from agent_otel.core import codec
from agent_otel.core.errors import AlreadyDecided, ConfigurationError, Retry
from agent_otel.core.messages import ApprovalDecision, Message, Prompt, ToolResult
from agent_otel.core.records import (
    Aside,
    CallStarted,
    RunEnded,
    RunStarted,
    Spending,
    SubAgentWrote,
)
from agent_otel.core.results import RunResult, StopReason
from agent_otel.runtime import answers, approvals, outcomes
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.plan import Offer
from agent_otel.runtime.run import Run, trace_id_of
from agent_otel.runtime.state import RunProgress
from agent_otel.runtime.watch.spans import count_call

_FINISH = "The work on an earlier request was interrupted. Finish it now, and repeat no call."


def earlier_attempt(run: Run) -> RunProgress | None:
    """The stored run of this id. Its spending counts, and the trace links to it."""
    earlier = run.state.runs.get(run.id) if run.journal.is_kept else None
    if earlier is None or earlier.started is None:
        return None
    if run.prompt is not None and earlier.started.prompt != _digest(run.prompt):
        raise ConfigurationError(
            f"The run {run.id!r} of this conversation had another prompt: "
            "give each request an invocation_id of its own."
        )
    run.watcher.link(earlier.started.origin)
    run.ledger.earlier = earlier.spending
    # A sub-agent's journal cannot tell: a handoff's last answer is not saved, even if all is well.
    if not run.journal.is_nested and _died_asking(run.journal.last_attempt(run.id)):
        run.ledger.earlier = msgspec.structs.replace(earlier.spending or Spending(), partial=True)
    return earlier


def _died_asking(saved: Sequence[Message]) -> bool:
    """Whether an attempt's saves break off where a model request may have been next.

    That is anywhere but in the tools that it started, since nothing is saved before a request.
    """
    match saved[-1].records if saved else ():
        case [*_, RunEnded() | Spending(), Spending()]:  # It ended, paused or failed.
            return False
    running: dict[str, list[Message] | None] = {}  # With what a call's sub-agent has saved since.
    for entry in (entry for message in saved for entry in (*message.parts, *message.records)):
        match entry:
            case CallStarted():
                running[entry.call_id] = None
            case SubAgentWrote():
                running[entry.call_id] = [*(running.get(entry.call_id) or ()), *entry.messages]
            case ToolResult():
                running.pop(entry.call_id, None)
    return not running or any(sub is not None and _died_asking(sub) for sub in running.values())


def stored_result(
    config: AgentConfig, run: Run, earlier: RunProgress, given: Mapping[str, approvals.Decision]
) -> RunResult[Any] | None:
    """The result of a run that has ended, or that still waits and is given nothing new."""
    state, ended = run.state, earlier.ended
    if ended is None or earlier.started is None:
        return None
    paused = ended.stop_reason is StopReason.APPROVAL
    if approvals.unused(state, given, same_run=True) and paused:
        return None
    if paused and earlier is not state.run:
        raise AlreadyDecided(f"The run {run.id!r} paused, and another run has taken its decisions.")
    output = earlier.text if ended.output is None else ended.output
    if config.run.output:
        output = ended.output
        with contextlib.suppress(Retry):  # A pause has none, and a deploy may change the type.
            output = None if paused else answers.read(config.run.output, _last_answer(earlier))
    spent, origin = earlier.spending or Spending(), earlier.started.origin
    return RunResult(
        text=earlier.text,
        output=output,
        messages=run.journal.messages(earlier.length),
        steps=list(earlier.steps),
        usage=spent.whole_usage,
        cost_usd=spent.whole_cost,
        stop_reason=ended.stop_reason,
        provider=earlier.provider,
        model=earlier.model,
        invocation_id=run.id,
        trace_id=trace_id_of(origin),
        pending_approvals=state.pending() if paused else [],
        origin=origin,
    )


class Opening(msgspec.Struct, frozen=True):
    """What the loop has to add before it asks the model."""

    prompt: Message | None
    decisions: Mapping[str, ApprovalDecision]


def begin(
    run: Run,
    offer: Offer,
    prompt: Message | None,
    given: Mapping[str, approvals.Decision],
    earlier: RunProgress | None,
) -> Opening:
    """Check that the run can start on its history, and record it. A refusal adds nothing."""
    state, journal = run.state, run.journal
    decisions = approvals.unused(state, given, same_run=earlier is not None)
    is_next_attempt = earlier is state.run
    was_overtaken = earlier is not None and not is_next_attempt  # Other runs came between.
    if earlier and earlier.prompted:
        prompt = None
    takes_over_calls = is_next_attempt or bool(decisions) or (prompt is None and not was_overtaken)

    if decisions or not is_next_attempt:  # An attempt that died as it paused just pauses again.
        approvals.check(run, offer.tools, decisions)
    if is_next_attempt:
        _check_tools(run, offer)
    if prompt is None and not state.view():
        raise ConfigurationError("There is nothing to answer: give a prompt or a history.")

    _tell_watcher(run, earlier, decisions, takes_over_calls)
    digest = earlier.started.prompt if earlier and earlier.started else None
    if run.prompt is not None:
        digest = _digest(run.prompt) if journal.is_kept else ""
    journal.add(RunStarted(run.id, run.origin(), digest, again=earlier is not None))
    if not takes_over_calls:
        outcomes.give_up_all(run, forgive=True)
    if earlier and prompt is None and (was_overtaken or (not state.calls and _ends_in_answer(run))):
        asked = () if run.prompt is None else Message.user(run.prompt).parts
        journal.add(Aside("resume", (Message("user", [*Message.user(_FINISH).parts, *asked]),)))
    return Opening(prompt, decisions)


def _tell_watcher(
    run: Run, earlier: RunProgress | None, decided: Collection[str], takes_over_calls: bool
) -> None:
    """The trace links to the run that this one carries on, and counts repeats over attempts."""
    state = run.state
    if takes_over_calls and state.run.started and (decided or state.run.ended is None):
        run.watcher.link(state.run.started.origin)
    for call in state.calls.values():
        if call.request and call.call.id in decided:
            run.watcher.link(call.request.origin)
    for step in earlier.steps if earlier else ():
        for done in step.tool_calls:
            if done.id not in state.calls or state.calls[done.id].finished:
                count_call(run.watcher, done.name, done.arguments)


def _check_tools(run: Run, offer: Offer) -> None:
    """Raise if a call that a durable run has yet to make needs a tool that a deploy took away."""
    for each in run.state.unfinished():
        call = each.call
        wanted = each.decision.approved if each.decision else each.offered and not each.request
        will_run = wanted and (each.sub_agent is not None or not each.started)
        if will_run and call.name not in offer.tools and not offer.is_search(call):
            raise ConfigurationError(
                f"The run cannot go on: it has a call to {call.name!r}, and this agent has no "
                "tool of that name. Restore the tool, or start a new run with a prompt."
            )


def _ends_in_answer(run: Run) -> bool:
    return run.state.view()[-1].role == "assistant"


def _last_answer(earlier: RunProgress) -> Message:
    said = earlier.steps[-1].message if earlier.steps else None
    return said if said and said.text == earlier.text else Message.assistant(earlier.text)


def _digest(prompt: Prompt) -> str:
    return hashlib.sha256(codec.encode(Message.user(prompt).parts)).hexdigest()[:32]
