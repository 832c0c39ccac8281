"""The agent that the example services share. SUPPORT_MODEL picks its model."""

import os

from agent_otel import Agent, Budget, ToolError

ORDERS = {41: {"item": "Desk lamp", "status": "shipped"}}


def find_order(order: int) -> dict[str, str]:
    """Look up an order.

    Args:
        order: The number on the receipt.
    """
    if order not in ORDERS:
        raise ToolError(f"There is no order {order}.")
    return ORDERS[order]


support = Agent(
    os.environ.get("SUPPORT_MODEL", "openai:gpt-5.4"),
    name="support",
    instructions="You answer customers' questions about their orders.",
    tools=[find_order],
    budget=Budget(seconds=120),
)
