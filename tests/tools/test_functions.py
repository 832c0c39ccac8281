"""Typed functions as tools. Every hint in this module is a string."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import gc
import subprocess
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NewType, Optional, TypedDict

import attrs
import jsonschema
import msgspec
import pydantic
import pytest
from pydantic import Field

from agent_otel import Agent, ConfigurationError, RunContext, tool
from agent_otel.testing import ScriptedModel
from tests.tools.helpers import agent_calling, ask

if TYPE_CHECKING:
    from decimal import Decimal as Hidden

OrderId = NewType("OrderId", int)


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@attrs.frozen
class Address:
    street: str
    floor: int = 0


class Line(TypedDict):
    title: str
    count: int


@dataclasses.dataclass
class Parcel:
    to: Address
    lines: list[Line]
    inner: Parcel | None = None


@dataclasses.dataclass
class Stay:
    days: Annotated[int, Field(ge=1, description="nights")]


class Guest(pydantic.BaseModel):
    name: str
    age: int = Field(30, ge=18)


@dataclasses.dataclass
class Broken:
    amount: Hidden


def ship(parcel: Parcel, on: datetime.date, speed: Speed = Speed.SLOW) -> Hidden:
    """Ship a parcel."""
    return repr((parcel.to, on, speed))


def refund(order: int, amount: float = 5.0, *, why: Literal["late", "lost"] = "late"):
    """Refund an order."""
    return [order, amount, why]


PARCEL = {"to": {"street": "Main"}, "lines": [{"title": "Tea", "count": 1}]}


def test_schema_follows_the_signature():
    made = tool(refund)
    assert (made.name, made.description) == ("refund", "Refund an order.")
    assert made.parameters == {
        "type": "object",
        "properties": {
            "order": {"type": "integer"},
            "amount": {"type": "number", "default": 5.0},
            "why": {"type": "string", "enum": ["late", "lost"], "default": "late"},
        },
        "required": ["order"],
        "additionalProperties": False,
    }
    assert list(made.parameters["properties"]) == ["order", "amount", "why"]


def test_nested_and_recursive_types_arrive_as_instances():
    arguments = {"parcel": PARCEL | {"inner": PARCEL}, "on": "2027-01-02", "speed": "fast"}
    jsonschema.validate(arguments, tool(ship).parameters)
    expected = (Address("Main"), datetime.date(2027, 1, 2), Speed.FAST)
    assert ask(ship, **arguments).content == repr(expected)


def test_annotations_give_limits_and_descriptions():
    def wait(
        days: Annotated[int, msgspec.Meta(ge=1, description="how long")],
        note: Annotated[str, "for the log"],
        order: OrderId,
        path: Path,
    ):
        return type(path).__name__

    assert tool(wait).parameters["properties"] == {
        "days": {"type": "integer", "minimum": 1, "description": "how long"},
        "note": {"type": "string", "description": "for the log"},
        "order": {"type": "integer"},
        "path": {"type": "string"},
    }
    assert ">= 1" in ask(wait, days=0, note="", order=1, path="a").content
    assert ask(wait, days=1, note="", order=1, path="a").content.endswith("Path")


def test_pydantic_fields_and_models_keep_their_meaning():
    def book(
        guest: Guest,
        days: Annotated[int, Field(ge=1, description="days")],
        beds: int = Field(2, le=4),
    ):
        return [guest.age, days, beds]

    properties = tool(book).parameters["properties"]
    assert properties["days"] == {"type": "integer", "minimum": 1, "description": "days"}
    assert properties["beds"] == {"type": "integer", "maximum": 4, "default": 2}
    assert ask(book, guest={"name": "Ann"}, days=1).content == "[30,1,2]"
    problems = ask(book, guest={"name": "Ann", "age": 3}, days=0, extra=1).content
    assert all(place in problems for place in ("$.guest.age", "$.days", "$.extra"))


def test_a_field_deep_in_a_dataclass_is_enforced():
    def extend(stays: list[Stay]): ...

    days = tool(extend).parameters["properties"]["stays"]["items"]["properties"]["days"]
    assert days == {"type": "integer", "minimum": 1, "description": "nights"}
    assert ask(extend, stays=[{"days": 0}]).is_error


def test_plain_tools_load_no_heavy_package():
    code = (
        "import sys\nfrom agent_otel import Tool, ToolSearch\n"
        "def f(x: list[int]): 'One line.'\nToolSearch([f, Tool('g', '', {}, dict)])\n"
        "print({'pydantic', 'jsonschema', 'docstring_parser', 'Stemmer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    order (int): Its number.\n\nReturns:\n    A receipt.",
        "Parameters\n----------\norder : int\n    Its number.\n\nReturns\n-------\nstr\n    Done.",
        ":param order: Its number.\n:returns: A receipt.",
        "Args:\n    order: Its number.\n\nKeyword Args:\n    quiet: Send no email.",
    ],
    ids=["google", "numpy", "sphinx", "keywords"],
)
def test_docstring_styles(sections):
    def cancel(order: int): ...

    cancel.__doc__ = f"Cancel an order.\n\nIt cannot be undone.\n\n{sections}"
    assert tool(cancel).description == "Cancel an order.\n\nIt cannot be undone."
    assert tool(cancel).parameters["properties"]["order"]["description"] == "Its number."


def test_a_warning_after_the_arguments_reaches_the_model():
    def cancel(order: int):
        """Cancel an order.

        Args:
            order: Its number.

        Warning:
            Ask first.

        Returns:
            A receipt.

        Never call it twice.
        """

    assert tool(cancel).description == (
        "Cancel an order.\n\nWarning:\n    Ask first.\n\nNever call it twice."
    )


@dataclasses.dataclass
class Slot:
    at: datetime.datetime | None
    daily: list[datetime.time]

    def __post_init__(self):
        assert self.daily, "Give a time"


def test_times_name_their_format_at_any_depth():
    def book(start: datetime.datetime, slots: dict[str, Slot]): ...

    start, slots = tool(book).parameters["properties"].values()
    at, daily = slots["additionalProperties"]["properties"].values()
    assert start == at["anyOf"][0] == {"type": "string", "format": "date-time"}
    assert daily["items"] == {"type": "string", "format": "time"}


def test_an_assertion_in_a_class_goes_back_to_the_model():
    def book(slot: Slot): ...

    assert "Give a time" in ask(book, slot={"at": None, "daily": []}).content


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (Path | str, "https://a//b", "https://a//b"),
        (Speed | str | None, None, None),
        (list[int] | list[str], ["1"], ["1"]),
        (datetime.datetime | datetime.date, "2027-01-02", datetime.date(2027, 1, 2)),
        (list[Line | Address], [{"street": "Main"}], [Address("Main")]),
        (Annotated[Address | Line, "either"], PARCEL["lines"][0], {"title": "Tea", "count": 1}),
        (Iterable[int], [1], [1]),
    ],
    ids=str,
)
def test_unions_of_alike_types_take_the_member_that_fits(hint, given, expected):
    def take(value):
        return repr(value)

    take.__annotations__["value"] = hint
    jsonschema.validate({"value": given}, tool(take).parameters)
    assert ask(take, value=given).content == repr(expected)
    assert ask(take, value={"street": "Main", "flor": 3}).is_error


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "missing required field `order`"),
        ({"order": "soon"}, "Expected `int`, got `str` - at `$.order`"),
        ({"order": 1.5}, "Expected `int`"),
        ({"order": 1, "why": "bored"}, "'bored'"),
        ({"order": 1, "amout": 9}, "`amout` at `$`; the fields are: order, amount, why"),
        ({"order": 1, "amount": "NaN"}, "$.amount"),
        ({"order": 1, "amount": float("inf")}, "$.amount"),
    ],
)
def test_bad_arguments_go_back_to_the_model(arguments, problem):
    result = ask(refund, **arguments)
    assert result.is_error
    assert problem in result.content


def test_a_misspelt_nested_field_does_not_become_its_default():
    inner = PARCEL | {"to": {"street": "Main", "flor": 3}}
    result = ask(ship, parcel=PARCEL | {"inner": inner}, on="2027-01-02")
    assert "`flor` at `$.parcel.inner.to`" in result.content


def test_numbers_written_loosely_are_converted():
    assert ask(refund, order="41", amount=2).content == '[41,2.0,"late"]'
    assert ask(refund, order=41.0).content == '[41,5.0,"late"]'


def test_object_stands_for_any_value():
    def store(values: dict[str, object]):
        return values

    assert ask(store, values={"a": [{"b": 1}]}).content == '{"a":[{"b":1}]}'


def test_a_default_of_none_accepts_null():
    def find(limit: int = None, page: Annotated[int, "from 1"] = None):  # noqa: RUF013
        return repr(limit)

    def count(limit: int = Field(None, ge=1)):
        return repr(limit)

    assert ask(find, limit=None, page=None).content == ask(count, limit=None).content == "None"
    assert tool(find).parameters["properties"]["page"]["description"] == "from 1"
    assert ask(count, limit=0).is_error


def test_a_tool_cannot_change_the_history():
    def drain(queue: dict):
        queue["jobs"].clear()

    run = agent_calling(drain, {"queue": {"jobs": [1]}}).run_sync("Go")
    assert run.steps[0].tool_calls[0].arguments == {"queue": {"jobs": [1]}}


@pytest.mark.parametrize(
    "hint",
    [
        RunContext,
        RunContext[str],
        RunContext | None,
        Optional[RunContext[str]],  # noqa: UP045
        "RunContext[Hidden] | None",
        "'RunContext'",
        "not_imported.RunContext",
    ],
)
def test_the_context_is_given_and_never_asked_for(hint):
    def whoami(context, /, loud: bool = False):
        return context.deps

    whoami.__annotations__["context"] = hint
    assert list(tool(whoami).parameters["properties"]) == ["loud"]
    assert ask(whoami).content == "the deps"
    assert ask(whoami, context="forged").is_error


def test_positional_only_parameters_keep_their_places():
    def cut(text: str, start: int = 1, end: int = 9, /):
        return text[start:end]

    assert ask(cut, text="abcd", end=3).content == "bc"


class Shop:
    """Greets customers."""

    @dataclasses.dataclass
    class Who:
        name: str

    def __init__(self, name):
        self.name = name

    async def __call__(self, who: Who):
        return f"{self.name} greets {who.name}"

    def price(self, item: str):
        return f"{item} at {self.name}"

    @tool(sequential=True)
    def close(self, hour: int):
        return f"{self.name} closes at {hour}"


def test_methods_belong_to_their_instances():
    assert [ask(Shop(n).price, item="tea").content for n in "AB"] == ["tea at A", "tea at B"]
    assert ask(Shop("A").close, hour=5).content == Shop("A").close(5) == "A closes at 5"
    assert Shop("A").close.sequential


@pytest.mark.parametrize("method", [Shop.price, Shop.close])
def test_a_method_without_an_instance_is_refused(method):
    with pytest.raises(ConfigurationError, match="from an instance"):
        Agent(ScriptedModel([]), name="clerk", tools=[method])


def test_a_callable_object_is_named_after_its_class():
    made = tool(Shop("A"))
    assert (made.name, made.description, made.is_async) == ("Shop", "Greets customers.", True)
    assert ask(made, who={"name": "Bo"}).content == "A greets Bo"


def test_the_model_cannot_override_what_a_partial_fixed():
    def query(db, text: str, tenant):
        """Run a query."""
        return f"{db} {text} {tenant}"

    mine = functools.partial(query, "db", tenant="mine")
    assert (tool(mine).name, tool(mine).description) == ("query", "Run a query.")
    assert ask(mine, text="q").content == "db q mine"
    assert ask(mine, text="q", tenant="theirs").is_error


def test_each_partial_asks_for_what_its_own_placeholder_leaves_open():
    def pay(account: str, note: str, currency: str):
        return f"{account} {note} {currency}"

    blank = functools.Placeholder
    assert ask(functools.partial(pay, blank, "n", "USD"), account="a").content == "a n USD"
    assert ask(functools.partial(pay, "mine", blank, "USD"), note="n").content == "mine n USD"


def test_wrapped_functions_run_through_their_wrappers():
    async def double(n: int):
        return 2 * n

    @functools.wraps(double)
    def plus_one(**arguments):
        return double(arguments["n"] + 1)

    assert ask(plus_one, n=1).content == "4"
    assert ask(functools.lru_cache(refund), order=1).content == '[1,5.0,"late"]'


def test_decorated_tools_stay_callable_and_adjusting_makes_a_copy():
    bare, named = tool(refund), tool(name="repay", timeout=2)(refund)
    assert bare(1) == named(1) == refund(1)
    assert tool(named) is named
    adjusted = tool(named, description="Pay back.")
    assert (adjusted.name, adjusted.timeout, adjusted.description) == ("repay", 2, "Pay back.")
    assert named.description == "Refund an order."
    assert ask(adjusted, order="7").content == '[7,5.0,"late"]'


def test_schemas_are_reused_without_keeping_a_request_alive():
    def for_request(shop):
        def stock(item: str, where: Speed = Speed.SLOW):
            return shop.name

        return [tool(stock), tool(shop.price), tool(functools.partial(Shop.price, shop))]

    shop = Shop("A")
    first, second = for_request(shop), for_request(Shop("B"))
    assert first[1].parameters is second[1].parameters
    assert ask(second[0], item="tea").content == "B"
    alive = weakref.ref(shop)
    del shop, first
    gc.collect()
    assert alive() is None


def no_hint(order): ...
def unresolved(amount: Hidden): ...
def unresolved_inside(price: Broken): ...
def unresolved_in_union(price: Broken | None): ...
def no_schema(order: int, shop: Shop): ...
def no_pydantic_schema(guest: Guest, shop: Shop): ...
def mixed(guest: Guest, address: Address): ...
def star(*orders: int): ...
def stars(**orders: int): ...
def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (no_hint, {}, "'order' of tool 'no_hint' has no type hint"),
        (unresolved, {}, "'amount'.*'Hidden' is not defined.*TYPE_CHECKING"),
        (unresolved_inside, {}, "'price'.*'Hidden'"),
        (unresolved_in_union, {}, "'price'.*'Hidden'"),
        (no_schema, {}, "'shop'.*no JSON Schema.*deps"),
        (no_pydantic_schema, {}, "'shop'.*no JSON Schema"),
        (mixed, {}, "attrs"),
        (star, {}, r"\*args"),
        (stars, {}, r"\*\*kwargs"),
        (generator, {}, "generator"),
        (async_generator, {}, "generator"),
        (lambda: 1, {}, "not a legal tool name"),
        (refund, {"name": "re fund"}, "not a legal tool name"),
        (refund, {"name": "refund\n"}, "not a legal tool name"),
        (refund, {"name": "r" * 65}, "not a legal tool name"),
        (refund, {"timeout": 0}, "timeout"),
        (refund, {"timeout": "5"}, "timeout"),
        (refund, {"timeout": float("nan")}, "timeout"),
        (refund, {"needs_approval": "yes"}, "needs_approval"),
        (refund, {"approval": True}, "no option 'approval'"),
        (functools.partial(tool(refund, needs_approval=True), 1), {}, "wraps a Tool"),
        (Shop, {}, "the class Shop"),
        ("refund", {}, "not a str"),
        (None, {}, "not a NoneType"),
    ],
)
def test_mistakes_are_named_where_the_tool_is_defined(fn, options, message):
    with pytest.raises(ConfigurationError, match=message):
        tool(fn, **options)
