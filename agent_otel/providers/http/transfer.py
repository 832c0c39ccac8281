"""The seam between the sender and what carries its bytes: the default pool, or a user's client."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import httpx


Authorize = Callable[["httpx.Request"], Awaitable[None]]
"""Adds the headers that differ from request to request: a signature, or a fresh token."""


class Transfer(Protocol):
    """One POST and its response. It only moves bytes: limits and errors are the sender's."""

    @property
    def sent(self) -> Mapping[str, str]:
        """The request's headers, with any secrets that were added to them."""

    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """What it raises when the network fails."""

    def is_timeout(self, error: Exception, /) -> bool: ...

    async def authorize(self, authorize: Authorize, /) -> None: ...

    async def start(self) -> int:
        """Send the request, and give the response's status."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The response's, in a form that outlives the transfer. Empty until it comes."""

    def header(self, name: str, /) -> str | None: ...

    def arrived(self) -> bytes | None:
        """The response's body, if all of it came with the headers and needs no unpacking."""

    def body(self) -> AsyncIterable[bytes]:
        """Otherwise the body, unpacked, in pieces of a bounded size."""

    async def aclose(self) -> None:
        """Give the connection back, or hang up if the body was not read to its end."""
