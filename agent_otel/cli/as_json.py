"""What `--json` prints. null is unknown."""

import json
from collections.abc import Sequence

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.telemetry import attributes as names
from agent_otel.traces.diff import Move, RunDiff
from agent_otel.traces.findings import findings_of
from agent_otel.traces.groups import Group
from agent_otel.traces.runs import Run
from agent_otel.traces.totals import Totals


def print_json(document: Json, gaps: Sequence[str]) -> None:
    """In ASCII, so that no terminal obeys or garbles what a trace holds."""
    whole = {**document, "complete": not gaps, "left_out": gaps}
    print(json.dumps(codec.decode(codec.encode(whole))).replace("\x7f", r"\u007f"))


def run(run: Run) -> Json:
    return {
        "trace_id": run.trace_id,
        "span_id": run.span.id,
        "invocation_id": run.span.text(names.INVOCATION_ID) or None,
        "agent": run.agent,
        "status": run.status,
        "attempts": len(run.attempts),
        "started": run.start / 1e9,
        "seconds": run.seconds,
        **_totals(run.totals),
        "tool_calls": [
            {"name": call.name or None, "arguments": call.arguments} for call in run.tool_calls
        ],
        "findings": [
            {
                "kind": finding.kind,
                "span_id": finding.span.id,
                "message": finding.message,
                "cause": finding.cause,
                "cost_usd": finding.cost_usd,
                "seconds": finding.seconds,
            }
            for finding in findings_of(run)
        ],
        "scores": [
            {"name": s.name, "value": s.value, "label": s.label, "explanation": s.explanation}
            for s in run.scores
        ],
    }


def group(value: str | None, group: Group) -> Json:
    return {
        "value": value,
        "count": group.count,
        "errors": group.errors,
        "p50_seconds": group.percentile(0.5),
        "p95_seconds": group.percentile(0.95),
        **_totals(group.totals),
        "cache_share": group.totals.cache_share,
    }


def _totals(totals: Totals) -> Json:
    return {
        "model_calls": totals.model_calls,
        "input_tokens": totals.input_tokens.total,
        "output_tokens": totals.output_tokens.total,
        "cache_read_tokens": totals.cache_read_tokens.total,
        "cost_usd": totals.cost_usd.total,
    }


def run_diff(diff: RunDiff) -> Json:
    def move(move: Move | None) -> Json | None:
        return {"span_id": move.span.id, "text": str(move)} if move else None

    parting = diff.parting
    return {
        "parting": parting
        and {"after": parting.shared, "a": move(parting.a), "b": move(parting.b)},
        "instructions": diff.instructions,
        "tools": diff.tools,
        "calls": diff.calls,
        "figures": {name: {"a": a, "b": b} for name, (a, b) in diff.figures.items()},
    }
