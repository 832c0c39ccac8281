"""Fits a request's settings to what one model takes."""

import typing

import attrs
import msgspec

from agent_otel.core.model import ModelRequest
from agent_otel.providers.facts import Effort, Facts, WhenReasoning

EFFORTS: tuple[Effort, ...] = typing.get_args(Effort)

ANSWER_TOKENS = 16_000
THINKING_TOKENS = {"low": 2_000, "medium": 8_000, "high": 16_000, "xhigh": 32_000, "max": 47_000}
"""The room to allow, where a limit must be given or a reply's length guessed."""


@attrs.frozen
class OwnSettings:
    """What a user's `options` say in the API's own words. They beat `Settings`."""

    effort: str | None = None
    max_tokens: int | None = None


class Choices(msgspec.Struct, kw_only=True):
    """One request's settings as they are to be sent. None leaves a setting out."""

    max_tokens: int | None
    expected_tokens: int
    """The limit on the reply, or what a long one would need."""
    temperature: float | None
    effort: str | None
    reasons: bool
    tool_choice: str | None
    instruction: str | None = None
    """Follows the history, in place of a tool choice."""
    stream: bool = False
    caching: str | None
    """How to ask for the cache: see `Facts.caching`."""
    adapted: list[str]
    """The names of all that was left out or changed. A format adds its own."""


def choose(request: ModelRequest, facts: Facts, own: OwnSettings) -> Choices:
    settings = request.settings
    has_tools = bool(request.tools.loaded or request.tools.deferred or request.tools.hosted)

    effort = settings.reasoning_effort and _nearest(settings.reasoning_effort, facts.efforts)
    if has_tools and not facts.tools_while_reasoning and (effort or facts.reasons):
        effort = "none" if facts.efforts is None or "none" in facts.efforts else effort
    level = own.effort or effort or ("high" if facts.reasons else "none")
    reasons = level != "none"

    limit = settings.max_tokens
    expected = limit or ANSWER_TOKENS + THINKING_TOKENS.get(level, 0)
    expected = min(expected, facts.max_output or expected)
    limit = limit and expected
    temperature = settings.temperature
    if temperature is not None and not _allows(facts.temperature, reasons):
        temperature = None

    adapted = []
    if effort != settings.reasoning_effort:
        adapted.append("reasoning_effort")
    if limit != settings.max_tokens:
        adapted.append("max_tokens")
    if temperature != settings.temperature:
        adapted.append("temperature")
    choices = Choices(
        max_tokens=limit,
        expected_tokens=own.max_tokens or expected,
        temperature=temperature,
        effort=effort,
        reasons=reasons,
        tool_choice=request.tool_choice if has_tools and request.tool_choice != "auto" else None,
        caching=facts.caching if settings.prompt_caching else None,
        adapted=adapted,
    )
    if choices.tool_choice not in (None, "none") and not _allows(facts.forced_choice, reasons):
        instruct(choices)
    return choices


def instruct(choices: Choices) -> None:
    """Put the tool choice into words, and leave the API's own to the model."""
    choices.instruction = instruction_for(choices.tool_choice)
    choices.tool_choice = None
    choices.adapted.append("tool_choice")


def instruction_for(tool_choice: str | None) -> str:
    if tool_choice == "none":
        return "Answer now, without calling any tool."
    tool = "one of your tools" if tool_choice == "required" else f"the tool `{tool_choice}`"
    return f"Call {tool} in your next reply, before you answer."


def _allows(rule: WhenReasoning, reasons: bool) -> bool:
    return rule == "always" or (rule == "unless_reasoning" and not reasons)


def _nearest(effort: Effort, taken: tuple[Effort, ...] | None) -> Effort | None:
    """The higher of two that are as near. To reason a little is never not to reason."""
    if taken is None or effort in taken:
        return effort
    wanted = EFFORTS.index(effort)
    others = [other for other in reversed(EFFORTS) if other in taken and other != "none"]
    return min(others, key=lambda other: abs(EFFORTS.index(other) - wanted), default=None)
