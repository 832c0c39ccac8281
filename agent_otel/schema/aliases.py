"""What the name in a `type` statement stands for."""

import typing
from annotationlib import Format, call_evaluate_function
from typing import Any


def unaliased(hint: Any, form: Format = Format.VALUE) -> Any:
    """An alias's value with its arguments filled in. Any other hint is given back."""
    alias = typing.get_origin(hint) or hint
    if not isinstance(alias, typing.TypeAliasType):
        return hint
    given: dict[Any, Any] = dict(zip(alias.__type_params__, typing.get_args(hint), strict=False))
    for each in alias.__type_params__:
        if not isinstance(each, typing.TypeVar):  # Such as `*Items`, which msgspec fills in.
            return hint
        if each not in given and each.has_default():
            given[each] = given.get(each.__default__, each.__default__)
    value: Any = call_evaluate_function(alias.evaluate_value, form)
    if isinstance(value, typing.TypeVar):
        value = given.get(value, value)
    elif given and (wanted := getattr(value, "__parameters__", ())):
        value = value[tuple(given.get(each, each) for each in wanted)]
    return unaliased(value, form)
