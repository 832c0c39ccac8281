"""Each span as a row of the waterfall, with what the page shows when it is selected."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import msgspec

from agent_otel.cli import summary
from agent_otel.cli.viewer import blocks
from agent_otel.cli.viewer.blocks import Block
from agent_otel.cli.viewer.groups import Group, address
from agent_otel.telemetry import attributes as names
from agent_otel.traces import messages, units
from agent_otel.traces.calls import ToolCall
from agent_otel.traces.runs import Turn
from agent_otel.traces.totals import Totals
from agent_otel.traces.tree import Span


class Table(msgspec.Struct, gc=False):
    title: str
    fields: dict[str, str]


class Row(msgspec.Struct, rename="camel", gc=False):
    """`start` and `end` are milliseconds from the start of the group.

    `is_fault` marks the spans where something went wrong, and not those that an error only
    passed through. `tokens` and `cost` add up all the model calls at or under the span.
    """

    address: str
    depth: int
    kind: str
    name: str
    start: float
    end: float
    time: str
    unfinished: bool
    error: str
    is_fault: bool
    failover: str
    note: str
    tokens: str
    cost: str
    blocks: list[Block]
    tables: list[Table]
    links: list[str]


def rows(group: Group, turns: Mapping[Span, Turn]) -> Iterator[Row]:
    """`turns` has every model call of the group, by its span."""
    runs = [run for top in group.runs for run in top.family]
    calls = [call for run in runs for call in run.own_tool_calls]
    tools = {call.span: call for call in calls if call.traced}
    tool_names = {call.id: call.name for call in calls}
    next_models = {a.span: b.model for run in runs for a, b in run.failovers.items()}
    origin = group.traces[0].start
    for trace in group.traces:
        sums = _sums(trace.spans, turns)
        for span, row in zip(trace.spans, summary.rows(trace), strict=True):
            content: list[Block] = []
            if span in turns:
                content = list(_model_content(turns[span], tool_names))
            elif span in tools:
                content = list(_tool_content(tools[span]))
            used = units.sums(sums[span]) if span in sums else None
            yield Row(
                address=address(span),
                depth=span.depth,
                kind=row.kind,
                name=_name(span, turns) or row.name,
                start=(span.start - origin) / 1e6,
                end=(span.end - origin) / 1e6,
                time=row.time,
                unfinished=span.unfinished,
                error=row.error,
                is_fault=_is_fault(span, turns),
                failover=next_models.get(span, ""),
                note=row.note,
                tokens=f"{used.tokens_in} / {used.tokens_out}" if used else "",
                cost=used.cost if used else "",
                blocks=[*blocks.of_error(span), *content],
                tables=list(_tables(span, origin, _shown_as_content(span, turns, tools))),
                links=["/".join(link) for link in span.links],
            )


def _name(span: Span, turns: Mapping[Span, Turn]) -> str:
    """A name with what it leaves out: a call's model, or a step's number, counted from 1."""
    if span in turns and (model := turns[span].call.model) not in span.name:
        return f"{span.name} {model}"
    number = span.number(names.STEP_NUMBER) if span.name == "step" else None
    return "" if number is None else f"step {number + 1:.0f}"


def _sums(spans: list[Span], turns: Mapping[Span, Turn]) -> dict[Span, Totals]:
    sums: dict[Span, Totals] = {}
    for span in reversed(spans):  # Children come before their parent.
        if span in turns and not turns[span].call.refused:
            sums.setdefault(span, Totals()).add([turns[span].call])
        if span.parent and (own := sums.get(span)):
            sums.setdefault(span.parent, Totals()).include(own)
    return sums


def _is_fault(span: Span, turns: Mapping[Span, Turn]) -> bool:
    """A model call that failed is one fault, however many times it was tried."""
    if not span.failed or span in turns:
        return span.failed
    in_failed_call = span.parent in turns and span.parent is not None and span.parent.failed
    return not in_failed_call and not any(child.failed for child in span.children)


def _model_content(turn: Turn, tool_names: Mapping[str, str]) -> Iterator[Block]:
    call, span = turn.call, turn.call.span
    if not has_content(turn):
        yield from [] if span.unfinished else [blocks.not_captured(span)]
        return
    sent, instructions = call.sent, call.instructions
    yield Block("Input", "", "heading")
    if instructions:
        yield Block("instructions", instructions, "quiet")
    yield from blocks.of_loss(span, names.SYSTEM_INSTRUCTIONS, "system prompt", instructions)
    if span.number(names.INPUT_OFFSET) or len(turn.sent) < len(messages.without_system(sent)):
        yield Block("", "Earlier messages are on the earlier calls.", "quiet")
    yield from blocks.of_messages(turn.sent, tool_names)
    yield from blocks.of_loss(span, names.INPUT_MESSAGES, "input", sent)
    if answer := [
        *blocks.of_messages(turn.answered, tool_names),
        *blocks.of_loss(span, names.OUTPUT_MESSAGES, "answer", turn.answered or None),
    ]:
        yield from [Block("Output", "", "heading"), *answer]


def has_content(turn: Turn) -> bool:
    """Whether capture was on for a call, even if nothing of it can be read."""
    attributes = turn.call.attributes
    tried = names.CONTENT_CUT in attributes or names.INPUT_MESSAGES in attributes
    return tried or bool(turn.sent or turn.answered)


def _tool_content(call: ToolCall) -> Iterator[Block]:
    if call.arguments is not None:
        yield blocks.of_value("arguments", call.arguments)
    yield from blocks.of_loss(call.span, names.TOOL_ARGUMENTS, "input", call.arguments)
    if call.result is not None:
        yield blocks.of_value("result", call.result)
    yield from blocks.of_loss(call.span, names.TOOL_RESULT, "result", call.result)


def _shown_as_content(
    span: Span, turns: Mapping[Span, Turn], tools: Mapping[Span, ToolCall]
) -> set[str]:
    if span in tools:
        return {names.TOOL_ARGUMENTS, names.TOOL_RESULT}
    if (turn := turns.get(span)) and has_content(turn):
        read = {
            names.SYSTEM_INSTRUCTIONS: turn.call.instructions,
            names.INPUT_MESSAGES: turn.call.sent,
            names.OUTPUT_MESSAGES: turn.answered,
        }
        return {name for key, value in read.items() if value for name in (key, names.PIECES[key])}
    return set()


def _tables(span: Span, origin: int, shown: set[str]) -> Iterator[Table]:
    for event in span.events:
        after = units.duration(max(event.time - span.start, 0))
        yield _table(f"{event.name or 'event'} after {after}", event.attributes)
    yield _table("Attributes", span.attributes, without=shown)
    facts = {
        "span id": span.id,
        "parent id": span.parent_id,
        "started after": units.duration(max(span.start - origin, 0)),
        "status": span.status_message,
        "service": span.service,
        "library": span.scope,
    }
    yield _table("Span", {name: fact for name, fact in facts.items() if fact})


def _table(title: str, values: Mapping[str, Any], without: Container[str] = ()) -> Table:
    return Table(title, {k: blocks.as_text(v) for k, v in values.items() if k not in without})
