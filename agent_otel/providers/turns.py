"""Puts a history into the order that every API wants, whatever was cut from it or added."""

from collections.abc import Sequence

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.messages import Attachment, Message, Part, Text, ToolCall, ToolResult

NO_RESULT = "This call has no recorded result. It may or may not have run."


class _Call(msgspec.Struct):
    call: ToolCall
    result: ToolResult | None = None

    def answer(self) -> ToolResult:
        return self.result or ToolResult(self.call.id, self.call.name, NO_RESULT, is_error=True)


def in_order(messages: Sequence[Message]) -> list[Message]:
    """The messages, with each reply's calls answered in one tool message straight after it.

    A call without a result gets an error. A result without a call becomes the user's text, as does
    any other text outside a reply. A user message is left with only text and files.
    """
    turns: list[Message | list[_Call]] = []
    waiting: dict[str, list[_Call]] = {}
    for message in messages:
        is_reply = message.role == "assistant"
        if is_reply and (calls := [_Call(p) for p in message.parts if type(p) is ToolCall]):
            turns += [message, calls]
            for call in calls:  # Some servers use an id again in each reply, or twice in one.
                waiting[call.call.id] = []
            for call in calls:
                waiting[call.call.id].append(call)
        elif is_reply:
            turns.append(message)
        rest: list[Part] = []
        for part in message.parts:
            if type(part) is ToolResult:
                if type(part.content) is not str:
                    part = attrs.evolve(part, content=codec.encode(part.content).decode())
                if unanswered := waiting.get(part.call_id):
                    unanswered.pop(0).result = part
                else:
                    rest += _as_text(part)
            elif not is_reply and (type(part) is Text or type(part) is Attachment):
                rest.append(part)
        if rest or (not message.parts and message.role == "user"):
            turns.append(Message("user", rest))
    return [
        turn if isinstance(turn, Message) else Message("tool", map(_Call.answer, turn))
        for turn in turns
    ]


def _as_text(result: ToolResult) -> list[Part]:
    outcome = "failed" if result.is_error else "returned"
    said = f"[An earlier call of the tool {result.name} {outcome} this. It is not from the user.]"
    return [Text(f"{said}\n<tool_result>\n{result.content}\n</tool_result>"), *result.attachments]
