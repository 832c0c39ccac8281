"""What can be learnt from a callable: its layers, parameters, hints and docstring."""

import functools
import importlib
import inspect
import re
import types
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Union

from agent_otel.schema.aliases import unaliased

EMPTY: Any = inspect.Parameter.empty

_NAMES_CONTEXT = re.compile(r"""['"]?(None \| |(\w+\.)?Optional\[)?['"]?(\w+\.)*RunContext\b""")

# In each style of docstring, the sections that are no part of the description.
_TITLES = "Args|Arguments|Keyword Args|Parameters|Params|Attributes|Returns|Yields|Raises"
_INDENTED = r"(?:\n+[ \t].*)*"
_SECTIONS = {
    "rest": rf"^:(?:param|arg|key|type|return|rtype|raise).*{_INDENTED}",
    "numpydoc": rf"^(?:{_TITLES})\n-{{3,}}$(?:\n(?!.+\n-{{3,}}$).*)*",
    "google": rf"^(?:{_TITLES}):[ \t]*(?=\n+[ \t]){_INDENTED}",
}


class Injected:
    """Marks `RunContext`, which a tool gets from the run and not from the model."""

    __slots__ = ()


def layers(fn: Any) -> Iterator[Any]:
    """A callable, then what it stands for, down to the function that somebody wrote."""
    while True:
        yield fn
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif isinstance(fn, types.MethodType):
            fn = fn.__func__
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif inspect.isfunction(type(fn).__call__):
            fn = type(fn).__call__
        else:
            return


def is_async(fn: Any) -> bool:
    """Whether the first code that a call reaches is a coroutine function."""
    return inspect.iscoroutinefunction(next(filter(inspect.isfunction, layers(fn)), fn))


def is_generator(fn: Any) -> bool:
    return any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in layers(fn))


def fixed_keywords(fn: Any) -> set[str]:
    return {key for f in layers(fn) if isinstance(f, functools.partial) for key in f.keywords}


def open_parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters left to fill. What a partial has fixed is not the model's to change."""
    fixed = fixed_keywords(fn)
    signature = inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return [p for p in signature.parameters.values() if p.name not in fixed]


def resolve(annotation: Any, fn: Any, form: Format = Format.VALUE) -> Any:
    """Evaluate one annotation, so that another which cannot be resolved does no harm."""
    if type(annotation) is type:
        return annotation
    stack = list(layers(fn))
    nearby: dict[str, Any] = {p.__name__: p for p in getattr(stack[-1], "__type_params__", ())}
    for layer in stack:
        for owner in reversed(type(getattr(layer, "__self__", layer)).__mro__[:-1]):
            if owner.__module__ != "builtins":
                nearby |= {k: v for k, v in vars(owner).items() if isinstance(v, type)}
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    module = getattr(stack[-1], "__globals__", {})
    return typing.get_type_hints(holder, module, nearby, include_extras=True, format=form)["hint"]


def wants_context(parameter: inspect.Parameter, fn: Any) -> bool:
    """RunContext, or the type of its deps, may be imported for type checkers only."""
    try:
        return _is_context(resolve(parameter.annotation, fn, Format.FORWARDREF))
    except Exception:  # A string that is no expression.
        return False


def _is_context(hint: Any) -> bool:
    hint = unaliased(hint, Format.FORWARDREF)
    if isinstance(hint, ForwardRef):
        return bool(_NAMES_CONTEXT.match(hint.__forward_arg__))
    origin = typing.get_origin(hint) or hint
    if origin in (Union, Annotated):
        return any(map(_is_context, typing.get_args(hint)))
    return isinstance(origin, type) and issubclass(origin, Injected)


@functools.lru_cache(maxsize=4096)
def read_docstring(docstring: str) -> tuple[str, Mapping[str, str]]:
    """The description, and that of each parameter, in Google, NumPy or Sphinx style."""
    text = inspect.cleandoc(docstring).strip()
    described: dict[str, str] = {}
    for style, pattern in _SECTIONS.items():
        for section in re.findall(pattern, text, re.MULTILINE):
            parser = importlib.import_module(f"docstring_parser.{style}")
            try:
                parsed = parser.parse("\n" + section.removeprefix("Keyword "))
            except RuntimeError:  # Its ParseError. The model can still read the text.
                continue
            text = text.replace(section, "", 1)
            for parameter in filter(lambda p: p.description, parsed.params):
                for name in parameter.arg_name.split(","):
                    described[name.strip()] = parameter.description
    return re.sub(r"\n{3,}", "\n\n", text).strip(), described
