"""Tool calls that wasted steps or tokens."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from agent_otel.telemetry import attributes as names
from agent_otel.traces import conventions, messages, units
from agent_otel.traces.calls import BY_START, ModelCall, ToolCall
from agent_otel.traces.findings.finding import Finding, known_sum, price, tools_between, turns_of
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span

_LARGE_TOKENS = 5000
_LARGE_SHARE = 0.5
_SHORT_CHARACTERS = 500
"""No library or backend cuts a result to less."""


def repeated_calls(run: Run) -> Iterator[Finding]:
    again: dict[str, dict[ToolCall, int]] = {}
    seen: dict[tuple[str, str | None], int] = {}
    for call in run.own_tool_calls:
        # Our own captured arguments may be cut or redacted, and so look alike when they differ.
        repeats = int(call.span.number(names.TOOL_REPEATS) or 0)
        if not conventions.is_ours(call.span) and isinstance(call.arguments, dict):
            key = call.name, messages.canonical(call.arguments)
            repeats = seen[key] = seen.get(key, -1) + 1
        if repeats:
            again.setdefault(call.name, {})[call] = repeats
    for name, calls in again.items():
        if (most := max(calls.values())) >= 2:
            cost, seconds = _steps_spent(run, [call.span for call in calls])
            yield Finding(
                "repeated_call",
                next(call.span for call, repeats in calls.items() if repeats >= 2),
                f"{name} was called {most + 1} times with the same arguments, and the repeats "
                f"took {price(cost, seconds)}. Make its result say what to do next, "
                "or wait inside it if it polls.",
                cost,
                seconds,
            )


def search_misses(run: Run) -> Iterator[Finding]:
    misses = [
        span
        for span in run.spans
        if names.SEARCH_MODE in span.attributes
        and not (span.failed or span.unfinished or span.strings(names.TOOLS_FOUND))
    ]
    if misses:
        cost, seconds = _steps_spent(run, misses)
        query = misses[0].text(names.SEARCH_QUERY)
        what = f"{len(misses)} tool searches" if misses[1:] else "A tool search"
        yield Finding(
            "search_miss",
            misses[0],
            f"{what} found nothing{f' ({query[:80]!r})' if query else ''}, which took "
            f"{price(cost, seconds)}. Add the tool, or put the model's words in its description.",
            cost,
            seconds,
        )


def _steps_spent(run: Run, spans: list[Span]) -> tuple[float | None, float]:
    """The dollars and seconds of these spans, and of the model calls that asked for them."""
    calls = run.own_model_calls
    places = (bisect.bisect(calls, s.start, key=BY_START) for s in spans)
    askers = [calls[at - 1] for at in set(places) if at]
    time = sum(span.length for span in {*spans, *(call.span for call in askers)})
    return known_sum([call.cost_usd for call in askers]), time / 1e9


def large_results(run: Run) -> Iterator[Finding]:
    """A result's size in tokens is how much the prompt grew, less the model's own answer."""
    turns = turns_of(run)
    sizes = [call.usage.input_tokens or 0 for call in turns]
    for at, (before, after) in enumerate(itertools.pairwise(turns), 1):
        growth = sizes[at] - sizes[at - 1] - (before.usage.output_tokens or 0)
        if growth < _LARGE_TOKENS or before.label != after.label:
            continue
        if not (calls := tools_between(run, before, after)):
            continue
        if all(map(_is_short, calls)):
            continue  # Something else was added, such as the user's next message.
        suspects, tokens = _largest(calls, growth)
        # It stays in the prompt until the history is shortened.
        end = next((n for n in range(at + 1, len(sizes)) if sizes[n] < sizes[n - 1]), len(sizes))
        share = tokens * (end - at) / sum(sizes[at:end])
        if tokens / len(suspects) >= _LARGE_TOKENS and share >= _LARGE_SHARE:
            yield _large_result(suspects, tokens, share, turns[at:end])


def _largest(calls: Sequence[ToolCall], growth: int) -> tuple[Sequence[ToolCall], int]:
    """The call with the longest result and its part of the growth, or all if no length is known."""
    lengths = {call: _length(call) for call in calls}
    longest = max(calls, key=lengths.__getitem__)
    if not lengths[longest]:
        return calls, growth
    return [longest], int(growth * lengths[longest] / sum(lengths.values()))


def _is_short(call: ToolCall) -> bool:
    """Our own spans show only a result's text, which may have come with a large attachment."""
    return not conventions.is_ours(call.span) and 0 < _length(call) < _SHORT_CHARACTERS


def _length(call: ToolCall) -> float:
    if conventions.is_ours(call.span):
        return call.span.number(names.TOOL_RESULT_LENGTH) or 0
    return 0 if call.result is None else len(str(call.result))


def _large_result(
    suspects: Sequence[ToolCall], tokens: int, share: float, carriers: list[ModelCall]
) -> Finding:
    cost = known_sum([call.cost_of_input(tokens) for call in carriers])
    seconds = share * sum(call.span.length for call in carriers) / 1e9
    tools = " or ".join(dict.fromkeys(call.name or "a tool" for call in suspects))
    return Finding(
        "large_result",
        suspects[0].span,
        f"A result of {tools}, of about {units.tokens(tokens)} tokens, made up "
        f"{units.percent(share)} of the input of the {units.count(len(carriers), 'call')} after it "
        f"and took {price(cost, seconds)}. Return less: filter it, page it or summarise it.",
        cost,
        seconds,
    )
