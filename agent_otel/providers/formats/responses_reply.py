"""Reads a reply of OpenAI's Responses API, plain or streamed."""

from collections.abc import Callable, Iterator
from typing import Any

from agent_otel.core.codec import Json
from agent_otel.core.errors import ProviderError
from agent_otel.core.failures import error_from
from agent_otel.core.messages import (
    HOSTED_SEARCH,
    SEARCH_TOOL,
    HostedCall,
    HostedResult,
    Opaque,
    Part,
    Reasoning,
    Text,
    new_call_id,
)
from agent_otel.core.model import Deltas
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage
from agent_otel.providers.formats.base import Format, tool_call
from agent_otel.providers.formats.stream import OpenCall, StreamDecoder, incomplete_stream


def read(wire: Format, body: Any) -> ModelResponse:
    usage = _usage(body.get("usage") or {})
    status = body.get("status") or "completed"
    if body.get("error") or status not in ("completed", "incomplete"):
        error = error_from(body) if body.get("error") else _unfinished(status)
        error.billed = usage
        raise error
    output = body["output"]
    finish_reason = "stop"
    if status == "incomplete":
        reason = (body.get("incomplete_details") or {}).get("reason")
        finish_reason = "content_filter" if reason == "content_filter" else "length"
    elif any(_refuses(item) for item in output):
        finish_reason = "content_filter"
    facts = {key: body.get(key) for key in ("id", "model", "service_tier")}
    return wire.reply(_parts(output), usage, finish_reason, **facts)


def text_of(pieces: list[Json] | None, separator: str = "") -> str:
    return separator.join([p.get("text") or p.get("refusal") or "" for p in pieces or ()])


def _refuses(item: Json) -> bool:
    pieces = item.get("content") if item["type"] == "message" else None
    return any(piece.get("type") == "refusal" for piece in pieces or ())


def _parts(output: list[Json]) -> Iterator[Part]:
    searches: list[HostedCall] = []  # Unanswered so far. With no call_id they pair by order.
    has_answer = any(item.get("phase") == "final_answer" for item in output)
    for item in output:
        kind = item["type"]
        if kind == "message" and has_answer and item.get("phase") == "commentary":
            yield Reasoning(text_of(item.get("content")), native=item)
        elif kind == "message":
            yield Text(text_of(item.get("content")), native=item)
        elif kind == "function_call":
            yield tool_call(item.get("call_id"), item["name"], item.get("arguments"), item)
        elif kind == "reasoning":
            yield Reasoning(
                text_of(item.get("summary") or item.get("content"), "\n\n"), native=item
            )
        elif kind == "tool_search_call" and item.get("execution") == "client":
            yield tool_call(item.get("call_id"), SEARCH_TOOL, item.get("arguments"), item)
        elif kind == "tool_search_call":
            searches.append(_hosted_call(item))
            yield searches[-1]
        elif kind == "tool_search_output":
            if not searches:
                searches.append(HostedCall(item.get("id") or new_call_id(), HOSTED_SEARCH))
                yield searches[0]
            at = next((i for i, s in enumerate(searches) if s.id == item.get("call_id")), 0)
            found = tuple(_names(item.get("tools")))
            yield HostedResult(searches.pop(at).id, _failure(item), found, native=item)
        elif kind.endswith("_call"):
            call = _hosted_call(item)
            yield call
            yield HostedResult(call.id, _failure(item))
        else:
            yield Opaque(item)
    for call in searches:
        yield HostedResult(call.id, _failure(call.native) or "incomplete", ())


def _hosted_call(item: Json) -> HostedCall:
    given = item.get("arguments") or item.get("action")
    given = given or {key: item[key] for key in ("code", "queries") if key in item}
    call = tool_call(item.get("call_id") or item.get("id"), "", given)
    return HostedCall(call.id, item["type"].removesuffix("_call"), call.arguments, native=item)


def _failure(item: Json) -> str | None:
    status = item.get("status")
    return status if status in ("failed", "incomplete") else "failed" if item.get("error") else None


def _names(definitions: list[Json] | None) -> Iterator[str]:
    for definition in definitions or ():
        if definition.get("type") == "namespace":
            yield from _names(definition.get("tools"))
        elif "name" in definition:
            yield definition["name"]


def _usage(raw: Json) -> Usage:
    cache = raw.get("input_tokens_details") or {}
    return Usage(
        raw.get("input_tokens"),
        raw.get("output_tokens"),
        cache.get("cached_tokens"),
        cache.get("cache_write_tokens"),
        (raw.get("output_tokens_details") or {}).get("reasoning_tokens"),
    )


def _unfinished(status: object) -> ProviderError:
    return ProviderError(f"The response's status is {status!r}.", code="unfinished_response")


class ResponsesStream(StreamDecoder):
    """Deltas are only passed on: the terminal event holds the whole reply."""

    def __init__(self, decode: Callable[[Any], ModelResponse], deltas: Deltas) -> None:
        super().__init__(decode, deltas)
        self._calls: dict[object, OpenCall] = {}
        self._done: list[Json] = []
        self._reply: ModelResponse | None = None

    def event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return
        event = self.load(data)
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self.deltas.text(event["delta"])
        elif kind == "response.function_call_arguments.delta":
            if call := self._calls.get(event.get("output_index", event.get("item_id"))):
                self.add_arguments(call, event["delta"])
        elif kind == "response.output_item.added":
            if (item := event["item"]).get("type") == "function_call" and item.get("name"):
                place = event.get("output_index", item.get("id"))
                self._calls[place] = self.open_call(item.get("call_id"), item["name"])
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self.deltas.reasoning(event["delta"])
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self.deltas.reasoning("\n\n")
        elif kind == "response.output_item.done":
            self._done.append(event)
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            body = {"status": kind.removeprefix("response."), **event["response"]}
            # Some servers leave the items out here, having sent each already.
            if not body.get("output") or len(body["output"]) == len(self._done):
                self._done.sort(key=lambda done: done.get("output_index") or 0)
                body["output"] = [done["item"] for done in self._done]
            calls = [item for item in body["output"] if item["type"] == "function_call"]
            if len(calls) == len(self._calls):
                for item, call in zip(calls, self._calls.values(), strict=True):
                    item["call_id"] = call.id
            self._reply = self.decode(body)
            self.finished = True
        elif kind == "error" or event.get("error"):
            raise error_from(event)

    def response(self) -> ModelResponse:
        if self._reply is None:
            raise incomplete_stream()
        return self._reply

    def usage(self) -> Usage:
        return self._reply.usage if self._reply else super().usage()
