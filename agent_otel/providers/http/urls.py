"""Where a request goes: its URL, and the proxy that the environment names for it."""

import base64
import contextlib
import functools
import ipaddress
import os
import re
from urllib.parse import SplitResult, quote, unquote, urlsplit

import attrs

from agent_otel.core.errors import ConfigurationError

CONNECT_TIMEOUT = 10.0
_HOST = re.compile(r"[\w.:%-]+", re.ASCII)


@attrs.frozen(repr=False)
class BaseURL:
    """A checked URL. `login` is the `user:password` that it held, which `join` leaves out."""

    scheme: str
    host: str
    port: int
    root: str
    query: str
    login: str | None

    def join(self, path: str) -> str:
        if not self.query:
            return self.root + path
        path, _, query = path.partition("?")
        return f"{self.root}{path}?{self.query}" + (f"&{query}" if query else "")

    @property
    def basic_auth(self) -> str:
        return "Basic " + base64.b64encode((self.login or "").encode()).decode()


@functools.lru_cache(maxsize=256)
def parse(url: str, what: str = "base_url") -> BaseURL:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url.strip())
        host = parts.hostname or ""
        host = host if host.isascii() else host.encode("idna").decode()
        if parts.scheme in ("http", "https") and _HOST.fullmatch(host):
            return _base_url(parts, host)
    # The URL is not quoted, since it may hold a password.
    raise ConfigurationError(
        f"{what} is not an http:// or https:// URL with a valid host and port. "
        "Write it like http://localhost:8000/v1."
    )


def _base_url(parts: SplitResult, host: str) -> BaseURL:
    usual = 443 if parts.scheme == "https" else 80
    port = usual if parts.port is None else parts.port
    authority = (f"[{host}]" if ":" in host else host) + ("" if port == usual else f":{port}")
    path, query = (quote(piece, safe="%/:@!$&'()*+,;=?") for piece in (parts.path, parts.query))
    login = unquote(f"{parts.username}:{parts.password or ''}") if "@" in parts.netloc else None
    root = f"{parts.scheme}://{authority}{path.rstrip('/')}"
    return BaseURL(parts.scheme, host, port, root, query, login)


def proxy_for(url: BaseURL) -> BaseURL | None:
    variable = f"{url.scheme}_proxy" if _variable(f"{url.scheme}_proxy") else "all_proxy"
    proxy = _variable(variable)
    if not proxy or any(_exempts(rule, url) for rule in re.split(r"[,\s]+", _variable("no_proxy"))):
        return None
    if proxy.lower().startswith("socks"):
        raise ConfigurationError(
            f"{variable.upper()} names a SOCKS proxy, which needs httpx's `socks` extra: "
            "install that, and pass http_client=httpx.AsyncClient."
        )
    return parse(proxy if "://" in proxy else f"http://{proxy}", variable.upper())


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper()) or "").strip()


def _exempts(rule: str, url: BaseURL) -> bool:
    """Whether a NO_PROXY entry covers a URL: `*`, a domain, an address or a network."""
    name = rule.lower().removeprefix(f"{url.scheme}://").removesuffix(f":{url.port}")
    name = name.lstrip("*.").strip("[]")
    if rule == "*" or (name and f".{url.host}".endswith(f".{name}")):
        return True
    with contextlib.suppress(ValueError):
        return "/" in name and ipaddress.ip_address(url.host) in ipaddress.ip_network(name, False)
    return False
