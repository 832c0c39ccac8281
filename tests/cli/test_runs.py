"""`agent-otel runs`, and runs that are unfinished, taken up again or scored."""

import json
import re

import pytest

from agent_otel.cli import main
from agent_otel.traces import shares
from tests.cli.otlp import EPOCH, attribute, chat, document, span, write
from tests.export.servers import python

OURS = {"agent_otel.invocation.id": "run-1"}
RUN = {**OURS, "gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support"}


def in_trace(number, *spans):
    return [{**each, "traceId": f"{number:032x}"} for each in spans]


def simple_run(number, agent="support", *, cost=0.5, failed=False, tenant="acme", ms=100):
    return in_trace(
        number,
        chat(2, "big", 1, (0, 40), (1000, 10), cost),
        span(3, "execute_tool refund", 1, (40, 50), failed=failed),
        span(1, f"invoke_agent {agent}", None, (0, ms), {"tenant": tenant}, failed=failed),
    )


@pytest.fixture
def traffic(tmp_path):
    spans = [s for n in range(1, 21) for s in simple_run(n, ms=100 * n, failed=n == 3)]
    return write(tmp_path, *spans, *simple_run(21, "billing", cost=None, tenant="zeta"))


def test_each_run_has_a_line(cli, traffic):
    assert len(cli("runs", traffic).splitlines()) == 22
    assert cli("runs", traffic, "--failed").splitlines()[1].split() == (
        f"2023-11-14 22:13:20 {3:032x} support error 300 ms 1 1 1,000 10 0% $0.5000".split()
    )
    assert cli("runs", traffic, "--since", "1h").endswith(" UTC until now.\n")
    assert cli("runs", traffic, "--json") == cli("show", traffic, "--json")


def test_groups_have_counts_percentiles_and_sums(cli, traffic):
    assert cli("runs", traffic, "--by", "agent") == (
        "agent    Runs  Errors     p50     p95  Tokens in  Tokens out  Cached      Cost\n"
        "support    20       1  1.00 s  1.90 s     20,000         200      0%  $10.0000\n"
        "billing     1       0  100 ms  100 ms      1,000          10      0%         ?\n"
    )


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("tenant", [("acme", 20, 1, 10), ("zeta", 1, 0, None)]),
        ("service.name", [("shop", 21, 1, None)]),
        ("model", [("big", 21, 0, None)]),
        ("gen_ai.request.model", [("big", 21, 0, None)]),
        ("tool", [("refund", 21, 1, 0)]),
        ("absent", [(None, 21, 1, None)]),
    ],
)
def test_a_sum_with_an_unknown_part_is_no_total(cli, traffic, key, expected):
    groups = cli("runs", traffic, "--by", key, "--json")["groups"]
    assert [(g["value"], g["count"], g["errors"], g["cost_usd"]) for g in groups] == expected


def test_traces_spread_over_a_large_file_count_once_in_any_number_of_shares(tmp_path):
    runs = [simple_run(n) for n in range(1, 301)]
    lines = [json.dumps(document(run[at])) for at in range(2) for run in runs[:100]]
    lines += [json.dumps(document(*run)) for run in runs[100:]]
    lines += [json.dumps(document(run[2])) for run in runs[:100]]
    (tmp_path / "big.jsonl").write_text("\n".join(lines))
    for most in (1, 3):
        parts = shares.shares_of([tmp_path / "big.jsonl"], most, least_bytes=1)
        sizes = [
            len(trace.spans) for part in parts for some in part.traces(print) for trace in some
        ]
        assert (len(parts), sizes) == (most, [3] * 300)


def test_the_processes_that_share_a_large_file_add_up(tmp_path, capsys):
    runs = [simple_run(n, failed=n == 40, tenant="x" * 2**20) for n in range(1, 41)]
    (tmp_path / "big.jsonl").write_text("\n".join(json.dumps(document(*run)) for run in runs))
    arguments = ("runs", tmp_path / "big.jsonl", "--by", "agent", "--json")
    [group] = json.loads(python("-m", "agent_otel.cli", *arguments, env={}).stdout)["groups"]
    assert (group["count"], group["errors"], group["cost_usd"]) == (40, 1, 20)
    with open(tmp_path / "big.jsonl") as file:  # A file that only this process has.
        (link := tmp_path / "link").symlink_to(f"/dev/fd/{file.fileno()}")
        for path in (link, link.readlink()):
            assert main(["runs", str(path), *arguments[2:]]) == 0
            assert json.loads(capsys.readouterr().out)["groups"] == [group]


def stuck_in_a_tool():
    """What a process that was killed after 20 s had exported."""
    above = [
        ("invoke_agent support", RUN),
        ("step", OURS),
        ("execute_tool charge", {**OURS, "gen_ai.operation.name": "execute_tool"}),
    ]
    listed = [
        {"id": f"{n:016x}", "name": name, "start": EPOCH, "attributes": attributes}
        | {"parent_id": f"{n - 1:016x}" if n > 1 else None}
        for n, (name, attributes) in enumerate(above, 1)
    ]
    running = {**OURS, "tenant": "acme", "agent_otel.running.spans": [*map(json.dumps, listed)]}
    return [
        chat(7, "big", 2, (0, 5), (100, 10), 0.5),
        span(8, "running", 3, (10_000, 10_000), running),
        span(9, "running", 3, (20_000, 20_000), running),
    ]


def test_a_killed_run_is_unfinished_in_its_tool(cli, tmp_path):
    path = write(tmp_path, *stuck_in_a_tool())
    [run] = cli("runs", path, "--failed", "--json")["runs"]
    [finding] = run["findings"]
    assert (run["agent"], run["status"], run["cost_usd"]) == ("support", "unfinished", 0.5)
    assert (finding["kind"], finding["span_id"], finding["seconds"]) == (
        "unfinished",
        f"{3:016x}",
        20,
    )
    shown = cli("show", path)
    assert re.search(r"execute_tool charge +█+ +20.00 s  unfinished", shown)
    assert "running" not in shown
    assert "acme" in cli("runs", path, "--by", "tenant")


def test_a_run_that_was_killed_outside_a_tool_has_only_a_partial_total(cli, tmp_path):
    answered = chat(7, "big", 2, (0, 5), (100, 10), 0.5)
    answered["attributes"] += [attribute(*item) for item in OURS.items()]
    path = write(tmp_path, answered)
    [run] = cli("runs", path, "--json")["runs"]
    assert (run["status"], run["input_tokens"], run["cost_usd"]) == ("unfinished", None, None)
    assert len(re.findall(r"100\+ +10\+ +\$0.5000\+", cli("show", path))) == 3


def test_a_slow_run_that_ended_is_an_ordinary_one(cli, tmp_path):
    ended = [
        span(3, "execute_tool charge", 2, (0, 25_000), OURS),
        span(2, "step", 1, (0, 25_000), OURS),
        span(1, "invoke_agent support", None, (0, 25_000), RUN),
    ]
    [run] = cli("show", write(tmp_path, *stuck_in_a_tool(), *ended), "--json")["runs"]
    assert (run["status"], run["findings"], len(run["tool_calls"])) == ("ok", [], 1)


def test_spans_cut_short_by_a_signal_are_unfinished_and_not_errors(cli, tmp_path):
    cut = {"error.type": "cut_short"}
    path = write(
        tmp_path,
        span(1, "invoke_agent support", None, attributes=RUN | cut, failed=True),
        span(2, "execute_tool charge", 1, attributes=OURS | cut, failed=True),
    )
    [run] = cli("show", path, "--json")["runs"]
    assert (run["status"], [f["span_id"] for f in run["findings"]]) == ("unfinished", [f"{2:016x}"])


def attempts():
    """A run that failed, and was taken up again in another trace. Its total counts both."""
    first = in_trace(
        1,
        span(1, "invoke_agent support", None, (0, 10), RUN, failed=True),
        chat(2, "big", 1, (1, 9), (100, 10), 0.5),
    )
    total = {"agent_otel.usage.input_tokens": 300}
    second = in_trace(
        2,
        span(3, "invoke_agent support", None, (5000, 5010), RUN | total),
        chat(4, "big", 3, (5001, 5009), (200, 20), 0.25),
    )
    second[0]["links"] = [{"traceId": f"{1:032x}", "spanId": f"{1:016x}"}]
    return first, second


@pytest.mark.parametrize("command", ["show", "runs"])
def test_the_attempts_of_a_durable_run_are_one_run(cli, tmp_path, command):
    for number, spans in enumerate(attempts()):
        (tmp_path / f"{number}.json").write_text(json.dumps(document(*spans)))
    [run] = cli(command, tmp_path, "--json")["runs"]
    figures = [run[key] for key in ("status", "attempts", "input_tokens", "cost_usd", "seconds")]
    assert figures == ["ok", 2, 300, 0.75, 0.02]


def test_agents_nested_a_thousand_deep_are_one_run(cli, tmp_path):
    nested = [span(n + 1, f"invoke_agent a{n}", n) for n in range(1500)]
    [run] = cli("show", write(tmp_path, *nested), "--json")["runs"]
    assert run["agent"] == "a1499"


def test_runs_that_only_share_an_id_stay_apart(cli, tmp_path):
    first, second = attempts()
    del second[0]["links"]
    runs = cli("show", write(tmp_path, *first, *second), "--json")["runs"]
    # The second now claims more tokens than its calls have, so some of them were lost.
    assert [run["input_tokens"] for run in runs] == [100, None]


def test_a_late_score_belongs_to_its_run_and_does_not_stretch_it(cli, tmp_path):
    verdict = {"gen_ai.evaluation.name": "thumbs", "gen_ai.evaluation.score.value": -1.0}
    score = in_trace(1, span(9, "score thumbs", 1, (10**8, 10**8), verdict))
    path = write(tmp_path, *simple_run(1), *score)
    [run] = cli("show", path, "--json")["runs"]
    assert [(score["name"], score["value"]) for score in run["scores"]] == [("thumbs", -1)]
    assert re.search(r"UTC, 100 ms, 4 spans.*thumbs: -1", cli("show", path), re.S)
    assert cli("show", write(tmp_path, *score), "--json")["runs"] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["runs"], "a file or a folder, or --from"),
        (["runs", "."], "no .json or .jsonl file"),
        (["runs", "absent.json"], "No such file"),
        (["show", "ab" * 16], "add --from URL"),
    ],
)
def test_a_missing_source_is_one_line(failure, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in failure(*arguments)
