"""What the default pool does to a connection's socket, below any TLS."""

import asyncio
import select
import socket
from typing import Any

# While a model thinks, its connection is idle, and a NAT gateway would forget it. macOS calls
# TCP_KEEPIDLE TCP_KEEPALIVE.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}


def kept_alive(address: tuple[Any, ...]) -> socket.socket:
    family, kind, protocol, _, _ = address
    made = socket.socket(family, kind, protocol)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


class Socket:
    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._descriptor = transport.get_extra_info("socket").fileno()
        self._poller = select.poll() if hasattr(select, "poll") else None  # Not on Windows.
        if self._poller and self._descriptor >= 0:
            self._poller.register(self._descriptor, select.POLLIN)

    def is_idle(self) -> bool:
        """False if the server has said goodbye, which a stopped or busy loop has yet to read."""
        if self.transport.is_closing():
            return False
        if self._poller:
            return not self._poller.poll(0)
        return not select.select([self._descriptor], [], [], 0)[0]

    async def rest(self, seconds: float) -> None:
        """Leave what comes in the kernel's buffer for a while."""
        # uvloop gives no way below its TLS, which loses what it holds if it is paused at the end.
        if self.transport.is_reading() and not self.transport.get_extra_info("sslcontext"):
            self.transport.pause_reading()
            try:
                await asyncio.sleep(seconds)
            finally:
                self.transport.resume_reading()
