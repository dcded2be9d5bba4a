"""Turns what a block streams into `step.tokens` events: a few a second, and with no secret even across two of them."""

import asyncio
from contextlib import suppress

from perdure.activities.frame import Frame
from perdure.blocks.secrets import Redactor
from perdure.errors import Unavailable
from perdure.services.platform import Platform
from perdure.store.journal import Journal

EVERY_SECONDS = 0.1
MAX_CHARS = 5_000_000
"""For one attempt. The rest is not shown, and is still in the step's outputs."""


class Streamer:
    def __init__(self, platform: Platform, frame: Frame, attempt: int, redact: Redactor) -> None:
        self._platform, self._frame, self._attempt, self._redact = platform, frame, attempt, redact
        self._unsent: dict[str, str] = {}
        self._heard = 0
        self._stop = asyncio.Event()
        self._sending: asyncio.Task[None] | None = None

    def hear(self, text: str, kind: str) -> None:
        self._heard += len(text)
        if self._heard <= MAX_CHARS:
            self._unsent[kind] = self._unsent.get(kind, "") + text.encode(errors="replace").decode()
            self._sending = self._sending or asyncio.create_task(self._send())

    def stop(self) -> None:
        self._stop.set()

    async def stopped(self) -> None:
        if self._sending:
            await asyncio.wait([self._sending])

    def write_rest(self, journal: Journal) -> None:
        for kind, text in self._unsent.items():
            self._write(journal, kind, self._redact(text))

    async def _send(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), EVERY_SECONDS)
                return
            self._unsent = {kind: self._redact(text) for kind, text in self._unsent.items()}
            if ready := {kind: text[:n] for kind, text in self._unsent.items() if (n := self._redact.settled(text))}:
                with suppress(Unavailable):
                    async with self._platform.journal(self._frame.run.workspace, self._frame.run.id) as journal:
                        for kind, text in ready.items():
                            self._write(journal, kind, text)
                    self._unsent = {kind: text[len(ready.get(kind, "")) :] for kind, text in self._unsent.items()}

    def _write(self, journal: Journal, kind: str, text: str) -> None:
        if text and journal.run.finished_at is None:
            job = self._frame.job
            journal.log("step.tokens", job.step, job.node, kind=kind, text=text, attempt=self._attempt)
