"""A model behind an HTTP API: it joins a wire format, a key and an endpoint."""

from __future__ import annotations

import abc
import asyncio
import functools
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

from agent_otel.core import hooks
from agent_otel.core.errors import ConfigurationError, ProviderError
from agent_otel.core.failures import as_overflow
from agent_otel.core.model import Location, ModelInfo, ModelRequest, Price
from agent_otel.core.results import ModelResponse
from agent_otel.providers.call import Call
from agent_otel.providers.credentials import (
    Key,
    TokenSource,
    find_key,
    fresh_token,
    from_environment,
)
from agent_otel.providers.facts import Facts, look_up, overridden
from agent_otel.providers.formats.base import Format
from agent_otel.providers.http import sender, urls
from agent_otel.providers.http.clients import HTTPClient
from agent_otel.providers.learning import Learner

if TYPE_CHECKING:
    import httpx

_KEY_HEADERS = frozenset({"authorization", "api-key", "x-api-key", "x-goog-api-key"})


class HTTPOptions(TypedDict, total=False):
    """The keywords of `HTTPModel`, for a subclass that adds its own."""

    api_key: str | TokenSource | None
    base_url: str | None
    http_client: HTTPClient | None
    timeout: float
    headers: Mapping[str, str] | None
    options: Mapping[str, Any] | None
    price: Price | None
    family: str | None
    facts: Mapping[str, Any] | None
    propagate_trace: bool


class HTTPModel(abc.ABC):
    """A model behind an HTTP API. It reads the environment at its first request, not before.

    `api_key` may be a function, sync or async, which is called for each request.
    `timeout` is the longest silence, in seconds: the wait for a plain reply, or between two
    chunks of a stream. `options` are extra body fields, merged over ours; None removes one.
    `family` names the model behind a deployment or an ARN, and `facts` overrule the table.
    `propagate_trace` sends `traceparent`, for a model server that reports to your own backend.
    """

    provider: str
    """The value of `gen_ai.provider.name`."""
    format: ClassVar[str]
    """The `name` of its wire format."""
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    default_url: str = ""
    needs_key = True
    span_attributes: Mapping[str, str] = {}
    has_tool_search = False
    """Whether the API can defer tools and search them, for the models that can."""
    list_prices = True

    def __init__(
        self,
        model: str,
        *,
        api_key: str | TokenSource | None = None,
        base_url: str | None = None,
        http_client: HTTPClient | None = None,
        timeout: float = 300.0,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        price: Price | None = None,
        family: str | None = None,
        facts: Mapping[str, Any] | None = None,
        propagate_trace: bool = False,
    ) -> None:
        if not model or not isinstance(model, str):
            raise ConfigurationError(f"{type(self).__name__} needs a model's name.")
        if not (isinstance(timeout, (int, float)) and timeout > 0):
            raise ConfigurationError(f"timeout is a positive number of seconds, not {timeout!r}.")
        if not (http_client is None or callable(http_client) or hasattr(http_client, "aclose")):
            raise ConfigurationError(
                "http_client is an httpx.AsyncClient or a function that makes one, "
                f"not a {type(http_client).__name__}."
            )
        if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
            raise ConfigurationError(
                f"api_key is a string or a function that gives one, not a {type(api_key).__name__}."
            )
        for name, value in (("headers", headers), ("options", options), ("facts", facts)):
            if not (value is None or isinstance(value, Mapping)):
                raise ConfigurationError(f"{name} is a dict, not a {type(value).__name__}.")
        if not (family is None or isinstance(family, str)):
            raise ConfigurationError(f"family is a model's name, not a {type(family).__name__}.")
        if not (price is None or isinstance(price, Price)):
            raise ConfigurationError(f"price is a Price, not a {type(price).__name__}.")
        if base_url is not None:
            base_url = str(base_url).strip()
            urls.parse(base_url)
        self.model = model
        self.http_client = http_client
        self.timeout = timeout
        self.options = dict(options or {})
        self.price = price
        self.propagate_trace = propagate_trace
        self._family = family or model
        self._own_facts = dict(facts or {})
        if facts:
            overridden(Facts(), facts)  # To refuse a wrong one now.
        self._api_key = api_key
        self._base_url = base_url
        self._headers = sender.checked_headers(headers) if headers else {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    # What a provider's class supplies.

    @abc.abstractmethod
    def make_format(self, facts: Facts) -> Format: ...

    @abc.abstractmethod
    def path(self, stream: bool) -> str:
        """What follows the base URL."""

    def key_headers(self, key: Key) -> dict[str, str]:
        return {"authorization": f"Bearer {key.value}"}

    def missing_key(self) -> str | None:
        """What to do about having no key, or None if the model can go without one."""
        if not (self.needs_key and self.key_variables):
            return None
        return (
            f"set {self.key_variables[0]} or pass api_key=. "
            'For a server of your own that takes none, pass api_key="".'
        )

    def api_headers(self) -> dict[str, str]:
        """The headers that the API wants beside the key."""
        return {}

    def authorizer(self) -> Callable[[httpx.Request], Awaitable[None]] | None:
        """What gives each request credentials of its own, if they change."""
        return (
            functools.partial(self._add_token, self._api_key) if callable(self._api_key) else None
        )

    # What the runtime reads.

    @property
    def facts(self) -> Facts:
        """What is known of this model, with what its refusals have taught."""
        return self._learner.facts

    @property
    def defers_tools(self) -> bool:
        return self.has_tool_search and self.facts.tool_search

    @property
    def supports_tool_search(self) -> bool:
        return self.defers_tools

    @property
    def no_search_reason(self) -> str:
        return "it has no hosted tool search"

    @functools.cached_property
    def info(self) -> ModelInfo:
        return ModelInfo(
            price=self.price,
            list_prices=self.list_prices,
            context_window=self.facts.context_window,
            locate=lambda: self._location,
            format=self.format,
            defers_tools=self.defers_tools,
            no_search_reason=self.no_search_reason,
            options=self.options,
            span_attributes=self.span_attributes,
        )

    async def complete(self, request: ModelRequest) -> ModelResponse:
        endpoint = self.endpoint
        call = Call(self._learner.format_for(request), request, self.timeout)
        if hooks.before_request is not None:
            hooks.before_request(self)
        path, stream = self._paths[call.choices.stream], None
        try:
            if call.choices.stream:
                stream = call.open_stream()
            return call.checked(await endpoint.send(path, call.body, call.wire.read, stream))
        except asyncio.CancelledError:
            call.cancelled()
            raise
        except ProviderError as error:
            error.provider, error.model = self.provider, self.model
            if overflow := as_overflow(error):
                raise overflow from None
            error.adapted = self._learner.learn(error, call, self.timeout)
            if error.adapted == "tool_search":
                vars(self).pop("info", None)  # It is cached, and said that tools can be deferred.
            raise

    @functools.cached_property
    def _learner(self) -> Learner:
        facts = look_up(self._family, self.format, self._served_by())
        facts = overridden(facts, self._own_facts) if self._own_facts else facts
        return Learner(facts, self.make_format)

    def _served_by(self) -> str:
        """The `provider` of the rows of facts.toml that apply."""
        return self.provider

    # Where requests go.

    @property
    def base_url(self) -> str:
        url = self._base_url or from_environment(self.url_variables) or self.default_url
        return url.strip() if "?" in url else url.strip().rstrip("/")

    @functools.cached_property
    def endpoint(self) -> sender.Endpoint:
        route = sender.Route(
            url=urls.parse(self.base_url, " or ".join(("base_url", *self.url_variables))),
            headers={**self._fixed_key_headers(), **self.api_headers(), **self._headers},
            http_client=self.http_client,
            timeout=self.timeout,
            propagate_trace=self.propagate_trace,
            authorize=self.authorizer(),
        )
        return sender.Endpoint(route)

    @functools.cached_property
    def _paths(self) -> dict[bool, str]:
        return {stream: self.path(stream) for stream in (False, True)}

    @functools.cached_property
    def source(self) -> str:
        """Names the endpoint, key and model, to which signed and encrypted items are bound."""
        key = find_key(self._api_key, self.key_variables)
        identity = f"{self.base_url} {key and key.value} {self.model}".encode(errors="replace")
        return f"{self.format}:{hashlib.sha256(identity).hexdigest()[:16]}"

    @functools.cached_property
    def _location(self) -> Location:
        endpoint = self.endpoint  # First, so that no `source` is kept while the key is missing.
        return Location(self.source, endpoint.address, endpoint.port)

    # Credentials.

    def _fixed_key_headers(self) -> dict[str, str]:
        key = find_key(self._api_key, self.key_variables)
        if key and key.value:
            return self.key_headers(key)
        if (advice := self.missing_key()) and not self._authorized_otherwise():
            raise ConfigurationError(f"{self.provider}:{self.model} has no API key: {advice}")
        return {}

    def _authorized_otherwise(self) -> bool:
        if callable(self._api_key) or not _KEY_HEADERS.isdisjoint(self._headers):
            return True
        if self._api_key == "" and not self._at_vendor():
            return True
        return self._client_authorizes

    @functools.cached_property
    def _client_authorizes(self) -> bool:
        client = self.http_client() if callable(self.http_client) else self.http_client
        return client is not None and bool(
            client.auth
            or client.event_hooks["request"]
            or _KEY_HEADERS.intersection(client.headers)
        )

    def _at_vendor(self) -> bool:
        return self.base_url == self.default_url

    async def _add_token(self, source: TokenSource, request: httpx.Request) -> None:
        headers = sender.checked_headers(
            self.key_headers(Key(await fresh_token(source), expires=True))
        )
        request.headers.update(headers | self._headers)
