from decimal import Decimal
from typing import Annotated, Any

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
_Tokens = Annotated[int, Field(ge=1, le=10**9)]


def _optional(description: str) -> Any:
    return Field(default=None, description=description, exclude_if=lambda value: value is None)


class Price(Body):
    """An optional field that is left out stays as it was. Null clears it."""

    model: Annotated[str, AfterValidator(model_name)]
    input: _Dollars
    output: _Dollars
    cache_read: _Dollars | None = _optional("For tokens read from the cache. By default, `input`.")
    cache_write: _Dollars | None = _optional("For tokens written to the cache. By default, `input`.")
    context_window: _Tokens | None = _optional("The most tokens that the model reads.")
    max_output: _Tokens | None = _optional("The most tokens that it writes.")


class BlockPrice(Body):
    """In credits. It replaces all that the block would charge by itself."""

    block: Name
    run: _Credits = Field(default=0, description="For each step.")
    second: _Credits = Field(default=0, description="For each second that it takes. Its whole timeout is held first.")
    byte: _Credits = Field(default=0, description="For each byte of its inputs, as JSON.")


@router.put("/prices")
async def put_price(body: Price, caller: BookKeeper, app: App) -> Price:
    """Set a model's price for this workspace, in place of the published one."""
    given = {name: getattr(body, name) for name in sorted(body.model_fields_set - {"model"})}
    await prices.put(app, caller, tables.Price, body.model, given)
    return body


@router.get("/prices")
async def list_prices(caller: BookReader, app: App, paging: Pages) -> Listing[Price]:
    """List the models' prices that replace published ones here."""
    page = await prices.listing(app.database, tables.Price, caller.workspace, paging)
    items = [Price(**_plain(row)) for row in page.items]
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


def _plain(row: tables.Price) -> dict[str, Any]:
    parts = row.model_dump(exclude={"workspace_id"})
    return {name: float(value) if isinstance(value, Decimal) else value for name, value in parts.items()}
