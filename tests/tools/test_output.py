"""Typed output: schemas and parsing."""

import dataclasses
import enum
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import attrs
import jsonschema
import msgspec
import pydantic
import pytest

from agent_otel import Agent, ConfigurationError
from agent_otel.schema import dialects
from agent_otel.schema.output import OutputSchema
from agent_otel.testing import ScriptedModel


class Mood(enum.Enum):
    CALM = "calm"
    CROSS = "cross"


@dataclasses.dataclass
class Ticket:
    title: str
    mood: Mood = Mood.CALM


@attrs.frozen
class Tree:
    value: int
    children: list["Tree"] = attrs.Factory(list)  # noqa: UP037


class Verdict(TypedDict):
    reasoning: str
    answer: bool


class Sparse(TypedDict):
    note: NotRequired[str]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, ge=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]

CASES = [
    (Ticket, {"title": "Hi", "mood": "cross"}, Ticket("Hi", Mood.CROSS)),
    (Tree, {"value": 1, "children": [{"value": 2, "children": []}]}, Tree(1, [Tree(2)])),
    (Verdict, {"reasoning": "so", "answer": True}, {"reasoning": "so", "answer": True}),
    (Cat, {"kind": "cat", "lives": 3}, Cat(kind="cat", lives=3)),
    (Pet, {"value": {"kind": "dog"}}, Dog(kind="dog")),
    (list[Dog], {"value": [{"kind": "dog"}]}, [Dog(kind="dog")]),
    (list[Tree], {"value": [{"value": 1, "children": []}]}, [Tree(1)]),
    (Mood, {"value": "calm"}, Mood.CALM),
    (Literal["yes", "no"], {"value": "no"}, "no"),
    (int, {"value": 3}, 3),
    (Ticket | None, {"value": None}, None),
]


def strict(kind):
    return dialects.output_schema(OutputSchema(kind), dialects.OPENAI)


def nodes(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from nodes(child)


@pytest.mark.parametrize(("kind", "answer", "expected"), CASES)
def test_an_answer_that_fits_the_schemas_becomes_an_instance(kind, answer, expected):
    output = OutputSchema(kind)
    assert output.schema["type"] == strict(kind)["type"] == "object"
    assert output.name.isidentifier()
    jsonschema.validate(answer, output.schema)
    jsonschema.validate(answer, strict(kind))
    model = ScriptedModel([pydantic.TypeAdapter(Any).dump_json(answer).decode()])
    assert Agent(model, name="clerk", output_type=kind).run_sync("Go").output == expected


@pytest.mark.parametrize("kind", [case[0] for case in CASES])
def test_strict_schemas_close_each_object_and_require_each_field(kind):
    for node in nodes(strict(kind)):
        assert not node.keys() & {"default", "oneOf", "discriminator"}
        if node.get("type") == "object":
            assert node["additionalProperties"] is False
            assert node["required"] == list(node["properties"])


@pytest.mark.parametrize("kind", [dict[str, int], list[Any], tuple[int, str], Sparse, list])
def test_types_that_strict_mode_would_narrow_have_no_strict_schema(kind):
    assert strict(kind) is None


def test_fields_keep_their_written_order():
    assert list(OutputSchema(Verdict).schema["properties"]) == ["reasoning", "answer"]


def test_an_answer_may_use_the_plain_names_of_an_unenforced_schema():
    output = OutputSchema(TypedDict("Statement", {"Account Number": dict}))
    (shown,) = dialects.tool_schema(output.schema, dialects.OPENAI)["properties"]
    assert output.parse(f'{{"{shown}": {{}}}}') == {"Account Number": {}}


def test_a_type_is_described_once():
    assert OutputSchema(list[Ticket]).schema is OutputSchema(list[Ticket]).schema


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (list[int], "[1, 2]", [1, 2]),
        (Mood, '"calm"', Mood.CALM),
        (Mood, "calm\n", Mood.CALM),
        (Ticket | None, '{"title": "Hi"}', Ticket("Hi")),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (Ticket, '```json\n{"title": "a ``` b"}\n```', Ticket("a ``` b")),
        (Ticket, 'Here it is:\r\n```\r\n{"title": "Hi"}\r\n```\r\nAnything else?', Ticket("Hi")),
        (Ticket, '<think>```json\n{"title": "A"}\n```</think>\n{"title": "B"}', Ticket("B")),
        (Ticket, 'Or {"title": "A"}?</think>```json\n{"title": "B"}\n```', Ticket("B")),
        (Mood, "[THINK]cross?[/THINK]calm", Mood.CALM),
        (Ticket, '```json\n{"title": "</think>"}\n```', Ticket("</think>")),
        (Ticket, '{"title": "\\ud83e"}', Ticket("\ufffd")),
    ],
)
def test_unwrapped_and_fenced_answers_are_read(kind, text, expected):
    assert OutputSchema(kind).parse(text) == expected


@pytest.mark.parametrize(
    ("kind", "text", "problem"),
    [
        (Ticket, "Sorry.", "not valid JSON"),
        (Ticket, '{"title": "x"', "not valid JSON"),
        (Ticket, '<think>\n```json\n{"title": "A"}\n```', "never closed"),
        (Ticket, "{}", "missing required field `title`"),
        (Ticket, '{"title": "x", "mod": "cross"}', "Unknown field `mod`"),
        (list[Ticket], '{"value": [{"title": 1}]}', r"\$.value\[0\].title"),
        (Cat, '{"kind": "cat", "lives": 0}', r"greater than or equal to 1 - at `\$.lives`"),
        pytest.param(list[Any], "[" * 100_000, "too deeply", id="deep"),
    ],
)
def test_a_bad_answer_says_what_to_repair(kind, text, problem):
    with pytest.raises(ValueError, match=problem):
        OutputSchema(kind).parse(text)


@pytest.mark.parametrize("kind", [Agent, {"type": "object"}, "Ticket", Ticket("Hi"), 3])
def test_a_type_without_a_schema_is_refused_when_the_agent_is_built(kind):
    with pytest.raises(ConfigurationError, match="output_type"):
        Agent(ScriptedModel([]), name="clerk", output_type=kind)


class Card(msgspec.Struct, tag=True):
    last_digits: str = ""


class Cash(msgspec.Struct, tag=True):
    change: int = 0


@pytest.mark.parametrize(
    ("kind", "good", "expected"),
    [
        (tuple[int, Cash], '[1, {"type": "Cash", "change": 5}]', (1, Cash(5))),
        (list[Card | Cash | None], '[null, {"type": "Cash", "change": 5}]', [None, Cash(5)]),
    ],
)
def test_a_misspelt_field_in_a_tuple_or_a_tagged_union_is_refused(kind, good, expected):
    assert OutputSchema(kind).parse(good) == expected
    with pytest.raises(ValueError, match="Unknown field `chnage`"):
        OutputSchema(kind).parse(good.replace("change", "chnage"))
