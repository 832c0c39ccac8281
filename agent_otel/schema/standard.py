"""Any schema as valid JSON Schema 2020-12 that means the same.

Servers send drafts 3 to 7, OpenAPI, Gemini's declarations, and schemas with plain mistakes. Both
the checking of arguments and the dialects start from this one form.
"""

import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from agent_otel.core.codec import Json
from agent_otel.schema import nodes

_TYPES = {name: name for name in ("object", "array", "string", "number", "integer", "boolean")}
_TYPES |= {"null": "null", "dict": "object", "list": "array", "str": "string", "text": "string"}
_TYPES |= {"float": "number", "double": "number", "int": "integer", "bool": "boolean"}

_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_COUNTS |= {"minContains", "maxContains"}
_EXCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_NUMBERS = {*_EXCLUSIVE, *_EXCLUSIVE.values(), "multipleOf"}
_TEXTS = ("$ref", "title", "description", "format", "pattern", "contentEncoding")

# A keyword whose value is of another type says nothing, and an API would refuse it.
_VALUE_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys((*_TEXTS, "contentMediaType"), str),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), bool),
    **dict.fromkeys(("enum", "examples", "required", *nodes.LISTED), list),
    **dict.fromkeys(("dependentRequired", *nodes.NAMED), dict),
    **dict.fromkeys(nodes.SINGLE, (dict, bool, str)),
}
_IDS = ("$id", "id")
_ANCHORS = ("$anchor", "$dynamicAnchor")
# These are of no use once references are resolved and older keywords are rewritten.
_RESOLVED = frozenset(
    {*_IDS, *_ANCHORS, "$recursiveAnchor", "$schema", "$comment", "$defs", "definitions"}
    | {"components", "discriminator", "nullable", "additionalItems", "dependencies"}
)


def standard(schema: Json) -> Json:
    """References point into `$defs`, which has only what is used. One that leads nowhere stays."""
    return _Reader(schema).read()


class _Reader:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._names: dict[str, str] = {}
        self._targets: list[tuple[str, Any]] = []

    def read(self) -> Json:
        root: Json = self._node(self._root)
        definitions: Json = {}
        for name, target in self._targets:  # The list grows as references are met.
            definitions[name] = self._node({"allOf": [target]} if type(target) is bool else target)
        return root | {"$defs": definitions} if definitions else root

    def _node(self, given: Any) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):  # Such as "string" for {"type": "string"}.
            given = {"type": given}
        node: Json = {}
        for key, value in _modern(given).items():
            if not _is_usable(key, value):
                continue
            if key in nodes.NAMED:
                value = {name: self._node(child) for name, child in value.items()}
            elif key in nodes.LISTED:
                value = [self._node(child) for child in value] or None
            elif key in nodes.SINGLE:
                value = self._node(value)
            elif key == "$ref":
                value = self._reference(value)
            else:
                value = _mended(key, value)
            if value is not None or key in ("default", "const"):
                node[key] = value
        return _or_null(node) if given.get("nullable") is True else node

    def _reference(self, pointer: str) -> str:
        if pointer not in self._names:
            target = self._find(pointer)
            if target is None:
                return pointer
            name = re.sub(r"[^A-Za-z0-9_.-]", "", pointer.rpartition("/")[2]) or "root"
            if name in self._names.values():
                name += f"-{len(self._names)}"
            self._names[pointer] = name
            self._targets.append((name, target))
        return nodes.DEFS + self._names[pointer]

    def _find(self, pointer: str) -> Any:
        base, _, fragment = unquote(pointer).partition("#")
        found: Any = self._named(_IDS, base) if base else self._root
        if fragment and not fragment.startswith("/"):
            return self._named(_ANCHORS, fragment) or self._named(_IDS, f"#{fragment}")
        try:
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except LookupError, TypeError, ValueError:
            return None
        return found

    def _named(self, keywords: tuple[str, ...], value: str) -> Json | None:
        """The first schema that has `value` as its id or anchor."""
        return next((o for o in _objects(self._root) if value in map(o.get, keywords)), None)


def _objects(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item)


def _modern(given: Json) -> Json:
    """One node, with the keywords of older drafts rewritten."""
    node = dict(given)
    for key in node.keys() & {"$dynamicRef", "$recursiveRef"}:
        node["$ref"] = node.pop(key)
    for exclusive, limit in _EXCLUSIVE.items():
        if node.get(exclusive) is True:
            node[exclusive] = node.pop(limit, None)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems")
    if isinstance(node.get("dependencies"), dict):
        for name, needs in node["dependencies"].items():
            key = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            known = node.get(key)
            node[key] = (known if isinstance(known, dict) else {}) | {name: needs}
    if isinstance(fields := node.get("properties"), dict):
        marked = [k for k, f in fields.items() if isinstance(f, dict) and f.get("required") is True]
        if marked:
            listed = node.get("required")
            node["required"] = [*listed, *marked] if isinstance(listed, list) else marked
    return node


def _is_usable(key: str, value: object) -> bool:
    return key not in _RESOLVED and isinstance(value, _VALUE_TYPES.get(key, object))


def _mended(key: str, value: Any) -> Any:
    """A keyword's value as the standard wants it, or None if it says nothing."""
    if key == "type":
        names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
        if value is None or not all(name in _TYPES for name in names):
            return None  # Such as "any".
        kinds = list(dict.fromkeys(_TYPES[name] for name in names))
        return kinds[0] if len(kinds) == 1 else kinds or None
    if key == "required":
        return list(dict.fromkeys(name for name in value if isinstance(name, str)))
    if key == "dependentRequired":
        return {k: _mended("required", v) for k, v in value.items() if isinstance(v, list)}
    if key == "enum":
        return list({repr(choice): choice for choice in value}.values()) or None
    if key in _COUNTS or key in _NUMBERS:
        if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?", value):
            value = float(value) if "." in value else int(value)
        is_finite = type(value) in (int, float) and abs(value) < math.inf
        if not is_finite or (key == "multipleOf" and value <= 0):
            return None
        if key in _COUNTS:
            return int(value) if value >= 0 else None
    return value


def _or_null(node: Json) -> Json:
    """OpenAPI's `nullable`."""
    if node.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const"}:
        notes: Json = {key: node[key] for key in ("description", "default") if key in node}
        return {"anyOf": [nodes.without(node, *notes), {"type": "null"}], **notes}
    if "enum" in node and None not in node["enum"]:
        node["enum"] = [*node["enum"], None]
    if "type" in node and "null" not in nodes.types_of(node):
        node["type"] = [*nodes.types_of(node), "null"]
    return node
