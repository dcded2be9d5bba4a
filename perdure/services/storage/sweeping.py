"""Deletes what nothing needs any more. Every process does so, and none depends on another having done it."""

import asyncio
import logging

from perdure.errors import Unavailable
from perdure.services.platform import Platform
from perdure.services.storage import kept

SWEEP_SECONDS = 30

_log = logging.getLogger(__name__)


async def sweep(platform: Platform) -> None:
    """Runs until cancelled."""
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        try:
            await kept.sweep(platform.database)
            await platform.contents.sweep()
        except Unavailable as error:
            _log.warning("Unused storage is left for later: %s", error.message)
        except Exception:
            _log.exception("Sweeping storage failed")
