"""Google's Gemini models."""

import re
from typing import Unpack
from urllib.parse import quote

from agent_otel.providers import vertex
from agent_otel.providers.base import HTTPModel, HTTPOptions
from agent_otel.providers.credentials import Key
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats.gemini import GenerateContent

_KEY_STARTS = ("AIza", "AQ.")
_TOKEN_START = "ya29."


class Gemini(HTTPModel):
    """A Gemini model. A `base_url` that names no API version gets `/v1beta`.

    `project` and `location` reach it on Vertex AI.
    """

    provider = "gcp.gemini"
    format = GenerateContent.name
    key_variables = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
    url_variables = ("GOOGLE_GEMINI_BASE_URL",)
    default_url = "https://generativelanguage.googleapis.com"

    def __init__(
        self,
        model: str,
        *,
        project: str | None = None,
        location: str | None = None,
        **common: Unpack[HTTPOptions],
    ) -> None:
        super().__init__(model, **common)
        if url := vertex.base_url(self._base_url, project, location, "google"):
            self.provider, self._base_url = vertex.PROVIDER, url

    def make_format(self, facts: Facts) -> GenerateContent:
        return GenerateContent(
            model=self.model,
            source=self.source,
            options=self.options,
            facts=facts,
            on_vertex="/publishers/" in self.base_url,
        )

    def path(self, stream: bool) -> str:
        version = "" if re.search(r"[^/]/v\d\w*(/|$)", self.endpoint.url.root) else "/v1beta"
        name = quote(self.model.removeprefix("models/"), safe="")
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"{version}/models/{name}:{method}"

    def key_headers(self, key: Key) -> dict[str, str]:
        in_project = "/projects/" in self.base_url  # Where a token is usual, and a key rare.
        is_key = key.variable is not None or key.value.startswith(_KEY_STARTS)
        if key.value.startswith(_TOKEN_START) or (in_project and not is_key):
            return super().key_headers(key)
        return {"x-goog-api-key": key.value}

    def missing_key(self) -> str | None:
        return vertex.MISSING_TOKEN if "/projects/" in self.base_url else super().missing_key()
