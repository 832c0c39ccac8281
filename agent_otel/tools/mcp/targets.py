"""Where an MCP server is. What may hold a key is left out of `repr`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs


@attrs.frozen
class Stdio:
    command: str
    args: Sequence[str] = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(repr=False)
    cwd: str | None


@attrs.frozen
class Http:
    url: str = attrs.field(repr=False)
    headers: Mapping[str, str] | Callable[[Any], Any] = attrs.field(repr=False)
    host: str
    port: int
