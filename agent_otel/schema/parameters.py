"""A tool's parameters as every API wants them: one plain object, whose fields have legal names.

The form is the same for every API. So a call means the same whichever model made it, and a tool
maps names back without knowing who asked.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.schema import nodes

_LEGAL_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_UNIONS = ("anyOf", "oneOf")
_DEPENDENCIES = ("dependentRequired", "dependentSchemas")
_CONDITIONS = ("not", "if", "then", "else", "enum", "const", *_DEPENDENCIES)
_COMPOUND = frozenset({"$ref", "allOf", *_UNIONS, *_CONDITIONS})  # Refused at the root.


def plain_object(schema: Json) -> Json:
    """A standard schema with a plain root. The description says what that can no longer show."""
    root = flattened(schema)
    fields = root.get("properties", {})
    root = {**root, "type": "object", "properties": fields}
    if names := _legal_names(root):
        root["properties"] = {names.get(name, name): field for name, field in fields.items()}
        for name, legal in names.items():
            if isinstance(fields.get(name), dict):
                root["properties"][legal] = noted(fields[name], f"Stands for `{name}`.")
        if "required" in root:
            root["required"] = [names.get(name, name) for name in root["required"]]
    return root


def with_original_names[T](convert: Callable[[Any], T], schema: Json) -> Callable[[Any], T]:
    """`convert`, which then also takes the names that `plain_object` gives to the fields."""
    names = {shown: name for name, shown in _legal_names(flattened(schema)).items()}
    if not names:
        return convert

    def convert_renamed(values: Any) -> T:
        if not isinstance(values, Mapping):
            return convert(values)
        for shown, name in names.items():
            if shown in values and name in values:
                raise ValueError(f"`{shown}` and `{name}` are one field: give only `{shown}`")
        return convert({names.get(key, key): value for key, value in values.items()})

    return convert_renamed


def flattened(schema: Json) -> Json:
    """One object with every field that any branch of a standard schema's root has."""
    return _flattened(schema, schema.get("$defs", {}), set())


def _legal_names(root: Json) -> dict[str, str]:
    """A new name for each that Claude refuses: `page[size]` is `page_size`, and `$top` is `top`."""
    taken = {*root.get("properties", ()), *root.get("required", ())}
    renamed = {}
    for name in sorted(name for name in taken if not _LEGAL_NAME.fullmatch(name)):
        unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
        base = "_".join(re.findall(r"[a-zA-Z0-9_.-]+", unaccented))[-60:] or "field"
        choices = itertools.chain([base], (f"{base}_{n}" for n in itertools.count(2)))
        renamed[name] = next(choice for choice in choices if choice not in taken)
        taken.add(renamed[name])
    return renamed


def noted(node: Json, note: str) -> Json:
    """The schema with a note at the end of its description."""
    return node | {"description": f"{node.get('description', '')} {note}".strip()}


def _flattened(node: Any, definitions: Json, open_refs: set[str]) -> Json:
    if not isinstance(node, dict):
        return {}
    if _COMPOUND.isdisjoint(node):
        return node
    name = nodes.target(node)
    inner = functools.partial(_flattened, definitions=definitions, open_refs=open_refs)
    parts = [inner(part) for part in node.get("allOf", ())]
    if name in definitions and name not in open_refs:
        parts.append(_flattened(definitions[name], definitions, open_refs | {name}))
    own = nodes.without(node, *_COMPOUND)
    declared = {name for part in (*parts, own) for name in part.get("properties", ())}
    notes = []
    for key in filter(node.__contains__, _UNIONS):
        branches = [inner(branch) for branch in node[key] if branch is not False]
        parts.append(_either(branches, declared))
        notes.append(f"Give the fields of one of: {_text([_outline(b) for b in branches])}.")
    conditional = [node.get("then"), node.get("else"), *node.get("dependentSchemas", {}).values()]
    parts.append(_either([*map(inner, conditional), {}], declared))
    if conditions := {key: node[key] for key in _CONDITIONS if key in node}:
        notes.append(f"It must also fit: {_text(conditions)}.")
    parts.append(own)
    flat = functools.reduce(nodes.merged, parts)
    if texts := [*filter(None, (part.get("description") for part in parts)), *notes]:
        flat["description"] = " ".join(texts)
    return flat


def _either(branches: list[Json], declared: set[str]) -> Json:
    """An object with the fields of all the branches. Those `declared` outside them are left out."""
    if not branches:
        return {}
    forms: dict[str, list[Any]] = {}
    for branch in branches:
        for name, field in branch.get("properties", {}).items():
            if name not in declared and field not in (False, *forms.get(name, ())):
                forms.setdefault(name, []).append(field)
    fields = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    either: Json = {"properties": fields} if fields else {}
    first, *others = [branch.get("required", []) for branch in branches]
    if required := [name for name in first if all(name in other for other in others)]:
        either["required"] = required
    if all(branch.get("additionalProperties") is False for branch in branches):
        either["additionalProperties"] = False
    return either


def _outline(branch: Json) -> Json:
    """What tells one branch from another, without repeating its fields' schemas."""
    required, fields = branch.get("required", []), branch.get("properties", {})
    outline = {
        "description": branch.get("description"),
        "required": required,
        "optional": [name for name in fields if name not in required and fields[name] is not False],
        "values": {
            name: [field["const"]] if "const" in field else field["enum"]
            for name, field in fields.items()
            if isinstance(field, dict) and ("const" in field or len(field.get("enum", ())) == 1)
        },
    }
    return {key: value for key, value in outline.items() if value}


def _text(value: object) -> str:
    return codec.encode(value).decode()
