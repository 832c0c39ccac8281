"""The JSON in which users keep histories. Version 2 added `records` to a message."""

import functools
from collections.abc import Iterable
from typing import Any, get_args

import msgspec

from agent_otel.core import codec, messages as parts, records
from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Message, Record, Role
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage

FORMAT_VERSION = 2

# These tags are stored by users: never change one.
_TYPES: dict[str, Any] = {
    "text": parts.Text,
    "reasoning": parts.Reasoning,
    "attachment": parts.Attachment,
    "tool_call": parts.ToolCall,
    "tool_result": parts.ToolResult,
    "hosted_call": parts.HostedCall,
    "hosted_result": parts.HostedResult,
    "opaque": parts.Opaque,
    "approval_request": parts.ApprovalRequest,
    "approval_decision": parts.ApprovalDecision,
    "run_started": records.RunStarted,
    "prompted": records.Prompted,
    "prompt_held": records.PromptHeld,
    "model_answered": records.ModelAnswered,
    "aside": records.Aside,
    "reworded": records.Reworded,
    "call_started": records.CallStarted,
    "call_suspended": records.CallSuspended,
    "calls_given_up": records.CallsGivenUp,
    "outcome_unknown": records.OutcomeUnknown,
    "sub_agent_wrote": records.SubAgentWrote,
    "compacted": records.Compacted,
    "spending": records.Spending,
    "run_ended": records.RunEnded,
}
_TAGS = {cls: tag for tag, cls in _TYPES.items()}
_ROLES = get_args(Role)
_fields = functools.cache(msgspec.structs.fields)


class _Response(msgspec.Struct):
    """A stored `ModelResponse`: no message, and no headers, which may hold cookies."""

    usage: Usage
    finish_reason: Any = "stop"
    id: Any = None
    model: Any = None


def dump_messages(messages: Iterable[Message]) -> str:
    """A history as versioned JSON, with providers' opaque data and the runs' records."""
    return codec.encode({"version": FORMAT_VERSION, "messages": _dump_all(messages)}).decode()


def load_messages(text: str | bytes) -> list[Message]:
    """Read what `dump_messages` wrote, in this release or an earlier one."""
    try:
        stored = codec.decode(text.encode() if isinstance(text, str) else text)
        if stored["version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"its format version is {stored['version']!r} and this release reads up to "
                f"{FORMAT_VERSION}; upgrade agent_otel"
            )
        return list(map(_load_message, stored["messages"]))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ConfigurationError(f"Not a history from dump_messages: {cause}.") from error


def message_to_json(message: Message) -> Json:
    """A message without its records."""
    shown = [{"type": _TAGS[type(part)], **codec.to_builtins(part)} for part in message.parts]
    return {"role": message.role, "parts": shown, "source": message.source}


def _dump_all(messages: Iterable[Message]) -> list[Json]:
    dumped = []
    for message in messages:
        dumped.append(data := message_to_json(message))
        if message.records:
            data["records"] = list(map(_dump_record, message.records))
    return dumped


def _dump_record(record: Record) -> Json:
    data: Json = {"type": _TAGS[type(record)]}
    for field in _fields(type(record)):
        value = getattr(record, field.name)
        if field.name == "messages":
            data["messages"] = _dump_all(value)
        elif field.name == "response":
            data["response"] = _Response(value.usage, value.finish_reason, value.id, value.model)
        elif value != field.default:
            data[field.name] = value
    return data


def _load_message(data: Json) -> Message:
    if data["role"] not in _ROLES:
        raise ValueError(f"{data['role']!r} is no role")
    return Message(
        data["role"],
        [msgspec.convert(part, _TYPES[part["type"]]) for part in data["parts"]],
        data.get("source"),
        records=tuple(map(_load_record, data.get("records", ()))),
    )


def _load_record(data: Json) -> Record:
    cls: type[Record] = _TYPES[data["type"]]
    if (outline := _outline(cls)) is None:
        return msgspec.convert(data, cls)
    fields = msgspec.structs.asdict(msgspec.convert(data, outline))
    if response := fields.get("response"):
        fields["response"] = ModelResponse(records.STORED_APART, *msgspec.structs.astuple(response))
    else:
        fields["messages"] = tuple(map(_load_message, fields["messages"]))
    return cls(**fields)


@functools.cache
def _outline(cls: type[Record]) -> type[msgspec.Struct] | None:
    """For a record that holds messages, whose parts msgspec cannot tell apart: the rest of it."""
    stand_ins = {"messages": list[Any], "response": _Response}
    fields = [(name, kind) for name, kind in stand_ins.items() if name in cls.__struct_fields__]
    return msgspec.defstruct(cls.__name__, fields, bases=(cls,)) if fields else None
