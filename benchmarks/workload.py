"""What a run is asked to do. The provider and every contender read the same description.

Peers' environments import this module, so it uses the standard library alone.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

MODEL = "gpt-4.1"
INSTRUCTIONS = "You work in the back office."

# Every piece of content holds this word, so a span that holds it has captured content.
CANARY = "canary"
PROMPT = f"Settle the {CANARY} account."
RESULT = f"{CANARY}-result"
RESULT_LINE = f'Order 41 is "paid": 1,250.00 EUR ({RESULT})\n'
DESCRIPTION = "Look up the records"

_TOPICS = ("invoice", "refund", "shipment", "customer", "contract", "ticket", "payment")


class Workload(NamedTuple):
    steps: int = 5
    """Requests a run. Every reply but the last calls tools."""
    tools: int = 30
    result_bytes: int = 1000
    parallel: int = 1
    """Calls a reply."""
    stream: bool = False
    deltas: int = 10
    """Words in the answer, each a chunk of its own when streamed."""
    at_once: int = 1
    delay_ms: int = 0
    """How long the provider takes over a request."""
    kind: str = "tools"
    """`tools`; `search` searches first, `delegate` calls `helper`, `handoff` hands over to it,
    and `typed` answers in JSON."""
    turns: int = 1
    """Runs to a conversation. With more than one, each prompt is a `numbered_prompt`."""

    @property
    def calls(self) -> int:
        return (self.steps - 1) * self.parallel

    @property
    def result_lines(self) -> int:
        return self.result_bytes // len(RESULT_LINE)

    @property
    def key(self) -> str:
        """Stands once in each call's arguments: the provider counts it to find the step."""
        return f"{CANARY}-key-{self.kind}"

    def url(self, provider: str, wire: str = "chat") -> str:
        """The base URL at which the provider plays this workload."""
        return f"{provider}/{wire}/{json.dumps(self).encode().hex()}"

    @classmethod
    def from_url(cls, part: str) -> Workload:
        return cls(*json.loads(bytes.fromhex(part)))

    def answer(self) -> list[str]:
        if self.kind == "typed":
            rows = [{"id": n, "name": f"{CANARY} {n}", "paid": True} for n in range(self.deltas)]
            text = json.dumps({"rows": rows})
            return [text[at : at + 16] for at in range(0, len(text), 16)]
        return [CANARY, *(f" word{n}" for n in range(1, self.deltas))]

    def tool_calls(self, step: int) -> list[tuple[str, dict[str, Any]]]:
        if step >= self.steps - 1:
            return []
        if self.kind == "delegate":
            return [("helper", {"prompt": self.key})] * self.parallel
        if self.kind == "handoff":
            return [("helper", {})]
        if self.kind == "search" and step == 0:
            return [("search_tools", {"query": f"lookup_invoice_0|{self.key}"})]
        first = 0 if self.kind == "search" else step * self.parallel
        return [
            (_tool_name(n % self.tools), {"key": self.key, "limit": n + 1})
            for n in range(first, first + self.parallel)
        ]


def numbered_prompt(turn: int) -> str:
    """It tells the provider how many earlier turns the request must hold."""
    return f"{PROMPT} Turn {turn}."


def _tool_name(number: int) -> str:
    return f"lookup_{_TOPICS[number % len(_TOPICS)]}_{number}"


class Tools:
    """A workload's tools, as typed functions with docstrings, and a count of their calls."""

    def __init__(
        self, workload: Workload, *, sync: bool = False, shape: Callable[[list[str]], Any] = "".join
    ) -> None:
        """`shape` makes the result from its lines."""
        self._calls = itertools.count()  # Safe under threads, unlike `+= 1`.
        result = shape([RESULT_LINE] * workload.result_lines)
        self.functions = [self._make(n, result, sync) for n in range(workload.tools)]

    def take_count(self) -> int:
        count, self._calls = next(self._calls), itertools.count()
        return count

    def _make(self, number: int, result: Any, sync: bool) -> Callable[..., Any]:
        def blocking(key: str, limit: int = 10) -> str:
            next(self._calls)
            return result

        async def awaited(key: str, limit: int = 10) -> str:
            next(self._calls)
            return result

        function = blocking if sync else awaited
        function.__name__ = function.__qualname__ = _tool_name(number)
        function.__doc__ = (
            f"{DESCRIPTION} of each {_TOPICS[number % len(_TOPICS)]} in ledger {number}.\n\n"
            "Args:\n    key: The account to look for.\n    limit: The most rows to return.\n"
        )
        return function
