"""Hints that Python evaluates late: plain annotations, their quoted forms, and `type` aliases."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Optional

import msgspec
import pydantic
import pytest

from agent_otel import Agent, ConfigurationError, RunContext, tool
from agent_otel.testing import ScriptedModel, call

if TYPE_CHECKING:
    from decimal import Decimal

    import agent_otel


@dataclasses.dataclass
class Cat:
    lives: int


@dataclasses.dataclass
class Dog:
    tricks: int


type Context = RunContext[Decimal]
type ContextOf[Deps] = RunContext[Deps]
type Pet = Cat | Dog
type Order = Annotated[int, "The order's number."]
type Swapped[First, Second] = tuple[Second, First]
type Row[*Cells] = tuple[*Cells]
type Counted[Item, Count = int] = tuple[Item, Count]
type Nested = int | list[Nested]


def answer(function, **arguments):
    function = tool(function, ends_run=True)
    model = ScriptedModel([call(function.name, **arguments)])
    return Agent(model, name="shop", tools=[function]).run_sync("Go", deps="deps").output


def unknown_deps(run: RunContext[Decimal], n: int) -> Decimal:
    return [run.deps, n]


def unknown_context(run: agent_otel.RunContext[Decimal] | None, n: int):
    return [run.deps, n]


def unknown_option(run: Optional[agent_otel.RunContext], n: int):  # noqa: UP045
    return [run.deps, n]


def quoted(run: "RunContext[dataclasses.Missing]", n: int):  # noqa: UP037
    return [run.deps, n]


def aliased(run: Context, n: int):
    return [run.deps, n]


def generic_alias(run: ContextOf[str] | None, n: int):
    return [run.deps, n]


@pytest.mark.parametrize(
    "function", [unknown_deps, unknown_context, unknown_option, quoted, aliased, generic_alias]
)
def test_the_context_is_known_however_it_is_written(function):
    assert list(tool(function).parameters["properties"]) == ["n"]
    assert answer(function, n=1) == ["deps", 1]


def test_a_method_may_name_the_class_that_is_being_defined():
    class Shop:
        @tool
        def find(self, run: RunContext[Shop], n: int) -> Shop:
            return n

    assert answer(Shop().find, n=2) == 2


def test_predicates_and_validators_may_name_what_only_a_type_checker_imports():
    def is_large(n: Decimal, run: RunContext[Decimal]) -> bool:
        return n > run.deps

    def check(text: str, run: RunContext[Decimal]) -> Decimal:
        checked.append((text, run.deps))

    checked = []
    model = ScriptedModel([call("aliased", n=1), "done", call("aliased", n=9)])
    agent = Agent(
        model, name="shop", tools=[tool(aliased, needs_approval=is_large)], validate=check
    )

    assert agent.run_sync("Go", deps=5).output == "done"
    assert checked == [("done", 5)]
    assert agent.run_sync("Go", deps=5).stop_reason == "approval"


def test_a_parameter_whose_type_is_not_imported_is_named():
    def pay(amounts: list[Decimal]): ...

    with pytest.raises(ConfigurationError, match=r"'amounts'.*'Decimal' is not defined"):
        tool(pay)


def test_an_alias_means_what_it_stands_for():
    def groom(pets: list[Pet], order: Order, pair: Swapped[int, str], other: Order | None = None):
        return pets, order, pair

    described = tool(groom).parameters["properties"]
    given = answer(groom, pets=[{"tricks": 2}, {"lives": 9}], order="41", pair=["a", "1"])

    assert given == ([Dog(2), Cat(9)], 41, ("a", 1))
    assert described["order"]["description"] == "The order's number."
    assert described["other"]["description"] == "The order's number."


def test_an_alias_keeps_its_defaults_its_many_arguments_and_its_library():
    def note(row: Row[int, str], counted: Counted[str]):
        return row, counted

    def keep(value: pydantic.JsonValue):
        return value

    assert answer(note, row=["1", "a"], counted=["a", "1"]) == ((1, "a"), ("a", 1))
    assert answer(keep, value={"a": [1]}) == {"a": [1]}


def test_a_result_may_have_a_field_whose_type_is_not_imported():
    class Bill(msgspec.Struct):
        total: Decimal

    def bill():
        return Bill(3)

    agent = Agent(ScriptedModel([call("bill")]), name="shop", tools=[tool(bill, ends_run=True)])

    assert agent.run_sync("Go").text == '{"total":3}'


def test_an_alias_may_be_the_output_type():
    agent = Agent(ScriptedModel(['{"value": {"lives": 9}}']), name="shop", output_type=Pet)

    assert agent.run_sync("Go").output == Cat(9)


def test_an_alias_that_refers_to_itself_is_refused():
    def flatten(items: Nested): ...

    with pytest.raises(ConfigurationError, match=r"'items'.*refers to itself.*pydantic model"):
        tool(flatten)


type Tree = Branch | int


@dataclasses.dataclass
class Branch:
    children: list[Tree]


def test_an_alias_may_refer_to_itself_in_the_ways_that_the_error_names():
    class Holder(pydantic.BaseModel):
        items: Nested

    def climb(tree: Tree):
        return tree

    def flatten(holder: Holder):
        return holder.items

    assert answer(climb, tree={"children": [1, {"children": []}]}) == Branch([1, Branch([])])
    assert answer(flatten, holder={"items": [1, [2]]}) == [1, [2]]


@pytest.mark.parametrize("record", [dataclasses.dataclass, pydantic.dataclasses.dataclass])
def test_a_value_that_fits_both_sides_of_a_union_becomes_the_first(record):
    Refund, Charge = (
        record(type(name, (), {"__annotations__": {"cents": int}})) for name in ("Refund", "Charge")
    )
    for first, second in [(Refund, Charge), (Charge, Refund)]:
        either = first | second

        def book(a: either, b: either = 0, c: either = None):
            return a, b, c

        value = {"cents": 1}
        assert [*map(type, answer(book, a=value, b=value, c=value))] == [first] * 3


def test_a_schema_may_say_outright_that_any_field_will_do():
    is_open = msgspec.Meta(extra_json_schema={"additionalProperties": True})

    def save(data: Annotated[dict, is_open]):
        return data

    assert tool(save).bind({"data": {"a": {"b": 1}}}, None)() == {"a": {"b": 1}}
