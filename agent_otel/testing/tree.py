"""Span trees as text, and whether one fits a pattern."""

import difflib
import re
import textwrap
from collections.abc import Iterator, Sequence

import attrs

from agent_otel.core.errors import ConfigurationError

ANY_SPANS = "..."
FAILED = " ERROR"


@attrs.define(eq=False)
class Node:
    """A line of a tree. `start` and `end` count ticks, so that no two are equal."""

    label: str
    start: float = 0
    end: float = 0
    children: list[Node] = attrs.Factory(list)

    @property
    def is_tool(self) -> bool:
        return self.label.startswith(("execute_tool ", "tool_search"))


def name_fits(pattern: str, name: str) -> bool:
    """`*` is any text. Nothing else is special, since model names hold `[`, `?` and `.`."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL) is not None


def _label_fits(pattern: str, label: str) -> bool:
    return pattern.endswith(FAILED) == label.endswith(FAILED) and name_fits(pattern, label)


def lines(nodes: Sequence[Node], depth: int = 0) -> Iterator[str]:
    for node in nodes:
        yield "  " * depth + node.label
        yield from lines(node.children, depth + 1)


def parse(text: str) -> list[Node]:
    path = [Node("")]
    for line in filter(str.strip, textwrap.dedent(text).splitlines()):
        depth, odd = divmod(len(line) - len(line.lstrip()), 2)
        if odd or depth >= len(path) or path[depth].label == ANY_SPANS:
            raise ConfigurationError(
                f"Cannot place {line.strip()!r} in the tree: indent by two spaces a level, "
                f"and put nothing under {ANY_SPANS!r}."
            )
        node = Node(" ".join(line.split()))
        path[depth].children.append(node)
        path[depth + 1 :] = [node]
    return path[0].children


def fits(patterns: Sequence[Node], nodes: Sequence[Node]) -> bool:
    """Whether siblings fit, batch after batch. Each batch takes a slice of the patterns."""
    positions = {0}
    for batch in _batches(nodes):
        positions = {after for at in positions for after in _advance(patterns, at, batch)}
    return any(all(p.label == ANY_SPANS for p in patterns[at:]) for at in positions)


def _batches(nodes: Sequence[Node]) -> list[list[Node]]:
    """Siblings whose order is chance: a step's tools, and any that ran at the same time."""
    batches: list[list[Node]] = []
    busy_until = -1.0
    for node in nodes:
        if batches and (node.start < busy_until or (node.is_tool and batches[-1][-1].is_tool)):
            batches[-1].append(node)
        else:
            batches.append([node])
        busy_until = max(busy_until, node.end)
    return batches


def _advance(patterns: Sequence[Node], start: int, batch: list[Node]) -> Iterator[int]:
    """Where the next batch may begin, if this one begins at `start`."""
    taken: dict[Node, Node] = {}
    gap = False
    for at in range(start, len(patterns)):
        if patterns[at].label == ANY_SPANS:
            gap = True
            yield at
        elif not _place(patterns[at], batch, taken, set()):
            return
        elif gap or len(taken) == len(batch):
            yield at + 1


def _place(pattern: Node, batch: list[Node], taken: dict[Node, Node], tried: set[Node]) -> bool:
    """Give a pattern a span of its own, moving a wildcard off that span if need be."""
    for node in sorted(batch, key=taken.__contains__):
        if node in tried or not _label_fits(pattern.label, node.label):
            continue
        if node in taken and [*lines([taken[node]])] == [*lines([pattern])]:
            continue  # Trading places with its twin gains nothing.
        if fits(pattern.children, node.children):
            tried.add(node)
            if node not in taken or _place(taken[node], batch, taken, tried):
                taken[node] = pattern
                return True
    return False


def diff(patterns: Sequence[Node], nodes: Sequence[Node]) -> str:
    expected, actual = list(lines(patterns)), list(lines(nodes))
    for at, (pattern, line) in enumerate(zip(expected, actual, strict=False)):
        if _label_fits(pattern, line):
            expected[at] = line  # A wildcard that fits is no difference.
    return "\n".join(difflib.unified_diff(expected, actual, "expected", "actual", lineterm=""))
