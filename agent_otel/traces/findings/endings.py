"""Runs that were stopped by their step limit, or that never ended."""

import re
from collections.abc import Iterator

from agent_otel.telemetry import attributes as names
from agent_otel.traces import units
from agent_otel.traces.findings.finding import Finding, price
from agent_otel.traces.runs import Run

# How agent_otel, openai-agents, LangGraph, pydantic-ai, smolagents and Google's ADK say it.
_OUT_OF_STEPS = re.compile(
    "StepLimitReached|Max ?turns ?(\\(\\d+\\) )?Exceeded|GraphRecursionError|Recursion limit of"
    "|request_limit of|AgentMaxStepsError|LlmCallsLimitExceeded",
    re.IGNORECASE,
).search


def step_limit(run: Run) -> Iterator[Finding]:
    span = run.span
    # A sub-agent's error passes through the runs above it.
    failed_here = _ran_out(run) and not any(map(_ran_out, run.sub_runs))
    if span.text(names.STOP_REASON) == "max_steps" or failed_here:
        totals = run.totals
        yield Finding(
            "step_limit",
            span,
            f"{run.label} ran out of steps after {units.count(totals.model_calls, 'model call')} "
            f"and {price(totals.cost_usd.total, run.seconds)}. Look for a loop in its calls, "
            "or raise the limit (max_steps).",
            totals.cost_usd.total,
            run.seconds,
        )


def _ran_out(run: Run) -> bool:
    span = run.span
    if not span.failed:
        return False
    raised = [str(event.attributes.get(names.EXCEPTION_TYPE)) for event in span.events]
    return any(map(_OUT_OF_STEPS, [span.text(names.ERROR_TYPE), span.status_message, *raised]))


def unfinished(run: Run) -> Iterator[Finding]:
    """One finding for each innermost span that never ended: that is where the run was."""
    advice = "It is still there, or its process was stopped."
    if run.status != "unfinished":
        advice = "The run ended without it."
    for span in run.stuck_in:
        yield Finding(
            "unfinished",
            span,
            f"{span.name or run.label} never ended, and was last seen after "
            f"{units.duration(span.length)}. {advice} Give it a timeout, or look for a crash.",
            seconds=span.length / 1e9,
        )
