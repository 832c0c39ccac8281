"""The protocol between the loop and a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

import attrs

from agent_otel.errors import ConfigurationError

if TYPE_CHECKING:
    from agent_otel.messages import Message
    from agent_otel.results import ModelResponse
    from agent_otel.tools.output import OutputSchema
    from agent_otel.tools.tool import Tool

_EFFORTS = ("none", "low", "medium", "high")


@attrs.frozen(kw_only=True)
class Settings:
    """Settings that every provider understands. None leaves the provider's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    reasoning_effort: Literal["none", "low", "medium", "high"] | None = None
    prompt_caching: bool = False

    def __attrs_post_init__(self) -> None:
        if self.reasoning_effort not in (None, *_EFFORTS):
            raise ConfigurationError(
                f"Unknown reasoning_effort {self.reasoning_effort!r}: use one of {_EFFORTS}."
            )
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ConfigurationError("max_tokens must be at least 1.")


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
        formats = ("openai", "chat", "anthropic", "gemini", "bedrock")
        if not definitions or not definitions.keys() <= set(formats):
            raise ConfigurationError(f"A ProviderTool takes definitions for any of {formats}.")
        self.__attrs_init__(definitions)

    @classmethod
    def web_search(cls) -> ProviderTool:
        return cls(
            openai={"type": "web_search"},
            anthropic={"type": "web_search_20250305", "name": "web_search"},
            gemini={"googleSearch": {}},
        )


@attrs.frozen
class Search:
    """How a model reaches deferred tools. `tool` defines the search when the library runs it."""

    mode: Literal["hosted", "local"]
    strategy: str
    provider_options: Mapping[str, Mapping[str, Any]]
    tool: Tool


@attrs.frozen(eq=False)
class Toolset:
    """The tools that one request offers.

    `search` is set exactly when `deferred` has tools. A model that cannot defer definitions
    gets neither: its `loaded` ends with the search tool and the tools found so far.
    """

    loaded: tuple[Tool, ...] = ()
    deferred: Mapping[str, Tool] = attrs.Factory(dict)
    search: Search | None = None
    hosted: tuple[ProviderTool, ...] = ()
    cache: dict[object, Any] = attrs.field(factory=dict, init=False, repr=False)


class Deltas(Protocol):
    """Where a model reports output as it arrives."""

    def text(self, text: str, /) -> None: ...

    def reasoning(self, text: str, /) -> None: ...

    def tool_call(self) -> None:
        """A piece of a call's name or arguments came."""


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
    output: OutputSchema | None = None
    deltas: Deltas | None = attrs.field(default=None, repr=False)
    cache: dict[object, Any] = attrs.field(factory=dict, repr=False, eq=False)


class Model(Protocol):
    """What an `Agent` needs of a model. Raise `ProviderError` to be retried or failed over.

    A model may also have `price`, a `Price`.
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
