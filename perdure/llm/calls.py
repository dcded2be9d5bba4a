"""Sends one request to a model. Nothing is retried here, and failures surface as httpx2's own errors."""

import asyncio
import importlib
from types import ModuleType

import httpx2

from perdure.llm.exchange import Endpoint, Reply, Request
from perdure.llm.providers import PROVIDERS


async def load_sdk(model: str) -> ModuleType:
    """Takes a second or two the first time, and so is worth doing before any credit is held."""
    protocol = PROVIDERS[model.partition("/")[0]].protocol
    return await asyncio.to_thread(importlib.import_module, f"perdure.llm.{protocol}")


async def complete(request: Request, endpoint: Endpoint, http: httpx2.AsyncClient) -> Reply:
    sdk = await load_sdk(request.model)
    try:
        reply: Reply = await sdk.send(request, endpoint, http)
    except sdk.StatusError as error:
        raise httpx2.HTTPStatusError(error.message, request=error.request, response=error.response) from None
    except sdk.ConnectionFailure as error:
        raise error.__cause__ or error from None
    return reply
