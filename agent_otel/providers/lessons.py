"""What a refusal teaches about a model: the facts to change, so that the request may pass."""

import re
from collections.abc import Iterator
from typing import Any

import attrs

from agent_otel.core.errors import ProviderError
from agent_otel.core.failures import status_of, wording
from agent_otel.core.model import ModelRequest
from agent_otel.providers.call import CHOICE_IGNORED
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats.choices import EFFORTS, Choices

# A value out of range is the caller's mistake, and has none of these words.
_REFUSES = (
    r"support|deprecated|not (allowed|permitted|available|enabled)|unavailable|unknown|unrecognized"
    r"|unexpected|extra|\bonly\b|cannot|can't|may not|must be one of|should be '|incompatible"
    r"|does not (allow|accept)|did not allow|is not a valid|verified|not authorized"
)
_EFFORT = r"effort|thinking.?(level|budget|config)|reasoningconfig|support thinking"
_OUTPUT = (
    r"response.?(format|mime|schema|json)|text\.?format|output.?(config(?!.effort)|format)"
    r"|json.?(schema|mode)|structured output"
)
_CACHE = r"cache.?(control|point|breakpoint|key)|prompt.caching"
_SEARCH = r"tool.search|defer.loading|tool.reference"
_CHOICE = r"tool.?choice|function.?calling.?(config|mode)|forced (tool|function)"
_OUTPUT_LIMIT = r"max_tokens: \d+ > (\d+)|tokens you requested exceeds the model limit of (\d+)"


@attrs.frozen
class Lesson:
    """`name` is what is adapted. A lesson that is not `lasting` holds for one run."""

    name: str
    changes: dict[str, Any]
    lasting: bool = True


def lessons(
    error: ProviderError, facts: Facts, request: ModelRequest, sent: Choices
) -> Iterator[Lesson]:
    """What might help, the mildest first. The caller takes the first that changes the request."""
    status, text = status_of(error), wording(error).lower()
    if error.code == CHOICE_IGNORED:
        yield Lesson("tool_choice", {"keeps_tool_choice": False}, lasting=False)
    if status not in (400, 403, 422):
        return

    def says(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    if says(r"invalid .signature. in .thinking|invalid_encrypted_content|thought.signature"):
        yield Lesson("reasoning", {"replays_reasoning": False}, lasting=False)
    if request.output and says(
        r"schema is too complex|grammar|too many (optional|states)|union types"
        r"|invalid schema for (response_format|text)"
    ):
        refused = (*facts.refused_outputs, request.output.name)
        yield Lesson("output_schema", {"refused_outputs": refused})
    if limit := re.search(_OUTPUT_LIMIT, text):
        most = min(int(limit[1] or limit[2]), sent.expected_tokens - 1)
        yield Lesson("max_tokens", {"max_output": most})
    if says(r"only works in thinking mode"):
        yield Lesson("reasoning_effort", {"least_budget": 128})
    if says(r"missing .?reasoning_content|reasoning_content.*(missing|must be passed)"):
        yield Lesson("reasoning", {"calls_need_reasoning": True})
    if not says(_REFUSES):
        return

    if says(_CACHE):
        if says("breakpoint"):
            yield Lesson("prompt_caching", {"cache_breakpoints": False})
        yield Lesson("prompt_caching", {"caching": "unasked"})
    if says(r"\bstream|responsestream"):
        yield Lesson("stream", {"streaming": "on_request"})
    if status == 403:  # Bedrock's status for the two above. Anything else is a matter of rights.
        return
    if says(r"summar|\bdisplay\b"):
        yield Lesson("reasoning_summary", {"summaries": False})
    if says(r"block_binding|thinking-binding"):
        yield Lesson("thinking_binding", {"binds_thinking": False})
    if says(r"\btemperature\b"):
        yield Lesson("temperature", {"temperature": "unless_reasoning"})
        yield Lesson("temperature", {"temperature": "never"})
    if says(r"max_completion_tokens"):
        yield Lesson("max_tokens", {"max_completion_tokens": not facts.max_completion_tokens})
    if says(_CHOICE):
        if says(r"thinking|reasoning"):
            yield Lesson("tool_choice", {"forced_choice": "unless_reasoning"})
        yield Lesson("tool_choice", {"forced_choice": "never"})
    if says(r"\bnamespace"):
        yield Lesson("namespaces", {"namespaces": False})
    if says(_SEARCH):
        yield Lesson("tool_search", {"tool_search": False})
    if says(r"tools with reasoning"):
        yield Lesson("reasoning_effort", {"tools_while_reasoning": False, "reasons": True})
    elif says(r"adaptive thinking|thinking.type.(enabled|adaptive). is|thinking (level|budget) is"):
        yield Lesson("reasoning_effort", {"thinking_budget": not facts.thinking_budget})
    if sent.effort and says(_EFFORT) and not says(r"tools with reasoning"):
        yield Lesson("reasoning_effort", {"efforts": _efforts(text, sent.effort, facts)})
    if says(_OUTPUT):
        if says(r"\btool|\bfunction"):
            yield Lesson("output_schema", {"output_schema": "without_tools"})
        yield Lesson("output_schema", {"output_schema": "never"})
        yield Lesson("output_schema", {"json_mode": False})


def _efforts(text: str, refused: str, facts: Facts) -> tuple[str, ...]:
    """The efforts that are left, after a refusal that may list them."""
    words = set(re.findall(r"[a-z]+", text))
    possible = [effort for effort in facts.efforts or EFFORTS if effort != refused]
    if listed := [effort for effort in possible if effort in words]:
        return tuple(listed)
    # With no list, a refusal is either of this value or of the whole setting.
    of_value = refused in words or "disabled" in words
    return tuple(effort for effort in possible if effort != "minimal") if of_value else ()
