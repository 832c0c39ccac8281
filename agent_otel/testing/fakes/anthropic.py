"""A fake of Anthropic's Messages API, at Anthropic and on Vertex."""

import itertools
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

from agent_otel.core.codec import Json
from agent_otel.core.messages import Reasoning, Text, ToolCall
from agent_otel.testing.fakes import claude, prompt, wire
from agent_otel.testing.fakes.wire import Refusal, require, sse
from agent_otel.testing.script import fragments, pieces

_FIELDS = {
    "text": "text citations",
    "thinking": "thinking signature",
    "redacted_thinking": "data",
    "tool_use": "id name input caller",
    "tool_result": "tool_use_id content is_error",
    "image": "source",
    "document": "source title context citations",
}
_STOPS = {
    "stop": "end_turn",
    "tool_call": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
    "pause": "pause_turn",
}
_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_TOOL_BLOCKS = ("tool_use", "tool_result")
_DOCUMENTS = {"base64": "application/pdf", "text": "text/plain"}

Turn = tuple[str, list[Json]]


def _values(blocks: list[Json], kind: str, field: str) -> list[str]:
    return [block[field] for block in blocks if block["type"] == kind]


def _kinds(turns: list[Turn]) -> claude.Kinds:
    return [(role, [block["type"] for block in blocks]) for role, blocks in turns]


class Messages(wire.Exchange):
    model_class = "Anthropic"
    default_model = "claude-sonnet-4-6"
    route = "/v1/messages|/publishers/anthropic/models/[^/]+:(rawPredict|streamRawPredict)"
    request_id_header = "request-id"
    closing_events = 2

    @property
    def on_vertex(self) -> bool:
        return self.path.endswith("Predict")

    @property
    def model(self) -> str:
        if self.on_vertex:
            return urllib.parse.unquote(self.path.rpartition("/")[2].rpartition(":")[0])
        return super().model

    @property
    def system(self) -> list[Json]:
        return wire.blocks(self.body.get("system"))

    @property
    def loaded_tools(self) -> list[Json]:
        return [tool for tool in self.tools if not tool.get("defer_loading")]

    @property
    def search_tool(self) -> str | None:
        searches = (t for t in self.tools if t.get("type", "").startswith("tool_search_tool_"))
        return next((tool["name"] for tool in searches), None)

    @property
    def hosts_search(self) -> bool:
        return self.search_tool is not None

    def turns(self) -> list[Turn]:
        """The messages, with neighbours of one role joined as the API joins them."""
        return [
            (role, [block for message in group for block in wire.blocks(message["content"])])
            for role, group in itertools.groupby(self.body["messages"], lambda m: m["role"])
        ]

    def check(self) -> None:
        self._check_settings()
        self._check_tools()
        claude.check(self.body, self.model, self.traits)
        require(self.body["messages"], "At least one message is required.")
        require(all(m["content"] for m in self.body["messages"]), "A message has empty content.")
        turns = self.turns()
        for block in self.system:
            self._check_block(block)
        for at, (role, blocks) in enumerate(turns):
            require(role in ("user", "assistant") or (role == "system" and at), "Unexpected role.")
            answers = [block["type"] == "tool_result" for block in blocks]
            require(answers == sorted(answers, reverse=True), "Tool results must come first.")
            for block in blocks:
                self._check_block(block)
                if block["type"] == "thinking":
                    binding = self._binding(turns[:at])
                    claude.verify(self, self.body, block["signature"], block["thinking"], binding)
                elif block["type"] == "redacted_thinking":
                    self.verify(block["data"])
        every = [block for _, blocks in turns for block in blocks]
        wire.check_names(_values(every, "tool_use", "id"), r"[A-Za-z0-9_-]+", "call id")
        self._check_server_calls(turns, every)
        wire.check_pairs(
            (_values(blocks, "tool_use", "id"), _values(blocks, "tool_result", "tool_use_id"))
            for _, blocks in turns
        )
        claude.check_turn_began_with_thinking(self.body, _kinds(turns))

    def _check_settings(self) -> None:
        body, version = self.body, self.headers.get("anthropic-version", "")
        if self.on_vertex:
            require("anthropic_version" in body, "anthropic_version: Field required")
            require("model" not in body, "model: Extra inputs are not permitted")
        else:
            require(version, "The anthropic-version header is required.")
        require(body["max_tokens"] > 0, "max_tokens must be positive.")
        sampling = body.keys() & {"temperature", "top_p", "top_k"}
        require(version < "2026-10-21" or not sampling, f"This version has no {sampling}.")
        claude.check_marks(claude.marks_in(body))
        if "block_binding" in body.get("thinking", {}):
            betas = self.headers.get("anthropic-beta", "")
            require("thinking-binding-controls" in betas, "block_binding needs its beta header.")

    def _check_tools(self) -> None:
        names = [tool["name"] for tool in self.tools]
        wire.check_names(names, r"[A-Za-z0-9_-]{1,128}", "tool name")
        deferred = [tool for tool in self.tools if tool.get("defer_loading")]
        require(not names or len(deferred) < len(names), "All tools cannot be deferred.")
        require(len(deferred) <= 10_000, "At most 10,000 tools may be deferred.")
        require(
            not any(tool.get("cache_control") for tool in deferred),
            "A deferred tool cannot have cache_control.",
        )
        require(
            self.traits.tool_search or not (deferred or self.hosts_search),
            f"{self.model!r} does not support tool types: tool_search_tool_bm25_20251119.",
        )
        choice = self.body.get("tool_choice", {"type": "auto"})
        require(choice["type"] in ("auto", "any", "none", "tool"), "Unknown tool_choice.")
        if choice["type"] in ("any", "tool"):
            require(names, "tool_choice needs tools.")
            require(choice.get("name", names[0]) in names, "tool_choice names an absent tool.")
        for item in wire.walk(self.body["messages"]):
            if item.get("type") == "tool_reference":
                name = item.get("tool_name") or item["name"]
                require(name in names, f"Tool reference {name!r} not found in available tools.")

    def _check_block(self, block: Json) -> None:
        kind = block["type"]
        if kind in _FIELDS:
            wire.check_keys(block, f"type cache_control {_FIELDS[kind]}", kind)
        if kind == "text":
            require(block["text"].strip(), "Text blocks must not be blank.")
        elif kind in claude.THINKING:
            require(
                "cache_control" not in block,
                f"{kind}.cache_control: Extra inputs are not permitted",
            )
        elif kind == "image" and block["source"]["type"] == "base64":
            claude.check_image(block["source"]["media_type"], block["source"]["data"])
        elif kind == "document" and block["source"]["type"] in _DOCUMENTS:
            source = block["source"]
            legal = _DOCUMENTS[source["type"]]
            require(
                source["media_type"] == legal,
                f"document.source.{source['type']}.media_type: Input should be {legal!r}",
            )
        elif kind == "tool_use":
            require(isinstance(block["input"], dict), "A call's input must be an object.")
        elif kind == "tool_result":
            inner = wire.blocks(block.get("content"))
            require(inner or not block.get("is_error"), "An error result must not be empty.")
            references = {item["type"] == "tool_reference" for item in inner}
            require(len(references) < 2, "Tool references cannot be mixed with other content.")
            for item in inner if isinstance(block.get("content"), list) else ():
                self._check_block(item)

    def _check_server_calls(self, turns: list[Turn], every: list[Json]) -> None:
        calls = _values(every, "server_tool_use", "id")
        wire.check_names(calls, r"srvtoolu_\w+", "server call id")
        answered = set(calls).intersection(_values(every, "tool_result", "tool_use_id"))
        require(not answered, f"A tool_result cannot answer the server's own {answered}.")
        results = {b["tool_use_id"] for b in every if b["type"].endswith("_tool_result")}
        require(results <= set(calls), "A server result has no server_tool_use.")
        latest = next((blocks for role, blocks in reversed(turns) if role == "assistant"), [])
        in_flight = _values(latest, "server_tool_use", "id")
        require(set(calls) <= {*results, *in_flight}, "A server_tool_use has lost its result.")
        last_role, _ = turns[-1]
        require(in_flight or last_role != "assistant", "Only a paused turn may come last.")

    def _binding(self, turns: list[Turn]) -> str:
        """A digest of what a thinking block is bound to, on the models that bind it."""
        if not self.traits.binds_thinking:
            return ""
        blocks = [b for _, blocks in turns for b in blocks if b["type"] not in claude.THINKING]
        return self.sign(prompt.unmarked([*self.system, *self.loaded_tools, *blocks]))[:16]

    def prompt(self) -> list[prompt.Level]:
        blocks: list[prompt.Block] = []
        for role, content in self.turns():
            for before, item in itertools.pairwise([{"type": None}, *content]):
                # Anthropic's own API counts a run of calls, or of results, as one block.
                joins = item["type"] == before["type"] and item["type"] in _TOOL_BLOCKS
                blocks.append(prompt.block({role: item}, joins and not self.on_vertex))
        if self.body.get("cache_control"):
            prompt.mark_last(blocks)
        system, messages = claude.cache_settings(
            self.body, bool(self.images(self.body["messages"]))
        )
        return [
            prompt.Level([prompt.block(t) for t in self.loaded_tools]),
            prompt.Level([prompt.block(b) for b in self.system], system),
            prompt.Level(blocks, messages),
        ]

    def images(self, value: Any) -> list[str]:
        pictures = (item for item in wire.walk(value) if item.get("type") == "image")
        return [s["data"] for s in wire.walk([p.get("source") for p in pictures]) if "data" in s]

    def overflow(self, tokens: int, window: int) -> Refusal:
        return Refusal(claude.too_long(tokens, window))

    def answer(self, parts: Sequence[wire.Piece], finish: str, counts: wire.Counts) -> Json:
        turns = self.turns()
        parts = claude.with_thinking(self.body, _kinds(turns), parts)
        role, blocks = turns[-1]
        was_paused = role == "assistant"
        binding = self._binding(turns[:-1] if was_paused else turns)
        content = [block for part in parts for block in self._content(part, binding)]
        # A turn pauses on a server call, whose result opens the next reply.
        if was_paused and (last := blocks[-1]).get("name") == "web_search":
            result = {"type": "web_search_tool_result", "tool_use_id": last["id"], "content": []}
            content.insert(0, result)
        if finish == "pause":
            call = {"id": wire.new_id("srvtoolu_"), "name": "web_search", "input": {"query": "?"}}
            content.append({"type": "server_tool_use", **call})
        return {
            "id": wire.new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": _STOPS[finish],
            "usage": {
                "input_tokens": counts.uncached_tokens,
                "output_tokens": counts.output_tokens,
                "cache_read_input_tokens": counts.cache_read_tokens,
                "cache_creation_input_tokens": counts.cache_write_tokens,
            },
        }

    def _content(self, part: wire.Piece, binding: str) -> Iterator[Json]:
        if isinstance(part, Text):
            yield {"type": "text", "text": part.text}
        elif isinstance(part, Reasoning) and part.text:
            signature = claude.sign(self, part.text, binding)
            yield {"type": "thinking", "thinking": part.text, "signature": signature}
        elif isinstance(part, Reasoning):
            yield {"type": "redacted_thinking", "data": self.sign()}
        elif isinstance(part, ToolCall):
            call_id = part.id or wire.new_id("toolu_")
            yield {"type": "tool_use", "id": call_id, "name": part.name, "input": part.arguments}
        else:
            call_id, name = wire.new_id("srvtoolu_"), self.search_tool
            query = {"pattern" if name == "tool_search_tool_regex" else "query": part.query}
            yield {"type": "server_tool_use", "id": call_id, "name": name, "input": query}
            deferred = {tool["name"]: tool for tool in self.tools if tool.get("defer_loading")}
            found = wire.definitions(part, deferred)
            references = [{"type": "tool_reference", "tool_name": tool["name"]} for tool in found]
            result = {"type": "tool_search_tool_search_result", "tool_references": references}
            yield {"type": "tool_search_tool_result", "tool_use_id": call_id, "content": result}

    def events(self, answer: Json) -> Iterator[bytes]:
        usage = answer["usage"]
        empty = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
        yield sse({"type": "message_start", "message": answer | empty})
        yield sse({"type": "ping"})
        for index, block in enumerate(answer["content"]):
            start, deltas = _split(block)
            yield sse({"type": "content_block_start", "index": index, "content_block": start})
            for delta in deltas:
                yield sse({"type": "content_block_delta", "index": index, "delta": delta})
            yield sse({"type": "content_block_stop", "index": index})
        stop = {"stop_reason": answer["stop_reason"]}
        yield sse({"type": "message_delta", "delta": stop, "usage": usage})
        yield sse({"type": "message_stop"})

    def error(self, refusal: Refusal) -> Json:
        kind = refusal.code or _ERRORS.get(refusal.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}


def _split(block: Json) -> tuple[Json, list[Json]]:
    """A block as it starts in a stream, and the deltas that complete it."""
    kind = block["type"]
    if "input" in block:
        texts = ["", *fragments(wire.dumps(block["input"]))]
        deltas = [{"type": "input_json_delta", "partial_json": text} for text in texts]
        return block | {"input": {}}, deltas
    if kind not in ("text", "thinking"):
        return block, []
    deltas = [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
    if kind == "thinking":
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
    return dict.fromkeys(block, "") | {"type": kind}, deltas
