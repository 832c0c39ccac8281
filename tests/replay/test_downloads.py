"""The demo's trace, as real backends gave it back, both shows and replays."""

import re
from pathlib import Path

import pytest

from agent_otel.cli import demo, main
from agent_otel.testing import ScriptedModel

FILES = [Path(__file__).parent / "downloads" / name for name in ("tempo.json", "jaeger.json")]
pytestmark = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


def test_it_shows(path, capsys):
    assert main(["show", str(path)]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"chat gpt-5.4 .* ERROR server_error, failed over", shown)
    assert re.search(r"tool_search .* found issue_refund, get_refund_policy", shown)
    assert re.search(r"Total +9,238 +97 +\$0.0267\n", shown)


async def test_it_replays(path):
    model = ScriptedModel.from_trace(path)
    result = await demo.support_agent([model], model).run(model.prompt)
    model.assert_finished()
    assert result.text == "Order 41 was charged $49 twice. I have refunded the second charge."
    assert (result.usage.input_tokens, result.model) == (9238, "claude-sonnet-4-6")
