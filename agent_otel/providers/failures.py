"""Reads providers' errors, and decides what to do about them."""

from __future__ import annotations

from typing import Any, Literal

from agent_otel.errors import ProviderError

Verdict = Literal["retry", "failover", "fail"]


def error_from(body: Any) -> ProviderError:
    """The error that a body or a stream's event describes. The sender adds the HTTP facts."""
    error = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        return ProviderError(str(error)[:500], body=body)
    codes = (error.get(key) for key in ("code", "status", "type"))
    code = next((code for code in codes if code and isinstance(code, str)), None)
    return ProviderError(str(error.get("message") or error), code=code, body=body)


def classify(error: ProviderError) -> Verdict:
    status = error.status or 200
    return "retry" if status in (200, 408, 409, 429) or status >= 500 else "fail"


def retry_after(error: ProviderError) -> float | None:
    """The seconds that the provider asked us to wait."""
    return None
