"""`as_tool()`: a sub-agent whose journal is kept inside its parent's.

It is a durable run on that journal. So a call that paused, failed or died is simply made again,
and the sub-agent goes on from its last record.
"""

import hashlib
from typing import Any

from agent_otel.core.errors import ToolError
from agent_otel.core.messages import Message, ToolCall, ToolResult
from agent_otel.core.results import StopReason
from agent_otel.runtime.approvals import as_decision
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.session import AgentRunOptions, execute
from agent_otel.runtime.state import CallState, State
from agent_otel.runtime.tool_calls import UNFINISHED
from agent_otel.runtime.toolbox import Delegate

_NO_ANSWER = (StopReason.LENGTH, StopReason.CONTENT_FILTER, StopReason.EMPTY)


class SubAgent(Delegate):
    def __init__(self, config: AgentConfig, handoff: bool) -> None:
        super().__init__(config.toolbox, handoff)
        self._config = config

    async def ask(self, caller: RunContext, prompt: str) -> Any:
        """Run as a sub-agent.

        Args:
            prompt: The task, with all that is needed to do it.
        """
        return await self._run(caller, prompt)

    async def take_over(self, caller: RunContext, prompt: str = "") -> Any:
        """Take the conversation over.

        Args:
            prompt: Leave it out, unless the agent needs something that the conversation lacks.
        """
        return await self._run(caller, prompt or None)

    async def _run(self, caller: RunContext, prompt: str | None) -> Any:
        parent = caller._run
        options: AgentRunOptions = {"deps": caller.deps}
        call, kept_in = parent.state.calls.get(caller.tool_call_id or ""), None
        if call and call.sub_agent is not None:  # Not if called by hand.
            kept_in = call
            options["invocation_id"] = hashlib.sha256(str(call.key).encode()).hexdigest()[:32]
            decided = parent.state.decisions
            options["decisions"] = {
                waiting.id: as_decision(decided[waiting.id])
                for waiting in State(call.sub_agent).pending()
                if waiting.id in decided
            }
            if self.handoff:
                options["history"] = _conversation_so_far(parent.state, call)
        result = await execute(self._config, prompt, options, kept_in=kept_in)
        if result.stop_reason in (StopReason.APPROVAL, StopReason.ABANDONED):
            return UNFINISHED
        if result.stop_reason in _NO_ANSWER:
            raise ToolError(f"The answer was cut short ({result.stop_reason}): {result.text}")
        return result.output


def _conversation_so_far(state: State, handoff: CallState) -> list[Message]:
    """The parent's view without the handoff itself. Calls that ran beside it stay."""
    view = list(state.view())
    while view.pop().role != "assistant":
        pass
    others = [each for each in state.calls.values() if each is not handoff and each.finished]
    calls = [ToolCall(each.call.id, each.call.name, each.call.arguments) for each in others]
    results: list[ToolResult] = [each.result for each in others if each.result]
    return [*view, Message("assistant", calls), Message("tool", results)] if others else view
