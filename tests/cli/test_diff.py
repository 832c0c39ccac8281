"""`agent-otel diff` says where two runs part, and claims no change that noise explains."""

import json
import random

import pytest

from agent_otel import Agent, Price, Usage
from agent_otel.telemetry.trace_files import to_otlp_json
from agent_otel.testing import ScriptedModel, call, capture, reply
from agent_otel.traces.arrange import traces_of
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.diff import compare_sets
from agent_otel.traces.files import parse_spans
from tests.cli.otlp import chat, document, span, write

RULES = "You work in a shop. " * 20


def lookup(order: int) -> str:
    return "paid"


def refund(order: int) -> str:
    return "refunded"


@pytest.fixture
def record(tmp_path):
    def record(name, script, instructions=RULES, tools=(lookup, refund), content=True):
        script = [reply(entry, usage=Usage(100, 10)) for entry in script]
        model = ScriptedModel(script, model="m", price=Price(10, 100))
        agent = Agent(model, name="support", instructions=instructions, tools=tools)
        with capture() as traces:
            agent.run_sync("Refund order 41", capture_content=content)
        (tmp_path / name).write_bytes(to_otlp_json(traces.spans))
        return tmp_path / name

    return record


def test_two_runs_part_at_their_first_different_move(cli, record):
    a = record("a", [call("lookup", order=41), call("refund", order=41), "Done."])
    b = record("b", [call("lookup", order=41), "No."], RULES + "Never refund.", [lookup])
    found = cli("diff", a, b, "--json")
    assert (found["parting"]["after"], found["parting"]["b"]["text"][-5:]) == (4, '"No."')
    assert found["instructions"] == [f"-{RULES}", f"+{RULES}Never refund."]
    assert [line[:7] for line in found["tools"]] == [" lookup", "-refund"]
    assert '-call refund {"order":41}' in found["calls"]
    assert found["figures"]["cost_usd"] == {"a": 0.006, "b": 0.004}
    assert "in a shop. Never refund.\n" in cli("diff", a, b)


def test_the_order_of_parallel_calls_and_capture_itself_are_no_difference(cli, record):
    both = [call("lookup", order=41), call("refund", order=41)]
    a, b = record("a", [both, "Done."]), record("b", [both[::-1], "Done."], content=False)
    found = cli("diff", a, b, "--json")
    assert (found["parting"], found["calls"], found["instructions"]) == (None, [], None)


def runs(pick, count, *, steps=3, passing=0.5):
    spans = []
    for number in range(1, count + 1):
        passed = {"gen_ai.evaluation.score.value": float(pick.random() < passing)}
        one = [
            span(1, "invoke_agent a", None, (0, pick.randint(500, 3000))),
            span(2, "score", 1, attributes={"gen_ai.evaluation.name": "passed", **passed}),
            *(
                chat(n, "m", 1, (n, n + 1), (pick.randint(500, 1500), 10), pick.random())
                for n in range(3, 3 + pick.randint(steps - 1, steps + 1))
            ),
        ]
        spans += [{**each, "traceId": f"{number:032x}"} for each in one]
    return spans


def test_two_sets_differ_in_what_was_changed(cli, tmp_path):
    pick = random.Random(1)
    for name, options in {"a": {}, "b": {"steps": 5, "passing": 1}}.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name, *runs(pick, 20, **options))
    changes = cli("diff", tmp_path / "a", tmp_path / "b", "--json")["changes"]
    verdicts = {change["name"]: change["verdict"] for change in changes}
    named = [verdicts[name] for name in ("model_calls", "score passed", "seconds", "errors")]
    assert named == ["higher", "higher", "noise", "same"]
    lines = cli("diff", tmp_path / "a", tmp_path / "b").splitlines()
    assert "A: 20 runs" in lines[0] and lines[1].count("+/-") == 2


@pytest.mark.parametrize("count", [2, 12])
def test_sets_from_one_program_are_rarely_said_to_differ(count):
    pick = random.Random(count)

    def sample():
        data = json.dumps(document(*runs(pick, count))).encode()
        return read_runs(traces_of(parse_spans(data)))

    trials = [{change.verdict for change in compare_sets(sample(), sample())} for _ in range(40)]
    assert sum(bool(verdicts & {"higher", "lower"}) for verdicts in trials) <= 2


def test_a_file_without_runs_is_one_line(failure, tmp_path):
    path = write(tmp_path, span(1, "GET /"))
    assert "has no run" in failure("diff", path, path)


def test_runs_may_nest_deeper_than_the_stack(cli, tmp_path):
    names = ["invoke_agent helper", "execute_tool ask"]
    nested = [span(n + 1, names[n % 2], n) for n in range(3001)]
    for model in "ab":
        spans = document(*nested, chat(9000, model, 3001, (1, 2)))
        (tmp_path / model).write_text(json.dumps(spans))

    parting = cli("diff", tmp_path / "a", tmp_path / "b", "--json")["parting"]

    assert parting["after"] == 1500
    assert (parting["a"]["text"], parting["b"]["text"]) == ("chat a", "chat b")
