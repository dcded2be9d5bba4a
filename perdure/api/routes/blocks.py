from fastapi import APIRouter

from perdure.api.common import App, Listing, Viewer
from perdure.blocks.reference import BlockEntry, entries

router = APIRouter(tags=["blocks"])


@router.get("/blocks")
async def list_blocks(caller: Viewer, app: App) -> Listing[BlockEntry]:
    """List the installed blocks, with JSON Schemas of their pins."""
    return Listing(items=entries(app.registry))
