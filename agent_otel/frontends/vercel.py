"""The Vercel AI SDK's UI message stream, which `useChat` reads."""

import itertools
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Literal, Unpack

import msgspec

from agent_otel.agent import Agent
from agent_otel.core.codec import Json
from agent_otel.core.messages import Attachment, Message
from agent_otel.core.results import StopReason
from agent_otel.frontends import request as requests, stored
from agent_otel.frontends.request import BadRequest, Body, ChatRequest, Id, Reason, Screen
from agent_otel.frontends.response import SSE_HEADERS, Response
from agent_otel.frontends.view import DEFAULT_SHOW, Call, Show, as_data
from agent_otel.frontends.writer import Ending, Writer
from agent_otel.runtime.approvals import Decision, Deny
from agent_otel.runtime.run import RunOptions, new_id

__all__ = ["HEADERS", "history", "read", "respond"]

HEADERS = SSE_HEADERS | {"x-vercel-ai-ui-message-stream": "v1"}

_ASKED_AGAIN = "~again~"
_FINISH_REASONS = {
    StopReason.COMPLETED: "stop",
    StopReason.LENGTH: "length",
    StopReason.CONTENT_FILTER: "content-filter",
    StopReason.APPROVAL: "tool-calls",
}
_STATES = {
    "running": "input-available",
    "waiting": "approval-requested",
    "done": "output-available",
    "failed": "output-error",
    "denied": "output-denied",
}


class _Approval(msgspec.Struct):
    id: Id
    approved: bool | None = None
    reason: Reason | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    preliminary: bool | None = None
    approval: _Approval | None = None

    @property
    def is_open_call(self) -> bool:
        has_output = (self.state or "").startswith("output-") and not self.preliminary
        return self.tool_call_id is not None and not has_output


class _Message(msgspec.Struct):
    role: str
    parts: list[_Part]
    id: str | None = None


class _Request(msgspec.Struct, rename="camel"):
    id: Id
    messages: list[_Message]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None


def read(body: Body) -> ChatRequest:
    """The new prompt and the decisions in a request's JSON. Raises `BadRequest`."""
    sent = requests.parse(body, _Request)
    if not sent.messages:
        raise BadRequest("The request has no messages.")
    # A client names the message that it has edited, wants again, or has decided a call in.
    named = [m for m in sent.messages if sent.message_id and m.id == sent.message_id]
    newest = (named or sent.messages)[-1]
    is_prompt = newest.role == "user"
    if sent.message_id and (is_prompt or sent.trigger == "regenerate-message"):
        raise requests.cannot_change()
    answers = sent.messages[-2:-1] if is_prompt else [newest]
    parts = [part for answer in answers if answer.role == "assistant" for part in answer.parts]
    continued = [] if is_prompt else parts  # The answer to a prompt is a message of its own.
    return ChatRequest(
        chat_id=sent.id,
        prompt=requests.prompt_of([*_pieces(newest)]) if is_prompt else None,
        decisions=_decisions(parts),
        message_id=newest.id if is_prompt else None,
        screen=Screen(
            call_ids=[part.tool_call_id for part in continued if part.tool_call_id],
            open_calls=[
                Call(part.tool_call_id or "", part.type.removeprefix("tool-"))
                for part in continued
                if part.is_open_call
            ],
        ),
    )


def _decisions(parts: Sequence[_Part]) -> dict[str, Decision]:
    decisions: dict[str, Decision] = {}
    for approval in (part.approval for part in parts if part.state == "approval-responded"):
        if approval is None or approval.approved is None:
            raise BadRequest("An approval's response needs `id` and `approved`.")
        call_id = approval.id.partition(_ASKED_AGAIN)[0]
        decisions[call_id] = approval.approved or Deny(approval.reason)
    return decisions


def _pieces(message: _Message) -> Iterator[str | Attachment]:
    for part in message.parts:
        if part.type == "text":
            yield part.text
        elif part.type == "file":
            header, _, data = part.url.partition(",")
            if not (header.startswith("data:") and header.endswith(";base64")):
                raise requests.not_inline()
            yield requests.attachment(part.media_type, data, part.filename)


def respond(
    agent: Agent[Any],
    request: ChatRequest,
    *,
    show: Show = DEFAULT_SHOW,
    hold: bool = False,
    **options: Unpack[RunOptions],
) -> AsyncGenerator[bytes]:
    """Stream the agent's run as a response's body. `options` are those of `Agent.stream`.

    `hold` sends each answer only once it stands, for clients that lack `reset-step`.
    """
    writer = _Writer(resumes=request.prompt is None)
    return Response(agent, request, options, writer, show, hold).frames()


class _Writer(Writer):
    last_frame = b"data: [DONE]\n\n"

    def __init__(self, resumes: bool) -> None:
        super().__init__()
        self._in_decided_step = resumes
        self._open: str | None = None
        """`text` or `reasoning`, while such a part is being written."""
        self._pieces: list[str] = []
        self._parts = 0
        self._steps = 0
        self._streaming: set[Call] = set()
        # A client can reset only its last step, so inner steps are written into the one before.
        self._shown: list[Call | tuple[str, list[str]]] = []
        self._progress: dict[Call, Any] = {}
        self._standing = 0
        """How many of that step's parts came before the latest inner step."""
        self._reserved: dict[str, str] | None = None
        """By kind, what that step's empty parts get when it finishes."""

    def start(self, metadata: Json) -> None:
        self.send("start", messageMetadata=metadata)

    def step(self, inner: bool = False) -> None:
        if inner:
            self._close_part()
        else:
            self._finish_step()
            self._steps, self._shown = self._steps + 1, []
            self.send("start-step")
        self._standing = len(self._shown)

    def clear_step(self) -> None:
        self._reset_to(self._shown[: self._standing])

    def reword(self, text: str) -> None:
        if self._reserved is None:
            calls = [part for part in self._shown if isinstance(part, Call)]
            self._reset_to([("text", [text]), *calls] if text else calls)
            return
        if text and "text" not in self._reserved:
            self.text(text)
        self._reserved = {kind: text if kind == "text" else "" for kind in self._reserved}

    def reserve(self, reasoning: str, text: str) -> None:
        self._reserved = {k: said for k, said in (("reasoning", reasoning), ("text", text)) if said}
        for kind in self._reserved:
            self.send(f"{kind}-start", id=f"{kind}-{self._steps}")

    def reasoning(self, piece: str) -> None:
        self._delta("reasoning", piece)

    def text(self, piece: str) -> None:
        self._delta("text", piece)

    def arguments(self, call: Call, piece: str) -> None:
        if call not in self._streaming:
            self._close_part()
            self._streaming.add(call)
            self.send("tool-input-start", toolCallId=call.id, toolName=call.name)
        self.send("tool-input-delta", toolCallId=call.id, inputTextDelta=piece)

    def call(self, call: Call) -> None:
        self._close_part()
        self._shown.append(call)
        self.send(
            "tool-input-available", toolCallId=call.id, toolName=call.name, input=call.arguments
        )

    def progress(self, call: Call, data: Any) -> None:
        self._progress[call] = data
        self.send("tool-output-available", toolCallId=call.id, output=data, preliminary=True)

    def outcome(self, call: Call) -> None:
        self.send(f"tool-{_STATES[call.state]}", toolCallId=call.id, **_outcome(call))

    def end(self, ending: Ending, waiting: Sequence[Call]) -> None:
        # A decision goes to the first part with its id, so one that is asked again needs another.
        mark = "" if ending.stop_reason else _ASKED_AGAIN + new_id()
        for call in waiting:
            approval_id = f"{call.approval_id}{mark}"
            self.send("tool-approval-request", approvalId=approval_id, toolCallId=call.id)
        has_calls = self._standing or (self._in_decided_step and not self._steps)
        if ending.stop_reason and has_calls and not waiting:
            self.step()  # A client may send again and again while its last step has finished calls.
        self._finish_step()
        if ending.stop_reason is None:
            self.send("message-metadata", messageMetadata=ending.metadata)
            self.send("error", errorText=ending.error)
        else:
            reason = _FINISH_REASONS.get(ending.stop_reason, "other")
            self.send("finish", finishReason=reason, messageMetadata=ending.metadata)

    def _reset_to(self, parts: Sequence[Call | tuple[str, list[str]]]) -> None:
        self._open, self._shown, self._standing = None, [], len(parts)
        self._streaming.clear()
        self.send("reset-step")
        for part in parts:
            if isinstance(part, Call):
                self.call(part)
                if part.state != "running":
                    self.outcome(part)
                elif part in self._progress:
                    self.progress(part, self._progress[part])
            else:
                self._delta(part[0], "".join(part[1]))
                self._close_part()

    def _delta(self, kind: str, piece: str) -> None:
        if self._open != kind:
            self._close_part()
            self._open, self._parts, self._pieces = kind, self._parts + 1, []
            self._shown.append((kind, self._pieces))
            self.send(f"{kind}-start", id=str(self._parts))
        self._pieces.append(piece)
        self.send(f"{kind}-delta", id=str(self._parts), delta=piece)

    def _close_part(self) -> None:
        if self._open:
            self.send(f"{self._open}-end", id=str(self._parts))
        self._open = None

    def _finish_step(self) -> None:
        self._close_part()
        for kind, said in (self._reserved or {}).items():
            self.send(f"{kind}-delta", id=f"{kind}-{self._steps}", delta=said)
            self.send(f"{kind}-end", id=f"{kind}-{self._steps}")
        self._reserved = None
        if self._steps:
            self.send("finish-step")


def history(messages: Sequence[Message], *, show: Show = DEFAULT_SHOW) -> Json:
    """A stored conversation as `{"messages": [...]}`, for `useChat` after a page's reload."""
    rendered: list[Json] = []
    for _, group in itertools.groupby(stored.conversation(messages, show), type):
        entries = list(group)
        rendered += [_user_message(e) for e in entries if isinstance(e, stored.Question)]
        if steps := [e for e in entries if isinstance(e, stored.Answer)]:
            parts = [part for step in steps for part in _step_parts(step)]
            metadata = steps[-1].metadata
            rendered.append(
                {"id": steps[0].id, "role": "assistant", "metadata": metadata, "parts": parts}
            )
    return {"messages": rendered}


def _user_message(question: stored.Question) -> Json:
    parts: list[Json] = []
    for part in question.parts:
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        else:
            url = f"data:{part.media_type};base64,{stored.base64_of(part)}"
            named = {"filename": part.name} if part.name else {}
            parts.append({"type": "file", "mediaType": part.media_type, "url": url, **named})
    return {"id": question.id, "role": "user", "parts": parts}


def _step_parts(answer: stored.Answer) -> Iterator[Json]:
    yield {"type": "step-start"}
    for kind, text in (("reasoning", answer.reasoning), ("text", answer.text)):
        if text:
            yield {"type": kind, "text": text, "state": "done"}
    for call in answer.calls:
        part: Json = {"type": f"tool-{call.name}", "toolCallId": call.id, "input": call.arguments}
        if call.state == "waiting":
            part["approval"] = {"id": call.approval_id}
        elif call.approval_id and call.state != "running":
            part["approval"] = {"id": call.approval_id, "approved": call.state != "denied"}
        yield part | {"state": _STATES[call.state]} | _outcome(call)


def _outcome(call: Call) -> Json:
    if call.state == "done":
        return {"output": as_data(call.output) if call.output else None}
    return {"errorText": call.output} if call.state == "failed" else {}
