"""Rewrites a history so that one endpoint accepts it, whoever made its turns."""

import hashlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import attrs

from agent_otel.core import codec
from agent_otel.core.memos import is_memo, memos
from agent_otel.core.messages import (
    HOSTED_SEARCH,
    SEARCH_TOOL,
    Attachment,
    HostedCall,
    HostedResult,
    Message,
    Opaque,
    Part,
    Text,
    ToolCall,
    ToolResult,
    legal_name,
    search_query,
)
from agent_otel.core.model import Toolset
from agent_otel.providers.attachments import Attachments
from agent_otel.providers.formats.base import Format
from agent_otel.providers.turns import in_order

_CONTINUE = Message("user", [Text("(continue)")])
_HOSTED_WORK = (HostedCall, HostedResult, Opaque)
_SIGNATURES = frozenset({"thoughtSignature", "extra_content"})  # A signed call must not change.


class Translator:
    """Takes a history in order, some messages at a time, and gives those to send in their place.

    What comes out needs no further thought about other providers, or about what was stored:

    - A reply's calls are all answered, in order, by the next message. No other has results.
    - A user message has files that the API takes and text that is not blank, and is never empty.
    - A message with a `source` is the endpoint's own, `native` data and all.
    - Any other assistant message has only non-blank `Text`, then `ToolCall`s, with no `native`.
    - A hosted search that cannot be replayed as it came is a `SEARCH_TOOL` call and its result.
    - Call ids are unique, names and foreign ids are legal, and results carry their calls' ids.
    - `tools_found` names only tools that are deferred now, and is None if there are none.
    - Unless `files_in_results`, tools' files follow the last result, in a user message.
    - Only the endpoint's own paused turn comes last as a reply, where it is continued.
    """

    def __init__(self, wire: Format, tools: Toolset, attachments: Attachments) -> None:
        self._wire = wire
        self._tools = tools
        self._attachments = attachments
        self._used: set[str] = set()
        self._item_ids: set[str] = set()
        self._unanswered: deque[ToolCall] = deque()  # As they were sent.
        self._in_flight: set[str] = set()
        self._queries: dict[str, str] = {}
        self._needs_user = False
        self.can_go_on = True
        """False if later messages could change what was given for these. Then start again."""

    def translate(self, messages: Sequence[Message]) -> list[Message]:
        wire, kinds = self._wire, {type(part) for message in messages for part in message.parts}
        if Opaque in kinds or not wire.facts.replays_reasoning:
            messages = list(_as_it_was_asked(wire, messages))
        turns = in_order(messages)
        if HostedCall in kinds or HostedResult in kinds:
            if wire.late_hosted_results:
                _disown_abandoned(turns, wire.source, self._tools)
            _silence_taken_over(turns, wire.source)
        sent: list[Message] = []
        for turn in turns:
            if turn.role == "assistant":
                if self._needs_user and turn.source == wire.source:
                    sent.append(self._user(_CONTINUE))  # As it was sent before this reply.
                sent += self._reply(turn)
                is_last_word = sent and not self._unanswered
                self._needs_user = bool(is_last_word) and self._is_finished_reply(sent[-1])
            elif turn.role == "tool":
                sent += self._results(turn)
                self._needs_user = False
            else:
                is_prompt = turn is turns[-1] and messages[-1].role == "user"
                sent.append(self._user(turn, is_prompt=is_prompt))
        if self._needs_user:  # APIs refuse a history that ends with a reply, or would add to it.
            sent.append(self._user(_CONTINUE))
        self.can_go_on = not (self._in_flight and wire.late_hosted_results)
        return sent

    def _is_finished_reply(self, message: Message) -> bool:
        if message.role != "assistant":
            return False
        if message.source is None:
            return True
        if "token" in memos(message):  # To continue the reply with.
            return False
        at_work = self._in_flight or type(_last_said(message)) in _HOSTED_WORK
        return not (self._wire.late_hosted_results and at_work)

    def _user(self, message: Message, *, is_prompt: bool = False) -> Message:
        self._in_flight, self._needs_user = set(), False
        fit = self._attachments.fit_prompt if is_prompt else self._attachments.fit
        parts = [
            fit(part) if type(part) is Attachment else part
            for part in message.parts
            if type(part) is not Text or part.text.strip()
        ]
        return Message("user", parts or [Text("(empty)")])

    def _results(self, message: Message) -> list[Message]:
        results: list[ToolResult] = []
        moved: list[Part] = []
        for part in message.parts:
            assert type(part) is ToolResult
            results.append(result := self._result(part))
            if not result.attachments:
                continue
            fitted = [self._attachments.fit(file) for file in result.attachments]
            files = tuple(part for part in fitted if isinstance(part, Attachment))
            texts = [result.content, *(part.text for part in fitted if isinstance(part, Text))]
            # Claude takes only text in an error, and only references in a search's result.
            if files and (not self._wire.files_in_results or result.is_error or result.tools_found):
                moved += [Text(f"Files returned by {result.name} (call {result.call_id}):"), *files]
                files = ()
            content = "\n".join(filter(None, texts))
            results[-1] = attrs.evolve(result, content=content, attachments=files)
        answers = _with_parts(message, results)
        return [answers, Message("user", moved)] if moved else [answers]

    def _reply(self, message: Message) -> Iterable[Message]:
        item_ids = set()
        for part in message.parts:
            if type(part) is HostedCall and part.name == HOSTED_SEARCH:
                self._queries[part.id] = search_query(part.arguments)
            if type(native := getattr(part, "native", None)) is dict and native.get("id"):
                item_ids.add(native["id"])
        if item_ids and message.source == self._wire.source and self._repeats(message, item_ids):
            message = Message("assistant", message.parts)
        in_flight = _after_replay(message, self._wire.source, self._tools, self._in_flight)
        self._in_flight = in_flight or set()
        if in_flight is None:
            return self._foreign(message)
        parts = [self._sendable(p) if type(p) is ToolCall else p for p in message.parts]
        return [_with_parts(message, parts)] if parts else []

    def _repeats(self, message: Message, item_ids: set[str]) -> bool:
        """Whether a reply is in the history twice. The ids of its items may go back only once."""
        item_ids -= {call.id for call in message.tool_calls}  # These can simply be replaced.
        repeats = not self._item_ids.isdisjoint(item_ids)
        self._item_ids |= item_ids
        return repeats

    def _foreign(self, message: Message) -> Iterator[Message]:
        texts: list[Part] = []
        calls: list[ToolCall] = []
        for is_text, run in itertools.groupby(message.parts, lambda part: type(part) is Text):
            if is_text:  # Citations split one text into many parts.
                text = "".join([part.text for part in run if type(part) is Text])
                texts += [Text(text)] if text.strip() else []
                continue
            for part in run:
                if type(part) is ToolCall:
                    calls.append(part)
                elif type(part) is HostedResult and part.tools_found is not None:
                    query = {"query": self._queries.get(part.call_id, "")}
                    call = self._adopt(ToolCall(part.call_id, SEARCH_TOOL, query))
                    yield Message("assistant", [*texts, call])
                    yield Message("tool", [self._result(_search_result(part))])
                    texts = []
        if texts or calls:
            yield Message("assistant", [*texts, *map(self._adopt, calls)])

    def _adopt(self, call: ToolCall) -> ToolCall:
        return self._sendable(ToolCall(self._free_id(call.id), call.name, call.arguments))

    def _free_id(self, chosen: str) -> str:
        # A hash, not a random id: each return to a provider must rebuild the same prefix.
        while chosen in self._used or not self._wire.legal_id.fullmatch(chosen):
            seed = f"{chosen}{len(self._used)}".encode(errors="replace")
            chosen = hashlib.sha256(seed).hexdigest()[:9]
        return chosen

    def _sendable(self, sent: ToolCall) -> ToolCall:
        """The call with a free id and a legal name. Its result is then expected."""
        if sent.id in self._used:
            sent = attrs.evolve(sent, id=self._free_id(sent.id))
        # Models invent names, such as multi_tool_use.parallel, that even their own API refuses.
        name = legal_name(sent.name or "unknown")
        if name != sent.name and _SIGNATURES.isdisjoint(sent.native or ()):
            sent = attrs.evolve(sent, name=name)
        self._used.add(sent.id)
        self._unanswered.append(sent)
        return sent

    def _result(self, result: ToolResult) -> ToolResult:
        call = self._unanswered.popleft()
        if call.id != result.call_id or call.name != result.name:
            result = attrs.evolve(result, call_id=call.id, name=call.name)
        if result.tools_found is None:
            return result
        found = tuple(name for name in result.tools_found if name in self._tools.deferred)
        return attrs.evolve(result, tools_found=found or None)


def _as_it_was_asked(wire: Format, messages: Sequence[Message]) -> Iterator[Message]:
    """The history with each instruction of ours in its place, before the reply that it led to."""
    for message in messages:
        if message.source == wire.source:
            if instruction := memos(message).get("instruction"):
                yield Message.user(instruction)
            if not wire.facts.replays_reasoning:
                message = attrs.evolve(message, source=None)
        yield message


def _with_parts(message: Message, parts: Sequence[Part]) -> Message:
    is_same = tuple(parts) == message.parts
    return message if is_same else Message(message.role, parts, message.source)


def _last_said(message: Message) -> Part | None:
    return next((part for part in reversed(message.parts) if not is_memo(part)), None)


def _silence_taken_over(messages: list[Message], source: str) -> None:
    """Drop the half answer of a paused turn that another model took over, and so starts afresh."""
    answered_by: str | None = source  # Whose reply comes next, or None if no reply does.
    for index in reversed(range(len(messages))):
        message = messages[index]
        is_taken_over = message.role == "assistant" and answered_by not in (None, message.source)
        if is_taken_over and type(_last_said(message)) in (HostedCall, HostedResult):
            parts = [part for part in message.parts if type(part) is not Text]
            messages[index] = Message("assistant", parts)
        else:
            answered_by = message.source


def _disown_abandoned(messages: list[Message], source: str, tools: Toolset) -> None:
    """Take the `source` off those of the endpoint's replies that it would refuse.

    A hosted call can get its result a reply later. If a user or another model speaks first, the
    result never comes.
    """
    refused: list[int] = []
    waiting: list[int] = []
    in_flight: set[str] = set()
    for index, message in enumerate(messages):
        if message.role == "tool":
            continue
        after = _after_replay(message, source, tools, in_flight)
        in_flight = after or set()
        if after:
            waiting.append(index)
            continue
        if after is None:
            refused += [*waiting, index] if message.source == source else waiting
        waiting.clear()
    for index in refused:
        messages[index] = Message("assistant", messages[index].parts)


def _after_replay(
    message: Message, source: str, tools: Toolset, in_flight: set[str]
) -> set[str] | None:
    """The hosted calls in flight after a message, or None if it cannot go back as it came.

    A provider refuses a result without its call, and its own search once the search, or a tool
    that it found, is gone.
    """
    if message.source != source:
        return None
    after = set(in_flight)
    for part in message.parts:
        if type(part) is HostedCall:
            if part.name == HOSTED_SEARCH and not tools.deferred:
                return None
            after.add(part.id)
        elif type(part) is HostedResult:
            gone = any(name not in tools.deferred for name in part.tools_found or ())
            if gone or part.call_id not in after:
                return None
            after.remove(part.call_id)
    return after


def _search_result(result: HostedResult) -> ToolResult:
    found = result.tools_found or ()
    content = result.error or codec.encode({"tools_found": found}).decode()
    return ToolResult(result.call_id, SEARCH_TOOL, content, bool(result.error), (), found)
