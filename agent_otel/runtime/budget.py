"""What a tree of runs has spent, and what it may."""

import threading
from time import perf_counter

import attrs

from agent_otel.core.errors import BudgetExceeded, ConfigurationError
from agent_otel.core.records import Spending
from agent_otel.core.usage import NO_USAGE, Spent, Usage, added

MAX_DEPTH = 10
"""How many levels of sub-agents may stand under a run."""


@attrs.frozen(kw_only=True)
class Budget:
    """Limits on a run together with all its sub-agents. `tokens` is input plus output."""

    tokens: int | None = None
    cost_usd: float | None = None
    tool_calls: int | None = None
    seconds: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, limit in attrs.asdict(self).items():
            if limit is not None and not (isinstance(limit, (int, float)) and limit >= 0):
                raise ConfigurationError(f"Budget {name} must be a number from 0, not {limit!r}.")


class Ledger:
    """One run's spending, which also counts towards each run above it."""

    def __init__(self, budget: Budget | None, parent: Ledger | None) -> None:
        self._above: list[Ledger] = [*parent._above, parent] if parent else []
        self._lock: threading.RLock = parent._lock if parent else threading.RLock()
        self._budget = budget
        self.limited: bool = budget is not None or (parent is not None and parent.limited)
        self.earlier: Spending | None = None
        """What the earlier attempts of a durable run spent."""
        self._started = perf_counter()
        self._usages = [NO_USAGE]
        self._cost: float | None = None
        self._tool_calls = 0
        self._unmetered = self._unpriced = self._cut_off = False
        self._broken: str | None = None
        self._unrecorded: set[object] = set()
        """Open calls whose own agents spend with no record in the journal."""

    def attempt(self) -> Spending:
        """What was spent since this process began the run."""
        with self._lock:
            if len(self._usages) > 1:
                self._usages = [added(self._usages)]
        return Spending(
            self._usages[0],
            self._cost,
            self._tool_calls,
            perf_counter() - self._started,
            not (self._unmetered or self._cut_off),
            not (self._unpriced or self._cut_off),
            bool(self._unrecorded),
        )

    def total(self) -> Spending:
        now, earlier = self.attempt(), self.earlier
        if earlier is None:
            return now
        costs = [cost for cost in (earlier.cost_usd, now.cost_usd) if cost is not None]
        return Spending(
            earlier.usage + now.usage,
            sum(costs) if costs else None,
            earlier.tool_calls + now.tool_calls,
            earlier.seconds + now.seconds,
            earlier.usage_known and now.usage_known,
            earlier.cost_known and now.cost_known,
            earlier.partial or now.partial,
        )

    def spent(self) -> Spent:
        total = self.total()
        tokens = (total.usage.input_tokens or 0) + (total.usage.output_tokens or 0)
        return Spent(tokens, total.cost_usd, total.tool_calls, total.seconds)

    def add(self, usage: Usage, cost: float | None, *, cut_off: bool = False) -> None:
        """Count one request. One that was `cut_off` by a cancellation never breaks a budget."""
        unmetered = usage.input_tokens is None and usage.output_tokens is None
        with self._lock:
            for ledger in (*self._above, self):
                ledger._usages.append(usage)
                if cost is not None:
                    ledger._cost = (ledger._cost or 0.0) + cost
                if cut_off and usage.output_tokens is None:
                    ledger._cut_off = True
                else:
                    ledger._unmetered |= unmetered
                    ledger._unpriced |= cost is None

    def add_tool_call(self) -> None:
        """Count a call that is about to run, or refuse it."""
        with self._lock:
            if self.limited:
                self.check(tool_calls=1)
            for ledger in (*self._above, self):
                ledger._tool_calls += 1

    def set_unrecorded(self, call: object, is_open: bool) -> None:
        for ledger in (*self._above, self):
            (ledger._unrecorded.add if is_open else ledger._unrecorded.discard)(call)

    def needs_prices(self) -> bool:
        return self.limited and any(
            ledger._budget and ledger._budget.cost_usd is not None
            for ledger in (*self._above, self)
        )

    def check_depth(self) -> None:
        if len(self._above) > MAX_DEPTH:
            raise BudgetExceeded(
                f"Sub-agents are nested more than {MAX_DEPTH} deep: is an agent calling itself?",
                limit="depth",
                spent=self._above[0].spent(),
            )

    def check(self, *, tool_calls: int = 0, model_call: bool = False) -> None:
        """Raise if a budget is passed, or would be by what is about to happen."""
        if not self.limited:
            return
        for ledger in (*self._above, self):
            if (budget := ledger._budget) is None:
                continue
            if (budget.tokens is not None and ledger._unmetered) or (
                budget.cost_usd is not None and ledger._unpriced
            ):
                raise ConfigurationError(
                    "The budget cannot be kept: a model's answer had no usage or no known price. "
                    "Use a model that reports usage, or limit tool_calls or seconds."
                )
            if ledger._broken:  # A tool may have caught its sub-agent's BudgetExceeded.
                raise ledger.exceeded(ledger._broken)
            spent = ledger.spent()
            for name, used, needs_more in (
                ("tokens", spent.tokens, model_call),
                ("cost_usd", spent.cost_usd or 0.0, False),
                ("tool_calls", spent.tool_calls + tool_calls, False),
                ("seconds", spent.seconds, False),
            ):
                limit = getattr(budget, name)
                if limit is not None and (used >= limit if needs_more else used > limit):
                    ledger._broken = name
                    raise ledger.exceeded(name)

    def exceeded(self, name: str) -> BudgetExceeded:
        spent = self.spent()
        return BudgetExceeded(
            f"The budget of {name}={getattr(self._budget, name)} is used up: {spent}.",
            limit=name,
            spent=spent,
        )
