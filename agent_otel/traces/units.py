"""Figures as people read them. `?` is unknown."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from agent_otel.traces.totals import Sum, Totals


def moment(nanoseconds: int) -> str:
    return f"{datetime.fromtimestamp(nanoseconds // 10**9, UTC):%Y-%m-%d %H:%M:%S}"


def duration(nanoseconds: float) -> str:
    if nanoseconds < 999.5e6:
        return f"{nanoseconds / 1e6:.{2 if nanoseconds < 1e7 else 0}f} ms"
    return f"{nanoseconds / 1e9:.2f} s" if nanoseconds < 600e9 else f"{nanoseconds / 60e9:,.0f} min"


def tokens(amount: float | None) -> str:
    return "?" if amount is None else f"{amount:,.0f}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "?"
    return "<$0.000001" if 0 < amount < 1e-6 else f"${amount:,.{6 if 0 < amount < 1e-4 else 4}f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Sums(NamedTuple):
    tokens_in: str
    tokens_out: str
    cost: str


def sums(totals: Totals) -> Sums:
    """`+` marks a sum with an unknown part, and `-` one of nothing."""

    def text(figures: Sum, show: Callable[[float], str]) -> str:
        if not figures.parts:
            return "?" if figures.gaps else "-"
        return show(figures.known) + "+" * bool(figures.gaps)

    given, written = text(totals.input_tokens, tokens), text(totals.output_tokens, tokens)
    return Sums(given, written, text(totals.cost_usd, dollars))
