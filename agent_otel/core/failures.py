"""Reads providers' errors, and decides what to do about them."""

import contextlib
import datetime
import email.utils
import math
import re
import sys
import time
from collections.abc import Iterator
from typing import Any, Literal

from agent_otel.core.errors import ContextOverflow, ProviderError

Verdict = Literal["retry", "failover", "fail"]

# A code goes on spans and metrics, so a sentence that a server puts there is not one.
CODE = re.compile(r"[\w.:-]{1,64}", re.ASCII)

# Asking this model again cannot help, though another model may answer.
_SPENT_CODES = re.compile(
    r"402|insufficient_quota|credit_balance_exhausted|billing_error|billing_hard_limit_reached"
    r"|\w+_(spend|usage)_limit_(exceeded|reached)|ServiceQuotaExceededException|reply_too_large"
)
_SPENT_WORDS = re.compile(
    r"credit balance is too low|API usage limits|used all available credits", re.IGNORECASE
)
_DAILY_QUOTA = re.compile(r"per[ _]?day", re.IGNORECASE)

# These come with a 4xx status, yet the same request can succeed.
_PASSING_CODES = frozenset(
    {
        "tool_use_failed",
        "json_validate_failed",
        "output_parse_failed",
        "ThrottlingException",
        "ModelStreamErrorException",
    }
)

# An error inside a 200 has no status of its own, but these codes stand for one.
_STATUS_CODES = {
    429: re.compile(r"rate_limit\w*|slow_down|too_many_requests"),
    500: re.compile(r"server_\w+|\w*overloaded\w*|\w*timeout\w*|api_error|internal\w*"),
    401: re.compile(r"authentication_error|invalid_api_key|UNAUTHENTICATED"),
    403: re.compile(
        r"permission_error|PERMISSION_DENIED|AccessDeniedException|\w+_policy(_violation)?"
        r"|data_residency_mismatch|PUP_LIMITED_DISABLED"
    ),
    404: re.compile(r"not_found_error|model_not_found|NOT_FOUND|ResourceNotFoundException"),
    413: re.compile(r"request_too_large"),
    400: re.compile(
        r"invalid_(?!response)\w+|unsupported_\w+|\w*image\w*|content_filter|BadRequestError"
        r"|INVALID_ARGUMENT|FAILED_PRECONDITION|MISSING_THOUGHT_SIGNATURE|ValidationException"
    ),
}

_OVERFLOW = re.compile(
    r"context.(length|window).exceeded|exceed_context_size|tokens_limit_reached"
    r"|(prompt|input|messages?)( tokens?| length)?( is| are| was)? too (long|large)"
    r"|max(imum)?( allowed)? (context|prompt|input|model|sequence) (length|window|size|tokens?)"
    r"|(exceed\w*|than|overflows?) (the )?(\S+ ){0,2}context (length|window|size|limit)"
    r"|context (length|window|size|limit) (\w+ ){0,2}exceed"
    r"|(input|prompt) (token count|tokens?|length|characters).{0,24} exceed"
    r"|reduce the length of the (messages|prompt|input)"
    r"|exceeded (model token limit|max message tokens)"
    r"|too many (input tokens|total text bytes)|too many tokens: |range of input length"
    r"|`inputs` tokens \+ `max_new_tokens`|payload size exceeds|prompt exceeds max"
    r"|\.(output|content|text)': string too long",
    re.IGNORECASE,
)
_NUMBER = r"(\d[\d,]{2,12})"
_WINDOW = re.compile(
    rf"> {_NUMBER}|{_NUMBER} maximum context|n_ctx\W+{_NUMBER}|<= {_NUMBER}|\[1, {_NUMBER}\]"
    rf"|(?:(?:context|prompt|model|sequence) (?:length|window|size)|tokens allowed|limit)"
    rf"(?: is| of|:)?(?: only)? \(?{_NUMBER}(?![\d,]* \+)",
    re.IGNORECASE,
)


def error_from(body: Any) -> ProviderError:
    """The error that a body or a stream's event describes. The sender adds the HTTP facts."""
    error = _error_object(body)
    words = (error.get(key) for key in ("message", "Message", "error", "detail"))
    message = next(filter(None, words), body or "The provider gave no reason.")
    return ProviderError(str(message), code=next(_codes(error), None), body=body)


def network_errors() -> tuple[type[Exception], ...]:
    """What a user's own model may raise when a request brings no response."""
    httpx = sys.modules.get("httpx")  # It is slow to import, and raises nothing until it is.
    return (ConnectionError, TimeoutError, *([httpx.TransportError] if httpx else []))


def network_code(error: Exception) -> str:
    """The code for one of `network_errors`."""
    httpx = sys.modules.get("httpx")
    slow = isinstance(error, TimeoutError) or (httpx and isinstance(error, httpx.TimeoutException))
    return "timeout" if slow else "connection_error"


def status_of(error: ProviderError) -> int:
    """The error's HTTP status, or for one inside a 200 the status that its code stands for."""
    if (error.status or 200) >= 300:
        return error.status or 200
    for code in (error.code or "", *_codes(_error_object(error.body))):
        if code.isdecimal() and 400 <= int(code) < 600:
            return int(code)
        for status, pattern in _STATUS_CODES.items():
            if pattern.fullmatch(code):
                return status
    return 200


def wording(error: ProviderError) -> str:
    """All that names the cause: the message, code and parameter, and a gateway's quoted error."""
    fields = _error_object(error.body)
    metadata = fields.get("metadata")
    quoted = metadata.get("raw") if isinstance(metadata, dict) else None
    words = (error.args[0], error.code, fields.get("param"), quoted)
    return " ".join(str(word)[:2000] for word in words if word)


def as_overflow(error: ProviderError) -> ContextOverflow | None:
    """The same error as a `ContextOverflow`, if it says that the prompt is too long."""
    status, text = status_of(error), wording(error)
    if status != 413 and (status == 429 or not _OVERFLOW.search(text)):
        return None
    overflow = ContextOverflow(*error.args).with_traceback(error.__traceback__)
    vars(overflow).update(vars(error))
    # A 413 counts bytes, or tokens a minute. llama-server gives its window as a field.
    stated = status != 413 and _WINDOW.search(
        f"n_ctx {_error_object(error.body).get('n_ctx')} {text}"
    )
    if stated:
        overflow.window = int(stated[stated.lastindex or 0].replace(",", ""))
    return overflow


def classify(error: ProviderError) -> Verdict:
    """What can help: `retry` (this model or the next), `failover` (only the next) or nothing."""
    if isinstance(error, ContextOverflow):
        return "fail"
    status = status_of(error)
    codes = {error.code or "", *_codes(_error_object(error.body))}
    if status == 402 or _is_spent(error, codes):
        return "failover"
    advice = _header(error, "x-should-retry").lower()
    passing = status < 300 or status in (408, 409, 429) or status >= 500 or codes & _PASSING_CODES
    if advice == "true":
        return "retry"
    if passing:
        return "failover" if advice == "false" else "retry"
    return "fail"


def retry_after(error: ProviderError) -> float | None:
    """The seconds that the provider asked us to wait."""
    asked = _header(error, "retry-after")
    waits = [
        _number(_header(error, "retry-after-ms")) / 1000,
        _number(asked),
        _seconds_until(asked),
        _number(_header(error, "x-amz-retry-after")) / 1000,
        *(_number(str(d.get("retryDelay")).removesuffix("s")) for d in _details(error.body)),
    ]
    return next((wait for wait in waits if 0 <= wait < math.inf), None)


def _error_object(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:  # Google wraps some errors in a list.
        body = body[0]
    if not isinstance(body, dict):
        return {}
    inner = body.get("error")
    return inner if isinstance(inner, dict) else body


def _details(body: Any) -> list[dict[str, Any]]:
    details = _error_object(body).get("details")
    return [d for d in (details if isinstance(details, list) else [details]) if isinstance(d, dict)]


def _codes(error: dict[str, Any]) -> Iterator[str]:
    """An error's codes, the most telling first."""
    for key in ("code", "status", "type"):
        code = error.get(key)
        if isinstance(code, str) and code != "error" and CODE.fullmatch(code):
            yield code
    if type(error.get("code")) is int:
        yield str(error["code"])


def _is_spent(error: ProviderError, codes: set[str]) -> bool:
    details = _details(error.body)
    message = f"{error.args[0]} {_error_object(error.body).get('message')}"
    named = [*codes, *(detail.get("error_code") for detail in details)]
    if any(_SPENT_CODES.fullmatch(str(code)) for code in named) or _SPENT_WORDS.search(message):
        return True
    # Gemini has one code for every quota. Only the quota's name tells a day from a minute.
    return "RESOURCE_EXHAUSTED" in codes and bool(_DAILY_QUOTA.search(f"{message} {details}"))


def _header(error: ProviderError, name: str) -> str:
    return next((str(v).strip() for k, v in error.headers.items() if k.lower() == name), "")


def _number(text: str) -> float:
    with contextlib.suppress(ValueError):
        return float(text)
    return math.nan


def _seconds_until(date: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        moment = email.utils.parsedate_to_datetime(date)
        return max(
            moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() - time.time(), 0
        )
    return math.nan
