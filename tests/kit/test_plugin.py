"""The pytest plugin, as an installed package's users meet it."""

import re

SUITE = """
import sys
import pytest

def test_nothing_is_imported_until_the_fixture_is_used():
    ours = {name for name in sys.modules if name.startswith(("agent_otel", "opentelemetry"))}
    assert ours == {"agent_otel", "agent_otel.testing", "agent_otel.testing.plugin"}

@pytest.fixture
def app():
    import application
    return application

@pytest.fixture
def inside_a_span(traces, app):
    with app.tracer.start_as_current_span("fixture"):
        yield

@pytest.fixture
def leaking(traces, app):
    app.tracer.start_span("from a fixture")

@pytest.mark.parametrize("again", range(2))
def test_isolated(traces, app, again):
    app.support.run_sync("Go")
    traces.assert_tree("invoke_agent support\\n  step\\n    chat scripted")

@pytest.mark.parametrize("again", range(2))
def test_no_breaker_is_left_open(app, again):
    for _ in range(3):
        app.chain.run_sync("Go")
    assert len(app.down.requests) == again + 1

def test_a_fixture_may_hold_a_span(inside_a_span):
    pass

def test_expected(traces, app):
    traces.allow_open_spans()
    traces.allow_listener_errors()
    app.tracer.start_span("leak")
    app.noisy.run_sync("Go")

def test_wrong(traces, app):
    assert app.support.run_sync("Go").text == "something else"

def test_wrong_trace(traces, app):
    app.tracer.start_span("only once").end()
    traces.one("another")

def test_open_span(traces, app):
    app.tracer.start_span("leak")

def test_listener(traces, app):
    app.noisy.run_sync("Go")

def test_fixture_leaks(leaking):
    pass
"""

APPLICATION = """
from opentelemetry import trace
from agent_otel import Agent
from agent_otel import Failover
from agent_otel import ProviderError
from agent_otel.testing import ScriptedModel

tracer = trace.get_tracer("app")
ok, down = ScriptedModel(lambda _: "ok"), ScriptedModel(lambda _: ProviderError(status=503))
support = Agent(ok, name="support")
noisy = Agent(ok, name="noisy", listeners=[lambda event: 1 / 0])
chain = Agent([down, ok], name="chain", failover=Failover(failure_threshold=1))
"""


def test_a_suite_with_no_configuration(pytester):
    pytester.makepyfile(test_suite=SUITE, application=APPLICATION)
    result = pytester.runpytest_subprocess("-p", "no:asyncio", "-p", "no:hypothesispytest")
    result.assert_outcomes(passed=8, failed=4, errors=1)
    failures = result.stdout.str().partition("short test summary")[0]
    assert len(re.findall(r"only once$", failures, re.MULTILINE)) == 1
    result.stdout.fnmatch_lines(
        [
            "*ERROR at teardown of test_fixture_leaks*",
            "*Spans were left open: *from a fixture*",
            "*_ test_wrong _*",
            "*Captured trace call*",
            "invoke_agent support",
            "  step",
            "    chat scripted",
            "*_ test_open_span _*",
            "*Spans were left open: *leak*",
            "*_ test_listener _*",
            "*ZeroDivisionError*",
            "*A listener raised*",
        ]
    )
