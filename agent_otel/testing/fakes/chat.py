"""A fake of Chat Completions. A model's name picks its vendor's ways, such as Mistral's ids."""

import itertools
import json
import time
from collections.abc import Iterator, Sequence

from agent_otel.core.codec import Json
from agent_otel.core.messages import Reasoning, Text, ToolCall
from agent_otel.testing.fakes import claude, openai, prompt, schemas, wire
from agent_otel.testing.fakes.wire import Refusal, require, sse
from agent_otel.testing.script import fragments, pieces

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Chat(openai.OpenAIExchange):
    model_class = "OpenAICompatible"
    default_model = "gpt-4.1"
    route = "/chat/completions"
    closing_events = 3

    @property
    def is_mistral(self) -> bool:
        return self.traits.maker == "mistral"

    def check(self) -> None:
        self._check_tools()
        self._check_effort()
        self._check_output()
        if self.traits.maker == "openai":
            self._check_at_openai()
        if self.traits.maker == "anthropic":
            claude.check_marks(claude.marks_in(self.body))
        if self.body.get("stream_options") is not None:
            require(self.streams, "stream_options needs stream.")
        messages = self.body["messages"]
        require(messages, "messages must not be empty.")
        for message in messages:
            self._check_message(message)
        turns: list[tuple[list[str], list[str]]] = []
        for is_tool, group in itertools.groupby(messages, lambda m: m["role"] == "tool"):
            if is_tool:
                turns.append(([], [message["tool_call_id"] for message in group]))
            else:
                turns += [([c["id"] for c in m.get("tool_calls") or ()], []) for m in group]
        for calls, _ in turns:
            legal = r"[A-Za-z0-9]{9}" if self.is_mistral else r"(?s).{1,40}"
            wire.check_names(calls, legal, "call id")
        wire.check_pairs(turns)
        if self.is_mistral:
            roles = itertools.pairwise(message["role"] for message in messages)
            require(("tool", "user") not in roles, "Unexpected role 'user' after role 'tool'.")

    def _check_effort(self) -> None:
        effort, legal = self.body.get("reasoning_effort"), self.traits.efforts
        if effort is None or legal is None or effort in legal:
            return
        match self.traits.maker:
            case "openai" if not legal:
                raise Refusal("Unrecognized request argument supplied: reasoning_effort")
            case "openai":
                raise Refusal(
                    f"Unsupported value: 'reasoning_effort' does not support {effort!r} with this "
                    f"model. {openai.supported(legal)}",
                    code="unsupported_value",
                    param="reasoning_effort",
                )
            case "groq":
                raise Refusal("`reasoning_effort` must be one of `low`, `medium`, or `high`")
            case "xai":
                message = f"This model does not support `reasoning_effort` value `{effort}`."
                raise Refusal(message, body={"code": "invalid-argument", "error": message})
            case "mistral":
                values = ", ".join(f"<ReasoningEffort.{value}: {value!r}>" for value in legal)
                message = (
                    f"reasoning_effort {effort} is not supported for this model, supported values: "
                    f"[{values}]"
                )
                kind = {"type": "invalid_request_invalid_args", "code": "3051"}
                raise Refusal(message, body={"object": "error", "message": message, **kind})

    def _check_output(self) -> None:
        kind = self.body.get("response_format", {}).get("type", "text")
        require(
            kind != "json_schema" or self.traits.typed_output,
            "This response_format type is unavailable now",
        )
        require(
            kind == "text" or not self.tools or self.traits.typed_output_with_tools,
            "json mode cannot be combined with tool/function calling",
            param="response_format",
        )

    def _check_at_openai(self) -> None:
        body, reasons = self.body, self.reasons(self.body.get("reasoning_effort"))
        self.check_settings()
        self.check_images(body["messages"])
        require(
            not reasons or body.get("temperature") in (None, 1),
            f"Unsupported value: 'temperature' does not support {body.get('temperature')} with "
            "this model. Only the default (1) value is supported.",
            code="unsupported_value",
            param="temperature",
        )
        require(
            not self.traits.efforts or "max_tokens" not in body,
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use "
            "'max_completion_tokens' instead.",
            code="unsupported_parameter",
            param="max_tokens",
        )
        require(
            not (reasons and self.tools) or self.traits.chat_tools_while_reasoning,
            f"Function tools with reasoning_effort are not supported for {self.model} in "
            "/v1/chat/completions. To use function tools, use /v1/responses or set "
            "reasoning_effort to 'none'.",
            param="reasoning_effort",
        )
        require(
            "web_search_options" not in body or "search" in self.model,
            "Web search options not supported with this model.",
            param="web_search_options",
        )
        for at, tool in enumerate(self.tools):
            schemas.check_openai_function(tool["function"], f"tools[{at}].function.parameters")
        if output := body.get("response_format", {}).get("json_schema"):
            schemas.check_openai_output(output, "response_format")
        for at, message in enumerate(body["messages"]):
            self._check_content_at_openai(message, f"messages[{at}]")

    def _check_content_at_openai(self, message: Json, where: str) -> None:
        require(
            message["role"] != "system" or not self.model.startswith("o1-mini"),
            f"Unsupported value: '{where}.role' does not support 'system' with this model.",
            code="unsupported_value",
            param=f"{where}.role",
        )
        for at, part in enumerate(wire.blocks(message.get("content"))):
            require(
                part["type"] != "input_audio" or "audio" in self.model,
                f"Invalid {where!r}. Content blocks are expected to be either text or image_url "
                "type.",
                code="invalid_value",
                param=where,
            )
            if data := part.get("file", {}).get("file_data"):
                param, media = f"{where}.content[{at}].file.file_data", openai.media_type(data)
                require(
                    media == "application/pdf",
                    f"Invalid file data: {param!r}. Expected a base64-encoded data URL with an "
                    f"application/pdf MIME type, but got unsupported MIME type {media!r}.",
                    code="invalid_value",
                    param=param,
                )

    def _check_tools(self) -> None:
        tools = self.tools
        if self.body.get("tools") is not None and self.model.startswith("gpt"):
            require(1 <= len(tools) <= 128, "tools must have 1 to 128 entries.")
        for tool in tools:
            require(tool.get("type") != "tool_search", "Unknown tool type 'tool_search'.")
            require("defer_loading" not in tool, "Unknown field defer_loading.")
        names = [tool["function"]["name"] for tool in tools if "function" in tool]
        wire.check_tool_names(names)
        require("grok" not in self.model or "tool_search" not in names, "tool_search is reserved.")
        choice = self.body.get("tool_choice")
        require(tools or choice is None, "tool_choice needs tools.")
        if isinstance(choice, dict):
            require(choice["function"]["name"] in names, "tool_choice names an absent tool.")
        elif choice != "any" or not self.is_mistral:
            require(choice in (None, "auto", "none", "required"), "Unknown tool_choice.")
        if self.traits.maker == "deepseek" and choice not in (None, "auto", "none"):
            default = "enabled" if self.traits.reasons else "disabled"
            thinks = self.body.get("thinking", {}).get("type", default) != "disabled"
            require(not thinks, "Thinking mode does not support this tool_choice")

    def _check_message(self, message: Json) -> None:
        role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
        require(role in _ROLES, "Unexpected role.")
        require(content is not None or calls, "A message needs content or tool_calls.")
        require(calls != [] or self.is_mistral, "tool_calls must not be empty.")
        if role == "tool" and isinstance(content, list):
            require(all(p["type"] == "text" for p in content), "A tool message holds only text.")
        for call in calls or ():
            try:  # OpenAI lets this pass, but servers that apply a chat template do not.
                json.loads(call["function"]["arguments"])
            except TypeError, ValueError:
                raise Refusal("A call's arguments must be a string of JSON.") from None
        if calls and self.model.startswith("deepseek"):
            require("reasoning_content" in message, "Missing reasoning_content in a tool turn.")
        for detail in message.get("reasoning_details") or ():
            if "signature" in detail:
                self.verify(detail["signature"], detail["text"])

    def prompt(self) -> list[prompt.Level]:
        body = self.body
        messages = (m | {"content": wire.blocks(m.get("content"))} for m in body["messages"])
        blocks = [prompt.block(message) for message in messages]
        if body.get("cache_control") or self.stores_whole_prompt:
            prompt.mark_last(blocks)
        settings = [body.get("response_format"), body.get("reasoning_effort")]
        return [
            prompt.Level([prompt.block(tool) for tool in self.tools], body.get("prompt_cache_key")),
            prompt.Level(blocks, settings),
        ]

    def overflow(self, tokens: int, window: int) -> Refusal:
        return Refusal(
            f"This model's maximum context length is {window} tokens. However, your messages "
            f"resulted in {tokens} tokens. Please reduce the length of the messages.",
            code="context_length_exceeded" if self.traits.maker == "openai" else None,
            param="messages",
        )

    def answer(self, parts: Sequence[wire.Piece], finish: str, counts: wire.Counts) -> Json:
        texts = [part.text for part in parts if isinstance(part, Text)]
        message: Json = {"role": "assistant", "content": "".join(texts) if texts else None}
        thought = "".join(part.text for part in parts if isinstance(part, Reasoning))
        if thought and self.traits.maker == "groq":
            message["reasoning"] = thought
        elif thought and "/" in self.model:  # OpenRouter's names
            detail = {"type": "reasoning.text", "text": thought, "signature": self.sign(thought)}
            message |= {"reasoning": thought, "reasoning_details": [detail | {"index": 0}]}
        elif thought:
            message["reasoning_content"] = thought
        if calls := [self._call(part) for part in parts if isinstance(part, ToolCall)]:
            message["tool_calls"] = calls
        reason = {"tool_call": "tool_calls", "pause": "stop"}.get(finish, finish)
        return {
            "id": wire.new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": counts.input_tokens,
                "prompt_tokens_details": openai.cache_details(counts),
                "completion_tokens": counts.output_tokens,
                "completion_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
                "total_tokens": counts.input_tokens + counts.output_tokens,
            },
        }

    def _call(self, call: ToolCall) -> Json:
        call_id = call.id or wire.new_id("" if self.is_mistral else "call_")
        function = {"name": call.name, "arguments": wire.arguments_text(call)}
        return {"id": call_id, "type": "function", "function": function}

    def events(self, answer: Json) -> Iterator[bytes]:
        [choice] = answer["choices"]
        chunk = answer | {"object": "chat.completion.chunk", "usage": None}
        for delta in _deltas(choice["message"]):
            yield sse(chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
        usage = {"usage": answer["usage"]}
        yield sse(chunk | {"choices": [last]} | (usage if self.is_mistral else {}))
        wanted = (self.body.get("stream_options") or {}).get("include_usage")
        yield sse(chunk | {"choices": []} | usage) if wanted else b": no usage was asked for\n\n"
        yield b"data: [DONE]\n\n"


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant"}
    for field in ("reasoning_content", "reasoning", "content"):
        yield from ({field: piece} for piece in pieces(message.get(field) or ""))
    if "reasoning_details" in message:
        yield {"reasoning_details": message["reasoning_details"]}
    for index, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        yield {"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]}
        for piece in fragments(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
