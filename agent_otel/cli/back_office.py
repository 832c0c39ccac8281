"""The demo's shop: a few made-up records in memory, and thirty tools that work on them."""

from typing import Any, Literal

from agent_otel.core.errors import ToolError

Record = dict[str, Any]
Plan = Literal["free", "team", "business"]

_PLANS = {"free": 0, "team": 29, "business": 99}


def _find(records: dict[Any, Record], key: object, noun: str) -> Record:
    if key not in records:
        raise ToolError(f"There is no {noun} {key}.")
    return records[key]


def _change(record: Record, **changes: Any) -> Record:
    record.update(changes)
    return record


def _add(records: dict[int, Record], **fields: Any) -> Record:
    number = max(records, default=0) + 1
    return records.setdefault(number, {"id": number, **fields})


class BackOffice:
    """Each public method is a tool."""

    def __init__(self) -> None:
        email = "customer@example.com"
        self._accounts: dict[str, Record] = {
            email: {"email": email, "plan": "team", "seats": 3, "credit": 0, "active": True}
        }
        self._orders: dict[int, Record] = {
            41: {"id": 41, "email": email, "sku": "LAMP", "total": 49, "status": "delivered"},
            42: {"id": 42, "email": email, "sku": "DESK", "total": 320, "status": "packing"},
        }
        self._payments: dict[int, Record] = {
            1: {"id": 1, "order": 41, "amount": 49},
            2: {"id": 2, "order": 41, "amount": 49},
            3: {"id": 3, "order": 42, "amount": 320},
        }
        self._stock: dict[str, Record] = {"LAMP": {"units": 12}, "DESK": {"units": 0}}
        self._tickets: dict[int, Record] = {}
        self._outbox: dict[int, Record] = {}

    def lookup_account(self, email: str) -> Record:
        """Find a customer's account."""
        return _find(self._accounts, email, "account")

    def create_account(self, email: str) -> Record:
        """Open a free account for a new customer."""
        if email in self._accounts:
            raise ToolError(f"{email} already has an account.")
        account = {"email": email, "plan": "free", "seats": 1, "credit": 0, "active": True}
        return self._accounts.setdefault(email, account)

    def suspend_account(self, email: str) -> Record:
        """Block a customer from signing in."""
        return _change(self.lookup_account(email), active=False)

    def reactivate_account(self, email: str) -> Record:
        """Let a suspended customer sign in again."""
        return _change(self.lookup_account(email), active=True)

    def reset_password(self, email: str) -> Record:
        """Email a link for choosing a new password."""
        return self.send_email(email, "Choose a new password")

    def update_address(self, email: str, address: str) -> Record:
        """Change a customer's postal address."""
        return _change(self.lookup_account(email), address=address)

    def export_personal_data(self, email: str) -> Record:
        """Gather everything stored about a customer, for a privacy request."""
        return {"account": self.lookup_account(email), "orders": self.list_orders(email)}

    def list_plans(self) -> dict[str, int]:
        """List the subscription plans, in dollars for a seat and a month."""
        return _PLANS

    def change_plan(self, email: str, plan: Plan) -> Record:
        """Upgrade or downgrade a subscription."""
        return _change(self.lookup_account(email), plan=plan)

    def set_seats(self, email: str, seats: int) -> Record:
        """Set how many seats a subscription has."""
        if seats < 1:
            raise ToolError("A subscription has at least one seat.")
        return _change(self.lookup_account(email), seats=seats)

    def cancel_subscription(self, email: str) -> Record:
        """End a paid subscription."""
        return _change(self.lookup_account(email), plan="free", seats=1)

    def preview_bill(self, email: str) -> int:
        """Work out next month's bill in dollars, after credit."""
        account = self.lookup_account(email)
        return max(0, int(_PLANS[account["plan"]] * account["seats"] - account["credit"]))

    def grant_credit(self, email: str, dollars: int) -> Record:
        """Give goodwill credit towards the next bill."""
        account = self.lookup_account(email)
        return _change(account, credit=account["credit"] + dollars)

    def get_order(self, order: int) -> Record:
        """Find an order by its number."""
        return _find(self._orders, order, "order")

    def list_orders(self, email: str) -> list[Record]:
        """List a customer's orders."""
        return [order for order in self._orders.values() if order["email"] == email]

    def cancel_order(self, order: int) -> Record:
        """Cancel an order that has not shipped."""
        return self._move(order, "packing", "cancelled")

    def ship_order(self, order: int) -> Record:
        """Hand a packed order to the carrier."""
        return self._move(order, "packing", "shipped")

    def start_return(self, order: int) -> Record:
        """Start the return of a delivered order."""
        return self._move(order, "delivered", "returning")

    def track_shipment(self, order: int) -> str:
        """Tell how far an order's parcel has come."""
        return str(self.get_order(order)["status"])

    def check_stock(self, sku: str) -> Record:
        """Count a product's units in the warehouse."""
        return _find(self._stock, sku, "product")

    def restock(self, sku: str, units: int) -> Record:
        """Add delivered units of a product to the warehouse."""
        product = self.check_stock(sku)
        return _change(product, units=product["units"] + units)

    def list_payments(self, order: int) -> list[Record]:
        """List an order's card charges. Money paid back is negative."""
        return [payment for payment in self._payments.values() if payment["order"] == order]

    def get_refund_policy(self) -> str:
        """Read the rules for refunds."""
        return "A duplicate charge is refunded in full. Other refunds need a return."

    def issue_refund(self, order: int, dollars: int) -> Record:
        """Refund money to the card that paid for an order."""
        paid = sum(payment["amount"] for payment in self.list_payments(order))
        if not 0 < dollars <= paid:
            raise ToolError(f"A refund must be more than $0 and at most the ${paid} paid.")
        return _add(self._payments, order=order, amount=-dollars)

    def resend_invoice(self, order: int) -> Record:
        """Email an order's invoice again."""
        return self.send_email(self.get_order(order)["email"], f"Invoice for order {order}")

    def send_email(self, email: str, subject: str) -> Record:
        """Put an email to a customer in the outbox."""
        return _add(self._outbox, to=self.lookup_account(email)["email"], subject=subject)

    def open_ticket(self, email: str, summary: str) -> Record:
        """Open a support ticket."""
        return _add(self._tickets, email=email, summary=summary, status="open")

    def list_tickets(self, email: str) -> list[Record]:
        """List a customer's support tickets."""
        return [ticket for ticket in self._tickets.values() if ticket["email"] == email]

    def escalate_ticket(self, ticket: int) -> Record:
        """Pass a support ticket to a specialist."""
        return _change(_find(self._tickets, ticket, "ticket"), status="escalated")

    def close_ticket(self, ticket: int) -> Record:
        """Mark a support ticket as solved."""
        return _change(_find(self._tickets, ticket, "ticket"), status="closed")

    def _move(self, order: int, before: str, after: str) -> Record:
        record = self.get_order(order)
        if record["status"] != before:
            raise ToolError(f"Order {order} is {record['status']}, not {before}.")
        return _change(record, status=after)
