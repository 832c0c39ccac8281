"""Chooses a run of a file, and reads its model calls. A `ValueError` says why it cannot."""

import contextlib
import os
from collections.abc import Callable, Iterator

import attrs

from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError, ContextOverflow, ProviderError
from agent_otel.core.messages import (
    Attachment,
    HostedCall,
    HostedResult,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from agent_otel.telemetry import attributes as names, content
from agent_otel.telemetry.shortening import BODIES, body_of
from agent_otel.traces import conventions, messages
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.files import read_traces
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span

_MAX_STAND_IN_BYTES = 64 * 2**20


@contextlib.contextmanager
def naming_the_file(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ConfigurationError:  # The file could not be read, and this names it already.
        raise
    except ValueError as error:
        raise ConfigurationError(f"Cannot replay {os.fspath(path)}: {error}") from None


def runs_named(
    path: str | os.PathLike[str], wanted: str | None, counts: Callable[[Run], bool]
) -> list[Run]:
    """The outermost of the runs that count and have this invocation id, trace id or agent."""
    traces = read_traces(path)
    if of_that_id := [trace for trace in traces if trace.id == wanted]:
        traces, wanted = of_that_id, None
    tops = read_runs(traces)

    def is_named(run: Run) -> bool:
        return counts(run) and wanted in (None, run.agent, run.span.text(names.INVOCATION_ID))

    found = [*filter(is_named, outermost(tops, counts))] or [*outermost(tops, is_named)]
    if wanted and not found and (runs := [r for top in tops for r in top.family if counts(r)]):
        raise ValueError(f"it has no run {wanted!r}. {choices(runs)}")
    return found


def outermost(runs: list[Run], fits: Callable[[Run], bool]) -> Iterator[Run]:
    for run in runs:
        yield from [run] if fits(run) else outermost(run.sub_runs, fits)


def choices(runs: list[Run]) -> str:
    ids = [
        f"{run.span.text(names.INVOCATION_ID) or run.trace_id!r} "
        f"({run.label!r} in trace {run.trace_id!r})"
        for run in runs
    ]
    return f"Choose one with run=: {', '.join(ids[:10])}{', ...' if ids[10:] else ''}"


def was_answered(chat: Span) -> bool:
    is_cut_off = chat.unfinished or chat.strings(names.FINISH_REASONS) == ["interrupted"]
    return not (chat.failed or is_cut_off)


def is_summary(chat: Span) -> bool:
    return chat.parent is not None and conventions.kind(chat.parent) == "compaction"


def overflowed(chat: Span) -> bool:
    raised = (event.attributes.get(names.EXCEPTION_TYPE) for event in chat.events)
    return ContextOverflow.__name__ in raised


def failure_of(chat: Span) -> ProviderError | None:
    status, code = whole_number(chat, names.HTTP_STATUS), chat.text(names.ERROR_CODE) or None
    kind = ContextOverflow if overflowed(chat) else ProviderError
    if not (chat.failed and (status or code or chat.text(names.ERROR_TYPE) == kind.__name__)):
        return None
    error = kind(
        "The call failed, as it did in the recording.",
        status=status,
        code=code,
        request_id=chat.text(names.REQUEST_ID) or None,
        headers={"retry-after": "0"},  # A test should not sit through the backoff.
    )
    if isinstance(error, ContextOverflow):
        error.window = whole_number(chat, names.CONTEXT_WINDOW)
    return error


def whole_number(span: Span, key: str) -> int | None:
    number = span.number(key)
    return None if number is None else int(number)


def recorded(span: Span, key: str, place: str) -> list[Json]:
    """The messages of one of our spans. Raises `ValueError`, with the cause, if any is lost."""
    if (version := whole_number(span, names.CONTENT_VERSION) or 1) > content.VERSION:
        raise ValueError(f"its content has version {version}. Upgrade agent_otel.")
    if messages.is_intact(span, key):
        found: list[Json] = messages.content(span, key)
        try:
            _ = [message.text for message in read_messages(found)]  # Each must be a string.
        except ValueError, LookupError, TypeError, AttributeError:
            raise ValueError(f"{key} was changed after export, at {place}.") from None
        return found
    is_cut, is_there = key in span.strings(names.CONTENT_CUT), key in span.attributes
    if key in span.strings(names.CONTENT_SHED):
        problem = (
            f"{key} was shed at {place}, since the trace had grown too large. "
            "Record it again with a higher AGENT_OTEL_MAX_TRACE_BYTES."
        )
    elif version > 1 or (is_there and not is_cut):
        problem = (
            f"{key} was cut or changed after export, at {place}. Raise the backend's limit "
            "(distributor.max_attribute_bytes in Tempo) to AGENT_OTEL_MAX_CONTENT_BYTES."
        )
    elif is_there:
        problem = f"{key} was cut at {place}: 0.1.0 kept only AGENT_OTEL_MAX_CONTENT_BYTES of it."
    elif is_cut:
        problem = f"{key} was left out at {place}, since the redact function raised an error."
    else:
        problem = (
            f"{place} has no content. Record it with capture_content=True, "
            "or with OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT=SPAN_ONLY."
        )
    raise ValueError(problem)


def read_messages(shown: list[Json]) -> list[Message]:
    """The reverse of `Scrubber.messages`."""
    called: dict[str, str] = {}
    messages = []
    for message in shown:
        parts: list[Part] = []
        for part in (_part(with_stand_in(each), called) for each in message["parts"]):
            if type(part) is Attachment and parts and type(result := parts[-1]) is ToolResult:
                parts[-1] = attrs.evolve(result, attachments=(*result.attachments, part))
            else:
                parts.append(part)
        messages.append(Message(message["role"], parts))
    return messages


def with_stand_in(part: Json) -> Json:
    """Spaces stand in for the rest of a shortened part, since its size decides on compaction."""
    if "digest" not in part:
        return part
    start = body_of(part)
    missing = min(part["bytes"], _MAX_STAND_IN_BYTES) - len(start.encode())
    return {**part, BODIES[part["type"]]: start + " " * missing}


def _part(part: Json, called: dict[str, str]) -> Part:
    """`called` gathers the tool's name for each call id."""
    match kind := part["type"]:
        case "text":
            return Text(part["content"])
        case "reasoning":
            return Reasoning(part["content"])
        case "tool_call":
            name = called[part["id"]] = part["name"]
            if isinstance(part["arguments"], str):
                return ToolCall(part["id"], name, malformed=part["arguments"])
            return ToolCall(part["id"], name, part["arguments"])
        case "tool_call_response":
            return ToolResult(part["id"], called.get(part["id"], ""), part["response"])
        case "server_tool_call":
            return HostedCall(part["id"], part["name"], part[kind]["arguments"])
        case "server_tool_call_response":
            found = part[kind]["tools_found"]
            return HostedResult(
                part["id"], part[kind]["error"], None if found is None else tuple(found)
            )
        case "uri":
            return Attachment(part["mime_type"], url=part["uri"])
        case "blob":  # A trace keeps only the size, so zeros stand in for the bytes.
            size = int(part["content"].removeprefix("<").removesuffix(" bytes>"))
            return Attachment(part["mime_type"], bytes(min(size, _MAX_STAND_IN_BYTES)))
    raise ValueError(kind)
