"""What OpenAI's two APIs, Responses and Chat Completions, have in common."""

from collections.abc import Sequence
from typing import Any

from agent_otel.core.codec import Json
from agent_otel.testing.fakes import wire
from agent_otel.testing.fakes.wire import Refusal, require

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class OpenAIExchange(wire.Exchange):
    def reasons(self, effort: str | None) -> bool:
        return self.traits.reasons if effort is None else effort != "none"

    def check_settings(self) -> None:
        temperature = self.body.get("temperature") or 0
        if not 0 <= temperature <= 2:
            side, limit, expected = (
                ("below", "min", ">= 0") if temperature < 0 else ("above", "max", "<= 2")
            )
            raise Refusal(
                f"Invalid 'temperature': decimal {side} {limit}imum value. Expected a value "
                f"{expected}, but got {temperature} instead.",
                code=f"decimal_{side}_{limit}_value",
                param="temperature",
            )
        key = self.body.get("prompt_cache_key") or ""
        require(
            len(key) <= 64,
            "Invalid 'prompt_cache_key': string too long. Expected a string with maximum length "
            f"64, but got a string with length {len(key)} instead.",
            code="string_above_max_length",
            param="prompt_cache_key",
        )
        require(
            "cache_control" not in self.body,
            "Unknown parameter: 'cache_control'.",
            code="unknown_parameter",
            param="cache_control",
        )

    def images(self, value: Any) -> list[str]:
        urls = (item.get("image_url") for item in wire.walk(value))
        found = (url.get("url") if isinstance(url, dict) else url for url in urls)
        return [url for url in found if isinstance(url, str) and url.startswith("data:")]

    def check_images(self, value: Any) -> None:
        require(
            all(media_type(url) in _IMAGES for url in self.images(value)),
            "You uploaded an unsupported image. Please make sure your image has of one the "
            "following formats: ['png', 'jpeg', 'gif', 'webp'].",
            code="invalid_image_format",
        )

    @property
    def stores_whole_prompt(self) -> bool:
        """Newer models do, unless they are told to keep to the request's own marks."""
        explicit = self.body.get("prompt_cache_options", {}).get("mode") == "explicit"
        return self.traits.cache == "breakpoints" and not explicit

    def error(self, refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        if refusal.status == 429:
            kind = refusal.code if refusal.code == "insufficient_quota" else "rate_limit_error"
        fields = {"type": kind, "param": refusal.param, "code": refusal.code}
        return {"error": {"message": refusal.message, **fields}}


def media_type(data_url: str) -> str:
    return data_url[:200].removeprefix("data:").partition(";")[0]


def supported(values: Sequence[str]) -> str:
    *first, last = map(repr, values)
    return f"Supported values are: {', '.join([*first, f'and {last}']) if first else last}."


def cache_details(counts: wire.Counts) -> Json:
    return {
        "cached_tokens": counts.cache_read_tokens,
        "cache_write_tokens": counts.cache_write_tokens,
    }
