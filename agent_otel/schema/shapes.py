"""From a type hint to its JSON Schema, and from a model's JSON to a value of that type."""

import contextlib
import functools
import itertools
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import attrs
import msgspec
from msgspec import inspect as mi

from agent_otel.core.codec import Json
from agent_otel.schema import nodes, validation
from agent_otel.schema.aliases import unaliased
from agent_otel.schema.parameters import with_original_names

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


@attrs.frozen
class Shape:
    """`convert` builds a value that shares nothing with its input, or raises `ValueError`."""

    schema: Json
    convert: Callable[[Any], Any]


def shape_of(hint: Any) -> Shape:
    """Raise `TypeError` when JSON cannot describe the hint. A dict of hints is an object."""
    key = tuple(hint.items()) if isinstance(hint, dict) else hint
    try:
        hash(key)
    except TypeError:
        return _shape.__wrapped__(key, "")
    return _shape(key, repr(key))  # `A | B` equals `B | A`, yet the first that fits is built.


@functools.lru_cache(maxsize=1024)  # Services build their agents and closures for each request.
def _shape(key: Any, _written: str) -> Shape:
    try:
        hint = _record(dict(key)) if isinstance(key, tuple) else key
        shape = _by_pydantic(hint) if _uses_pydantic(hint) else _by_msgspec(_decodable(hint))
    except RecursionError:
        raise TypeError(
            "a `type` alias refers to itself: make the part that nests a dataclass, or use the "
            "alias in a field of a pydantic model"
        ) from None
    except (NameError, RuntimeError, ValueError, ImportError) as error:
        raise TypeError(str(error)) from error
    convert = validation.reading_json_text(shape.convert, shape.schema)
    return Shape(shape.schema, with_original_names(convert, shape.schema))


def _record(fields: dict[str, Any]) -> Any:
    """A TypedDict, whose keys may be any strings."""
    make: Any = typing.TypedDict
    if any(map(_uses_pydantic, fields.values())):
        made = make("Fields", fields)
        made.__pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}
        return made
    return make("Fields", {name: _decodable(hint) for name, hint in fields.items()})


def _uses_pydantic(hint: Any) -> bool:
    if "pydantic" not in sys.modules and "annotated_types" not in sys.modules:
        return False
    return any(map(_is_pydantic, _parts(hint, set())))


def _is_pydantic(part: Any) -> bool:
    kind = part if isinstance(part, type) else type(part)
    return (
        kind.__module__.partition(".")[0] in ("pydantic", "pydantic_core", "annotated_types")
        or hasattr(kind, "__get_pydantic_core_schema__")
        or hasattr(kind, "__pydantic_validator__")
    )


def _parts(hint: Any, seen: set[type]) -> Iterator[Any]:
    """The hint and all that it is made of, down through the fields of classes."""
    yield hint
    inner = [*typing.get_args(hint)]
    if origin := typing.get_origin(hint):
        inner.append(origin)
    elif isinstance(hint, type) and hint not in seen:
        seen.add(hint)
        try:
            fields = typing.get_type_hints(hint, include_extras=True)
        except NameError, TypeError:
            fields = {}  # Building the schema reports it.
        inner = [*fields.values(), *(getattr(hint, name, None) for name in fields)]
    elif type(hint).__name__ in ("TypeAliasType", "NewType") and hint not in seen:
        seen.add(hint)
        inner = [getattr(hint, "__supertype__", None) or hint.__value__]
    for part in inner:
        yield from _parts(part, seen)


class _Either(type):
    """Stands for a union that msgspec cannot tell apart, such as `Cat | Dog` or `str | Path`.

    msgspec hands the value of a class that it does not know to `_other_value`, which calls it.
    """

    options: list[Shape]

    def __instancecheck__(cls, instance: object) -> bool:
        return True

    def __call__(cls, value: Any) -> Any:
        problems = []
        for option in cls.options:
            try:
                return option.convert(value)
            except ValueError as error:
                problems.append(str(error))
        raise ValueError(f"No alternative fits ({'; '.join(problems)})")


def _decodable(hint: Any) -> Any:
    """The same hint in terms that msgspec takes. The fields of classes are left as they are."""
    hint = unaliased(hint)
    origin, given = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return hint
    args = tuple(map(_decodable, given))
    if origin is typing.Union:
        union = typing.Union[args]  # type: ignore[valid-type]  # noqa: UP007
        with contextlib.suppress(TypeError):
            return msgspec.json.Decoder(union).type
        # A string is kept as it came wherever the union allows it.
        options = [_by_msgspec(a, exact=True) for a in sorted(args, key=lambda a: a is not str)]
        if any("$defs" in option.schema for option in options):
            return union
        return _Either("Either", (), {"options": options})
    if origin is Iterable:
        return types.GenericAlias(list, args or Any)
    return hint if args == given else origin[args if len(args) > 1 else args[0]]


def _other_value(kind: type, value: Any) -> Any:
    return value if kind is object else kind(value)


def _other_schema(kind: type) -> Json:
    if kind is object:
        return {"title": "Anything"}  # msgspec takes an empty schema for a refusal.
    if isinstance(kind, _Either):
        return {"anyOf": [option.schema for option in kind.options]}
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(f"{kind.__qualname__} is not made of JSON values")


def _by_msgspec(hint: Any, *, exact: bool = False) -> Shape:
    # Models write 41 as "41" or 41.0, so conversion is lax.
    decoder = msgspec.json.Decoder(hint, strict=exact, dec_hook=_other_value)
    raw = msgspec.json.schema(hint, schema_hook=_other_schema)
    _complete(mi.type_info(hint), raw, raw, set())
    schema = _tidy(raw)

    def convert(value: Any) -> Any:
        validation.refuse_unknown_keys(value, schema, schema)
        return decoder.decode(validation.finite_json(value, schema))

    return Shape(schema, convert)


def _complete(kind: Any, node: Json, root: Json, seen: set[tuple[int, int]]) -> None:
    """Add what a model needs and msgspec leaves out: times' formats, and the order of keys."""
    if "$ref" in node:
        node = root["$defs"][nodes.target(node)]
    if (id(kind), id(node)) in seen:
        return
    seen.add((id(kind), id(node)))
    fields = node.get("properties", {})
    inner: Iterable[tuple[Any, Any]] = ()
    match kind:
        case mi.DateTimeType() | mi.TimeType() if node.get("type") == "string":
            node["format"] = "time" if isinstance(kind, mi.TimeType) else "date-time"
        case mi.Metadata():
            inner = [(kind.type, node)]
        case mi.UnionType():
            inner = itertools.product(kind.types, node.get("anyOf", ()))
        case mi.CollectionType():
            inner = [(kind.item_type, node.get("items"))]
        case mi.DictType():
            inner = [(kind.value_type, node.get("additionalProperties"))]
        case mi.TypedDictType() | mi.DataclassType() | mi.StructType():
            inner = [(field.type, fields.get(field.encode_name)) for field in kind.fields]
    if isinstance(kind, mi.TypedDictType) and fields:
        order = (typing.get_origin(kind.cls) or kind.cls).__annotations__
        node["properties"] = {name: fields[name] for name in order}
        node["required"] = [name for name in order if name in node.get("required", ())]
    for part, child in inner:
        if isinstance(child, dict):
            _complete(part, child, root, seen)


def _by_pydantic(hint: Any) -> Shape:
    import pydantic

    adapter = pydantic.TypeAdapter(hint)
    schema = _tidy(adapter.json_schema())

    def convert(value: Any) -> Any:
        try:
            return adapter.validate_json(validation.finite_json(value, schema))
        except pydantic.ValidationError as error:
            problems = [
                f"{problem['msg']} - at `{'.'.join(map(str, ('$', *problem['loc'])))}`"
                for problem in error.errors()[: validation.MAX_PROBLEMS]
            ]
            raise ValueError("; ".join(problems)) from None

    return Shape(schema, convert)


def _tidy(schema: Json) -> Json:
    """The plainest form of a generated schema."""

    def plain(node: Json) -> Json:
        # A discriminator points into $defs, and is no part of JSON Schema.
        node = nodes.without(node, "title", "discriminator")
        if "properties" in node:
            node.setdefault("additionalProperties", False)
        kinds = {_JSON_TYPES.get(type(choice)) for choice in node.get("enum", ())}
        if len(kinds) == 1 and None not in kinds:
            node.setdefault("type", kinds.pop())
        return nodes.map_children(node, plain)

    return plain(nodes.inlined(schema))
