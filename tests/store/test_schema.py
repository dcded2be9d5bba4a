import asyncio
from pathlib import Path
from uuid import uuid4

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text
from sqlmodel import SQLModel

from perdure.errors import Invalid
from perdure.services import access
from perdure.services.credentials import stored
from perdure.services.money import reports
from perdure.store import database


async def test_the_migrations_build_the_tables_that_the_code_declares(platform):
    async with platform.database.engine.connect() as connection:
        differences = await connection.run_sync(
            lambda sync: compare_metadata(MigrationContext.configure(sync), SQLModel.metadata)
        )

    assert differences == []
    assert (
        ScriptDirectory(Path(database.__file__).with_name("migrations")).get_current_head() == database.SCHEMA_VERSION
    )


def test_every_owned_row_has_a_workspace():
    unowned = {name for name, table in SQLModel.metadata.tables.items() if "workspace_id" not in table.columns}

    assert unowned == {"workspaces", "users", "tiers", "throttles"}


@pytest.fixture
def empty_database(stack):
    stack.sql("CREATE DATABASE spare")
    yield stack.status.database_url.rpartition("/")[0] + "/spare"
    stack.sql("DROP DATABASE spare WITH (FORCE)")


async def test_several_processes_can_migrate_at_once_and_a_newer_schema_is_refused(empty_database):
    processes = [database.Database(empty_database) for _ in range(3)]
    await asyncio.gather(*(process.migrate() for process in processes))
    async with processes[0].engine.begin() as connection:
        await connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(Invalid, match="newer than this Perdure"):
        await processes[1].migrate()
    await asyncio.gather(*(process.close() for process in processes))


FIRST_SCHEMA_ROWS = """
INSERT INTO workspaces (id, name, created_at) VALUES ('{id}', 'default', now());
INSERT INTO users (id, name, created_at) VALUES ('{id}', 'bo', now());
INSERT INTO members (workspace_id, user_id, role) VALUES ('{id}', '{id}', 'editor');
INSERT INTO api_keys (id, workspace_id, user_id, digest, from_settings, created_at) VALUES ('{id}', '{id}', '{id}', '{digest}', false, now());
INSERT INTO credentials (id, workspace_id, name, provider, hosts, updated_at) VALUES ('{id}', '{id}', 'openai', 'openai', '[]', now());
INSERT INTO runs (id, workspace_id, graph, version, plan, status, parked, paused, inputs, errors, warnings, skipped, cost, held,
    standing_approvals, lineage, redo, events, commands, bursts, started_by, created_at, updated_at)
    VALUES ('{id}', '{id}', 'refund', 1, '', 'completed', false, false, '[]', '[]', '[]', '[]', 5, 0, '{{}}', '[]', '{{}}', 0, 0, 0, 'bo', now(), now());
INSERT INTO steps (run_id, id, workspace_id, position, scope, place, node, block, status, attempts, failures, interruptions, maybe_done,
    begun, effect, inputs, outcome_call, cost, started_at)
    VALUES ('{id}', 'a:1', '{id}', 1, '', '', 'a', 'ai.generate', 'completed', 1, 0, 0, false, false, 'repeatable', '{{"model": ["openai/x"]}}', 1, 5, now());
INSERT INTO ledger (workspace_id, key, kind, source, target, amount, estimated, run_id, step, at)
    VALUES ('{id}', 'settle/a', 'settle', 'held', 'spent', 5, false, '{id}', 'a:1', now());
"""


async def test_what_the_first_schema_holds_opens_in_this_one(empty_database):
    db, workspace = database.Database(empty_database), uuid4()
    async with db.engine.begin() as connection:
        await connection.run_sync(database._upgrade, "0001")
    connection = await db.connect()
    await connection.execute(FIRST_SCHEMA_ROWS.format(id=workspace, digest=access.digest("old-key")))
    await connection.close()
    await db.migrate()

    assert (await access.authenticate(db, "old-key")).may("run")
    for by, name in {"graph": "refund", "block": "ai.generate", "model": "openai/x"}.items():
        assert await reports.usage(db, workspace, by, reports.Period(None, None), 10) == [(name, 5, 1)]
    async with db.transaction() as session:
        row = await stored.find(session, workspace, "openai", "")
    assert (row.id, row.kind, row.status, row.trusted) == (workspace, "api_key", "ready", True)
    await db.close()
