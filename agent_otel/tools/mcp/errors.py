"""What can go wrong with an MCP server."""

from agent_otel.core.errors import AgentError, ToolError


class MCPServerError(AgentError):
    """The server cannot be opened or reached. This ends the run."""

    __module__ = __package__  # The documented path, which spans give as `error.type`.


class MCPToolError(ToolError):
    """A call was refused, failed or was cut off. With `outcome_unknown`, it may have acted.

    `error_type` is `tool_error`, a JSON-RPC code, an HTTP status or an exception's class.
    """

    __module__ = __package__

    def __init__(
        self, message: str, error_type: str = "tool_error", *, outcome_unknown: bool = False
    ) -> None:
        super().__init__(message)
        self.error_type = error_type
        self.outcome_unknown = outcome_unknown
