"""Today's models, and the ways that an agent can use one."""

import dataclasses
import datetime as dt
import uuid
from typing import Annotated, Literal

import pydantic

from agent_otel import (
    Agent,
    AgentError,
    Attachment,
    ProviderTool,
    Settings,
    Tool,
    ToolError,
    ToolSearch,
)
from agent_otel.providers import AzureOpenAI
from agent_otel.testing import FakeProvider, call, reasoning, search

# Every request gets a new token, as if the last had expired.
VERTEX = {"project": "p", "location": "global", "api_key": lambda: uuid.uuid4().hex}
ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc123"


@dataclasses.dataclass
class Target:
    format: str
    name: str
    options: dict = dataclasses.field(default_factory=dict)
    place: str = ""

    def __str__(self):
        return f"{self.place or self.options.get('provider') or self.format}:{self.name}"

    @property
    def family(self):
        return self.options.get("family", self.name)

    def model(self, fake):
        if self.place == "azure":
            wiring = {"base_url": "http://fake.invalid", "http_client": fake.http_client}
            return AzureOpenAI(self.name, api_key=uuid.uuid4().hex, **wiring, **self.options)
        return fake.model(self.name, **self.options)


def targets(format, names, place="", **options):
    return [Target(format, name, options, place) for name in names.split()]


TARGETS = [
    *targets("openai", "gpt-4.1 o3 gpt-5-mini gpt-5.1 gpt-5.4 gpt-5.4-nano gpt-5.4-pro gpt-5.5"),
    *targets("openai", "gpt-5.6-sol gpt-6-astra gpt-6-luna gpt-6.1-sol gpt-6.3-astra"),
    *targets("openai", "prod", "azure", family="gpt-5.5", tool_search=True),
    *targets("chat", "gpt-4.1 o3 gpt-5.4 gpt-5.5 gpt-6-sol", provider="openai"),
    *targets("chat", "deepseek-v4-flash", provider="deepseek"),
    *targets("chat", "mistral-large-latest mistral-medium-latest", provider="mistral"),
    *targets("chat", "openai/gpt-oss-120b llama-3.3-70b-versatile", provider="groq"),
    *targets("chat", "grok-4.7", provider="xai"),
    *targets("chat", "anthropic/claude-sonnet-4.6", provider="openrouter"),
    *targets("anthropic", "claude-sonnet-4-20250514 claude-haiku-4-5 claude-opus-4-5"),
    *targets("anthropic", "claude-sonnet-4-6 claude-opus-4-7 claude-opus-5 claude-fable-5-1"),
    *targets("anthropic", "claude-haiku-5-5 claude-sonnet-5-5 claude-opus-5-6"),
    *targets("gemini", "gemini-2.5-flash gemini-2.5-pro gemini-3-flash-preview gemini-3.8-flash"),
    *targets("gemini", "gemini-3.1-pro-preview gemini-4-argon gemma-4-31b-it"),
    *targets("gemini", "gemini-3-flash-preview", "vertex", **VERTEX),
    *targets("anthropic", "claude-sonnet-4-5@20250929 claude-opus-5-5", "vertex", **VERTEX),
    *targets("bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
    *targets("bedrock", "us.anthropic.claude-sonnet-4-6 global.anthropic.claude-opus-5-5"),
    *targets("bedrock", "global.anthropic.claude-fable-5-1 us.amazon.nova-2-lite-v1:0"),
    *targets("bedrock", "us.meta.llama4-maverick-17b-instruct-v1:0"),
    *targets("bedrock", "global.openai.gpt-6-astra us.xai.grok-4.6"),
    *targets("bedrock", ARN, family="claude-opus-5-5"),
]

PNG = Attachment("image/png", b"\x89PNG\r\n\x1a\n" + bytes(16))
JPEG_AS_PNG = Attachment("image/png", b"\xff\xd8\xff\xe0\x00\x10JFIF\x00" + bytes(16))
SVG = Attachment("image/svg+xml", b'<svg xmlns="http://www.w3.org/2000/svg"/>')
PDF = Attachment("application/pdf", b"%PDF-1.4", name="terms.pdf")


CSV = Attachment("text/csv", b"sku,count\nA,1\n", name="stock.csv")
WEB_SEARCH = ProviderTool(**ProviderTool.web_search().definitions, chat={}, bedrock={})


class Line(pydantic.BaseModel):
    sku: Annotated[str, pydantic.Field(pattern="^[A-Z]+$", max_length=8)]
    count: Annotated[int, pydantic.Field(gt=0)] = 1


class Order(pydantic.BaseModel):
    state: Literal["open", "paid"] = "open"
    lines: Annotated[list[Line], pydantic.Field(max_length=9)] = []
    due: dt.date | None = None


class Tree(pydantic.BaseModel):
    branches: list[Tree] = []


class Loose(pydantic.BaseModel):
    counts: dict[str, int] = {}
    point: tuple[int, str] = (0, "")
    tags: set[str] = set()
    rest: list = []


Wide = dataclasses.make_dataclass("Wide", [(f"f{n}", str | None, None) for n in range(25)])


def refund(order: Order | None = None, notes: Loose | None = None) -> str:
    """Refund an order."""
    return "Refunded."


def lookup() -> str:
    """Look something up."""
    raise ToolError("Nothing there.")


def returning(value):
    return Tool("refund", "Refund an order.", {"type": "object"}, lambda: value)


FOREIGN_SCHEMA = {
    "type": "object",
    "properties": {
        "page[size]": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
        "$top": {"type": "array"},
    },
    "anyOf": [{"required": ["page[size]"]}, {"required": ["$top"]}],
}


@dataclasses.dataclass
class Use:
    """An agent's keywords, and what the model does before it answers."""

    agent: dict = dataclasses.field(default_factory=dict)
    steps: tuple = ()
    prompt: object = "Go"
    streamed: bool = False


def with_tool(tool=refund, streamed=False, **agent):
    step = [reasoning("Let me see."), "Looking.", call("refund")]
    return Use({"tools": [tool], **agent}, (step,), streamed=streamed)


def searching(mode, others=0, **agent):
    deferred = [Tool(f"other_{n}", "Another.", FOREIGN_SCHEMA, dict) for n in range(others)]
    tools = [lookup, ToolSearch([refund, *deferred], mode=mode)]
    return Use({"tools": tools, **agent}, (search("refund", ["refund"]), call("refund")))


def uses():
    yield "text", Use()
    yield "tools", with_tool()
    yield "stream", with_tool(streamed=True)
    yield "failed tool", Use({"tools": [lookup]}, ([call("lookup"), call("lookup")],))
    yield "foreign schema", Use({"tools": [Tool("find", "Find.", FOREIGN_SCHEMA, dict)]})
    yield "provider tool", Use({"tools": [WEB_SEARCH]})
    yield "last step", with_tool(max_steps=2)
    yield "temperature", Use({"settings": Settings(temperature=0, max_tokens=500)})
    yield "temperature, tools", with_tool(settings=Settings(temperature=0))
    yield "caching", Use({"settings": Settings(prompt_caching=True)}, prompt="word " * 5000)
    yield "no caching", with_tool(settings=Settings(prompt_caching=False))
    for choice in ("required", "refund"):
        yield f"choice {choice}", with_tool(tool_choice=choice)
    thinking = Settings(reasoning_effort="high")
    yield "choice, effort", with_tool(tool_choice="refund", settings=thinking)
    yield "choice, output", with_tool(tool_choice="refund", output_type=Order)
    for effort in EFFORTS:
        yield (
            f"effort {effort}",
            Use({"settings": Settings(temperature=0.2, reasoning_effort=effort)}),
        )
    yield "effort, tools", with_tool(settings=thinking)
    for kind in (Order, Tree, Loose, Wide):
        yield f"output {kind.__name__}", Use({"output_type": kind})
    yield "output, tools", with_tool(output_type=Order)
    for mode in ("auto", "local"):
        yield f"search {mode}", searching(mode)
        yield f"search {mode}, many tools", searching(mode, others=12)
    for name, attachment in ATTACHMENTS.items():
        yield f"prompt with {name}", Use(prompt=["Look.", attachment])
        yield f"result with {name}", with_tool(returning(attachment))
    yield "result with SVG", with_tool(returning(SVG))


EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")
ATTACHMENTS = {"PNG": PNG, "JPEG as PNG": JPEG_AS_PNG, "PDF": PDF, "CSV": CSV}
USES = dict(uses())


@dataclasses.dataclass
class Run:
    requests: list
    failures: list


async def play(target, use):
    """Two turns of a conversation."""
    script = [*use.steps, "{}", "{}"]
    fake, requests = FakeProvider(target.format, script, serves=target.family), []

    async def keep(request):
        requests.append(request)

    fake.http_client.event_hooks["request"].append(keep)
    try:
        agent = Agent(
            target.model(fake), name="a", instructions="Be brief.", retries=0, **use.agent
        )
        result = await (streamed(agent, use.prompt) if use.streamed else agent.run(use.prompt))
        if "tool_choice" not in use.agent:
            await agent.run("And then?", history=result.messages)
    except AgentError as error:
        return Run(requests, fake.refusals or [repr(error)])
    return Run(requests, fake.refusals)


async def streamed(agent, prompt):
    async with agent.stream(prompt) as events:
        async for _ in events:
            pass
    return events.result
