"""What Claude refuses wherever it is served. Requests come here in the Messages API's terms."""

import base64
from collections.abc import Sequence

from agent_otel.core.codec import Json
from agent_otel.core.messages import Reasoning
from agent_otel.testing.fakes import schemas, wire
from agent_otel.testing.fakes.models import Traits
from agent_otel.testing.fakes.wire import require

Kinds = Sequence[tuple[str, list[str]]]
"""Each turn's role, and the `type` of each of its blocks."""

THINKING = ("thinking", "redacted_thinking")
_IMAGE_STARTS = {
    "image/jpeg": b"\xff\xd8\xff",
    "image/png": b"\x89PNG",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}


def check(body: Json, model: str, traits: Traits) -> None:
    """Everything but the messages."""
    _check_thinking(body, traits)
    require(
        traits.temperature or body.get("temperature", 1) == 1,
        "`temperature` is deprecated for this model.",
    )
    require(
        body["max_tokens"] <= (traits.max_output or body["max_tokens"]),
        f"max_tokens: {body['max_tokens']} > {traits.max_output}, which is the maximum allowed "
        f"number of output tokens for {model}",
    )
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        require(
            traits.forced_choice,
            'tool_choice: type "tool" and "any" are not supported for this model.',
        )
        require(not _has_budget(body), "Thinking may not be enabled when a tool is forced.")
    strict: list[Json] = []
    for at, tool in enumerate(body.get("tools", ())):
        if tool.get("type", "custom") == "custom":
            schemas.check_claude_tool(tool["input_schema"], at)
            strict += [tool["input_schema"]] if tool.get("strict") else []
    if output := body.get("output_config", {}).get("format"):
        require(traits.typed_output, f"{model!r} does not support output format.")
        strict.append(output["schema"])
    schemas.check_claude_grammar(strict, traits.counts_properties)


def _check_thinking(body: Json, traits: Traits) -> None:
    thinking = body.get("thinking", {})
    if (kind := thinking.get("type")) and traits.thinking:
        require(
            kind in traits.thinking or kind != "adaptive",
            "adaptive thinking is not supported on this model",
        )
        require(
            kind in traits.thinking,
            f'"thinking.type.{kind}" is not supported for this model. Use '
            '"thinking.type.adaptive" and "output_config.effort" to control thinking behavior.',
        )
    require(
        kind != "disabled" or "display" not in thinking,
        "thinking.disabled.display: Extra inputs are not permitted",
    )
    if kind in ("enabled", "adaptive"):
        require(body.get("temperature", 1) == 1, "With thinking, temperature must be 1.")
    if _has_budget(body):
        budget = thinking["budget_tokens"]
        require(1024 <= budget < body["max_tokens"], "budget_tokens is out of range.")
    if (effort := body.get("output_config", {}).get("effort")) and traits.efforts is not None:
        require(traits.efforts, "This model does not support the effort parameter.")
        require(
            effort in traits.efforts,
            f"This model does not support effort level {effort!r}. "
            f"Supported levels: {', '.join(sorted(traits.efforts))}.",
        )


def _has_budget(body: Json) -> bool:
    return bool(body.get("thinking", {}).get("type") == "enabled")


def marks_in(body: Json) -> list[Json]:
    """Each `cache_control`, in the prompt's order. That of the body stands for its last block."""
    items = [*wire.walk([body.get(key) for key in ("tools", "system", "messages")]), body]
    marks = (item.get("cache_control") for item in items)
    return [mark for mark in marks if isinstance(mark, dict) and mark.get("type") == "ephemeral"]


def check_marks(marks: Sequence[Json]) -> None:
    require(
        len(marks) <= 4,
        f"A maximum of 4 blocks with cache_control may be provided. Found {len(marks)}.",
    )
    hours = [mark.get("ttl") == "1h" for mark in marks]
    require(
        hours == sorted(hours, reverse=True),
        "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block.",
    )


def check_image(media_type: str, data: str) -> None:
    """Bytes of no known type pass, so that a test can attach any stand-in."""
    require(
        media_type in _IMAGE_STARTS,
        "image.source.base64.media_type: Input should be 'image/jpeg', 'image/png', 'image/gif' or "
        "'image/webp'",
    )
    start = base64.b64decode(data[:8])
    for found, magic in _IMAGE_STARTS.items():
        require(
            found == media_type or not start.startswith(magic),
            f"image.source.base64: The image was specified using the {media_type} media type, but "
            f"the image appears to be a {found} image",
        )


def sign(exchange: wire.Exchange, text: str, binding: str) -> str:
    """`binding` is a digest of the prompt that led to the thinking, on the models that bind it."""
    return f"{exchange.sign(text)}.{binding}".rstrip(".")


def verify(exchange: wire.Exchange, body: Json, signature: str, text: str, binding: str) -> None:
    of_text, _, bound_to = signature.partition(".")
    exchange.verify(of_text, text)
    options = body.get("thinking", {}).get("block_binding", {})
    if exchange.check_signatures and options.get("prefix_mismatch_behavior") != "drop_block":
        require(
            bound_to == binding,
            "Invalid `signature` in `thinking` block. The block is bound to a different "
            "conversation. What precedes it has changed.",
        )


def cache_settings(body: Json, has_images: bool) -> tuple[object, object]:
    """What loses the cached instructions when it changes, and what loses the cached messages."""
    output, thinking = body.get("output_config", {}), body.get("thinking", {})
    choice = body.get("tool_choice", {"type": "auto"})
    return [body.get("speed"), output.get("format")], [
        choice,
        has_images,
        output.get("effort"),
        thinking.get("type"),
        thinking.get("budget_tokens"),
    ]


def check_turn_began_with_thinking(body: Json, turns: Kinds) -> None:
    """Anthropic's documentation is unclear on whether text after tool results starts a turn.

    So only what fails both readings is refused.
    """
    is_new, thought = True, False
    for role, kinds in turns:
        if role == "assistant":
            is_new, thought = False, thought or (is_new and kinds[0] in THINKING)
        elif set(kinds) != {"tool_result"}:
            is_new, thought = True, thought and "tool_result" in kinds
    if _has_budget(body):
        require(is_new or thought, "With a budget, a turn must start with a thinking block.")


def with_thinking(body: Json, turns: Kinds, parts: Sequence[wire.Piece]) -> Sequence[wire.Piece]:
    """With a budget, Claude begins each turn by thinking, whatever the script says."""
    role, kinds = turns[-1]
    is_new_turn = role != "assistant" and set(kinds) != {"tool_result"}
    if _has_budget(body) and is_new_turn and not (parts and type(parts[0]) is Reasoning):
        return [Reasoning("Let me think."), *parts]
    return parts


def too_long(tokens: int, window: int) -> str:
    return f"prompt is too long: {tokens} tokens > {window} maximum"
