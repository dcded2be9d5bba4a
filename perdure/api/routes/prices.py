from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, Field

from perdure.api.common import App, Body, BookKeeper, BookReader, Listing, Pages
from perdure.blocks.models import model_name
from perdure.graph.model import Name
from perdure.services.money import prices
from perdure.store import tables

router = APIRouter(tags=["credits"])

_Dollars = Annotated[float, Field(ge=0, le=10**7, description="US dollars per million tokens.")]
_Credits = Annotated[float, Field(ge=0, le=10**6)]


class Price(Body):
    model: Annotated[str, AfterValidator(model_name)]
    input: _Dollars
    output: _Dollars


class BlockPrice(Body):
    """In credits. It replaces all that the block would charge by itself."""

    block: Name
    run: _Credits = Field(default=0, description="For each step.")
    second: _Credits = Field(default=0, description="For each second that it takes. Its whole timeout is held first.")
    byte: _Credits = Field(default=0, description="For each byte of its inputs, as JSON.")


@router.put("/prices")
async def put_price(body: Price, caller: BookKeeper, app: App) -> Price:
    """Set a model's price for this workspace, in place of the published one."""
    await prices.put(app, caller, tables.Price, body.model, body.model_dump(exclude={"model"}))
    return body


@router.get("/prices")
async def list_prices(caller: BookReader, app: App, paging: Pages) -> Listing[Price]:
    """List the models' prices that replace published ones here."""
    page = await prices.listing(app.database, tables.Price, caller.workspace, paging)
    items = [Price(model=row.model, input=float(row.input), output=float(row.output)) for row in page.items]
    return Listing(items=items, next_cursor=page.next_cursor)


@router.delete("/prices/{model:path}", status_code=204)
async def delete_price(model: str, caller: BookKeeper, app: App) -> None:
    await prices.remove(app.database, caller, tables.Price, model)


@router.put("/block-prices")
async def put_block_price(body: BlockPrice, caller: BookKeeper, app: App) -> BlockPrice:
    """Set a block's price for this workspace, in place of its provider's."""
    await prices.put(app, caller, tables.BlockPrice, body.block, body.model_dump(exclude={"block"}))
    return body


@router.get("/block-prices")
async def list_block_prices(caller: BookReader, app: App, paging: Pages) -> Listing[BlockPrice]:
    page = await prices.listing(app.database, tables.BlockPrice, caller.workspace, paging)
    items = [
        BlockPrice(block=p.block, run=float(p.run), second=float(p.second), byte=float(p.byte)) for p in page.items
    ]
    return Listing(items=items, next_cursor=page.next_cursor)


@router.delete("/block-prices/{block}", status_code=204)
async def delete_block_price(block: str, caller: BookKeeper, app: App) -> None:
    await prices.remove(app.database, caller, tables.BlockPrice, block)
