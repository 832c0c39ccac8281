"""agent_otel beside five peers and a loop written by hand, each in an environment of its own."""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import provider, report
from benchmarks.contenders import CONTENDERS, ENVIRONMENT
from benchmarks.workload import Workload

ROOT = Path(__file__).parent.parent
OURS, BASELINE = "agent-otel", "by-hand"
WORKLOADS = {
    "base": ("5 steps, 30 tools, 1 KB results", Workload()),
    "steps": ("60 steps", Workload(steps=60)),
    "tools": ("5 steps, 500 tools", Workload(tools=500)),
    "stream": ("2 steps, 2,000 streamed deltas", Workload(steps=2, stream=True, deltas=2000)),
    "crowd": ("200 runs at once, 200 ms a request", Workload(at_once=200, delay_ms=200)),
}
START, MEMORY, SPANS = "Import and first run, s", "Peak memory by then, MB", "Spans in that run"

Figures = dict[str, dict[str, list[float]]]
"""Every sample, by row and contender."""
Ask = Callable[[float | None], dict[str, float]]
"""Gets a sample of so many seconds from a worker. None warms the worker up."""


def uv(*arguments: str | Path) -> str:
    command: list[str | Path] = ["uv", "--quiet", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(name: str, env: Path) -> str:
    """Bring a contender's environment up to date, and name the versions in it."""
    requirements = [*CONTENDERS[name].requirements.split(), "opentelemetry-sdk"]
    if not env.exists():
        uv("venv", "--python", sys.executable, env)
    wanted = ["--reinstall-package", OURS, str(ROOT)] if name == OURS else requirements
    uv("pip", "install", "--python", env, "--compile-bytecode", *wanted)
    # This comes after site-packages, so it gives `benchmarks` but hides no installed package.
    (next(env.glob("lib/*/site-packages")) / "benchmarks.pth").write_text(str(ROOT))
    listed = json.loads(uv("pip", "list", "--python", env, "--format", "json"))
    versions = {package["name"]: package["version"] for package in listed}
    names = [re.split(r"[\[=]", requirement)[0] for requirement in requirements]
    return ", ".join(f"{name} {versions[name]}" for name in names)


@contextlib.contextmanager
def worker(name: str, workload: Workload, envs: Path, url: str) -> Iterator[Ask]:
    python = str(envs / name / "bin/python")
    command = [python, "-I", "-m", "benchmarks.worker", name, url, json.dumps(workload)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=ENVIRONMENT) as process:

        def ask(seconds: float | None) -> dict[str, float]:
            assert process.stdin and process.stdout
            print(json.dumps(seconds), file=process.stdin, flush=True)
            return dict(json.loads(process.stdout.readline() or sys.exit(f"{name} failed.")))

        yield ask


def turns(names: list[str], repeats: int) -> Iterator[str]:
    """Contenders take turns, from a different one each round, so that noise falls on all."""
    for number in range(repeats):
        first = number % len(names)
        yield from names[first:] + names[:first]


def measure(options: argparse.Namespace, url: str) -> Figures:
    figures: Figures = defaultdict(lambda: defaultdict(list))
    names = options.contenders
    for title, workload in [WORKLOADS[key] for key in options.workloads if key in WORKLOADS]:
        print(f"{title} ...", file=sys.stderr)
        with contextlib.ExitStack() as stack:
            asks = {n: stack.enter_context(worker(n, workload, options.envs, url)) for n in names}
            for ask in asks.values():
                ask(None)
            for name in turns(names, options.repeats):
                figures[title][name].append(asks[name](options.seconds)["cpu_ms"])
    if "start" in options.workloads:
        print("Import and first run ...", file=sys.stderr)
        for name in turns(names, options.repeats):
            start = time.perf_counter()
            with worker(name, Workload(), options.envs, url) as ask:
                found = ask(0)
                figures[START][name].append(time.perf_counter() - start)
            figures[MEMORY][name].append(found["peak_mb"])
            figures[SPANS][name].append(found["spans"])
    return figures


def show(figures: Figures, names: list[str]) -> None:
    peers = [name for name in names if name not in (OURS, BASELINE)] if OURS in names else []
    report.head("CPU ms a run", *names, *(["Best peer / ours"] if peers else []))
    ratios = []
    for title, samples in figures.items():
        medians = {name: statistics.median(samples[name]) for name in names}
        cells = [report.figure(median) for median in medians.values()]
        if peers and title != SPANS:
            ratio = min(medians[name] for name in peers) / medians[OURS]
            cells.append(f"**{ratio:.1f}x**")
            ratios += [] if title in (START, MEMORY) else [ratio]
        report.row([title, *cells])
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean over {len(ratios)} workloads: **{mean:.1f}x** the fastest peer.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    rows = [*WORKLOADS, "start"]
    parser.add_argument("-c", "--contenders", nargs="+", choices=CONTENDERS, default=[*CONTENDERS])
    parser.add_argument("-w", "--workloads", nargs="+", choices=rows, default=rows)
    parser.add_argument("-r", "--repeats", type=int, default=3, help="samples to a median")
    parser.add_argument("-s", "--seconds", type=float, default=0.7, help="least length of a sample")
    parser.add_argument("--envs", type=Path, default=ROOT / ".envs", help="environments' folder")
    options = parser.parse_args()

    machine = report.machine()
    versions = {name: install(name, options.envs / name) for name in options.contenders}
    with provider.running() as url:
        figures = measure(options, url)
    show(figures, options.contenders)
    print(f"\nMedians of {options.repeats} samples. {machine}\n")
    for name, packages in versions.items():
        print(f"- {name}: {packages}")


if __name__ == "__main__":
    main()
