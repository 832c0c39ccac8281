"""An agent's checked arguments, as the runtime reads them."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.model import Model, Settings
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.failover import Failover
from agent_otel.runtime.journal import ConversationStore
from agent_otel.runtime.run import RunConfig
from agent_otel.runtime.toolbox import Toolbox

Instructions = str | Callable[[RunContext[Any]], str | Awaitable[str | None] | None]


@attrs.frozen
class Compaction:
    """When a long history is made smaller, and by whom.

    With `max_tokens`, that happens once a request would be larger, and not only when the model's
    window is nearly full. `summarizer` is a model to use in place of the run's own.
    """

    max_tokens: int | None = None
    summarizer: Model | str | None = None

    def __attrs_post_init__(self) -> None:
        limit = self.max_tokens
        if limit is not None and not (type(limit) is int and limit > 0):
            raise ConfigurationError(f"Compaction's max_tokens is a number from 1, not {limit!r}.")


@attrs.frozen(kw_only=True, eq=False)
class AgentConfig:
    run: RunConfig
    models: tuple[Model, ...]
    instructions: Instructions | None
    toolbox: Toolbox
    max_steps: int
    tool_choice: str | None
    validate: Callable[[Any, RunContext[Any]], Any] | None
    settings: Settings
    retries: int
    failover: Failover
    store: ConversationStore | None
    compaction: Compaction | None
    summarizer: Model | None
    guards: tuple[Callable[..., Any], ...]
    """The `around_run` methods that its middleware overrides."""
    model_layers: tuple[Callable[..., Any], ...]
    """The same for `around_model`."""
    warned: set[str] = attrs.Factory(set)
    """The warnings about its models that were logged, so that each is logged once."""
