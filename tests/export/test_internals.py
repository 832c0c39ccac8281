"""Other people's providers, and the private parts of libraries that are relied on."""

import multiprocessing

import pytest
from opentelemetry import metrics, trace
from opentelemetry.instrumentation.utils import is_http_instrumentation_enabled
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from agent_otel import Agent
from agent_otel.telemetry import internals
from agent_otel.testing import ScriptedModel, capture


def test_the_apis_stand_in_is_told_from_a_provider_that_was_set():
    assert internals.is_placeholder(metrics.get_meter_provider())
    assert not internals.is_placeholder(metrics.NoOpMeterProvider())


def test_instrumented_clients_leave_our_threads_alone():
    seen = []

    def look():
        seen.append(is_http_instrumentation_enabled())

    internals.start_untraced_thread("test", look).join()
    assert seen == [False]


def test_a_new_process_has_a_copy_of_this_ones_config(monkeypatch):
    monkeypatch.setitem(internals.process_config(), "test", "handed down")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        source = "__import__('multiprocessing').current_process()._config['test']"
        assert pool.apply(eval, [source]) == "handed down"


def test_a_provider_made_while_the_sdk_is_off_can_be_turned_on(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    tracers = internals.enabled(TracerProvider(shutdown_on_exit=False))
    meters = internals.enabled(MeterProvider(shutdown_on_exit=False))
    assert tracers.get_tracer("t").start_span("s").is_recording()
    assert not isinstance(meters.get_meter("m"), metrics.NoOpMeter)


def test_the_tap_sees_a_tracer_that_cannot_be_copied():
    """OpenInference calls the SDK's method on a proxy of its own."""

    class Proxy:
        def __init__(self, tracer):
            self.tracer = tracer

        def __getattr__(self, name):
            return getattr(self.tracer, name)

        def __copy__(self):
            raise NotImplementedError

    proxy = Proxy(TracerProvider(shutdown_on_exit=False).get_tracer("app"))
    with capture() as traces:
        type(proxy.tracer).start_span(proxy, "proxied").end()
    assert traces.tree() == "proxied"


def test_providers_that_are_unhashable_and_equal_each_get_their_own_runs():
    class Tracers(TracerProvider):
        def __eq__(self, other):
            return True

    class Meters(MeterProvider):
        def __eq__(self, other):
            return True

    for _ in range(2):
        reader = InMemoryMetricReader()
        result = Agent(
            ScriptedModel(["hi"]),
            name="a",
            tracer_provider=Tracers(shutdown_on_exit=False),
            meter_provider=Meters([reader], shutdown_on_exit=False),
        ).run_sync("go")
        assert result.trace_id
        assert reader.get_metrics_data()


@pytest.mark.parametrize(
    "broken",
    [
        *("get_tracer", "start_span", "is_recording", "set_attributes", "end", "get_span_context"),
        *("get_meter", "create_counter", "record", "add"),
    ],
)
def test_a_provider_that_raises_anywhere_fails_no_run(broken, caplog):
    class Everything(trace.NonRecordingSpan):
        """A provider, and all that it makes."""

        def __getattribute__(self, name):
            if name == broken:
                return lambda *_, **__: 1 / 0
            if name == "get_span_context":
                return lambda: trace.SpanContext(1, 1, is_remote=False)
            if name.startswith("__"):
                return super().__getattribute__(name)
            return lambda *_, **__: self

    provider = Everything(trace.INVALID_SPAN_CONTEXT)
    agent = Agent(
        ScriptedModel(["hi"]), name="a", tracer_provider=provider, meter_provider=provider
    )
    assert agent.run_sync("go").text == "hi"
    assert "ZeroDivisionError" in caplog.text
