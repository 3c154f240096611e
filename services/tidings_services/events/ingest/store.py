"""Stores a batch of judged events in one transaction: once each, and in order."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple
from uuid import UUID

import asyncpg
import msgspec

from tidings import Audience
from tidings.broker.receipts import Outcome
from tidings.database.pool import Database, Queries
from tidings.database.signals import Signals
from tidings.events.verdicts import Reason, Refusal
from tidings.streams.cursors import Position
from tidings.streams.routes import STREAM_SIGNAL
from tidings_services.events.ingest.judging import Candidate

# In sorted order, so that two replicas cannot deadlock. The lock also makes the look-up below
# see whatever another replica was storing for the same owner.
_LOCK_STREAMS = """
insert into stream (key) select unnest($1::uuid[])
on conflict (key) do update set head = stream.head
returning replace(key::text, '-', ''), head
"""

_KNOWN = """
select id, replace(command_key::text, '-', ''), replace(fact_key::text, '-', ''),
    replace(content_key::text, '-', '')
from (
    select * from event where id = any($1::uuid[])
    union all select * from event where command_key = any($2::uuid[])
    union all select * from event where fact_key = any($3::uuid[])
) as known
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
_TRIES = 3


class Stored(NamedTuple):
    outcome: Outcome
    id: UUID | None = None
    """The id that it is stored under, which for a duplicate is the first sending's."""


class _Known(NamedTuple):
    id: UUID
    content_key: str


class Store:
    def __init__(self, database: Database, signals: Signals) -> None:
        self._database = database
        self._signals = signals

    async def add(self, candidates: Sequence[Candidate]) -> list[Stored | Refusal]:
        """Raises only if nothing can be stored now. A bad event is found by halving its batch."""
        if not candidates:
            return []
        try:
            return await self._add_with_retries(candidates)
        except (asyncpg.DataError, asyncpg.ProgramLimitExceededError):
            if len(candidates) == 1:
                return [Refusal(Reason.UNSTORABLE)]
            middle = len(candidates) // 2
            return await self.add(candidates[:middle]) + await self.add(candidates[middle:])

    async def _add_with_retries(self, candidates: Sequence[Candidate]) -> list[Stored | Refusal]:
        # Another replica may store the same key under another owner's lock. The next try sees it.
        for _ in range(_TRIES - 1):
            try:
                return await self._add(candidates)
            except _RACES:
                continue
        return await self._add(candidates)

    async def _add(self, candidates: Sequence[Candidate]) -> list[Stored | Refusal]:
        async with self._database.transaction() as connection:
            streams = sorted({candidate.stream for candidate in candidates})
            heads: dict[str, int] = dict(map(tuple, await connection.fetch(_LOCK_STREAMS, streams)))
            results, fresh = await _sift(connection, candidates)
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
        if advanced:
            self._signals.send(STREAM_SIGNAL, advanced)
        return results


async def _sift(
    connection: Queries, candidates: Sequence[Candidate]
) -> tuple[list[Stored | Refusal], list[Candidate]]:
    """Decides each candidate's fate, against the store and against those before it."""
    ids: set[UUID] = set()
    by_command: dict[str, _Known] = {}
    by_fact: dict[str, _Known] = {}

    def remember(event_id: UUID, command_key: str, fact_key: str, content_key: str) -> None:
        ids.add(event_id)
        by_command[command_key] = by_fact[fact_key] = _Known(event_id, content_key)

    wanted_ids = {c.envelope.id for c in candidates} | {c.after for c in candidates if c.after}
    for row in await connection.fetch(
        _KNOWN,
        list(wanted_ids),
        [candidate.command_key for candidate in candidates],
        [candidate.fact_key for candidate in candidates],
    ):
        remember(*row)

    results: list[Stored | Refusal] = []
    fresh = []
    for candidate in candidates:
        event_id = candidate.envelope.id
        known = by_command.get(candidate.command_key) or by_fact.get(candidate.fact_key)
        if known and known.content_key == candidate.content_key:
            results.append(Stored(Outcome.DUPLICATE, known.id))
        elif known or event_id in ids:
            results.append(Refusal(Reason.CONFLICT))
        elif candidate.after and candidate.after not in ids:
            results.append(Stored(Outcome.EARLY))
        else:
            remember(event_id, candidate.command_key, candidate.fact_key, candidate.content_key)
            results.append(Stored(Outcome.ACCEPTED, event_id))
            fresh.append(candidate)
    return results, fresh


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
