"""Each assertion passes on what happened, and fails, with the trace, on what did not."""

import asyncio
import itertools

import pytest
from opentelemetry import trace

from agent_otel import Agent, ConfigurationError, Price, ProviderError, RunContext, Usage
from agent_otel.telemetry.trace_files import to_otlp_json
from agent_otel.testing import ScriptedModel, Traces, call, reply

tracer = trace.get_tracer(__name__)

TREE = """\
invoke_agent support
  step
    chat a ERROR
    chat b
    execute_tool lookup
      query
    execute_tool audit
      invoke_agent auditor
        step
          chat c
  step
    chat b
    execute_tool refund
  step
    chat b"""


async def lookup(email: str) -> str:
    with tracer.start_as_current_span("query"):
        return email


async def refund(order: int, reason: str) -> str:
    return "refunded"


def priced(name, *entries):
    script = [reply(entry, usage=Usage(100, 10)) for entry in entries]
    return ScriptedModel(script, model=name, price=Price(10, 100))


@pytest.fixture
async def ran(traces):
    auditor = Agent(priced("c", "Fine."), name="auditor")

    async def audit() -> str:
        return (await auditor.run("Check")).text

    chain = [
        ScriptedModel([ProviderError(status=529)], model="a", provider="acme"),
        priced(
            "b",
            [call("lookup", email="a@example.com"), call("audit")],
            call("refund", order=41, reason="late"),
            "Done.",
        ),
    ]
    await Agent(chain, name="support", tools=[lookup, audit, refund]).run("Refund order 41")
    return traces


def test_tree_gives_what_assert_tree_takes(ran):
    assert ran.tree() == TREE
    ran.assert_tree(TREE)


@pytest.mark.parametrize(
    "pattern",
    [
        "...",
        "invoke_agent *\n  ...",
        TREE.replace("chat b", "chat *").replace("chat a ERROR", "* ERROR"),
        TREE.replace("\n", "  \r\n\n"),
        """
        invoke_agent support
          step
            ...
            execute_tool audit
              ...
            execute_tool lookup
              query
          ...
          step
            chat b
            ...
        """,
    ],
)
def test_patterns_that_fit(ran, pattern):
    ran.assert_tree(pattern)


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "invoke_agent support",
        TREE + "\n  step",
        TREE.replace("chat a ERROR", "chat a"),
        TREE.replace("chat a ERROR", "chat *"),
        TREE.replace("query", "query ERROR"),
        TREE.replace("      query\n", ""),
        TREE.replace("chat a ERROR\n    chat b", "chat b\n    chat a ERROR"),
        TREE.replace("chat b\n    execute_tool refund", "execute_tool refund\n    chat b"),
        TREE.replace("    execute_tool refund\n", "") + "\n    execute_tool refund",
        "invoke_agent support\n  ...\n  step\n    ...\n    execute_tool refund",
    ],
)
def test_patterns_that_do_not_fit(ran, pattern):
    with pytest.raises(AssertionError) as caught:
        ran.assert_tree(pattern)
    assert str(caught.value).endswith(TREE)


def test_a_failure_shows_only_the_lines_that_differ(ran):
    with pytest.raises(AssertionError) as caught:
        ran.assert_tree(TREE.replace("chat b", "chat *").replace("refund", "resend"))
    changed = [line for line in str(caught.value).splitlines() if line[:2] in ("+ ", "- ")]
    assert changed == ["-    execute_tool resend", "+    execute_tool refund"]


@pytest.mark.parametrize("pattern", ["a\n   b", "a\n    b", "...\n  b"])
def test_a_badly_indented_pattern_is_the_callers_mistake(traces, pattern):
    with pytest.raises(ConfigurationError, match="two spaces a level"):
        traces.assert_tree(pattern)


def test_tools_fit_in_any_order_even_when_wildcards_compete(traces):
    with RunContext.start("loop") as run, run.step():
        for name in ("a1", "a2", "b1"):
            with run.tool(name, {}):
                pass
    head = "invoke_agent loop\n  step"
    for order in itertools.permutations(["*", "a*", "a1"]):
        traces.assert_tree(head + "".join(f"\n    execute_tool {name}" for name in order))
    with pytest.raises(AssertionError):
        traces.assert_tree(head + "\n    execute_tool a*" * 3)


async def test_spans_that_overlap_fit_in_any_order_and_others_do_not(traces):
    async def work(name):
        with tracer.start_as_current_span(name):
            await asyncio.sleep(0)

    await asyncio.gather(work("a"), work("b"))
    await work("c")
    traces.assert_tree("b\na\nc")
    with pytest.raises(AssertionError):
        traces.assert_tree("a\nc\nb")


def test_odd_names_survive_the_round_trip(traces):
    for name in ["chat m[1m]?", "two\n  lines", "", "SELECT * FROM t", "not an ERROR"]:
        tracer.start_span(name).end()
    traces.assert_tree(traces.tree())
    assert traces.one("chat m[1m]?").name == "chat m[1m]?"


def test_spans_events_and_metrics_can_be_read(ran):
    assert len(ran.spans) == len(TREE.splitlines())
    assert [span.name for span in ran.all("chat *")] == [f"chat {name}" for name in "abcbb"]
    assert ran.one("query").parent.span_id == ran.one("execute_tool lookup").context.span_id
    assert ran.tool_calls("refund") == [{"order": 41, "reason": "late"}]
    assert ran.events[-1].result.text == "Done."
    [name] = [
        name for name in ran.metrics if name.startswith("gen_ai.client") and "duration" in name
    ]
    assert [point.count for point in ran.points(name, {"gen_ai.request.model": "b"})] == [3]
    assert ran.points("no.such.metric") == []


def test_true_claims_pass(ran):
    ran.assert_tool_called("refund", order=41)
    ran.assert_tool_not_called("resend")
    ran.assert_order("chat a", "lookup", "execute_tool refund", "chat b")
    ran.assert_failover()
    ran.assert_failover("acme:a", to="b")
    ran.assert_parent("invoke_agent auditor", "execute_tool audit")
    ran.assert_parent("invoke_agent auditor", "invoke_agent support")
    ran.assert_at_most(tokens=440, cost_usd=0.008, steps=4)


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        (lambda t: t.one("step"), "found 4"),
        (lambda t: t.one("nothing"), "found 0"),
        (lambda t: t.assert_tool_called("refund", order=42), "'order': 41"),
        (lambda t: t.assert_tool_called("refund", amount=None), "'order': 41"),
        (lambda t: t.assert_tool_called("resend"), "never called"),
        (lambda t: t.assert_tool_not_called("refund"), "'order': 41"),
        (lambda t: t.assert_order("refund", "lookup"), "'lookup' after 'refund'"),
        (lambda t: t.assert_order("refund", "refund"), "'refund' after 'refund'"),
        (lambda t: t.assert_failover("b", to="a"), "found a to b"),
        (lambda t: t.assert_failover("a", to="c"), "found a to b"),
        (lambda t: t.assert_parent("query", "execute_tool audit"), "'query' under"),
        (lambda t: t.assert_parent("nothing", "*"), "'nothing' under"),
        (lambda t: t.assert_at_most(tokens=439), "found 440"),
        (lambda t: t.assert_at_most(cost_usd=0.0079), "found 0.008"),
        (lambda t: t.assert_at_most(steps=3), "found 4"),
    ],
)
def test_false_claims_fail_with_the_trace(ran, claim, message):
    with pytest.raises(AssertionError, match=message) as caught:
        claim(ran)
    assert str(caught.value).endswith(TREE)


async def test_an_unknown_cost_is_under_no_ceiling(traces):
    await Agent(ScriptedModel(["ok"]), name="support").run("Go")
    with pytest.raises(AssertionError, match="unknown"):
        traces.assert_at_most(cost_usd=1000)


async def test_assert_parent_follows_a_link_across_a_queue(traces):
    queue = []

    async def enqueue(context: RunContext) -> None:
        queue.append(context.origin())

    await Agent(ScriptedModel([call("enqueue"), "ok"]), name="web", tools=[enqueue]).run("Go")
    await Agent(ScriptedModel(["ok"]), name="worker").run("Go", origin=queue[0])
    assert traces.one("invoke_agent worker").parent is None
    traces.assert_parent("invoke_agent worker", "execute_tool enqueue")


def test_assert_parent_ends_where_spans_link_to_each_other(traces):
    with tracer.start_as_current_span("batch") as batch, tracer.start_span("item") as item:
        batch.add_link(item.get_span_context())
    traces.assert_parent("item", "batch")
    with pytest.raises(AssertionError, match="'item' under 'request'"):
        traces.assert_parent("item", "request")


async def test_a_tool_that_the_agent_lacks_was_not_called(traces):
    await Agent(ScriptedModel([call("refund", order=41), "Done."]), name="support").run("Go")
    traces.assert_tool_not_called("refund")
    with pytest.raises(AssertionError, match="never called"):
        traces.assert_tool_called("refund", order=41)


def test_a_mismatch_among_a_thousand_like_siblings_is_an_ordinary_failure(traces):
    with RunContext.start("a") as run:
        for _ in range(1000):
            with run.tool("t"):
                pass
    with pytest.raises(AssertionError):
        traces.assert_tree("invoke_agent a" + "\n  execute_tool t" * 1001)


@pytest.mark.parametrize(
    "claim",
    [
        lambda t: t.assert_tool_not_called("refund"),
        lambda t: t.assert_at_most(tokens=1),
        lambda t: t.assert_no_findings(),
    ],
)
def test_nothing_passes_when_nothing_was_traced(traces, claim):
    tracer.start_span("GET /").end()
    with pytest.raises(AssertionError, match="No agent, model call or tool call was traced"):
        claim(traces)


def test_another_frameworks_live_spans_are_judged_too(traces):
    usage = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 10}
    with tracer.start_as_current_span("invoke_agent theirs"):
        tracer.start_span("chat m", attributes=usage).end()
        for _ in range(3):
            tool = {"openinference.span.kind": "TOOL", "tool.name": "refund"}
            tracer.start_span("SimpleTool", attributes=tool).end()
    traces.assert_tool_called("refund")
    traces.assert_order("chat m", "refund")
    traces.assert_at_most(tokens=110, steps=1)
    for claim, message in [
        (lambda: traces.assert_tool_not_called("refund"), "found 3"),
        (lambda: traces.assert_tool_called("refund", order=41), "arguments are not in the trace"),
        (lambda: traces.assert_at_most(tokens=109), "found 110"),
        (lambda: traces.assert_at_most(cost_usd=1), "unknown"),
        (lambda: traces.assert_no_findings("repeated_call"), "were not captured"),
        (lambda: traces.assert_no_findings(), "cannot rule out repeated_call, since"),
    ]:
        with pytest.raises(AssertionError, match=message):
            claim()


async def test_findings_about_tokens_are_not_ruled_out_without_token_counts(traces):
    await Agent(ScriptedModel([reply("ok", usage=Usage())]), name="support").run("Go")
    traces.assert_no_findings("repeated_call", "slow_wait", "step_limit")
    with pytest.raises(AssertionError, match="rule out cache_off, cache_break, large_result"):
        traces.assert_no_findings()


@pytest.mark.parametrize(
    "claim",
    [
        lambda t: t.assert_tool_not_called("refund"),
        lambda t: t.tool_calls("refund"),
        lambda t: t.assert_no_findings("slow_wait"),
        lambda t: t.assert_no_findings("repeated_call"),
    ],
)
def test_an_agents_span_alone_denies_nothing(traces, claim):
    tracer.start_span("invoke_agent theirs").end()
    with pytest.raises(AssertionError, match="of theirs was traced"):
        claim(traces)


def test_a_file_with_a_torn_line_shows_what_it_has_and_denies_nothing(ran, tmp_path):
    line = to_otlp_json(ran.spans)
    (tmp_path / "run.jsonl").write_bytes(line + line[:200])
    saved = Traces.from_file(tmp_path / "run.jsonl")
    saved.assert_tool_called("refund")
    with pytest.raises(AssertionError, match=r"line 2 of .* is cut short"):
        saved.assert_tool_not_called("resend")


def test_a_file_has_the_fixtures_assertions(ran, tmp_path):
    (tmp_path / "run.json").write_bytes(to_otlp_json(ran.spans))
    saved = Traces.from_file(tmp_path / "run.json")
    saved.assert_tree(TREE)
    saved.assert_tool_called("refund")
    saved.assert_tool_not_called("resend")
    saved.assert_order("chat a", "lookup", "refund")
    saved.assert_failover("acme:a", to="b")
    saved.assert_parent("invoke_agent auditor", "execute_tool audit")
    saved.assert_at_most(tokens=440, cost_usd=0.008, steps=4)
    saved.assert_no_findings()
    assert saved.one("chat c").attributes["gen_ai.usage.input_tokens"] == 100


@pytest.mark.parametrize(
    ("lost", "cause"), [("chat c", "missing"), ("invoke_agent support", "never")]
)
def test_a_file_that_lost_spans_denies_nothing(ran, tmp_path, lost, cause):
    (tmp_path / "run.json").write_bytes(to_otlp_json([s for s in ran.spans if s.name != lost]))
    with pytest.raises(AssertionError, match=cause):
        Traces.from_file(tmp_path / "run.json").assert_tool_not_called("resend")
    with pytest.raises(AssertionError, match=cause):
        Traces.from_file(tmp_path / "run.json").assert_no_findings()


async def test_findings_fail_a_test_unless_other_kinds_are_named(traces):
    script = [call("lookup", email="a@example.com")] * 3
    await Agent(ScriptedModel([*script, "Done."]), name="support", tools=[lookup]).run("Go")
    traces.assert_no_findings("cache_break", "step_limit")
    with pytest.raises(AssertionError, match="repeated_call at 'execute_tool lookup'"):
        traces.assert_no_findings()
    with pytest.raises(ConfigurationError, match="No finding is called 'repeats'"):
        traces.assert_no_findings("repeats")
