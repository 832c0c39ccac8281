"""A fake of OpenAI's Responses API."""

import time
from collections.abc import Iterator, Sequence

from agent_otel.core.codec import Json
from agent_otel.core.messages import SEARCH_TOOL, Reasoning, Text, ToolCall
from agent_otel.testing.fakes import openai, prompt, schemas, wire
from agent_otel.testing.fakes.wire import Refusal, require, sse
from agent_otel.testing.script import Search, fragments, pieces

# For each kind of item: how its id starts, and its other fields.
_ITEMS = {
    "message": ("msg", "role content phase"),
    "reasoning": ("rs", "summary content encrypted_content"),
    "function_call": ("fc", "call_id name arguments namespace caller"),
    "function_call_output": ("fc", "call_id output caller"),
    "tool_search_call": ("tsc", "call_id execution arguments"),
    "tool_search_output": ("tso", "call_id execution tools"),
}
_ANSWERS = {"function_call_output": "function_call", "tool_search_output": "tool_search_call"}
_NOT_FILES = ("audio/", "video/", "image/", "application/zip", "application/octet-stream")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_AFTER_REASONING = "_r"
"""Ends the id of an item that the API takes back only after its reasoning."""


def _shown(tool: Json) -> Json:
    """What the model sees of a tool before a search."""
    if tool["type"] == "namespace":
        return tool | {"tools": [f for f in tool["tools"] if not f.get("defer_loading")]}
    return tool | {"parameters": None} if tool.get("defer_loading") else tool


class Responses(openai.OpenAIExchange):
    model_class = "OpenAI"
    default_model = "gpt-5.4"
    route = "/responses"

    def _tools(self, kind: str) -> list[Json]:
        return [tool for tool in self.tools if tool["type"] == kind]

    def _namespaces(self) -> dict[str, str]:
        """What each function's calls carry as their `namespace`, if they carry one."""
        flat = {f["name"]: f["name"] for f in self._tools("function") if f.get("defer_loading")}
        return flat | {f["name"]: n["name"] for n in self._tools("namespace") for f in n["tools"]}

    def _found(self, search: Search) -> list[Json]:
        """The definitions that a search loads. A function comes inside its namespace."""
        deferred = {f["name"]: f for f in self._tools("function") if f.get("defer_loading")}
        groups = self._tools("namespace")
        members = {f["name"]: f for group in groups for f in group["tools"]}
        found = wire.definitions(search, deferred | members)
        loaded = (g | {"tools": [f for f in g["tools"] if f in found]} for g in groups)
        return [f for f in found if f["name"] in deferred] + [g for g in loaded if g["tools"]]

    @property
    def effort(self) -> str | None:
        return (self.body.get("reasoning") or {}).get("effort")

    @property
    def hosts_search(self) -> bool:
        return any(tool.get("execution") != "client" for tool in self._tools("tool_search"))

    def check(self) -> None:
        self._check_tools()
        if self.traits.maker == "openai":
            self.check_settings()
            self._check_effort()
            self._check_schemas()
            self._check_attachments()
        given = self.body["input"]
        require(given, "input must not be empty.")
        items = [] if isinstance(given, str) else [{"type": "message"} | item for item in given]
        wire.check_names([i["id"] for i in items if i.get("id")], r"[\w-]{1,64}", "item id")
        namespaces = self._namespaces()
        edge: Json = {}
        for before, item, after in zip([edge, *items], items, [*items[1:], edge], strict=False):
            self._check_item(item)
            if item["type"] == "reasoning":
                self._check_reasoning(item, after)
            if item["type"] == "function_call" and item["name"] in namespaces:
                require(item.get("namespace"), f"Missing namespace for the call of {item['name']}.")
            if item.get("id", "").endswith(_AFTER_REASONING):
                require(before.get("type") == "reasoning", "An item came without its reasoning.")
        self._check_pairs(items)

    def _check_effort(self) -> None:
        effort, legal = self.effort, self.traits.efforts
        if effort is not None and legal is not None:
            require(
                legal,
                "Unsupported parameter: 'reasoning.effort' is not supported with this model.",
                code="unsupported_parameter",
                param="reasoning.effort",
            )
            require(
                effort in legal,
                f"Unsupported value: {effort!r} is not supported with the "
                f"{self.serves or self.model!r} model. {openai.supported(legal)}",
                code="unsupported_value",
                param="reasoning.effort",
            )
        require(
            not self.reasons(effort) or self.body.get("temperature") in (None, 1),
            "Unsupported parameter: 'temperature' is not supported with this model.",
            param="temperature",
        )

    def _check_schemas(self) -> None:
        for at, tool in enumerate(self.tools):
            for function in tool.get("tools", [tool]):
                if function["type"] == "function":
                    schemas.check_openai_function(function, f"tools[{at}].parameters")
        output = self.body.get("text", {}).get("format", {})
        if output.get("type") == "json_schema":
            schemas.check_openai_output(output, "text.format.schema")

    def _check_attachments(self) -> None:
        self.check_images(self.body["input"])
        for part in wire.walk(self.body["input"]):
            if part.get("type") == "input_file" and "file_data" in part:
                media = openai.media_type(part["file_data"])
                require(
                    not media.startswith(_NOT_FILES),
                    "Invalid file data: Expected a base64-encoded data URL with a valid file MIME "
                    f"type, but got unsupported MIME type {media!r}.",
                    code="invalid_value",
                    param="input",
                )

    def _check_tools(self) -> None:
        names = [tool["name"] for tool in self._tools("function")]
        groups = self._tools("namespace")
        wire.check_tool_names(names)
        for named in (groups, *(group["tools"] for group in groups)):
            wire.check_tool_names([tool["name"] for tool in named])
        defers = any(item.get("defer_loading") for item in wire.walk(self.tools))
        searches = self._tools("tool_search")
        require(
            self.traits.tool_search or not searches,
            f"Tool 'tool_search' is not supported with {self.serves or self.model}.",
            param="tools",
        )
        require(searches or not defers, "Deferred tools require tool_search.")
        require(defers or not searches, "tool_search requires at least one deferred tool.")
        choice = self.body.get("tool_choice", "auto")
        if isinstance(choice, str):
            require(choice in ("auto", "none", "required"), "Unknown tool_choice.")
            require(choice != "required" or self.tools, "tool_choice needs tools.")
        elif choice["type"] == "function":
            require(choice["name"] in names, "tool_choice names an absent tool.")

    def _check_item(self, item: Json) -> None:
        kind = item["type"]
        if kind not in _ITEMS:
            return
        prefix, fields = _ITEMS[kind]
        wire.check_keys(item, f"type id status {fields}", kind)
        if self.model.startswith("gpt"):
            require(item.get("id", prefix).startswith(prefix), f"Expected an id like {prefix}_.")
        if kind == "function_call":
            require(isinstance(item["arguments"], str), "A call's arguments must be a string.")
        elif kind == "message":
            role, content = item["role"], item["content"]
            require(role in ("user", "assistant", "system", "developer"), "Unexpected role.")
            for part in () if isinstance(content, str) else content:
                is_input = part["type"].startswith("input_")
                require(is_input != (role == "assistant"), f"No {part['type']} in {role} content.")

    def _check_reasoning(self, item: Json, after: Json) -> None:
        require(
            after.get("id") or not item["id"].startswith("rs_"),
            f"The reasoning {item['id']} came without its required following item.",
        )
        require(isinstance(item["summary"], list), "Reasoning needs its summary.")
        if item.get("encrypted_content"):
            self.verify(item["encrypted_content"], item["id"])
        else:
            require(self.body.get("store") is not False, "Items are not kept when store is false.")

    def _check_pairs(self, items: list[Json]) -> None:
        waiting: list[tuple[str, str]] = []
        for item in items:
            kind = item["type"]
            if item.get("execution") == "server":
                continue
            if kind in _ANSWERS.values():
                wire.check_names([item["call_id"]], r"(?s).{1,64}", "call id")
                require((kind, item["call_id"]) not in waiting, "Each call id must be unique.")
                waiting.append((kind, item["call_id"]))
            elif kind in _ANSWERS:
                call = (_ANSWERS[kind], item["call_id"])
                require(call in waiting, f"No call found for the output {item['call_id']}.")
                waiting.remove(call)
            elif kind == "message" and "deepseek" in self.model:
                require(not waiting, f"No output found for the calls {waiting}.")
        require(not waiting, f"No output found for the calls {waiting}.")

    def prompt(self) -> list[prompt.Level]:
        body = self.body
        given = [body["input"]] if isinstance(body["input"], str) else body["input"]
        tools = [prompt.Block(_shown(tool)) for tool in self.tools]
        told = [prompt.Block(body["instructions"])] if body.get("instructions") else []
        items = [prompt.block(item) for item in given]
        if self.stores_whole_prompt:
            prompt.mark_last(items)
        rest = [*items, *told] if self.traits.instructions_last else [*told, *items]
        settings = [body.get("prompt_cache_key"), body.get("text"), self.effort]
        return [prompt.Level(tools, settings), prompt.Level(rest)]

    def overflow(self, tokens: int, window: int) -> Refusal:
        return Refusal(
            "Your input exceeds the context window of this model. Please adjust your input and try "
            "again.",
            code="context_length_exceeded",
            param="input",
            in_stream=True,
        )

    def answer(self, parts: Sequence[wire.Piece], finish: str, counts: wire.Counts) -> Json:
        output: list[Json] = []
        for item in (item for part in parts for item in self._output(part)):
            item_id = wire.new_id(_ITEMS[item["type"]][0] + "_")
            if output and output[-1]["type"] == "reasoning":
                item_id += _AFTER_REASONING
            if item["type"] == "reasoning":
                output.append({"id": item_id, "encrypted_content": self.sign(item_id), **item})
            else:
                output.append({"id": item_id, "status": "completed", **item})
        cut_by = _INCOMPLETE.get(finish)
        return {
            "id": wire.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "model": self.model,
            "status": "incomplete" if cut_by else "completed",
            "incomplete_details": {"reason": cut_by} if cut_by else None,
            "error": None,
            "output": output,
            "usage": {
                "input_tokens": counts.input_tokens,
                "input_tokens_details": openai.cache_details(counts),
                "output_tokens": counts.output_tokens,
                "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
                "total_tokens": counts.input_tokens + counts.output_tokens,
            },
        }

    def _output(self, part: wire.Piece) -> Iterator[Json]:
        if isinstance(part, Text):
            content = [{"type": "output_text", "text": part.text, "annotations": []}]
            yield {"type": "message", "role": "assistant", "content": content}
        elif isinstance(part, Reasoning):
            summary = [{"type": "summary_text", "text": part.text}] if part.text else []
            yield {"type": "reasoning", "summary": summary}
        elif isinstance(part, ToolCall):
            yield {"call_id": part.id or wire.new_id("call_"), **self._call(part)}
        else:
            server = {"execution": "server", "call_id": None}
            yield {"type": "tool_search_call", "arguments": {"paths": [part.query]}, **server}
            yield {"type": "tool_search_output", "tools": self._found(part), **server}

    def _call(self, call: ToolCall) -> Json:
        if call.name == SEARCH_TOOL and self._tools("tool_search") and not self.hosts_search:
            return {"type": "tool_search_call", "execution": "client", "arguments": call.arguments}
        item = {"type": "function_call", "name": call.name, "arguments": wire.arguments_text(call)}
        namespace = self._namespaces().get(call.name)
        return item | {"namespace": namespace} if namespace else item

    def events(self, answer: Json) -> Iterator[bytes]:
        for number, event in enumerate(_events(answer)):
            yield sse(event | {"type": f"response.{event['type']}", "sequence_number": number})

    def error_event(self, refusal: Refusal) -> bytes:
        fields = {"message": refusal.message, "param": refusal.param}
        return sse({"type": "error", "code": refusal.code or "server_error", **fields})


def _events(answer: Json) -> Iterator[Json]:
    started: Json = {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "created", "response": answer | started}
    for index, item in enumerate(answer["output"]):
        # What is `added` is partial, even the encrypted reasoning.
        late = ("content", "summary", "arguments", "encrypted_content")
        empty = {key: type(item[key])() for key in late if key in item}
        yield {"type": "output_item.added", "output_index": index, "item": item | empty}
        at = {"output_index": index, "item_id": item["id"]}
        yield from (event | at for event in _item_events(item))
        yield {"type": "output_item.done", "output_index": index, "item": item}
    yield {"type": answer["status"], "response": answer}


def _item_events(item: Json) -> Iterator[Json]:
    for part in item.get("content", ()):
        place = {"content_index": 0, "logprobs": []}
        yield from (e | place for e in _part_events(part, "content_part", "output_text"))
    for part in item.get("summary", ()):
        events = _part_events(part, "reasoning_summary_part", "reasoning_summary_text")
        yield from (event | {"summary_index": 0} for event in events)
    if item["type"] == "function_call":
        for piece in fragments(item["arguments"]):
            yield {"type": "function_call_arguments.delta", "delta": piece}
        done = {"name": item["name"], "arguments": item["arguments"]}
        yield {"type": "function_call_arguments.done", **done}


def _part_events(part: Json, kind: str, text_kind: str) -> Iterator[Json]:
    yield {"type": f"{kind}.added", "part": part | {"text": ""}}
    yield from ({"type": f"{text_kind}.delta", "delta": piece} for piece in pieces(part["text"]))
    yield {"type": f"{text_kind}.done", "text": part["text"]}
    yield {"type": f"{kind}.done", "part": part}
