"""What is said of calls that did not finish, and the rule that keeps them from acting twice."""

from collections.abc import Iterator, Sequence

from agent_otel.core import codec
from agent_otel.core.messages import Message, ToolCall, ToolResult
from agent_otel.core.records import CallsGivenUp, CallSuspended, OutcomeUnknown
from agent_otel.runtime.run import Run
from agent_otel.runtime.state import CallState, State
from agent_otel.tools.tool import Tool

NOT_RUN = "This call was not run."
UNKNOWN = "This call was interrupted. Whether it took effect is unknown."
MAY_HAVE_ACTED = "It may have taken effect."
NO_ANSWER = "The agent was interrupted before it answered."
NOT_REPEATED = (
    "Not run: an earlier call with the same arguments timed out or was interrupted, and its "
    "outcome is unknown. It may have taken effect, so it is not repeated. Check in another way, "
    "or tell the user."
)


def refusal(call: ToolCall, why: str) -> Message:
    return Message("tool", [ToolResult(call.id, call.name, why, is_error=True)])


def suspend(run: Run, call: CallState, why: str | None = None) -> None:
    """Give an unfinished call a result that stands in, until a later run goes on with it."""
    answer = refusal(call.call, why or _interrupted(call))
    run.journal.add(answer, CallSuspended(call.call.id, call.started))


def suspend_all(run: Run) -> None:
    """Every provider refuses a call without a result. A pause stays as it is."""
    for call in [] if run.state.pending() else run.state.unfinished():
        if call.result is None:
            suspend(run, call)
            if call.started and run.parent and not run.journal.is_nested:
                note_unknown(run.parent, call)  # Nothing else of this run's journal will reach it.


def give_up_all(run: Run, *, forgive: bool = False) -> None:
    """With `forgive`, a call whose failed run has told its caller of it may be made again."""
    for call in run.state.unfinished():
        if call.result is None:
            give_up(run, call)
        elif call.started and not forgive:
            note_unknown(run, call)
    if left := run.state.unfinished():
        run.journal.add(CallsGivenUp(tuple(each.call.id for each in left)))


def give_up(run: Run, call: CallState) -> None:
    """Finish a call that a crash or a failure left, and that will not be gone on with."""
    if call.started:
        note_unknown(run, call)
    run.journal.add(refusal(call.call, _interrupted(call)))


def note_unknown(run: Run, call: CallState) -> None:
    """The runs above hear of it too, or they could start another sub-agent that repeats it."""
    for each in run.with_ancestors():
        each.journal.add(OutcomeUnknown(call.call.name, call.approved.arguments, call.key))
        if call.approved is not call.call:
            each.journal.add(OutcomeUnknown(call.call.name, call.call.arguments, call.key))
    for inner in State(call.sub_agent or ()).unfinished():
        if inner.started:
            note_unknown(run, inner)


def earlier_try(run: Run, tool: Tool, call: ToolCall) -> OutcomeUnknown | None:
    """The same call from earlier in the run, if nobody knows whether it acted."""
    for unknown in run.journal.state.run.unknown:
        if unknown.name == call.name and tool.same_arguments(unknown.arguments, call.arguments):
            return unknown
    return earlier_try(run.parent, tool, call) if run.parent else None


def done_by_sub_agent(call: CallState) -> str:
    """A sentence for the model, which would otherwise ask for those calls again."""
    calls = "; ".join(map(in_brief, _finished_in(call.sub_agent or ())))
    return f" The agent had finished: {calls}." if calls else ""


def _finished_in(journal: Sequence[Message]) -> Iterator[ToolCall]:
    state = State(journal)
    calls: dict[str, ToolCall] = {}  # The latest of each id, since some servers reuse them.
    for part in (part for message in state.messages() for part in message.parts):
        if type(part) is ToolCall:
            calls[part.id] = part
        elif type(part) is ToolResult and not part.is_error and part.call_id in calls:
            yield calls[part.call_id]
    for inner in state.unfinished():
        yield from _finished_in(inner.sub_agent or ())


def in_brief(call: ToolCall) -> str:
    arguments = codec.encode(call.arguments).decode()
    return f"{call.name}({arguments if len(arguments) <= 200 else arguments[:200] + '…'})"


def _interrupted(call: CallState) -> str:
    if not call.started:
        return NOT_RUN
    return (UNKNOWN if _is_in_doubt(call) else NO_ANSWER) + done_by_sub_agent(call)


def _is_in_doubt(call: CallState) -> bool:
    """A sub-agent's journal says what it did, unless it was cut off in a call of its own."""
    if call.sub_agent is None:
        return call.started
    inner = State(call.sub_agent)
    return bool(inner.run.unknown) or any(map(_is_in_doubt, inner.unfinished()))
