"""Problems that are planted in real runs are found, with their cause, and healthy runs have none.

The runs are seeded. AGENT_OTEL_TEST_FINDINGS=200 makes that many of each, for the documented rates.
"""

import itertools
import json
import os
import random

import attrs
import pytest

from agent_otel import (
    Agent,
    Compaction,
    Middleware,
    ProviderError,
    Settings,
    ToolSearch,
    Usage,
)
from agent_otel.sql import SQLStore
from agent_otel.testing import FakeProvider, ScriptedModel, call, capture, reply, search
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.findings import findings_of
from agent_otel.traces.sdk import from_sdk
from tests.cli.otlp import span, write

RUNS = int(os.environ.get("AGENT_OTEL_TEST_FINDINGS", "22"))
MODELS = [("openai", "gpt-5.4"), ("chat", "gpt-5.4-mini"), ("anthropic", "claude-sonnet-4-6")]
BUSY = ProviderError(status=429, headers={"retry-after": "0"})


def text(tokens):
    return "word " * int(tokens * 0.8)


def read_page(number: int, tokens: int) -> str:
    """Read a page."""
    return f"{number} {text(tokens)}"


def get_status(job: int) -> str:
    """Tell how far a job has come."""
    return "pending"


def issue_refund(order: int) -> str:
    """Refund an order."""
    return "refunded"


class Changing(Middleware):
    def __init__(self, change, first):
        self.change, self.first, self.steps = change, first, itertools.count()

    async def around_model(self, run, model, request, call_next):
        step = next(self.steps)
        return await call_next(self.change(request, step) if step >= self.first else request)


def with_the_time(request, step):
    return attrs.evolve(request, instructions=f"It is 10:{step:02}. {request.instructions}")


def with_tools_reordered(request, _):
    tools = attrs.evolve(request.tools, loaded=request.tools.loaded[::-1])
    return attrs.evolve(request, tools=tools)


def with_old_turns_dropped(request, _):
    return attrs.evolve(request, messages=request.messages[:1] + request.messages[3:])


class Scenario:
    """A healthy run of a random shape. Each `plant_` and `allow_` method changes one thing."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.format, self.name = pick.choice(MODELS)
        self.pages = itertools.count()
        self.steps = [self.reading(pick.randint(1, 3)) for _ in range(pick.randint(3, 7))]
        self.fake = {"prompt_cache": True}
        self.chain = lambda model: model
        self.edit = lambda spans: None
        self.options = {
            "instructions": text(pick.randint(3000, 9000)),
            "tools": [read_page, get_status, issue_refund],
            "max_steps": 30,
            "capture_content": pick.random() < 0.3,
        }

    def reading(self, count, least=20, most=600):
        sizes = [self.random.randint(least, most) for _ in range(count)]
        return [call("read_page", number=next(self.pages), tokens=size) for size in sizes]

    def insert(self, entry):
        self.steps.insert(self.random.randint(1, len(self.steps)), entry)

    def spans(self):
        fake = FakeProvider(self.format, [*self.steps, "Done."], **self.fake)
        agent = Agent(self.chain(fake.model(self.name)), name="support", **self.options)
        with capture() as traces:
            agent.run_sync("Go")
        spans = [from_sdk(span) for span in traces.spans]
        self.edit(spans)
        return spans

    def plant_cache_off(self):
        self.format, self.name = MODELS[2]
        self.options["settings"] = Settings(prompt_caching=False)

    def plant_cache_break_instructions(self):
        self.options["middleware"] = [Changing(with_the_time, self.random.randint(0, 3))]

    def plant_cache_break_tools(self):
        self.options["middleware"] = [Changing(with_tools_reordered, self.random.randint(1, 3))]

    def plant_cache_break_history(self):
        self.steps[1:1] = [self.reading(2, 800, 1500) for _ in range(2)]
        self.options["middleware"] = [Changing(with_old_turns_dropped, 4)]

    def plant_cache_break_model(self):
        self.steps[2:] = [ProviderError(status=529)]
        backup = FakeProvider("anthropic", ["Done."], prompt_cache=True).model("claude-sonnet-4-5")
        self.chain = lambda model: [model, backup]

    def plant_repeated_call(self):
        for _ in range(self.random.randint(3, 5)):
            self.insert(call("get_status", job=7))

    def plant_large_result(self):
        self.insert(self.reading(1, 20_000, 50_000) + self.reading(self.random.randint(0, 2)))

    def plant_slow_wait(self):
        self.insert(BUSY)
        self.edit = lambda spans: back_off(spans, self.random.uniform(5, 60))

    def plant_step_limit(self):
        self.options["max_steps"] = len(self.steps) + 1

    def plant_search_miss(self):
        self.options["tools"] = [read_page, ToolSearch([get_status, issue_refund], mode="local")]
        self.insert(search("zebra"))

    def plant_unfinished(self):
        self.edit = lambda spans: spans.__delitem__(
            slice(self.random.randint(2, len(spans) - 1), None)
        )

    def allow_nothing_special(self):
        pass

    def allow_one_call(self):
        self.steps = []

    def allow_a_short_prompt_that_changes(self):
        self.steps = [self.reading(1, 5, 50) for _ in self.steps]
        self.options |= {"instructions": text(300), "middleware": [Changing(with_the_time, 0)]}

    def allow_a_server_with_no_cache(self):
        script = [reply(s, usage=Usage(9000 + 500 * n, 20)) for n, s in enumerate(self.steps)]
        self.chain = lambda _: ScriptedModel([*script, reply("Done.", usage=Usage(13_000, 9))])

    def allow_an_expired_cache(self):
        self.edit = expire

    def allow_a_second_try(self):
        self.insert(call("get_status", job=7))
        self.insert([call("get_status", job=job) for job in (7, 8, 9)])

    def allow_a_quick_retry(self):
        self.insert(BUSY)
        self.edit = lambda spans: back_off(spans, 0.2)

    def allow_many_long_results(self):
        self.steps += [self.reading(2, 4000, 5500) for _ in range(4)]

    def allow_compaction(self):
        self.steps += [self.reading(2, 1500, 2500) for _ in range(4)]
        summarizer = ScriptedModel(["A summary."] * 9)
        self.options["compaction"] = Compaction(max_tokens=16_000, summarizer=summarizer)

    def allow_a_sub_agent(self):
        fake = FakeProvider(self.format, [self.reading(2), "Fine."], prompt_cache=True)
        helper = Agent(fake.model(self.name), name="helper", tools=[read_page], max_steps=5)
        self.options["tools"].append(helper.as_tool())
        self.insert(call("helper", prompt="Check"))


def delay(spans, moment, seconds):
    for each in spans:
        each.start += int(seconds * 1e9) * (each.start > moment)
        each.end += int(seconds * 1e9) * (each.end > moment)


def back_off(spans, seconds):
    [retry] = [span for span in spans if span.name == "retry"]
    retry.attributes["agent_otel.retry.wait_seconds"] = seconds
    delay(spans, retry.end, seconds)


def expire(spans):
    """A tool takes ten minutes, after which nothing is read from the cache."""
    before, after = [span for span in spans if span.name.startswith("chat")][-2:]
    after.attributes["gen_ai.usage.cache_read.input_tokens"] = 0
    delay(spans, before.end, 600)


def scenarios(prefix):
    changes = itertools.cycle(name for name in vars(Scenario) if name.startswith(prefix))
    for seed, change in zip(range(RUNS), changes, strict=False):
        scenario = Scenario(f"{prefix}{seed}")
        getattr(scenario, change)()
        yield change.removeprefix(prefix), scenario.spans()


def findings(spans):
    return [finding for run in read_runs(traces_of(spans)) for finding in findings_of(run)]


def as_another_frameworks(spans):
    for each in spans:
        each.attributes = {k: v for k, v in each.attributes.items() if k.startswith("gen_ai.")}
    return spans


def test_planted_problems_are_found_with_their_cause_and_nothing_else_is():
    wrong = []
    for problem, spans in scenarios("plant_"):
        found = findings(spans)
        assert all(finding.cost_usd or finding.seconds for finding in found)
        if (named := ["_".join(filter(None, [f.kind, f.cause])) for f in found]) != [problem]:
            wrong.append((problem, named))
    assert wrong == []


def test_healthy_runs_have_no_findings():
    alarms = [
        (shape, finding.message)
        for shape, spans in scenarios("allow_")
        for finding in findings(spans) + findings(as_another_frameworks(spans))
    ]
    assert alarms == []


LONG = text(6000)
UNCACHED = {"instructions": LONG, "settings": Settings(prompt_caching=False)}


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([{"instructions": LONG}] * 4, []),
        ([UNCACHED] * 2, []),
        ([UNCACHED] * 4, ["cache_off"] * 2),
        ([{"instructions": f"At {hour}. {LONG}"} for hour in (9, 10)], ["cache_break"]),
        ([UNCACHED | {"instructions": f"At {hour}. {LONG}"} for hour in (9, 10)], []),
        ([{"instructions": "At 9."}, {"instructions": "At 10.", "prompt": LONG}], []),
        ([{"name": name, "instructions": f"{name} {LONG}"} for name in ("sales", "billing")], []),
    ],
    ids=["cached", "two turns", "off", "changed", "nothing to lose", "was short", "other agent"],
)
def test_a_chat_of_one_call_a_run_is_judged_across_its_runs(turns, expected):
    fake = FakeProvider("anthropic", ["Yes."] * len(turns), prompt_cache=True)
    store = SQLStore("sqlite://")
    with capture() as traces:
        for turn in turns:
            options = {"name": "chat", "conversation_store": store, **turn}
            prompt = options.pop("prompt", "Well?")
            Agent(fake.model("claude-sonnet-4-6"), **options).run_sync(prompt, conversation_id="c")
    assert [finding.kind for finding in findings(map(from_sdk, traces.spans))] == expected


def foreign_run(*steps):
    """Each step is a model call's attributes, and is followed by the same tool call."""
    spans = [span(1, "invoke_agent support", ms=(0, 1000))]
    for n, attributes in enumerate(steps, 1):
        model = {"gen_ai.provider.name": "openai", "gen_ai.usage.output_tokens": 10, **attributes}
        tool = {"gen_ai.tool.call.arguments": json.dumps({"job": model.get("poll", n)})}
        tool = model.pop("tool", tool)
        spans.append(span(10 * n, "chat gpt-5.4", 1, (10 * n, 10 * n + 4), model))
        spans.append(span(10 * n + 1, "execute_tool look", 1, (10 * n + 5, 10 * n + 9), tool))
    return spans


def used(tokens, cached=None, **more):
    read = {} if cached is None else {"gen_ai.usage.cache_read.input_tokens": cached}
    return {"gen_ai.usage.input_tokens": tokens, **read, **more}


OPENAI = {"server.address": "api.openai.com"}
LOCAL = {"gen_ai.provider.name": "anthropic", "gen_ai.request.model": "qwen3"}
ADK_OFF = {"gcp.vertex.agent.tool_call_args": "{}", "gcp.vertex.agent.tool_response": "{}"}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([used(9000 + n, **OPENAI) for n in range(4)], []),
        ([used(9000 + n, **LOCAL) for n in range(4)], []),
        ([used(100, tool=ADK_OFF)] * 4, []),
        ([used(1000, tool={"output.value": "sent"}), used(41_010)], []),
        ([used(1000, tool={"output.value": "__REDACTED__"}), used(41_010)], ["large_result"]),
    ],
    ids=["silent library", "silent server", "no arguments", "short result", "hidden result"],
)
def test_what_another_framework_left_out_is_no_evidence(cli, tmp_path, steps, expected):
    [run] = cli("show", write(tmp_path, *foreign_run(*steps)), "--json")["runs"]
    assert [finding["kind"] for finding in run["findings"]] == expected


def told(instructions):
    return {"gen_ai.system_instructions": instructions}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([used(9000, 0), used(9100, 0), used(9200, 0)], [("cache_off", None, 0x14, 0.040725)]),
        ([used(9000), used(9100), used(9200)], []),
        ([used(9000), used(9100, 9000), used(9200)], [("cache_break", None, 0x1E, 0.02025)]),
        (
            [used(9000, 0, **told("At 9.")), used(9100, 0, **told("At 10."))],
            [("cache_break", "instructions", 0x14, 0.02025)],
        ),
        ([used(9000, 8000), used(12_000, 8000), used(15_000, 8000)], []),
        ([used(9000, 8000), used(3000, 0)], []),
        ([used(100, poll=1)] * 3, [("repeated_call", None, 0x1F, 0.0008)]),
        ([used(1000), used(41_010), used(41_100)], [("large_result", None, 0xB, 0.2)]),
    ],
    ids=["off", "silent", "lost", "cause", "fixed prefix", "summarised", "repeated", "large"],
)
def test_another_frameworks_findings_name_their_span_and_cost(cli, tmp_path, steps, expected):
    [run] = cli("show", write(tmp_path, *foreign_run(*steps)), "--json")["runs"]
    assert [
        (f["kind"], f["cause"], int(f["span_id"], 16), round(f["cost_usd"], 6))
        for f in run["findings"]
    ] == expected


def test_show_prints_a_finding_under_its_run(cli, tmp_path):
    shown = cli("show", write(tmp_path, *foreign_run(*[used(100, poll=1)] * 4)))
    assert shown.endswith(
        "support: ok, trace 0af7651916cd43dd8448eb211c80319c\n"
        "  repeated_call at execute_tool look (000000000000001f)\n"
        "    look was called 4 times with the same arguments, and the repeats took about $0.0012. "
        "Make its result say what to do next, or wait inside it if it polls.\n"
    )
