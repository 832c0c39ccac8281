"""The pytest plugin. Every pytest run loads it, so it imports nothing more until it is used."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from agent_otel.testing.traces import Traces

__tracebackhide__ = True

_TRACES: pytest.StashKey[Traces] = pytest.StashKey()


@pytest.fixture
def traces(request: pytest.FixtureRequest) -> Iterator[Traces]:
    """The spans, events and metrics of this test's agent runs."""
    from agent_otel.testing.recording import capture

    with capture() as captured:
        request.node.stash[_TRACES] = captured
        yield captured
    del request.node.stash[_TRACES]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    """No test starts with a model that an earlier one left cooling down."""
    if breaker := sys.modules.get("agent_otel.runtime.breaker"):
        breaker.reset()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Check here, not only at teardown, so that the test itself is what fails."""
    earlier = item.stash.get(_TRACES, None)
    held_by_fixtures = tuple(earlier.open_spans) if earlier else ()
    try:
        yield
        if captured := item.stash.get(_TRACES, None):
            captured._verify(ignore=held_by_fixtures)
    except BaseException:
        if captured := item.stash.get(_TRACES, None):
            item.add_report_section("call", "trace", captured.tree() or "(no spans)")
            captured.allow_open_spans()  # One failure is enough.
            captured.allow_listener_errors()
        raise
