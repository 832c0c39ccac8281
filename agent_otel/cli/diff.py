"""`agent-otel diff`: two runs, or two sets of runs."""

import argparse
import itertools
from collections.abc import Iterable, Iterator

import attrs

from agent_otel.cli import as_json, terminal
from agent_otel.cli.sources import Sources
from agent_otel.core.errors import ConfigurationError
from agent_otel.traces import diff, units
from agent_otel.traces.messages import shared_start
from agent_otel.traces.runs import Run

_LINE = 160
_TITLES = {"seconds": "time", "cost_usd": "cost"}
_VERDICTS = {"noise": "within noise", "unknown": "?"}


def main(options: argparse.Namespace) -> int:
    sources = Sources(options)
    rests = [sources.runs(source) for source in (options.a, options.b)]
    firsts = [list(itertools.islice(runs, 2)) for runs in rests]
    for source, runs in zip((options.a, options.b), firsts, strict=True):
        if not runs:
            raise ConfigurationError(f"{source} has no run: no span of an agent, model or tool.")
    if all(len(runs) == 1 for runs in firsts):
        [a], [b] = firsts
        difference = diff.compare_runs(a, b)
        if options.json:
            both = {"a": as_json.run(a), "b": as_json.run(b)}
            as_json.print_json(both | as_json.run_diff(difference), sources.gaps)
            return 0
        _print_runs(a, b, difference)
    else:
        changes = diff.compare_sets(*map(itertools.chain, firsts, rests, strict=True))
        if options.json:
            as_json.print_json({"changes": list(map(attrs.asdict, changes))}, sources.gaps)
            return 0
        _print_sets(changes)
    terminal.print_gaps(sources.gaps)
    return 0


def _print_runs(a: Run, b: Run, difference: diff.RunDiff) -> None:
    for mark, run in (("- A", a), ("+ B", b)):
        print(terminal.safe(f"{mark}: {run.label}, {run.status}, trace {run.trace_id}"))
    if parting := difference.parting:
        print(f"\nThey part after {units.count(parting.shared, 'shared move')}:")
        sides = zip("-+", (parting.a, parting.b), strict=True)
        _print_lines(f"{mark}{move or '(nothing more)'}" for mark, move in sides)
    else:
        print("\nThey make the same moves.")
    for title, lines in difference.sections.items():
        state = "not captured in both" if lines is None else "" if lines else "the same"
        print(f"\n{title}: {state}".rstrip())
        _print_lines(lines or ())
    print()
    rows = [
        [figure_title(name), figure_text(name, first), figure_text(name, second)]
        for name, (first, second) in difference.figures.items()
    ]
    terminal.print_table([["", "A", "B"], *rows])


def _print_lines(lines: Iterable[str]) -> None:
    for line in _around_the_change(list(lines)):
        print(" ", line[0], terminal.clip(line[1:], _LINE))


def _around_the_change(lines: list[str]) -> Iterator[str]:
    """Drop the start that a long line shares with the other run's, so that the change shows."""
    for at, line in enumerate(lines):
        others = (o for o in lines[max(at - 20, 0) : at + 20] if {o[0], line[0]} == {"-", "+"})
        shared = max((shared_start(line[1:], other[1:]) for other in others), default=0)
        yield line if shared < _LINE - 40 else f"{line[:40]}...{line[shared - 40 :]}"


def _print_sets(changes: list[diff.Change]) -> None:
    def cell(name: str, spread: diff.Spread | None, runs: int) -> str:
        if spread is None:
            return "?"
        some = "" if spread.count == runs else f" (in {spread.count:,})"
        return f"{figure_text(name, spread.mean)} +/- {figure_text(name, spread.deviation)}{some}"

    in_a, in_b = (spread.count if spread else 0 for spread in (changes[0].a, changes[0].b))
    rows = [
        [
            figure_title(change.name),
            cell(change.name, change.a, in_a),
            cell(change.name, change.b, in_b),
            _VERDICTS.get(change.verdict, change.verdict),
        ]
        for change in changes
    ]
    heading = ["A run's mean", f"A: {units.count(in_a, 'run')}", f"B: {units.count(in_b, 'run')}"]
    terminal.print_table([[*heading, "B is"], *rows], left=(0, 3))
    print("+/- is the standard deviation. A change within noise needs more runs to be believed.")


def figure_title(name: str) -> str:
    """A tool's or a score's figure has a space in its name, and the user's own spelling."""
    return name if " " in name else _TITLES.get(name, name.replace("_", " "))


def figure_text(name: str, figure: float | None) -> str:
    if figure is None:
        return "?"
    if name == "cost_usd":
        return units.dollars(figure)
    if name == "seconds":
        return units.duration(figure * 1e9)
    return f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:.3g}"
