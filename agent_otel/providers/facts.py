"""What a model takes, looked up by its name in `facts.toml`."""

import functools
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import msgspec

from agent_otel.core.errors import ConfigurationError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
WhenReasoning = Literal["always", "unless_reasoning", "never"]

_VERSION = re.compile(r"(\d)(?:[-.](\d\d?)(?![\dbk]))?")  # Not a date, nor a size such as 8b.
_ROW_KEYS = frozenset({"source", "name", "since", "before", "format", "provider"})


@attrs.frozen(kw_only=True, cache_hash=True)
class Facts:
    """The defaults are for a model of which nothing is known: it is sent all that was asked."""

    maker: str = ""
    context_window: int | None = None
    """The most tokens that a prompt may have."""
    max_output: int | None = None
    max_completion_tokens: bool = False
    """Whether Chat Completions wants that name for `max_tokens`."""
    temperature: WhenReasoning = "always"
    forced_choice: WhenReasoning = "always"

    efforts: tuple[Effort, ...] | None = None
    """The reasoning efforts that it takes. None is any."""
    reasons: bool = False
    """Whether it reasons at length unless told not to."""
    thinking_budget: bool = False
    """Whether an effort is given as a number of tokens."""
    least_budget: int = 0
    summaries: bool = False
    """Whether its reasoning is shown only on request."""
    binds_thinking: bool = False
    """Whether it refuses its earlier thinking once the prompt before that has changed."""
    replays_reasoning: bool = True
    calls_need_reasoning: bool = False
    """Whether each earlier reply with calls must have `reasoning_content`, if only empty."""
    tools_while_reasoning: bool = True

    output_schema: Literal["always", "without_tools", "never"] = "always"
    """When the API can enforce an output schema. At other times the instructions state it."""
    refused_outputs: tuple[str, ...] = ()
    """The names of output types whose schemas it has refused."""
    wide_schemas: bool = False
    """Whether Claude's limits on optional fields and unions are lifted."""
    json_mode: bool = True

    tool_search: bool = True
    namespaces: bool = True
    """Whether many deferred tools go to OpenAI in groups."""

    caching: Literal["marks", "automatic", "key", "unasked"] = "unasked"
    """What asks for the cache: marks in the prompt, one field that moves a mark, or a key."""
    cache_breakpoints: bool = False
    """Whether OpenAI stores only whole prompts, and what comes before a breakpoint."""
    instructions_in_input: bool = False
    """Whether OpenAI's `instructions` field would fall outside the cached prefix."""
    keeps_tool_choice: bool = True
    """Whether a long cached history keeps its `tool_choice`, and gets an instruction first."""
    streaming: Literal["when_long", "always", "on_request"] = "when_long"
    """When a reply is streamed although the caller does not stream."""


@functools.lru_cache(maxsize=512)
def look_up(name: str, format: str, provider: str) -> Facts:
    name = name.lower()
    known: dict[str, Any] = {}
    for family, rows in _table().items():
        if found := re.search(family, name):
            version = _version(name[found.end() :])
            for row in rows:
                if _applies(row, name, version, format, provider):
                    known |= {key: row[key] for key in row.keys() - _ROW_KEYS}
    return _checked(known)


def overridden(facts: Facts, own: Mapping[str, Any]) -> Facts:
    """`facts`, under a user's own."""
    names = attrs.fields_dict(Facts)
    if unknown := [name for name in own if name not in names]:
        raise ConfigurationError(f"There is no fact {unknown[0]!r}: use {', '.join(names)}.")
    try:
        return _checked(attrs.asdict(facts) | dict(own))
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"facts= has a wrong value: {error}.") from error


def _checked(fields: dict[str, Any]) -> Facts:
    # Copied, since msgspec skips the `__init__` that prepares the cached hash.
    return attrs.evolve(msgspec.convert(fields, Facts))


@functools.cache
def _table() -> dict[str, list[dict[str, Any]]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def _version(text: str) -> tuple[int, int] | None:
    found = _VERSION.search(text)
    return (int(found[1]), int(found[2] or 0)) if found else None


def _applies(
    row: dict[str, Any], name: str, version: tuple[int, int] | None, format: str, provider: str
) -> bool:
    since, before = _version(row.get("since", "")), _version(row.get("before", ""))
    return (
        row.get("format", format) == format
        and provider in row.get("provider", [provider])
        and (since is None or (version is not None and version >= since))
        and (before is None or (version is not None and version < before))
        and re.search(row.get("name", ""), name) is not None
    )
