"""Pauses a run for a person's decision, and takes decisions up."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from agent_otel.core import codec, events
from agent_otel.core.errors import (
    AlreadyDecided,
    ApprovalPending,
    ApprovalRequired,
    ConfigurationError,
    ToolError,
)
from agent_otel.core.messages import ApprovalDecision, ApprovalRequest, Message, ToolCall
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.plan import Offer
from agent_otel.runtime.run import Run
from agent_otel.runtime.state import State
from agent_otel.runtime.toolbox import Delegate
from agent_otel.runtime.watch.spans import StepSpan
from agent_otel.tools.tool import Tool


@attrs.frozen
class Approve:
    """Run the call, with `arguments` in place of the model's if they are given."""

    arguments: Mapping[str, Any] | None = None


@attrs.frozen
class Deny:
    """Don't run the call. The model is told `reason`."""

    reason: str | None = None


Decision = bool | Approve | Deny


async def ask(run: Run, offer: Offer, step: StepSpan) -> None:
    """Have the latest answer's calls wait, if any of them needs approval."""
    gated = []
    for each in run.journal.state.calls.values():
        if each.request or each.started:  # That was settled before.
            return
        tool = offer.tools.get(each.call.name) if each.offered else None
        if tool and tool.needs_approval and each.call.malformed is None and not each.finished:
            gated.append((each.call, tool))
    waiting = []
    for call, tool in gated:
        if await tool.requires_approval(call.arguments, RunContext(run)):
            waiting.append(call)
    if not waiting:
        return
    if not run.consumer.can_pause:
        raise ApprovalRequired(
            f"{run.config.name!r} wants {waiting[0].name}, which needs approval. It runs inside a "
            "hand-written tool, which could not be resumed: use as_tool() for it.",
            pending_approvals=waiting,
        )
    run.journal.add(Message("tool", [ApprovalRequest(call.id, run.origin()) for call in waiting]))
    for call in waiting:
        shown = codec.to_builtins(call.arguments)
        step.approval(events.ToolApprovalRequested(run.id, call.id, call.name, shown))


def unused(
    state: State, given: Mapping[str, Decision], same_run: bool
) -> dict[str, ApprovalDecision]:
    """The decisions as records. A durable run may be given its own again: those are left out."""
    waiting = [call.id for call in state.pending()]
    decisions = {}
    for call_id, decision in given.items():
        record = as_record(call_id, decision)
        if call_id in waiting:
            decisions[call_id] = record
        elif same_run and state.decisions.get(call_id) == record:
            continue
        elif call_id in state.decisions or state.may_know(str(call_id)):
            raise AlreadyDecided(f"Unknown approval id {call_id!r}: it was decided already.")
        else:
            raise ConfigurationError(
                f"Unknown approval id {call_id!r}: it belongs to another history. "
                f"Waiting: {waiting or 'none'}."
            )
    return decisions


def check(run: Run, tools: Mapping[str, Tool], decisions: Mapping[str, ApprovalDecision]) -> None:
    """Raise unless the decisions are for all that waits, and can be carried out."""
    state = run.state
    if not (pending := state.pending()):
        return
    if state.view()[-1].role == "user":
        raise ConfigurationError(
            "This history waits for approval: pass the new message as prompt=, with decisions=."
        )
    if missing := [call.id for call in pending if call.id not in decisions]:
        raise ApprovalPending(
            f"Missing a decision for {missing}: pass each in decisions=.", pending_approvals=pending
        )
    for call, tool in _asked(state, tools):
        if not ((decision := decisions.get(call.id)) and decision.approved):
            continue
        if tool is None:
            raise ConfigurationError(
                f"Cannot approve {call.id!r}: this agent has no tool named {call.name!r}. "
                "Resume with the agent that paused, or deny the call."
            )
        try:
            if decision.arguments is not None:
                tool.bind(decision.arguments, RunContext(run))
        except ToolError as error:
            raise ConfigurationError(f"Cannot approve {call.id!r}: {error}") from error


def take_up(run: Run, decisions: Mapping[str, ApprovalDecision], step: StepSpan) -> None:
    """Record the decisions. They are saved before any tool runs, so none can be used twice."""
    run.journal.add(Message("tool", decisions.values()))
    for each in run.state.calls.values():
        if each.request and (decision := decisions.get(each.call.id)):
            call = each.approved
            facts = (run.id, call.id, call.name, codec.to_builtins(call.arguments))
            step.approval(events.ToolApprovalResolved(*facts, decision.approved, decision.reason))


def as_decision(record: ApprovalDecision) -> Decision:
    return Approve(record.arguments) if record.approved else Deny(record.reason)


def as_record(call_id: str, decision: Decision) -> ApprovalDecision:
    match decision:
        case bool():
            return ApprovalDecision(call_id, decision)
        case Deny(reason):
            return ApprovalDecision(call_id, False, reason)
        case Approve(arguments):
            return ApprovalDecision(call_id, True, None, codec.to_builtins(arguments))
    raise ConfigurationError(
        f"The decision for {call_id!r} is a {type(decision).__name__}: "
        "use True, False, Deny(...) or Approve(...)."
    )


def _asked(state: State, tools: Mapping[str, Tool]) -> Iterator[tuple[ToolCall, Tool | None]]:
    """Each call that asked for approval, at any depth, with the tool that would run it."""
    for each in state.unfinished():
        tool = tools.get(each.call.name)
        if each.request:
            yield each.call, tool
        if each.sub_agent:
            inner, delegate = State(each.sub_agent), Delegate.of(tool)
            if not (delegate and inner.tools_were_changed):  # Then only it can check, as it starts.
                yield from _asked(inner, delegate.toolbox.by_name if delegate else {})
