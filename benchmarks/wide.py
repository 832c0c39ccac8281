"""agent_otel alone: each feature, through each interface, on small and large inputs."""

import argparse
import asyncio
import cProfile
import dataclasses
import fnmatch
import pstats
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from agent_otel import (
    Attachment,
    Budget,
    Compaction,
    Failover,
    Message,
    Middleware,
    ToolCall,
    ToolResult,
)
from benchmarks import commands, provider, report, ways
from benchmarks.cases import MODELS, Bench, Case, isolated
from benchmarks.workload import PROMPT, Workload


@dataclasses.dataclass
class Row:
    id: int
    name: str
    paid: bool


@dataclasses.dataclass
class Ledger:
    rows: list[Row]


def keywords(**given: object) -> Callable[[], dict[str, Any]]:
    return lambda: given


capture = keywords(capture_content=True)


def pydantic_output() -> dict[str, Any]:
    from pydantic import create_model

    return {"output_type": create_model("Ledger", rows=(list[Row], ...))}


def history(turns: int) -> dict[str, Any]:
    return {"history": [Message.user("Why? " * 40), Message.assistant("Because. " * 100)] * turns}


def old_results(count: int) -> dict[str, Any]:
    history = [Message.user("Read these.")]
    for n in range(count):
        call, result = ToolCall(f"c{n}", "read"), ToolResult(f"c{n}", "read", "Text. " * 3500)
        history += [Message("assistant", [call]), Message("tool", [result])]
    return {"history": [*history, Message.assistant("Done.")]}


def as_dicts(lines: list[str]) -> list[dict[str, Any]]:
    return [{"id": n, "name": line, "paid": True} for n, line in enumerate(lines)]


def as_dataclasses(lines: list[str]) -> list[Row]:
    return [Row(**fields) for fields in as_dicts(lines)]


def image(size: int) -> dict[str, Any]:
    return {"prompt": [PROMPT, Attachment("image/png", bytes(size))]}


SMALL = Workload()
LARGE = Workload(steps=25, tools=200, result_bytes=20_000)
STREAM = Workload(stream=True)
LONG_STREAM = Workload(steps=2, stream=True, deltas=5000)
SIZES = {"small": SMALL, "large": LARGE}
SHAPES = {**SIZES, "stream/small": STREAM, "stream/large": LONG_STREAM}

# Each of these runs on both SIZES.
FEATURES = {
    "sync-tools": Case(sync_tools=True),
    "no-sdk": Case(telemetry="none"),
    "capture": Case(agent=capture),
    "metrics": Case(telemetry="metrics"),
    "cost": Case(cost=True),
    "otlp-http": Case(telemetry="http/protobuf"),
    "otlp-grpc": Case(telemetry="grpc"),
    "all-on": Case(telemetry="http/protobuf", cost=True, agent=capture),
    "listener": Case(agent=keywords(listeners=[lambda event: event.to_dict()])),
    "middleware": Case(agent=keywords(middleware=[Middleware()] * 3)),
    "budget": Case(agent=keywords(budget=Budget(tokens=10**9, tool_calls=999, seconds=99))),
    "failover": Case(failover=True, agent=keywords(failover=Failover(cooldown=0))),
    "agent-per-request": Case(rebuild=True),
    "replace": Case(way=ways.replacing),
    "celery": Case(way=ways.queued),
    "celery/durable": Case(way=ways.queued, turns=1),
    "dict-results": Case(result=as_dicts),
    "dataclass-results": Case(result=as_dataclasses),
}
# Each of these runs on both SIZES, through each of the four INTERFACES.
EVERYWHERE = {
    "plain": Case(),
    "approvals": Case(tools=ways.needing_approval, way=ways.approving),
    "stored": Case(turns=1),
    "stored/approvals": Case(tools=ways.needing_approval, way=ways.approving_stored, turns=1),
    "mcp": Case(tools=ways.over_mcp),
    "sigv4": Case(wire="bedrock", signed=True),
}
INTERFACES = ("run", "run_sync", "stream", "stream_sync")
CASES: dict[str, Case | Callable[[str, Path], list[str]]] = {
    **{f"{wire}/{name}": Case(w, wire) for wire in MODELS for name, w in SHAPES.items()},
    **{
        f"{name}/{interface}/{size}": case._replace(
            workload=workload._replace(stream="stream" in interface), sync="sync" in interface
        )
        for name, case in EVERYWHERE.items()
        for interface in INTERFACES
        for size, workload in SIZES.items()
    },
    **{
        f"{protocol}/{size}": Case(
            workload._replace(stream=True), way=partial(ways.chatting, protocol), turns=1
        )
        for protocol in ("vercel", "ag_ui")
        for size, workload in {**SIZES, "long": LONG_STREAM}.items()
    },
    "sync/stream/long": Case(LONG_STREAM, sync=True),
    "sync/32-threads": Case(Workload(at_once=32), sync=True),
    "sync/32-threads/sync-tools": Case(Workload(at_once=32), sync=True, sync_tools=True),
    "sync/32-threads/stream": Case(Workload(at_once=32, stream=True), sync=True),
    **{
        f"{name}/{size}": case._replace(workload=workload)
        for name, case in FEATURES.items()
        for size, workload in SIZES.items()
    },
    "metrics/stream": Case(LONG_STREAM, telemetry="metrics"),
    "sigv4/stream": Case(LONG_STREAM, "bedrock", signed=True),
    "no-tools": Case(Workload(steps=1, tools=0)),
    "parallel/4": Case(Workload(parallel=4)),
    "parallel/100": Case(Workload(steps=2, parallel=100)),
    "parallel/4/sync-tools": Case(Workload(parallel=4), sync_tools=True),
    "parallel/100/sync-tools": Case(Workload(steps=2, parallel=100), sync_tools=True),
    "sub-agents/1": Case(Workload(steps=2, kind="delegate")),
    "sub-agents/50": Case(Workload(steps=2, parallel=50, kind="delegate")),
    "handoff": Case(Workload(steps=2, kind="handoff")),
    "handoff/stream": Case(Workload(steps=2, kind="handoff", stream=True)),
    "search/30": Case(Workload(kind="search")),
    "search/5000": Case(Workload(tools=5000, kind="search")),
    "search/500/agent-per-request": Case(Workload(tools=500, kind="search"), rebuild=True),
    **{
        f"typed/{name}/{rows}": Case(Workload(steps=2, deltas=rows, kind="typed"), agent=output)
        for name, output in [
            ("dataclass", keywords(output_type=Ledger)),
            ("pydantic", pydantic_output),
        ]
        for rows in (3, 5000)
    },
    **{
        f"partial/{rows}": Case(
            Workload(steps=2, deltas=rows, kind="typed", stream=True),
            agent=keywords(output_type=Ledger),
        )
        for rows in (3, 2000)
    },
    **{
        f"compaction/{count}": Case(
            options=partial(old_results, count),
            agent=keywords(compaction=Compaction(max_tokens=2000 * count)),
        )
        for count in (10, 300)
    },
    "history/10": Case(options=partial(history, 10)),
    "history/500": Case(options=partial(history, 500)),
    "history/500/capture": Case(options=partial(history, 500), agent=capture),
    "stored/50-turns": Case(turns=50),
    "stored/stream/long": Case(LONG_STREAM, turns=1),
    "image/20kb": Case(options=partial(image, 20_000)),
    "image/4mb": Case(options=partial(image, 4_000_000)),
    "show/15": partial(commands.show, spans=15),
    "show/100000": partial(commands.show, spans=100_000),
    "runs/100000": partial(commands.runs, spans=100_000),
    "show/100000/html": partial(commands.show, spans=100_000, html=True),
    "pytest/1/off": partial(commands.pytest, tests=1, plugin=False),
    "pytest/1/on": partial(commands.pytest, tests=1, plugin=True),
    "pytest/1/traces": partial(commands.pytest, tests=1, plugin=True, traced=True),
    "pytest/1000/off": partial(commands.pytest, tests=1000, plugin=False),
    "pytest/1000/on": partial(commands.pytest, tests=1000, plugin=True),
    "pytest/1000/traces": partial(commands.pytest, tests=1000, plugin=True, traced=True),
}
COLUMNS = {"cpu_ms": "CPU ms", "wall_ms": "Wall ms", "spans": "Spans", "wire_kb": "KB on the wire"}


async def time_runs(bench: Bench, options: argparse.Namespace) -> list[dict[str, float]]:
    await bench.sample(0)
    return [await bench.sample(options.seconds) for _ in range(options.repeats)]


async def profile_runs(bench: Bench, seconds: float) -> pstats.Stats:
    await bench.sample(0)
    with cProfile.Profile() as profile:
        found = await bench.sample(seconds)
    print(f"{found['runs']} runs. Times are wall time, and waits are left out of the first list.")
    return pstats.Stats(profile)


def time_command(arguments: list[str], folder: str) -> dict[str, float]:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    used, start = cpu(), time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return {"cpu_ms": (cpu() - used) * 1000, "wall_ms": (time.perf_counter() - start) * 1000}


def measure(name: str, url: str, folder: str, options: argparse.Namespace) -> dict[str, float]:
    case = CASES[name]
    if isinstance(case, Case):
        samples = asyncio.run(time_runs(Bench(case, url, folder), options))
    else:
        arguments = case(url, Path(folder))
        samples = [time_command(arguments, folder) for _ in range(options.repeats)]
    return {key: statistics.median(found[key] for found in samples) for key in samples[0]}


def profile(name: str, url: str, folder: str, options: argparse.Namespace) -> None:
    case = CASES[name]
    if isinstance(case, Case):
        stats = asyncio.run(profile_runs(Bench(case, url, folder), max(options.seconds, 2)))
    else:
        time_command(["-m", "cProfile", "-o", "profile", *case(url, Path(folder))], folder)
        stats = pstats.Stats(f"{folder}/profile")
    stats.sort_stats("tottime").print_stats("^(?!.*(select.epoll|_thread.lock|SimpleQueue))", 25)
    stats.sort_stats("cumulative").print_stats("agent_otel", 40)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("names", nargs="*", help="cases' names, or their first parts, or patterns")
    parser.add_argument("-r", "--repeats", type=int, default=3, help="samples to a median")
    parser.add_argument("-s", "--seconds", type=float, default=0.3, help="least length of a sample")
    parser.add_argument("--list", action="store_true", help="only name the cases")
    parser.add_argument("--profile", action="store_true", help="profile one case, in all threads")
    options = parser.parse_args()
    patterns = [f"{name}/*" for name in options.names] or ["*"]
    names = [name for name in CASES if any(fnmatch.fnmatch(f"{name}/", p) for p in patterns)]
    if options.profile:
        names = [name for name in names if name in options.names] or names
    if not names or (options.profile and len(names) > 1):
        parser.error(f"{len(names)} cases match: --list names them.")
    if options.list:
        return print(*names, sep="\n")

    print(report.machine())
    with provider.running() as url, tempfile.TemporaryDirectory() as root:
        if options.profile:
            return isolated(profile, names[0], url, root, options)
        report.head("A run", *COLUMNS.values())
        failed = []
        for name in names:
            try:
                found = isolated(measure, name, url, tempfile.mkdtemp(dir=root), options)
                report.row([name, *(found.get(key, "") for key in COLUMNS)])
            except Exception:  # The other cases still tell something.
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
