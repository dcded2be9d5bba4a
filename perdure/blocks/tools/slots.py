"""Bounds how many processes of one kind a worker has running."""

import asyncio
from weakref import WeakKeyDictionary


class Slots:
    def __init__(self, count: int) -> None:
        self.count = count
        self._of_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    def __call__(self) -> asyncio.Semaphore:
        return self._of_loop.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.count))
