"""Puts the page together as one HTML document that loads nothing else."""

import base64
import itertools
import secrets
from collections.abc import Sequence
from importlib import resources
from string import Template

from agent_otel.cli.viewer.comparison import comparison
from agent_otel.cli.viewer.groups import address, grouped
from agent_otel.cli.viewer.listing import listed
from agent_otel.cli.viewer.view import view_of
from agent_otel.core import codec
from agent_otel.traces.tree import Trace

MAX_COMPARED = 6
"""A file has no server to ask, so it holds every pair of its runs, if they are this few."""


def render_live() -> bytes:
    """The page that asks `serve` for its data."""
    return _document([])


def render(traces: Sequence[Trace]) -> bytes:
    """The page with its data: an index, then a line for each group, parsed when it is opened."""
    groups = grouped(traces)
    runs = sorted((run for group in groups for run in group.runs), key=lambda run: run.start)
    pairs = itertools.combinations(runs if len(runs) <= MAX_COMPARED else (), 2)
    index = {
        "listed": [line for group in groups for line in listed(group)],
        "lines": {trace.id: n for n, group in enumerate(groups, 1) for trace in group.traces},
        "comparisons": {
            f"{address(a.attempts[0])}/{address(b.attempts[0])}": comparison(a, b) for a, b in pairs
        },
    }
    return _document([_embed(index), *(_embed(view_of(group)) for group in groups)])


def _embed(value: object) -> str:
    """JSON on one line. With no `<`, it cannot end its script element."""
    return codec.encode(value).replace(b"<", rb"\u003c").decode()


def _document(lines: list[str]) -> bytes:
    folder = resources.files(__package__) / "static"
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    # An import map lets the modules import each other by name from inside one file.
    modules = {
        name: f"data:text/javascript;base64,{base64.b64encode(source).decode()}"
        for name, source in files.items()
        if name.endswith(".js")
    }
    return (
        Template(files["page.html"].decode())
        .substitute(
            nonce=secrets.token_urlsafe(16),
            connect="'none'" if lines else "'self'",
            style="".join(files[name].decode() for name in sorted(files) if name.endswith(".css")),
            modules=_embed({"imports": modules}),
            data="\n".join(lines),
        )
        .encode()
    )
