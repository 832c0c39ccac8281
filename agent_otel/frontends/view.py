"""What a client may see. Arguments, results and error text reach a protocol only through `Show`."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, Literal

import attrs

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Message, Reasoning, ToolResult
from agent_otel.runtime.run import trace_id_of

STORED = "stored-"
"""How the ids of a history's messages begin."""
FAILED = "The tool failed."


def _which_tools(given: bool | Collection[str]) -> bool | frozenset[str]:
    if isinstance(given, str) or not isinstance(given, bool | Collection):
        raise ConfigurationError(
            f"Show takes True, False or a list of tools' names, not {given!r}."
        )
    return given if isinstance(given, bool) else frozenset(given)


@attrs.frozen(kw_only=True)
class Show:
    """What a client gets besides text, progress, tools' names and states, and what it must approve.

    `arguments` and `results` are True for every tool, or the names of some.
    """

    arguments: bool | frozenset[str] = attrs.field(default=False, converter=_which_tools)
    results: bool | frozenset[str] = attrs.field(default=False, converter=_which_tools)
    errors: bool = False
    reasoning: bool = True


DEFAULT_SHOW = Show()


def covers(tools: bool | frozenset[str], name: str) -> bool:
    return tools if isinstance(tools, bool) else name in tools


@attrs.define(eq=False)
class Call:
    """A tool call on a client's screen. What the client may not see is left empty."""

    id: str
    name: str
    arguments: Mapping[str, Any] = attrs.Factory(dict)
    state: Literal["running", "waiting", "done", "failed", "denied"] = "running"
    output: str = ""
    approval_id: str | None = None

    def finish(self, result: ToolResult, show: Show, in_brief: str = FAILED) -> None:
        """`in_brief` is all that is said of an error, unless the client may see its text."""
        if result.is_error:
            self.state = "failed"
            self.output = result.content if show.errors else in_brief
        else:
            self.state = "done"
            self.output = result.content if covers(show.results, self.name) else ""

    def deny(self) -> None:
        self.state, self.output = "denied", "This call was denied."

    def stands_for(self, call_id: str, name: str) -> bool:
        """Whether this is the run's call, with or without the number that `distinct_id` adds."""
        return self.name == name and call_id in (self.id, self.id.rpartition("~")[0])


def distinct_id(call_id: str, taken: set[str]) -> str:
    """Clients merge calls that share an id, and some servers name every call `call_0`."""
    shown, number = call_id, len(taken)
    while shown in taken:
        shown, number = f"{call_id}~{number}", number + 1
    taken.add(shown)
    return shown


def reasoning_of(answer: Message) -> str:
    return "".join(part.text for part in answer.parts if type(part) is Reasoning)


def run_metadata(origin: Mapping[str, str]) -> codec.Json:
    known = {"invocationId": origin.get("invocation_id"), "traceId": trace_id_of(origin)}
    return {name: value for name, value in known.items() if value}


def as_data(text: str) -> Any:
    """The object or the list that `text` is the JSON of, or else `text`."""
    if text.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return codec.decode(codec.encode(codec.decode(text)))  # This leaves no NaN.
    return text
