"""`MCPServer`: opens a connection, and makes a `Tool` of each tool that the server lists."""

from __future__ import annotations

import asyncio
import contextvars
import importlib.util
import inspect
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

import attrs

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import SEARCH_TOOL, legal_name
from agent_otel.tools import callables
from agent_otel.tools.arguments import from_schema
from agent_otel.tools.callables import Injected
from agent_otel.tools.mcp.content import content_of
from agent_otel.tools.mcp.errors import MCPServerError
from agent_otel.tools.mcp.targets import Http, Stdio
from agent_otel.tools.tool import Tool

if TYPE_CHECKING:
    from mcp import types
    from opentelemetry.metrics import MeterProvider

    from agent_otel.tools.mcp.connection import Connection, Listing


@attrs.frozen(eq=False)
class MCPTool(Tool):
    """A server's tool. `annotations` has its hints under the protocol's names."""

    annotations: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)


class MCPServer:
    """A connection, open inside `with` or `async with`, whose `tools` serve any loop or thread.

    `prefix` goes before each tool's name. `timeout` is the seconds to wait for any one answer.
    """

    def __init__(
        self, target: Stdio | Http, prefix: str, timeout: float, meters: MeterProvider | None
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise ConfigurationError("To use MCPServer, install agent-otel's `mcp` extra.")
        if not (isinstance(timeout, (int, float)) and 0 < timeout < math.inf):
            raise ConfigurationError("timeout must be a positive number of seconds.")
        if prefix and (legal_name(prefix) != prefix or len(prefix) > 32):
            raise ConfigurationError("prefix takes up to 32 ASCII letters, digits, '_' and '-'.")
        self._target, self._prefix, self._timeout, self._meters = target, prefix, timeout, meters
        self._connection: Connection | None = None
        self._tools: tuple[MCPTool, ...] | None = None
        self._instructions: str | None = None

    @classmethod
    def stdio(
        cls,
        command: str | os.PathLike[str],
        *args: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        prefix: str = "",
        timeout: float = 300,
        meter_provider: MeterProvider | None = None,
    ) -> Self:
        """A process to start, with no shell. It gets `env` and basics such as PATH, no more."""
        if not all(isinstance(word, (str, os.PathLike)) for word in (command, *args)):
            raise ConfigurationError("Give each word apart: MCPServer.stdio('python', 'app.py').")
        if not all(isinstance(text, str) for pair in (env or {}).items() for text in pair):
            raise ConfigurationError("env maps strings to strings: is a variable unset?")
        words = [os.fspath(word) for word in args]
        folder = None if cwd is None else os.fspath(cwd)
        target = Stdio(os.fspath(command), words, dict(env or {}), folder)
        return cls(target, prefix, timeout, meter_provider)

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | Callable[[Any], Any] | None = None,
        prefix: str = "",
        timeout: float = 300,
        meter_provider: MeterProvider | None = None,
    ) -> Self:
        """A server that speaks streamable HTTP.

        `headers` may be a function, sync or async, which is asked before each call. It gets the
        `RunContext`, or None while the connection opens.
        """
        try:
            parts = urlsplit(url)
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
        except ValueError, KeyError:
            raise ConfigurationError("An MCP server's URL is like https://host/mcp.") from None
        given = headers if callable(headers) else _checked(headers or {})
        return cls(Http(url, given, parts.hostname, port), prefix, timeout, meter_provider)

    def __repr__(self) -> str:
        # Arguments, paths and queries often hold keys.
        target = self._target
        name = f"{target.host}:{target.port}" if isinstance(target, Http) else target.command
        return f"MCPServer({name.partition(' ')[0]!r})"

    @property
    def tools(self) -> tuple[MCPTool, ...]:
        """What the server listed when the connection opened."""
        return self._listed()

    @property
    def instructions(self) -> str | None:
        """What the server says about using its tools. No model sees it unless you pass it on."""
        self._listed()
        return self._instructions

    def _listed(self) -> tuple[MCPTool, ...]:
        if self._tools is None:
            raise ConfigurationError(f"{self} has no tools until a `with` block opens it.")
        return self._tools

    def __enter__(self) -> Self:
        with ThreadPoolExecutor(1) as pool:  # This thread may be running a loop already.
            asking = pool.submit(contextvars.copy_context().run, asyncio.run, self._headers(None))
        connection = self._start(asking.result())
        try:
            self._adopt(connection.listed.result())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
            connection.join()

    async def __aenter__(self) -> Self:
        # The SDK is slow to import, which would block the event loop.
        await asyncio.to_thread(importlib.import_module, "agent_otel.tools.mcp.connection")
        connection = self._start(await self._headers(None))
        try:
            self._adopt(await asyncio.wrap_future(connection.listed))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
            await asyncio.to_thread(connection.join)

    def _start(self, headers: Mapping[str, str]) -> Connection:
        from agent_otel.tools.mcp.connection import Connection

        if self._connection:
            raise ConfigurationError(f"{self} is open already: share it, or make another.")
        self._connection = Connection(
            self._target, headers, repr(self), self._timeout, self._meters
        )
        return self._connection

    async def _headers(self, run: Injected | None) -> Mapping[str, str]:
        given = self._target.headers if isinstance(self._target, Http) else {}
        if not callable(given):
            return given
        try:
            # A sync function may well fetch a token, so it gets a thread.
            made = given(run) if callables.is_async(given) else await asyncio.to_thread(given, run)
            return _checked(await made if inspect.isawaitable(made) else made)
        except AttributeError as error:
            if run is None and error.obj is None and error.name is not None:
                return {}  # It read an attribute of the run, so it has no headers outside one.
            raise

    def _adopt(self, listing: Listing) -> None:
        by_name = {remote.name: remote for remote in listing.tools}
        names = _legal_names(list(by_name), self._prefix)
        self._tools = tuple(self._tool(names[remote.name], remote) for remote in by_name.values())
        self._instructions = listing.instructions

    def _tool(self, name: str, remote: types.Tool) -> MCPTool:
        # The RunContext's parameter has a name that no server's schema will have.
        async def call(*, agent_otel_run: Injected | None = None, **arguments: Any) -> Any:
            if (connection := self._connection) is None:
                raise MCPServerError(f"{self} is closed: use its tools inside its `with` block.")
            headers = await self._headers(agent_otel_run)
            return content_of(await connection.call(remote.name, arguments, headers))

        given = remote.annotations
        hints = given.model_dump(by_alias=True, exclude_none=True) if given else {}
        return MCPTool(
            name,
            remote.description or remote.title or "",
            remote.input_schema,
            call,
            # The user cannot mend a schema that Python cannot check, and the server checks too.
            typed=from_schema(name, remote.input_schema, call, check_is_optional=True),
            idempotent=bool(hints.get("readOnlyHint")),
            annotations=hints,
        )


def _checked(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise ConfigurationError(
            f"headers must be, or return, a dict: not {type(headers).__name__}."
        )
    for name, value in headers.items():
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise ConfigurationError(f"The header {name!r} must be one line of ASCII text.")
    return {name: value.strip() for name, value in headers.items()}


def _legal_names(names: list[str], prefix: str) -> dict[str, str]:
    """A legal, unique name for each tool, whatever the order of listing. Legal names stay."""
    made: dict[str, str] = {}
    taken = Counter([SEARCH_TOOL])
    for name in sorted(names, key=lambda n: (legal_name(prefix + n) != prefix + n, n)):
        base = legal_name(prefix + name)
        numbered = (f"{base[:58]}_{n}" for n in itertools.count(taken[base] + 1))
        made[name] = next(n for n in numbered if n not in taken) if base in taken else base
        taken.update({base, made[name]})
    return made
