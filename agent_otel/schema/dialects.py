"""One pass from any schema to the dialect of an API, for tools and for typed output.

A limit that a dialect cannot hold goes into the description, where the model still reads it, and
what the model writes is checked against the original.
Results are cached and shared, so don't change them.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.model import OutputDefinition
from agent_otel.schema import nodes
from agent_otel.schema.parameters import noted, plain_object
from agent_otel.schema.standard import standard


@attrs.frozen(kw_only=True)
class _Rules:
    """What an API takes in one place. None means any."""

    keywords: frozenset[str] | None = None
    root_keywords: frozenset[str] | None = None
    formats: frozenset[str] | None = None
    beside_ref: tuple[str, ...] = ()
    """The keywords that may stand beside a `$ref`."""
    simple_enums: bool = False
    """Whether an enum holds only numbers and strings that are not empty."""
    max_min_items: float = math.inf
    closed: bool = False
    """Whether each value needs a type, each object a fixed set of fields, each list one type."""
    all_required: bool = False
    recursion: bool = True
    required_recursion: bool = True
    """Whether a definition may lead back to itself through a required field."""
    max_optional: float = math.inf
    max_unions: float = math.inf
    max_properties: float = math.inf
    max_enum_values: float = math.inf
    max_depth: float = math.inf


@attrs.frozen(eq=False)
class Dialect:
    tools: _Rules
    output: _Rules


_BASIC = frozenset(
    {"type", "description", "enum", "anyOf", "$ref", "$defs"}
    | {"properties", "required", "additionalProperties", "items"}
)
_LIMITS = frozenset({"minItems", "maxItems", "minimum", "maximum", "format"})
_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
)
_TOOLS = _Rules(beside_ref=("description", "default"))

# Output: "Supported schemas" in OpenAI's guide to structured outputs.
OPENAI = Dialect(
    _TOOLS,
    _Rules(
        keywords=_BASIC
        | _LIMITS
        | {"const", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern"},
        formats=_FORMATS,
        closed=True,
        all_required=True,
        max_properties=5000,
        max_enum_values=1000,
        max_depth=10,
    ),
)

# Output: platform.claude.com/docs/en/build-with-claude/structured-outputs
_CLAUDE_OUTPUT = _Rules(
    keywords=_BASIC | {"title", "default", "const", "format", "minItems"},
    formats=_FORMATS | {"uri"},
    max_min_items=1,
    closed=True,
    recursion=False,
)
CLAUDE = Dialect(_TOOLS, attrs.evolve(_CLAUDE_OUTPUT, max_optional=24, max_unions=16))
CLAUDE_WIDE = Dialect(_TOOLS, _CLAUDE_OUTPUT)
"""For the models whose structured output has no limit on optional fields and unions."""

BEDROCK = Dialect(
    attrs.evolve(_TOOLS, root_keywords=frozenset({"type", "properties", "required", "$defs"})),
    _CLAUDE_OUTPUT,
)
"""For Converse's models other than Claude."""

# The reference of `responseJsonSchema`, and for tools that of `Schema` too.
_GEMINI_KEYWORDS = _BASIC | _LIMITS | {"title", "prefixItems", "propertyOrdering"}
_GEMINI_OUTPUT = _Rules(keywords=_GEMINI_KEYWORDS, simple_enums=True, required_recursion=False)
GEMINI = Dialect(
    attrs.evolve(
        _GEMINI_OUTPUT,
        keywords=_GEMINI_KEYWORDS | {"default", "pattern", "minLength", "maxLength"},
        beside_ref=_TOOLS.beside_ref,
    ),
    _GEMINI_OUTPUT,
)


def tool_schema(parameters: Mapping[str, Any], dialect: Dialect) -> Json:
    """A tool's parameters as the API takes them."""
    # The JSON is the key, since services build equal schemas anew for each request.
    return _tool_schema(codec.encode(parameters), dialect.tools)


def output_schema(output: OutputDefinition, dialect: Dialect) -> Json | None:
    """The schema for the API to enforce, or None if that would fail or forbid a right answer."""
    return _output_schema(codec.encode(output.schema), dialect.output)


@functools.lru_cache(maxsize=16384)
def _tool_schema(text: bytes, rules: _Rules) -> Json:
    root = _Writer(plain_object(standard(codec.decode(text))), rules).write()
    return nodes.without(root, *root.keys() - rules.root_keywords) if rules.root_keywords else root


@functools.lru_cache(maxsize=1024)
def _output_schema(text: bytes, rules: _Rules) -> Json | None:
    try:
        written = _Writer(standard(codec.decode(text)), rules).write()
    except _Inexpressible:
        return None
    return written if _within_limits(written, rules) else None


class _Inexpressible(Exception):
    """The API would refuse the schema, or forbid answers that it allows."""


_NEVER: tuple[object, ...] = (False, {"not": {}})
_TYPE_NEEDED = {"properties": "object", "required": "object", "items": "array"}


class _Writer:
    """Writes one standard schema by one set of rules."""

    def __init__(self, schema: Json, rules: _Rules) -> None:
        self._rules = rules
        schema = nodes.inlined(_without_unused(schema), max_repeated=300)
        self._root = nodes.without(schema, "$defs")
        self._definitions: Json = schema.get("$defs", {})

    def write(self) -> Json:
        root, definitions = self._node(self._root), {}
        for name, definition in self._definitions.items():
            definitions[name] = self._node(definition)
            if self._is_recursive(name):
                if not self._rules.recursion:
                    raise _Inexpressible
                if not self._rules.required_recursion:
                    definitions[name] = self._with_optional_loops(definitions[name], name)
        return _without_unused(root | {"$defs": definitions})

    def _is_recursive(self, name: str) -> bool:
        return name in nodes.reachable(self._definitions[name], self._definitions)

    def _node(self, node: Json) -> Json:
        rules = self._rules
        node = self._simplified(node)
        if "$ref" in node:
            return {key: node[key] for key in ("$ref", *rules.beside_ref) if key in node}
        if rules.closed:
            _check_closed(node)
        if rules.all_required and "object" in nodes.types_of(node):
            _require_all(node)
        if "const" in node and not self._takes("const", node["const"]):
            node["enum"] = [node.pop("const")]
        if unsaid := {k: node.pop(k) for k in list(node) if not self._takes(k, node[k])}:
            node = _with_limits(node, unsaid)
        return nodes.map_children(node, self._node)

    def _simplified(self, given: Json) -> Json:
        """A copy of one node, without the forms that some API or server refuses."""
        node = dict(given)
        for part in node.pop("allOf", ()):
            opened = self._opened(part)
            # One node has room for one `if`, and each `then` belongs to its own.
            rule: Json = {key: opened.pop(key) for key in ("if", "then", "else") if key in opened}
            node = _with_limits(nodes.merged(opened, node), rule)
        if "$ref" in node and nodes.target(node) not in self._definitions:
            del node["$ref"]
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if "anyOf" in node:
            node["anyOf"] = [_as_dict(each) for each in node["anyOf"] if each not in _NEVER] or [{}]
        if kinds := nodes.types_of(node):
            node = nodes.without(node, *(k for k in _TYPE_NEEDED if _TYPE_NEEDED[k] not in kinds))
        if "properties" in node or "required" in node:
            fields = node.get("properties", {})
            fields = {name: _as_dict(f) for name, f in fields.items() if f not in _NEVER}
            missing = [name for name in node.get("required", ()) if name not in fields]
            node["properties"] = fields | {name: {} for name in missing}
        if "array" in kinds:
            _give_items(node)
        return node

    def _opened(self, given: Any) -> Json:
        """A part of an `allOf`, merged with the definition that it names, unless that recurs."""
        part = self._simplified(_as_dict(given))
        name = nodes.target(part)
        if name is None or self._is_recursive(name):
            return part
        return nodes.merged(self._opened(self._definitions[name]), nodes.without(part, "$ref"))

    def _takes(self, key: str, value: Any) -> bool:
        rules = self._rules
        if rules.keywords is not None and key not in rules.keywords:
            return False
        match key:
            case "format":
                return rules.formats is None or value in rules.formats
            case "pattern":
                return _is_portable(value)
            case "patternProperties":
                return all(map(_is_portable, value))
            case "unevaluatedItems" | "unevaluatedProperties":
                return False  # They depend on the parts that have been merged or taken out.
            case "minItems":
                return bool(value <= rules.max_min_items)
            case "enum" if rules.simple_enums:
                return all(type(each) in (str, int, float) and each != "" for each in value)
        return True

    def _with_optional_loops(self, node: Json, name: str) -> Json:
        """The node, with each field that leads back to the definition `name` made optional."""
        node = nodes.map_children(node, lambda child: self._with_optional_loops(child, name))
        looping = [
            field
            for field in node.get("required", ())
            if name in nodes.reachable(node["properties"][field], self._definitions)
        ]
        if not looping:
            return node
        node["required"] = [field for field in node["required"] if field not in looping]
        return _with_limits(node, {"required": looping})


def _with_limits(node: Json, limits: Json) -> Json:
    """The node, with keywords that it cannot hold stated in its description."""
    if "patternProperties" in limits:  # Without it, this would forbid the fields that it allowed.
        node = nodes.without(node, "additionalProperties")
    if "default" in limits and limits["default"] is None:
        limits = nodes.without(limits, "default")
    return noted(node, codec.encode(limits).decode()) if limits else node


def _without_unused(schema: Json) -> Json:
    root, definitions = nodes.without(schema, "$defs"), schema.get("$defs")
    if not (definitions and (used := nodes.reachable(root, definitions))):
        return root
    return root | {"$defs": {name: d for name, d in definitions.items() if name in used}}


def _as_dict(schema: Any) -> Json:
    return schema if isinstance(schema, dict) else {}


def _give_items(node: Json) -> None:
    """OpenAI and Gemini refuse an array without `items`, even a tuple."""
    if first := node.get("prefixItems"):
        first = node["prefixItems"] = [_as_dict(each) for each in first]
        if node.get("items") is False:
            node["maxItems"] = min(node.get("maxItems", math.inf), len(first))
        if node.get("maxItems", math.inf) <= len(first):
            forms = [each for n, each in enumerate(first) if each not in first[:n]]
            node["items"] = forms[0] if len(forms) == 1 else {"anyOf": forms}
    node["items"] = _as_dict(node.get("items"))


def _check_closed(node: Json) -> None:
    kinds = nodes.types_of(node)
    is_map = "object" in kinds and node.get("additionalProperties") is not False
    is_untyped = not node.keys() & {"type", "anyOf"}
    if is_map or is_untyped or node.keys() & {"prefixItems", "patternProperties"}:
        raise _Inexpressible


def _require_all(node: Json) -> None:
    """Require every field, provided that the model has some way to say "nothing" in each."""
    fields = node.setdefault("properties", {})
    for name, field in fields.items():
        kinds = {kind for each in field.get("anyOf", [field]) for kind in nodes.types_of(each)}
        if not (
            name in node.get("required", ()) or "default" in field or kinds & {"null", "array"}
        ):
            raise _Inexpressible
    node["required"] = list(fields)


# Look-around, named and atomic groups, flags, back-references, Python's own anchors, and NUL.
_NOT_PORTABLE = re.compile(r"\(\?(?!:)|\\[0-9AZk]")


def _is_portable(pattern: str) -> bool:
    """Whether the regular expression is one that every API's engine reads."""
    if _NOT_PORTABLE.search(pattern.replace("\\\\", "")) or "[[" in pattern:
        return False
    try:
        re.compile(pattern)
    except re.error, OverflowError, Warning:
        return False
    return True


def _within_limits(schema: Json, rules: _Rules) -> bool:
    every = list(nodes.walk(schema))
    fields = [field for node in every for field in node.get("properties", {}).values()]
    required = sum(len(node.get("required", ())) for node in every)
    unions = sum("anyOf" in field or len(nodes.types_of(field)) > 1 for field in fields)
    return (
        len(fields) <= rules.max_properties
        and len(fields) - required <= rules.max_optional
        and unions <= rules.max_unions
        and sum(len(node.get("enum", ())) for node in every) <= rules.max_enum_values
        and _depth(schema) <= rules.max_depth
    )


def _depth(node: Json) -> int:
    return ("properties" in node) + max(map(_depth, nodes.children(node)), default=0)
