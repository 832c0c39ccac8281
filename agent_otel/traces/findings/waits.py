"""Time that went on failed requests and on waiting to try again."""

import itertools
from collections.abc import Iterator

import attrs

from agent_otel.telemetry import attributes as names
from agent_otel.traces import conventions, units
from agent_otel.traces.calls import ModelCall
from agent_otel.traces.findings.finding import Finding
from agent_otel.traces.runs import Run
from agent_otel.traces.tree import Span, covered

_NOTICEABLE_SECONDS = 1
_SHARE_OF_RUN = 1 / 3


@attrs.frozen
class _Wait:
    """From the start of a request that failed until the next could begin."""

    call: ModelCall
    request: Span
    end: int


def slow_wait(run: Run) -> Iterator[Finding]:
    waits = [wait for each in run.family for wait in _waits(each)]
    periods = [(wait.request.start, wait.end) for wait in waits]
    seconds = sum(covered(attempt, periods) for attempt in run.attempts) / 1e9
    if seconds < max(_NOTICEABLE_SECONDS, run.seconds * _SHARE_OF_RUN):
        return
    worst = max(waits, key=lambda wait: wait.end - wait.request.start)
    error = worst.request.text(names.ERROR_TYPE)
    yield Finding(
        "slow_wait",
        worst.call.span,
        f"Failed requests and retries took {units.duration(seconds * 1e9)}, "
        f"{units.percent(seconds / run.seconds)} of the run, above all to {worst.call.label}"
        f"{f' ({error})' if error else ''}. Lower its timeout or retries and give it a backup "
        "model, or raise its rate limit.",
        seconds=seconds,
    )


def _waits(run: Run) -> Iterator[_Wait]:
    for call, following in itertools.zip_longest(run.own_model_calls, run.own_model_calls[1:]):
        span = call.span
        if span.failed and not call.was_cut_off:
            retried = following and following.span.parent is span.parent
            yield _Wait(call, span, max(span.end, following.span.start if retried else 0))
        for outer in call.spans:
            for attempt, after in itertools.zip_longest(outer.children, outer.children[1:]):
                if attempt.failed and not span.failed and _is_request(attempt):
                    backoff = attempt.number(names.RETRY_WAIT)
                    if backoff is not None:
                        yield _Wait(call, attempt, attempt.end + int(backoff * 1e9))
                    elif after:
                        yield _Wait(call, attempt, after.start)


def _is_request(span: Span) -> bool:
    return conventions.kind(span) in ("model", "other")
