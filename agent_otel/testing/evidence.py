"""What a run's spans can and cannot prove, for the assertions."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agent_otel.telemetry import attributes as names
from agent_otel.traces.calls import ModelCall, ToolCall
from agent_otel.traces.conventions import is_ours
from agent_otel.traces.runs import Run

Doubt = Callable[[Run], str | None]
"""Says why a run cannot settle some question, or gives None if it can."""


def reason(runs: Iterable[Run], *doubts: Doubt) -> str | None:
    """The first that any of the doubts gives for any of the runs."""
    return next(filter(None, (doubt(run) for run in runs for doubt in doubts)), None)


def lost_spans(run: Run) -> str | None:
    if run.headless or any(attempt.unfinished for attempt in run.attempts):
        return f"{run.label} never ended, or was killed and lost its last spans"
    is_missing = is_ours(run.span) and not run.is_complete
    return f"spans of {run.label} are missing" if is_missing else None


def untraced_model(run: Run) -> str | None:
    untraced = not (is_ours(run.span) or run.model_calls)
    return f"no model call of {run.label} was traced" if untraced else None


def untraced_tools(run: Run) -> str | None:
    if untraced_model(run) and not run.tool_calls:
        return f"no model call or tool call of {run.label} was traced"
    # A framework's agent has spans for its tools. A bare SDK's calls show only in its messages.
    bare = not (run.agent or run.tool_spans or run.sub_runs)
    silent = [
        call
        for call in run.model_calls
        if not (call.span.failed or call.is_embedding or call.answered)
        # Gemini ends with "stop" whether or not it calls a tool.
        and (not call.finish_reason or "gemini" in call.model)
    ]
    if (bare and silent) or not all(call.name for call in run.tool_calls):
        return "the tools have no spans and the model's messages were not captured"
    return None


def _unknown_usage(run: Run) -> str | None:
    unknown = any(c.usage.input_tokens is None and not c.refused for c in run.model_calls)
    return f"the token counts of {run.label} are unknown" if unknown else untraced_model(run)


def _unknown_arguments(run: Run) -> str | None:
    """Our runtime counts repeats itself. Fewer than three calls of a tool are no finding."""
    unknown = [c.name for c in run.tool_calls if arguments_of(c) is None and not is_ours(c.span)]
    often = [name for name, count in Counter(unknown).items() if count >= 3]
    return f"the arguments of {often[0] or 'its tools'} were not captured" if often else None


NEEDED: dict[str, tuple[Doubt, ...]] = {
    "cache_off": (_unknown_usage,),
    "cache_break": (_unknown_usage,),
    "repeated_call": (_unknown_arguments, untraced_tools),
    "large_result": (_unknown_usage,),
    "slow_wait": (untraced_model,),
}
"""What each kind of finding could not be ruled out without."""


def has_event(call: ToolCall) -> bool:
    """Whether our runtime tells listeners of it. A provider's own tools have only spans."""
    return is_ours(call.span) and call.span.text(names.TOOL_TYPE) != "extension"


def arguments_of(call: ToolCall) -> Mapping[str, Any] | None:
    return call.arguments if isinstance(call.arguments, dict) else None


def tokens_of(call: ModelCall) -> int | None:
    given, written = call.usage.input_tokens, call.usage.output_tokens
    return None if given is None or written is None else given + written


def steps_of(run: Run) -> int:
    """Its own steps. Where they have no spans, each answer of a model is one."""
    steps = sum(span.name == "step" and is_ours(span) for span in run.spans)
    return steps or sum(not (c.span.failed or c.is_embedding) for c in run.own_model_calls)
