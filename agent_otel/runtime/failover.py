"""How an agent meets provider failures."""

import random
from collections.abc import Callable

import attrs

from agent_otel.core.errors import ConfigurationError, ProviderError
from agent_otel.core.failures import Verdict, classify, retry_after

_jitter = random.SystemRandom()  # Seeding `random` must not line workers' retries up.


@attrs.frozen(kw_only=True)
class Failover:
    """How an agent meets provider failures. Times are in seconds.

    `classify` may answer `retry`, `failover` (without retrying), `fail`, or None for our rule.
    The wait before a retry starts at `backoff` and doubles; a provider that asks for more than
    `max_wait` is not retried. After `failure_threshold` failures in a row, runs skip a model
    for `cooldown`.
    """

    classify: Callable[[ProviderError], Verdict | None] | None = None
    restart_streams: bool = False
    backoff: float = 0.5
    max_wait: float = 30.0
    failure_threshold: int = 5
    cooldown: float = 30.0

    def __attrs_post_init__(self) -> None:
        for name in ("backoff", "max_wait", "failure_threshold", "cooldown"):
            if not getattr(self, name) >= 0:
                raise ConfigurationError(f"Failover's {name} cannot be negative.")

    def verdict(self, error: ProviderError) -> Verdict:
        verdict = self.classify(error) if self.classify else None
        if verdict not in (None, "retry", "failover", "fail"):
            raise ConfigurationError(
                f"Failover's classify gave {verdict!r}: return 'retry', 'failover', 'fail' or None."
            )
        return verdict or classify(error)

    def wait(self, error: ProviderError, attempt: int) -> float | None:
        """How long to wait before retrying; None if that would be too long."""
        if (asked := retry_after(error)) is not None:
            return asked if asked <= self.max_wait else None
        return min(self.backoff * 2.0 ** min(attempt, 32), self.max_wait) * _jitter.uniform(0.5, 1)
