"""`needs_approval` as a predicate on the arguments."""

import functools

import pytest
from pydantic import Field

from agent_otel import ConfigurationError, RunContext, Tool, tool
from tests.tools.helpers import agent_calling, ask


def refund(order: int, amount: float = 500):
    return "refunded"


def with_pydantic(order: int, amount: float = Field(500, gt=0)):
    return "refunded"


READY = Tool(
    "refund",
    "",
    {"properties": {"order": {"type": "integer"}, "amount": {"type": "number", "default": 500}}},
    lambda **_: "refunded",
)


async def slow_check(amount):
    return amount > 100


def by_deps(context: RunContext, amount):
    return amount > context.deps


async def pauses(made, **arguments):
    run = await agent_calling(made, arguments).run("Go", deps=100)
    return run.stop_reason == "approval"


@pytest.mark.parametrize("fn", [refund, with_pydantic, READY])
@pytest.mark.parametrize(
    "predicate",
    [
        lambda amount: amount > 100,
        lambda amount, order: order == 1 and amount > 100,
        lambda amount, /: amount > 100,
        lambda amount, limit=100: amount > limit,
        lambda **given: given["amount"] > 100,
        lambda args: args["amount"] > 100,
        lambda args, /: args["amount"] > 100,
        functools.partial(lambda limit, amount: amount > limit, 100),
        slow_check,
        by_deps,
    ],
)
async def test_each_way_of_writing_a_predicate_sees_values_and_defaults(fn, predicate):
    gated = tool(fn, needs_approval=predicate)
    assert not await pauses(gated, order=1, amount=100)
    assert await pauses(gated, order=1, amount=101)
    assert await pauses(gated, order=1)


async def test_the_predicate_sees_converted_values():
    assert await pauses(tool(refund, needs_approval=slow_check), order=1, amount="101")


@pytest.mark.parametrize("fn", [refund, with_pydantic, READY])
@pytest.mark.parametrize("needs_approval", [True, slow_check])
@pytest.mark.parametrize("amount", ["lots", "nan", " NaN ", float("nan")])
def test_invalid_arguments_neither_pause_nor_run(fn, needs_approval, amount):
    assert ask(tool(fn, needs_approval=needs_approval), order=1, amount=amount).is_error


async def test_a_predicate_that_raises_ends_the_run():
    with pytest.raises(KeyError):
        await pauses(tool(refund, needs_approval=lambda args: args["total"]), order=1)


@pytest.mark.parametrize(
    "predicate", [lambda a, b: True, lambda order, amout: True, lambda *args: True]
)
def test_a_predicate_that_fits_no_form_is_refused(predicate):
    with pytest.raises(ConfigurationError, match=r"\['amount', 'order'\]"):
        tool(refund, needs_approval=predicate)
