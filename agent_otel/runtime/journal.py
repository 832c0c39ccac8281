"""A run's journal, and the store that keeps it between runs."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Protocol

from agent_otel.core.later import Later
from agent_otel.core.messages import Message, Record
from agent_otel.core.records import Aside, Compacted, Prompted, Reworded, RunStarted, SubAgentWrote
from agent_otel.runtime.concurrency.threads import outlast
from agent_otel.runtime.state import CallState, Entry, State, bare, carrying, reworded, transcript

LAST_SAVE_SECONDS = 1.0
"""How long a run that was cancelled waits for its store."""


class Conversation(Protocol):
    """One conversation, held by one run.

    It may also have `async recent(enough)`: the end of `messages`, from the newest one for which
    `enough` is true. A run then reads `messages` only if its caller reads the whole history.
    """

    @property
    def messages(self) -> Sequence[Message]:
        """What was stored when it was opened."""

    async def append(self, messages: Sequence[Message], /) -> None:
        """Add all of these or none, durably."""


class ConversationStore(Protocol):
    def open(self, conversation_id: str, /) -> AbstractAsyncContextManager[Conversation]:
        """Hold a conversation, new or old. Any other run that opens it waits until it is left."""


class Journal:
    """Entries reach `state` as they are added, and the store at the next `save`."""

    def __init__(self, history: Sequence[Message], spending: Callable[[], Record]) -> None:
        self.state = State(history)
        self._store: Conversation | None = None
        self._parent: Journal | None = None
        self._history = history
        self._older: Callable[[], Sequence[Message]] = tuple
        self._spending = spending
        self._entries: list[Entry] = []
        self._saved = 0
        self._writing: asyncio.Task[None] | None = None
        self.unanswered: int | None = None
        """Where a prompt with no answer yet stands. It is not saved, so it can be sent again."""

    async def open(self, store: Conversation, invocation_id: str | None) -> None:
        """Go on from what `store` holds, which includes any run with `invocation_id`."""
        self._store, enough = store, _back_to_a_compacted_turn()
        if recent := getattr(store, "recent", None):
            self._history = tail = await recent(enough)
            self._older = lambda: _before(tail, store.messages)
        else:
            stored = store.messages
            start = next((n for n in reversed(range(len(stored))) if enough(stored[n])), 0)
            self._history, self._older = tuple(stored[start:]), lambda: stored[:start]
        self.state = State(self._history)
        if self.state.compacted is None:
            self._older = tuple
        elif invocation_id is not None and self.state.may_know(invocation_id):
            self._history = await recent(lambda _: False) if recent else tuple(store.messages)
            self.state, self._older = State(self._history), tuple

    def open_inside(self, parent: Journal, call: CallState) -> None:
        """Go on from, and be kept in, the part of a parent's journal that belongs to one call."""
        self._history = (*self._history, *(call.sub_agent or ()))
        self.state, self._parent, self._call_id = State(self._history), parent, call.call.id

    @property
    def is_kept(self) -> bool:
        return self._store is not None or self._parent is not None

    @property
    def is_nested(self) -> bool:
        return self._parent is not None

    @property
    def has_only_started(self) -> bool:
        return self.unsaved == 1 and type(self._entries[self._saved]) is RunStarted

    def add(self, *entries: Entry) -> None:
        for entry in entries:
            if type(entry) is Message:
                if entry.role == "assistant":
                    self.unanswered = None
                elif entry.role == "user" and self.unanswered is None:
                    self.unanswered = len(self._entries)
            self._entries.append(entry)
            self.state.apply(entry)

    def mark_failed(self) -> None:
        """End an attempt with its spending, which the save repeats. One that died has it once."""
        spent, at = self._spending(), self._saved + self.unsaved
        self._entries.insert(at, spent)  # Ahead of a prompt that is not to be saved.
        self.state.apply(spent)
        if self.unanswered is not None:
            self.unanswered += 1

    def last_attempt(self, invocation_id: str) -> list[Message]:
        """What the store held of the latest attempt of a run."""
        saved: list[Message] = []
        for message in reversed(self._history):
            saved.append(message)
            if starts := [r.invocation_id for r in message.records if type(r) is RunStarted]:
                if invocation_id in starts:
                    break
                saved.clear()
        return saved[::-1]

    def __len__(self) -> int:
        return len(self._entries)

    def rewind(self, length: int) -> None:
        """Take back the entries after the first `length`. They must not have been saved."""
        kept, self._entries = self._entries[:length], []
        self.state, self.unanswered = State(self._history), None
        self.add(*kept)

    def reword(self, text: str) -> None:
        """Change the latest answer's text. One that is saved already can only be overruled."""
        if found := self._unsaved_answer():
            at, answer = found
            after = [e if isinstance(e, Message) else bare(e) for e in self._entries[at + 1 :]]
            self._entries[at:] = [reworded(answer, text), *after]
            self.rewind(len(self))
        else:
            self.add(Reworded(text))

    def drop_answer(self) -> None:
        """Take back the latest answer and all after it, unless it is saved."""
        if found := self._unsaved_answer():
            self.rewind(found[0])

    def _unsaved_answer(self) -> tuple[int, Message] | None:
        for at in reversed(range(self._saved, len(self))):
            if type(entry := self._entries[at]) is Message and entry.role == "assistant":
                return at, entry
        return None

    def messages(self, length: int | None = None) -> Later[Message]:
        state, older = self.state, self._older
        return Later(lambda: transcript(older()) + state.messages()[:length])

    @property
    def unsaved(self) -> int:
        end = len(self._entries) if self.unanswered is None else self.unanswered
        return end - self._saved if self.is_kept else 0

    async def save(self) -> None:
        """Return once all is stored. Cancelling leaves the write going."""
        if self._parent is not None:
            self._hand_up(self._parent)
            await self._parent.save()
            return
        while self._store is not None and self.unsaved:
            # Not `shield`, which logs a later failure, perhaps with the messages in it.
            await asyncio.wait([writing := self._write_soon()])
            writing.result()

    async def save_at_last(self) -> None:
        """`save` for a run that was cancelled: it outlasts more cancellations, for a short time."""
        if self._parent is not None:
            self._hand_up(self._parent)  # The parent saves when it has ended the call.
        deadline = time.monotonic() + LAST_SAVE_SECONDS
        while self.unsaved:
            writing = self._write_soon()
            if writing.done() or time.monotonic() >= deadline:
                writing.cancel()
                return
            with suppress(asyncio.CancelledError):
                await outlast(writing, deadline)

    def _write_soon(self) -> asyncio.Task[None]:
        # A write that failed stays here: nobody knows what is stored, so nothing more is written.
        last = self._writing
        if last is None or (last.done() and not (last.cancelled() or last.exception())):
            last = self._writing = asyncio.create_task(self._write())
            last.add_done_callback(lambda task: task.cancelled() or task.exception())
        return last

    async def _write(self) -> None:
        assert self._store is not None
        count = self.unsaved
        await self._store.append(self._next_batch())
        self._saved += count

    def _hand_up(self, parent: Journal) -> None:
        if count := self.unsaved:
            parent.add(SubAgentWrote(self._call_id, tuple(self._next_batch())))
            self._saved += count

    def _next_batch(self) -> list[Message]:
        return _packed([*self._entries[self._saved : self._saved + self.unsaved], self._spending()])


def _packed(entries: Sequence[Entry]) -> list[Message]:
    """Put each record on the message before it."""
    packed: list[Message] = []
    carrier: Message | None = None
    riding: list[Record] = []
    for entry in entries:
        if not isinstance(entry, Message):
            if not (isinstance(entry, Aside) and entry.reason == "replaced"):
                riding.append(entry)
        elif carrier is None and (entry.role == "user" or not riding):
            carrier = entry  # A run's start means the same after its prompt as before it.
        else:
            packed.append(carrying(carrier or _NO_MESSAGE, riding))
            carrier, riding = entry, []
    return [*packed, carrying(carrier or _NO_MESSAGE, riding)]


_NO_MESSAGE = Message("tool", ())


def _before(tail: Sequence[Message], stored: Sequence[Message]) -> Sequence[Message]:
    """What came before `tail`. A user's store may by now show what was added after it, too."""
    first, at = tail[0], len(stored) - len(tail)
    while at > 0 and (stored[at], stored[at].records) != (first, first.records):
        at -= 1
    return stored[:at]


def _back_to_a_compacted_turn() -> Callable[[Message], bool]:
    """Given messages newest first, true at the prompt of the turn that was last compacted.

    Once a later prompt has come, that turn cannot go on, so its last compacted step is enough.
    """
    compacted = moved_on = False

    def enough(message: Message) -> bool:
        nonlocal compacted, moved_on
        kinds = set(map(type, message.records))
        compacted = compacted or Compacted in kinds
        if not compacted:
            moved_on = moved_on or Prompted in kinds
            return False
        return Prompted in kinds or (moved_on and message.role == "assistant")

    return enough
