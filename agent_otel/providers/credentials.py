"""Where a model's key comes from: an argument, a function or the environment."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable

import attrs

from agent_otel.core.errors import AgentError, ConfigurationError, ProviderError

TokenSource = Callable[[], str | Awaitable[str]]


@attrs.frozen(repr=False)
class Key:
    """A key and the variable that held it, if one did, or a token from a function."""

    value: str
    variable: str | None = None
    expires: bool = False


def from_environment(variables: Iterable[str]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def find_key(given: str | TokenSource | None, variables: Iterable[str]) -> Key | None:
    """The key given, or else the first in `variables`. None if there is none, or a function."""
    if given is not None:
        return Key(given.strip()) if isinstance(given, str) else None
    keys = (Key(os.environ[name].strip(), name) for name in variables if os.environ.get(name))
    return next(keys, None)


async def fresh_token(source: TokenSource) -> str:
    """What the function gives now. A plain one runs in a thread, since it may call a service."""
    try:
        made = source() if inspect.iscoroutinefunction(source) else await asyncio.to_thread(source)
        token = await made if inspect.isawaitable(made) else made
    except AgentError:
        raise
    except Exception as error:
        # The service that issues tokens may be down, which another model can outlast.
        message = f"The api_key function raised {type(error).__name__}: {error}"
        raise ProviderError(message, code="credentials_unavailable") from error
    if not (isinstance(token, str) and token.strip()):
        given = "an empty string" if isinstance(token, str) else f"a {type(token).__name__}"
        raise ConfigurationError(f"The api_key function must return the token, and gave {given}.")
    return token.strip()
