"""Checking a model's arguments: against a function's hints, or against a ready JSON Schema."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError
from agent_otel.schema import validation
from agent_otel.schema.parameters import flattened, with_original_names
from agent_otel.schema.standard import standard
from agent_otel.tools import callables


@attrs.frozen
class Signature:
    """How a handler is called. It holds no reference to the handler, so it can be cached.

    `convert` gives fresh, valid arguments or raises `ValueError`. `defaults` has the
    arguments that may be left out, `contexts` the parameters that get the RunContext, and
    `positional` those that cannot be given by name.
    """

    convert: Callable[[Mapping[str, Any]], Json]
    names: tuple[str, ...]
    defaults: Mapping[str, Any]
    contexts: tuple[str, ...] = ()
    positional: tuple[str, ...] = ()

    def bind(self, handler: Callable[..., Any], values: Json, context: object) -> Callable[[], Any]:
        for name in self.contexts:
            values[name] = context
        if not self.positional:
            return functools.partial(handler, **values)
        leading = [values.pop(name, self.defaults.get(name)) for name in self.positional]
        return functools.partial(handler, *leading, **values)


def from_schema(
    name: str,
    given: Mapping[str, Any],
    handler: Callable[..., Any],
    *,
    check_is_optional: bool = False,
) -> Signature:
    """The signature of a handler that takes a schema's properties as keywords.

    With `check_is_optional`, it is called even where the schema is too faulty to check.
    """
    try:
        parameters = callables.open_parameters(handler)
    except ValueError:  # Some builtins have no signature.
        parameters = [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
    keywords = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    contexts = tuple(p.name for p in keywords if callables.wants_context(p, handler))
    named = {p.name: p.default for p in keywords if p.name not in contexts}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    schema = standard(codec.to_builtins(given))
    root = flattened(schema)
    properties = root.get("properties", {})
    # A schema may allow fields that it does not list. Even so, the model may not set a
    # parameter that a partial has fixed, that gets the RunContext, or that the schema leaves out.
    private = callables.fixed_keywords(handler) | {*contexts}
    if "properties" in root:
        private |= named.keys() - {*properties, *root.get("required", ())}
    check = validation.schema_checker(name, schema)

    def convert(arguments: Mapping[str, Any]) -> Json:
        values: Json = codec.decode(codec.encode(arguments))
        try:
            check(values)
        except ConfigurationError:
            if not check_is_optional:
                raise
        for key in values:
            if key in private or not (takes_any or key in named):
                fields = ", ".join(properties) or "none"
                raise ValueError(f"Unknown field `{key}`; the fields are: {fields}")
        for key, default in named.items():
            if default is callables.EMPTY and key not in values:
                raise ValueError(f"Missing required field `{key}`")
        return values

    defaults = {k: v.get("default") for k, v in properties.items() if isinstance(v, Mapping)}
    defaults |= {k: v for k, v in named.items() if v is not callables.EMPTY and k not in private}
    lenient = with_original_names(validation.reading_json_text(convert, schema), schema)
    return Signature(lenient, tuple({*properties, *named} - private), defaults, contexts)


def fit_predicate(
    name: str, predicate: Callable[..., Any], signature: Signature
) -> Callable[[Json, object], Any]:
    """Call `predicate` with the arguments that it names, or with the dict of them all."""
    parameters = callables.open_parameters(predicate)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    contexts = {p.name for p in named if callables.wants_context(p, predicate)}
    wanted = [p for p in named if p.name not in contexts]
    unknown = [p.name for p in wanted if p.name not in signature.names and p.default is p.empty]
    names_some = takes_any or any(p.name in signature.names for p in wanted)
    only_star = any(p.kind is p.VAR_POSITIONAL for p in parameters) and not (named or takes_any)
    if len(unknown) > 1 or (unknown and names_some) or only_star:
        raise ConfigurationError(
            f"The needs_approval predicate of tool {name!r} takes {unknown or '*args'}, which the "
            f"tool does not. Name some of its arguments {sorted(signature.names)}, or take one "
            "parameter, which gets them all as a dict."
        )
    fixed = callables.fixed_keywords(predicate)
    call = Signature(
        convert=dict,
        names=(),
        defaults={p.name: p.default for p in named},
        contexts=tuple(contexts),
        positional=tuple(p.name for p in named if p.kind is p.POSITIONAL_ONLY),
    )

    def ask(values: Json, context: object) -> Any:
        values = {**signature.defaults, **values}
        if unknown:
            values = {unknown[0]: values}
        elif not takes_any:
            values = {p.name: values[p.name] for p in wanted if p.name in values}
        return call.bind(predicate, {k: values[k] for k in values if k not in fixed}, context)()

    return ask
