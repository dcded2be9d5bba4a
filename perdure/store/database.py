"""Connections to PostgreSQL, and the schema's migrations."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, TypeAlias, cast

import asyncpg
from pydantic_core import from_json, to_json
from sqlalchemy import Connection, event, exc, func, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn
from sqlmodel import select
from sqlmodel.ext.asyncio.session import AsyncSession

from perdure.errors import Invalid, Unavailable

Session: TypeAlias = AsyncSession
Driver: TypeAlias = "asyncpg.Connection[asyncpg.Record]"
"""For the few statements that every step makes: plain SQL on the driver takes a quarter of the time."""

SCHEMA_VERSION = "0005"
_MIGRATION_LOCK = 0x7065_7264
_PASSING_STATES = ("08", "40", "53", "57")  # Connection, rolled back, out of resources, shutting down.


def is_outage(error: BaseException) -> bool:
    """Whether an error says that the database is away, rather than that a statement is wrong."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(
            cause, OSError | exc.TimeoutError | asyncpg.ConnectionDoesNotExistError | asyncpg.InternalClientError
        ):
            return True
        if (
            getattr(cause, "connection_invalidated", False)
            or str(getattr(cause, "sqlstate", ""))[:2] in _PASSING_STATES
        ):
            return True
        if isinstance(cause, asyncpg.InterfaceError) and "closed" in str(cause):
            return True
        cause = cause.__cause__
    return False


class Database:
    def __init__(self, url: str) -> None:
        self._url = url.replace("postgresql+asyncpg://", "postgresql://", 1)
        self.engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=self.connect,
            pool_size=10,
            max_overflow=10,
            pool_use_lifo=True,
            hide_parameters=True,
            json_serializer=lambda value: to_json(value).decode(),
            json_deserializer=from_json,
        )
        event.listen(self.engine.sync_engine, "checkout", _refuse_if_closed)

    async def connect(self) -> Driver:
        # A worker that freezes inside a transaction must not keep a run locked.
        return await asyncpg.connect(
            self._url, timeout=10, server_settings={"idle_in_transaction_session_timeout": "60s"}
        )

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Session]:
        """Commits if the block ends normally. Raises Unavailable if the database is away."""
        with _outages():
            async with AsyncSession(self.engine, expire_on_commit=False) as session, session.begin():
                yield session

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[Driver]:
        """A connection outside any transaction."""
        with _outages():
            pooled = await self.engine.raw_connection()
            try:
                yield cast(Driver, pooled.driver_connection)
            finally:
                await greenlet_spawn(pooled.close)

    async def migrate(self, patience: float = 60) -> None:
        """Waits for the database, and brings its schema up to date. Several processes may do so at once."""
        deadline = asyncio.get_running_loop().time() + patience
        while True:
            try:
                async with self.engine.begin() as connection:
                    await connection.run_sync(_upgrade)
                return
            except Exception as error:
                if isinstance(error, Invalid):
                    raise
                absent = isinstance(getattr(error, "orig", error), asyncpg.InvalidCatalogNameError)
                if not (is_outage(error) or absent) or asyncio.get_running_loop().time() > deadline:
                    raise Unavailable(f"PostgreSQL cannot be used: {error}. Check PERDURE_DATABASE_URL.") from error
                await asyncio.sleep(0.1)

    async def schema_version(self) -> str | None:
        async with self.transaction() as session:
            return await (await session.connection()).run_sync(_version)

    async def close(self) -> None:
        await self.engine.dispose()


async def driver_of(session: Session) -> Driver:
    """The session's connection, inside its transaction."""
    connection = await session.connection()
    driver = cast(Driver, cast(Any, connection.sync_connection).connection.driver_connection)
    if not driver.is_in_transaction():  # SQLAlchemy begins one only with its first statement.
        await connection.exec_driver_sql("SELECT")
    return driver


async def lock_name(session: Session, name: str) -> None:
    """Transactions that lock the same name take turns."""
    await session.exec(select(func.pg_advisory_xact_lock(func.hashtext(name))))


def as_json(value: object) -> str | None:
    """A value for a `json` column, in plain SQL."""
    return None if value is None else to_json(value).decode()


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_outage(error):
            raise Unavailable("PostgreSQL cannot be reached. Try again shortly.", code="database-down") from error
        raise


def _refuse_if_closed(connection: Any, *_: object) -> None:
    """Makes the pool replace what a restart of PostgreSQL has closed, without the round trip of a ping."""
    if connection.driver_connection.is_closed():
        raise exc.DisconnectionError


def _version(connection: Connection) -> str | None:
    if not connection.scalar(text("SELECT to_regclass('alembic_version')")):
        return None
    found: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if found and found > SCHEMA_VERSION:
        raise Invalid(f"The database has schema {found}, which is newer than this Perdure knows. Upgrade Perdure.")
    return found


def _upgrade(connection: Connection, version: str = SCHEMA_VERSION) -> None:
    connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
    if _version(connection) == version:
        return
    from alembic import command, config  # Slow to import, and seldom needed.

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(settings, version)
