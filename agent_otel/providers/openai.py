"""OpenAI's models through the Responses API, at OpenAI and on Azure."""

import re
from typing import Unpack
from urllib.parse import urlsplit

from agent_otel.core.errors import ConfigurationError
from agent_otel.providers.base import HTTPModel, HTTPOptions
from agent_otel.providers.credentials import Key
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats.responses import Responses


class _Responses(HTTPModel):
    format = Responses.name
    has_tool_search = True

    def __init__(
        self, model: str, *, tool_search: bool | None = None, **common: Unpack[HTTPOptions]
    ) -> None:
        super().__init__(model, **common)
        if self.options.get("background"):
            raise ConfigurationError(
                'options={"background": True} is not supported: it starts a job that nothing '
                "here would collect. Leave it out, since a long reply is streamed."
            )
        if tool_search is not None:
            self._own_facts["tool_search"] = bool(tool_search)

    @property
    def supports_tool_search(self) -> bool:
        return self.defers_tools and self.options.get("store") is not False

    @property
    def no_search_reason(self) -> str:
        if self.defers_tools:
            return 'hosted search is not available with options={"store": False}'
        return "it has no hosted tool search, which needs gpt-5.4 or later and tool_search left on"

    def make_format(self, facts: Facts) -> Responses:
        return Responses(model=self.model, source=self.source, options=self.options, facts=facts)

    def path(self, stream: bool) -> str:
        return "/responses"


class OpenAI(_Responses):
    """A model behind OpenAI's Responses API.

    `tool_search` says whether it can defer a tool's definition, where its name misleads.
    """

    provider = "openai"
    key_variables = ("OPENAI_API_KEY",)
    url_variables = ("OPENAI_BASE_URL",)
    default_url = "https://api.openai.com/v1"
    span_attributes = {"openai.api.type": "responses"}  # noqa: RUF012


class AzureOpenAI(_Responses):
    """An Azure OpenAI deployment. `base_url` is the resource's endpoint.

    `tool_search=True` is for a deployment of gpt-5.4 or later, which can defer and search tools.
    """

    provider = "azure.ai.openai"
    key_variables = ("AZURE_OPENAI_API_KEY",)
    url_variables = ("AZURE_OPENAI_ENDPOINT",)

    @property
    def no_search_reason(self) -> str:
        if self.defers_tools:
            return super().no_search_reason
        return (
            "hosted tool search is off for this deployment. If it serves gpt-5.4 or later, pass "
            "AzureOpenAI(..., tool_search=True)"
        )

    @property
    def base_url(self) -> str:
        endpoint = super().base_url
        if not endpoint:
            raise ConfigurationError(
                f"{self.provider}:{self.model} has no endpoint: set AZURE_OPENAI_ENDPOINT or pass "
                "base_url=, such as https://my-resource.openai.azure.com."
            )
        # The portal shows the endpoint bare, with /openai/v1, or as a deployment's whole URL.
        url = urlsplit(endpoint)
        path = re.sub(r"/openai(/(v1|deployments|responses)(/.*)?)?$", "", url.path.rstrip("/"))
        path = path if path.endswith("/v1") else f"{path}/openai/v1"
        query = "&".join(p for p in url.query.split("&") if not p.startswith("api-version="))
        return url._replace(path=path, query=query).geturl()

    def key_headers(self, key: Key) -> dict[str, str]:
        return super().key_headers(key) if key.expires else {"api-key": key.value}

    def _at_vendor(self) -> bool:
        return (urlsplit(self.base_url).hostname or "").endswith(".azure.com")
