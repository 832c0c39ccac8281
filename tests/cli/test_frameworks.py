"""Other frameworks' spans read as the same run, for the commands and for the assertions."""

import json
import re
from pathlib import Path

import pytest

from agent_otel.testing import Traces
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.files import read_traces
from tests.cli.otlp import chat, document, span, write

FOLDER = Path(__file__).parent / "frameworks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
NO_AGENT = ("anthropic_sdk", "openai_sdk", "llamaindex")
CONTENT = re.compile(r"messages|\.prompt\.|\.completion\.\d\.(?!fin)|put\.value|arguments|\.input$")


@pytest.mark.parametrize("name", NAMES)
def test_each_file_is_the_same_run(cli, name):
    [run] = cli("show", FOLDER / f"{name}.json", "--json")["runs"]
    expected = {
        "agent": None if name.startswith(NO_AGENT) else "support",
        "status": "ok",
        "model_calls": 2,
        "input_tokens": 2200,
        "output_tokens": 80,
        "cache_read_tokens": 1400,
        "tool_calls": [{"name": "issue_refund", "arguments": {"order": 41}}],
        "findings": [],
    }
    assert {key: run[key] for key in expected} == expected
    assert run["cost_usd"] == 0.00355 or (name.startswith(("adk", "anthropic")) and run["cost_usd"])


@pytest.mark.parametrize("name", NAMES)
def test_each_file_gives_the_conversation_once(name):
    [run] = read_runs(read_traces(FOLDER / f"{name}.json"))
    parts = [p for turn in run.conversation for m in turn.sent + turn.answered for p in m["parts"]]
    assert [part["type"] for part in parts] == ["text", "tool_call", "tool_call_response", "text"]
    assert (parts[0]["content"], parts[-1]["content"]) == ("Refund order 41", "Refunded.")


@pytest.mark.parametrize("name", NAMES)
def test_assertions_see_what_the_run_did(name):
    traces = Traces.from_file(FOLDER / f"{name}.json")
    traces.assert_tool_called("issue_refund", order=41)
    traces.assert_tool_not_called("delete_account")
    traces.assert_order("issue_refund")
    traces.assert_at_most(tokens=2280, cost_usd=0.005, steps=2)
    traces.assert_no_findings()
    traces.assert_tree(traces.tree())
    for claim in (
        lambda: traces.assert_tool_not_called("issue_refund"),
        lambda: traces.assert_tool_called("issue_refund", order=42),
        lambda: traces.assert_at_most(tokens=2279),
        lambda: traces.assert_at_most(cost_usd=0),
        lambda: traces.assert_at_most(steps=1),
    ):
        with pytest.raises(AssertionError):
            claim()


@pytest.mark.parametrize("name", NAMES)
def test_without_content_the_refund_is_still_not_denied(name, tmp_path):
    def without_content(fields):
        kept = [item for item in fields.get("attributes", ()) if not CONTENT.search(item["key"])]
        return {**fields, "attributes": kept, "events": []} if "spanId" in fields else fields

    bare = json.loads((FOLDER / f"{name}.json").read_bytes(), object_hook=without_content)
    (tmp_path / "bare.json").write_text(json.dumps(bare))
    traces = Traces.from_file(tmp_path / "bare.json")
    traces.assert_at_most(tokens=2280)
    with pytest.raises(AssertionError):
        traces.assert_tool_not_called("issue_refund")


def figures(cli, folder, *spans):
    runs = cli("show", write(folder, *spans), "--json")["runs"]
    return [(run["agent"], run["model_calls"], run["input_tokens"]) for run in runs]


def test_parallel_calls_that_look_alike_are_all_counted(cli, tmp_path):
    calls = [chat(n, "m", 1, (1, 9), (100, 5)) for n in (2, 3, 4)]
    assert figures(cli, tmp_path, span(1, "best of three"), *calls) == [(None, 3, 300)]


def test_a_wrapper_around_several_calls_is_not_one_more(cli, tmp_path):
    calls = [chat(2, "m", 1, (1, 4), (100, 5)), chat(3, "m", 1, (5, 9), (200, 5))]
    assert figures(cli, tmp_path, chat(1, "m", None, (0, 9), (200, 5)), *calls) == [(None, 2, 300)]


def test_a_handoff_inside_a_workflow_is_one_run(cli, tmp_path):
    spans = [
        span(1, "invoke_workflow desk"),
        span(2, "invoke_agent triage", 1, (0, 4)),
        chat(3, "m", 2, (1, 2), (100, 5)),
        span(4, "invoke_agent billing", 1, (5, 9)),
        chat(5, "m", 4, (6, 7), (200, 5)),
    ]
    assert figures(cli, tmp_path, *spans) == [("triage", 2, 300)]


def test_an_agent_whose_model_is_not_traced_has_no_totals(cli, tmp_path):
    assert figures(cli, tmp_path, span(1, "invoke_agent quiet")) == [("quiet", 0, None)]
    with pytest.raises(AssertionError, match="no model call of quiet was traced"):
        Traces.from_file(tmp_path / "trace.json").assert_at_most(tokens=1)


def test_a_cache_that_was_counted_apart_is_added_to_the_input(cli, tmp_path):
    usage = {"gen_ai.usage.prompt_tokens": 4, "gen_ai.usage.cache_read_input_tokens": 1000}
    assert figures(cli, tmp_path, span(1, "chat claude", attributes=usage)) == [(None, 1, 1004)]


@pytest.mark.parametrize(
    "content", ["[", "[1, null]", '{"parts": 7}', '[{"parts": [{"type": 1}], "tool_calls": 3}]', 5]
)
def test_content_of_any_shape_is_no_crash(cli, tmp_path, content):
    keys = ("input.messages", "output.messages", "system_instructions", "tool.definitions")
    odd = span(1, "chat m", attributes={f"gen_ai.{key}": content for key in keys})
    path = tmp_path / "odd.json"
    path.write_text(json.dumps(document(odd)))
    assert "They make the same moves" in cli("diff", path, path)
