"""The lines of the list of runs, and the text that its filter looks through."""

import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from agent_otel.cli.viewer.groups import Group, address
from agent_otel.core import codec
from agent_otel.traces import conventions, messages, units
from agent_otel.traces.findings import Finding, findings_of
from agent_otel.traces.runs import Run
from agent_otel.traces.steps import step_numbers
from agent_otel.traces.tree import Span, Trace

_PROMPT_LENGTH = 160
_ESCAPES = re.compile(r"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")


class Entry(msgspec.Struct, rename="camel", gc=False):
    """A run, or a trace that has none. `start` and `end` are milliseconds since 1970."""

    address: str
    is_run: bool
    agent: str
    service: str
    status: str
    error: str
    start: float
    end: float
    time: str
    prompt: str = ""
    conversation: str = ""
    steps: int | None = None
    tokens_in: str = ""
    tokens_out: str = ""
    cost: str = ""
    known_cost: float = 0
    cost_is_whole: bool = True
    findings: list[str] = []
    scores: list[str] = []


class Listed(msgspec.Struct, gc=False):
    """`text` is in lower case."""

    entry: Entry
    text: str


def listed(group: Group) -> Iterator[Listed]:
    for run in group.runs:
        entry = run_entry(run, findings_of(run))
        spans = run.all_spans if group.runs[1:] else [s for t in group.traces for s in t.spans]
        yield Listed(entry, _text(entry, spans))
    if not group.runs:
        entry = trace_entry(group.traces[0])
        yield Listed(entry, _text(entry, group.traces[0].spans))


def run_entry(run: Run, findings: Sequence[Finding]) -> Entry:
    totals = run.totals
    calls = run.own_model_calls or run.model_calls
    return Entry(
        address=address(run.attempts[0]),
        is_run=True,
        agent=run.agent or run.span.name or run.span.service or run.label,
        service=run.span.service,
        status=run.status,
        error=run.span.error,
        start=run.start / 1e6,
        end=run.span.end / 1e6,
        time=units.duration(run.seconds * 1e9),
        prompt=_prompt(calls[0].sent if calls else None),
        conversation=str(next(filter(None, map(run.attribute, conventions.CONVERSATION)), "")),
        steps=max(step_numbers(run).values(), default=len(calls)),
        **units.sums(totals)._asdict(),
        known_cost=totals.cost_usd.known,
        cost_is_whole=not totals.cost_usd.gaps,
        findings=list(dict.fromkeys(finding.kind for finding in findings)),
        scores=[score.verdict for score in run.scores],
    )


def trace_entry(trace: Trace) -> Entry:
    root = trace.spans[0]
    return Entry(
        address=trace.id,
        is_run=False,
        agent=root.name or "(no name)",
        service=root.service,
        status="error" if root.failed else "ok",
        error=root.error,
        start=trace.start / 1e6,
        end=trace.end / 1e6,
        time=units.duration(trace.end - trace.start),
    )


def _prompt(sent: list[codec.Json] | None) -> str:
    asked = (messages.text_of(m["parts"]) for m in reversed(sent or ()) if m["role"] == "user")
    return next(filter(None, asked), "")[:_PROMPT_LENGTH]


def _text(entry: Entry, spans: Iterable[Span]) -> str:
    """Every value in these spans, once. Attributes' names are left out: every run has them."""
    found = {entry.agent, entry.service, entry.cost, *entry.findings, *entry.scores}
    for span in spans:
        found.update((span.name, span.id, span.trace_id, span.status_message))
        found.update(map(str, span.attributes.values()))
        for event in span.events:
            found.update(map(str, event.attributes.values()))
    # Content is JSON text, in which many libraries escape every letter outside ASCII.
    text = "\n".join(found).replace("\\\\u", "\\u").replace('\\"', '"')
    return _ESCAPES.sub(lambda run: codec.clean(codec.decode(f'"{run[0]}"')), text).lower()
