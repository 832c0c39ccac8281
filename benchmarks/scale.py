"""How agent_otel grows: with runs at once, with runs in all, and with the size of one run."""

import argparse
import asyncio
import gc
import statistics
import sys

from benchmarks import provider, report
from benchmarks.cases import Bench, Case, isolated
from benchmarks.measure import memory_mb
from benchmarks.workload import Workload

GROWTH = [
    ("steps", Workload(steps=30)),
    ("tools", Workload(tools=500)),
    ("deltas", Workload(steps=2, stream=True, deltas=2000)),
    ("result_bytes", Workload(result_bytes=100_000)),
]


def medians(workload: Workload, url: str, repeats: int, threshold: int = 0) -> dict[str, float]:
    if threshold:
        gc.set_threshold(threshold)

    async def samples() -> list[dict[str, float]]:
        bench = Bench(Case(workload), url)
        await bench.sample(0)
        return [await bench.sample(0.5) for _ in range(repeats)]

    found = asyncio.run(samples())
    middle = {key: statistics.median(each[key] for each in found) for key in found[0]}
    return {**middle, "peak_mb": memory_mb("VmHWM")}


def crowd(url: str, options: argparse.Namespace) -> None:
    """A sample counts only if every run finishes with the right answer."""
    report.head("Runs at once", "CPU ms a run", "Against the first", "All finish in, s", "Peak MB")
    single = 0.0
    crowded = Workload(at_once=options.at_once, delay_ms=200)
    for label, workload, threshold in (
        ("1, answered at once", Workload(), 0),
        ("1", crowded._replace(at_once=1), 0),
        (f"{options.at_once // 10:,}", crowded._replace(at_once=options.at_once // 10 or 1), 0),
        (f"{options.at_once:,}", crowded, 0),
        (f"{options.at_once:,}, with `gc.set_threshold(50_000)`", crowded, 50_000),
    ):
        found = isolated(medians, workload, url, options.repeats, threshold)
        single = single or found["cpu_ms"]
        ratio, seconds = found["cpu_ms"] / single, found["wall_ms"] * workload.at_once / 1000
        report.row([label, found["cpu_ms"], f"{ratio:.2f}x", seconds, found["peak_mb"]])


def track_memory(url: str, total: int) -> None:
    async def runs() -> None:
        bench = Bench(Case(Workload(at_once=20), telemetry="metrics"), url)
        done = 0
        for tenth in range(1, 11):
            while done < total * tenth / 10:
                done += int((await bench.sample(0))["runs"])
            gc.collect()
            report.row([f"{done:,}", memory_mb("VmRSS"), f"{sys.getallocatedblocks():,}"])

    asyncio.run(runs())


def memory(url: str, options: argparse.Namespace) -> None:
    report.head("Runs so far", "Resident MB", "Python's allocated blocks")
    isolated(track_memory, url, options.runs)


def growth(url: str, options: argparse.Namespace) -> None:
    report.head("Ten times", "CPU ms a run", "CPU grows", "KB on the wire", "Bytes grow")
    for field, small in GROWTH:
        size = getattr(small, field)
        large = small._replace(**{field: size * 10})
        found = [isolated(medians, each, url, options.repeats) for each in (small, large)]
        cells = [f"{field}: {size:,} to {size * 10:,}"]
        for key in ("cpu_ms", "wire_kb"):
            before, after = (each[key] for each in found)
            cells += [
                f"{report.figure(before)} to {report.figure(after)}",
                f"{after / before:.1f}x",
            ]
        report.row(cells)


def main() -> None:
    parts = {"crowd": crowd, "memory": memory, "growth": growth}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("-p", "--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("-r", "--repeats", type=int, default=3, help="samples to a median")
    parser.add_argument("--at-once", type=int, default=2000, help="runs in the largest crowd")
    parser.add_argument("--runs", type=int, default=50_000, help="runs to watch memory over")
    options = parser.parse_args()
    print(report.machine())
    with provider.running() as url:
        for part in options.parts:
            parts[part](url, options)


if __name__ == "__main__":
    main()
