"""`agent-otel show`: the waterfall, the totals, and text that stays text."""

import json
import os
import re
import subprocess
import sys

import pytest

from agent_otel.cli import main
from tests.cli.otlp import attribute, chat, document, span, write

STEP = {"agent_otel.step.number": 0}
RUN = [
    span(1, "invoke_agent boss", None, (0, 800), {"gen_ai.usage.input_tokens": 9999}),
    span(2, "step", 1, (0, 800), STEP),
    chat(3, "down", 2, (0, 100), failed=True),
    chat(4, "big", 2, (100, 200), (1000, 10), 0.5),
    span(5, "execute_tool ask", 2, (200, 800)),
    span(6, "invoke_agent helper", 5, (200, 600)),
    chat(7, "big", 6, (200, 600), (200, 20), 0.25),
    span(8, "invoke_agent helper", 5, (400, 800)),
    chat(9, "local", 8, (400, 800), (30, 3)),
]


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    def show(*spans):
        monkeypatch.setenv("COLUMNS", "80")
        assert main(["show", str(write(tmp_path, *spans))]) == 0
        return capsys.readouterr().out

    return show


def command(*arguments):
    return [sys.executable, "-m", "agent_otel.cli", *map(str, arguments)]


def test_the_waterfall_and_totals_count_each_token_once(show):
    """Parallel sub-agents leave their parent's own time once, and an unknown cost is not 0."""
    expected = """\
Trace 0af7651916cd43dd8448eb211c80319c, 2023-11-14 22:13:20 UTC, 800 ms, 9 spans
invoke_agent boss             ████████████████   800 ms
└─ step                       ████████████████   800 ms
   ├─ chat down               ██··············   100 ms  ERROR, failed over
   ├─ chat big                ··██············   100 ms  1,000 / 10 tokens, $0.5000
   └─ execute_tool ask        ····████████████   600 ms
      ├─ invoke_agent helper  ····████████····   400 ms
      │  └─ chat big          ····████████····   400 ms  200 / 20 tokens, $0.2500
      └─ invoke_agent helper  ········████████   400 ms
         └─ chat local        ········████████   400 ms  30 / 3 tokens

Agent    Runs  Errors  Own time  Tokens in  Tokens out      Cost
helper      2       0    800 ms        230          23  $0.2500+
boss        1       0    200 ms      1,000          10   $0.5000

Model   Calls  Errors      Time  Tokens in  Tokens out      Cost
big         2       0    500 ms      1,200          30   $0.7500
local       1       0    400 ms         30           3         ?
down        1       1    100 ms          -           -         -

Tool    Calls  Errors      Time  Tokens in  Tokens out      Cost
ask         1       0    600 ms        230          23  $0.2500+

Total                                1,230          33  $0.7500+
"""
    assert show(*RUN).startswith(expected)


def test_unknown_tokens_are_not_zero(show):
    assert re.search(r"Total +\? +\? +\?\n", show(chat(1, "quiet", None, (0, 1))))


def test_a_call_that_a_second_library_also_traced_counts_once(show):
    shown = show(chat(1, "m", None, (0, 9), (100, 5)), chat(2, "m", 1, (1, 8), (100, 5)))
    assert re.search(r"Total +100 +5 ", shown)


def test_thousands_of_calls_at_once_are_paired_by_their_ids(show):
    calls = [chat(n + 1, "m", None, (0, 9), (10, 1)) for n in range(3000)]
    for number, call in enumerate(calls):
        call["attributes"].append(attribute("gen_ai.response.id", f"reply-{number % 2000}"))
    assert re.search(r"Total +20,000 +2,000 ", show(*calls))


def test_calls_are_paired_though_a_server_repeats_its_id(cli, tmp_path):
    calls = [chat(n + 1, model, None, (n, 9), (10, 1)) for n, model in enumerate("aabb")]
    for call in calls:
        call["attributes"].append(attribute("gen_ai.response.id", "same"))
    trace = document(*calls)
    trace["resourceSpans"][0]["scopeSpans"][0]["scope"] = {"name": "library"}
    (tmp_path / "trace").write_text(json.dumps(trace))
    assert re.search(r"Total +20 +2 ", cli("show", tmp_path / "trace"))


def test_a_missing_parent_is_pointed_out(show):
    assert "parent missing" in show(span(1, "GET /", 7))


def test_controls_in_a_trace_are_printed_as_escapes(show):
    hostile = "\x1b[2J\x9b\x07\r\n\u202e\u2066\u2028"
    attributes = {"error.type": hostile, "gen_ai.tool.name": hostile}
    shown = show(span(1, f"execute_tool {hostile}é", attributes=attributes, failed=True))
    assert all(line.isprintable() for line in shown.split("\n"))
    assert r"execute_tool \x1b[2J\x9b\x07\r\n\u202e\u2066\u2028é" in shown


def test_wide_letters_keep_the_bars_in_line(show):
    lines = show(span(1, "abcdefg"), span(2, "退款", 1)).splitlines()
    assert (lines[1][:10], lines[2][:8]) == ("abcdefg  █", "└─ 退款  █")


def test_depth_does_not_widen_lines(show):
    lines = show(*[span(n + 1, "link", n) for n in range(2000)]).strip().splitlines()
    assert "[1999] link" in lines[-1]
    assert max(map(len, lines)) < 100


def test_an_ascii_terminal_gets_ascii(tmp_path):
    path = write(tmp_path, span(1, "root"), span(2, "é退", 1))
    done = subprocess.run(
        command("show", path), capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert rb"`- \xe9\u9000  ####" in done.stdout


def test_a_closed_pipe_is_quiet_and_the_page_is_still_written(tmp_path):
    arguments = command("show", write(tmp_path, *RUN), "--html", tmp_path / "page.html")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert (tmp_path / "page.html").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.json"], "Cannot read absent.json: No such file"),
        (["trace.json", "--html", "no/page.html"], "there is no folder no"),
        (["trace.json", "--html", "./trace.json"], "would overwrite the trace"),
    ],
)
def test_a_bad_path_is_one_line(tmp_path, monkeypatch, capsys, arguments, cause):
    before = write(tmp_path, *RUN).read_bytes()
    monkeypatch.chdir(tmp_path)
    assert main(["show", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (tmp_path / "trace.json").read_bytes() == before
