from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, Field

from perdure.api.common import App, Body, IdempotencyKey, Listing, Owner, Pages, Viewer
from perdure.blocks.catalog.ai import model_name
from perdure.graph.model import Credits
from perdure.services import credits
from perdure.store.ledger import MICROS
from perdure.store.tables import Account

router = APIRouter(tags=["credits"])

_Dollars = Annotated[float, Field(ge=0, le=10**7, description="US dollars per million tokens.")]


class Balance(BaseModel):
    """In credits, of one US cent each."""

    balance: float = Field(description="Granted, less spent and held.")
    held: float
    spent: float
    granted: float
    overage: float | None = Field(description="How far the balance may go below zero; null for no limit.")


class EntryView(BaseModel):
    id: int
    kind: Literal["grant", "hold", "settle", "release", "correction", "overrun"]
    amount: float
    source: str = Field(description="The account that it leaves: granted, available, held or spent.")
    target: str
    estimated: bool = Field(description="The attempt never reported, so all that was held for it was charged.")
    run: UUID | None
    step: str | None
    key: str
    at: datetime


class Grant(Body):
    credits: Annotated[float, Field(gt=0, le=10**9)]


class Overage(Body):
    overage: Credits | None


class Price(Body):
    model: Annotated[str, AfterValidator(model_name)]
    input: _Dollars
    output: _Dollars


def _balance(account: Account) -> Balance:
    sums = {name: getattr(account, name) / MICROS for name in ("held", "spent", "granted")}
    overage = None if account.overage is None else account.overage / MICROS
    return Balance(balance=account.available / MICROS, overage=overage, **sums)


@router.get("/credits")
async def read_credits(caller: Viewer, app: App) -> Balance:
    return _balance(await credits.balance(app, caller.workspace))


@router.get("/credits/ledger")
async def read_ledger(caller: Viewer, app: App, paging: Pages, run: UUID | None = None) -> Listing[EntryView]:
    """List the ledger's entries, oldest first."""
    page = await credits.entries(app, caller.workspace, run, paging)
    items = [EntryView(**e.model_dump() | {"amount": e.amount / MICROS, "run": e.run_id}) for e in page.items]
    return Listing(items=items, next_cursor=page.next_cursor)


@router.post("/credits/grants")
async def grant_credits(body: Grant, caller: Owner, app: App, key: IdempotencyKey = None) -> Balance:
    """Add credit. Steps that wait for it go on."""
    return _balance(await credits.grant(app, caller.workspace, body.credits, key))


@router.put("/credits/overage")
async def set_overage(body: Overage, caller: Owner, app: App) -> Balance:
    """Limit how far the balance may go below zero. A new workspace has no limit."""
    return _balance(await credits.set_overage(app, caller.workspace, body.overage))


@router.put("/prices")
async def put_price(body: Price, caller: Owner, app: App) -> Price:
    """Set a model's price for this workspace, in place of the published one."""
    await credits.set_price(app, caller.workspace, body.model, body.input, body.output)
    return body


@router.get("/prices")
async def list_prices(caller: Viewer, app: App, paging: Pages) -> Listing[Price]:
    page = await credits.own_prices(app, caller.workspace, paging)
    items = [Price(model=row.model, input=float(row.input), output=float(row.output)) for row in page.items]
    return Listing(items=items, next_cursor=page.next_cursor)
