"""`Tool(name, description, parameters, handler)`."""

import functools
import math
import socket

import pytest

from agent_otel import ConfigurationError, RunContext, Tool, ToolError
from tests.tools.helpers import ask

SCHEMA = {
    "type": "object",
    "properties": {"order": {"$ref": "#/$defs/id"}, "note": {"type": "string", "maxLength": 5}},
    "required": ["order"],
    "$defs": {"id": {"type": "integer", "minimum": 1}},
}


def echo(**arguments):
    return arguments


def test_any_property_name_arrives_as_a_keyword():
    arguments = {"from": 1, "content-type": 2, "self": 3, "名前": 4, "func": 5}
    made = Tool("echo", "", {"properties": {name: {} for name in arguments}}, echo)
    assert made.parameters["type"] == "object"
    assert made.bind(arguments, None)() == arguments


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "'order' is a required property"),
        ({"order": 0}, "minimum of 1 - at `$.order`"),
        ({"order": 1, "note": "x" * 100_000}, "is too long - at `$.note`"),
        ({"order": 1, "colour": "red"}, "Unknown field `colour`"),
        ({"order": 1, "admin": True}, "Unknown field `admin`"),
    ],
)
def test_bad_arguments_never_reach_the_handler(arguments, problem):
    def handler(order, note="", admin=False):
        raise AssertionError

    result = ask(Tool("cancel", "", SCHEMA, handler), **arguments)
    assert result.is_error
    assert problem in result.content
    assert len(result.content) < 600


def test_what_the_handler_cannot_do_without_is_asked_for():
    assert "`note`" in ask(Tool("cancel", "", SCHEMA, lambda order, note: 1), order=1).content


def test_the_model_cannot_override_what_a_partial_fixed():
    made = Tool("cancel", "", SCHEMA, functools.partial(echo, tenant="mine"))
    assert ask(made, order=1).content == '{"tenant":"mine","order":1}'
    assert ask(made, order=1, tenant="theirs").is_error


def test_the_handler_can_ask_for_the_context():
    def handler(context: RunContext, **arguments):
        return context.deps

    assert ask(Tool("cancel", "", SCHEMA, handler), order=1).content == "the deps"


def test_the_handler_gets_a_copy():
    arguments = {"jobs": [1]}
    Tool("drain", "", {}, lambda jobs: jobs.clear()).bind(arguments, None)()
    assert arguments == {"jobs": [1]}


def test_a_remote_reference_is_refused_and_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/id.json"
        with pytest.raises(ConfigurationError, match="points inside"):
            ask(Tool("cancel", "", {"properties": {"order": {"$ref": url}}}, echo), order=1)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", None, {}, echo), "description"),
        (("a", "", {"type": "array"}, echo), "JSON Schema"),
        (("a", "", "{}", echo), "JSON Schema"),
        (("a", "", {}, None), "handler"),
        (("a.b", "", {}, echo), "legal"),
    ],
)
def test_mistakes_are_named_at_once(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        Tool(*arguments)


def test_a_pattern_in_javascripts_syntax_is_checked():
    schema = {"properties": {"name": {"type": "string", "pattern": r"^(?<word>\p{L}+)$"}}}
    greet = Tool("greet", "Greet.", schema, lambda name: name)
    assert greet.bind({"name": "Zoë"}, None)() == "Zoë"
    with pytest.raises(ToolError, match="does not match"):
        greet.bind({"name": "41"}, None)


@pytest.mark.parametrize("others", [False, {"type": "null"}])
def test_names_may_have_a_pattern_in_javascripts_syntax(others):
    ages = {
        "properties": {"#": {}},
        "patternProperties": {r"^\p{L}+$": {"type": "integer"}},
        "additionalProperties": others,
    }
    note = Tool("note", "", {"properties": {"ages": ages}}, lambda ages: ages)
    assert note.bind({"ages": {"Zoë": 41, "#": 1}}, None)() == {"Zoë": 41, "#": 1}
    with pytest.raises(ToolError, match=r"not of type 'integer'.*Zoë"):
        note.bind({"ages": {"Zoë": "old"}}, None)
    with pytest.raises(ToolError, match="R2" if others else r"'R2'.*p\{L\}"):
        note.bind({"ages": {"R2": 41}}, None)


@pytest.mark.parametrize(
    ("step", "value", "fits"),
    [(0.01, 19.99, True), (0.1, 0.3, True), (5, 10.0, True), (0.01, 19.995, False), (2, 3, False)],
)
def test_a_multiple_is_one_in_decimals(step, value, fits):
    made = Tool("pay", "", {"properties": {"amount": {"multipleOf": step}}}, echo)
    assert ("is not a multiple" not in ask(made, amount=value).content) == fits
    assert not ask(made, amount="any text").is_error


def test_an_infinite_limit_is_no_limit():
    field = {"maxItems": math.inf, "items": {"maximum": math.inf}}
    assert not ask(Tool("add", "", {"properties": {"terms": field}}, echo), terms=[1]).is_error
