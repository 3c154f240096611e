"""A connection pool on which nothing waits for ever."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlencode, urlsplit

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

_UNFIT_FOR_ROLLBACK = (TimeoutError, asyncpg.InternalClientError)

_SET = "select set_config(name, value, $3) from unnest($1::text[], $2::text[]) as s (name, value)"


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
        url, direct = split_url(url)
        self._shares_sessions = direct is not None
        settings = {
            "idle_in_transaction_session_timeout": f"{IDLE_TRANSACTION_SECONDS}s",
            # Or a session that waits for a lock would outlive our hanging up.
            "client_connection_check_interval": "1s",
            **(settings or {}),
        }
        self._settings = [*settings], [*settings.values()]
        self._pool = asyncpg.create_pool(
            url,
            min_size=0,
            max_size=size,
            timeout=CONNECT_SECONDS,
            command_timeout=timeout,
            statement_cache_size=0 if self._shares_sessions else 100,
            # A plan made while a table was small must not outlive that by much.
            max_cached_statement_lifetime=5,
            init=None if self._shares_sessions else self._apply_settings,
            reset=_keep_session,
            # PgBouncer refuses any other setting at start-up.
            server_settings={"application_name": name, "TimeZone": "UTC"},
        )

    async def open(self) -> None:
        await self._pool

    def close(self) -> None:
        self._pool.terminate()

    def connection(self) -> AbstractAsyncContextManager[Queries]:
        """Behind a transaction pooler, only a transaction can have our settings."""
        return self.transaction() if self._shares_sessions else self._acquired()

    @asynccontextmanager
    async def _acquired(self) -> AsyncIterator[Queries]:
        try:
            async with asyncio.timeout(ACQUIRE_SECONDS):  # The pool's own costs a task.
                connection = await self._pool.acquire()
        except (OSError, asyncpg.PostgresError, asyncpg.InternalClientError) as error:
            raise Unavailable(f"PostgreSQL: {str(error) or 'no connection in time'}") from error
        try:
            yield connection
        except (asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            # Between a server's last words on an idle connection and its hanging up, asyncpg
            # takes the connection for open and its own state for impossible.
            if isinstance(error, asyncpg.InternalClientError) and not _is_lost(connection):
                connection.terminate()
            if _is_lost(connection):
                raise Unavailable("PostgreSQL: the connection was lost") from error
            raise
        finally:
            await self._pool.release(connection, timeout=ACQUIRE_SECONDS)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Queries]:
        connection: Any
        async with self._acquired() as connection:
            transaction = connection.transaction()
            await transaction.start()
            try:
                if self._shares_sessions:
                    await self._apply_settings(connection)
                yield connection
            except BaseException as error:
                if _is_lost(connection):
                    raise
                if isinstance(error, Exception) and not isinstance(error, _UNFIT_FOR_ROLLBACK):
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

    async def _apply_settings(self, connection: Any) -> None:
        await connection.execute(_SET, *self._settings, self._shares_sessions)


def split_url(url: str) -> tuple[str, str | None]:
    """The URL as asyncpg takes it and, if it is a transaction pooler's, the one that goes past it.

    `?direct=HOST:PORT` marks such a URL, and names PostgreSQL's own address.
    """
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    if not (address := query.pop("direct", None)):
        return url, None
    parts = parts._replace(query=urlencode(query))
    login, at, _ = parts.netloc.rpartition("@")
    return parts.geturl(), parts._replace(netloc=f"{login}{at}{address}").geturl()


def _is_lost(connection: Any) -> bool:
    try:
        return bool(connection.is_closed())
    except asyncpg.InterfaceError:  # The pool has already taken the closed connection back.
        return True


async def _keep_session(_: object) -> None:
    """Saves asyncpg's reset query, a round trip per release. It still ends open transactions."""
