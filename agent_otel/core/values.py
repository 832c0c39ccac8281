"""The data inside users' objects, such as models, rows and data frames. No library is imported."""

import dataclasses
import datetime
import enum
import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, MappingView, Sequence, Set, Sized
from typing import Any

import attrs
import msgspec

_SAYS_NOTHING = re.compile(r" object (at 0x|\()")  # Python's default text, and Django's.
_PLAIN_FORMS: dict[type, Callable[[Any], Any]] = {
    Mapping: dict,
    str: str.__str__,
    int: int,
    float: float,
    types.SimpleNamespace: vars,
}
_EXPORTS = ("to_dicts", "to_pylist", "tolist", "to_list", "to_dict")


def opened(value: Any) -> Any:
    """The value one step nearer to JSON's types with nothing lost, or `NotImplemented`."""
    kind: type = type(value)
    return _opener(kind)(value)


@functools.lru_cache(maxsize=1024)
def _opener(kind: type) -> Callable[[Any], Any]:
    if issubclass(kind, enum.Enum):
        return operator.attrgetter("value")
    if hasattr(kind, "model_dump") or hasattr(kind, "__pydantic_serializer__"):
        return _from_pydantic
    if dataclasses.is_dataclass(kind):
        return _attributes([field.name for field in dataclasses.fields(kind)])
    if attrs.has(kind):
        return _attributes([field.name for field in attrs.fields(kind) if field.name[0] != "_"])
    if issubclass(kind, msgspec.Struct):
        return _from_struct
    if any(base.__module__.partition(".")[0] in ("pandas", "numpy") for base in kind.__mro__):
        return _from_pandas_or_numpy
    for base, plain in _PLAIN_FORMS.items():
        if issubclass(kind, base):
            return plain
    if issubclass(kind, Sequence) and hasattr(kind, "_fields"):  # A named tuple; SQLAlchemy's row.
        return lambda row: _row(row._fields, row)
    if issubclass(kind, Sequence) and hasattr(kind, "keys"):  # sqlite3's row.
        return lambda row: _row(row.keys(), row)
    if all(hasattr(kind, name) for name in ("keys", "values", "__len__")):  # asyncpg's.
        return lambda row: _row(row.keys(), row.values())
    if export := next((name for name in _EXPORTS if hasattr(kind, name)), None):
        return operator.methodcaller(export)
    return list if issubclass(kind, (Sequence, Set, MappingView)) else _as_text


def _attributes(names: list[str]) -> Callable[[Any], Any]:
    return lambda value: {name: getattr(value, name) for name in names}


def _from_struct(value: msgspec.Struct) -> Any:
    config = value.__struct_config__
    fields = dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    tag = {config.tag_field: config.tag} if config.tag_field else {}
    return tag | {name: item for name, item in fields.items() if item is not msgspec.UNSET}


def _as_text(value: Any) -> Any:
    """A date, an address, a path: a single thing whose class says how it is written."""
    if type(value) in (datetime.datetime, datetime.date, datetime.time, datetime.timedelta):
        return msgspec.to_builtins(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    if type(value).__module__ == "ipaddress" or isinstance(value, complex):
        return str(value)
    # A repr is for programmers. A container's text leaves items out, and a query's is its plan.
    has_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    if not has_text or isinstance(value, (Sized, Iterable)) or hasattr(type(value), "collect"):
        return NotImplemented
    return NotImplemented if _SAYS_NOTHING.search(text := str(value)) else text


def _from_pydantic(value: Any) -> Any:
    """With aliases, which are the names that the type's schema shows."""
    dump = getattr(value, "model_dump", None)
    if dump is None:  # One of its dataclasses.
        return sys.modules["pydantic_core"].to_jsonable_python(value, by_alias=True)
    try:
        return dump(mode="json", by_alias=True)
    except ValueError:  # A field holds something that pydantic cannot write, such as a file.
        return dump(by_alias=True)


def _from_pandas_or_numpy(value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        index = value.index
        is_count = not any(index.names) and list(index) == list(range(len(index)))
        if value.ndim == 1 and is_count:
            return value.tolist()
        frame = value.to_frame(value.name or "value") if value.ndim == 1 else value
        frame = frame if is_count else frame.reset_index(allow_duplicates=True)
        names = [" ".join(map(str, c)).strip() if type(c) is tuple else c for c in frame.columns]
        return [_row(names, cells) for cells in frame.itertuples(index=False, name=None)]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if type(value).__name__.lower().endswith("dtype"):
        return str(value)
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "kind", "") in ("M", "m") and type(value).__module__ == "numpy":
        return value.astype(str).tolist()  # `tolist` alone gives nanoseconds.
    if fields := getattr(dtype, "names", None):  # A structured array, or one of its rows.
        return list(value) if value.ndim else _row(fields, value)
    return value.tolist() if hasattr(value, "tolist") else _as_text(value)


def _row(names: Iterable[Any], cells: Any) -> Any:
    """A row as an object, or as pairs if two columns have one name, as they do after a join."""
    pairs = list(zip(names, cells, strict=True))
    row = dict(pairs)
    return row if len(row) == len(pairs) else pairs
