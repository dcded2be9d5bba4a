"""What a healthy installation offers."""

import json
import os
import stat
from dataclasses import asdict
from datetime import timedelta
from urllib.parse import urlsplit

import asyncpg
import hvac
import psutil
import pytest
from hvac.exceptions import Forbidden
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from perdure.errors import Invalid
from perdure.local import logs
from tests.local.stacks import SERVICES, eventually, kill, sql, vault


def test_up_changes_nothing_when_all_is_up(stack):
    before, said = stack.status(), []

    assert stack.up(say=said.append) == before
    assert said == []
    printed = json.loads(json.dumps(asdict(before)))
    assert printed["running"] is True
    assert {name for name, pid in printed["pids"].items() if pid} == {*SERVICES, "supervisor"}


def test_every_port_is_on_loopback(stack):
    status = stack.status()
    ours = [psutil.Process(status.pids[name]) for name in ("server", "temporal", "vault")]
    listening = [c.laddr for process in ours for c in process.net_connections() if c.status == psutil.CONN_LISTEN]

    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert {urlsplit(url).port for url in (status.url, status.temporal_ui, status.vault_url)} < {
        address.port for address in listening
    }


async def test_postgres_is_private_has_pgvector_and_is_not_root(stack):
    status = stack.status()
    await sql(stack, "CREATE EXTENSION IF NOT EXISTS vector")

    assert await sql(stack, "SELECT '[0,3]'::vector <-> '[4,0]'") == 5
    assert await sql(stack, "SHOW listen_addresses") == "127.0.0.1"
    assert 0 not in psutil.Process(status.pids["postgres"]).uids()
    assert (stack.home / "data/postgres/PG_VERSION").exists()
    assert stat.S_IMODE(stack.home.parent.stat().st_mode) == 0o700
    with pytest.raises(asyncpg.InvalidPasswordError):
        await asyncpg.connect(status.database_url, password="wrong")


async def test_temporal_keeps_finished_runs_for_30_days(stack):
    client = await Client.connect(stack.status().temporal_address)
    found = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))

    assert found.config.workflow_execution_retention_ttl.ToTimedelta() == timedelta(days=30)


def test_the_servers_vault_token_lasts_and_reaches_only_its_own_paths(stack):
    client = vault(stack)
    client.secrets.kv.v2.create_or_update_secret("perdure/a/b", {"key": "value"})
    client.secrets.kv.v2.delete_metadata_and_all_versions("perdure/a/b")

    assert client.secrets.transit.generate_data_key("perdure-history", key_type="plaintext")["data"]["plaintext"]
    assert client.sys.read_seal_status()["storage_type"] == "file"
    assert timedelta(seconds=client.auth.token.lookup_self()["data"]["ttl"]) > timedelta(days=50 * 365)
    with pytest.raises(Forbidden):
        client.secrets.kv.v2.create_or_update_secret("other/a", {"key": "value"})
    with pytest.raises(Forbidden):
        client.sys.list_policies()


def test_up_replaces_an_earlier_versions_vault_policy(stack):
    root = hvac.Client(stack.status().vault_url, stack.vault_root_token())
    root.sys.create_or_update_acl_policy("perdure", 'path "transit/*" { capabilities = ["create", "update"] }')
    vault(stack).secrets.transit.create_key("before")

    stack.up()

    with pytest.raises(Forbidden):
        vault(stack).secrets.transit.create_key("after")


def test_keys_are_only_in_private_files(stack):
    env = stack.server_env()
    keys = [stack.token(), env["PERDURE_VAULT_TOKEN"], urlsplit(env["PERDURE_DATABASE_URL"]).password]
    keys += json.loads((stack.home / "keys/vault.json").read_text()).values()
    shown = [" ".join(psutil.Process(pid).cmdline()) for pid in stack.status().pids.values()]
    shown += [log.read_text() for log in stack.logs.iterdir()]

    assert stack.token().startswith("pd_")
    assert {stat.S_IMODE(file.stat().st_mode) for file in (stack.home / "keys").iterdir()} == {0o600}
    assert not [key for key in keys if key in "\n".join(shown)]


def test_a_long_log_is_cut_back(stack):
    log = stack.logs / "supervisor.log"
    with log.open("ab") as file:
        file.write(b"x" * 2 * logs.MAX_BYTES + b"newest\n")

    eventually(lambda: log.stat().st_size < logs.MAX_BYTES)

    older = (stack.logs / "supervisor.log.1").read_bytes()
    assert len(older) == logs.MAX_BYTES
    assert older.endswith(b"newest\n")


def test_new_allowed_hosts_restart_only_the_server_and_outlast_a_crash(stack, monkeypatch):
    def allowed(status):
        return psutil.Process(status.pids["server"]).environ().get("PERDURE_ALLOW_HOSTS")

    before = stack.status()
    monkeypatch.setenv("PERDURE_ALLOW_HOSTS", "127.0.0.1")
    changed = stack.up()
    assert (allowed(changed), stack.up()) == ("127.0.0.1", changed)
    assert [name for name in before.pids if before.pids[name] != changed.pids[name]] == ["server"]

    monkeypatch.delenv("PERDURE_ALLOW_HOSTS")
    assert stack.up() == changed
    kill(changed, "supervisor", "server")
    assert allowed(stack.up()) == "127.0.0.1"


def test_our_own_addresses_are_not_taken_for_the_users(stack, monkeypatch):
    before = stack.status()
    for name, value in stack.server_env().items():
        monkeypatch.setenv(name, value)

    assert stack.up() == before


def test_the_users_own_services_are_used_instead_of_ours(stack, fresh, monkeypatch):
    theirs = stack.server_env()
    borrower = fresh("borrower")
    monkeypatch.setenv("PERDURE_VAULT_URL", theirs["PERDURE_VAULT_URL"])
    with pytest.raises(Invalid, match="PERDURE_VAULT_TOKEN"):
        borrower.up()
    for name in ("PERDURE_VAULT_TOKEN", "PERDURE_TEMPORAL_ADDRESS"):
        monkeypatch.setenv(name, theirs[name])

    status = borrower.up()

    assert {name for name, pid in status.pids.items() if pid} == {"supervisor", "server", "postgres"}
    told = psutil.Process(status.pids["server"]).environ()
    for name in ("PERDURE_VAULT_URL", "PERDURE_VAULT_TOKEN", "PERDURE_TEMPORAL_ADDRESS"):
        assert told[name] == os.environ[name]
    assert told["PERDURE_DATABASE_URL"] == status.database_url != theirs["PERDURE_DATABASE_URL"]
    assert borrower.down()
    assert stack.status().running
