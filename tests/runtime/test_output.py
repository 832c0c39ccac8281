import dataclasses

import pytest

from agent_otel import Agent, OutputError
from agent_otel.testing import ScriptedModel, call, reply

from .support import add, results, scripted


@dataclasses.dataclass
class Total:
    amount: int


def test_typed_output_works_with_tools(run, traces):
    result = run(
        scripted(call("add", a=1, b=2), '{"amount": 3}', tools=[add], output_type=Total), "go"
    )
    assert result.output == Total(3)
    assert traces.all("chat m")[0].attributes["gen_ai.output.type"] == "json"


def test_invalid_output_goes_back_to_the_model_even_after_the_last_step():
    model = ScriptedModel(['{"amount": "three"}', '{"amount": 3}'])
    result = Agent(model, name="a", output_type=Total, max_steps=1).run_sync("go")

    assert (result.output, result.stop_reason) == (Total(3), "completed")
    assert "amount" in model.requests[1].messages[-1].text


@pytest.mark.parametrize("script", [["no"] * 3, [reply('{"amo', finish_reason="length")]])
def test_output_that_never_fits_raises(script):
    with pytest.raises(OutputError) as raised:
        scripted(*script, output_type=Total).run_sync("go")
    assert raised.value.messages[-1].role == "assistant"


def test_a_typed_sub_agent_gives_its_parent_json():
    child = scripted('{"amount": 3}', name="adder", output_type=Total)
    result = scripted(call("adder", prompt="x"), "3", tools=[child.as_tool()]).run_sync("go")
    assert results(result.messages)[0].content == '{"amount":3}'


def test_a_remark_before_the_answer_costs_no_repair():
    agent = scripted(["Let me add that up.", '{"amount": 3}'], output_type=Total)
    assert agent.run_sync("go").output == Total(3)
