"""Stores a batch of judged events in one transaction: once each, and in order."""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import asyncpg
import msgspec

from tidings import Audience
from tidings.database.pool import Database, Queries
from tidings.database.signals import Signals
from tidings.events.verdicts import Reason, Refusal
from tidings.streams.cursors import Position
from tidings.streams.routes import STREAM_SIGNAL
from tidings_services.events.ingest.judging import Candidate
from tidings_services.events.ingest.sifting import EARLY, Stored, sift
from tidings_services.events.ingest.waiting import keep_waiting, stop_waiting, waiting_behind

# In sorted order, so that two replicas cannot deadlock. The lock also makes the look-ups that
# follow see whatever another replica was storing for the same owner.
_LOCK_STREAMS = """
insert into stream (key) select unnest($1::uuid[])
on conflict (key) do update set head = stream.head
returning replace(key::text, '-', ''), head
"""

_INSERT = """
with advanced as (
    update stream set head = new.head, head_tag = new.tag
    from unnest($1::uuid[], $2::bigint[], $3::bigint[]) as new (key, head, tag)
    where stream.key = new.key
)
insert into event (
    id, stream, command_key, fact_key, content_key, position, tag, emitted_at, name, event_type,
    audience, tenant_id, owner_id, command_id, source_type, source_id, source_revision,
    resource_type, resource_id, payload, visible_at
)
select *, now() from unnest(
    $4::uuid[], $5::uuid[], $6::uuid[], $7::uuid[], $8::uuid[], $9::bigint[], $10::bigint[],
    $11::timestamptz[], $12::text[], $13::text[], $14::text[], $15::text[], $16::text[],
    $17::text[], $18::text[], $19::text[], $20::text[], $21::text[], $22::text[], $23::text[]
)
"""

_RACES = (asyncpg.UniqueViolationError, asyncpg.DeadlockDetectedError)
_BAD_VALUES = (asyncpg.DataError, asyncpg.ProgramLimitExceededError)
_TRIES = 3


class Store:
    def __init__(self, database: Database, signals: Signals) -> None:
        self._database = database
        self._signals = signals

    async def add(self, candidates: Sequence[Candidate]) -> list[Stored | Refusal]:
        """Each candidate's fate, once committed. Raises only if nothing can be stored now."""
        if not candidates:
            return []
        try:
            return await self._add_despite_races(candidates, with_waiting=True)
        except _BAD_VALUES:
            return await self._add_by_halves(candidates)

    async def _add_by_halves(self, candidates: Sequence[Candidate]) -> list[Stored | Refusal]:
        """Finds the events that PostgreSQL will never take, and stores the others."""
        try:
            return await self._add_despite_races(candidates, with_waiting=False)
        except _BAD_VALUES:
            if len(candidates) == 1:
                return [Refusal(Reason.UNSTORABLE)]
        middle = len(candidates) // 2
        first_half = await self._add_by_halves(candidates[:middle])
        return first_half + await self._add_by_halves(candidates[middle:])

    async def _add_despite_races(
        self, candidates: Sequence[Candidate], *, with_waiting: bool
    ) -> list[Stored | Refusal]:
        # Another replica may store the same key under another owner's lock. The next try sees it.
        for _ in range(_TRIES - 1):
            with suppress(*_RACES):
                return await self._add(candidates, with_waiting)
        return await self._add(candidates, with_waiting)

    async def _add(self, batch: Sequence[Candidate], with_waiting: bool) -> list[Stored | Refusal]:
        async with self._database.transaction() as connection:
            streams = sorted({candidate.stream for candidate in batch})
            heads: dict[str, int] = dict(map(tuple, await connection.fetch(_LOCK_STREAMS, streams)))
            ids = [candidate.envelope.id for candidate in batch]
            waiting = await waiting_behind(connection, ids, streams) if with_waiting else []
            fates, fresh = await sift(connection, [*batch, *waiting])
            fates, their_fates = fates[: len(batch)], fates[len(batch) :]
            await stop_waiting(
                connection,
                [
                    c.envelope.id
                    for c, f in zip(waiting, their_fates, strict=True)
                    if f is not EARLY
                ],
            )
            await keep_waiting(
                connection, [c for c, fate in zip(batch, fates, strict=True) if fate is EARLY]
            )
            grown = await _append(connection, fresh, heads)
        if grown:
            self._signals.send(STREAM_SIGNAL, grown)
        return fates


async def _append(connection: Queries, fresh: list[Candidate], heads: dict[str, int]) -> list[str]:
    """Returns the streams that have grown."""
    advanced: dict[str, Position] = {}
    rows = []
    for candidate in fresh:
        position = None
        if candidate.audience is not Audience.INTERNAL:
            heads[candidate.stream] += 1
            position = Position(heads[candidate.stream], random.getrandbits(63))
            advanced[candidate.stream] = position
        rows.append(_row(candidate, position))
    if rows:
        await connection.execute(
            _INSERT,
            list(advanced),
            [position.number for position in advanced.values()],
            [position.tag for position in advanced.values()],
            *zip(*rows, strict=True),
        )
    return list(advanced)


def _row(candidate: Candidate, position: Position | None) -> tuple[Any, ...]:
    envelope = candidate.envelope
    return (
        envelope.id,
        candidate.stream,
        candidate.command_key,
        candidate.fact_key,
        candidate.content_key,
        *(position or (None, None)),
        envelope.emitted_at,
        envelope.name,
        envelope.event_type,
        candidate.audience,
        envelope.tenant_id,
        envelope.owner_user_id,
        envelope.command_id,
        envelope.source_type,
        str(envelope.source_id),
        msgspec.json.encode(envelope.source_revision).decode(),
        envelope.resource_type,
        None if envelope.resource_id is None else str(envelope.resource_id),
        candidate.payload,
    )
