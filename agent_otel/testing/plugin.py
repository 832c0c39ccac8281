"""The pytest plugin. Every pytest run loads it, so it imports nothing more until it is used."""

from __future__ import annotations

import re
import sys
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from agent_otel.testing.traces import Traces

__tracebackhide__ = True

_TRACES: pytest.StashKey[Traces] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("agent_otel").addoption(
        "--save-traces", metavar="DIR", help="write each test's spans to a file in DIR"
    )


@pytest.fixture
def traces(request: pytest.FixtureRequest) -> Iterator[Traces]:
    """The spans, events and metrics of this test's agent runs."""
    from agent_otel.testing.recording import capture

    with capture() as captured:
        request.node.stash[_TRACES] = captured
        yield captured
    del request.node.stash[_TRACES]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Save the spans of a test and its fixtures, whether or not it passes."""
    if not item.config.getoption("save_traces"):
        return (yield)
    from agent_otel.telemetry.trace_files import to_otlp_json
    from agent_otel.testing.recording import capture

    with capture() as captured:
        captured.allow_open_spans()  # Saving makes no test fail.
        captured.allow_listener_errors()
        outcome = yield
    path = _folder(item.config) / _file_name(item.nodeid)
    if captured.spans:
        path.write_bytes(to_otlp_json(captured.spans))
    else:
        path.unlink(missing_ok=True)  # An earlier session's.
    return outcome


def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.getoption("save_traces"):
        try:
            _folder(session.config).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise pytest.UsageError(f"--save-traces takes a folder: {error}") from None


def _folder(config: pytest.Config) -> Path:
    return config.invocation_params.dir / Path(config.getoption("save_traces")).expanduser()


def _file_name(test: str) -> str:
    """The checksum keeps apart tests whose ids differ only in what a file's name cannot hold."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", test)[-150:].strip("-")
    return f"{readable}-{zlib.crc32(test.encode(errors='replace')):08x}.json"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    """No test starts with a model that an earlier one left cooling down."""
    if breaker := sys.modules.get("agent_otel.runtime.breaker"):
        breaker.reset()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Check here, not only at teardown, so that the test itself is what fails."""
    earlier = item.stash.get(_TRACES, None)
    held_by_fixtures = tuple(earlier.open_spans) if earlier else ()
    try:
        yield
        if captured := item.stash.get(_TRACES, None):
            captured._verify(ignore=held_by_fixtures)
    except BaseException as error:
        if captured := item.stash.get(_TRACES, None):
            item.add_report_section("call", "trace", captured._report_on(error))
            captured.allow_open_spans()  # One failure is enough.
            captured.allow_listener_errors()
        raise
