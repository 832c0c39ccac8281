"""All that we need of the `mcp` package and that it does not promise. Tests fail if it changes.

- Its dispatcher opens a span of its own for each request, with the server's error text on it,
  unless the private option `_span` gives it one.
- It and its HTTP client log messages, headers and URLs, and have no setting against that.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

import attrs

THREAD = "agent_otel-mcp"

_LOGGERS = """client mcp.client.stdio mcp.client.streamable_http mcp.shared.jsonrpc_dispatcher
    httpx2 httpcore2.http11 httpcore2.http2"""


@attrs.define
class _NoSpan:
    start_attempt: Callable[[object], None]
    response: Any = None


def without_span(options: Mapping[str, Any] | None, on_send: Callable[[object], None]) -> Any:
    """A request's options, such that it gets no span. `on_send` is told the request's id."""
    return {**(options or {}), "_span": _NoSpan(on_send)}


def keep_content_out_of_logs() -> None:
    """Filter what those packages log from our threads. Others' use of them is untouched."""
    for name in _LOGGERS.split():
        logging.getLogger(name).addFilter(_without_content)  # A logger keeps a filter only once.


def _without_content(record: logging.LogRecord) -> bool:
    """Tracebacks and records below WARNING quote messages, headers and URLs, which hold keys."""
    if threading.current_thread().name != THREAD:
        return True
    record.exc_info = None
    return record.levelno >= logging.WARNING
