"""What a model notes in a reply for its own later requests, such as a container's id."""

from typing import Any, TypeGuard

from agent_otel.core.codec import Json
from agent_otel.core.messages import Message, Opaque, Part

_MEMO = "agent_otel"  # Stored by users: never change it.


def memo(**values: Any) -> Opaque:
    """A part that holds these values. It is no output, and is never sent."""
    return Opaque({_MEMO: values})


def is_memo(part: Part) -> TypeGuard[Opaque]:
    return type(part) is Opaque and isinstance(part.native, dict) and _MEMO in part.native


def memos(message: Message) -> Json:
    noted = (part.native[_MEMO] for part in message.parts if is_memo(part))
    return {key: value for values in noted for key, value in values.items()}
