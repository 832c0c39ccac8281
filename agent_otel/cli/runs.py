"""`agent-otel runs`: one line a run, or one a group."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence

from agent_otel.cli import as_json, summary, terminal
from agent_otel.cli.sources import Sources
from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError
from agent_otel.traces import groups, units
from agent_otel.traces.findings import findings_of
from agent_otel.traces.runs import Run
from agent_otel.traces.totals import Totals

_USAGE_HEADINGS = ["Tokens in", "Tokens out", "Cached", "Cost"]
_HOUR = 3600


def main(options: argparse.Namespace) -> int:
    sources = Sources(options)

    def read[T](digest: Callable[[Iterable[Run]], T]) -> list[T]:
        chosen = functools.partial(_of_chosen, options, digest)
        if options.sources:
            return sources.digest(options.sources, chosen)
        if not options.url:
            raise ConfigurationError("Give runs a file or a folder, or --from URL.")
        return [chosen(sources.search(options.since or _HOUR, options.service, options.limit))]

    if options.by:
        parts = read(functools.partial(groups.group_by, key=options.by))
        _print_groups(groups.merged(parts), options, sources.gaps)
    elif options.json:
        runs = sorted(itertools.chain(*read(_as_json)), key=lambda run: run["started"])
        as_json.print_json({"runs": runs}, sources.gaps)
    else:
        lines = [line for _, line in sorted(itertools.chain(*read(_lines_by_start)))]
        heading = ["Started (UTC)", "Trace", "Agent", "Status", "Time", "Calls", "Tools"]
        table = [[*heading, *_USAGE_HEADINGS, "Findings"], *lines]
        _print(table, (0, 1, 2, 3, 11), options, sources.gaps)
    return 0


def _of_chosen[T](
    options: argparse.Namespace, digest: Callable[[Iterable[Run]], T], runs: Iterable[Run]
) -> T:
    if options.since:
        earliest = (time.time() - options.since) * 1e9
        runs = (run for run in runs if run.span.end >= earliest)
    if options.service:
        runs = (run for run in runs if run.span.service == options.service)
    return digest((run for run in runs if run.status != "ok") if options.failed else runs)


def _as_json(runs: Iterable[Run]) -> list[Json]:
    return [as_json.run(run) for run in runs]


def _lines_by_start(runs: Iterable[Run]) -> list[tuple[int, list[str]]]:
    return [(run.start, _line(run)) for run in runs]


def _line(run: Run) -> list[str]:
    totals = run.totals
    return [
        units.moment(run.start),
        run.trace_id,
        run.label,
        run.status,
        units.duration(run.seconds * 1e9),
        f"{totals.model_calls:,}",
        f"{len(run.tool_calls):,}",
        *_usage(totals),
        ", ".join(dict.fromkeys(finding.kind for finding in findings_of(run))),
    ]


def _usage(totals: Totals) -> list[str]:
    used = units.sums(totals)
    return [used.tokens_in, used.tokens_out, units.percent(totals.cache_share), used.cost]


def _print_groups(
    found: dict[str | None, groups.Group], options: argparse.Namespace, gaps: Sequence[str]
) -> None:
    unit = groups.unit_of(options.by)
    for group in found.values():
        group.totals.add((), complete=not gaps)
    if options.json:
        listed = [as_json.group(value, group) for value, group in found.items()]
        as_json.print_json({"by": options.by, "counts": unit, "groups": listed}, gaps)
        return
    lines = [
        [
            value or "(none)",
            f"{group.count:,}" + "+" * bool(gaps),
            f"{group.errors:,}",
            *(units.duration(group.percentile(share) * 1e9) for share in (0.5, 0.95)),
            *_usage(group.totals),
        ]
        for value, group in found.items()
    ]
    heading = [options.by, unit.title(), "Errors", "p50", "p95", *_USAGE_HEADINGS]
    _print([heading, *lines], (0,), options, gaps)


def _print(
    table: summary.Table, left: tuple[int, ...], options: argparse.Namespace, gaps: Sequence[str]
) -> None:
    if table[1:]:
        terminal.print_table(table, left)
    elif options.since or not options.sources:
        start = units.moment(max(0, int((time.time() - (options.since or _HOUR)) * 1e9)))
        lag = "" if options.sources else " Recent traces can take a while to become searchable."
        print(f"Nothing was found from {start} UTC until now.{lag}")
    else:
        print("Nothing was found.")
    terminal.print_gaps(gaps)
