import asyncio

import pytest


async def _streamed(agent, *args, **options):
    async with agent.stream(*args, **options) as events:
        async for _ in events:
            pass
    return events.result


def _streamed_sync(agent, *args, **options):
    with agent.stream_sync(*args, **options) as events:
        list(events)
    return events.result


INTERFACES = {
    "run": lambda agent, *args, **options: asyncio.run(agent.run(*args, **options)),
    "run_sync": lambda agent, *args, **options: agent.run_sync(*args, **options),
    "stream": lambda agent, *args, **options: asyncio.run(_streamed(agent, *args, **options)),
    "stream_sync": _streamed_sync,
}


@pytest.fixture(params=INTERFACES)
def run(request):
    """Runs an agent to its end, through each of the four interfaces in turn."""
    return INTERFACES[request.param]
