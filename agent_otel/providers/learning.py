"""Keeps what one model's refusals have taught."""

from collections.abc import Callable
from typing import Any

import attrs

from agent_otel.core.errors import ProviderError
from agent_otel.core.model import ModelRequest
from agent_otel.providers.call import Call
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats.base import Format
from agent_otel.providers.lessons import lessons


@attrs.define
class _RunLessons:
    changes: dict[str, Any] = attrs.Factory(dict)
    """Facts that hold for this run alone."""
    refused: set[Facts] = attrs.Factory(set)
    """Facts that are no use trying again."""
    before: dict[str, Facts] = attrs.Factory(dict)
    """For each refusal's message, the model's facts before it taught anything."""


class Learner:
    """Holds one model's facts, which its refusals change, and the wire format for each state."""

    def __init__(self, facts: Facts, make_format: Callable[[Facts], Format]) -> None:
        self.facts = facts
        self._make_format = make_format
        self._formats: dict[Facts, Format] = {}
        self._usual: Format | None = None

    def format_for(self, request: ModelRequest) -> Format:
        if run := request.cache.get(self):
            return self._format(attrs.evolve(self.facts, **run.changes))
        if self._usual is None or self._usual.facts is not self.facts:
            self._usual = self._format(self.facts)
        return self._usual

    def _format(self, facts: Facts) -> Format:
        return self._formats.get(facts) or self._formats.setdefault(facts, self._make_format(facts))

    def learn(self, error: ProviderError, call: Call, timeout: float) -> str | None:
        """Change the facts so that the request would differ, and give the name of what changes."""
        request, facts, message = call.request, call.wire.facts, str(error.args[0])
        if error.code == "timeout" and not call.choices.stream and facts.streaming == "when_long":
            self.facts = attrs.evolve(self.facts, streaming="always")  # It may just be slow.
        for lesson in lessons(error, facts, request, call.choices):
            run: _RunLessons = request.cache.setdefault(self, _RunLessons())
            run.refused.add(facts)
            changed = attrs.evolve(facts, **lesson.changes)
            if changed in run.refused:
                continue
            again = Call(self._format(changed), request, timeout)
            if again.body == call.body and again.choices.stream == call.choices.stream:
                run.refused.add(changed)  # No change: the field may be the user's own option.
                continue
            if lesson.lasting:
                run.before.setdefault(message, self.facts)
                self.facts = attrs.evolve(self.facts, **lesson.changes)
            else:
                run.changes |= lesson.changes
            return lesson.name
        if (earlier := request.cache.get(self)) and message in earlier.before:
            self.facts = earlier.before[message]  # Nothing helped, so we had misread the refusal.
        return None
