"""What Claude models accept: settings by generation, and output schemas."""

from __future__ import annotations

import re
from typing import Any

from agent_otel import codec
from agent_otel.codec import Json
from agent_otel.tools import shapes

# The API requires a limit. With the largest budget it is 32,000, which every Claude 4 allows.
ANSWER_TOKENS = 16_000
THINKING_TOKENS = {"low": 2_000, "medium": 8_000, "high": 16_000}
_LEAST_BUDGET = 1_024

_VERSION = re.compile(r"claude-(?:([a-z]+)-)?(\d+)(?:[-.](\d\d?)(?!\d))?")


class Generation:
    """What a model's name tells of it. A name that is not Claude's is taken as Claude 4.6."""

    def __init__(self, model: str) -> None:
        named = _VERSION.search(model)
        version = (int(named[2]), int(named[3] or 0)) if named else (4, 6)
        frontier = named is not None and named[1] in ("fable", "mythos")
        self.takes_schema = version >= (4, 5)
        self.thinks_adaptively = version >= (4, 6)
        self.takes_temperature = version < (4, 7)
        self.always_thinks = frontier or version >= (5, 5)
        self.binds_thinking = version >= ((5, 1) if frontier else (5, 5))

    def thinking(self, effort: str | None, max_tokens: int) -> Json | None:
        """The `thinking` field for a neutral effort. None leaves the model's default."""
        if effort is None:
            return None
        if effort == "none":
            return None if self.always_thinks else {"type": "disabled"}
        if self.thinks_adaptively:
            return {"type": "adaptive"}
        # A budget counts towards the limit, so half is left for the answer.
        budget = max(_LEAST_BUDGET, min(THINKING_TOKENS[effort], max_tokens // 2))
        return {"type": "enabled", "budget_tokens": budget} if budget < max_tokens else None

    def effort(self, effort: str | None) -> str | None:
        """The `output_config.effort` for a neutral effort."""
        if effort == "none":
            return "low" if self.always_thinks else None
        return effort if self.thinks_adaptively else None


_KEYWORDS = frozenset(
    {"type", "title", "description", "default", "enum", "const", "anyOf", "$ref", "$defs"}
    | {"properties", "required", "additionalProperties", "items"}
)
_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"}
)


class _Inexpressible(Exception):
    """Claude's grammar would refuse the schema, or forbid answers that it allows."""


def output_schema(schema: Json) -> Json | None:
    """The schema as structured output takes it, or None for recursion, maps, tuples and `Any`."""
    try:
        _check_finite(schema, schema.get("$defs", {}), {})
        return _reduce(schema)
    except _Inexpressible:
        return None


def _check_finite(node: Json, definitions: Json, finished: dict[str, bool]) -> Json:
    if "$ref" in node:
        name = node["$ref"].removeprefix("#/$defs/")
        if name not in definitions or finished.get(name) is False:
            raise _Inexpressible
        if name not in finished:
            finished[name] = False
            _check_finite(definitions[name], definitions, finished)
            finished[name] = True
    return shapes.map_children(node, lambda child: _check_finite(child, definitions, finished))


def _reduce(schema: Json) -> Json:
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    node = {("anyOf" if key == "oneOf" else key): value for key, value in schema.items()}
    is_map = node.get("type") == "object" and node.get("additionalProperties") is not False
    is_loose = node.get("type") == "array" and not node.get("items")
    if is_map or is_loose or not node.keys() & {"type", "anyOf", "enum", "const"}:
        raise _Inexpressible
    node.pop("discriminator", None)
    if limits := {key: node.pop(key) for key in list(node) if not _accepted(key, node[key])}:
        # The model still reads the limits, and its answer is checked against them.
        told = codec.encode(limits).decode()
        node["description"] = f"{node.get('description', '')} {told}".strip()
    return shapes.map_children(node, _reduce)


def _accepted(key: str, value: Any) -> bool:
    if key == "format":
        return value in _FORMATS
    return key in _KEYWORDS or (key == "minItems" and value <= 1)
