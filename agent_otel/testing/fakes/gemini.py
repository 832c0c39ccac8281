"""A fake of the Gemini API."""

import base64
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from agent_otel.core.codec import Json
from agent_otel.core.messages import Reasoning, Text, ToolCall
from agent_otel.testing.fakes import prompt, schemas, wire
from agent_otel.testing.fakes.wire import Refusal, require
from agent_otel.testing.script import pieces

_DATA = (
    "text inlineData fileData functionCall functionResponse executableCode codeExecutionResult "
    "toolCall toolResponse"
)
# The keywords of `parameters` and `responseSchema`. Their `JsonSchema` twins take any.
_OPENAPI = (
    "type format title description nullable enum maxItems minItems properties required "
    "minProperties maxProperties minLength maxLength pattern example anyOf propertyOrdering "
    "default items minimum maximum"
)
_MEDIA = (
    r"image/(png|jpeg|gif|webp|heic|heif|avif|bmp|tiff)|(audio|video|text)/.+"
    r"|application/(?!zip|octet-stream).+"
)
_SKIP_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()
_STOPS = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
_ERRORS = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def _camel(item: Json) -> Json:
    """The API takes a field's name in either case."""
    return {re.sub("_(.)", lambda m: m[1].upper(), key): value for key, value in item.items()}


def _names(content: Json, kind: str) -> list[str]:
    return [part[kind]["name"] for part in content["parts"] if kind in part]


def _signed_content(part: Json) -> str | None:
    """What a signature is bound to, so that one moved to another part is refused."""
    return part["functionCall"]["name"] if "functionCall" in part else None


def _check_openapi(schema: Json | None) -> None:
    for node in schemas.nodes(schema):
        for key in _camel(node.schema):
            require(
                key in _OPENAPI.split(),
                f'Invalid JSON payload received. Unknown name "{key}": Cannot find field.',
            )


class GenerateContent(wire.Exchange):
    model_class = "Gemini"
    default_model = "gemini-3-flash-preview"
    route = "/models/[^/]+:(generateContent|streamGenerateContent)"

    @property
    def model(self) -> str:
        return self.path.rpartition("/")[2].partition(":")[0]

    @property
    def streams(self) -> bool:
        return self.path.endswith(":streamGenerateContent")

    def check(self) -> None:
        self._check_tools()
        self._check_settings(_camel(self.body.get("generationConfig", {})))
        given = self.body["contents"]
        require(given, "contents must not be empty.")
        require(all(content["parts"] for content in given), "parts must not be empty.")
        contents: list[Json] = [  # Neighbours of one role count as one turn.
            {"role": role, "parts": [_camel(part) for c in group for part in c["parts"]]}
            for role, group in itertools.groupby(given, lambda content: content.get("role", "user"))
        ]
        require(contents[-1]["role"] == "user", "The last turn must be the user's.")
        unsigned = False  # Only the calls since the user last spoke need a signature.
        for before, content in itertools.pairwise([{}, *contents]):
            require(content["role"] in ("user", "model"), "Unexpected role.")
            for part in content["parts"]:
                self._check_part(part)
            if calls := [part for part in content["parts"] if "functionCall" in part]:
                require(before.get("role") == "user", "A call must come right after a user turn.")
                unsigned = unsigned or "thoughtSignature" not in calls[0]
            elif content["role"] == "user" and not _names(content, "functionResponse"):
                unsigned = False
        require(
            not unsigned or self.model.startswith("gemini-2"),
            "A function call is missing its thought_signature.",
        )
        wire.check_pairs(
            (_names(content, "functionCall"), _names(content, "functionResponse"))
            for content in contents
        )

    @property
    def functions(self) -> list[Json]:
        given = self.body.get("tools", ())
        tools = map(_camel, [given] if isinstance(given, dict) else given)
        return [function for tool in tools for function in tool.get("functionDeclarations", ())]

    @property
    def choice(self) -> Json:
        return dict(self.body.get("toolConfig", {}).get("functionCallingConfig", {}))

    def _check_settings(self, config: Json) -> None:
        thinking, levels = _camel(config.get("thinkingConfig", {})), self.traits.efforts
        level, budget = thinking.get("thinkingLevel"), thinking.get("thinkingBudget")
        require(
            level is None or budget is None,
            "You can only set only one of thinking budget and thinking level.",
        )
        if level is not None and levels is not None:
            require(levels, "Thinking level is not supported for this model.")
            require(
                level.lower() in levels,
                f"Thinking level {level.upper()} is not supported for this model.",
            )
        if budget is not None:
            require("gemma" not in self.model, "Thinking budget is not supported for this model.")
            require(
                not 0 <= budget < self.traits.least_budget, "Request contains an invalid argument."
            )
        _check_openapi(config.get("responseSchema"))
        if self.functions and config.get("responseMimeType") == "application/json":
            refused = "with a response mime type: 'application/json' is unsupported"
            require(
                self.choice.get("mode") != "ANY", f"Forced function calling (ANY mode) {refused}"
            )
            require(self.traits.typed_output_with_tools, f"Function calling {refused}")

    def _check_tools(self) -> None:
        names = [function["name"] for function in self.functions]
        for function in self.functions:
            _check_openapi(function.get("parameters"))
        wire.check_names(names, r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}", "tool name")
        if config := self.choice:
            allowed = config.get("allowedFunctionNames", ())
            modes = ("ANY", "VALIDATED") if allowed else ("AUTO", "ANY", "NONE", "VALIDATED")
            require(names, "functionCallingConfig needs functionDeclarations.")
            require(config["mode"] in modes, f"The mode must be one of {modes}.")
            require(set(allowed) <= set(names), "allowedFunctionNames names an absent tool.")

    def _check_part(self, part: Json) -> None:
        wire.check_keys(part, f"thought thoughtSignature {_DATA}", "a part")
        require(len(part.keys() & _DATA.split()) == 1, "A part must have one data field.")
        for kind, field in (("functionCall", "args"), ("functionResponse", "response")):
            if kind in part:
                require(isinstance(part[kind].get(field, {}), dict), f"{field} must be an object.")
        if media := _camel(part.get("inlineData", {})).get("mimeType"):
            require(re.fullmatch(_MEDIA, media), f"Unsupported MIME type: {media}")
        signature = part.get("thoughtSignature", _SKIP_SIGNATURE)
        if signature != _SKIP_SIGNATURE:  # Either base64 alphabet will do.
            self.verify(signature.replace("-", "+").replace("_", "/"), _signed_content(part))

    def prompt(self) -> list[prompt.Level]:
        head = [self.body[key] for key in ("systemInstruction", "tools") if key in self.body]
        parts = [
            {c.get("role", "user"): part} for c in self.body["contents"] for part in c["parts"]
        ]
        return [prompt.Level([prompt.Block(item) for item in [*head, *parts]])]

    def images(self, value: Any) -> list[str]:
        blobs = (_camel(item) for item in wire.walk(value) if isinstance(item.get("data"), str))
        return [blob["data"] for blob in blobs if str(blob.get("mimeType")).startswith("image/")]

    def overflow(self, tokens: int, window: int) -> Refusal:
        return Refusal(
            f"The input token count ({tokens}) exceeds the maximum number of tokens allowed "
            f"({window})."
        )

    def answer(self, parts: Sequence[wire.Piece], finish: str, counts: wire.Counts) -> Json:
        made: list[Json] = []
        for part in parts:
            if isinstance(part, ToolCall):
                call = {"name": part.name, "args": part.arguments}
                made.append({"functionCall": call | ({"id": part.id} if part.id else {})})
            elif isinstance(part, Text):
                made.append({"text": part.text})
            elif isinstance(part, Reasoning) and part.text:
                made.append({"text": part.text, "thought": True})
        # The first call carries the signature, or else the last part.
        if made:
            carrier = next((part for part in made if "functionCall" in part), made[-1])
            carrier["thoughtSignature"] = self.sign(_signed_content(carrier))
        content = {"role": "model", "parts": made} if made else {"role": "model"}
        reason = _STOPS.get(finish, "STOP")
        return {
            "candidates": [{"index": 0, "content": content, "finishReason": reason}],
            "modelVersion": self.model,
            "responseId": wire.new_id("response"),
            "usageMetadata": {
                "promptTokenCount": counts.input_tokens,
                "cachedContentTokenCount": counts.cache_read_tokens,
                "candidatesTokenCount": counts.output_tokens - counts.reasoning_tokens,
                "thoughtsTokenCount": counts.reasoning_tokens,
                "totalTokenCount": counts.input_tokens + counts.output_tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[bytes]:
        def chunk(part: Json, **more: str) -> bytes:
            candidate = {"index": 0, "content": {"role": "model", "parts": [part]}, **more}
            return f"data: {wire.dumps(answer | {'candidates': [candidate]})}\r\n\r\n".encode()

        [candidate] = answer["candidates"]
        last = {"text": ""}
        for part in candidate["content"].get("parts", ()):
            if "text" not in part:
                yield chunk(part)
                continue
            if "thoughtSignature" in part:
                last["thoughtSignature"] = part.pop("thoughtSignature")
            yield from (chunk(part | {"text": piece}) for piece in pieces(part["text"]))
        yield chunk(last, finishReason=candidate["finishReason"])

    def error(self, refusal: Refusal) -> Json:
        name = refusal.code or _ERRORS.get(refusal.status, "INTERNAL")
        return {"error": {"code": refusal.status, "message": refusal.message, "status": name}}
