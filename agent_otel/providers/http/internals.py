"""All that we use of asyncio's and aiohttp's private parts, for want of a public way.

A pool can outlive its loop: the loop was closed by hand, or belongs to the parent of a forked
process. Neither library can let go of a connection without running that loop.
"""

import asyncio
from typing import Any

import aiohttp


def socket_transport(transport: Any) -> asyncio.Transport:
    """The transport under any layers of TLS. Once closing, those no longer pass `abort` down."""
    while inner := getattr(getattr(transport, "_ssl_protocol", None), "_transport", None):
        transport = inner
    return transport  # type: ignore[no-any-return]


def close_without_loop(transport: Any, inner: Any) -> None:
    """Close this process's copy of the socket, and leave no finalizer with anything to do."""
    if getattr(inner, "_sock", None):
        inner._sock.close()
        inner._sock = None
        transport._closed = True


class UnfinalizedConnector(aiohttp.TCPConnector):
    def __del__(self, _warnings: Any = None) -> None:
        """aiohttp's would take a parent process's sockets out of the poller that both share."""
