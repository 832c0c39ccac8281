"""The Python examples of the README and the manual run, and their links lead somewhere."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?^```python\n((?s:.*?))^```", re.MULTILINE)

# Each page is a test module in a process of its own, since `setup()` is for a whole process.
RUNNER = """
import ast, asyncio, contextlib, pathlib
from agent_otel.core import hooks
from agent_otel.providers.base import HTTPModel
from agent_otel.testing import ScriptedModel
from agent_otel.testing import block_requests

def scripted(agent, models):
    if all(isinstance(model, HTTPModel) and not model.http_client for model in models):
        return [ScriptedModel(lambda request: "ok")]

hooks.models = scripted
module, __name__ = __name__, "__main__"
blocked = contextlib.ExitStack()
blocked.enter_context(block_requests())
source = pathlib.Path("page.txt").read_text(encoding="utf-8")
if pending := eval(compile(source, "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals()):
    asyncio.run(pending)
__name__ = module

def test_the_page_ran():
    assert source
"""


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    for _, code in blocks(page):
        compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    source = "\n".join(code for skipped, code in blocks(page) if not skipped) or "pass"
    (tmp_path / "page.txt").write_text(source, encoding="utf-8")
    (tmp_path / "test_page.py").write_text(RUNNER)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")

    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:hypothesispytest",
        "--asyncio-mode=auto",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
