"""`agent-otel demo`: a support agent with a tool search, a sub-agent and a failover."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from agent_otel import Agent, ToolSearch, flush, setup
from agent_otel.cli import terminal
from agent_otel.cli.back_office import BackOffice
from agent_otel.core.errors import AgentError, ConfigurationError, ProviderError
from agent_otel.core.model import Model
from agent_otel.telemetry.cost import has_price
from agent_otel.telemetry.export import settings
from agent_otel.telemetry.export.pipeline import span_limits
from agent_otel.telemetry.trace_files import to_otlp_json
from agent_otel.testing import FakeProvider, call, search
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.files import parse_spans
from agent_otel.traces.tree import Trace

PROMPT = "customer@example.com was charged twice for order 41. Please put it right."
EXPORT_SECONDS = 3


@attrs.frozen
class Outcome:
    """`exported` is None when no export was asked for."""

    model: str | None
    answer: str | None
    failure: AgentError | None
    otlp_json: bytes
    traces: list[Trace]
    exported: bool | None


def support_agent(
    models: Sequence[Model | str],
    auditors_model: Model | str,
    tracers: TracerProvider | None = None,
) -> Agent[str]:
    office = BackOffice()
    auditor = Agent(
        auditors_model,
        name="auditor",
        description="Checks whether a refund is owed.",
        instructions="Read the order's payments and the refund policy. Say what is owed.",
        tools=[office.list_payments, office.get_refund_policy],
    )
    everyday: list[Any] = [office.lookup_account, office.get_order]
    tools = [getattr(office, name) for name in vars(BackOffice) if not name.startswith("_")]
    rare = ToolSearch([tool for tool in tools if tool not in everyday], mode="auto")
    return Agent(
        models,
        name="support",
        instructions="You work in a shop's back office. Ask the auditor before any refund. "
        "Search for the tools that you lack.",
        tools=[*everyday, auditor.as_tool(), rare],
        max_steps=8,
        tracer_provider=tracers,
    )


def run(model: str | None, content: bool) -> Outcome:
    # `report` says once how the export went, so the log need not.
    logging.getLogger("agent_otel").addHandler(logging.NullHandler())
    exporting = bool(settings.endpoint("traces")) and bool(settings.read().spans.targets)
    provider, spans = _tracer_provider(exporting), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    answer = failure = None
    has_price("openai", "gpt-5.4", None)  # Loads the price list, which would fill the waterfall.
    models = _scripted() if model is None else contextlib.nullcontext(([model], model))
    with models as (chain, auditors_model):
        try:
            agent = support_agent(chain, auditors_model, provider)
            answer = agent.run_sync(PROMPT, capture_content=content or None).text
        except ConfigurationError:
            raise
        except AgentError as error:  # The trace of a failed run is worth seeing too.
            failure = error
    data = to_otlp_json(spans.get_finished_spans())
    return Outcome(
        model,
        answer,
        failure,
        data,
        traces_of(parse_spans(data)),
        flush(EXPORT_SECONDS) if exporting else None,
    )


def report(outcome: Outcome) -> None:
    if outcome.model is None:
        print("The model is scripted: fake providers answer over HTTP on this machine.")
        print("To use a real one, add --model provider:name.\n")
    print(f"Prompt: {PROMPT}")
    if outcome.answer is not None:
        print("Answer:", "\n        ".join(map(terminal.safe, outcome.answer.split("\n"))))
    print()
    terminal.print_traces(outcome.traces)
    print()
    if outcome.exported is None:
        print("Not exported: set OTEL_EXPORTER_OTLP_ENDPOINT to send the trace to a backend.")
    elif outcome.exported:
        print(f"Exported trace {outcome.traces[0].id} over OTLP.")
    else:
        problem = f"The export failed, or took over {EXPORT_SECONDS} s"
        terminal.warn(f"{problem}. Run `agent-otel doctor` to see why.")


def _tracer_provider(exporting: bool) -> TracerProvider:
    if settings.sdk_disabled():
        raise ConfigurationError("OTEL_SDK_DISABLED is true, so there would be no trace: unset it.")
    service = os.environ.get("OTEL_SERVICE_NAME") or "agent-otel-demo"
    provider = setup(service) if exporting else None
    resource = Resource.create({"service.name": service})
    provider = provider or TracerProvider(resource=resource, span_limits=span_limits())
    provider.sampler = ALWAYS_ON  # Whatever OTEL_TRACES_SAMPLER says, this one run is wanted.
    return provider


@contextlib.contextmanager
def _scripted() -> Iterator[tuple[list[Model], Model]]:
    """The support agent's chain and the auditor's model, each behind a loopback port."""
    first = [
        _after(
            0.09, call("lookup_account", email="customer@example.com"), call("get_order", order=41)
        ),
        _after(0.06, ProviderError("The server is overloaded.", status=503)),
    ]
    second = [
        _after(
            0.14,
            search("refund", found=["issue_refund", "get_refund_policy"]),
            call("auditor", prompt="Order 41 may have been charged twice. Is a refund owed?"),
        ),
        _after(0.08, call("issue_refund", order=41, dollars=49)),
        _after(0.11, "Order 41 was charged $49 twice. I have refunded the second charge."),
    ]
    auditor = [
        _after(0.05, call("list_payments", order=41), call("get_refund_policy")),
        _after(0.06, "Yes. There are two charges of $49, and a duplicate is refunded in full."),
    ]
    with contextlib.ExitStack() as servers:

        def serve(format: str, name: str, script: list[Any]) -> Model:
            fake = FakeProvider(format, script)
            servers.enter_context(fake.serve())
            return fake.model(name)  # It has a made-up key, so no real one is read.

        yield (
            [serve("openai", "gpt-5.4", first), serve("anthropic", "claude-sonnet-4-6", second)],
            serve("openai", "gpt-5.4-mini", auditor),
        )


def _after(seconds: float, *parts: object) -> Any:
    """A script entry that takes a moment, as a model would."""
    return lambda _: asyncio.sleep(seconds, list(parts))
