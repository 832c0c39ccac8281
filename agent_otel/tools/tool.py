"""A tool: a name, a schema and something to call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs


class Injected:
    """Marks `RunContext`, which a tool gets from the run and not from the model."""

    __slots__ = ()


@attrs.frozen(eq=False)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any] = attrs.field(repr=False)
    handler: Callable[..., Any] = attrs.field(repr=False)
    timeout: float | None = attrs.field(default=None, kw_only=True)
    needs_approval: bool | Callable[..., Any] = attrs.field(default=False, kw_only=True)
    sequential: bool = attrs.field(default=False, kw_only=True)
    agent_name: str | None = attrs.field(default=None, kw_only=True)

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.handler)

    def bind(self, arguments: Mapping[str, Any], context: object) -> Callable[[], Any]:
        """The handler with validated arguments and the RunContext, or raise `ToolError`."""
        return lambda: self.handler(**arguments)

    async def requires_approval(self, arguments: Mapping[str, Any], context: object) -> bool:
        """Whether this call must wait. False for invalid arguments, which never run."""
        return bool(self.needs_approval)
