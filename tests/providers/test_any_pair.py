"""A conversation moves between any two formats, back and forth, and no strict fake refuses it.

AGENT_OTEL_TEST_SEEDS sets how many conversations each pair has.
"""

import itertools
import json
import os
import random
import re

import pytest

from agent_otel import (
    Agent,
    Attachment,
    Failover,
    ProviderError,
    Settings,
    ToolCall,
    ToolError,
    ToolSearch,
    dump_messages,
    load_messages,
    tool,
)
from agent_otel.testing import FakeProvider, call, reasoning, reply, search

SEEDS = int(os.environ.get("AGENT_OTEL_TEST_SEEDS", "4"))

# Each format's models, as a name and keywords. They differ in what they refuse.
MODELS = {
    "openai": [("gpt-5.4", {}), ("gpt-5.4", {"tool_search": False})],
    "anthropic": [("claude-sonnet-4-6", {}), ("claude-sonnet-4-5", {}), ("claude-fable-5-1", {})],
    "gemini": [("gemini-3-flash-preview", {})],
    "bedrock": [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", {}),
        ("us.amazon.nova-2-lite-v1:0", {}),
    ],
    "chat": [
        ("anthropic/claude-sonnet-4.6", {"provider": "openrouter"}),
        ("gpt-4.1", {}),
        ("mistral-large-latest", {"provider": "mistral"}),
        ("deepseek-reasoner", {"provider": "deepseek"}),
    ],
}
# Ids that a format's own servers may give, and that some other format refuses.
ODD_IDS = {
    "openai": ["call_0", "call_1", "c" * 64, "fc|odd/id"],
    "chat": ["call_0", "call_1", "functions.lookup:0", "ид 1"],
    "anthropic": ["call_0", "toolu_" + "x" * 70],
    "gemini": ["call_0", "hq1dul8c", "a b+c=" * 20],
    "bedrock": ["call_0", "functions.lookup:0", "t" * 64],
}
PNG = Attachment("image/png", b"\x89PNG\r\n\x1a\n")
PDF = Attachment("application/pdf", b"%PDF-1.4", name="report.v2  (final).pdf")
TEXTS = ["Checking.", "Größe: 世界 🙂", "Line\u2028break\n", "  padded  "]
OUTCOMES = ["done", "", " \n", None, {"rows": [1, 2]}, PNG, PDF, ToolError("No."), ToolError("")]
DEFERRED = ["refund", "resend", "upgrade"]
SIGNATURE = re.compile(r'"([A-Za-z0-9+/]{64})"')

PAIRS = list(itertools.product(MODELS, repeat=2))
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


async def run(agent, prompt, history, streamed):
    if not streamed:
        return await agent.run(prompt, history=history)
    async with agent.stream(prompt, history=history) as events:
        async for _ in events:
            pass
    return events.result


class Conversation:
    """Plays the user, the tools and both providers, all from one seed."""

    def __init__(self, formats, seed):
        self.random = rng = random.Random(f"{formats} {seed}")
        self.tickets = itertools.count()
        self.asked, self.ran = [], []
        self.tools = {name: self.make_tool(name) for name in ["lookup", *DEFERRED]}
        self.fakes, self.models = [], []
        for format in formats:
            name, options = rng.choice(MODELS[format])
            fake = FakeProvider(format, lambda body, f=format, n=name: self.answer(f, n, body))
            self.fakes.append(fake)
            self.models.append(fake.model(name, **options))

    def make_tool(self, name):
        async def handler(ticket: int):
            self.ran.append(ticket)
            outcome = OUTCOMES[ticket % len(OUTCOMES)]
            if isinstance(outcome, ToolError):
                raise outcome
            return outcome

        return tool(handler, name=name, description=f"The {name} tool.")

    def agent(self):
        """A new release of the application, which may have dropped tools."""
        rng = self.random
        self.deferred = rng.choice([DEFERRED, DEFERRED, DEFERRED, DEFERRED[1:], []])
        self.loaded = rng.choice([["lookup"], ["lookup"], []])
        self.steps_left, self.just_failed = rng.randint(0, 4), False
        tools = [self.tools[name] for name in self.loaded]
        if self.deferred:
            hidden = [self.tools[name] for name in self.deferred]
            mode = rng.choice(["auto", "auto", "auto", "local"])
            tools.append(ToolSearch(hidden, rng.choice(["regex", "bm25"]), mode=mode))
        return Agent(
            rng.sample(self.models, 2),
            name="support",
            instructions=rng.choice([None, "Be brief."]),
            tools=tools,
            max_steps=rng.choice([self.steps_left + 2, 10]),
            retries=0,
            failover=Failover(restart_streams=True, failure_threshold=1000),
            settings=Settings(
                reasoning_effort=rng.choice([None, "low"]), prompt_caching=rng.random() < 0.3
            ),
        )

    def prompt(self):
        return self.random.choice(["Help me.", ["See these.", PNG, PDF], [PNG], [PDF]])

    def answer(self, format, name, body):
        rng = self.random
        failed, self.just_failed = self.just_failed, False  # One model a step must answer.
        if not failed and rng.random() < 0.3:
            self.just_failed = True
            return [*rng.choice([[], ["Half an"]]), ProviderError("Overloaded", status=503)]
        parts = rng.choice([[], [reasoning("Let me see.")], [reasoning("")]])
        if not self.steps_left or not (self.loaded or self.deferred):
            ending = rng.random()
            if ending < 0.1:
                return reply(parts, finish_reason=rng.choice(["length", "content_filter"]))
            if ending < 0.2:
                return reply(parts, self.call(format, name, runs=False), finish_reason="length")
            return [*parts, rng.choice(TEXTS)]
        self.steps_left -= 1
        parts += rng.choice([[], [], [rng.choice(TEXTS)], ["\n\n"]])
        if format == "anthropic" and rng.random() < 0.15:
            self.just_failed = failed
            return reply(parts, finish_reason="pause")
        if self.deferred and rng.random() < 0.5:
            found = rng.sample(self.deferred, rng.randint(0, 2))
            parts.append(search(" ".join(found) or "nothing", found))
        return parts + [self.call(format, name) for _ in range(rng.randint(1, 3))]

    def call(self, format, model, runs=True):
        rng, ticket = self.random, next(self.tickets)
        odd = rng.random() < 0.4 and "mistral" not in model
        call_id = rng.choice(ODD_IDS[format]) if odd else ""
        name = rng.choice(self.loaded + self.deferred + ["invented"])
        if format in ("openai", "chat") and rng.random() < 0.15:
            return ToolCall(call_id, name, malformed=rng.choice(['{"ticket": ', "[1]", "nope"]))
        if name != "invented" and runs:
            self.asked.append(ticket)
        return ToolCall(call_id, name, {"ticket": ticket})


@both_ways
@pytest.mark.parametrize(("first", "second"), PAIRS)
async def test_generated_histories_are_never_refused(first, second, streamed):
    """Nor is any call lost or run twice on the way."""
    for seed in range(SEEDS):
        conversation = Conversation((first, second), f"{seed} {streamed}")
        history = []
        for _ in range(4):
            try:
                result = await run(conversation.agent(), conversation.prompt(), history, streamed)
            except ProviderError as error:
                pytest.fail(f"Seed {seed}: {error}")
            history = result.messages
            if conversation.random.random() < 0.5:
                history = load_messages(dump_messages(history))
        assert [fake.refusals for fake in conversation.fakes] == [[], []], f"Seed {seed}"
        assert sorted(conversation.ran) == conversation.asked, f"Seed {seed}"


@both_ways
@pytest.mark.parametrize("other", MODELS)
async def test_each_return_to_claude_rebuilds_the_prefix_that_its_thinking_is_bound_to(
    other, streamed
):
    """Through a gateway, where stale thinking is refused and not dropped."""
    for seed in range(SEEDS):
        conversation = Conversation(("anthropic", other), f"prefix {seed} {streamed}")
        fake = conversation.fakes[0]
        conversation.models[0] = fake.model("claude-fable-5-1", base_url="http://gateway.invalid")
        if other == "anthropic":
            conversation.models[1] = conversation.fakes[1].model()
        agent, history = conversation.agent(), []
        for _ in range(3):
            conversation.steps_left = agent.max_steps // 3
            result = await run(agent, conversation.prompt(), history, streamed)
            history = load_messages(dump_messages(result.messages))
        assert fake.refusals == [], f"Seed {seed}"


@both_ways
@pytest.mark.parametrize(("first", "second"), PAIRS)
async def test_a_provider_gets_its_own_opaque_items_back_and_no_other_sees_them(
    first, second, streamed
):
    """The run fails over and then back, and a stored history starts a second run."""
    down = ProviderError("Overloaded", status=503)
    found = [reasoning("Ours."), search("refund", ["refund"]), call("refund", ticket=0)]
    a = FakeProvider(first, [found, down, [reasoning("Again."), "Done."], "Bye."])
    b = FakeProvider(second, [[reasoning("Theirs."), call("refund", ticket=9)], down])
    conversation = Conversation((), 0)
    agent = Agent(
        [fake.model(MODELS[fake.format][0][0], **MODELS[fake.format][0][1]) for fake in (a, b)],
        name="support",
        tools=[ToolSearch([conversation.tools["refund"]], mode="auto")],
    )

    result = await run(agent, "Refund it.", [], streamed)
    await run(agent, "Thanks.", load_messages(dump_messages(result.messages)), streamed)

    *early, theirs, last = [m for m in result.messages if m.role == "assistant"]
    own = set(SIGNATURE.findall(dump_messages(early)))
    foreign = set(SIGNATURE.findall(dump_messages([theirs])))
    later = set(SIGNATURE.findall(dump_messages([last])))
    assert own and foreign
    assert set(SIGNATURE.findall(json.dumps(a.requests[-2]))) == own
    assert set(SIGNATURE.findall(json.dumps(a.requests[-1]))) == own | later
    assert set(SIGNATURE.findall(json.dumps(b.requests))) == foreign
    assert conversation.ran == [0, 9]
    assert a.refusals == b.refusals == []
