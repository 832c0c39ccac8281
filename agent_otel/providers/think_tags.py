"""Tells reasoning from the answer, where a server leaves it in the text as `<think>…</think>`."""

from collections.abc import Callable

import attrs

from agent_otel.core.messages import Part, Reasoning, Text
from agent_otel.core.model import Deltas
from agent_otel.core.results import ModelResponse
from agent_otel.providers.formats.stream import Relay

_OPEN, _CLOSE = "<think>", "</think>"


def separated(reply: ModelResponse, *, may_lack_opening: bool) -> ModelResponse:
    """The reply with the thought that opens its text as `Reasoning`.

    Some chat templates write the opening tag into the prompt, so only the closing one comes back.
    """
    for first in (parts := reply.message.parts):
        if type(first) is Text:
            break
    else:
        return reply
    if "think>" not in first.text:
        return reply
    text = first.text.lstrip()
    if text.startswith(_OPEN):
        thought, closed, answer = text.removeprefix(_OPEN).partition(_CLOSE)
        if not closed and reply.finish_reason == "stop":
            return reply  # A stray tag, as some models write before their answer.
    elif may_lack_opening and _OPEN not in text and f"{_CLOSE}\n" in text:
        thought, _, answer = text.partition(_CLOSE)
    else:
        return reply
    at = parts.index(first)
    split: list[Part] = [Reasoning(thought)] if thought else []
    split += [Text(answer.lstrip())] if answer.strip() else []
    message = attrs.evolve(reply.message, parts=[*parts[:at], *split, *parts[at + 1 :]])
    return attrs.evolve(reply, message=message)


class ThoughtsApart(Relay):
    """The same for a stream's `Deltas`. A tag may be split between pieces."""

    text: Callable[..., None]
    """The method for the part of the reply that has been reached."""

    def __init__(self, deltas: Deltas) -> None:
        super().__init__(deltas)
        self._held = ""
        self.text = self._opening

    def close(self, reply: ModelResponse) -> None:
        """Pass on what was held for being the start of a tag, or taken for a thought in error."""
        if self.text != self._thought:
            rest = self._held
        else:
            rest = reply.text
            if self._held:
                self.reasoning(self._held)
        self.text = self._deltas.text  # A method of its own is a cycle, and holds the whole run.
        if rest:
            self.text(rest)

    def _opening(self, text: str, /) -> None:
        held, self._held = self._held + text, ""
        start = held.lstrip()
        if start.startswith(_OPEN):
            self.text = self._thought
            self.text(start.removeprefix(_OPEN))
        elif _OPEN.startswith(start):
            self._held = held
        else:
            self.text = self._deltas.text
            self.text(held)

    def _thought(self, text: str, /) -> None:
        thought, closed, answer = (self._held + text).partition(_CLOSE)
        tail = thought[max(thought.rfind("<"), 0) :]
        self._held = tail if not closed and _CLOSE.startswith(tail) else ""
        if thought := thought.removesuffix(self._held):
            self.reasoning(thought)
        if closed:
            self.text = self._gap
            self.text(answer)

    def _gap(self, text: str, /) -> None:
        if text := text.lstrip():
            self.text = self._deltas.text
            self.text(text)
