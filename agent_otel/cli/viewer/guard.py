"""Keeps other sites away from the prompts, when they are open in the same browser."""

from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def same_site_only(names: Iterable[str]) -> Middleware:
    """A site can point its own name at this machine, so only known names are answered."""
    known = {*_LOOPBACK, *(name.lower() for name in names)}

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "").lower()
        own_address, *_ = request.get_extra_info("sockname") or [None]
        if _without_port(host) not in {*known, own_address}:
            raise web.HTTPForbidden(
                text=f"Refused the host {host!r}. If that name is yours, add it with --allow-host."
            )
        origin = request.headers.get("Origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text=f"Refused a request from another site, {origin!r}.")
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    return check


def _without_port(host: str) -> str:
    name, _, port = host.rpartition(":")
    return (name if port.isdecimal() else host).strip("[]")
