"""Shares the room of a compacted view among its parts. Sizes are in bytes."""

from collections.abc import Collection, Sequence

import attrs

from agent_otel.core.messages import Message
from agent_otel.runtime.compaction import stubs, summaries
from agent_otel.runtime.compaction.stubs import size


@attrs.frozen
class Layout:
    """A view, as `old` messages and the `newest` calls, whose results the model has yet to read."""

    old: list[Message]
    newest: list[Message]
    task: Message | None
    """The one message of `old` that stays as it is. Earlier prompts may be equal to it."""
    free: int
    """All that fits beside the instructions, the tools and the task."""
    room: int
    """For `old`."""
    stubbed: list[Message]
    to_summarise: list[Message]
    """The start of `old`, if stubs are not enough."""

    @classmethod
    def of(cls, view: Sequence[Message], task: Message | None, free: int) -> Layout:
        old = list(map(stubs.portable, view))
        if task in old:
            at = max(at for at, message in enumerate(old) if message == task)
            task = old[at] = attrs.evolve(old[at])
        newest: list[Message] = []
        if len(old) > 1 and old[-1].role == "tool" and old[-2].tool_calls:
            calls, results = stubs.cut_to_fit(old[-2], free // 4), old[-1]
            # Results that fit stay whole. Others lose enough to leave room for some more steps.
            if size([calls, results]) > free * 15 // 16:
                results = stubs.cut_to_fit(results, free // 2)
            if size([calls, results]) <= free:
                old, newest = old[:-2], [calls, results]
        taken = size(newest)
        room = min(max(free // 3 - taken, free // 6), free - taken)
        stubbed = stubs.stub_old(old, task, room * 2 // 3)
        start = 0
        if size(message for message in stubbed if message is not task) > room:
            # A prompt that has no answer yet stays last, whatever its size.
            end = len(old) - (not newest and old[-1] is task)
            start = summaries.tail_start(old[:end], room // 2)
        return cls(old, newest, task, free, room, stubbed, old[:start])

    @property
    def summary_room(self) -> int:
        return max(self.free // 9, stubs.STUB)

    def with_stubs(self) -> tuple[Message, ...]:
        return (*self.stubbed, *self.newest)

    def with_summary(self, summary: str, deferred: Collection[str]) -> tuple[Message, ...]:
        gone, task = self.to_summarise, self.task
        head = summaries.in_place_of(gone, task, summary, deferred, self.free // 4)
        kept = [*head, *self.old[len(gone) :]]
        if not self.newest:
            return tuple(kept)
        calls, results = self.newest
        left = self.free - size(message for message in [*kept, calls] if message is not task)
        return (*kept, calls, stubs.cut_to_fit(results, max(left, self.free // 4)))
