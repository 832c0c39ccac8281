import asyncio

from agent_otel import Agent, Failover, ProviderError, ToolResult
from agent_otel.testing import ScriptedModel

QUICK = Failover(backoff=0)


def scripted(*script, name="support", **options):
    return Agent(ScriptedModel(script, model="m"), name=name, **options)


def overloaded(**facts):
    return ProviderError("Overloaded", **{"status": 529, **facts})


async def hang(request=None):
    await asyncio.Event().wait()


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def kinds(events):
    return [type(event).__name__ for event in events]


def of(events, kind):
    return [event for event in events if isinstance(event, kind)]


def results(messages):
    return [part for message in messages for part in message.parts if type(part) is ToolResult]
