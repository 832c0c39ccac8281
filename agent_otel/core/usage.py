"""What model calls and runs use up."""

import operator
from collections.abc import Iterable

import attrs


@attrs.frozen
class Usage:
    """Tokens. Input includes the cache and output includes reasoning; None is unknown."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    def __add__(self, other: Usage) -> Usage:
        """The sum of what is known."""
        return added([self, other])


NO_USAGE = Usage()
_TOO_MANY = 2**40
_counts = operator.attrgetter(*attrs.fields_dict(Usage))


def added(usages: Iterable[Usage]) -> Usage:
    sums: list[int | None] = []
    for counts in zip(*map(_counts, usages), strict=True):
        sums.append(None if counts.count(None) == len(counts) else sum(filter(None, counts)))
    return Usage(*sums)


def believable(usage: Usage) -> Usage:
    """`usage`, with None for each count that no request could have."""
    counts = _counts(usage)
    for count in counts:
        if count is not None and not _is_count(count):
            return Usage(*[n if _is_count(n) else None for n in counts])
    return usage


def _is_count(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 <= value < _TOO_MANY


@attrs.frozen
class Spent:
    """What a run and its sub-agents have used, in the units of `Budget`."""

    tokens: int
    cost_usd: float | None
    tool_calls: int
    seconds: float
