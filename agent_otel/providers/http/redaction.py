"""Keeps credentials out of errors, since providers and gateways echo what they were sent."""

import re
from collections.abc import Callable, Iterable
from urllib.parse import unquote

from agent_otel.providers.http.urls import BaseURL

_SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|passw|credential|^sig|^code$", re.I)
_URL_LOGIN = r"(?<=://)[^/\s@]+(?=@)"
_SCHEMES = {"bearer", "basic", "token", "aws4-hmac-sha256"}


def redactor(headers: Iterable[tuple[str, str]], urls: Iterable[BaseURL]) -> Callable[[str], str]:
    """A function that takes a request's secrets out of a text."""
    values = []
    fields = list(headers)
    for url in urls:
        fields += [field.partition("=")[::2] for field in url.query.split("&")]
        if url.login:
            user, _, password = url.login.partition(":")
            values += [password or user, url.basic_auth]
    values += [value for name, value in fields if _SECRET_NAME.search(name)]
    words = {word for value in values for word in (*value.split(), *unquote(value).split())}
    # A stand-in key such as "test" goes only where it is a whole word, and "x" stays.
    patterns = [
        re.escape(word) if len(word) >= 8 else rf"(?<![\w-]){re.escape(word)}(?![\w-])"
        for word in sorted(words, key=len, reverse=True)
        if len(word) >= 4 and word.lower() not in _SCHEMES
    ]
    secret = re.compile("|".join([_URL_LOGIN, *patterns]))
    return lambda text: secret.sub("[redacted]", text)
