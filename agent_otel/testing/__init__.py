"""Test agents by their traces. Each name is imported when it is first used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent_otel.testing.fakes.provider import FakeProvider
    from agent_otel.testing.recording import capture
    from agent_otel.testing.replay import Replay
    from agent_otel.testing.script import ScriptError, call, reasoning, reply, search
    from agent_otel.testing.scripted import ScriptedModel
    from agent_otel.testing.switches import block_requests, swap_model
    from agent_otel.testing.traces import Traces

__all__ = [
    "FakeProvider",
    "Replay",
    "ScriptError",
    "ScriptedModel",
    "Traces",
    "block_requests",
    "call",
    "capture",
    "reasoning",
    "reply",
    "search",
    "swap_model",
]

_MODULES = {
    "FakeProvider": "fakes.provider",
    "Replay": "replay",
    "ScriptError": "script",
    "ScriptedModel": "scripted",
    "Traces": "traces",
    "block_requests": "switches",
    "call": "script",
    "capture": "recording",
    "reasoning": "script",
    "reply": "script",
    "search": "script",
    "swap_model": "switches",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
