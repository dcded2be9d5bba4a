"""Sends one request to a model. Nothing is retried here, and failures surface as httpx2's own errors."""

import asyncio
import importlib

import httpx2

from perdure.llm.exchange import Endpoint, Reply, Request
from perdure.llm.providers import PROVIDERS


async def complete(request: Request, endpoint: Endpoint, http: httpx2.AsyncClient) -> Reply:
    provider = PROVIDERS[request.model.partition("/")[0]]
    sdk = await asyncio.to_thread(importlib.import_module, f"perdure.llm.{provider.protocol}")
    try:
        reply: Reply = await sdk.send(request, endpoint, http)
    except sdk.StatusError as error:
        raise httpx2.HTTPStatusError(error.message, request=error.request, response=error.response) from None
    except sdk.ConnectionFailure as error:
        raise error.__cause__ or error from None
    return reply
