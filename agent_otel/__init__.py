"""An OpenTelemetry-first agent runtime and tracing toolkit.

Each name is imported when it is first used, so that the pytest plugin costs nothing until then.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent_otel.agent import Agent
    from agent_otel.errors import (
        AgentError,
        AllModelsFailed,
        ApprovalRequired,
        BudgetExceeded,
        ConfigurationError,
        ConversationBusy,
        OutputError,
        ProviderError,
        StepLimitReached,
        ToolError,
        ToolTimeout,
    )
    from agent_otel.events import (
        AgentFailed,
        AgentFailedOver,
        AgentPrompted,
        Event,
        InvokingTool,
        PromptingAgent,
        ReasoningDelta,
        StartingStep,
        StepCompleted,
        StepFailed,
        TextDelta,
        TextRetracted,
        ToolApprovalRequested,
        ToolApprovalResolved,
        ToolFailed,
        ToolInvoked,
        ToolsSearched,
    )
    from agent_otel.messages import (
        Attachment,
        Message,
        ToolCall,
        ToolResult,
        dump_messages,
        load_messages,
    )
    from agent_otel.model import Model, ModelRequest, Price, ProviderTool, Settings
    from agent_otel.results import ModelResponse, RunResult, StopReason, Usage
    from agent_otel.runtime.approvals import Approve, Deny
    from agent_otel.runtime.budget import Budget
    from agent_otel.runtime.context import RunContext
    from agent_otel.runtime.conversation import Conversation, ConversationStore
    from agent_otel.runtime.failover import Failover
    from agent_otel.runtime.listeners import listen
    from agent_otel.runtime.middleware import Middleware
    from agent_otel.runtime.streams import RunStream, SyncRunStream
    from agent_otel.telemetry.setup import flush, setup
    from agent_otel.tools.functions import tool
    from agent_otel.tools.search import ToolSearch
    from agent_otel.tools.tool import Tool

_MODULES = {
    "agent": "Agent",
    "errors": (
        "AgentError AllModelsFailed ApprovalRequired BudgetExceeded ConfigurationError "
        "ConversationBusy OutputError ProviderError StepLimitReached ToolError ToolTimeout "
    ),
    "events": (
        "AgentFailed AgentFailedOver AgentPrompted Event InvokingTool PromptingAgent "
        "ReasoningDelta StartingStep StepCompleted StepFailed TextDelta TextRetracted "
        "ToolApprovalRequested ToolApprovalResolved ToolFailed ToolInvoked ToolsSearched "
    ),
    "messages": "Attachment Message ToolCall ToolResult dump_messages load_messages",
    "model": "Model ModelRequest Price ProviderTool Settings",
    "results": "ModelResponse RunResult StopReason Usage",
    "runtime.approvals": "Approve Deny",
    "runtime.budget": "Budget",
    "runtime.context": "RunContext",
    "runtime.conversation": "Conversation ConversationStore",
    "runtime.failover": "Failover",
    "runtime.listeners": "listen",
    "runtime.middleware": "Middleware",
    "runtime.streams": "RunStream SyncRunStream",
    "telemetry.setup": "flush setup",
    "tools.functions": "tool",
    "tools.search": "ToolSearch",
    "tools.tool": "Tool",
}

__all__ = [
    "Agent",
    "AgentError",
    "AgentFailed",
    "AgentFailedOver",
    "AgentPrompted",
    "AllModelsFailed",
    "ApprovalRequired",
    "Approve",
    "Attachment",
    "Budget",
    "BudgetExceeded",
    "ConfigurationError",
    "Conversation",
    "ConversationBusy",
    "ConversationStore",
    "Deny",
    "Event",
    "Failover",
    "InvokingTool",
    "Message",
    "Middleware",
    "Model",
    "ModelRequest",
    "ModelResponse",
    "OutputError",
    "Price",
    "PromptingAgent",
    "ProviderError",
    "ProviderTool",
    "ReasoningDelta",
    "RunContext",
    "RunResult",
    "RunStream",
    "Settings",
    "StartingStep",
    "StepCompleted",
    "StepFailed",
    "StepLimitReached",
    "StopReason",
    "SyncRunStream",
    "TextDelta",
    "TextRetracted",
    "Tool",
    "ToolApprovalRequested",
    "ToolApprovalResolved",
    "ToolCall",
    "ToolError",
    "ToolFailed",
    "ToolInvoked",
    "ToolResult",
    "ToolSearch",
    "ToolTimeout",
    "ToolsSearched",
    "Usage",
    "dump_messages",
    "flush",
    "listen",
    "load_messages",
    "setup",
    "tool",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("providers", "testing"):
            return importlib.import_module(f"agent_otel.{name}")
        for module, names in _MODULES.items():
            if name in names.split():
                value = getattr(importlib.import_module(f"agent_otel.{module}"), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module 'agent_otel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
