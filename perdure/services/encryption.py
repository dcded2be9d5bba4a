"""Encrypts what Temporal stores. A payload is bound to its run, and opens only for that run or for its workspace's
members. Plain payloads always pass and encrypted ones are always opened, so the setting can change while runs wait.

Histories hold this format: the metadata below, and as data a nonce followed by the AES-GCM of the whole inner payload.
"""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Self
from uuid import UUID

from cryptography.exceptions import InvalidTag
from sqlmodel import select
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
    SerializationContext,
    WithSerializationContext,
    WorkflowSerializationContext,
)

from perdure.errors import Unavailable
from perdure.store.database import Database
from perdure.store.history_keys import HistoryKeys, UnknownKey
from perdure.store.tables import Run
from perdure.workflows.payloads import CONVERTER

ENCODING = b"binary/perdure-aes-gcm"
KEY, OWNER = "perdure-key", "perdure-owner"
"""Metadata: the wrapped data key, and `run/ID` or `workspace/ID`, which is authenticated along with the data."""

_NONCE_BYTES, _TAG_BYTES = 12, 16
_RETRY_SECONDS = 0.5
_log = logging.getLogger(__name__)


class Cipher:
    def __init__(self, keys: HistoryKeys, database: Database, *, encrypts: bool, patient: bool) -> None:
        self._keys, self._database, self.encrypts = keys, database, encrypts
        self.patient = patient
        """Whether workflow tasks and messages wait for a key that cannot be had, or raise Unavailable."""
        self._waiting: list[str] = []

    def converter(self) -> DataConverter:
        failures = DefaultFailureConverterWithEncodedAttributes if self.encrypts else DefaultFailureConverter
        return dataclasses.replace(CONVERTER, payload_codec=_Codec(self), failure_converter_class=failures)

    async def encrypt(self, payload: Payload, owner: str) -> Payload:
        key, nonce = await self._keys.take(), os.urandom(_NONCE_BYTES)
        return Payload(
            metadata={"encoding": ENCODING, KEY: key.wrapped.encode(), OWNER: owner.encode()},
            data=nonce + key.cipher.encrypt(nonce, payload.SerializeToString(), owner.encode()),
        )

    async def open_for_run(self, payload: Payload, run: str) -> Payload:
        """One that is forged or another run's stays as it is. The SDK then drops it if it is a signal, so that it
        cannot jam the run, and otherwise fails the task."""
        if not _is_encrypted(payload):
            return payload
        owner = _field(payload, OWNER)
        is_ours = owner == f"run/{run}" or owner == await self._workspace_of(f"run/{run}")
        if is_ours and (opened := await self._decrypt(payload)) is not None:
            return opened
        _log.warning("Run %s has a payload that was altered, or encrypted for another run.", run)
        return payload

    async def open_for_member(self, payloads: Sequence[Payload], workspace: UUID) -> list[Payload]:
        """Those of other workspaces, and those that do not open, stay as they are."""
        ours, result = f"workspace/{workspace}", list(payloads)
        allowed = {ours: True}
        for index, payload in enumerate(payloads):
            if not _is_encrypted(payload):
                continue
            if (owner := _field(payload, OWNER)) not in allowed:
                allowed[owner] = await self._workspace_of(owner) == ours
            with suppress(UnknownKey):
                if allowed[owner] and (opened := await self._decrypt(payload)) is not None:
                    result[index] = opened
        return result

    async def encrypt_for_member(self, payloads: Sequence[Payload], workspace: UUID) -> list[Payload]:
        """Temporal's tools do not say which run a signal is for, so it is bound to the sender's workspace."""
        if not self.encrypts:
            return list(payloads)
        return [await self.encrypt(payload, f"workspace/{workspace}") for payload in payloads]

    async def reveal(self, failure: Failure, run: UUID) -> None:
        """Puts an encrypted failure's message back in its place, or else the reason why it cannot be read."""
        if failure.HasField("encoded_attributes"):
            try:
                opened = await self.open_for_run(failure.encoded_attributes, str(run))
            except Unavailable as error:
                failure.message = error.message
                return
            if not _is_encrypted(opened):
                failure.message = CONVERTER.payload_converter.from_payload(opened)["message"]

    async def obstacle(self) -> str | None:
        """Why keys cannot be had, if that may be what holds a run up."""
        if self._waiting:
            return self._waiting[-1]
        if self.encrypts:  # The worker that waits may be another process.
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._keys.version(), 1)
            except Unavailable as error:
                return error.message
        return None

    async def insist(self, work: Callable[[], Awaitable[list[Payload]]]) -> list[Payload]:
        """Temporal retries a failed workflow task ever more slowly, while one that waits goes on when Vault does."""
        while True:
            try:
                return await work()
            except Unavailable as error:
                # No wait mends an unknown key, and the task would keep its place in the worker even after its run.
                if not self.patient or isinstance(error, UnknownKey):
                    raise
                reason = error.message
            self._waiting.append(reason)
            try:
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                self._waiting.remove(reason)

    async def _decrypt(self, payload: Payload) -> Payload | None:
        data = payload.data
        if len(data) < _NONCE_BYTES + _TAG_BYTES:
            return None
        cipher = await self._keys.unwrap(_field(payload, KEY))
        try:
            return Payload.FromString(cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], payload.metadata[OWNER]))
        except InvalidTag:
            return None

    async def _workspace_of(self, owner: str) -> str | None:
        try:
            run = UUID(owner.removeprefix("run/"))
        except ValueError:
            return None
        async with self._database.transaction() as session:
            found = (await session.exec(select(Run.workspace_id).where(Run.id == run))).first()
        return f"workspace/{found}" if found else None


class _Codec(PayloadCodec, WithSerializationContext):
    def __init__(self, cipher: Cipher, run: str = "", *, in_activity: bool = False) -> None:
        self._cipher, self._run, self._in_activity = cipher, run, in_activity

    def with_context(self, context: SerializationContext) -> Self:
        if not isinstance(context, WorkflowSerializationContext | ActivitySerializationContext):
            return self
        # Our workflow leaves activities' ids to the SDK, so only the activity's own side has one.
        in_activity = isinstance(context, ActivitySerializationContext) and bool(context.activity_id)
        return type(self)(self._cipher, context.workflow_id or "", in_activity=in_activity)

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        if not self._cipher.encrypts:
            return list(payloads)
        return await self._each(payloads, lambda payload: self._cipher.encrypt(payload, f"run/{self._run}"))

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self._each(payloads, lambda payload: self._cipher.open_for_run(payload, self._run))

    async def _each(self, payloads: Sequence[Payload], turn: Callable[[Payload], Awaitable[Payload]]) -> list[Payload]:
        async def work() -> list[Payload]:
            return [await turn(payload) for payload in payloads]

        # An activity that waited here would miss its heartbeats, and later run beside its own retry. Failing costs
        # nothing: the retry finds whatever was recorded, and only a block's own failures count as attempts.
        return await (work() if self._in_activity else self._cipher.insist(work))


def _is_encrypted(payload: Payload) -> bool:
    return payload.metadata.get("encoding") == ENCODING


def _field(payload: Payload, name: str) -> str:
    return payload.metadata.get(name, b"").decode(errors="replace")
