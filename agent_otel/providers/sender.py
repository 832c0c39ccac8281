"""The one place that sends a request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs
import httpx

from agent_otel import codec
from agent_otel.errors import ProviderError
from agent_otel.providers.failures import error_from
from agent_otel.results import ModelResponse, Raw

if TYPE_CHECKING:
    from agent_otel.providers.base import HTTPModel, StreamDecoder


class Endpoint:
    def __init__(self, model: HTTPModel, headers: Mapping[str, str]) -> None:
        self._model = model
        self._headers = {"content-type": "application/json", **headers}
        url = httpx.URL(model.base_url)
        self.address = url.host
        self.port = url.port or (443 if url.scheme == "https" else 80)

    async def send(self, body: bytes, decoder: StreamDecoder | None) -> ModelResponse:
        model = self._model
        client = model.http_client or httpx.AsyncClient()
        client = client() if callable(client) else client
        url = model.base_url + model.path(decoder is not None)
        request = httpx.Request("POST", url, headers=self._headers, content=body)
        await model.sign(request)
        response = await client.send(request, stream=True)
        try:
            if response.status_code != 200:
                raise error_from(codec.decode(await response.aread()))
            if decoder is None:
                reply = model.decode(codec.decode(await response.aread()))
            else:
                async for chunk in response.aiter_bytes():
                    decoder.feed(chunk)
                reply = decoder.close()
            return attrs.evolve(reply, raw=Raw(200, response.headers))
        except ProviderError as error:
            error.status = response.status_code
            raise
        finally:
            await response.aclose()
