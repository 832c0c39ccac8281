"""A fake of Bedrock's Converse API."""

import json
import struct
import urllib.parse
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from agent_otel.core.codec import Json
from agent_otel.core.messages import Reasoning, Text, ToolCall
from agent_otel.testing.fakes import claude, models, prompt, wire
from agent_otel.testing.fakes.wire import Refusal, require
from agent_otel.testing.script import fragments, pieces

_BLOCKS = (
    "text json image document video toolUse toolResult reasoningContent cachePoint guardContent "
    "citationsContent"
)
_FORMATS = {"image": "png jpeg gif webp", "document": "pdf csv doc docx xls xlsx html txt md"}
_CLAUDES_KINDS = {"toolResult": "tool_result", "reasoningContent": "thinking"}
_FROM_THE_MODEL = "The model returned the following errors: "
_STOPS = {"tool_call": "tool_use", "length": "max_tokens", "content_filter": "content_filtered"}
_ERRORS = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}


def _ids(message: Json, kind: str) -> list[str]:
    """The ids of a message's calls or results. Those with a `type` are the server's own."""
    blocks = [block[kind] for block in message["content"] if kind in block]
    return [block["toolUseId"] for block in blocks if "type" not in block]


def _blocks(messages: Iterable[Json]) -> list[Json]:
    return [block for message in messages for block in message["content"]]


def _in_results(blocks: Iterable[Json]) -> list[Json]:
    return _blocks(block["toolResult"] for block in blocks if "toolResult" in block)


def _require_field(supported: bool, field: str) -> None:
    require(
        supported, f"This model doesn't support the {field} field. Remove {field} and try again."
    )


def _level(blocks: Iterable[Json], settings: object = None) -> prompt.Level:
    """A cache point is no block of its own: it marks the one before it."""
    made: list[prompt.Block] = []
    for block in blocks:
        if "cachePoint" in block:
            require(
                made,
                "There is nothing available to cache. Please remove the invalid cache point and "
                "try again.",
            )
            made[-1] = prompt.Block(made[-1].content, marked=True)
        else:
            made.append(prompt.Block(block))
    return prompt.Level(made, settings)


class Converse(wire.Exchange):
    model_class = "Bedrock"
    default_model = "us.anthropic.claude-sonnet-4-6"
    route = "/model/[^/]+/converse(-stream)?"
    request_id_header = "x-amzn-requestid"
    stream_type = "application/vnd.amazon.eventstream"
    closing_events = 2

    @property
    def model(self) -> str:
        return urllib.parse.unquote(self.path.split("/")[-2])

    @property
    def streams(self) -> bool:
        return self.path.endswith("-stream")

    @property
    def traits(self) -> models.Traits:
        return models.traits(self.serves or self.model, on_bedrock=True)

    @property
    def is_claude(self) -> bool:
        return self.traits.maker == "anthropic"

    @property
    def extra(self) -> Json:
        return dict(self.body.get("additionalModelRequestFields", {}))

    @property
    def tools(self) -> list[Json]:
        return list(self.body.get("toolConfig", {}).get("tools", ()))

    @property
    def specs(self) -> list[Json]:
        return [tool["toolSpec"] for tool in self.tools if "toolSpec" in tool]

    @property
    def choice(self) -> Json:
        return dict(self.body.get("toolConfig", {}).get("toolChoice", {"auto": {}}))

    def _for_claude(self) -> Json:
        """The settings and tools that Bedrock passes on, in the Messages API's terms."""
        given, output = self.body.get("inferenceConfig", {}), self.body.get("outputConfig", {})
        config = dict(self.extra.get("output_config", {}))
        if "effort" in output:
            config["effort"] = output["effort"]
        if text := output.get("textFormat"):
            config["format"] = {"schema": json.loads(text["structure"]["jsonSchema"]["schema"])}
        [(kind, choice)] = self.choice.items()
        return {
            "max_tokens": given.get("maxTokens", 4096),
            "temperature": given.get("temperature", 1),
            "tools": [spec | {"input_schema": spec["inputSchema"]["json"]} for spec in self.specs],
            "tool_choice": {"type": kind, **choice},
            **self.extra,
            "output_config": config,
        }

    def _kinds(self) -> claude.Kinds:
        turns = []
        for message in self.body["messages"]:
            kinds = [kind for block in message["content"] for kind in block if kind != "cachePoint"]
            turns.append((message["role"], [_CLAUDES_KINDS.get(kind, kind) for kind in kinds]))
        return turns

    def check(self) -> None:
        messages = self.body["messages"]
        require(messages, "messages must not be empty.")
        for at, message in enumerate(messages):
            role = ("user", "assistant")[at % 2]
            require(message["role"] == role, "Roles must start with user, and alternate.")
            self._check_blocks(message["content"])
            kinds = [next(iter(block)) for block in message["content"]]
            filled = (block.get("text", "other").strip() for block in message["content"])
            require(any(filled), "A message has blank content.")
            require("document" not in kinds or "text" in kinds, "A document needs a text block.")
            answers = [kind == "toolResult" and role == "user" for kind in kinds]
            require(answers == sorted(answers, reverse=True), "Tool results must come first.")
        self._check_blocks(self.body.get("system", ()))
        calls = [call for message in messages for call in _ids(message, "toolUse")]
        wire.check_names(calls, r"[A-Za-z0-9_.:-]{1,64}", "call id")
        wire.check_pairs((_ids(m, "toolUse"), _ids(m, "toolResult")) for m in messages)
        blocks = _blocks(messages)
        blocks += _in_results(blocks)
        documents = [block["document"]["name"] for block in blocks if "document" in block]
        wire.check_names(documents, r"(?!.*  )[A-Za-z0-9 ()\[\]-]{1,200}", "document name")
        require("toolConfig" in self.body or not calls, "Tool blocks need toolConfig.")
        if "toolConfig" in self.body:
            self._check_tools()
        claude.check_turn_began_with_thinking(self.extra, self._kinds())
        self._check_settings()
        self._check_media(blocks)
        for message in messages:
            self._check_results(message["content"])
        marks = self._check_marks([*self.tools, *self.body.get("system", ()), *blocks])
        if self.is_claude:
            try:
                self._check_as_claude(blocks, marks)
            except Refusal as refusal:
                raise Refusal(_FROM_THE_MODEL + refusal.message) from None

    def _check_results(self, content: list[Json]) -> None:
        """What may stand in a tool's result, and beside it."""
        kinds = [next(iter(block)) for block in content]
        if "toolResult" not in kinds:
            return
        has_pdf = any(b.get("document", {}).get("format") == "pdf" for b in _in_results(content))
        require(
            self.traits.maker != "amazon" or not has_pdf,
            f"{_FROM_THE_MODEL}Malformed input request: extraneous key [toolResult] is not "
            "permitted, please reformat your input and try again.",
        )
        require(
            self.traits.maker not in ("meta", "writer") or set(kinds) == {"toolResult"},
            "Conversation blocks and tool result blocks cannot be provided in the same turn.",
        )
        require(  # The words mislead: it is the document that is refused.
            not self.is_claude or "document" not in kinds,
            f"{_FROM_THE_MODEL}`tool_use` ids were found without `tool_result` blocks immediately "
            "after.",
        )

    def _check_settings(self) -> None:
        traits, body = self.traits, self.body
        _require_field(
            traits.typed_output or "textFormat" not in body.get("outputConfig", {}), "outputConfig"
        )
        if self.is_claude:
            return
        _require_field(
            traits.temperature or "temperature" not in body.get("inferenceConfig", {}),
            "temperature",
        )
        for kind in self.choice:
            _require_field(traits.forced_choice or kind == "auto", f"toolConfig.toolChoice.{kind}")
        effort = self.extra.get("reasoning", {}).get("effort") or self.extra.get("reasoning_effort")
        require(
            not effort or not traits.efforts or effort in traits.efforts,
            f"{_FROM_THE_MODEL}Unsupported value: {effort!r} is not supported with this model.",
        )

    def _check_media(self, blocks: list[Json]) -> None:
        for kind, value in (item for block in blocks for item in block.items()):
            if kind in _FORMATS and "format" in value:
                legal = _FORMATS[kind].split()
                require(
                    value["format"] in legal,
                    f"1 validation error detected: Value at '{kind}.format' failed to satisfy "
                    f"constraint: Member must satisfy enum value set: [{', '.join(legal)}]",
                )
            if self.is_claude and kind in (*_FORMATS, "video"):
                require(
                    kind != "video",
                    "This model doesn't support the video content block that you provided. Update "
                    "the content block and try again.",
                )
                _require_field("s3Location" not in value["source"], "s3Uri")

    def _check_marks(self, blocks: list[Json]) -> list[Json]:
        marks = [block["cachePoint"] for block in blocks if "cachePoint" in block]
        # An ARN tells nothing of its model, so only a known id is refused.
        known = self.serves or not self.model.startswith("arn:")
        require(
            not marks or self.traits.cache == "marks" or not known,
            "You invoked an unsupported model or your request did not allow prompt caching. See "
            "the documentation for more information.",
            status=403,
        )
        require(
            self.traits.maker != "amazon" or not any("cachePoint" in tool for tool in self.tools),
            "Malformed input request: #/toolConfig/tools: extraneous key [cachePoint] is not "
            "permitted, please reformat your input and try again.",
        )
        return marks

    def _check_as_claude(self, blocks: list[Json], marks: list[Json]) -> None:
        claude.check(self._for_claude(), self.model, self.traits)
        claude.check_marks(marks)
        for image in (block["image"] for block in blocks if "image" in block):
            claude.check_image(f"image/{image['format']}", image["source"]["bytes"])
        for at, message in enumerate(self.body["messages"]):
            for block in message["content"]:
                if thought := block.get("reasoningContent", {}).get("reasoningText"):
                    signature, text = thought["signature"], thought["text"]
                    claude.verify(self, self.extra, signature, text, self._binding(at))

    def _binding(self, end: int) -> str:
        """A digest of what a thinking block is bound to, on the models that bind it."""
        if not self.traits.binds_thinking:
            return ""
        items = [*self.body.get("system", ()), *self.tools, *_blocks(self.body["messages"][:end])]
        read = [item for item in items if not item.keys() & {"cachePoint", "reasoningContent"}]
        return self.sign(read)[:16]

    def _check_tools(self) -> None:
        require(self.tools, "toolConfig needs tools.")
        for spec in self.specs:
            wire.check_keys(spec, "name description inputSchema strict", "toolSpec")
            require(spec.get("description") != "", "A description must not be empty.")
            require(spec["inputSchema"]["json"]["type"] == "object", "A schema must be an object.")
        names = [spec["name"] for spec in self.specs]
        wire.check_tool_names(names)
        wire.check_keys(self.choice, "auto any tool", "toolChoice")
        if "tool" in self.choice:
            require(self.choice["tool"]["name"] in names, "toolChoice names an absent tool.")

    def _check_blocks(self, blocks: Sequence[Json]) -> None:
        for block in blocks:
            wire.check_keys(block, _BLOCKS, "a block")
            [(kind, value)] = block.items()
            if kind == "text":
                require(value, "A text block is blank.")
            elif kind in ("image", "document"):
                wire.check_keys(value["source"], "bytes s3Location text content", "a source")
            elif kind == "toolUse":
                wire.check_tool_names([value["name"]])
                require(isinstance(value["input"], dict), "A call's input must be an object.")
            elif kind == "toolResult":
                failed = value.get("status") == "error"
                require(value["content"] or not failed, "An error result must not be empty.")
                self._check_blocks(value["content"])
            elif kind == "reasoningContent" and "redactedContent" in value:
                self.verify(value["redactedContent"])

    def prompt(self) -> list[prompt.Level]:
        blocks = _blocks(self.body["messages"])
        system, messages = claude.cache_settings(self._for_claude(), bool(self.images(blocks)))
        return [
            _level(self.tools),
            _level(self.body.get("system", ()), system),
            _level(blocks, messages),
        ]

    def images(self, value: Any) -> list[str]:
        sources = wire.walk([item["image"] for item in wire.walk(value) if "image" in item])
        return [source["bytes"] for source in sources if isinstance(source.get("bytes"), str)]

    def overflow(self, tokens: int, window: int) -> Refusal:
        if self.is_claude:
            return Refusal(_FROM_THE_MODEL + claude.too_long(tokens, window))
        return Refusal("Input is too long for requested model.")

    def answer(self, parts: Sequence[wire.Piece], finish: str, counts: wire.Counts) -> Json:
        parts = claude.with_thinking(self.extra, self._kinds(), parts)
        content = [block for part in parts for block in self._content(part)]
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": _STOPS.get(finish, "end_turn"),
            "metrics": {"latencyMs": 1},
            "usage": {
                "inputTokens": counts.uncached_tokens,
                "outputTokens": counts.output_tokens,
                "cacheReadInputTokens": counts.cache_read_tokens,
                "cacheWriteInputTokens": counts.cache_write_tokens,
                "totalTokens": counts.input_tokens + counts.output_tokens,
            },
        }

    def _content(self, part: wire.Piece) -> Iterator[Json]:
        if isinstance(part, Text):
            yield {"text": part.text}
        elif isinstance(part, Reasoning) and part.text:
            binding = self._binding(len(self.body["messages"]))
            thought = {"text": part.text, "signature": claude.sign(self, part.text, binding)}
            yield {"reasoningContent": {"reasoningText": thought}}
        elif isinstance(part, Reasoning):
            yield {"reasoningContent": {"redactedContent": self.sign()}}
        elif isinstance(part, ToolCall):
            call_id = part.id or wire.new_id("tooluse_")
            yield {"toolUse": {"toolUseId": call_id, "name": part.name, "input": part.arguments}}

    def events(self, answer: Json) -> Iterator[bytes]:
        yield _frame("messageStart", {"role": "assistant"})
        for index, block in enumerate(answer["output"]["message"]["content"]):
            at = {"contentBlockIndex": index}
            if call := block.get("toolUse"):
                start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
                yield _frame("contentBlockStart", at | {"start": start})
            yield from (_frame("contentBlockDelta", at | {"delta": d}) for d in _deltas(block))
            yield _frame("contentBlockStop", at)
        yield _frame("messageStop", {"stopReason": answer["stopReason"]})
        yield _frame("metadata", {"usage": answer["usage"], "metrics": answer["metrics"]})

    def error(self, refusal: Refusal) -> Json:
        return {"message": refusal.message}

    def error_headers(self, refusal: Refusal) -> dict[str, str]:
        name = refusal.code or _ERRORS.get(refusal.status, "InternalServerException")
        return {"x-amzn-errortype": name}

    def error_event(self, refusal: Refusal) -> bytes:
        name = self.error_headers(refusal)["x-amzn-errortype"]
        return _frame(name[0].lower() + name[1:], self.error(refusal), "exception")


def _deltas(block: Json) -> list[Json]:
    if "text" in block:
        return [{"text": piece} for piece in pieces(block["text"])]
    if "toolUse" in block:
        return [{"toolUse": {"input": p}} for p in fragments(wire.dumps(block["toolUse"]["input"]))]
    if thought := block["reasoningContent"].get("reasoningText"):
        steps = [{"text": piece} for piece in pieces(thought["text"])]
        steps.append({"signature": thought["signature"]})
        return [{"reasoningContent": step} for step in steps]
    return [block]


def _frame(name: str, payload: Json, kind: str = "event") -> bytes:
    """An AWS event frame: two lengths, a checksum, headers, the payload, and a checksum."""
    fields = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode())
        for k, v in fields.items()
    )
    body = wire.dumps(payload).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))
