"""All that the page shows of one group of traces."""

from collections.abc import Iterator, Mapping, Sequence

from agent_otel.cli import summary
from agent_otel.cli.viewer import blocks, conversation, listing, waterfall
from agent_otel.cli.viewer.blocks import Block
from agent_otel.cli.viewer.groups import Group, address
from agent_otel.core.codec import Json
from agent_otel.telemetry import attributes as names
from agent_otel.traces import units
from agent_otel.traces.findings import Finding, findings_of
from agent_otel.traces.findings.finding import turns_of
from agent_otel.traces.runs import Run, Turn
from agent_otel.traces.steps import after_compaction, step_numbers
from agent_otel.traces.tree import Span


def view_of(group: Group) -> Json:
    family = (run for top in group.runs for run in top.family)
    turns = {turn.call.span: turn for run in family for turn in run.conversation}
    return {
        "traces": [trace.id for trace in group.traces],
        "entry": listing.trace_entry(group.traces[0]),
        "rows": list(waterfall.rows(group, turns)),
        "runs": [_run(run, turns) for run in group.runs],
        "totals": summary.tables(group.runs),
        "legend": summary.LEGEND,
    }


def _run(run: Run, turns: Mapping[Span, Turn]) -> Json:
    findings = findings_of(run)
    return {
        "entry": listing.run_entry(run, findings),
        "spans": [address(span) for span in run.all_spans],
        "cached": units.percent(run.totals.cache_share),
        "findings": [
            {"kind": finding.kind, "address": address(finding.span), "message": finding.message}
            for finding in findings
        ],
        "scores": [
            {"address": address(score.span), "verdict": score.verdict, "why": score.explanation}
            for score in run.scores
        ],
        "notices": list(_notices(run, turns)),
        "steps": list(conversation.steps(run, turns)),
        "chart": list(_chart(run, findings)),
    }


def _notices(run: Run, turns: Mapping[Span, Turn]) -> Iterator[Block]:
    """Why a conversation has no messages."""
    ended = [call.span for call in run.model_calls if not call.span.unfinished]
    if not ended:
        yield Block("", "No model call of this run has arrived.", "quiet")
    elif not any(waterfall.has_content(turns[span]) for span in ended):
        yield blocks.not_captured(ended[0])


def _chart(run: Run, findings: Sequence[Finding]) -> Iterator[Json]:
    """The input of each step. A workflow makes no calls itself, so it has its agents'."""
    runs = [run] if run.own_model_calls else run.family
    calls = sorted((call for each in runs for call in turns_of(each)), key=lambda c: c.span.start)
    compacted = {span for each in runs for span in after_compaction(each)}
    breaks = {f.span: f.cause or "unknown" for f in findings if f.kind == "cache_break"}
    numbers = {span: number for each in runs for span, number in step_numbers(each).items()}
    for call in calls:
        cached, written = call.usage.cache_read_tokens or 0, call.usage.cache_write_tokens or 0
        cause = call.span.text(names.CACHE_BREAK) or breaks.get(call.span)
        yield {
            "address": address(call.span),
            "number": numbers[call.span],
            "cached": cached,
            "written": written,
            "fresh": (call.usage.input_tokens or 0) - cached - written,
            "compacted": call.span in compacted,
            "cacheBreak": None if call.span in compacted else cause,
        }
