"""Builds what the platform lends to the blocks of one run."""

from collections.abc import Awaitable
from typing import Any, TypeVar, cast

from perdure.blocks.confined import Confined
from perdure.blocks.context import World, WorldError
from perdure.blocks.failures import BlockError
from perdure.errors import PerdureError, Unavailable
from perdure.llm.prices import Price
from perdure.services.money import prices
from perdure.services.platform import Platform
from perdure.services.storage.files import RunFiles
from perdure.services.storage.kept import RunValues
from perdure.services.storage.memories import RunMemories
from perdure.workflows.messages import RunRef

_T = TypeVar("_T")


def world_of(platform: Platform, confined: Confined, run: RunRef) -> World:
    async def own_price(model: str) -> Price | None:
        return await prices.of_model(platform.database, run.workspace, model)

    return World(
        platform.network,
        confined,
        lambda ref: lent(platform.contents.read(run.workspace, ref)),
        lambda model: lent(own_price(model)),
        sandbox=platform.settings.sandbox,
        files=_for_blocks(RunFiles(platform, run.workspace, run.id)),
        store=_for_blocks(RunValues(platform, run.workspace, run.id)),
        memories=_for_blocks(RunMemories(platform, run.workspace, run.id)),
    )


class _Lent:
    def __init__(self, service: object) -> None:
        self._service = service

    def __getattr__(self, name: str) -> Any:
        async def call(*args: Any, **options: Any) -> Any:
            try:
                return await lent(getattr(self._service, name)(*args, **options))
            except PerdureError as error:
                raise BlockError(error.message, code=error.code) from None

        return call


def _for_blocks(service: _T) -> _T:
    """The same async methods, whose refusals fail the step and whose outages make it wait."""
    return cast(_T, _Lent(service))


async def lent(service: Awaitable[_T]) -> _T:
    """An outage is no fault of the block that met it."""
    try:
        return await service
    except Unavailable as error:
        raise WorldError(error.message) from error
