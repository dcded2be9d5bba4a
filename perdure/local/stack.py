"""The four services together. The server stops first, so that it can finish its steps while the others still answer."""

from concurrent.futures import ThreadPoolExecutor

from perdure.local.home import Home
from perdure.local.postgres import Postgres
from perdure.local.server import Server
from perdure.local.service import Service
from perdure.local.temporal import Temporal
from perdure.local.vault import Vault


def services(home: Home) -> list[Service]:
    """The server comes last: when it is unwell, one of the others is the likelier cause."""
    return [Postgres(home), Temporal(home), Vault(home), Server(home)]


def stop_all(home: Home) -> bool:
    """Says whether anything was running."""
    *others, server = services(home)
    stopped = server.stop()
    with ThreadPoolExecutor() as pool:
        return any([stopped, *pool.map(Service.stop, others)])
