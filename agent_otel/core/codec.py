"""JSON in and out, for values that came from users and models."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import msgspec

from agent_otel.core.values import opened

Json = dict[str, Any]


def clean(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot carry, and join split pairs."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _plain(value: object) -> object:
    with contextlib.suppress(Exception):
        if (inside := opened(value)) is not NotImplemented:
            return inside
    return str(value)


def to_builtins(value: object, keep: tuple[type, ...] = ()) -> Any:
    """Reduce any value to JSON's types. Those in `keep` pass through."""
    return msgspec.to_builtins(value, enc_hook=_plain, builtin_types=keep)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string of a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(k, change): map_strings(v, change) for k, v in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_strings(item, change) for item in value]
    return value


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
_decode = msgspec.json.Decoder().decode


def encode(value: object) -> bytes:
    """Encode any value. `msgspec.Raw` parts are copied as they are."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(map_strings(to_builtins(value, (msgspec.Raw,)), clean))


def decode(data: bytes | str) -> Any:
    """Decode JSON, or raise `ValueError`."""
    try:
        return _decode(data)
    except ValueError:
        # Models emit escapes such as "\ud83e" for half an emoji, which msgspec refuses.
        return json.loads(data)
