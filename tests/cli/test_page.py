"""The page, in a real Chromium where there is one."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from agent_otel.cli import main
from tests.cli.otlp import chat, span, write

HOSTILE = '</script><!--<script><img src=x onerror="document.title=1">$script\u202e'
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --window-size=1300,800 --dump-dom""".split()  # noqa: SIM905

DRIVER = """
const seen = {}, one = (query) => document.querySelector(query);
const names = () => [...document.querySelectorAll(".row .name")].map((name) => name.textContent);
const press = (key) => one("#tree").dispatchEvent(new KeyboardEvent("keydown", {key}));
seen.drawn = names().length;
one("#row-2").click();
seen.details = one("#details").textContent;
one("#row-1 .twisty").click();
seen.collapsed = names().slice(0, 3);
one("#failovers").click();
seen.failover = one("[aria-selected=true]").textContent;
press("End");
seen.last = one("#details h2").textContent;
one("#collapse").click();
seen.roots = names();
seen.images = document.images.length;
seen.title = document.title;
document.body.textContent = JSON.stringify(seen);
"""


@pytest.fixture
def page(tmp_path):
    messages = json.dumps([{"role": HOSTILE, "parts": [{"type": "text", "content": HOSTILE}]}])
    attributes = {"gen_ai.input.messages": messages, HOSTILE: HOSTILE, "id": 2**62 + 1}
    spans = [
        span(1, HOSTILE),
        span(2, "step", 1, attributes={"agent_otel.step.number": 0}),
        span(3, "chat down", 2, attributes={**attributes, "error.type": HOSTILE}, failed=True),
        chat(4, HOSTILE, 2, (5, 9), (1, 1)),
        *[span(number, f"filler {number}", 1) for number in range(5, 1001)],
    ]
    assert main(["show", str(write(tmp_path, *spans)), "--html", str(tmp_path / "page.html")]) == 0
    return tmp_path / "page.html"


def test_a_trace_adds_no_markup_and_the_page_loads_nothing(page):
    text = page.read_text("utf-8")
    assert (text.count("<script"), text.count("</script")) == (3, 3)
    assert not re.search(r"<img|<!--|<link|https?://|url\(", text)
    assert "default-src 'none'" in text


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_clicks_and_keys_work_and_text_stays_text(page, tmp_path):
    """The policy is taken out, to let the driver in and to show that escaping suffices alone."""
    text = re.sub("<meta http-equiv[^>]*>", "", page.read_text("utf-8"), count=1)
    page.write_text(text.replace("</body>", f"<script>{DRIVER}</script>"), "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    seen = json.loads(html.unescape(re.search("<body>(.*})", dom)[1]))

    shown = HOSTILE.replace("\u202e", r"\u202e")
    assert 5 < seen["drawn"] < 50
    assert f"Input{shown}{shown}" in seen["details"]
    assert str(2**62 + 1) in seen["details"]
    assert seen["collapsed"] == [shown, "step", "filler 5"]
    assert seen["failover"].startswith(f"chat down{shown}failed over")
    assert (seen["last"], seen["roots"]) == ("filler 1000", [shown])
    assert (seen["images"], seen["title"]) == (0, shown)
