"""Models on Amazon Bedrock, through its Converse API."""

from __future__ import annotations

import functools
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Unpack
from urllib.parse import quote

from agent_otel.core.errors import ConfigurationError
from agent_otel.providers import aws
from agent_otel.providers.base import HTTPModel, HTTPOptions
from agent_otel.providers.credentials import from_environment
from agent_otel.providers.facts import Facts
from agent_otel.providers.formats.converse import Converse

if TYPE_CHECKING:
    import httpx


class Bedrock(HTTPModel):
    """A model on Bedrock, with a bearer key or else AWS credentials (the `botocore` extra).

    `region` defaults to the base URL's, `AWS_REGION`, `AWS_DEFAULT_REGION`, then the AWS profile's.
    """

    provider = "aws.bedrock"
    format = Converse.name
    needs_key = False  # Without one, requests are signed.
    key_variables = ("AWS_BEARER_TOKEN_BEDROCK",)
    url_variables = ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL")

    def __init__(
        self, model: str, *, region: str | None = None, **common: Unpack[HTTPOptions]
    ) -> None:
        super().__init__(model, **common)
        self._region = region

    def make_format(self, facts: Facts) -> Converse:
        return Converse(model=self.model, source=self.source, options=self.options, facts=facts)

    @functools.cached_property
    def _profile(self) -> aws.Profile:
        return aws.profile()

    @functools.cached_property
    def region(self) -> str:
        url = re.search(r"bedrock-runtime[\w-]*\.([\w-]+)\.(vpce\.)?amazonaws", super().base_url)
        region = self._region or (url and url[1])
        region = region or from_environment(("AWS_REGION", "AWS_DEFAULT_REGION"))
        region = region or self._profile.region
        if not region or not re.fullmatch(r"[a-z0-9-]+", region):
            raise ConfigurationError(
                f"Bedrock needs a region such as us-east-1, and has {region!r}: "
                "set AWS_REGION or pass region=."
            )
        return region

    @property
    def base_url(self) -> str:
        return super().base_url or f"https://bedrock-runtime.{self.region}.amazonaws.com"

    def path(self, stream: bool) -> str:
        return f"/model/{quote(self.model, safe='')}/converse{'-stream' if stream else ''}"

    def authorizer(self) -> Callable[[httpx.Request], Awaitable[None]]:
        return super().authorizer() or self._sign

    async def _sign(self, request: httpx.Request) -> None:
        if "authorization" not in request.headers:
            await self._profile.sign(request, self.region)
