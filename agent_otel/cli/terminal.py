"""Waterfalls, tables and findings as plain text."""

import math
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from agent_otel.cli import summary
from agent_otel.traces import units
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.findings import findings_of
from agent_otel.traces.runs import Run
from agent_otel.traces.totals import Totals
from agent_otel.traces.tree import Trace

_MAX_INDENT = 10
_MAX_NAME = 80
_MAX_NOTE = 200
_MAX_MESSAGE = 1000
_DRAWING = "├└│─█·"


class _Glyphs(NamedTuple):
    tee: str
    corner: str
    upright: str
    dash: str
    full: str
    empty: str


def safe(text: str) -> str:
    """One line that a terminal prints and does not obey: controls become their escapes."""
    if not text.isprintable():
        text = "".join(c if _harmless(c) else c.encode("unicode_escape").decode() for c in text)
    return text if text.isascii() else _encodable(text)


def _harmless(character: str) -> bool:
    # The two joiners are ordinary spelling in Persian and in emoji.
    spelling = character in "\u200c\u200d" or unicodedata.category(character) == "Zs"
    return spelling or character.isprintable()


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf")]
    return len(spacing) + sum(unicodedata.east_asian_width(c) in "WF" for c in spacing)


def clip(text: str, length: int) -> str:
    return safe(text) if len(text) <= length else safe(text[: length - 3]) + "..."


def warn(message: str) -> None:
    print("agent-otel:", safe(message), file=sys.stderr)


def print_traces(traces: Sequence[Trace]) -> None:
    glyphs = _Glyphs(*(_DRAWING if _encodable(_DRAWING) == _DRAWING else "+`|-#."))
    for trace in traces:
        print("\n".join(_waterfall(trace, glyphs)), end="\n\n")
    runs = read_runs(traces)
    if tables := summary.tables(runs):
        everything = Totals()
        for run in runs:
            everything.include(run.totals)
        lines = [line for table in tables for line in [*table, []]]
        print_table([*lines, ["Total", "", "", "", *units.sums(everything)]])
        print(summary.LEGEND)
        _print_verdicts(runs)


def _print_verdicts(runs: Sequence[Run]) -> None:
    """The findings, under a line for each run that has any or that did not simply end well."""
    width = max(shutil.get_terminal_size((110, 0)).columns - 1, 40)
    findings = {run: findings_of(run) for run in runs}
    for run, found in findings.items():
        if found or run.status != "ok" or run.attempts[1:]:
            attempts = f" after {len(run.attempts)} attempts" if run.attempts[1:] else ""
            print(f"\n{clip(run.label, _MAX_NAME)}: {run.status}{attempts}, trace {run.trace_id}")
        for finding in found:
            print(f"  {finding.kind} at {clip(finding.span.name, _MAX_NAME)} ({finding.span.id})")
            text = clip(finding.message, _MAX_MESSAGE)
            print(textwrap.fill(text, width, initial_indent="    ", subsequent_indent="    "))
    if not any(findings.values()):
        print("\nNo findings.")


def print_table(table: summary.Table, left: Container[int] = (0,)) -> None:
    """Columns are aligned to the right, except those in `left`. An empty row is an empty line."""
    lines = [[clip(cell, _MAX_NAME) for cell in line] for line in table]
    widths = [max(map(_width, column)) for column in zip(*filter(None, lines), strict=True)]
    for line in lines:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=False)]
        cells = [c + gaps[at] if at in left else gaps[at] + c for at, c in enumerate(line)]
        print("  ".join(cells).rstrip())


def print_gaps(gaps: Sequence[str]) -> None:
    for gap in gaps:
        print(f"Incomplete: {safe(gap)}.")


def _waterfall(trace: Trace, glyphs: _Glyphs) -> Iterator[str]:
    rows = summary.rows(trace)
    names = [clip(row.name, _MAX_NAME) for row in rows]
    branches = list(_branches(trace, glyphs))
    used = [len(branch) + _width(name) for branch, name in zip(branches, names, strict=True)]
    column = min(max(used), _MAX_NAME + 3 * _MAX_INDENT)
    cells = min(40, max(16, shutil.get_terminal_size((110, 0)).columns - column - 46))
    time, size = units.duration(trace.end - trace.start), units.count(len(rows), "span")
    yield f"Trace {trace.id}, {units.moment(trace.start)} UTC, {time}, {size}"
    for row, branch, name, width in zip(rows, branches, names, used, strict=True):
        first = min(int(row.left * cells), cells - 1)
        last = min(max(math.floor((row.left + row.width) * cells + 0.5), first + 1), cells)
        bar = (glyphs.empty * first + glyphs.full * (last - first)).ljust(cells, glyphs.empty)
        facts = (
            row.error and f"ERROR {row.error}".removesuffix(" error"),
            "failed over" * row.failover,
            row.tokens and f"{row.tokens} tokens",
            row.cost,
            row.note,
        )
        remarks = clip(", ".join(filter(None, facts)), _MAX_NOTE)
        yield f"{branch}{name}{' ' * (column - width)}  {bar} {row.time:>8}  {remarks}".rstrip()


def _branches(trace: Trace, glyphs: _Glyphs) -> Iterator[str]:
    """The lines of the tree before each name. Past a depth, a number stands for the indent."""
    stems = [""] * (_MAX_INDENT + 1)
    for span in trace.spans:
        if span.parent is None:
            yield ""
        elif span.depth > _MAX_INDENT:
            yield f"{stems[_MAX_INDENT]}[{span.depth}] "
        else:
            stem, last = stems[span.depth - 1], span is span.parent.children[-1]
            stems[span.depth] = stem + ("   " if last else f"{glyphs.upright}  ")
            yield f"{stem}{glyphs.corner if last else glyphs.tee}{glyphs.dash} "
