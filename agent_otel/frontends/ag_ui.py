"""AG-UI 1.0 over server-sent events, which `HttpAgent` of `@ag-ui/client` reads."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Literal, Unpack

import msgspec

from agent_otel.agent import Agent
from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.messages import Attachment, Message
from agent_otel.core.results import StopReason
from agent_otel.frontends import request as requests, stored
from agent_otel.frontends.request import BadRequest, Body, ChatRequest, Id, Reason, Screen
from agent_otel.frontends.response import SSE_HEADERS, Response
from agent_otel.frontends.view import DEFAULT_SHOW, Call, Show
from agent_otel.frontends.writer import Ending, Writer
from agent_otel.runtime.approvals import Decision, Deny
from agent_otel.runtime.run import RunOptions, new_id

__all__ = ["HEADERS", "history", "read", "respond"]

HEADERS = dict(SSE_HEADERS)

_DECISION_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str = ""


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    source: _Source | None = None
    metadata: Any = None


class _Function(msgspec.Struct):
    name: str


class _ToolCall(msgspec.Struct):
    id: str
    function: _Function


class _Message(msgspec.Struct, rename="camel"):
    role: str
    id: str | None = None
    content: Any = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: Id
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Decision(msgspec.Struct):
    approved: bool
    reason: Reason | None = None


class _Request(msgspec.Struct, rename="camel"):
    thread_id: Id
    run_id: Id
    messages: list[Any]
    resume: list[_Resume] | None = None


def read(body: Body) -> ChatRequest:
    """The new prompt and the decisions in a `RunAgentInput`'s JSON. Raises `BadRequest`."""
    sent = requests.parse(body, _Request)
    messages = requests.convert(sent.messages, list[_Message], "messages")
    asked = messages[-1] if messages and messages[-1].role == "user" else None
    calls = [call for message in messages for call in message.tool_calls or ()]
    answered = {message.tool_call_id for message in messages}
    resumed = [call for call in reversed(calls) if sent.resume and call.id not in answered]
    return ChatRequest(
        chat_id=sent.thread_id,
        prompt=requests.prompt_of([*_pieces(asked.content)]) if asked else None,
        decisions={entry.interrupt_id: _decision(entry) for entry in sent.resume or ()},
        message_id=asked.id if asked else None,
        screen=Screen(
            call_ids=[call.id for call in calls],
            open_calls=[Call(call.id, call.function.name) for call in resumed],
            messages=sent.messages,
            run_id=sent.run_id,
        ),
    )


def _pieces(content: Any) -> Iterator[str | Attachment]:
    if isinstance(content, str):
        yield content
        return
    for part in requests.convert(content, list[_Part], "content of the user's message"):
        if part.type == "text":
            yield part.text
        elif part.source is None:
            raise BadRequest(f"A part of type {part.type[:100]!r} has no `source`.")
        elif part.source.type != "data":
            raise requests.not_inline()
        else:
            name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
            name = name if isinstance(name, str) else None
            yield requests.attachment(part.source.mime_type, part.source.value, name)


def _decision(entry: _Resume) -> Decision:
    if entry.status == "cancelled":
        return False
    said = requests.convert(entry.payload, _Decision, 'payload, such as {"approved": true}')
    return said.approved or Deny(said.reason)


def respond(
    agent: Agent[Any],
    request: ChatRequest,
    *,
    show: Show = DEFAULT_SHOW,
    **options: Unpack[RunOptions],
) -> AsyncGenerator[bytes]:
    """Stream the agent's run as a response's body. `options` are those of `Agent.stream`."""
    return Response(agent, request, options, _Writer(request), show).frames()


class _Writer(Writer):
    """Only a snapshot of all messages can remove one, so this keeps what the client has."""

    def __init__(self, request: ChatRequest) -> None:
        super().__init__()
        self._run = {"threadId": request.chat_id, "runId": request.screen.run_id}
        self._earlier = list(request.screen.messages)
        self._metadata: Json = {}
        self._id = self._outer_id = ""
        self._thoughts: list[str] = []
        self._text: list[str] = []
        self._calls: list[Call] = []
        self._results: list[Json] = []
        self._open: str | None = None
        """`TEXT` or `REASONING`, while such a message is being written."""
        self._streaming: list[Call] = []

    def start(self, metadata: Json) -> None:
        self._metadata = metadata
        self.send("RUN_STARTED", **self._run, protocolVersion="1.0", metadata=metadata)

    def step(self, inner: bool = False) -> None:
        self._close_message()
        thoughts, text = "".join(self._thoughts), "".join(self._text)
        self._earlier += _said(stored.Answer(self._id, self._metadata, thoughts, text, self._calls))
        self._earlier += self._results
        self._id, self._thoughts, self._text, self._calls, self._results = new_id(), [], [], [], []
        if not inner:
            self._outer_id = self._id

    def clear_step(self) -> None:
        self._close_message()
        for call in self._streaming:
            self.send("TOOL_CALL_END", toolCallId=call.id)
        # A client keeps reasoning that a snapshot leaves out, so it is emptied instead.
        emptied = [_reasoning_message(self._id, "")] if self._thoughts else []
        self._thoughts, self._text, self._streaming = [], [], []
        self.send("MESSAGES_SNAPSHOT", messages=self._earlier + self._results + emptied)

    def reword(self, text: str) -> None:
        self.step(inner=True)
        new = {self._outer_id: text, _reasoning_id(self._outer_id): ""}
        self._earlier = [
            message | {"content": new[message["id"]]} if message.get("id") in new else message
            for message in self._earlier
        ]
        self.clear_step()

    def reasoning(self, piece: str) -> None:
        message_id = _reasoning_id(self._id)
        if self._open != "REASONING":
            self._close_message()
            self._open = "REASONING"
            self.send("REASONING_START", messageId=message_id)
            self.send("REASONING_MESSAGE_START", messageId=message_id, role="reasoning")
        self._thoughts.append(piece)
        self.send("REASONING_MESSAGE_CONTENT", messageId=message_id, delta=piece)

    def text(self, piece: str) -> None:
        if self._open != "TEXT":
            self._close_message()
            self._open = "TEXT"
            self.send(
                "TEXT_MESSAGE_START", messageId=self._id, role="assistant", metadata=self._metadata
            )
        self._text.append(piece)
        self.send("TEXT_MESSAGE_CONTENT", messageId=self._id, delta=piece)

    def arguments(self, call: Call, piece: str) -> None:
        if call not in self._streaming:
            self._close_message()
            self._streaming.append(call)
            self.send(
                "TOOL_CALL_START",
                toolCallId=call.id,
                toolCallName=call.name,
                parentMessageId=self._id,
            )
        if piece:
            self.send("TOOL_CALL_ARGS", toolCallId=call.id, delta=piece)

    def call(self, call: Call) -> None:
        if call not in self._streaming:
            self.arguments(call, codec.encode(call.arguments).decode())
        self._streaming.remove(call)
        self._calls.append(call)
        self.send("TOOL_CALL_END", toolCallId=call.id)

    def progress(self, call: Call, data: Any) -> None:
        content = {"toolCallId": call.id, "data": data}
        self.send(
            "ACTIVITY_SNAPSHOT",
            messageId=f"progress-{call.id}",
            activityType="progress",
            content=content,
        )

    def outcome(self, call: Call) -> None:
        message = _tool_message(call)
        self._results.append(message)
        fields = {name: value for name, value in message.items() if name != "id"}
        self.send("TOOL_CALL_RESULT", messageId=message["id"], **fields)

    def end(self, ending: Ending, waiting: Sequence[Call]) -> None:
        self._close_message()
        interrupts = [_interrupt(call) for call in waiting]
        if ending.stop_reason is None:
            metadata = ending.metadata | ({"interrupts": interrupts} if interrupts else {})
            self.send("RUN_ERROR", message=ending.error, code=ending.error_code, metadata=metadata)
            return
        outcome: Json = {"type": "success"}
        if interrupts:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        elif ending.stop_reason is StopReason.ABANDONED:
            outcome = {"type": "cancelled"}
        self.send("RUN_FINISHED", **self._run, outcome=outcome, metadata=ending.metadata)

    def _close_message(self) -> None:
        if self._open == "TEXT":
            self.send("TEXT_MESSAGE_END", messageId=self._id)
        elif self._open == "REASONING":
            self.send("REASONING_MESSAGE_END", messageId=_reasoning_id(self._id))
            self.send("REASONING_END", messageId=_reasoning_id(self._id))
        self._open = None


def history(messages: Sequence[Message], *, show: Show = DEFAULT_SHOW) -> Json:
    """A stored conversation as `{"messages": [...], "interrupts": [...]}`, for a page's reload."""
    rendered: list[Json] = []
    interrupts: list[Json] = []
    for entry in stored.conversation(messages, show):
        if isinstance(entry, stored.Question):
            rendered.append({"id": entry.id, "role": "user", "content": _content(entry.parts)})
            continue
        rendered += _said(entry)
        rendered += [_tool_message(c) for c in entry.calls if c.state not in ("running", "waiting")]
        interrupts += [_interrupt(call) for call in entry.calls if call.state == "waiting"]
    return {"messages": rendered, "interrupts": interrupts}


def _content(parts: Sequence[str | Attachment]) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [{"type": "text", "text": p} if isinstance(p, str) else _file_part(p) for p in parts]


def _file_part(file: Attachment) -> Json:
    return {
        "type": "image" if file.media_type.startswith("image/") else "document",
        "source": {"type": "data", "value": stored.base64_of(file), "mimeType": file.media_type},
        **({"metadata": {"filename": file.name}} if file.name else {}),
    }


def _said(answer: stored.Answer) -> Iterator[Json]:
    if answer.reasoning:
        yield _reasoning_message(answer.id, answer.reasoning)
    said: Json = {"content": answer.text} if answer.text else {}
    for call in answer.calls:
        function = {"name": call.name, "arguments": codec.encode(call.arguments).decode()}
        said.setdefault("toolCalls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    if said:
        yield {"id": answer.id, "role": "assistant", "metadata": answer.metadata, **said}


def _reasoning_id(answer_id: str) -> str:
    return f"reasoning-{answer_id}"


def _reasoning_message(answer_id: str, text: str) -> Json:
    return {"id": _reasoning_id(answer_id), "role": "reasoning", "content": text}


def _tool_message(call: Call) -> Json:
    return {
        "id": f"result-{call.id}",
        "role": "tool",
        "toolCallId": call.id,
        "content": call.output,
        "metadata": {"state": call.state},
    }


def _interrupt(call: Call) -> Json:
    return {
        "id": call.approval_id,
        "reason": "tool_call",
        "toolCallId": call.id,
        "responseSchema": _DECISION_SCHEMA,
    }
