"""Describes an exception without its message, which is content."""

import itertools
import string
import traceback
from collections.abc import Iterator

from agent_otel.core import codec
from agent_otel.core.errors import (
    AllModelsFailed,
    BudgetExceeded,
    ContextOverflow,
    ProviderError,
    ToolError,
)
from agent_otel.telemetry import attributes as names

_IN_IDENTIFIERS = f"{string.ascii_letters}{string.digits}_.:/@=+-".encode()
_BARE = ("builtins", "asyncio.exceptions", "agent_otel.core.errors")
_STACK_BYTES = 2000
_MAX_CAUSES = 6


def identifier(value: object) -> str | None:
    """A provider's id or code, unless it is prose, which could quote the user."""
    if not (isinstance(value, str) and value.isascii() and 0 < len(value) <= 128):
        return None
    return None if value.encode().translate(None, _IN_IDENTIFIERS) else value


def class_name(error: BaseException) -> str:
    cls = type(error)
    return cls.__name__ if cls.__module__ in _BARE else f"{cls.__module__}.{cls.__qualname__}"


def error_type(error: BaseException) -> str:
    """The provider's code, else the HTTP error status, else the exception's class."""
    if isinstance(error, ProviderError) and not isinstance(error, AllModelsFailed):
        if code := identifier(error.code):
            return code
        if error.status and error.status >= 300:
            return str(error.status)
    if isinstance(error, ToolError) and (code := identifier(getattr(error, "error_type", None))):
        return code  # An MCP server's.
    return class_name(error)


def facts(error: BaseException) -> codec.Json:
    """What is safe to say of a failure, beyond its type."""
    if isinstance(error, BudgetExceeded):
        return {names.BUDGET_LIMIT: error.limit}
    if not isinstance(error, ProviderError):
        return {}
    known = {
        names.HTTP_STATUS: error.status,
        names.ERROR_CODE: identifier(error.code),
        names.REQUEST_ID: identifier(error.request_id),
        names.CONTEXT_WINDOW: error.window if isinstance(error, ContextOverflow) else None,
    }
    return {name: value for name, value in known.items() if value}


def stack(error: BaseException) -> str:
    """The frames of an exception and the types and frames of its causes, with no source text.

    They share one attribute, and each keeps its innermost frames.
    """
    causes = itertools.islice(_causes(error, {id(error)}), _MAX_CAUSES)
    chain = [("", error), *((f"{how} {class_name(each)[:150]}:\n", each) for how, each in causes)]
    text = b""
    for position, (heading, each) in enumerate(chain):
        frames = _frames(each)
        share = (_STACK_BYTES - len(text)) // (len(chain) - position) - len(heading.encode())
        if len(frames) > share:
            frames = frames[len(frames) - share :].partition(b"\n")[2]
        text += heading.encode() + frames
    return text.decode()


def _causes(error: BaseException, seen: set[int]) -> Iterator[tuple[str, BaseException]]:
    context = None if error.__suppress_context__ else error.__context__
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    related = [("Caused by", error.__cause__), *[("Holding", member) for member in members]]
    for heading, cause in [*related, ("Raised while handling", context)]:
        if cause is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield heading, cause
            yield from _causes(cause, seen)


def _frames(error: BaseException) -> bytes:
    lines = (
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    return codec.clean("".join(lines)).encode()
