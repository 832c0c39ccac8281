"""What each model takes, for the fakes.

The rows come from the vendors' documentation and SDKs, recorded traffic, and the model profiles of
pydantic-ai 2.85, which note what its authors saw on the live APIs. They are kept apart from the
providers' own table on purpose, so that each checks the other.
"""

import functools
import re
from typing import Any, Literal

import attrs


@attrs.frozen
class Traits:
    """The defaults are those of an unknown model, which takes anything."""

    maker: str = ""
    efforts: tuple[str, ...] | None = None
    reasons: bool = False
    """Whether it reasons unless told not to."""
    thinking: tuple[str, ...] | None = None
    """Claude's values of `thinking.type`."""
    least_budget: int = 0
    """Gemini's smallest `thinkingBudget`."""
    temperature: bool = True
    max_output: int | None = None
    forced_choice: bool = True
    typed_output: bool = True
    typed_output_with_tools: bool = True
    counts_properties: bool = False
    """Whether a strict schema may have only so many optional and union-typed properties."""
    chat_tools_while_reasoning: bool = True
    tool_search: bool = True
    binds_thinking: bool = False
    """Whether a thinking block holds only after the very prompt that led to it."""
    instructions_last: bool = False
    cache: Literal["prefix", "breakpoints", "marks"] = "prefix"
    """What is stored: every prefix, the whole prompt and its marks, or the marks alone."""
    cache_minimum: int = 1024


_THREE = ("low", "medium", "high")
_FIVE = (*_THREE, "xhigh", "max")
_OLD_CLAUDE = r"claude-\w+-(3|4\.[0-5])"

# Each row whose pattern starts the name applies, from top to bottom.
_ROWS: list[tuple[str, dict[str, Any]]] = [
    (r"gpt-\d|o\d", {"maker": "openai"}),
    (r"gpt-[34]|gpt-5-chat", {"efforts": ()}),
    (r"o\d", {"efforts": _THREE, "reasons": True}),
    (r"gpt-5(?!\.|-chat)", {"efforts": ("minimal", *_THREE), "reasons": True}),
    (r"gpt-5\.1", {"efforts": ("none", *_THREE)}),
    (r"gpt-5\.[2-5]", {"efforts": ("none", *_THREE, "xhigh")}),
    (r"gpt-5\.1-codex", {"efforts": (*_THREE, "xhigh"), "reasons": True}),
    (r"gpt-5\.[56]|gpt-6", {"reasons": True}),
    (r"gpt-5\.6|gpt-6", {"efforts": ("none", *_FIVE), "cache": "breakpoints"}),
    (r"gpt-6-astra|gpt-6\.1-sol|gpt-6\.[23]", {"efforts": _FIVE}),
    (r"gpt-5\.\d-chat", {"efforts": ("medium",), "reasons": True}),
    (r"gpt-5\.\d-pro", {"efforts": ("medium", "high", "xhigh"), "reasons": True}),
    (r"gpt-5-pro", {"efforts": ("high",)}),
    (r"gpt-5\.[46]|gpt-6", {"chat_tools_while_reasoning": False}),
    (r"o\d|gpt-[34]|gpt-5(?!\.)|gpt-5\.[1-3]|gpt-5\.4-nano", {"tool_search": False}),
    (r"gpt-6\.[23]", {"instructions_last": True}),
    (r"claude-", {"maker": "anthropic", "cache": "marks", "counts_properties": True}),
    (r"claude-\w+-(4\.[6-8]|5)", {"max_output": 128_000}),
    (r"claude-\w+-4\.5", {"max_output": 64_000}),
    (_OLD_CLAUDE, {"efforts": (), "thinking": ("enabled", "disabled")}),
    (r"claude-\w+-(3|4\.[01])", {"tool_search": False}),
    (r"claude-\w+-(3|4\.0)", {"typed_output": False}),
    (r"claude-opus-4\.5", {"efforts": _THREE}),
    (r"claude-\w+-4\.6", {"efforts": (*_THREE, "max")}),
    (r"claude-\w+-(4\.[78]|5)", {"efforts": _FIVE, "temperature": False}),
    (r"claude-\w+-(4\.[78]|5)", {"thinking": ("adaptive", "disabled")}),
    (r"claude-(fable|mythos)-5|claude-(opus|sonnet)-5\.[56]", {"thinking": ("adaptive",)}),
    (r"claude-sonnet-5\.5", {"thinking": ("adaptive", "between_tools")}),
    (r"claude-(fable|mythos)-5\.[12]|claude-(opus|sonnet)-5\.[56]", {"forced_choice": False}),
    (r"claude-fable-5\.[12]|claude-mythos-5\.2|claude-\w+-5\.[56]", {"binds_thinking": True}),
    (r"claude-(opus|sonnet)-5\.6", {"counts_properties": False}),
    (r"claude-(opus|fable|mythos)-5", {"cache_minimum": 512}),
    (r"claude-opus-4\.7|claude-haiku-3", {"cache_minimum": 2048}),
    (r"claude-opus-4\.[56]|claude-haiku-4", {"cache_minimum": 4096}),
    (r"gemini-2", {"efforts": (), "typed_output_with_tools": False, "cache_minimum": 2048}),
    (r"gemini-2\.5-(pro|flash$)", {"least_budget": 128}),
    (r"gemini-[34]", {"efforts": ("minimal", *_THREE), "cache_minimum": 4096}),
    (r"gemini-3\.1-pro|gemini-3\.[78]-flash|gemini-4", {"efforts": _THREE}),
    (r"gemini-3-pro", {"efforts": ("low", "high")}),
    (r"gemini-4-(hydrogen|neon)", {"efforts": (*_THREE, "xhigh")}),
    (r"gemma-4", {"efforts": ("minimal", "high")}),
    (r"deepseek", {"maker": "deepseek", "typed_output": False}),
    (r"deepseek-(v4|flash|reasoner)", {"reasons": True}),
    (r"(mi|magi|mini|code|dev)stral", {"maker": "mistral"}),
    (r"mistral-(small|medium)", {"efforts": ("none", "high")}),
    (r"mistral-large-(4|latest)", {"efforts": _THREE}),
    (r"grok", {"maker": "xai"}),
    (r"grok-4\.[5-7]", {"efforts": (*_THREE, "xhigh")}),
    (r"openai/gpt-oss", {"maker": "groq", "efforts": _THREE}),
    (r"llama-.*-(versatile|instant)", {"maker": "groq", "typed_output_with_tools": False}),
]

# Where Bedrock's Converse API differs from the maker's own.
_BEDROCK_ROWS: list[tuple[str, dict[str, Any]]] = [
    (r"claude-", {"counts_properties": True}),
    (r"claude-fable-5|claude-opus-4\.1|grok-4\.6|nova|llama|palmyra|r1", {"typed_output": False}),
    (r"gpt-5\.6|gpt-6|grok", {"temperature": False}),
    (r"gpt-oss", {"efforts": _THREE}),
    (r"nova", {"maker": "amazon", "cache": "marks"}),
    (r"llama", {"maker": "meta"}),
    (r"palmyra", {"maker": "writer"}),
    (r"llama|r1", {"forced_choice": False}),
]


@functools.lru_cache(maxsize=256)
def traits(name: str, *, on_bedrock: bool = False) -> Traits:
    if on_bedrock:  # An ARN's path, the region and the maker come before the name.
        name = re.sub(r"^(.*/)?([a-z-]+\.){1,2}", "", name)
    if claude := re.search(r"claude-(?:([a-z]+)-)?(\d)(?:[-.](\d)(?!\d))?(?:-([a-z]+))?", name):
        line, major, minor, line_after_version = claude.groups()
        name = f"claude-{line or line_after_version}-{major}.{minor or 0}"
    rows = _ROWS + _BEDROCK_ROWS if on_bedrock else _ROWS
    return Traits(**{k: v for start, row in rows if re.match(start, name) for k, v in row.items()})
