"""A tool: a name, a schema and something to call."""

import functools
import inspect
import math
import re
import types
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError, ToolError
from agent_otel.tools import callables
from agent_otel.tools.arguments import Signature, fit_predicate, from_schema

_LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


@attrs.frozen(eq=False)
class Tool:
    """A tool with a ready JSON Schema, whose `handler` gets checked arguments as keywords.

    `tool()` makes one from a typed function. `timeout` is in seconds. A `sequential` tool never
    runs beside another call of the same reply. An `idempotent` one may run again after a timeout
    or a crash.
    """

    name: str
    description: str
    parameters: Mapping[str, Any] = attrs.field(repr=False)
    handler: Callable[..., Any] = attrs.field(repr=False)
    timeout: float | None = attrs.field(default=None, kw_only=True)
    needs_approval: bool | Callable[..., Any] = attrs.field(default=False, kw_only=True)
    sequential: bool = attrs.field(default=False, kw_only=True)
    idempotent: bool = attrs.field(default=False, kw_only=True)
    ends_run: bool = attrs.field(default=False, kw_only=True)
    enabled: bool | Callable[[Any], Any] = attrs.field(default=True, kw_only=True)
    _typed: Signature | None = attrs.field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.name, str) and _LEGAL_NAME.fullmatch(self.name)):
            raise ConfigurationError(
                f"{self.name!r} is not a legal tool name: use 1 to 64 ASCII letters, digits, "
                "'_' and '-', as in tool(fn, name='find_order')."
            )
        if problem := self._problem():
            raise ConfigurationError(f"Tool {self.name!r}: {problem}.")
        if "type" not in self.parameters:
            object.__setattr__(self, "parameters", {"type": "object", **self.parameters})
        if callable(self.needs_approval):
            fit_predicate(self.name, self.needs_approval, self._signature)

    def _problem(self) -> str | None:
        schema, timeout = self.parameters, self.timeout
        if not isinstance(self.description, str):
            return "description must be a string"
        if not (
            isinstance(schema, Mapping)
            and schema.get("type", "object") in ("object", "OBJECT")  # Gemini writes capitals.
            and isinstance(schema.get("properties") or {}, Mapping)
        ):
            return 'parameters must be a JSON Schema like {"type": "object", "properties": {...}}'
        if not callable(self.handler):
            return "handler must be a function"
        if self._typed is None and callables.is_generator(self.handler):
            return "a tool cannot be a generator; return the whole result"
        if timeout is not None and (
            isinstance(timeout, bool)
            or not (isinstance(timeout, (int, float)) and 0 < timeout < math.inf)
        ):
            return f"timeout must be a positive number of seconds or None, not {timeout!r}"
        if not (isinstance(self.needs_approval, bool) or callable(self.needs_approval)):
            return "needs_approval must be True, False or a predicate on the arguments"
        if not (isinstance(self.enabled, bool) or callable(self.enabled)):
            return "enabled must be True, False or a predicate on the RunContext"
        return None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function as it was written: no checks, no approval and no span."""
        return self.handler(*args, **kwargs)

    @functools.cached_property
    def is_async(self) -> bool:
        return callables.is_async(self.handler)

    @functools.cached_property
    def _signature(self) -> Signature:
        return self._typed or from_schema(self.name, self.parameters, self.handler)

    @functools.cached_property
    def _predicate(self) -> Callable[[Json, object], Any]:
        assert callable(self.needs_approval)
        return fit_predicate(self.name, self.needs_approval, self._signature)

    def _validate(self, arguments: Mapping[str, Any]) -> Json:
        try:
            return self._signature.convert(arguments)
        except ConfigurationError:
            raise
        except (ValueError, AssertionError, RecursionError) as error:
            raise ToolError(
                f"Invalid arguments for {self.name}: {error}. Correct them and call it again."
            ) from None

    def bind(self, arguments: Mapping[str, Any], context: object) -> Callable[[], Any]:
        """The handler with validated arguments and the RunContext, or raise `ToolError`."""
        return self._signature.bind(self.handler, self._validate(arguments), context)

    def same_arguments(self, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        """Whether the handler would get the same from both: `"41"` is `41`, and defaults count."""
        defaults = self._signature.defaults
        try:
            return {**defaults, **self._validate(one)} == {**defaults, **self._validate(other)}
        except ToolError:
            return False

    async def requires_approval(self, arguments: Mapping[str, Any], context: object) -> bool:
        """Whether this call must wait. False for invalid arguments, which never run."""
        if self.needs_approval is False:
            return False
        try:
            values = self._validate(arguments)
        except ToolError:
            return False
        verdict = self.needs_approval is True or self._predicate(values, context)
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)


@attrs.frozen(eq=False)
class MethodTool(Tool):
    """What `@tool` leaves in a class body. Each instance of the class gets a tool of its own."""

    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        if instance is None:
            return self
        fields = {field.alias: getattr(self, field.name) for field in attrs.fields(Tool)}
        fields["handler"] = types.MethodType(self.handler, instance)
        return Tool(**fields)
