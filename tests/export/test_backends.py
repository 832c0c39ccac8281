"""Opt-in tests against a real Tempo, Jaeger and Prometheus. See docs/development.md.

Each backend needs `AGENT_OTEL_TEST_<NAME>_URL`, its query API. Telemetry goes over HTTP to
`AGENT_OTEL_TEST_<NAME>_OTLP_URL`, by default the Collector of `collector/compose.yaml`.
"""

import json
import math
import os
import re
import time
import uuid
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest

from tests.export import traffic
from tests.export.servers import HTTP, ROOT, eventually, pointing_at, python

QUERIES = (ROOT / "docs/queries.md").read_text(encoding="utf-8")
TRACEQL = dict(re.findall(r"^### ([^\n]+)\n[^#]*?```traceql\n(.+?)\n```", QUERIES, re.M | re.S))
TAGS = dict(re.findall(r"^\| (.+?) \| `(.+)` \|$", QUERIES, re.M))
DASHBOARD = json.loads((ROOT / "collector/grafana/agents.json").read_bytes())
PROMQL = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
    if "expr" in target
}

SPANS_FOUND = {
    "Costly runs": ["invoke_agent paid"] * 20,
    "Runs that failed": ["invoke_agent billing"] + ["invoke_agent paid"] * 4,
    "Runs that failed over": ["invoke_agent support"],
    "The provider at fault": ["chat gpt-5.4"] + ["chat priced"] * 4,
    "Runs with a low score": ["invoke_agent paid"] * 5,
    "Calls that broke the cache": ["chat claude-sonnet-4-6", "chat unpriced"],
    "Model calls that were retried": ["chat scripted"],
    "A parent's sub-agents": ["invoke_agent auditor"],
    "The sub-agents of one run": ["invoke_agent auditor"],
    "Searches that found a deferred tool": ["tool_search"],
    "Deferred tools that were called": ["execute_tool issue_refund"],
    "One conversation or tenant": ["invoke_agent billing"],
    "Text in a prompt": ["invoke_agent auditor", "invoke_agent support"],
}
SLOW, SLOWEST = "What is slow in the runs that refund", "The slowest tool"
MODEL = "gen_ai.request.model"
# What each query sums, by what, and the figure that `traffic.run_mixed` must give.
SUMS = {
    "Cost by agent": ("agent_otel.cost.total_usd", "gen_ai.agent.name", {"paid": 20}),
    "Cost by model": ("agent_otel.cost.usd", MODEL, {"priced": 20}),
    "Input tokens by model": ("gen_ai.usage.input_tokens", MODEL, {"unpriced": 900}),
    "Cached tokens by model": ("gen_ai.usage.cache_read.input_tokens", MODEL, {"priced": 5e6}),
}
SERIES = {"Repeated calls by tool": {"poll": 2}, "Mean of each score": {"passed": 0.75}}


def feed(name, folders):
    """Send the demo, a run in trouble and mixed traffic, under a service name of their own."""
    if not (url := os.environ.get(f"AGENT_OTEL_TEST_{name}_URL")):
        pytest.skip(f"AGENT_OTEL_TEST_{name}_URL is not set")
    otlp = os.environ.get(f"AGENT_OTEL_TEST_{name}_OTLP_URL", "http://127.0.0.1:4318")
    service, start = f"test-{uuid.uuid4().hex}", int(time.time())
    env = pointing_at(otlp, HTTP) | {"OTEL_SERVICE_NAME": service}
    folder = folders.mktemp(name)
    demo, trouble = traffic.demo(env, folder), traffic.trouble(env, folder)
    mixed = traffic.mixed(env, folder)
    [root] = [span for span in demo.values() if not span["parent"]]

    def get(path, **params):
        response = httpx.get(url.rstrip("/") + path, params=params, timeout=30, trust_env=False)
        return {} if response.status_code == 404 else response.raise_for_status().json()

    def fill(query):
        query = query.replace("RUN_ID", root["attributes"]["agent_otel.invocation.id"])
        return query.replace("agent-otel-demo", service).replace("$service", service)

    runs = {"demo": demo, "trouble": trouble}
    return SimpleNamespace(
        get=get,
        fill=fill,
        runs=runs,
        sent=demo | trouble | mixed,
        service=service,
        start=start,
        url=url,
        folder=folder,
    )


def trace_id(spans):
    [only] = {span["trace"] for span in spans.values()}
    return only


def seconds(span):
    return (span["times"][1] - span["times"][0]) / 1e9


def of_kind(spans, *operations):
    return [s for s in spans.values() if s["attributes"].get("gen_ai.operation.name") in operations]


@pytest.fixture(scope="module")
def tempo(tmp_path_factory):
    backend = feed("TEMPO", tmp_path_factory)

    def search(query):
        window = {"start": backend.start - 60, "end": int(time.time()) + 1}
        found = backend.get("/api/search", q=backend.fill(query), limit=1000, spss=100, **window)
        spans = (s for t in found.get("traces", []) for g in t["spanSets"] for s in g["spans"])
        ids = {span["spanID"].zfill(16) for span in spans}
        return sorted(backend.sent[id]["name"] for id in ids & backend.sent.keys())

    def series(query):
        window = {"start": backend.start - 60, "end": int(time.time()) + 1}
        found = backend.get("/api/metrics/query", q=backend.fill(query), **window)
        return {
            each["labels"][0]["value"]["stringValue"]: each["value"]
            for each in found.get("series", [])
            if not math.isnan(float(each.get("value", "nan")))
        }

    backend.search, backend.series = search, series
    everything = '{ resource.service.name = "agent-otel-demo" }'
    eventually(lambda: len(search(everything)) == len(backend.sent), 120)
    return backend


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    backend = feed("JAEGER", tmp_path_factory)

    def read(spans):
        found = backend.get(f"/api/traces/{trace_id(spans)}").get("data")
        return found and len(found[0]["spans"]) == len(spans) and found[0]["spans"]

    backend.read = {name: eventually(lambda s=s: read(s)) for name, s in backend.runs.items()}
    return backend


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    return feed("PROMETHEUS", tmp_path_factory)


def test_every_documented_query_has_an_expected_result():
    assert len(TRACEQL) == QUERIES.count("```traceql")
    assert TRACEQL.keys() == {*SPANS_FOUND, *SUMS, *SERIES, SLOW, SLOWEST}
    assert len(TAGS) == 7


def test_the_dashboards_trace_panels_are_documented_queries():
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    queries = [
        t["query"].replace('=~ "$service"', '= "agent-otel-demo"') for t in targets if "query" in t
    ]
    assert queries == [TRACEQL[title] for title in SERIES]


@pytest.mark.parametrize("run", ["demo", "trouble"])
def test_tempo_gives_back_the_same_tree_and_attributes(tempo, run):
    sent = tempo.runs[run]
    assert traffic.from_json(tempo.get(f"/api/v2/traces/{trace_id(sent)}")["trace"]) == sent


def test_a_long_prompt_is_still_json_in_tempo(tempo):
    path = f"/api/v2/traces/{trace_id(tempo.runs['trouble'])}"
    [chat] = of_kind(traffic.from_json(tempo.get(path)["trace"]), "chat")
    [message] = json.loads(chat["attributes"]["gen_ai.input.messages"])
    assert re.fullmatch(r'a "long" 語 prompt .{1000,}\[truncated]', message["parts"][0]["content"])


@pytest.mark.parametrize("title", SPANS_FOUND)
def test_a_traceql_search_finds_its_spans(tempo, title):
    assert tempo.search(TRACEQL[title]) == SPANS_FOUND[title]


def test_traceql_finds_what_is_slow_in_a_refund(tempo):
    calls = of_kind(tempo.runs["demo"], "chat", "execute_tool")
    slow = [s["name"] for s in calls if seconds(s) >= 0.05 or s["name"].endswith("issue_refund")]
    assert len(slow) > 1
    assert tempo.search(TRACEQL[SLOW]) == sorted(slow)


def test_traceql_times_each_tool(tempo):
    tools = sorted(of_kind(tempo.sent, "execute_tool"), key=seconds)
    times = {span["attributes"]["gen_ai.tool.name"]: seconds(span) for span in tools}
    eventually(lambda: tempo.series(TRACEQL[SLOWEST]) == pytest.approx(times), 90)


@pytest.mark.parametrize("title", SUMS)
def test_traceql_sums_are_right_among_spans_that_lack_the_figure(tempo, title):
    figure, key, known = SUMS[title]
    sums = Counter()
    for attributes in (span["attributes"] for span in tempo.sent.values()):
        if figure in attributes:
            sums[attributes[key]] += attributes[figure]
    assert known.items() <= sums.items()
    eventually(lambda: tempo.series(TRACEQL[title]) == pytest.approx(sums), 90)


@pytest.mark.parametrize("title", SERIES)
def test_traceql_counts_repeats_and_averages_scores(tempo, title):
    query = TRACEQL[title].replace('name = "agent-otel-demo"', 'name =~ "$service"')
    for each in (TRACEQL[title], query):
        eventually(lambda each=each: tempo.series(each) == pytest.approx(SERIES[title]), 90)


@pytest.mark.parametrize("run", ["demo", "trouble"])
def test_jaeger_gives_back_the_same_tree_and_attributes(jaeger, run):
    for span in jaeger.read[run]:
        sent = jaeger.sent[span["spanID"]]
        tags = {tag["key"]: tag["value"] for tag in span["tags"]}
        parent = "".join(reference["spanID"] for reference in span["references"])
        assert (span["operationName"], parent) == (sent["name"], sent["parent"])
        assert tags.get("error", False) == (sent["status"][0] == 2)
        assert len(span["logs"]) == len(sent["events"])
        for name, value in sent["attributes"].items():
            # Jaeger has no arrays, and holds one as its JSON.
            assert (json.loads(tags[name]) if isinstance(value, list) else tags[name]) == value


@pytest.mark.parametrize("title", TAGS)
def test_a_jaeger_tag_search_finds_its_trace(jaeger, title):
    tags = dict(pair.split("=") for pair in jaeger.fill(TAGS[title]).split())
    found = jaeger.get("/api/traces", service=jaeger.service, tags=json.dumps(tags))["data"]
    run = "trouble" if title in ("Runs that failed", "One conversation") else "demo"
    ids = [trace["traceID"].zfill(32) for trace in found]
    assert trace_id(jaeger.runs[run]) in ids
    assert len(ids) == (5 if title == "Runs that failed" else 1)


@pytest.mark.parametrize("name", ["tempo", "jaeger"])
def test_the_commands_read_what_a_backend_holds(request, name):
    backend = request.getfixturevalue(name)

    def cli(*arguments):
        done = python("-m", "agent_otel.cli", *arguments, "--json", env={"no_proxy": "*"})
        return json.loads(done.stdout)

    [saved] = cli("show", backend.folder / "demo.json")["runs"]
    [fetched] = cli("show", saved["trace_id"], "--from", backend.url)["runs"]
    times = {key: pytest.approx(saved[key], abs=1e-4) for key in ("started", "seconds")}
    assert fetched == saved | times
    found = cli("runs", "--from", backend.url, "--service", backend.service, "--by", "agent")
    counts = {group["value"]: (group["count"], group["errors"]) for group in found["groups"]}
    assert counts == {"paid": (28, 4), "looping": (1, 0), "support": (1, 0), "billing": (1, 1)}


@pytest.mark.parametrize("panel", PROMQL)
def test_a_dashboard_query_returns_data(prometheus, panel):
    query = prometheus.fill(PROMQL[panel]).replace("$__rate_interval", "4m")
    series = eventually(lambda: prometheus.get("/api/v1/query", query=query)["data"]["result"])
    values = [float(each["value"][1]) for each in series]
    assert any(values) or "breaker" in panel
    legend = re.search(r"sum by \((?:le, )?(\w+)", query)[1]
    assert all(each["metric"][legend] for each in series)
