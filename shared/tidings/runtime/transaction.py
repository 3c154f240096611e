"""A business transaction: the caller's own queries, and the events that commit with them."""

from datetime import datetime
from typing import Any
from uuid import UUID

from tidings.database.pool import Queries, Row
from tidings.events.declarations import Event
from tidings.events.envelope import Fact, Owner, Resource
from tidings.events.source import Source
from tidings.outbox.writing import OUTBOX_SIGNAL, write_event


class Transaction:
    def __init__(self, connection: Queries, source: Source) -> None:
        self.connection = connection
        self.signals: set[str] = set()
        """Whom to wake once this has committed."""
        self._source = source

    async def execute(self, query: str, /, *args: Any) -> str:
        return await self.connection.execute(query, *args)

    async def fetch(self, query: str, /, *args: Any) -> list[Row]:
        return await self.connection.fetch(query, *args)

    async def fetchrow(self, query: str, /, *args: Any) -> Row | None:
        return await self.connection.fetchrow(query, *args)

    async def fetchval(self, query: str, /, *args: Any) -> Any:
        return await self.connection.fetchval(query, *args)

    async def emit(
        self,
        event: Event,
        *,
        owner: Owner,
        about: Resource | None = None,
        fact: Fact | None = None,
        revision: int | str = 1,
        visible_at: datetime | None = None,
    ) -> UUID:
        """Adds an event to the outbox, and returns its id.

        To keep the events `about` a resource in commit order, lock its row before you emit.
        Without a `fact`, every call is a new event; with one, the same fact and `revision` is
        shown once however often it is emitted.
        """
        envelope = self._source.envelope(
            event, owner=owner, about=about, fact=fact, revision=revision, visible_at=visible_at
        )
        await write_event(self.connection, self._source, envelope)
        self.signals.add(OUTBOX_SIGNAL)
        return envelope.id
