"""Rewrites a history so that one endpoint accepts it, whoever made its turns."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator

import attrs

from agent_otel import codec
from agent_otel.messages import (
    HOSTED_SEARCH,
    SEARCH_TOOL,
    HostedCall,
    HostedResult,
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
    search_query,
)
from agent_otel.model import Toolset


class Translator:
    """Takes a history's messages in order, and gives those to send in their place.

    What comes out needs no further thought about other providers:

    - A message with a `source` is the endpoint's own, `native` data and all.
    - Any other assistant message has only non-blank `Text`, then `ToolCall`s, with no `native`.
    - A hosted search that cannot be replayed as it came is a `SEARCH_TOOL` call and its result.
    - Call ids are legal, foreign ones are unique, and results carry their calls' ids.
    - `tools_found` names only tools that are deferred now, and is None if there are none.
    """

    def __init__(self, source: str, legal_id: re.Pattern[str], tools: Toolset) -> None:
        self._source = source
        self._legal_id = legal_id
        self._tools = tools
        self._used: set[str] = set()
        self._renamed: dict[str, str] = {}
        self._searches: dict[str, HostedCall] = {}

    def translate(self, message: Message) -> Iterator[Message]:
        if message.role == "user":
            yield message
        elif message.role == "tool":
            if results := [self._result(p) for p in message.parts if type(p) is ToolResult]:
                yield Message("tool", results)
        elif message.source == self._source and self._replayable(message):
            self._renamed.clear()
            self._used.update([call.id for call in message.tool_calls])
            self._searches.update(_searches(message))
            if message.parts:
                yield message
        else:
            yield from self._foreign(message)

    def _replayable(self, message: Message) -> bool:
        """A provider refuses its own search once the search, or a tool it found, is gone."""
        deferred = self._tools.deferred
        return all(
            deferred and all(name in deferred for name in part.tools_found)
            for part in message.parts
            if type(part) is HostedResult and part.tools_found is not None
        )

    def _foreign(self, message: Message) -> Iterator[Message]:
        self._renamed.clear()
        self._searches.update(_searches(message))
        texts: list[Part] = []
        calls: list[Part] = []
        for part in message.parts:
            if type(part) is Text and part.text.strip():
                texts.append(Text(part.text))
            elif type(part) is ToolCall:
                calls.append(ToolCall(self._claim(part.id), part.name, part.arguments))
            elif type(part) is HostedResult and part.call_id in self._searches:
                query = search_query(self._searches[part.call_id].arguments)
                call = ToolCall(self._claim(part.call_id), SEARCH_TOOL, {"query": query})
                yield Message("assistant", [*texts, call])
                yield Message("tool", [self._result(_search_result(part))])
                texts = []
        if texts or calls:
            yield Message("assistant", texts + calls)

    def _claim(self, original: str) -> str:
        # A hash, not a random id: each return to a provider must rebuild the same prefix.
        chosen = original
        while chosen in self._used or not self._legal_id.fullmatch(chosen):
            seed = f"{chosen}{len(self._used)}".encode(errors="replace")
            chosen = hashlib.sha256(seed).hexdigest()[:9]
        self._used.add(chosen)
        self._renamed[original] = chosen
        return chosen

    def _result(self, result: ToolResult) -> ToolResult:
        call_id = self._renamed.get(result.call_id, result.call_id)
        if call_id == result.call_id and result.tools_found is None:
            return result
        found = tuple(name for name in result.tools_found or () if name in self._tools.deferred)
        return attrs.evolve(result, call_id=call_id, tools_found=found or None)


def _searches(message: Message) -> dict[str, HostedCall]:
    return {p.id: p for p in message.parts if type(p) is HostedCall and p.name == HOSTED_SEARCH}


def _search_result(result: HostedResult) -> ToolResult:
    found = result.tools_found or ()
    content = result.error or codec.encode({"tools_found": found}).decode()
    return ToolResult(result.call_id, SEARCH_TOOL, content, bool(result.error), (), found)
