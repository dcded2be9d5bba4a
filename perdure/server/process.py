"""Runs until SIGTERM or Ctrl-C, then drains: requests are answered, and running steps get a moment to finish."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Iterator

import uvloop

from perdure.activities.worker import Activities
from perdure.errors import Unavailable
from perdure.server.connect import connected
from perdure.services.platform import Platform
from perdure.services.storage import sweeping
from perdure.settings import Settings


def serve(settings: Settings, *, address: tuple[str, int] | None, worker: bool) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("perdure").setLevel(logging.INFO)
    # A step's failure is in its run's record; Temporal would log each one again, with a traceback.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
    uvloop.run(_serve(settings, address, worker))


async def _serve(settings: Settings, address: tuple[str, int] | None, worker: bool) -> None:
    async with connected(settings) as platform:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        listener = _listen(*address) if address else None
        async with asyncio.TaskGroup() as group:
            chores = [group.create_task(platform.relay.sweep()), group.create_task(platform.vault.session.keep())]
            chores.append(group.create_task(sweeping.sweep(platform)))
            parts = [group.create_task(_work(platform, stop))] if worker else []
            if listener:
                chores.append(group.create_task(platform.notices.listen()))
                parts.append(group.create_task(_answer(platform, listener, stop)))
            await asyncio.sleep(0)
            gc.set_threshold(100_000)  # Reading a large value makes millions of objects, none of them garbage.
            gc.freeze()  # Or each full collection walks every imported module, and holds the loop meanwhile.
            logging.getLogger(__name__).info("Ready%s", f" at http://{address[0]}:{address[1]}" if address else "")
            await asyncio.wait(parts)
            for chore in chores:
                chore.cancel()


async def _work(platform: Platform, stop: asyncio.Event) -> None:
    activities = Activities(platform)
    try:
        async with activities.worker():
            await stop.wait()
            platform.cipher.patient = False  # The worker cannot stop while a task of its waits for Vault.
    finally:
        await activities.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise Unavailable(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --port.") from None


async def _answer(platform: Platform, listener: socket.socket, stop: asyncio.Event) -> None:
    import uvicorn

    from perdure.api.app import create_app

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            yield

    config = uvicorn.Config(
        create_app(platform),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=5,
        timeout_keep_alive=75,
    )
    server = Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    await asyncio.wait([serving, asyncio.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
    stop.set()
    platform.notices.close()
    server.should_exit = True
    await serving
