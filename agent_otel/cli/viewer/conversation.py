"""A run as the conversation that it was, with each result beside its call."""

import bisect
from collections.abc import Iterator, Mapping

import msgspec

from agent_otel.cli.viewer import blocks
from agent_otel.cli.viewer.blocks import Block
from agent_otel.cli.viewer.groups import address
from agent_otel.core.codec import Json
from agent_otel.telemetry import attributes as names
from agent_otel.traces import messages
from agent_otel.traces.calls import ToolCall
from agent_otel.traces.runs import Run, Turn
from agent_otel.traces.steps import after_compaction, step_numbers
from agent_otel.traces.tree import Span


class Exchange(msgspec.Struct, gc=False):
    """A tool's call and its result. `address` is empty if it has no span."""

    address: str
    name: str
    asked: list[Block]
    returned: list[Block]


class Step(msgspec.Struct, gc=False):
    """A model call and the tools that it asked for. A sub-agent's are at a greater `depth`.

    Tools that ran before any model call, as after an approval, are a step with no `address`.
    A call that summarised the history has the `number` 0.
    """

    depth: int
    agent: str
    number: int = 0
    address: str = ""
    sent: list[Block] = []
    answered: list[Block] = []
    calls: list[Exchange] = []


def steps(run: Run, turns: Mapping[Span, Turn]) -> Iterator[Step]:
    """A sub-agent's steps follow the one in which it began."""
    waiting = [_own_steps(run, turns, 0)]
    while waiting:  # No recursion: agents may nest as deep as a file is long.
        item = next(waiting[-1], None)
        if item is None:
            waiting.pop()
        elif isinstance(item, Run):
            waiting.append(_own_steps(item, turns, len(waiting)))
        else:
            yield item


def _own_steps(run: Run, turns: Mapping[Span, Turn], depth: int) -> Iterator[Step | Run]:
    own = [turns[call.span] for call in run.own_model_calls]
    starts = [turn.call.span.start for turn in own]
    # Both are filed under the number of model calls that had begun before them.
    tools: dict[int, list[ToolCall]] = {}
    for call in run.own_tool_calls:
        tools.setdefault(bisect.bisect(starts, call.span.start), []).append(call)
    sub_runs: dict[int, list[Run]] = {}
    for sub_run in run.sub_runs:
        sub_runs.setdefault(bisect.bisect(starts, sub_run.start), []).append(sub_run)

    script = _Script(run, own, depth)
    if earlier := tools.get(0):
        yield Step(depth, run.label, calls=script.exchanges(earlier))
    yield from sub_runs.get(0, ())
    for begun, turn in enumerate(own, 1):
        yield script.step(turn, _with_unanswered(tools.get(begun, []), turn))
        yield from sub_runs.get(begun, ())


class _Script:
    """Writes one agent's steps in order, and leaves out what an earlier one has shown."""

    def __init__(self, run: Run, turns: list[Turn], depth: int) -> None:
        self._agent, self._depth = run.label, depth
        self._numbers, self._compacted = step_numbers(run), after_compaction(run)
        sent = [message for turn in turns for message in turn.sent]
        self._names = {str(p["id"]): p["name"] for p in messages.parts_of(sent, "tool_call")}
        results = messages.parts_of(sent, "tool_call_response")
        self._results = {str(part["id"]): part["response"] for part in results}
        self._shown_calls: set[str] = set()
        self._instructions: str | None = None

    def step(self, turn: Turn, calls: list[ToolCall]) -> Step:
        span = turn.call.span
        number = self._numbers.get(span, 0)
        sent = list(self._sent(turn)) if number else []
        exchanges = self.exchanges(calls)
        answered = [
            *self._blocks(turn.answered),
            *blocks.of_loss(span, names.OUTPUT_MESSAGES, "answer", turn.answered or None),
            *blocks.of_error(span),
        ]
        return Step(self._depth, self._agent, number, address(span), sent, answered, exchanges)

    def exchanges(self, calls: list[ToolCall]) -> list[Exchange]:
        self._shown_calls.update(call.id for call in calls)
        return [_exchange(call, self._results) for call in calls]

    def _sent(self, turn: Turn) -> Iterator[Block]:
        span, instructions = turn.call.span, turn.call.instructions
        if instructions and instructions != self._instructions:
            self._instructions = instructions
            yield Block("instructions", instructions, "quiet")
            yield from blocks.of_loss(
                span, names.SYSTEM_INSTRUCTIONS, "system prompt", instructions
            )
        if span in self._compacted:
            yield Block(
                "", "The history was compacted. The next call's span has the new one.", "quiet"
            )
            if self._numbers[span] > 1:
                return
        new = list(self._blocks(turn.sent))
        yield from new
        if new or not self._shown_calls:
            yield from blocks.of_loss(span, names.INPUT_MESSAGES, "input", turn.call.sent)

    def _blocks(self, found: list[Json]) -> Iterator[Block]:
        """Messages, less the calls and results that are shown side by side."""
        for message in found:
            parts = [
                part
                for part in message["parts"]
                if part["type"] not in ("tool_call", "tool_call_response")
                or str(part["id"] or "") not in self._shown_calls
            ]
            yield from blocks.of_messages([{**message, "parts": parts}], self._names)


def _with_unanswered(calls: list[ToolCall], turn: Turn) -> list[ToolCall]:
    """Add the calls that have no span: they are running, await approval or were refused."""
    ids, without_id = {call.id for call in calls}, {call.name for call in calls if not call.id}
    return calls + [
        ToolCall(turn.call.span, part["name"], call_id, part["arguments"], traced=False)
        for part in messages.parts_of(turn.answered, "tool_call")
        if (call_id := str(part["id"] or "")) not in ids and part["name"] not in without_id
    ]


def _exchange(call: ToolCall, results: Mapping[str, object]) -> Exchange:
    result = results.get(call.id) if call.result is None else call.result
    asked = [] if call.arguments is None else [blocks.of_value("", call.arguments)]
    returned = [] if result is None else [blocks.of_value("", result)]
    if not call.traced:
        return Exchange("", call.name or "a tool", asked, returned)
    span = call.span
    asked += blocks.of_loss(span, names.TOOL_ARGUMENTS, "input", call.arguments)
    returned += [*blocks.of_loss(span, names.TOOL_RESULT, "result", result), *blocks.of_error(span)]
    return Exchange(address(span), call.name, asked, returned)
