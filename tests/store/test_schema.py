import asyncio
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text
from sqlmodel import SQLModel

from perdure.errors import Invalid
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
