"""Model providers. Each is imported when it is first named."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent_otel.providers.anthropic import Anthropic
    from agent_otel.providers.bedrock import Bedrock
    from agent_otel.providers.chat import OpenAICompatible
    from agent_otel.providers.gemini import Gemini
    from agent_otel.providers.responses import AzureOpenAI, OpenAI

__all__ = ["Anthropic", "AzureOpenAI", "Bedrock", "Gemini", "OpenAI", "OpenAICompatible"]

_MODULES = {
    "Anthropic": "anthropic",
    "AzureOpenAI": "responses",
    "Bedrock": "bedrock",
    "Gemini": "gemini",
    "OpenAI": "responses",
    "OpenAICompatible": "chat",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
