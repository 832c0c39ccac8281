"""Measures local tool search: recall, CPU time, and what the first request saves.

    python -m benchmarks.retrieval DATA [--hybrid]

Each folder in DATA is a set: `tools.jsonl` has lines of {"name", "description", "parameters"},
and `queries.jsonl` has lines of {"query", "relevant": [names]}.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import httpx

from agent_otel import Agent, ProviderError, Tool, ToolSearch, providers
from agent_otel.tools.hybrid import HybridRanker

Rows = list[dict[str, Any]]
FORMATS = ("OpenAICompatible", "Gemini", "Bedrock", "OpenAI", "Anthropic")


def read(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def catalogue(rows: Rows, size: int) -> list[Tool]:
    """The first `size` tools. Past the end, the rows repeat under new names."""
    tools: dict[str, Tool] = {}
    for number, row in zip(range(size), itertools.cycle(rows)):
        name = f"{row['name'][:56]}_{number}" if row["name"] in tools else row["name"]
        tools[name] = Tool(name, row["description"], row["parameters"], lambda **_: None)
    return list(tools.values())


def measure(tools: list[Tool], queries: Rows, ranker: HybridRanker | None) -> dict[str, float]:
    search = ToolSearch(tools, ranker=ranker)
    started = time.process_time()
    search.search("warm")
    index = time.process_time() - started
    times, first, five = [], [], []
    for row in queries:
        started = time.process_time()
        found = search.search(row["query"])
        times.append((time.process_time() - started) * 1000)
        hits = [tool.name in row["relevant"] for tool in found]
        first.append(100 * sum(hits[:1]))
        five.append(100 * sum(hits) / min(5, len(row["relevant"])))
    return {
        "R@1": statistics.mean(first),
        "R@5": statistics.mean(five),
        "mean": statistics.mean(times),
        "p99": statistics.quantiles(times, n=100)[-1],
        "index": index,
    }


def first_request(format: str, tools: Sequence[Any]) -> tuple[int, int]:
    """Bytes of definitions in the body that was sent: all, and those that are not deferred."""
    bodies = []

    def refuse(request: httpx.Request) -> httpx.Response:
        bodies.append(json.loads(request.content))
        return httpx.Response(400, json={"error": {"message": "Measured."}})

    model = getattr(providers, format)(
        "model",
        api_key="unused",
        base_url="http://127.0.0.1",
        http_client=lambda: httpx.AsyncClient(transport=httpx.MockTransport(refuse)),
        **({"region": "us-east-1"} if format == "Bedrock" else {}),
    )
    with contextlib.suppress(ProviderError):
        Agent(model, name="measure", tools=tools, retries=0).run_sync("Hello")
    sent = bodies[0].get("toolConfig" if format == "Bedrock" else "tools")
    sent = sent["tools"] if format == "Bedrock" else sent
    shown = [definition for definition in sent if not definition.get("defer_loading")]
    return _size(sent), _size(shown)


def _size(value: object) -> int:
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def table(header: str, rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {header} |\n|{' --- |' * (header.count('|') + 1)}")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a folder of sets")
    parser.add_argument("--hybrid", action="store_true", help="also try the embedding model")
    options = parser.parse_args()
    sets = {
        path.parent.name: (read(path), read(path.with_name("queries.jsonl")))
        for path in sorted(options.data.rglob("tools.jsonl"))
    }
    if not sets:
        parser.error(f"{options.data} holds no tools.jsonl.")
    rankers = {"lexical": None} | ({"hybrid": HybridRanker()} if options.hybrid else {})
    table(
        "Ranker | Set | Tools | Recall@1 | Recall@5 | ms a query",
        (
            (label, name, len(rows), f"{m['R@1']:.1f}", f"{m['R@5']:.1f}", f"{m['mean']:.2f}")
            for label, ranker in rankers.items()
            for name, (rows, queries) in sets.items()
            for m in [measure(catalogue(rows, len(rows)), queries, ranker)]
        ),
    )
    rows = [row for tools, _ in sets.values() for row in tools]
    queries = [row for _, asked in sets.values() for row in asked]
    table(
        "Tools | Mean ms | 99th percentile ms | Seconds to index",
        (
            (f"{size:,}", f"{m['mean']:.2f}", f"{m['p99']:.2f}", f"{m['index']:.2f}")
            for size in (500, 10_000)
            for m in [measure(catalogue(rows, size), queries, None)]
        ),
    )
    savings = []
    for format, size in itertools.product(FORMATS, (30, 500)):
        tools = catalogue(rows, size)
        plain, _ = first_request(format, tools)
        sent, shown = first_request(format, [ToolSearch(tools, mode="local")])
        savings.append((format, *(f"{n:,}" for n in (size, plain, sent, plain - sent, shown))))
    table("Format | Tools | Without search | With search | Saved | Not deferred", savings)


if __name__ == "__main__":
    main()
