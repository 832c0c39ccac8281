"""Walking and combining JSON Schemas whose every `$ref` points into the root's `$defs`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from agent_otel.core.codec import Json

DEFS = "#/$defs/"

# The keywords that hold other schemas: by name, in a list, or alone.
NAMED = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs"})
LISTED = frozenset({"anyOf", "oneOf", "allOf", "prefixItems"})
SINGLE = frozenset(
    {"items", "additionalProperties", "propertyNames", "contains", "contentSchema"}
    | {"not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
)


def map_children(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy with `change` applied to each schema directly inside. Defaults and names are data."""

    def apply(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    copy = dict(schema)
    for key, value in schema.items():
        if key in NAMED:
            copy[key] = {name: apply(child) for name, child in value.items()}
        elif key in LISTED:
            copy[key] = [apply(child) for child in value]
        elif key in SINGLE:
            copy[key] = apply(value)
    return copy


def children(schema: Json) -> Iterator[Json]:
    for key, value in schema.items():
        if key in NAMED or key in LISTED or key in SINGLE:
            inner = value.values() if key in NAMED else value if key in LISTED else [value]
            yield from (child for child in inner if isinstance(child, dict))


def walk(schema: Json) -> Iterator[Json]:
    """The schema and all those written inside it. References are not followed."""
    found = [schema]
    for node in found:
        yield node
        found.extend(children(node))


def target(node: Json) -> str | None:
    """The name of the definition that a node refers to."""
    return str(node["$ref"]).removeprefix(DEFS) if "$ref" in node else None


def references(schema: Json) -> list[str]:
    return [name for node in walk(schema) if (name := target(node)) is not None]


def reachable(schema: Json, definitions: Json) -> set[str]:
    """The definitions that a schema leads to, directly or through others."""
    found: set[str] = set()
    waiting = references(schema)
    while waiting:
        if (name := waiting.pop()) in definitions and name not in found:
            found.add(name)
            waiting += references(definitions[name])
    return found


def types_of(node: Json) -> list[str]:
    kind = node.get("type", [])
    return [kind] if isinstance(kind, str) else list(kind)


def merged(first: Json, second: Json) -> Json:
    """One schema with the fields of both. Where other keywords differ, the second's hold."""
    both = first | second
    if "properties" in first and "properties" in second:
        fields = both["properties"] = dict(first["properties"])
        for name, field in second["properties"].items():
            known = fields.get(name)
            mergeable = isinstance(known, dict) and isinstance(field, dict)
            fields[name] = merged(fields[name], field) if mergeable else field
    if "required" in first and "required" in second:
        both["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return both


def inlined(schema: Json, max_repeated: float = math.inf) -> Json:
    """The schema with its definitions written in place, which the most servers understand.

    One that is used twice stays if it refers to others, since writing it out might never end, or
    if its copies would add more than `max_repeated` characters.
    """
    uses = Counter(references(schema))
    definitions = schema.get("$defs", {})
    shared = {
        name: d
        for name, d in definitions.items()
        if uses[name] > 1 and (references(d) or len(repr(d)) * (uses[name] - 1) > max_repeated)
    }

    def expand(node: Json) -> Json:
        return merged(definitions[target(node)], without(node, "$ref"))

    def write(node: Json) -> Json:
        while target(node) in definitions and target(node) not in shared:
            node = expand(node)
        return map_children(node, write)

    root = without(schema, "$defs")
    root = write(expand(root) if target(root) in definitions else root)
    return root | {"$defs": {name: write(d) for name, d in shared.items()}} if shared else root


def without(node: Json, *keywords: str) -> Json:
    return {key: value for key, value in node.items() if key not in keywords}
