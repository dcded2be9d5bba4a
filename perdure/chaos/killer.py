"""Kills an installation's processes, by the ids that it reports, at moments that a seed decides."""

import os
import random
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle

from perdure.chaos.receiver import BANK, MAIL, MODEL
from perdure.local import Installation

SERVICES = ("server", "temporal", "postgres", "vault")
_AMBUSH_SECONDS = 15


@dataclass(frozen=True)
class Kill:
    victims: tuple[str, ...]
    delay: float
    during: str | None
    """After the delay, wait for a request to this path, and strike between its effect and its answer."""


def plan(count: int, rng: random.Random) -> list[Kill]:
    """The first few are the worst cases, so that even a short trial meets them."""
    worst: list[tuple[tuple[str, ...], str | None]] = [(("server",), MAIL), (SERVICES, BANK), (("server",), MODEL)]
    singles = cycle(SERVICES[::-1])
    while len(worst) < count:
        victims = (next(singles),) if rng.random() < 0.7 else tuple(rng.sample(SERVICES, rng.randint(2, 4)))
        worst.append((victims, rng.choice([None, None, None, MODEL, BANK, MAIL])))
    return [Kill(victims, rng.random() * (0.1 if during else 2), during) for victims, during in worst[:count]]


class Killer:
    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._lock = threading.Lock()
        self._ambush: tuple[str | None, list[int]] | None = None
        self._struck = threading.Event()

    def carry_out(self, kill: Kill, go: threading.Event) -> None:
        """Sets `go` once it is ready to strike, and returns once all is healthy again."""
        pids = self._installation.up(say=lambda _: None).pids
        self._struck.clear()
        time.sleep(kill.delay if kill.during else 0)
        self._ambush = (kill.during, [pid for name in kill.victims if (pid := pids[name])])
        go.set()
        self._struck.wait(_AMBUSH_SECONDS if kill.during else kill.delay)
        self.on_request(kill.during)
        while any(self._installation.status().pids[name] == pids[name] for name in kill.victims):
            time.sleep(0.05)
        self._installation.up(say=lambda _: None)

    def on_request(self, path: str | None) -> None:
        with self._lock:
            if self._ambush and self._ambush[0] == path:
                for pid in self._ambush[1]:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                self._ambush = None
                self._struck.set()
