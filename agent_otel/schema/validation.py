"""Checking a model's values against a JSON Schema, and reading them as they were meant."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError
from agent_otel.schema import nodes

MAX_PROBLEMS = 10
"""How many faults one message to the model lists."""

_NOT_FINITE = re.compile(rb'(?i)"(?:\s|\\[tnrf])*[-+]?(?:s?nan\d*|inf|infinity)(?:\s|\\[tnrf])*"')
"""A JSON string that a lax conversion would turn into NaN or an infinity."""


def schema_checker(name: str, schema: Json) -> Callable[[Json], None]:
    """A function that raises `ValueError` for values that break a standard schema."""

    @functools.cache
    def validator() -> Any:
        from fractions import Fraction

        import jsonschema  # type: ignore[import-untyped, unused-ignore]
        import referencing
        import regex  # type: ignore[import-untyped, unused-ignore]

        def pattern(_: Any, wanted: str, value: Any, __: Any) -> Iterator[Exception]:
            # Schemas use JavaScript's syntax, such as \p{L}, which `re` refuses.
            if isinstance(value, str) and not regex.search(wanted, value):
                yield jsonschema.ValidationError(f"{value!r} does not match {wanted!r}")

        def multiple(_: Any, step: float, value: Any, __: Any) -> Iterator[Exception]:
            # jsonschema divides floats, by which 19.99 is no multiple of 0.01.
            if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
                yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step!r}")

        def by_pattern(inner: Any, forms: Json, value: Any, _: Any) -> Iterator[Exception]:
            for wanted, key in itertools.product(forms, value if isinstance(value, dict) else ()):
                if regex.search(wanted, key):
                    yield from inner.descend(value[key], forms[wanted], path=key)

        def others(inner: Any, form: Any, value: Any, node: Json) -> Iterator[Exception]:
            if not (isinstance(value, dict) and (patterns := [*node.get("patternProperties", ())])):
                yield from usual.VALIDATORS["additionalProperties"](inner, form, value, node)
                return
            for key in value:
                if key in node.get("properties", ()) or any(regex.search(p, key) for p in patterns):
                    continue
                if form is False:
                    yield jsonschema.ValidationError(f"{key!r} does not match any of {patterns}")
                else:
                    yield from inner.descend(value[key], form, path=key)

        usual = jsonschema.Draft202012Validator
        keywords = {"pattern": pattern, "multipleOf": multiple, "patternProperties": by_pattern}
        checker = jsonschema.validators.extend(usual, keywords | {"additionalProperties": others})
        # With a registry of its own, a validator fetches no remote $ref.
        return checker(schema, registry=referencing.Registry())

    def check(values: Json) -> None:
        try:
            errors = list(itertools.islice(validator().iter_errors(values), MAX_PROBLEMS))
        except RecursionError, ImportError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise ConfigurationError(
                f"The parameters of tool {name!r} cannot be checked: {cause}. Give a valid "
                "JSON Schema, whose every $ref points inside it."
            ) from error
        if errors:
            raise ValueError("; ".join(map(_problem, errors)))

    return check


def _problem(error: Any) -> str:
    text = f"{_short(error.message)} - at `{error.json_path}`"
    # Of a union, jsonschema says only that nothing fits. The model needs to know why.
    reasons = dict.fromkeys(_short(each.message) for each in error.context[:MAX_PROBLEMS])
    return f"{text} ({' or '.join(reasons)})" if reasons else text


def _short(message: str) -> str:
    """jsonschema quotes the whole value, and says what is wrong with it at the end."""
    return message if len(message) <= 400 else f"{message[:100]} ... {message[-300:]}"


def reading_json_text[T](convert: Callable[[Any], T], schema: Json) -> Callable[[Any], T]:
    """`convert`, which then also takes a list or an object that came as a string of its JSON."""

    def unpack(text: str, forms: list[Json], path: str) -> Any:
        if forms and text.lstrip().startswith(("[", "{")) and not any(map(_takes_text, forms)):
            with contextlib.suppress(ValueError):
                return _map_strings(codec.decode(text), forms, schema, path, unpack)
        return text

    def convert_or_unpack(value: Any) -> T:
        try:
            return convert(value)
        except ConfigurationError:
            raise
        except ValueError:
            unpacked = _map_strings(value, [schema], schema, "$", unpack)
            if unpacked == value:
                raise
        return convert(unpacked)

    return convert_or_unpack


def finite_json(value: Any, schema: Json) -> bytes:
    """The value's JSON. "NaN" is refused as a number, since it passes every `x > limit` guard."""
    data = codec.encode(value)
    lower = data.lower()
    if (b"nan" in lower or b"inf" in lower) and _NOT_FINITE.search(data):
        _map_strings(value, [schema], schema, "$", _finite)
    return data


def _finite(text: str, forms: list[Json], path: str) -> str:
    numeric = any("number" in nodes.types_of(f) or f.get("format") == "decimal" for f in forms)
    stays_text = any("string" in nodes.types_of(f) and "format" not in f for f in forms)
    if numeric and not stays_text and _NOT_FINITE.fullmatch(codec.encode(text)):
        raise ValueError(f"Expected a finite number, got {text!r} - at `{path}`")
    return text


def refuse_unknown_keys(value: Any, schema: Json, root: Json, path: str = "$") -> None:
    """msgspec drops unknown keys, which would turn a misspelt field into its default."""
    if "$ref" in schema:
        schema = root["$defs"][nodes.target(schema)]
    if "anyOf" in schema:
        options = [option for option in schema["anyOf"] if _may_hold(option, value, root)]
        if len(options) == 1:
            refuse_unknown_keys(value, options[0], root, path)
    elif isinstance(value, dict):
        known, other = schema.get("properties", {}), schema.get("additionalProperties", {})
        for key, item in value.items():
            if other is False and key not in known:
                fields = ", ".join(known) or "none"
                raise ValueError(f"Unknown field `{key}` at `{path}`; the fields are: {fields}")
            if isinstance(item, (dict, list)) and isinstance(form := known.get(key, other), dict):
                refuse_unknown_keys(item, form, root, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, (dict, list)) and (form := _item(schema, index)):
                refuse_unknown_keys(item, form, root, f"{path}[{index}]")


def _may_hold(option: Json, value: Any, root: Json) -> bool:
    """Whether a union's option is of the value's kind, and has its tag if it has any."""
    option = root["$defs"][nodes.target(option)] if "$ref" in option else option
    if not isinstance(value, dict):
        return "type" not in option or option["type"] == "array"
    fields = option.get("properties", {})
    tags = {name: f["enum"][0] for name, f in fields.items() if len(f.get("enum", ())) == 1}
    return option.get("type", "object") == "object" and all(
        value.get(name, tag) == tag for name, tag in tags.items()
    )


def _takes_text(form: Json) -> bool:
    if "type" in form:
        return "string" in nodes.types_of(form)
    return not form.keys() & {"properties", "items", "$ref", "anyOf", "oneOf", "allOf"}


def _map_strings(
    value: Any,
    schemas: list[Any],
    root: Json,
    path: str,
    change: Callable[[str, list[Json], str], Any],
) -> Any:
    """Apply `change` to each string of a value, with the forms that the schema allows there."""
    forms = list(_forms(schemas, root.get("$defs", {})))
    inner = functools.partial(_map_strings, root=root, change=change)
    if isinstance(value, str):
        return change(value, forms, path)
    if isinstance(value, dict):
        return {
            key: inner(item, [_field(form, key) for form in forms], path=f"{path}.{key}")
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            inner(item, [_item(form, index) for form in forms], path=f"{path}[{index}]")
            for index, item in enumerate(value)
        ]
    return value


def _forms(schemas: list[Any], definitions: Json) -> Iterator[Json]:
    """The schemas, and those that they refer to or combine."""
    waiting, seen = list(schemas), set()
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting.append(definitions.get(nodes.target(node) or ""))
            waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in node.get(key, ())]


def _field(form: Json, key: str) -> Any:
    by_pattern = next(iter(form.get("patternProperties", {}).values()), None)
    return form.get("properties", {}).get(key, form.get("additionalProperties") or by_pattern)


def _item(form: Json, index: int) -> Any:
    first = form.get("prefixItems", ())
    return first[index] if index < len(first) else form.get("items")
