"""Turns what a tool returned into what a model is sent: the data, once and whole."""

import base64
import dataclasses
import datetime
import decimal
import enum
import inspect
import io
import itertools
import math
import operator
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from agent_otel.core import codec, media
from agent_otel.core.messages import Attachment, ToolCall, ToolResult
from agent_otel.core.values import opened

_BYTES = (bytes, bytearray, memoryview)
_PLAIN = frozenset({str, int, bool, type(None)})
_ALWAYS_WHOLE = _PLAIN | {datetime.date, datetime.datetime, decimal.Decimal, uuid.UUID}
_flatten = itertools.chain.from_iterable


def drawn(value: Any) -> Any:
    """Read a lazy result now, so that its work is done inside the tool's span and thread."""
    if not isinstance(value, Iterator) or inspect.isawaitable(value):
        return value
    return value.read() if isinstance(value, io.IOBase) else list(value)


def result_of(call: ToolCall, value: Any) -> ToolResult:
    """The result. It never raises, since the tool has acted and that must stay on record."""
    if type(value) is str:
        return ToolResult(call.id, call.name, value)
    writer = _Writer()
    try:
        text = writer.text(value)
    except Exception as error:
        # Another error's message might hold what the tool keeps from the model.
        why = str(error) if type(error) is _NoForm else f"reading it raised {type(error).__name__}"
        text = (
            f"The tool ran, but its result, of type {type(value).__name__}, cannot be shown: "
            f"{why}. Calling it again will not help. It must return text, JSON data or attachments."
        )
        return ToolResult(call.id, call.name, text, is_error=True)
    return ToolResult(call.id, call.name, text, attachments=tuple(writer.files))


class _NoForm(Exception):
    """A value has no faithful form in JSON."""


class _Writer:
    """Writes one result as text, and gathers the files that are anywhere inside it."""

    def __init__(self) -> None:
        self.files: list[Attachment] = []

    def text(self, value: Any) -> str:
        if isinstance(value, str):
            return str.__str__(value)
        if file := _as_file(value):
            self.files.append(file)
            return ""
        if isinstance(value, _BYTES):
            text = media.text_of(bytes(value))
            return (
                f"data:application/octet-stream;base64,{_base64(value)}" if text is None else text
            )
        if type(value) in (list, tuple) and Attachment in map(type, value):
            return "\n".join(filter(None, map(self.text, value)))
        return (_plain_json(value) or codec.encode(self._data(value))).decode()

    def _data(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is float:  # JSON would give null for an infinity, as it does for a missing number.
            return str(value) if math.isinf(value) else value
        if kind is list:
            return [item if type(item) in _PLAIN else self._data(item) for item in value]
        if kind is dict:
            return self._fields(value)
        if kind is Attachment or isinstance(value, _BYTES):
            file = _as_file(value)
            return self._attached(file) if file else _base64(value)
        if hasattr(kind, "__next__") and not inspect.isawaitable(value):
            return self._data(drawn(value))
        inside = opened(value)
        if inside is NotImplemented:
            raise _NoForm(f"{kind.__module__}.{kind.__qualname__} has no form in JSON")
        return self._data(inside)

    def _attached(self, file: Attachment) -> str:
        if file not in self.files:
            self.files.append(file)
        return f"[attachment {self.files.index(file) + 1}: {file.name or file.media_type}]"

    def _fields(self, given: Mapping[Any, Any]) -> Any:
        fields = {}
        for key, item in given.items():
            name = key if type(key) is str else self._name(key)
            fields[name] = item if type(item) in _PLAIN else self._data(item)
        if len(fields) < len(given):  # Such as 1 and "1".
            return [[self._data(key), self._data(item)] for key, item in given.items()]
        return fields

    def _name(self, key: Any) -> str:
        name = self._data(key)
        return name if isinstance(name, str) else codec.encode(name).decode()


def _plain_json(value: Any) -> bytes | None:
    """The value's JSON, if msgspec writes all of it just as `_Writer` would.

    It checks one level at a time, so that a table costs no Python call for each row.
    """
    try:
        data = msgspec.json.encode(value)  # First, since it stops at a value that holds itself.
        level = [value]
        while level:
            kinds = set(map(type, level))
            below: list[Any] = []
            for kind in kinds - _ALWAYS_WHOLE:
                items = level if len(kinds) == 1 else [v for v in level if type(v) is kind]
                below += _inside(kind, items)
            level = below
    except TypeError, ValueError, KeyError, AttributeError:
        return None
    return data


def _inside(kind: type, items: list[Any]) -> Iterable[Any]:
    """What these items of one kind hold. It raises where msgspec would lose something."""
    if kind is dict and set(map(type, set().union(*items))) <= {str}:
        return _flatten(map(dict.values, items))
    if kind is list or kind is tuple:
        return _flatten(items)
    if kind is float and not any(map(math.isinf, items)):
        return ()
    if issubclass(kind, enum.Enum):
        return [item.value for item in items]
    # msgspec knows nothing of pydantic's aliases, and writes a container without its fields.
    is_special = any(hasattr(kind, n) for n in ("model_dump", "__pydantic_serializer__", "__len__"))
    if is_special or not dataclasses.is_dataclass(kind):
        raise TypeError(kind)
    names = [field.name for field in dataclasses.fields(kind)]
    if not hasattr(items[0], "__dict__"):
        return _flatten(map(operator.attrgetter(name), items) for name in names)
    rows = list(map(vars, items))  # msgspec leaves out a field that is not among these.
    return _flatten(map(operator.itemgetter(name), rows) for name in names)


def _as_file(value: Any) -> Attachment | None:
    if isinstance(value, _BYTES) and (kind := media.media_type_of(bytes(value))):
        return Attachment(kind, bytes(value))
    return value if type(value) is Attachment else None


def _base64(data: bytes | bytearray | memoryview) -> str:
    return base64.b64encode(data).decode()
