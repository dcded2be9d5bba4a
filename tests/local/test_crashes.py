"""Whatever is killed, the installation comes back with its data and addresses, or stops completely."""

import asyncio
import shutil
import socket
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest

from perdure.errors import Unavailable
from tests.local.stacks import (
    SERVICES,
    addresses,
    alive,
    assert_kept,
    dead_proxy,
    eventually,
    family,
    kill,
    moved_away,
    store_everywhere,
)


@asynccontextmanager
async def busy_backend(status):
    """A PostgreSQL process that is computing, and so does not notice that its parent has died."""
    connection = await asyncpg.connect(status.database_url)
    backend = psutil.Process(connection.get_server_pid())
    await connection.execute("SET statement_timeout = '100s'")
    query = asyncio.create_task(connection.execute("DO $$ BEGIN LOOP END LOOP; END $$"))
    try:
        await asyncio.to_thread(eventually, lambda: "DO" in " ".join(backend.cmdline()).split())
        yield backend
    finally:
        with suppress(psutil.NoSuchProcess):
            backend.terminate()
        await asyncio.gather(query, return_exceptions=True)
        connection.terminate()


@pytest.mark.parametrize("name", SERVICES)
async def test_a_killed_service_comes_back_by_itself(stack, name):
    word, before = await store_everywhere(stack), stack.status()

    kill(before, name)
    eventually(lambda: stack.status().running)

    after = stack.status()
    assert [other for other in before.pids if before.pids[other] != after.pids[other]] == [name]
    assert addresses(after) == addresses(before)
    await assert_kept(stack, word)


def test_a_new_supervisor_adopts_the_running_services_and_watches_them(stack):
    before = stack.status()
    kill(before, "supervisor")
    assert not stack.status().running

    adopted = stack.up()
    assert [name for name in before.pids if before.pids[name] != adopted.pids[name]] == ["supervisor"]

    kill(adopted, "vault")
    restarted = stack.up()
    assert [name for name in adopted.pids if adopted.pids[name] != restarted.pids[name]] == ["vault"]


async def test_up_recovers_after_everything_is_killed(stack):
    word, before = await store_everywhere(stack), stack.status()
    async with busy_backend(before) as backend:
        old = family(before)
        kill(before, "supervisor", *SERVICES)
        assert alive([backend])

        after = stack.up()

        assert alive(old) == []
    assert addresses(after) == addresses(before)
    await assert_kept(stack, word)


async def test_down_stops_orphans(stack):
    status = stack.status()
    async with busy_backend(status):
        old = family(status)
        kill(status, "supervisor", "postgres")

        assert stack.down()

        assert alive(old) == []


async def test_down_leaves_no_process_and_loses_nothing(stack, monkeypatch):
    word, before, token = await store_everywhere(stack), stack.status(), stack.token()
    old = family(before)
    waiting = asyncio.create_task(asyncio.to_thread(stack.wait))
    done, _ = await asyncio.wait([waiting], timeout=0.1)
    assert not done

    assert stack.down()
    await waiting
    assert alive(old) == []
    assert set(stack.status().pids.values()) == {None}
    assert not stack.down()

    with dead_proxy() as proxy, monkeypatch.context() as patch:
        for name, value in proxy.items():
            patch.setenv(name, value)
        after = stack.up()
    # Another installation on this machine may take a usual port while this one is down, but not a spare one.
    usual = (":8080", ":7233", ":8233", ":5432/perdure", ":8200")
    assert {address for address in addresses(before) if not address.endswith(usual)} <= set(addresses(after))
    assert stack.token() == token
    await assert_kept(stack, word)


async def test_a_stranger_on_our_port_is_avoided_and_told_nothing(stack):
    word, before = await store_everywhere(stack), stack.status()
    kill(before, "supervisor", "server", "vault")

    with socket.socket() as stranger:
        stranger.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        eventually(lambda: binds(stranger, urlsplit(before.vault_url).port))
        stranger.listen()
        stranger.setblocking(False)

        after = stack.up()

        with pytest.raises(BlockingIOError):
            stranger.accept()
    assert after.vault_url != before.vault_url
    assert psutil.Process(after.pids["server"]).environ()["PERDURE_VAULT_URL"] == after.vault_url
    await assert_kept(stack, word)


def binds(listener, port):
    with suppress(OSError):
        listener.bind(("127.0.0.1", port))
        return True
    return False


def test_a_copy_of_a_running_home_does_not_touch_the_original(stack, fresh):
    before, copy = stack.status(), fresh("copy")
    for folder in ("run", "keys"):
        shutil.copytree(stack.home / folder, copy.home / folder)

    assert set(copy.status().pids.values()) == {None}
    assert not copy.down()
    assert stack.status() == before


async def test_a_lost_unseal_key_is_reported_and_the_secrets_are_kept(stack):
    word = await store_everywhere(stack)

    with moved_away(stack.home / "keys/vault.json"):
        kill(stack.status(), "vault")
        with pytest.raises(Unavailable, match=r"Vault did not start: .*vault\.json is missing"):
            stack.up()

    stack.up()
    await assert_kept(stack, word)


def test_a_failed_start_shows_the_log_and_leaves_nothing_running(stack):
    stack.down()
    config = stack.home / "data/postgres/postgresql.auto.conf"
    good = config.read_text()
    config.write_text("no_such_setting = 1\n")
    try:
        with pytest.raises(Unavailable, match="PostgreSQL did not start") as failure:
            stack.up()
    finally:
        config.write_text(good)

    assert "no_such_setting" in failure.value.message
    assert str(stack.logs / "postgres.log") in failure.value.message
    assert set(stack.status().pids.values()) == {None}
