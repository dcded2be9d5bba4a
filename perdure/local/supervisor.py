"""The detached process behind `perdure up`. A home has at most one, and it stops the services before it exits."""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from perdure.local import logs, stack
from perdure.local.home import Home
from perdure.local.keeper import Keeper
from perdure.local.ports import Ports


def supervise(home: Home) -> None:
    """Run until signalled, or until the home is deleted."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))

    identity = home.identity()
    ports = Ports(home)
    keepers = [Keeper(service, ports) for service in stack.services(home)]
    for keeper in reversed(keepers):
        keeper.take_over()
    for keeper in keepers:
        keeper.start()

    while not signals and _exists(home, identity):
        for name in ("supervisor", *(keeper.name for keeper in keepers)):
            with suppress(OSError):
                logs.rotate(home.log(name))
        time.sleep(0.2)

    *others, server = keepers
    for group in ([server], others):
        for keeper in group:
            keeper.leave()
        for keeper in group:
            keeper.join()


def _exists(home: Home, identity: str) -> bool:
    try:
        return home.identity() == identity
    except FileNotFoundError:
        return False


def main() -> None:
    home = Home(Path(sys.argv[1]))
    try:
        # Process ids mean nothing to another container that shares the folder, but a lock does.
        with FileLock(home.run / "supervisor.lock", timeout=3):
            supervise(home)
    except Timeout:
        sys.exit(f"Another supervisor is using {home.path}, perhaps in another container.")


if __name__ == "__main__":
    main()
