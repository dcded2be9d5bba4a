from fastapi import APIRouter
from pydantic import Field

from perdure.api.common import App, Listing, Viewer
from perdure.blocks.reference import BlockEntry, entries
from perdure.services.credentials import needs

router = APIRouter(tags=["blocks"])


class BlockView(BlockEntry):
    usable: bool = Field(description="False if it needs a credential, and the caller has none for it.")
    command: str | None = Field(description="What makes it usable, if it is not.")


@router.get("/blocks")
async def list_blocks(caller: Viewer, app: App) -> Listing[BlockView]:
    """List the installed blocks, with JSON Schemas of their pins."""
    rows = await needs.at_hand(app, caller.workspace, caller.name)
    found = [(entry, needs.lacking(app, entry.id, rows)) for entry in entries(app.registry)]
    return Listing(
        items=[BlockView(**vars(entry), usable=command is None, command=command) for entry, command in found]
    )
