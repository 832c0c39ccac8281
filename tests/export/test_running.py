"""A run that lasts says what it is in."""

import asyncio
import json

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agent_otel import Agent
from agent_otel.telemetry import open_spans
from agent_otel.testing import ScriptedModel, call
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.sdk import from_sdk


async def test_each_innermost_span_gets_a_child_that_names_those_above(monkeypatch):
    provider, exported = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exported))
    seen = []

    async def stuck() -> str:
        monkeypatch.setattr(open_spans, "FIRST_REPORT_SECONDS", 0)
        async with asyncio.timeout(20):
            while not any(span.name == "running" for span in exported.get_finished_spans()):
                await asyncio.sleep(0.02)
        monkeypatch.undo()
        seen.extend(exported.get_finished_spans())
        return "done"

    helper = Agent(ScriptedModel([call("stuck"), "ok"]), name="helper", tools=[stuck])
    script = [call("helper", prompt="go"), "hi"]
    agent = Agent(
        ScriptedModel(script), name="support", tools=[helper.as_tool()], tracer_provider=provider
    )
    await agent.run("go")

    running = next(span for span in seen if span.name == "running")
    above = [json.loads(item) for item in running.attributes["agent_otel.running.spans"]]
    assert [span["name"] for span in above] == [
        *("invoke_agent support", "step", "execute_tool helper"),
        *("invoke_agent helper", "step", "execute_tool stuck"),
    ]
    ids = [span["id"] for span in above]
    assert [span["parent_id"] for span in above] == [None, *ids[:-1]]
    assert f"{running.parent.span_id:016x}" == ids[-1]
    [run] = read_runs(traces_of([from_sdk(span) for span in seen]))
    assert (run.agent, run.status) == ("support", "unfinished")
