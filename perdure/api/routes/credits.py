from datetime import UTC, datetime
from typing import Annotated, Literal
from uuid import UUID

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from perdure.api.common import App, Body, BookKeeper, BookReader, IdempotencyKey, Listing, Pages, PublicUrl, Treasurer
from perdure.api.pages.layout import HOME
from perdure.api.routes.workspaces import TierView, tier_view
from perdure.errors import Invalid
from perdure.graph.model import Credits
from perdure.services.access import Caller
from perdure.services.money import credits, reports, tiers, topups
from perdure.services.platform import Platform
from perdure.store.ledger import MICROS

router = APIRouter(tags=["credits"])

_Amount = Annotated[float, Field(ge=1 / MICROS, le=10**9)]
_Note = Annotated[str, Field(max_length=500, pattern=r"^[^\x00]*$")]


class Balance(BaseModel):
    """In credits, of one US cent each."""

    balance: float = Field(description="Granted, less spent and held.")
    held: float
    spent: float
    granted: float
    overage: float | None = Field(description="How far the balance may go below zero; null for no limit.")
    tier: TierView | None


class EntryView(BaseModel):
    id: int
    kind: Literal["grant", "hold", "settle", "release", "correction", "overrun", "refund"]
    amount: float
    source: str = Field(description="The account that it leaves: granted, available, held or spent.")
    target: str
    estimated: bool = Field(description="The attempt never reported, so all that was held for it was charged.")
    run: UUID | None
    step: str | None
    graph: str | None
    block: str | None
    model: str | None
    note: str | None
    key: str
    at: datetime


class Usage(BaseModel):
    name: str | None = Field(description="Null for what was spent on no model.")
    cost: float
    runs: int


class Grant(Body):
    credits: _Amount
    note: _Note | None = None


class Refund(Body):
    run: Annotated[UUID, Field(strict=False)]
    step: Annotated[str, Field(pattern=r"^[\w:.-]+$")] | None = None
    credits: _Amount | None = Field(default=None, description="If unset, all that the run or step cost.")
    note: _Note | None = None


class Overage(Body):
    overage: Credits | None


class Purchase(Body):
    credits: int = Field(ge=topups.LEAST, le=topups.MOST)


class Checkout(BaseModel):
    url: str = Field(description="Where to pay. The credit comes once Stripe reports the payment.")


async def _period(
    since: Annotated[str | None, Query(description="A date or time, in UTC unless it says.")] = None,
    until: Annotated[str | None, Query(description="The first moment that is left out.")] = None,
) -> reports.Period:
    return reports.Period(_moment("since", since), _moment("until", until))


def _moment(name: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise Invalid(f'"{name}" must be a date such as 2026-01-31, or a time such as 2026-01-31T12:00Z.') from None
    if not 1970 <= moment.year < 9999:
        raise Invalid("A period must lie between the years 1970 and 9998.")
    return moment.replace(tzinfo=moment.tzinfo or UTC)


_Period = Annotated[reports.Period, Depends(_period)]


async def _balance(app: Platform, caller: Caller) -> Balance:
    account, tier = await credits.balance(app, caller.workspace), await tiers.of(app.database, caller.workspace)
    sums = {name: getattr(account, name) / MICROS for name in ("held", "spent", "granted")}
    overage = None if account.overage is None else account.overage / MICROS
    return Balance(balance=account.available / MICROS, overage=overage, tier=tier_view(tier) if tier else None, **sums)


@router.get("/credits")
async def read_credits(caller: BookReader, app: App) -> Balance:
    return await _balance(app, caller)


@router.get("/credits/ledger")
async def read_ledger(caller: BookReader, app: App, paging: Pages, run: UUID | None = None) -> Listing[EntryView]:
    """List the ledger's entries, oldest first."""
    page = await credits.entries(app, caller.workspace, run, paging)
    items = [EntryView(**e.model_dump() | {"amount": e.amount / MICROS, "run": e.run_id}) for e in page.items]
    return Listing(items=items, next_cursor=page.next_cursor)


@router.get("/credits/usage")
async def read_usage(
    caller: BookReader,
    app: App,
    period: _Period,
    by: reports.Grouping = "graph",
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
) -> Listing[Usage]:
    """Sum what was spent, less refunds: the dearest first, or the latest day."""
    found = await reports.usage(app.database, caller.workspace, by, period, limit)
    return Listing(items=[Usage(name=name, cost=cost / MICROS, runs=runs) for name, cost, runs in found])


@router.get("/credits/statement", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
async def read_statement(caller: BookReader, app: App, period: _Period) -> StreamingResponse:
    """Give every grant, charge and refund as CSV that is safe to open in a spreadsheet."""
    lines = reports.statement(app.database, caller.workspace, period)
    return StreamingResponse(lines, 200, {"Content-Disposition": 'attachment; filename="statement.csv"'}, "text/csv")


@router.post("/credits/grants")
async def grant_credits(body: Grant, caller: BookKeeper, app: App, key: IdempotencyKey = None) -> Balance:
    """Add credit. Steps that wait for it go on."""
    await credits.grant(app, caller, body.credits, key, body.note)
    return await _balance(app, caller)


@router.post("/credits/refunds")
async def refund_credits(body: Refund, caller: BookKeeper, app: App, key: IdempotencyKey = None) -> Balance:
    """Give back what an ended run, or one of its steps, has cost."""
    await credits.refund(app, caller, body.run, body.step, body.credits, key, body.note)
    return await _balance(app, caller)


@router.put("/credits/overage")
async def set_overage(body: Overage, caller: BookKeeper, app: App) -> Balance:
    """Limit how far the balance may go below zero."""
    await credits.set_overage(app, caller, body.overage)
    return await _balance(app, caller)


@router.post("/credits/checkout")
async def buy_credits(
    body: Purchase, caller: Treasurer, app: App, base: PublicUrl, key: IdempotencyKey = None
) -> Checkout:
    """Begin to buy credit through Stripe, if the installation has that set up."""
    return Checkout(url=await topups.checkout(app, caller, body.credits, base + HOME, key))
