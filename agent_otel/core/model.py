"""The protocol between the loop and a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

import attrs

from agent_otel.core.errors import ConfigurationError

if TYPE_CHECKING:
    from agent_otel.core.messages import Message
    from agent_otel.core.results import ModelResponse
    from agent_otel.core.usage import Usage

_EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")


@attrs.frozen(kw_only=True)
class Settings:
    """Settings that every provider understands. None leaves the provider's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    reasoning_effort: Literal["none", "low", "medium", "high", "xhigh", "max"] | None = None
    prompt_caching: bool | None = None
    """None turns it on wherever a prefix will be sent again."""

    def __attrs_post_init__(self) -> None:
        if self.reasoning_effort not in (None, *_EFFORTS):
            raise ConfigurationError(
                f"Unknown reasoning_effort {self.reasoning_effort!r}: use one of {_EFFORTS}."
            )
        if (most := self.max_tokens) is not None and not (
            isinstance(most, int | float) and most >= 1
        ):
            raise ConfigurationError(f"max_tokens must be at least 1, not {most!r}.")


@attrs.frozen
class Price:
    """US dollars for a million tokens. Cached tokens cost `input` unless priced apart."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None


@attrs.frozen(init=False)
class ProviderTool:
    """A tool that the provider runs, as its definition for each format that should get it.

    `ProviderTool(openai={"type": "web_search"}, gemini={"googleSearch": {}})`
    """

    definitions: Mapping[str, Mapping[str, Any]]

    def __init__(self, **definitions: Mapping[str, Any]) -> None:
        if not definitions:
            raise ConfigurationError("A ProviderTool takes a definition, such as openai={...}.")
        self.__attrs_init__(definitions)

    @classmethod
    def web_search(cls) -> ProviderTool:
        return cls(
            openai={"type": "web_search"},
            anthropic={"type": "web_search_20250305", "name": "web_search"},
            gemini={"googleSearch": {}},
        )


class ToolDefinition(Protocol):
    """What a model is told of a `Tool`."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def parameters(self) -> Mapping[str, Any]: ...


class OutputDefinition(Hashable, Protocol):
    """What a model is told of an `output_type`. `schema` has an object at its root."""

    @property
    def name(self) -> str: ...

    @property
    def schema(self) -> dict[str, Any]: ...


@attrs.frozen
class Search:
    """How a model reaches deferred tools. `tool` defines the search when the library runs it."""

    mode: Literal["hosted", "local"]
    strategy: str
    provider_options: Mapping[str, Mapping[str, Any]]
    tool: ToolDefinition


@attrs.frozen(eq=False)
class Toolset:
    """The tools that one request offers.

    `search` is set exactly when `deferred` has tools. A model that cannot defer definitions
    gets neither: its `loaded` ends with the search tool and the tools found so far.
    """

    loaded: tuple[ToolDefinition, ...] = ()
    deferred: Mapping[str, ToolDefinition] = attrs.Factory(dict)
    search: Search | None = None
    hosted: tuple[ProviderTool, ...] = ()
    cache: dict[object, Any] = attrs.field(factory=dict, init=False, repr=False)


class Deltas(Protocol):
    """Where a model reports output as it arrives."""

    def text(self, text: str, /) -> None: ...

    def reasoning(self, text: str, /) -> None: ...

    def tool_call(self, call_id: str, name: str, text: str, /) -> None:
        """A piece of a call's arguments as JSON text, which may be empty when the call starts."""

    def usage(self, usage: Usage, /) -> None:
        """What the provider had reported of a request that is being cancelled."""


@attrs.frozen
class ModelRequest:
    """One request. `deltas` is set when the caller streams.

    `tool_choice` is None (the model decides), `none`, `required` or a tool's name.
    `cache` lives as long as the run, for a model to keep what it has already encoded.
    """

    messages: tuple[Message, ...]
    instructions: str | None = None
    tools: Toolset = attrs.Factory(Toolset)
    tool_choice: str | None = None
    settings: Settings = Settings()
    output: OutputDefinition | None = None
    deltas: Deltas | None = attrs.field(default=None, repr=False, eq=False)
    cache: dict[object, Any] = attrs.field(factory=dict, repr=False, eq=False)


@attrs.frozen
class Location:
    """Where a model's requests go. Models of one `identity` share a circuit breaker."""

    identity: str
    address: str | None = None
    port: int | None = None


@attrs.frozen(kw_only=True)
class ModelInfo:
    """All that is optional in a model."""

    price: Price | None = None
    list_prices: bool = True
    """Whether its provider's prices apply when it has no `price`. Not on a server of your own."""
    context_window: int | None = None
    """The most tokens that a prompt may have."""
    locate: Callable[[], Location] | None = None
    """Called as runs start. Raises `ConfigurationError` while a key or an address is missing."""
    format: str = ""
    """Which definition of a `ProviderTool` it takes."""
    defers_tools: bool = False
    """Whether it can hold definitions back for a search that the library runs."""
    no_search_reason: str = "it has no hosted tool search"
    options: Mapping[str, Any] = attrs.Factory(dict)
    """Its own request fields, for `StartingStep` and the sampling attributes of `chat`."""
    span_attributes: Mapping[str, str] = attrs.Factory(dict)


class Model(Protocol):
    """What an `Agent` needs of a model. Raise `ProviderError` to be retried or failed over.

    It may also have `info`, a `ModelInfo`, or just `price`. Nothing else is read: see `info_of`.
    """

    @property
    def provider(self) -> str:
        """The value of `gen_ai.provider.name`."""

    @property
    def model(self) -> str: ...

    @property
    def supports_tool_search(self) -> bool:
        """Whether the provider searches deferred tools itself."""

    async def complete(self, request: ModelRequest, /) -> ModelResponse: ...


_NO_INFO = ModelInfo()


def info_of(model: Model) -> ModelInfo:
    if isinstance(info := getattr(model, "info", None), ModelInfo):
        return info
    price = getattr(model, "price", None)
    return ModelInfo(price=price) if isinstance(price, Price) else _NO_INFO
