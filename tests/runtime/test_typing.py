"""A type checker sees the type of `result.output`."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import dataclasses, enum
from typing import TypedDict, assert_type
import attrs, pydantic
from agent_otel import Agent, RunResult, RunStream

@dataclasses.dataclass
class Data: n: int
@attrs.frozen
class Attrs: n: int
class Typed(TypedDict): n: int
class Model(pydantic.BaseModel): n: int
class Team(enum.Enum): BILLING = "billing"

async def interfaces(agent: Agent[Data]) -> None:
    assert_type((await agent.run("go")).output, Data)
    async with agent.stream("go") as events:
        assert_type(events.result.output, Data)
    with agent.stream_sync("go") as sync_events:
        assert_type(sync_events.result.output, Data)
    agent.run_sync("go", histroy=[])  # type: ignore[call-arg]

def widened(a: Agent[Data]) -> tuple[Agent[object], RunResult[object], RunStream[object]]:
    return a, a.run_sync("go"), a.stream("go")

plain = Agent("m", name="a").run_sync("go").output
assert_type(plain, str)
"""
KINDS = ["Data", "Attrs", "Typed", "Model", "Team", "int"]


def test_mypy_knows_every_kind_of_output(tmp_path):
    program = PROGRAM
    for number, kind in enumerate([*KINDS, *(f"list[{kind}]" for kind in KINDS)]):
        program += f'output{number} = Agent("m", name="a", output_type={kind}).run_sync().output\n'
        program += f"assert_type(output{number}, {kind})\n"
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "-c", program],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
