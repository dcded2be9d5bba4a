"""Ways to use and to break an installation, as a user or a crash would."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import asyncpg
import hvac
import psutil
from temporalio.client import Client

from perdure.local import Installation, Status

SERVICES = ("server", "temporal", "postgres", "vault")
UP = "from perdure.local import Installation; print(Installation().up().pids['supervisor'])"


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)


def up_in_another_process(installation: Installation) -> subprocess.Popen[str]:
    env = os.environ | {"PERDURE_HOME": str(installation.home)}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", UP], env=env, stdout=pipe, stderr=pipe, text=True)


def family(status: Status) -> list[psutil.Process]:
    parents = [psutil.Process(pid) for pid in status.pids.values() if pid]
    return list({*parents, *(child for parent in parents for child in parent.children(recursive=True))})


def alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill(status: Status, *names: str) -> None:
    doomed = [psutil.Process(pid) for name in names if (pid := status.pids[name])]
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not alive(doomed))


def addresses(status: Status) -> list[str]:
    return [status.url, status.temporal_address, status.temporal_ui, status.database_url, status.vault_url]


def vault(installation: Installation) -> hvac.Client:
    env = installation.server_env()
    return hvac.Client(env["PERDURE_VAULT_URL"], env["PERDURE_VAULT_TOKEN"])


async def sql(installation: Installation, query: str, *args: object) -> object:
    connection = await asyncpg.connect(installation.server_env()["PERDURE_DATABASE_URL"])
    try:
        return await connection.fetchval(query, *args)
    finally:
        await connection.close()


async def store_everywhere(installation: Installation) -> str:
    """Put a new word in each of the three services."""
    word = uuid4().hex
    await sql(installation, "CREATE TABLE IF NOT EXISTS kept_words (word text)")
    await sql(installation, "INSERT INTO kept_words VALUES ($1)", word)
    vault(installation).secrets.kv.v2.create_or_update_secret(f"perdure/{word}", {"word": word})
    temporal = await Client.connect(installation.server_env()["PERDURE_TEMPORAL_ADDRESS"])
    await temporal.start_workflow(word, id=word, task_queue="unserved")
    return word


async def assert_kept(installation: Installation, word: str) -> None:
    assert await sql(installation, "SELECT count(*) FROM kept_words WHERE word = $1", word) == 1
    secret = vault(installation).secrets.kv.v2.read_secret_version(f"perdure/{word}", raise_on_deleted_version=True)
    assert secret["data"]["data"] == {"word": word}
    temporal = await Client.connect(installation.server_env()["PERDURE_TEMPORAL_ADDRESS"])
    assert (await temporal.get_workflow_handle(word).describe()).workflow_type == word


@contextmanager
def dead_proxy() -> Iterator[dict[str, str]]:
    """Variables naming a proxy that refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": ""}
        yield env | {name.upper(): value for name, value in env.items()}


@contextmanager
def moved_away(path: Path) -> Iterator[None]:
    elsewhere = path.rename(path.with_name("elsewhere"))
    try:
        yield
    finally:
        elsewhere.replace(path)
