"""The metric instruments. Their attributes hold no id and no user text."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opentelemetry import metrics

from agent_otel.core import hooks
from agent_otel.core.usage import Usage
from agent_otel.telemetry import attributes as names, internals
from agent_otel.telemetry.guards import harmless, once_for_each_provider
from agent_otel.telemetry.spans import version

Labels = dict[str, Any]
BreakerStates = Callable[[], Mapping[tuple[str, str], int]]

_SECONDS = [0.01 * 2**n for n in range(14)]
_RUN_SECONDS = [0.1 * 2**n for n in range(13)] + [900, 1800, 3600, 7200, 14400, 43200, 86400]
_TOKENS = [4.0**n for n in range(14)]
_CALLS = [2.0**n for n in range(8)]
_MOST_TOKENS = 2**32 - 1
_INFERENCE = "gen_ai.client.inference"


def metrics_for(provider: metrics.MeterProvider | None, breakers: BreakerStates) -> Metrics | None:
    """None when no SDK is configured."""
    if provider is None:
        provider = metrics.get_meter_provider()
    return _metrics(hooks.meter_provider(provider) if hooks.meter_provider else provider, breakers)


@once_for_each_provider
def _metrics(provider: metrics.MeterProvider, breakers: BreakerStates) -> Metrics | None:
    meter = _meter(provider)
    return None if meter is None else Metrics(meter, breakers)


def _meter(provider: metrics.MeterProvider) -> metrics.Meter | None:
    if internals.is_placeholder(provider):
        return None
    meter = provider.get_meter(names.SCOPE, version(), names.SCHEMA_URL)
    return None if isinstance(meter, metrics.NoOpMeter) else meter


@harmless
def count_dropped_spans(count: int, reason: str) -> None:
    if counter := _dropped_spans(metrics.get_meter_provider()):
        counter.add(count, {names.ERROR_TYPE: reason})


@once_for_each_provider
def _dropped_spans(provider: metrics.MeterProvider) -> metrics.Counter | None:
    meter = _meter(provider)
    return None if meter is None else meter.create_counter("agent_otel.spans.dropped", "{span}")


def _count(tokens: int | None) -> int:
    """0 for what no model could use. Added to a total, it would stop that total's export."""
    return tokens if tokens and 0 < tokens < _MOST_TOKENS else 0


def _failing(labels: Labels, error_type: str | None) -> Labels:
    return {**labels, names.ERROR_TYPE: error_type} if error_type else labels


class Metrics:
    def __init__(self, meter: metrics.Meter, breakers: BreakerStates) -> None:
        def histogram(name: str, unit: str, buckets: list[float]) -> metrics.Histogram:
            return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=buckets)

        def tokens(name: str) -> metrics.Counter:
            return meter.create_counter(f"{_INFERENCE}.usage.{name}", "{token}")

        self._chat_time = histogram(f"{_INFERENCE}.duration", "s", _SECONDS)
        self._first_chunk = histogram(f"{_INFERENCE}.time_to_first_chunk", "s", _SECONDS)
        self._per_chunk = histogram(f"{_INFERENCE}.time_per_output_chunk", "s", _SECONDS)
        self._call_input = histogram(f"{_INFERENCE}.operation.input_tokens", "{token}", _TOKENS)
        self._call_output = histogram(f"{_INFERENCE}.operation.output_tokens", "{token}", _TOKENS)
        self._input = tokens("input_tokens")
        self._output = tokens("output_tokens")
        self._cache_read = tokens("cache_read.input_tokens")
        self._cache_write = tokens("cache_write.input_tokens")
        self._reasoning = tokens("reasoning.output_tokens")
        self._run_time = histogram("gen_ai.invoke_agent.duration", "s", _RUN_SECONDS)
        self._chats = histogram("gen_ai.invoke_agent.inference_calls", "{inference_call}", _CALLS)
        self._tools = histogram("gen_ai.invoke_agent.tool_calls", "{tool_call}", _CALLS)
        self._tool_time = histogram("gen_ai.execute_tool.duration", "s", _SECONDS)
        self._cost = meter.create_counter("agent_otel.cost", "{USD}")
        self._failovers = meter.create_counter("agent_otel.failovers", "{failover}")
        self._retries = meter.create_counter("agent_otel.retries", "{retry}")
        self._breakers = breakers
        self._models: dict[tuple[str, str], int] = {}
        meter.create_observable_gauge("agent_otel.breaker.state", [self._breaker_states])

    def _breaker_states(self, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for (provider, model), state in {**self._models, **self._breakers()}.items():
            yield metrics.Observation(state, {names.PROVIDER: provider, names.REQUEST_MODEL: model})

    @harmless
    def chat(
        self,
        agent: str,
        model: Labels,
        seconds: float,
        usage: Usage,
        cost: float | None,
        error_type: str | None,
    ) -> None:
        self._models[model[names.PROVIDER], model[names.REQUEST_MODEL]] = 0
        outcome = _failing(model, error_type)
        self._chat_time.record(seconds, outcome)
        self._call_input.record(_count(usage.input_tokens), outcome)
        self._call_output.record(_count(usage.output_tokens), outcome)
        mixed = {**model, names.TOKEN_MODALITY: "unknown"}
        for counter, amount, labels in (
            (self._input, usage.input_tokens, mixed),
            (self._output, usage.output_tokens, mixed),
            (self._cache_read, usage.cache_read_tokens, mixed),
            (self._cache_write, usage.cache_write_tokens, mixed),
            (self._reasoning, usage.reasoning_tokens, model),
        ):
            if count := _count(amount):
                counter.add(count, labels)
        if cost and cost < math.inf:
            self._cost.add(cost, {**model, names.AGENT_NAME: agent})

    @harmless
    def chunks(self, model: Labels, first: float, mean_gap: float | None) -> None:
        self._first_chunk.record(first, model)
        if mean_gap is not None:
            self._per_chunk.record(mean_gap, model)

    @harmless
    def retry(self, model: Labels, error_type: str) -> None:
        self._retries.add(1, _failing(model, error_type))

    @harmless
    def failover(self, agent: str, provider: str, model: str, error_type: str) -> None:
        labels = {names.AGENT_NAME: agent, names.PROVIDER: provider, names.REQUEST_MODEL: model}
        self._failovers.add(1, _failing(labels, error_type))

    @harmless
    def tool(self, agent: str, tool: str, seconds: float, error_type: str | None) -> None:
        labels = {names.AGENT_NAME: agent, names.TOOL_NAME: tool, names.TOOL_TYPE: "function"}
        self._tool_time.record(seconds, _failing(labels, error_type))

    @harmless
    def run(
        self,
        agent: str,
        model: str | None,
        seconds: float,
        chats: int,
        tools: int,
        error_type: str | None,
    ) -> None:
        labels = {names.OPERATION: "invoke_agent", names.AGENT_NAME: agent}
        self._chats.record(chats, labels)
        self._tools.record(tools, labels)
        named = {**labels, names.REQUEST_MODEL: model} if model else labels
        self._run_time.record(seconds, _failing(named, error_type))
