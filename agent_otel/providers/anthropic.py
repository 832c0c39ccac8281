"""Claude, through the Messages API: at Anthropic, on Vertex AI or behind a gateway."""

import functools
from typing import Unpack
from urllib.parse import quote

from agent_otel.providers import vertex
from agent_otel.providers.base import HTTPModel, HTTPOptions
from agent_otel.providers.credentials import Key
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats import claude
from agent_otel.providers.formats.messages import Messages

_NO_SAMPLING_SINCE = "2026-10-21"  # The version of the API that has no temperature.


class Anthropic(HTTPModel):
    """A model behind Anthropic's Messages API.

    `version` is the `anthropic-version` header. `tool_search=False` is for servers that cannot
    defer a tool's definition. `project` and `location` reach it on Vertex AI.
    """

    provider = "anthropic"
    format = Messages.name
    key_variables: tuple[str, ...] = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    url_variables = ("ANTHROPIC_BASE_URL",)
    default_url = "https://api.anthropic.com"
    has_tool_search = True

    def __init__(
        self,
        model: str,
        *,
        version: str = "2023-06-01",
        tool_search: bool | None = None,
        project: str | None = None,
        location: str | None = None,
        **common: Unpack[HTTPOptions],
    ) -> None:
        super().__init__(model, **common)
        self.version = self._headers.get("anthropic-version", version)
        if self.version >= _NO_SAMPLING_SINCE:
            self._own_facts.setdefault("temperature", "never")
        if tool_search is not None:
            self._own_facts["tool_search"] = bool(tool_search)
        if url := vertex.base_url(self._base_url, project, location, "anthropic"):
            self.provider, self._base_url = vertex.PROVIDER, url
            self.key_variables = ()  # Anthropic's key must not go to Google.

    def make_format(self, facts: Facts) -> Messages:
        return Messages(
            model=self.model,
            source=self.source,
            options=self.options,
            facts=facts,
            on_vertex=self.provider == vertex.PROVIDER,
            moves_mark=self._at_vendor(),
            has_binding_beta=self._has_binding_beta,
        )

    def path(self, stream: bool) -> str:
        if self.provider == vertex.PROVIDER:
            method = "streamRawPredict" if stream else "rawPredict"
            return f"/models/{quote(self.model, safe='@')}:{method}"
        return "/messages" if self.endpoint.url.root.endswith("/v1") else "/v1/messages"

    def key_headers(self, key: Key) -> dict[str, str]:
        is_token = key.expires or key.variable == "ANTHROPIC_AUTH_TOKEN"
        if is_token or self.provider == vertex.PROVIDER:
            return super().key_headers(key)
        return {"x-api-key": key.value}

    def missing_key(self) -> str | None:
        return vertex.MISSING_TOKEN if self.provider == vertex.PROVIDER else super().missing_key()

    def api_headers(self) -> dict[str, str]:
        beta = {"anthropic-beta": claude.BINDING_BETA} if self._has_binding_beta else {}
        return {"anthropic-version": self.version, **beta}

    @functools.cached_property
    def _has_binding_beta(self) -> bool:
        """Whether that header arrives: the user's own replaces it, and a gateway may lose it."""
        betas = self._headers.get("anthropic-beta")
        arrives = self._at_vendor() if betas is None else claude.BINDING_BETA in betas
        return self.facts.binds_thinking and arrives
