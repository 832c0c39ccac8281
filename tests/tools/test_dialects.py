"""Any schema reaches each API in a form that it takes, and the original checks the arguments."""

import dataclasses
import datetime
import decimal
import enum
import json
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest

from agent_otel import Agent, Tool, tool
from agent_otel.schema import dialects
from agent_otel.schema.output import OutputSchema
from agent_otel.testing import FakeProvider, call
from tests.tools.helpers import agent_calling, ask, result_of
from tests.tools.schema_rules import assert_acceptable, subschemas

DIALECTS = [dialects.OPENAI, dialects.CLAUDE, dialects.BEDROCK, dialects.GEMINI]
FORMATS = ["openai", "chat", "anthropic", "gemini", "bedrock"]
REAL = json.loads(Path(__file__).with_name("mcp_schemas.json").read_text())
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def ready(schema, **options):
    return Tool("echo", "Echo.", schema, lambda **given: given, **options)


def one(field, **root):
    return {"type": "object", "properties": {"x": field}, **root}


def shape(kind, field):
    fields = {"kind": {"const": kind}, field: NUMBER}
    return {"properties": fields, "required": list(fields), "additionalProperties": False}


FILTER = {
    "anyOf": [
        TEXT,
        {"type": "object", "properties": {"not": {"$ref": "#/$defs/f"}}, "required": ["not"]},
    ]
}

# A schema, arguments that it allows, and arguments that it refuses.
CASES = {
    "either": (
        {"properties": {"a": TEXT, "b": TEXT}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": "x"},
        {},
    ),
    "tagged": (
        {
            "oneOf": [shape("circle", "radius"), {"$ref": "#/$defs/s"}],
            "$defs": {"s": shape("square", "side")},
        },
        {"kind": "square", "side": 1},
        {"kind": "circle", "side": 1},
    ),
    "all_of": (
        {"allOf": [one(TEXT, required=["x"]), {"properties": {"y": NUMBER}}]},
        {"x": "", "y": 1},
        {"y": 1},
    ),
    "root_ref": (
        {"$ref": "#/definitions/a", "definitions": {"a": one(TEXT)}},
        {"x": ""},
        {"x": 1},
    ),
    "condition": (
        one(NUMBER, **{"if": {"required": ["x"]}, "then": {"required": ["y"]}}),
        {"x": 1, "y": 1},
        {"x": 1},
    ),
    "limit_in_one_case": (
        one(NUMBER, **{"if": {"required": ["y"]}, "then": one({"maximum": 5})}),
        {"x": 9},
        {"x": 9, "y": 1},
    ),
    "not": (one(TEXT, **{"not": {"required": ["x"]}}), {}, {"x": ""}),
    "dependencies": (one(TEXT, dependencies={"x": ["y"]}), {"x": "", "y": 1}, {"x": ""}),
    "draft_3": (one(TEXT | {"required": True}), {"x": ""}, {}),
    "draft_4": (
        one({"minimum": 0, "exclusiveMinimum": True, "maximum": 1, "exclusiveMaximum": False}),
        {"x": 1},
        {"x": 0},
    ),
    "tuple": (
        one({"type": "array", "items": [TEXT, NUMBER], "additionalItems": False}),
        {"x": ["a", 1]},
        {"x": ["a", 1, 2]},
    ),
    "nullable": (one(TEXT | {"enum": ["a"], "nullable": True}), {"x": None}, {"x": "b"}),
    "gemini": (
        {"type": "OBJECT", "properties": {"x": {"type": "ARRAY", "maxItems": "1"}}},
        {"x": [1]},
        {"x": [1, 2]},
    ),
    "mistakes": (
        {
            "properties": {"x": "int", "y": {"type": "any", "enum": [], "description": None}},
            "required": ["x", "x", "z"],
        },
        {"x": 1, "y": [], "z": 0},
        {"x": "a", "z": 0},
    ),
    "null_fields": ({"properties": None, "maxProperties": 0}, {}, {"x": 1}),
    "pointer": (
        {"properties": {"x": NUMBER, "y": {"$ref": "#/properties/x", "title": "Y"}}},
        {"y": 1},
        {"y": ""},
    ),
    "anchor": (
        one({"$ref": "#n"}, **{"$defs": {"a b": NUMBER | {"$anchor": "n"}}}),
        {"x": 1},
        {"x": ""},
    ),
    "itself": (one({"$ref": "#"}), {"x": {"x": {}}}, {"x": {"x": 1}}),
    "loop": (
        one({"$ref": "#/$defs/f"}, **{"$defs": {"f": FILTER}}),
        {"x": {"not": {"not": "a"}}},
        {"x": {"not": {}}},
    ),
    "look_ahead": (one(TEXT | {"pattern": "^(?!no)"}), {"x": "yes"}, {"x": "no"}),
    "zod_optional": (one({"anyOf": [{"not": {}}, TEXT]}), {"x": ""}, {"x": 1}),
    "stray_fields": (one(TEXT | {"properties": {}, "required": ["a"]}), {"x": ""}, {"x": {}}),
    "keyword_names": (
        {"properties": {"type": TEXT, "items": NUMBER, "required": TEXT, "id": TEXT}},
        {"type": "", "items": 1, "required": "", "id": ""},
        {"items": ""},
    ),
    "by_pattern": (
        one({"patternProperties": {"^a": NUMBER}, "additionalProperties": False}),
        {"x": {"a1": 1}},
        {"x": {"b": 1}},
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_a_dialect_allows_what_the_original_does_and_the_original_decides(schema, good, bad):
    before = json.dumps(schema)
    made = ready(schema)
    for dialect in DIALECTS:
        sent = dialects.tool_schema(made.parameters, dialect)
        assert_acceptable(sent)
        jsonschema.validate(good, sent)
    assert json.loads(ask(made, **good).content) == good
    assert ask(made, **bad).is_error
    assert json.dumps(schema) == before


@pytest.mark.parametrize("format", FORMATS)
def test_one_request_carries_them_all(format):
    schemas = [case[0] for case in CASES.values()] + list(REAL["schemas"].values())
    fake = FakeProvider(format, ["Hello."])
    tools = [tool(ready(schema), name=f"t{n}") for n, schema in enumerate(schemas)]
    Agent(fake.model(), name="a", tools=tools).run_sync("Hi")
    sent = list(schemas_in(fake.requests[0]))
    assert len(sent) == len(schemas)
    for schema in sent:
        assert_acceptable(schema)


def schemas_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if key in ("parameters", "input_schema", "parametersJsonSchema", "json"):
            yield item
        elif isinstance(item, (dict, list)):
            yield from schemas_in(item)


def test_the_description_says_what_the_schema_no_longer_can():
    tagged, ahead = (
        dialects.tool_schema(CASES[name][0], dialects.CLAUDE) for name in ("tagged", "look_ahead")
    )
    assert list(tagged["properties"]) == ["kind", "radius", "side"]
    assert tagged["required"] == ["kind"]
    assert '{"required":["kind","side"],"values":{"kind":["square"]}}' in tagged["description"]
    assert ahead["properties"]["x"]["description"] == '{"pattern":"^(?!no)"}'


def test_gemini_gets_no_loop_of_required_fields():
    sent = dialects.tool_schema(CASES["loop"][0], dialects.GEMINI)
    assert not any(node.get("required") for node in subschemas(sent["$defs"]["f"]))


def test_a_reference_that_leads_nowhere_is_not_sent():
    sent = dialects.tool_schema(one({"$ref": "#/lost", "description": "X."}), dialects.GEMINI)
    assert sent == one({"description": "X."})


NAMES = {
    "page[size]": "page_size",
    "$top": "top_2",
    "top": "top",
    "名前": "field",
    "città": "citta",
}
NAMES["n" * 70] = "n" * 60


@pytest.mark.parametrize("format", FORMATS)
def test_illegal_names_are_shown_alike_to_every_model_and_mapped_back(format):
    seen = []
    schema = {"properties": dict.fromkeys(NAMES, NUMBER), "required": ["$top"]}
    made = ready(schema, needs_approval=lambda given: seen.append(given))
    fake = FakeProvider(format, [call("echo", **dict.fromkeys(NAMES.values(), 1)), "Done."])
    run = Agent(fake.model(), name="a", tools=[made]).run_sync("Go")
    (sent,) = schemas_in(fake.requests[0])
    assert (list(sent["properties"]), sent["required"]) == (list(NAMES.values()), ["top_2"])
    assert json.loads(result_of(run).content) == seen[0] == dict.fromkeys(NAMES, 1)


def test_a_field_may_come_under_either_name_but_not_both():
    def count(größe: int):
        return größe

    (shown,) = dialects.tool_schema(tool(count).parameters, dialects.CLAUDE)["properties"]
    assert ask(count, **{shown: 1}).content == ask(count, größe=1).content == "1"
    assert "are one field" in ask(count, größe=1, **{shown: 2}).content


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Node:
    label: str
    children: list["Node"]  # noqa: UP037 - programs still quote these


class Line(TypedDict):
    count: int


class Guest(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(pattern="^[A-Z]", min_length=2)]
    kind: Literal["guest"] = "guest"
    paid: decimal.Decimal | None = None
    host: "Guest | None" = None  # noqa: UP037


HINTS = [
    (bool, True),
    (int | None, None),
    (Literal["a", 1, None], None),
    (Colour, "red"),
    (list, [1, "a"]),
    (set[int], [1]),
    (tuple[int, str], [1, "a"]),
    (tuple[int, ...], [1, 2]),
    (dict, {"a": 1}),
    (dict[int, list[str]], {"1": ["a"]}),
    (Any, [None]),
    (bytes, "AA=="),
    (datetime.datetime, "2027-01-02T03:04:05Z"),
    (datetime.date | datetime.datetime, "2027-01-02"),
    (datetime.timedelta, "PT5S"),
    (decimal.Decimal, "1.5"),
    (uuid.UUID, str(uuid.UUID(int=1))),
    (Path, "a/b"),
    (Node, {"label": "a", "children": [{"label": "b", "children": []}]}),
    (Line, {"count": 1}),
    (Guest, {"name": "Ann", "kind": "guest", "paid": "2", "host": None}),
    (Annotated[float, msgspec.Meta(gt=0, multiple_of=0.5)], 1.5),
    (Annotated[list[int], pydantic.Field(min_length=2)], [1, 2]),
]


@pytest.mark.parametrize(("hint", "value"), HINTS, ids=[str(hint) for hint, _ in HINTS])
def test_every_kind_of_hint_has_a_form_in_every_dialect(hint, value):
    def take(x): ...

    take.__annotations__["x"] = hint
    assert not ask(take, x=value).is_error
    output = OutputSchema(hint)
    answer = value if isinstance(value, dict) else {"value": value}
    output.parse(json.dumps(answer))
    for dialect in DIALECTS:
        sent = dialects.tool_schema(tool(take).parameters, dialect)
        assert_acceptable(sent)
        jsonschema.validate({"x": value}, sent)
        if enforced := dialects.output_schema(output, dialect):
            jsonschema.validate(answer, enforced)


def record(count, hint, default=dataclasses.MISSING):
    fields = [(f"f{n}", hint, dataclasses.field(default=default)) for n in range(count)]
    return OutputSchema(dataclasses.make_dataclass("Record", fields))


def test_an_output_past_an_apis_limits_is_not_enforced():
    deep = int
    for level in range(11):
        deep = dataclasses.make_dataclass(f"Level{level}", [("inner", deep)])
    for output, dialect, enforced in [
        (record(24, int, 0), dialects.CLAUDE, True),
        (record(25, int, 0), dialects.CLAUDE, False),
        (record(16, int | None), dialects.CLAUDE, True),
        (record(17, int | None), dialects.CLAUDE, False),
        (record(25, int | None, None), dialects.CLAUDE_WIDE, True),
        (OutputSchema(Node), dialects.CLAUDE_WIDE, False),
        (OutputSchema(deep), dialects.OPENAI, False),
        (OutputSchema(deep), dialects.GEMINI, True),
    ]:
        assert (dialects.output_schema(output, dialect) is not None) == enforced


def test_an_equal_schema_is_translated_once():
    first, second = (dialects.tool_schema(one(dict(TEXT)), dialects.OPENAI) for _ in range(2))
    assert first is second


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (list[Line], '[{"count": 1}]', [{"count": 1}]),
        (list[Line] | None, ['{"count": 1}'], [{"count": 1}]),
        (dict[str, list[int]], '{"a": "[1]"}', {"a": [1]}),
        (Annotated[list[int], pydantic.Field(min_length=1)], " [1]", [1]),
        (list[int] | str, "[1]", "[1]"),
        (list[str], '["[1]"]', ["[1]"]),
    ],
    ids=range(6),
)
def test_json_text_is_read_only_where_a_string_is_not_allowed(hint, given, expected):
    def take(x, more: list[int]):
        return [x, more]

    take.__annotations__["x"] = hint
    assert json.loads(ask(take, x=given, more="[2]").content) == [expected, [2]]
    assert "$.more" in ask(take, x=given, more="[2").content


def test_json_text_is_read_for_a_ready_schema_and_its_predicate():
    made = ready(one({"type": "array"}), needs_approval=lambda x: len(x) > 2)
    assert ask(made, x="[100]").content == '{"x":[100]}'
    assert agent_calling(made, {"x": "[1,2,3]"}).run_sync("Go").stop_reason == "approval"


@pytest.mark.parametrize("name", ["Nan", "Infinity", "-inf"])
@pytest.mark.parametrize("text", [str, Annotated[str, pydantic.Field(min_length=1)]])
def test_a_name_like_nan_is_a_name_and_never_a_number(name, text):
    def pay(to, order: int, amounts: list[float], tip: decimal.Decimal = 0):
        return [to, order, amounts]

    pay.__annotations__["to"] = text
    assert json.loads(ask(pay, to=name, order="41", amounts=["2"]).content) == [name, 41, [2]]
    assert "$.amounts[1]" in ask(pay, to="Bo", order=1, amounts=[1, name]).content
    assert "$.tip" in ask(pay, to="Bo", order=1, amounts=[], tip=name).content
