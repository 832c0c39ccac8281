"""Whoever waits for a run: a plain caller, a stream's reader, or the parent of a sub-agent."""

from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any

import msgspec

from agent_otel.core.messages import Message, ToolCall
from agent_otel.runtime.concurrency.channel import Channel, Stopped
from agent_otel.runtime.deltas import AnswerStream, Outlet
from agent_otel.schema.output import OutputSchema


class CallerSide(msgspec.Struct, frozen=True):
    """The tool call that a run is in. Only an `as_tool()` sub-agent gets its parent's `consumer`,
    and so pauses and stops with it."""

    consumer: Consumer | None
    handoff: bool


class Consumer:
    def __init__(
        self,
        invocation_id: str,
        own: Channel | None,
        channels: Sequence[Channel],
        call: CallerSide | None,
        validated: bool,
    ) -> None:
        """`channels` are the run's own and its parents'. `call` is the tool call that it is in."""
        parent = call.consumer if call else None
        self._channel = own
        self._stopper: Channel | None = parent._stopper if parent else own
        self.can_pause: bool = parent.can_pause if parent else call is None
        self._validated = validated
        self._committed: list[str] = []
        outlets = [Outlet(c, invocation_id) for c in channels if c is own or c.sub_agents]
        self.stream: AnswerStream | None = AnswerStream(outlets) if outlets else None
        self.answers_for_parent = bool(call and call.handoff and parent)
        if self.answers_for_parent and parent and parent.stream:
            # The answer is the parent's. If that must validate it first, it shows it afterwards.
            self.stream = None if parent._validated else parent.stream

    async def caught_up(self) -> None:
        """Wait for a stream's reader, before each thing that cannot be undone."""
        if self._channel:
            await self._channel.caught_up()
        if self._stopper and self._stopper.stopped:
            raise Stopped

    def is_stopped(self) -> bool:
        return self._stopper is not None and self._stopper.stopped

    def unless_stopped[T](self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return self._stopper.unless_stopped(work) if self._stopper else work

    def next_answer(self, output: OutputSchema | None) -> AnswerStream | None:
        """Get ready for a step's answer. The text of one that is validated waits for `show`."""
        if self.stream:
            self.stream.retract()  # Such as a handoff's answer that was cut short.
            self.stream.begin(hold=self._validated, partial=output.partial if output else None)
        return self.stream

    def show(self, text: str, calls: Sequence[ToolCall] = ()) -> None:
        """Make the current answer read so, taking back what was streamed if it differs."""
        if self.stream:
            self.stream.settle(text, () if self.answers_for_parent else calls)

    def commit(self, answer: Message) -> None:
        """Show an answer that is not the final one, and let it stand. A handoff has only that."""
        if self.stream:
            self.show(answer.text, answer.tool_calls)
            if self.answers_for_parent:
                self.stream.retract()
            self._committed = self.stream.pieces
            self.stream.begin()

    def reword(self, text: str) -> None:
        """Change the text of the answer that was last committed."""
        if self.stream and not self.answers_for_parent:
            self.stream.begin()
            self.stream.pieces = self._committed
            self.commit(Message.assistant(text))

    @property
    def shown(self) -> str:
        """The text of the current answer that a reader has been sent."""
        return self.stream.shown if self.stream else ""
