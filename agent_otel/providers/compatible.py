"""Models behind Chat Completions: OpenAI's, other vendors' and your own servers'."""

from typing import Unpack
from urllib.parse import urlsplit

import attrs

from agent_otel.core.errors import ConfigurationError
from agent_otel.providers.base import HTTPModel, HTTPOptions
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats.chat import ChatCompletions
from agent_otel.providers.presets import PRESETS, Preset


def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


_BY_NAME = {**{preset.provider: preset for preset in PRESETS.values()}, **PRESETS}
_BY_ORIGIN = {_origin(preset.url): preset for preset in PRESETS.values()}
_OTHER_SERVER = Preset("openai")


class OpenAICompatible(HTTPModel):
    """A model behind `/chat/completions`: OpenAI's, a preset vendor's, or any at `base_url`.

    `provider` is a preset's name, or else your own value for `gen_ai.provider.name`.
    A key from the environment is never sent to a `base_url` that is not its vendor's.
    """

    format = ChatCompletions.name

    def __init__(
        self, model: str, *, provider: str | None = None, **options: Unpack[HTTPOptions]
    ) -> None:
        super().__init__(model, **options)
        host = _BY_ORIGIN.get(_origin(self._base_url)) if self._base_url else None
        if provider in _BY_NAME:
            preset = _BY_NAME[provider]
        elif self._base_url:
            preset = host or _OTHER_SERVER
            preset = attrs.evolve(preset, provider=provider) if provider else preset
        elif provider:
            raise ConfigurationError(
                f"There is no preset {provider!r}: pass base_url=, or use one of "
                f"{', '.join(PRESETS)}."
            )
        else:
            preset = PRESETS["openai-chat"]
        self._preset = preset
        self.provider = preset.provider
        self.default_url, self.needs_key = preset.url, preset.needs_key
        if not self._base_url or (host and host.url == preset.url):
            self.key_variables = (f"{preset.variables}_API_KEY",)
            self.url_variables = (f"{preset.variables}_BASE_URL",)
        self.list_prices = bool(preset.url or provider)
        if self.provider == "openai":
            self.span_attributes = {"openai.api.type": "chat_completions"}

    def make_format(self, facts: Facts) -> ChatCompletions:
        return ChatCompletions(
            model=self.model,
            source=self.source,
            options=self.options,
            facts=facts,
            preset=self._preset,
        )

    @property
    def base_url(self) -> str:
        url = super().base_url
        root, mark, query = url.partition("?")
        root = root.rstrip("/")
        whole = self._base_url or root.endswith("/v1")
        return url if whole else root + self._preset.url_suffix + mark + query

    def _served_by(self) -> str:
        return self.provider if self._preset.url else "other"

    def path(self, stream: bool) -> str:
        return "/chat/completions"
