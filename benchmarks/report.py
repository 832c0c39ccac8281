"""Markdown for results."""

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path


def figure(value: float) -> str:
    """About three significant digits, and no decimals on a count."""
    return f"{value:,.{0 if value >= 100 or value % 1 == 0 else 1 if value >= 10 else 2}f}"


def row(cells: Iterable[str | float]) -> None:
    texts = [cell if isinstance(cell, str) else figure(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def head(*titles: str) -> None:
    print()
    row(titles)
    row(["---"] + ["--:"] * (len(titles) - 1))


def machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{models[0] if models else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GB, "
        f"{platform.system()}, Python {platform.python_version()}, "
        f"load average {os.getloadavg()[0]:.1f} at the start."
    )
