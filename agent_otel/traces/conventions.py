"""What each family of instrumentation calls the same thing.

The families are OpenTelemetry's GenAI conventions (today's names, then older ones), OpenInference
and OpenLLMetry. In each list the first name that a span has is the one that counts.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from agent_otel.telemetry import attributes as names
from agent_otel.traces.tree import Span

Kind = Literal["agent", "workflow", "model", "tool", "search", "score", "compaction", "other"]

AGENT = (names.AGENT_NAME, "agent.name", "agent_name")
CONVERSATION = (names.CONVERSATION_ID, "session.id")
PROVIDER = (names.PROVIDER, "llm.provider", "gen_ai.system", "llm.system")
MODEL = (names.REQUEST_MODEL, "llm.model_name", "embedding.model_name", names.RESPONSE_MODEL)
FINISH_REASONS = (names.FINISH_REASONS, "llm.finish_reason", "gen_ai.completion.0.finish_reason")
INPUT_TOKENS = (names.INPUT_TOKENS, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
OUTPUT_TOKENS = (
    names.OUTPUT_TOKENS,
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
)
CACHE_READ_TOKENS = (
    names.CACHE_READ_TOKENS,
    "gen_ai.usage.cache_read_input_tokens",
    "gen_ai.usage.cached_input_tokens",
    "gen_ai.usage.input_tokens.cached",
    "gen_ai.usage.details.cache_read_tokens",
    "llm.token_count.prompt_details.cache_read",
)
CACHE_WRITE_TOKENS = (
    names.CACHE_WRITE_TOKENS,
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.cache_write_input_tokens",
    "gen_ai.usage.details.cache_write_tokens",
    "llm.token_count.prompt_details.cache_write",
)
REASONING_TOKENS = (
    names.REASONING_TOKENS,
    "gen_ai.usage.reasoning_tokens",
    "llm.token_count.completion_details.reasoning",
)
COST = (names.COST, "operation.cost", "gen_ai.usage.cost", "llm.cost.total")
TOOL = (names.TOOL_NAME, "tool.name", "traceloop.entity.name")
TOOL_CALL_ID = (names.TOOL_CALL_ID, "tool.id", "tool_call.id")
TOOL_ARGUMENTS = (
    names.TOOL_ARGUMENTS,
    "tool_arguments",
    "gcp.vertex.agent.tool_call_args",
    "input.value",
    "traceloop.entity.input",
)
TOOL_RESULT = (
    names.TOOL_RESULT,
    "tool_response",
    "gcp.vertex.agent.tool_response",
    "output.value",
    "traceloop.entity.output",
)

MARKS_OF_A_RUN = (
    names.INVOCATION_ID,
    names.OPERATION,
    "gen_ai.system",
    "openinference.span.kind",
    "traceloop.span.kind",
)
"""A trace that has none of these attributes has no run."""

_OPERATIONS: dict[str, Kind] = {
    "invoke_agent": "agent",
    "invoke_workflow": "workflow",
    "execute_tool": "tool",
    "chat": "model",
    "embeddings": "model",
    "generate_content": "model",
    "text_completion": "model",
}
_OTHER_KINDS: dict[str, dict[str, Kind]] = {
    "openinference.span.kind": {
        "AGENT": "agent",
        "CHAIN": "workflow",
        "LLM": "model",
        "EMBEDDING": "model",
        "TOOL": "tool",
    },
    "traceloop.span.kind": {"agent": "agent", "workflow": "workflow", "tool": "tool"},
    "llm.request.type": {"chat": "model", "completion": "model", "embedding": "model"},
}
_PROVIDERS = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "az.ai.openai": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "google": "gcp.gemini",
    "mistralai": "mistral",
    "vertex_ai": "gcp.vertex_ai",
    "vertexai": "gcp.vertex_ai",
    "xai": "x_ai",
    # These frameworks give their own name, which says nothing of the provider.
    "gcp.vertex.agent": "",
    "langchain": "",
    "strands-agents": "",
}
_MAKERS = {
    "aws.bedrock": re.compile(r"(\w+\.)?(anthropic|amazon)\."),
    "anthropic": re.compile("claude-"),
    "gcp.gemini": re.compile("gemini-"),
    "openai": re.compile(r"gpt-\d|o\d|text-embedding-"),
}
_LANGGRAPH = re.compile('"langgraph|"langchain_create_agent"').search
_METHOD = re.compile(r"\.(a?run|agent|tool)$").sub


def kind(span: Span) -> Kind:
    """What a span stands for."""
    attributes = span.attributes
    operation = attributes.get(names.OPERATION)
    if type(operation) is str and operation in _OPERATIONS:
        # Google's ADK adds a tool span that only gathers the results of parallel calls.
        return "other" if span.name.startswith("execute_tool (merged") else _OPERATIONS[operation]
    if names.EVALUATION_NAME in attributes:
        return "score"
    if names.SEARCH_MODE in attributes:
        return "search"
    if names.INVOCATION_ID in attributes and span.name in ("step", "retry", "compact"):
        return "compaction" if span.name == "compact" else "other"
    for key, kinds in _OTHER_KINDS.items():
        if key in attributes:
            return _corrected(span, kinds.get(span.text(key), "other"))
    if operation is None and names.REQUEST_MODEL in attributes and first(attributes, INPUT_TOKENS):
        return "model"  # From before the conventions had an operation's name.
    return _OPERATIONS.get(span.name.partition(" ")[0], "other")


def _corrected(span: Span, declared: Kind) -> Kind:
    """Some instrumentors guess a span's kind from its name."""
    if declared == "model":
        # LlamaIndex's private helpers, such as `OpenAI._prepare_chat_with_tools`, call nothing.
        is_helper = "._" in span.name and first(span.attributes, INPUT_TOKENS) is None
        return "other" if is_helper else "model"
    metadata = span.text("metadata")
    if declared in ("agent", "workflow") and _LANGGRAPH(metadata):
        # The whole graph is the agent, and not its node that is named "agent".
        is_graph = (
            '"langgraph_node"' not in metadata or f'"lc_agent_name": "{span.name}"' in metadata
        )
        return "agent" if is_graph else "other"
    return declared


def is_ours(span: Span) -> bool:
    """Whether agent_otel's runtime wrote it."""
    return names.INVOCATION_ID in span.attributes


def is_compaction(span: Span | None) -> bool:
    return span is not None and span.name == "compact"


def is_embedding(attributes: Mapping[str, Any]) -> bool:
    operation = first(attributes, (names.OPERATION, "openinference.span.kind", "llm.request.type"))
    return str(operation).lower().startswith("embedding")


def first(attributes: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in attributes:
            return attributes[key]
    return None


def name_of(span: Span, keys: tuple[str, ...]) -> str:
    """An agent's, model's or tool's name: from an attribute, else from the span's own name."""
    if name := first(span.attributes, keys):
        return str(name)
    operation, _, rest = span.name.partition(" ")
    return rest if operation in _OPERATIONS else _METHOD("", span.name)


def hidden_content(attributes: Mapping[str, Any]) -> str:
    """What stands for a tool's arguments and result with capture off, in ADK or OpenInference."""
    return "{}" if attributes.get("gcp.vertex.agent.tool_response") == "{}" else "__REDACTED__"


def provider_of(attributes: Mapping[str, Any]) -> str:
    """The provider as today's conventions name it."""
    name = str(first(attributes, PROVIDER) or "").lower()
    return _PROVIDERS.get(name, name)


def maker_of(model: str) -> str:
    """Whose list price applies to a model when a span names no provider."""
    return next((maker for maker, pattern in _MAKERS.items() if pattern.match(model)), "")
