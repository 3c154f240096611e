"""A connection pool on which nothing waits for ever."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol

import asyncpg

from tidings.errors import Unavailable

Row = asyncpg.Record

CONNECT_SECONDS = 5
ACQUIRE_SECONDS = 10
IDLE_TRANSACTION_SECONDS = 10
"""Below every lease, so that a frozen process loses its locks before its work is taken over."""

OUTAGES = (
    Unavailable,
    ConnectionError,
    TimeoutError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.IdleInTransactionSessionTimeoutError,
)
"""What a call raises when a server, and not the call, is at fault."""

INDEX_PLANS_ONLY = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}
"""For queue statements. A queue can grow a thousandfold between two ANALYZE runs, and a plan
that was cached while it was empty would then read the whole table for every batch."""


class Queries(Protocol):
    """What a pool, a connection and a transaction have in common."""

    async def execute(self, query: str, /, *args: Any) -> str: ...
    async def fetch(self, query: str, /, *args: Any) -> list[Row]: ...
    async def fetchrow(self, query: str, /, *args: Any) -> Row | None: ...
    async def fetchval(self, query: str, /, *args: Any) -> Any: ...


class Database:
    """Connects on demand. Each query method is a transaction of its own."""

    def __init__(
        self,
        url: str,
        *,
        name: str,
        size: int,
        timeout: float,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self._pool = asyncpg.create_pool(
            url,
            min_size=0,
            max_size=size,
            timeout=CONNECT_SECONDS,
            command_timeout=timeout,
            # A plan made while a table was small must not outlive that by much.
            max_cached_statement_lifetime=5,
            reset=_keep_session,
            server_settings={
                "application_name": name,
                "TimeZone": "UTC",
                "idle_in_transaction_session_timeout": f"{IDLE_TRANSACTION_SECONDS}s",
                # Or a session that waits for a lock would outlive our hanging up.
                "client_connection_check_interval": "1s",
                **(settings or {}),
            },
        )

    async def open(self) -> None:
        await self._pool

    def close(self) -> None:
        self._pool.terminate()

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Queries]:
        try:
            connection = await self._pool.acquire(timeout=ACQUIRE_SECONDS)
        except (OSError, asyncpg.PostgresError) as error:
            raise Unavailable(f"PostgreSQL: {str(error) or 'no connection in time'}") from error
        try:
            yield connection
        except asyncpg.InterfaceError as error:
            if _is_lost(connection):
                raise Unavailable("PostgreSQL: the connection was lost") from error
            raise
        finally:
            await self._pool.release(connection)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Queries]:
        connection: Any
        async with self.connection() as connection:
            transaction = connection.transaction()
            await transaction.start()
            try:
                yield connection
            except BaseException as error:
                if _is_lost(connection):
                    raise
                if isinstance(error, Exception) and not isinstance(error, TimeoutError):
                    await transaction.rollback()
                else:
                    # After an interrupted query asyncpg waits, without a timeout, for the
                    # server's answer. Hanging up rolls back too, and needs none.
                    connection.terminate()
                raise
            await transaction.commit()

    async def execute(self, query: str, /, *args: Any) -> str:
        async with self.connection() as connection:
            return await connection.execute(query, *args)

    async def fetch(self, query: str, /, *args: Any) -> list[Row]:
        async with self.connection() as connection:
            return await connection.fetch(query, *args)

    async def fetchrow(self, query: str, /, *args: Any) -> Row | None:
        async with self.connection() as connection:
            return await connection.fetchrow(query, *args)

    async def fetchval(self, query: str, /, *args: Any) -> Any:
        async with self.connection() as connection:
            return await connection.fetchval(query, *args)


def _is_lost(connection: Any) -> bool:
    try:
        return bool(connection.is_closed())
    except asyncpg.InterfaceError:  # The pool has already taken the closed connection back.
        return True


async def _keep_session(_: object) -> None:
    """Saves asyncpg's reset query, a round trip per release. It still ends open transactions."""
