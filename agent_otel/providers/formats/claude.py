"""Claude's thinking settings, which Messages and Converse both carry."""

import attrs

from agent_otel.core.codec import Json
from agent_otel.core.model import ModelRequest
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats.choices import (
    ANSWER_TOKENS,
    THINKING_TOKENS,
    Choices,
    OwnSettings,
)
from agent_otel.schema import dialects

BINDING_BETA = "thinking-binding-controls-2026-08-01"

_LEAST_BUDGET = 1_024
_RESULTS = ("tool_result", "toolResult")


@attrs.frozen
class Tuning:
    """One request's settings, in a combination that Claude accepts."""

    max_tokens: int
    temperature: float | None
    thinking: Json
    effort: str | None


def dialect(facts: Facts) -> dialects.Dialect:
    return dialects.CLAUDE_WIDE if facts.wide_schemas else dialects.CLAUDE


def own_settings(thinking: Json | None, effort: str | None, max_tokens: int | None) -> OwnSettings:
    if (thinking or {}).get("type") in ("enabled", "adaptive"):
        effort = effort or "high"
    return OwnSettings(effort, max_tokens)


def tune(
    request: ModelRequest,
    items: list[Json],
    choices: Choices,
    facts: Facts,
    *,
    own_thinking: Json | None,
    drop_stale: bool,
) -> Tuning:
    """`drop_stale` needs `BINDING_BETA`. It has the API skip thinking that new instructions or
    tools made invalid, where it would refuse that history.
    """
    limit = choices.expected_tokens
    if (budget := (own_thinking or {}).get("budget_tokens")) and not request.settings.max_tokens:
        limit = min(ANSWER_TOKENS + budget, facts.max_output or ANSWER_TOKENS + budget)
    thinking = own_thinking or _thinking(choices.effort, facts, limit)
    forced = choices.tool_choice not in (None, "none")
    if thinking.get("type") == "enabled" and (forced or not _may_think(items)):
        thinking = {}
        choices.adapted.append("reasoning_effort")
    if thinking.get("type") == "adaptive" or (not thinking and facts.reasons):
        if facts.summaries and choices.stream:
            thinking = {"type": "adaptive", "display": "summarized", **thinking}
        if drop_stale:
            binding = {"prefix_mismatch_behavior": "drop_block"}
            thinking = {"type": "adaptive", "block_binding": binding, **thinking}
    temperature = choices.temperature
    if temperature is not None and thinking.get("type") not in (None, "disabled"):
        temperature = None
        choices.adapted.append("temperature")
    has_effort = choices.effort != "none" and not facts.thinking_budget
    return Tuning(limit, temperature, thinking, choices.effort if has_effort else None)


def _thinking(effort: str | None, facts: Facts, max_tokens: int) -> Json:
    if effort is None:
        return {}
    if effort == "none":
        return {"type": "disabled"}
    if not facts.thinking_budget:
        return {"type": "adaptive"}
    # A budget counts towards the limit, so half is left for the answer.
    budget = max(_LEAST_BUDGET, min(THINKING_TOKENS.get(effort, 0), max_tokens // 2))
    return {"type": "enabled", "budget_tokens": budget} if budget < max_tokens else {}


def _may_think(items: list[Json]) -> bool:
    """Budgeted thinking cannot join a turn that opened without it. Tool results extend a turn."""
    opened = True
    for message in reversed(items):
        # Messages gives a block a type, and Converse puts it under its one key.
        kinds = [block.get("type") or next(iter(block)) for block in message["content"]]
        if message["role"] == "assistant":
            opened = kinds[0] in ("thinking", "redacted_thinking", "reasoningContent")
        elif kinds[0] not in _RESULTS:
            break
        elif kinds[-1] not in _RESULTS and not opened:
            break  # Results with text or files after them may count as a new turn too.
    return opened
