"""What went wrong in a run, what it cost, and what to do. A healthy run has no findings.

A false alarm is worse than a miss, so each check asks for evidence and for a loss worth fixing.
None needs captured content, though content may add a cause.
"""

from agent_otel.traces.findings import cache, endings, tools, waits
from agent_otel.traces.findings.finding import Finding
from agent_otel.traces.runs import Run

__all__ = ["KINDS", "Finding", "findings_of"]

KINDS = (
    "cache_off",
    "cache_break",
    "repeated_call",
    "large_result",
    "slow_wait",
    "step_limit",
    "search_miss",
    "unfinished",
)
_FOR_EACH_AGENT = (
    cache.losses,
    tools.repeated_calls,
    tools.large_results,
    tools.search_misses,
    endings.step_limit,
)


def findings_of(run: Run) -> list[Finding]:
    """The findings of a run and its sub-agents, in the order that they happened."""
    found = [finding for each in run.family for check in _FOR_EACH_AGENT for finding in check(each)]
    found += [*waits.slow_wait(run), *endings.unfinished(run)]
    return sorted(found, key=lambda finding: finding.span.start)
