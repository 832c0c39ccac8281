"""Two runs side by side."""

import itertools
from collections.abc import Iterator

from agent_otel.cli.diff import figure_text, figure_title
from agent_otel.cli.viewer.groups import address
from agent_otel.core.codec import Json
from agent_otel.traces.diff import Move, compare_runs
from agent_otel.traces.runs import Run


def comparison(a: Run, b: Run) -> Json:
    difference = compare_runs(a, b)
    parting = difference.parting
    return {
        "parting": parting
        and {"shared": parting.shared, "a": _move(parting.a), "b": _move(parting.b)},
        "figures": [_figure(name, *values) for name, values in difference.figures.items()],
        "sections": [
            {"title": title, "lines": None if lines is None else list(_in_pairs(lines))}
            for title, lines in difference.sections.items()
        ],
    }


def _move(move: Move | None) -> Json | None:
    return {"text": str(move), "address": address(move.span)} if move else None


def _figure(name: str, a: float | None, b: float | None) -> Json:
    change = f"{(b - a) / abs(a):+,.0%}" if a and b is not None and a != b else ""
    shown = {"a": figure_text(name, a), "b": figure_text(name, b)}
    return {"title": figure_title(name), **shown, "change": change}


def _in_pairs(lines: list[str]) -> Iterator[Json]:
    """Put each line that only A has beside the one that B has in its place."""
    for shared, group in itertools.groupby(lines, key=lambda line: line[0] == " "):
        block = list(group)
        sides = ([line[1:] for line in block if shared or line[0] == mark] for mark in "-+")
        yield from ({"a": a, "b": b} for a, b in itertools.zip_longest(*sides))
