"""Temporal's codec-server protocol, through which its UI and its command line read histories."""

import asyncio
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence

from fastapi import APIRouter
from pydantic import BaseModel, Field
from temporalio.api.common.v1 import Payload

from perdure.api.common import App, Viewer
from perdure.errors import Invalid

MAX_PAYLOADS = 10_000
MAX_INFLATED_BYTES = 100_000_000

router = APIRouter(prefix="/codec", tags=["codec"])


class Item(BaseModel):
    metadata: dict[str, str] | None = Field(None, description="Values are in base64.")
    data: str | None = Field(None, description="In base64.")


class Batch(BaseModel):
    payloads: list[Item] = Field([], max_length=MAX_PAYLOADS)


@router.post("/decode")
async def decode_payloads(body: Batch, caller: Viewer, app: App) -> Batch:
    """Decrypt and decompress payloads of this workspace's runs. Any others come back unchanged."""
    opened = await app.cipher.open_for_member(await asyncio.to_thread(_read, body), caller.workspace)
    return await asyncio.to_thread(lambda: _write(_inflated(opened)))


@router.post("/encode")
async def encode_payloads(body: Batch, caller: Viewer, app: App) -> Batch:
    """Encrypt a signal's payloads for any run of this workspace, if histories are encrypted."""
    payloads = await app.cipher.encrypt_for_member(await asyncio.to_thread(_read, body), caller.workspace)
    return await asyncio.to_thread(_write, payloads)


def _read(body: Batch) -> list[Payload]:
    try:
        return [
            Payload(
                metadata={name: b64decode(value, validate=True) for name, value in (item.metadata or {}).items()},
                data=b64decode(item.data or "", validate=True),
            )
            for item in body.payloads
        ]
    except ValueError:
        raise Invalid("A payload is malformed. Send its `data` and the values of its `metadata` in base64.") from None


def _write(payloads: Sequence[Payload]) -> Batch:
    items = [
        Item(
            metadata={name: b64encode(value).decode() for name, value in payload.metadata.items()},
            data=b64encode(payload.data).decode(),
        )
        for payload in payloads
    ]
    return Batch(payloads=items)


def _inflated(payloads: list[Payload]) -> list[Payload]:
    """One that is damaged, or that would take the reply past its limit, stays compressed."""
    room = MAX_INFLATED_BYTES
    for payload in payloads:
        if payload.metadata.get("encoding") != b"json/zlib" or room <= 0:
            continue
        stream = zlib.decompressobj()
        try:
            data = stream.decompress(payload.data, room)
        except zlib.error:
            room = 0  # How much work it took is unknown, so many such must not each get the whole allowance.
            continue
        room -= len(data)
        if stream.eof:
            payload.data, payload.metadata["encoding"] = data, b"json/plain"
    return payloads
