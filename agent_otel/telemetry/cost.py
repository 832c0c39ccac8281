"""What a model call cost, in US dollars.

genai-prices finds a model's rates. The sum is done here: its own takes a hundred times as long,
and cannot be cached, since token counts never repeat. A test compares the two for every model.
"""

import functools
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from agent_otel.telemetry.guards import harmless, report

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot

    from agent_otel.core.model import Price
    from agent_otel.core.usage import Usage

# From `gen_ai.provider.name` to the id in genai-prices. No other provider makes it load.
PROVIDER_IDS = {
    "anthropic": "anthropic",
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "cerebras": "cerebras",
    "cohere": "cohere",
    "deepseek": "deepseek",
    "fireworks": "fireworks",
    "gcp.gemini": "google",
    "gcp.gen_ai": "google",
    "gcp.vertex_ai": "google",
    "groq": "groq",
    "mistral": "mistral",
    "mistral_ai": "mistral",
    "moonshot_ai": "moonshotai",
    "openai": "openai",
    "openrouter": "openrouter",
    "perplexity": "perplexity",
    "together": "together",
    "x_ai": "x-ai",
}


class _Rates(NamedTuple):
    """Dollars for a million tokens, for calls with more than `above` input tokens."""

    input: float
    output: float
    cache_read: float | None
    cache_write: float | None
    reasoning: float | None = None
    thousand_requests: float | None = None
    above: int = -1


def cost_of(
    provider: str,
    model: str,
    usage: Usage,
    own: Price | None,
    response_model: str | None = None,
    service_tier: str | None = None,
) -> float | None:
    """The cost of one call, or None when its price or its usage is unknown."""
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    if own is not None:
        return _total(_Rates(own.input, own.output, own.cache_read, own.cache_write), usage)
    if provider in PROVIDER_IDS:
        for rates in _tiers(provider, model, response_model, service_tier, time.time() // 60):
            if usage.input_tokens > rates.above:
                return _total(rates, usage)
    return None


def has_price(provider: str, model: str, own: Price | None) -> bool:
    if own is not None:
        return True
    return provider in PROVIDER_IDS and bool(_tiers(provider, model, None, None, time.time() // 60))


def must_load(provider: str, own: Price | None) -> bool:
    """Whether pricing this model would first load the list, which is too slow for an event loop."""
    return own is None and provider in PROVIDER_IDS and not _snapshot.cache_info().currsize


def load() -> None:
    """Load the price list. Async code calls this in a thread."""
    _snapshot()


def _total(rates: _Rates, usage: Usage) -> float:
    plain_input, plain_output = usage.input_tokens or 0, usage.output_tokens or 0
    total = (rates.thousand_requests or 0.0) * 1000
    if usage.cache_read_tokens and rates.cache_read is not None:
        total += usage.cache_read_tokens * rates.cache_read
        plain_input -= usage.cache_read_tokens
    if usage.cache_write_tokens and rates.cache_write is not None:
        total += usage.cache_write_tokens * rates.cache_write
        plain_input -= usage.cache_write_tokens
    if usage.reasoning_tokens and rates.reasoning is not None:
        total += usage.reasoning_tokens * rates.reasoning
        plain_output -= usage.reasoning_tokens
    return (total + max(plain_input, 0) * rates.input + max(plain_output, 0) * rates.output) / 1e6


@functools.lru_cache(maxsize=512)
def _tiers(
    provider: str, model: str, response_model: str | None, service_tier: str | None, minute: float
) -> tuple[_Rates, ...]:
    """A model's rates, longest prompts first. They change with the date and the time of day."""
    # The name in the response comes first: the request's may be an alias or a deployment.
    names = filter(None, (response_model, model))
    try:
        snapshot = _snapshot()
        return _look_up(snapshot, provider, names, service_tier, minute) if snapshot else ()
    except Exception as error:  # Users upgrade the list by itself, and it must not fail a run.
        report(error)
        return ()


def _look_up(
    snapshot: DataSnapshot,
    provider: str,
    names: Iterable[str],
    service_tier: str | None,
    minute: float,
) -> tuple[_Rates, ...]:
    seller = snapshot.find_provider(None, PROVIDER_IDS[provider], None)
    found = (seller.find_model(name, all_providers=snapshot.providers) for name in names)
    info = next(filter(None, found), None)
    if info is None:
        return ()
    # A reseller that borrows the maker's list prices does not share its service tiers.
    # Anthropic's fast mode comes as a tier too, and is listed as a speed.
    context = None
    if service_tier and info in seller.models:
        context = {"service_tier": service_tier, "speed": service_tier}
    price = info.get_prices(datetime.fromtimestamp(minute * 60, UTC), context)
    if price.input_mtok is None:
        return ()
    rates = (
        price.input_mtok,
        price.output_mtok or 0,
        price.cache_read_mtok,
        price.cache_write_mtok,
        price.output_reasoning_mtok,
        price.requests_kcount,
    )
    starts = {-1} | {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
    return tuple(
        _Rates._make([*(_rate_above(rate, start) for rate in rates), start])
        for start in sorted(starts, reverse=True)
    )


def _rate_above(rate: Any, start: int) -> float | None:
    if hasattr(rate, "tiers"):
        rate = next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base)
    return None if rate is None else float(rate)


@functools.cache
@harmless
def _snapshot() -> DataSnapshot | None:
    try:
        from genai_prices.data_snapshot import get_snapshot
    except ImportError:
        return None
    return get_snapshot()
