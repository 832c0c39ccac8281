"""Typed functions as tools."""

import functools
import inspect
import traceback
import types
import typing
import weakref
from collections.abc import Callable
from typing import Annotated, Any, NotRequired, TypedDict, Unpack, overload

import attrs
import msgspec

from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError
from agent_otel.schema import shapes
from agent_otel.schema.aliases import unaliased
from agent_otel.tools import callables
from agent_otel.tools.arguments import Signature
from agent_otel.tools.callables import EMPTY
from agent_otel.tools.tool import MethodTool, Tool


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    timeout: float | None
    needs_approval: bool | Callable[..., Any]
    sequential: bool
    idempotent: bool
    ends_run: bool
    enabled: bool | Callable[[Any], Any]


@attrs.frozen
class _Definition:
    description: str
    schema: Json
    signature: Signature


# Services build agents for each request. A definition does not refer to its function, so an
# entry goes when the function does. The inner key tells apart the ways of wrapping a function.
_definitions: weakref.WeakKeyDictionary[Any, dict[object, _Definition]]
_definitions = weakref.WeakKeyDictionary()


@overload
def tool(fn: Callable[..., Any], **options: Unpack[_Options]) -> Tool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(fn: Any = EMPTY, **options: Any) -> Any:
    """Make a tool of a typed function, or adjust a copy of a `Tool`. It is a decorator too.

    Args:
        name: What the model calls it. The default is the function's name.
        description: What the model reads. The default is the docstring.
        timeout: Seconds that one call may take.
        needs_approval: True, or a predicate on the arguments, to pause for a decision.
        sequential: Never run it beside another call of the same reply.
        idempotent: It may run again after a timeout or a crash.
        ends_run: Its result is the run's answer, with no further request.
        enabled: A predicate on the `RunContext`, asked once a run. A tool that is off is unseen.
    """
    if unknown := options.keys() - _Options.__optional_keys__:
        raise ConfigurationError(
            f"tool() has no option {min(unknown)!r}: use {', '.join(_Options.__annotations__)}."
        )
    if fn is EMPTY:
        return functools.partial(tool, **options)
    options = {k: v for k, v in options.items() if v is not None or k == "timeout"}
    if isinstance(fn, MethodTool) and not _in_class_body(fn.handler):
        raise ConfigurationError(f"Tool {fn.name!r} is a method: take it from an instance.")
    if isinstance(fn, Tool):
        return attrs.evolve(fn, **options) if options else fn
    if isinstance(fn, type) or not callable(fn):
        what = f"the class {fn.__name__}" if isinstance(fn, type) else f"a {type(fn).__name__}"
        raise ConfigurationError(
            f"A tool is a function, a callable object or a Tool, not {what}. "
            "For a sub-agent use agent.as_tool(), and for an MCP server *server.tools."
        )
    is_method = _in_class_body(fn)
    name = options.pop("name") if "name" in options else _name(fn)
    found = _cached_definition(types.MethodType(fn, object()) if is_method else fn, name)
    description = options.pop("description", found.description)
    kind = MethodTool if is_method else Tool
    return kind(name, description, found.schema, fn, typed=found.signature, **options)


def _in_class_body(fn: Any) -> bool:
    """Whether `fn` is a method that is being decorated, and so will get its `self` later."""
    owner = getattr(fn, "__qualname__", "").rpartition(".")[0]
    if not owner or owner.endswith("<locals>") or isinstance(fn, (types.MethodType, staticmethod)):
        return False
    running = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    return owner in running and [p.name for p in callables.open_parameters(fn)[:1]] == ["self"]


def _name(fn: Any) -> str:
    if isinstance(fn, functools.partial) and not hasattr(fn, "__name__"):
        return _name(fn.func)
    return fn.name if isinstance(fn, Tool) else getattr(fn, "__name__", type(fn).__name__)


def _docstring(fn: Any) -> str:
    for layer in callables.layers(fn):
        if isinstance(layer, functools.partial) and "__doc__" not in vars(layer):
            continue
        if docstring := layer.__doc__ or inspect.getdoc(layer):
            return str(docstring)
    return ""


def _cached_definition(fn: Any, name: str) -> _Definition:
    """Methods and partials are made anew each time, so the function under them is the key."""
    inner = fn
    wrapping: list[object] = [fn.__doc__]
    while isinstance(inner, (functools.partial, types.MethodType)):
        if isinstance(inner, functools.partial):
            left_open = (argument is functools.Placeholder for argument in inner.args)
            wrapping.append((*left_open, *inner.keywords))
            inner = inner.func
        else:
            wrapping.append("self")
            inner = inner.__func__
    if not isinstance(inner, types.FunctionType):
        return _define(fn, name)
    known, key = _definitions.setdefault(inner, {}), tuple(wrapping)
    if key not in known:
        known[key] = _define(fn, name)
    return known[key]


def _define(fn: Any, name: str) -> _Definition:
    if callables.is_generator(fn):
        raise ConfigurationError(f"Tool {name!r} is a generator: return the whole result.")
    if any(isinstance(layer, Tool) for layer in callables.layers(fn)):
        raise ConfigurationError(
            f"Tool {name!r} wraps a Tool, whose settings would be lost: wrap its .handler, or "
            "make @tool the outermost decorator."
        )
    try:
        parameters = callables.open_parameters(fn)
    except ValueError as error:
        raise ConfigurationError(f"Tool {name!r}: {error}. Wrap it in a typed function.") from error
    contexts = tuple(p.name for p in parameters if callables.wants_context(p, fn))
    asked = [p for p in parameters if p.name not in contexts]
    hints = {p.name: _hint(p, fn, name) for p in asked}
    defaults = {p.name: p.default for p in asked if not (p.default is EMPTY or _is_field(p))}
    fields = hints | {key: _not_required(hints[key]) for key in defaults}
    try:
        shape = shapes.shape_of(fields)
    except TypeError as error:
        raise _no_schema(name, hints, error) from error

    description, described = callables.read_docstring(_docstring(fn))
    properties = {key: dict(value) for key, value in shape.schema["properties"].items()}
    for key in hints.keys() & properties.keys():  # An alias of pydantic's gives another name.
        if text := _annotated_description(hints[key]) or described.get(key):
            properties[key]["description"] = text
        if key in defaults:
            properties[key] |= _default(defaults[key])
    positional = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_ONLY)
    signature = Signature(shape.convert, tuple(hints), defaults, contexts, positional)
    schema = {"type": "object", **shape.schema, "properties": properties}
    return _Definition(description, schema, signature)


def _not_required(hint: Any) -> Any:
    """The note keeps `B | A` apart from `A | B` in typing's cache, which takes them for equal."""
    return NotRequired[Annotated[hint, repr(hint)]]


def _annotated_description(hint: Any) -> str | None:
    hint = unaliased(hint)
    sides = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]
    notes = [note for side in sides for note in getattr(unaliased(side), "__metadata__", ())]
    texts = [n if isinstance(n, str) else getattr(n, "description", None) for n in notes]
    return next(filter(None, texts), None)


def _is_field(parameter: inspect.Parameter) -> bool:
    """Whether the default is pydantic's `Field(...)`, which belongs with the hint."""
    return type(parameter.default).__module__ == "pydantic.fields"


def _hint(parameter: inspect.Parameter, fn: Any, name: str) -> Any:
    where = f"Parameter {parameter.name!r} of tool {name!r}"
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise ConfigurationError(
            f"{where} is *args or **kwargs, which has no schema: name each parameter, or give "
            "a schema with Tool(name, description, parameters, handler)."
        )
    if parameter.annotation is EMPTY:
        fix = "take the method from an instance" if parameter.name == "self" else "add one"
        raise ConfigurationError(f"{where} has no type hint: {fix}.")
    try:
        hint = callables.resolve(parameter.annotation, fn)
    except Exception as error:
        raise ConfigurationError(
            f"{where} has a hint that cannot be resolved: {error}. Define or import the type at "
            "the top level of the function's module, outside `if TYPE_CHECKING`."
        ) from error
    is_field = _is_field(parameter)
    default = parameter.default.default if is_field else parameter.default
    bare = hint.__origin__ if typing.get_origin(hint) is Annotated else hint
    if default is None and type(None) not in typing.get_args(bare):
        hint = typing.Union[hint, None]  # noqa: UP007 - not every hint supports `|`
    return Annotated[hint, parameter.default] if is_field else hint


def _no_schema(name: str, hints: dict[str, Any], error: TypeError) -> ConfigurationError:
    where, fix = "The parameters", "pydantic cannot describe attrs classes, so don't mix the two"
    for key, hint in hints.items():
        try:
            shapes.shape_of({key: hint})
        except TypeError as own_error:
            where, error = f"Parameter {key!r}", own_error
            fix = (
                "Use JSON's types, an enum, or a dataclass, attrs class, TypedDict or pydantic "
                "model defined at module level; pass other objects through RunContext.deps"
            )
            break
    return ConfigurationError(f"{where} of tool {name!r}: no JSON Schema ({error}). {fix}.")


def _default(value: object) -> Json:
    try:
        return {"default": msgspec.json.decode(msgspec.json.encode(value))}
    except TypeError, ValueError:
        return {}  # It still applies; the model just isn't shown it.
