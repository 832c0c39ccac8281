"""Gives calls ids that results and decisions can be matched by. Some servers reuse or omit them."""

import weakref

import attrs

from agent_otel.core.messages import ToolCall, new_call_id
from agent_otel.core.results import ModelResponse
from agent_otel.runtime.plan import Offer
from agent_otel.runtime.run import Run

# By top run. Sub-agents that work side by side may be given one id before either has paused.
_claimed: weakref.WeakKeyDictionary[Run, set[str]] = weakref.WeakKeyDictionary()


def made_distinct(response: ModelResponse, run: Run, offer: Offer) -> ModelResponse:
    taken, parts, changed = {""}, [], False
    for part in response.message.parts:
        if type(part) is ToolCall:
            tool = offer.tools.get(part.name)
            if part.id in taken or (tool and tool.needs_approval and not _claim(run, part.id)):
                part, changed = attrs.evolve(part, id=new_call_id()), True
            taken.add(part.id)
        parts.append(part)
    if not changed:
        return response
    return attrs.evolve(response, message=attrs.evolve(response.message, parts=parts))


def _claim(run: Run, call_id: str) -> bool:
    """Whether no other approval has this id: an old decision must never fit a new call."""
    line = run.with_ancestors()
    claimed = _claimed.setdefault(line[-1], set())
    free = call_id not in claimed and not any(
        call_id in state.decisions
        or state.may_know(call_id)
        or any(call.id == call_id for call in state.pending())
        for state in (each.state for each in line)
    )
    claimed.add(call_id)
    return free
