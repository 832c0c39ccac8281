"""What model calls add up to."""

from collections.abc import Iterable

import msgspec

from agent_otel.traces.calls import ModelCall


class Sum(msgspec.Struct, gc=False):
    """A sum of figures, some of which may be unknown."""

    known: float = 0
    parts: int = 0
    gaps: int = 0

    def add(self, figure: float | None) -> None:
        if figure is None:
            self.gaps += 1
        else:
            self.known += figure
            self.parts += 1

    @property
    def total(self) -> float | None:
        """None if any part is unknown: a partial sum is not a total."""
        return None if self.gaps else round(self.known, 10)


class Totals(msgspec.Struct, gc=False):
    """The sums over some model calls. A call that was refused leaves nothing unknown."""

    model_calls: int = 0
    input_tokens: Sum = msgspec.field(default_factory=Sum)
    output_tokens: Sum = msgspec.field(default_factory=Sum)
    cache_read_tokens: Sum = msgspec.field(default_factory=Sum)
    cost_usd: Sum = msgspec.field(default_factory=Sum)

    def add(self, calls: Iterable[ModelCall], complete: bool = True) -> Totals:
        """`complete` is False if there were other calls, of which nothing is known."""
        if not complete:
            for figures in self._sums:
                figures.add(None)
        for call in calls:
            self.model_calls += 1
            if call.refused:
                continue
            usage = call.usage
            self.input_tokens.add(usage.input_tokens)
            self.output_tokens.add(usage.output_tokens)
            # The conventions leave a cache count of 0 out.
            cached = None if usage.input_tokens is None else usage.cache_read_tokens or 0
            self.cache_read_tokens.add(cached)
            self.cost_usd.add(call.cost_usd)
        return self

    def include(self, other: Totals) -> None:
        self.model_calls += other.model_calls
        for own, more in zip(self._sums, other._sums, strict=True):
            own.known += more.known
            own.parts += more.parts
            own.gaps += more.gaps

    @property
    def _sums(self) -> list[Sum]:
        return [self.input_tokens, self.output_tokens, self.cache_read_tokens, self.cost_usd]

    @property
    def cache_share(self) -> float | None:
        """The share of the known input that was read from a cache."""
        given = self.input_tokens.known
        return self.cache_read_tokens.known / given if given else None
