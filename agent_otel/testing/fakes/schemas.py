"""What OpenAI and Claude refuse in a JSON Schema, in their words."""

import graphlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from agent_otel.core.codec import Json
from agent_otel.testing.fakes.wire import Refusal, require

_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_UNIONS = ("oneOf", "anyOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_TYPE_KEYS = {"type", "$ref", "enum", "const", *_UNIONS}
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_NOT_STRICT_AT_OPENAI = (
    "oneOf allOf not if then else dependentRequired dependentSchemas patternProperties "
    "propertyNames unevaluatedProperties minProperties maxProperties uniqueItems contains"
)
_NOT_STRICT_FOR_CLAUDE = (
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf maxItems uniqueItems contains "
    "oneOf not prefixItems patternProperties propertyNames minProperties maxProperties"
)


@attrs.frozen
class Node:
    schema: Json
    path: tuple[str, ...]
    depth: int
    """How many objects it is a property of."""

    def is_a(self, kind: str) -> bool:
        given = self.schema.get("type")
        return kind in given if isinstance(given, list) else given == kind


def nodes(schema: Any, path: tuple[str, ...] = (), depth: int = 0) -> Iterator[Node]:
    """A schema and every schema inside it. References are not followed."""
    if not isinstance(schema, dict):
        return
    yield Node(schema, path, depth)
    for key, value in schema.items():
        if key in ("properties", *_DEFINITIONS):
            for name, inner in value.items():
                yield from nodes(inner, (*path, key, name), depth + (key == "properties"))
        elif key in (*_UNIONS, "prefixItems"):
            for at, inner in enumerate(value):
                yield from nodes(inner, (*path, key, str(at)), depth)
        elif key in ("items", "additionalProperties"):
            yield from nodes(value, (*path, key), depth)


def _misfits(schema: Json) -> Iterator[str]:
    """Keywords as only older drafts, or no draft, write them."""
    for key in ("exclusiveMinimum", "exclusiveMaximum"):
        if isinstance(schema.get(key), bool):
            yield f"{schema[key]} is not of type 'number'"
    if not isinstance(schema.get("required", []), list):
        yield f"{schema['required']!r} is not of type 'array'"
    if isinstance(schema.get("items"), list):
        yield f"{schema['items']!r} is not of type 'object', 'boolean'"
    kinds = schema.get("type", [])
    if any(kind not in _TYPES for kind in (kinds if isinstance(kinds, list) else [kinds])):
        yield f"{kinds!r} is not valid under any of the given schemas"


def check_openai_function(function: Json, param: str) -> None:
    schema = function.get("parameters")
    if schema and (fault := next(_openai_faults(schema, bool(function.get("strict"))), None)):
        message = f"Invalid schema for function {function['name']!r}: {fault}."
        raise Refusal(message, code="invalid_function_parameters", param=param)


def check_openai_output(output: Json, param: str) -> None:
    if fault := next(_openai_faults(output["schema"], bool(output.get("strict"))), None):
        message = f"Invalid schema for response_format {output['name']!r}: {fault}."
        raise Refusal(message, code="invalid_json_schema", param=param)


def _openai_faults(root: Json, strict: bool) -> Iterator[str]:
    if (kind := root.get("type")) != "object":
        yield f"""schema must be a JSON Schema of 'type: "object"', got 'type: "{kind}"'"""
    if root.keys() & {*_UNIONS, "enum", "not"}:
        yield (
            "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at "
            "the top level"
        )
    count = 0
    for node in nodes(root):
        count += len(node.schema.get("properties", ()))
        yield from _misfits(node.schema)
        if node.is_a("array") and "items" not in node.schema:
            yield f"In context={node.path}, array schema missing items"
        if strict:
            yield from (f"In context={node.path}, {fault}" for fault in _strict_openai_faults(node))
    if strict and count > 5000:
        yield f"{count} parameters exceeds limit of 5000"


def _strict_openai_faults(node: Node) -> Iterator[str]:
    schema = node.schema
    yield from (f"{k!r} is not permitted" for k in _NOT_STRICT_AT_OPENAI.split() if k in schema)
    if not schema.keys() & _TYPE_KEYS:
        yield "schema must have a 'type' key"
    if "$ref" in schema and len(schema) > 1:
        yield f"$ref cannot have keywords {schema.keys() - {'$ref'}}"
    if schema.get("format", "date") not in _FORMATS and node.is_a("string"):
        yield f"{schema['format']!r} is not a valid format"
    if _LOOK_AROUND.search(schema.get("pattern", "")):
        yield "regex lookaround is not supported"
    if node.is_a("object") and schema.get("additionalProperties") is not False:
        yield "'additionalProperties' is required to be supplied and to be false"
    for name in schema.get("properties", {}).keys() - set(schema.get("required", ())):
        yield (
            "'required' is required to be supplied and to be an array including every key in "
            f"properties. Missing {name!r}"
        )
    if node.depth > 10:
        yield f"{node.depth} levels of nesting exceeds limit of 10"


def check_claude_tool(schema: Json, at: int) -> None:
    where = f"tools.{at}.custom.input_schema"
    require(schema.get("type") == "object", f"{where}.type: Input should be 'object'")
    require(
        not schema.keys() & _UNIONS,
        f"{where}: input_schema does not support oneOf, allOf, or anyOf at the top level",
    )
    legal = "^[a-zA-Z0-9_.-]{1,64}$"
    require(
        all(re.fullmatch(legal, name) for name in schema.get("properties", ())),
        f"{where}.properties: Property keys should match pattern {legal!r}",
    )
    require(
        not any(fault for node in nodes(schema) for fault in _misfits(node.schema)),
        f"{where}: JSON schema is invalid. It must match JSON Schema draft 2020-12",
    )


def check_claude_grammar(schemas: Sequence[Json], counts_properties: bool) -> None:
    """The strict schemas of one request, which Claude compiles together."""
    optional = unions = 0
    for root in schemas:
        if fault := next(_grammar_faults(root), None):
            raise Refusal(f"output_config.format.schema: {fault}")
        # What stands behind a `$ref` is not counted.
        for node in nodes({k: v for k, v in root.items() if k not in _DEFINITIONS}):
            for name, inner in node.schema.get("properties", {}).items():
                optional += name not in node.schema.get("required", ())
                unions += "anyOf" in inner or isinstance(inner.get("type"), list)
    require(
        optional <= 24 or not counts_properties,
        f"Schemas contains too many optional parameters ({optional}), which would make grammar "
        "compilation inefficient. Reduce the number of optional parameters in your tool schemas "
        "(limit: 24).",
    )
    require(
        unions <= 16 or not counts_properties,
        f"Schemas contains too many parameters with union types ({unions} parameters with type "
        "arrays or anyOf). This causes exponential compilation cost. Reduce the number of nullable "
        "or union-typed parameters (limit: 16 parameters with unions).",
    )


def _grammar_faults(root: Json) -> Iterator[str]:
    references: dict[str, set[str]] = {}
    for node in nodes(root):
        schema, kind = node.schema, node.schema.get("type")
        if keys := [key for key in _NOT_STRICT_FOR_CLAUDE.split() if key in schema]:
            yield f"For {kind!r} type, properties {', '.join(keys)} are not supported"
        if schema.get("minItems", 0) > 1:
            yield "For 'array' type, 'minItems' values other than 0 or 1 are not supported"
        if node.is_a("object") and schema.get("additionalProperties") is not False:
            yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
        if schema.get("format", "uri") not in ("uri", *_FORMATS) and node.is_a("string"):
            yield f"For 'string' type, format {schema['format']!r} is not supported"
        if _LOOK_AROUND.search(schema.get("pattern", "")):
            yield "Unsupported regex feature in pattern field"
        if not schema.keys() & _TYPE_KEYS:
            yield "Empty schema ({}) that accepts any JSON value is not supported"
        if "$ref" in schema:
            references.setdefault("/".join(("#", *node.path[:2])), set()).add(schema["$ref"])
    try:
        graphlib.TopologicalSorter(references).prepare()
    except graphlib.CycleError:
        yield "Circular reference detected in schema definitions"
