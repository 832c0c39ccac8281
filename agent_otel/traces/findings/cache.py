"""Prompts that were paid for in full although a cache could have held them."""

import itertools
import re
from collections.abc import Iterator

import attrs

from agent_otel.core.usage import Usage
from agent_otel.telemetry import attributes as names
from agent_otel.traces import messages, units
from agent_otel.traces.calls import ModelCall, PastCall
from agent_otel.traces.conventions import is_ours
from agent_otel.traces.findings.finding import Finding, known_sum, tools_between, turns_of
from agent_otel.traces.runs import Run

_LIFETIME = 300 * 10**9
"""Five minutes: the shortest time for which the large providers keep a prefix."""
_WORTH_CACHING = 2048
_HAS_LONG_MINIMUM = re.compile("haiku|opus|gemini").search
"""These models may cache nothing shorter than twice `_WORTH_CACHING` tokens."""
_HOSTS_THAT_REPORT = re.compile(r"(openai|azure|deepseek|googleapis)\.com$").search

_UNKNOWN, _NOTHING = "unknown", "nothing"
_EXPLANATIONS = {
    "instructions": "the instructions changed. Keep them fixed, and put what varies in a message.",
    "tools": "the tools changed. Offer the same ones, in the same order, on every call.",
    "history": "earlier messages changed. Only append, or trim rarely and in large bites.",
    "model": "the model changed. Each has its own cache, so keep a conversation on one if you can.",
    _NOTHING: "the provider dropped it. Check that requests reach one server, with one key.",
    _UNKNOWN: "the start of the request changed, or the provider dropped it. "
    "Keep that start fixed; content capture shows what changed.",
}


@attrs.frozen
class _Resend:
    """A call that sent a long prefix again and read little of it from a cache."""

    call: ModelCall
    tokens: int


def losses(run: Run) -> Iterator[Finding]:
    """A prefix that a cache held and lost is a `cache_break`. One never held is `cache_off`."""
    turns = turns_of(run)
    compactions = [span.start for span in run.compactions]
    unused: dict[str, list[_Resend]] = {}  # By model.
    lost: dict[str, list[_Resend]] = {}  # By cause.
    for before, call in zip([None, *turns], turns, strict=False):
        since = before.span.start if before else 0
        if not _reports_caching(call) and not (before and _cached(before)):
            continue
        if any(since <= start <= call.span.start for start in compactions):
            continue
        if before is None:
            if loss := _lost_between_runs(run, call):
                lost.setdefault(call.span.text(names.CACHE_BREAK), []).append(loss)
        elif call.span.start - since < _LIFETIME and _continues(run, before, call):
            if not (loss := _loss(before.usage, call)):
                continue
            cause = _cause(before, call)
            if held := _held(before, cause):
                loss = _Resend(call, min(loss.tokens, held - _read(call)))
                # With no change to blame, it takes the loss of half of what was held.
                if loss.tokens >= (held if cause in (_UNKNOWN, _NOTHING) else _WORTH_CACHING) / 2:
                    lost.setdefault(cause, []).append(loss)
            elif cause != "model":
                unused.setdefault(call.label, []).append(loss)
    for cause, resends in lost.items():
        # One loss with no change behind it is a provider's ordinary eviction.
        if cause != _NOTHING or len(resends) > 1:
            yield _cache_break(cause, resends)
    if carried := _unused_between_runs(run, turns[0]) if turns else None:
        unused.setdefault(carried.call.label, []).insert(0, carried)
    for label, resends in unused.items():
        times = len(resends) + (resends[0] is carried)  # That one stands for two.
        if times > 1 and not any(_cached(call) for call in turns if call.label == label):
            yield _cache_off(resends, times)


def _lost_between_runs(run: Run, first: ModelCall) -> _Resend | None:
    """Only our runtime knows that a run's first request differs from its conversation's last."""
    if not first.span.text(names.CACHE_BREAK):
        return None
    if _caches_on_request(first) and not _cached(first):
        return None  # Caching is off, so there was nothing to lose.
    past = [call for call in run.earlier_calls if _is_recent(call, first.span.start)]
    if past and past[-1].agent != run.agent:
        return None  # Another agent takes the conversation over, and this is its first call.
    return _loss(past[-1].usage if past else first.usage, first)


def _unused_between_runs(run: Run, first: ModelCall) -> _Resend | None:
    """A chat may make one call a run. This is the third in a row that adds to an unread prompt."""
    if not run.earlier_calls[1:] or not _reports_caching(first):
        return None
    for before, after in itertools.pairwise([*run.earlier_calls, PastCall.of(first, run.agent)]):
        used, following = before.usage, after.usage
        if not (
            (before.agent, before.label) == (after.agent, after.label)
            and _is_recent(before, after.start)
            and not (used.cache_read_tokens or used.cache_write_tokens)
            and (following.input_tokens or 0) > (used.input_tokens or 0)
            and _loss(used, first)
        ):
            return None
    return None if first.span.text(names.CACHE_BREAK) else _loss(used, first)


def _is_recent(call: PastCall, moment: int) -> bool:
    return 0 < moment - call.start < _LIFETIME


def _read(call: ModelCall) -> int:
    return call.usage.cache_read_tokens or 0


def _cached(call: ModelCall) -> int:
    """The tokens that a call read from a cache or wrote to one, unless they are a mere scrap."""
    tokens = _read(call) + (call.usage.cache_write_tokens or 0)
    return tokens if tokens >= _WORTH_CACHING / 4 else 0


def _caches_on_request(call: ModelCall) -> bool:
    """Claude caches only what it is asked to, and says how much. Others cache all, silently.

    That includes local servers that speak Anthropic's format, so the model's name decides.
    """
    writes = bool(call.usage.cache_write_tokens)
    return writes or "claude" in call.model or call.provider == "aws.bedrock"


def _reports_caching(call: ModelCall) -> bool:
    """Whether a missing cache count means 0. The conventions leave 0 out, as do silent servers.

    Many instrumentors never write one. Claude's input count is then only what it did not cache.
    """
    would_be_written = is_ours(call.span) or call.span.scope == "pydantic-ai"
    host = str(call.attributes.get(names.SERVER_ADDRESS))
    return (
        call.usage.cache_read_tokens is not None
        or bool(call.usage.cache_write_tokens)
        or call.span.flag(names.CACHE_MISSED)
        or (call.provider == "anthropic" and "claude" in call.model)
        or (would_be_written and bool(_HOSTS_THAT_REPORT(host)))
    )


def _loss(before: Usage, call: ModelCall) -> _Resend | None:
    shared = min(before.input_tokens or 0, call.usage.input_tokens or 0)
    shortest = _WORTH_CACHING * (2 if _HAS_LONG_MINIMUM(call.model) else 1)
    unread = shared - _read(call)
    return _Resend(call, unread) if shared >= shortest and unread >= _WORTH_CACHING / 2 else None


def _held(before: ModelCall, cause: str) -> int:
    """How much the cache is known to have held after a call."""
    if _caches_on_request(before) or cause in (_UNKNOWN, _NOTHING):
        return _cached(before)
    if cause == "model" and not _cached(before):
        return 0
    return before.usage.input_tokens or 0


def _continues(run: Run, before: ModelCall, call: ModelCall) -> bool:
    """Whether a call carries on the other's conversation. A much shorter one starts afresh."""
    if call.span.text(names.CACHE_BREAK):
        return True
    shrank = (call.usage.input_tokens or 0) < 0.8 * (before.usage.input_tokens or 0)
    if shrank or call.label != before.label or call.span.start < before.span.end:
        return False
    if before.finish_reason == "tool_call" or tools_between(run, before, call):
        return True
    earlier, later = before.sent, call.sent
    return bool(earlier and later and later[: len(earlier)] == earlier)


def _cause(before: ModelCall, call: ModelCall) -> str:
    if is_ours(call.span):
        return call.span.text(names.CACHE_BREAK) or _NOTHING
    if before.tools_offered and call.tools_offered and before.tools_offered != call.tools_offered:
        return "tools"
    if before.instructions and call.instructions and before.instructions != call.instructions:
        return "instructions"
    earlier, later = messages.without_system(before.sent), messages.without_system(call.sent)
    # Some libraries record only what is new, and then the two have nothing in common.
    if earlier and later and any(message in later for message in earlier):
        return _NOTHING if later[: len(earlier)] == earlier else "history"
    return _UNKNOWN


def _saving(resend: _Resend) -> float | None:
    """What reading those tokens from a cache would have saved."""
    call, usage = resend.call, resend.call.usage
    better = attrs.evolve(
        usage,
        cache_read_tokens=_read(call) + resend.tokens,
        cache_write_tokens=max((usage.cache_write_tokens or 0) - resend.tokens, 0),
    )
    paid, possible = call.cost_with(usage), call.cost_with(better)
    if call.cost_usd and paid and possible is not None:
        return call.cost_usd * (1 - possible / paid)
    return call.cost_of_input(resend.tokens)


def _finding(
    kind: str, resends: list[_Resend], what: str, advice: str, cause: str | None = None
) -> Finding:
    cost = known_sum([_saving(resend) for resend in resends])
    time = sum(resend.call.span.length for resend in resends)
    price = f"about {units.dollars(cost)} extra" if cost else f"in calls of {units.duration(time)}"
    tokens = units.tokens(sum(resend.tokens for resend in resends))
    message = f"{what} ({tokens} tokens, {price}): {advice}"
    return Finding(kind, resends[0].call.span, message, cost, time / 1e9, cause)


def _cache_break(cause: str, resends: list[_Resend]) -> Finding:
    what = "A cached prefix was lost" + (f" {len(resends)} times" if resends[1:] else "")
    why = _EXPLANATIONS.get(cause, f"the {cause} changed. Keep the start of the request fixed.")
    known = None if cause in (_UNKNOWN, _NOTHING) else cause
    return _finding("cache_break", resends, what, why, known)


def _cache_off(resends: list[_Resend], times: int) -> Finding:
    call = resends[0].call
    advice = "keep the start of every request the same, and check that the model has a cache."
    if _caches_on_request(call):
        switch = "Settings(prompt_caching=True)" if is_ours(call.span) else "cache_control"
        advice = f"turn prompt caching on, with {switch}."
    what = f"A long prefix was sent again {times} times and never read from a cache"
    return _finding("cache_off", resends, what, advice)
