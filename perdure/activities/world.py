"""Builds what the platform lends to the blocks of one run."""

from collections.abc import Awaitable
from typing import TypeVar

from perdure.blocks.confined import Confined
from perdure.blocks.context import World, WorldError
from perdure.errors import Unavailable
from perdure.llm.prices import Price
from perdure.services.money import prices
from perdure.services.platform import Platform
from perdure.store import blobs
from perdure.workflows.messages import RunRef

_T = TypeVar("_T")


def world_of(platform: Platform, confined: Confined, run: RunRef) -> World:
    async def read_file(ref: str) -> bytes | None:
        async with platform.database.transaction() as session:
            return await blobs.get(session, run.workspace, ref)

    async def own_price(model: str) -> Price | None:
        return await prices.of_model(platform.database, run.workspace, model)

    return World(
        platform.network,
        confined,
        lambda ref: lent(read_file(ref)),
        lambda model: lent(own_price(model)),
        sandbox=platform.settings.sandbox,
    )


async def lent(service: Awaitable[_T]) -> _T:
    """An outage is no fault of the block that met it."""
    try:
        return await service
    except Unavailable as error:
        raise WorldError(error.message) from error
