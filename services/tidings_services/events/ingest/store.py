"""Stores a batch of judged events in one transaction: once each, and in order."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import asyncpg
import msgspec
from prometheus_client import Histogram

from tidings import Audience
from tidings.database.pool import Database, Queries
from tidings.database.signals import Signals
from tidings.events.verdicts import Reason, Refusal
from tidings.outbox.writing import OUTBOX_SIGNAL
from tidings_services.events.ingest.judging import Candidate
from tidings_services.events.ingest.sequences import ADVANCE, Sequences
from tidings_services.events.ingest.sifting import EARLY, Stored, look_up, sift
from tidings_services.events.ingest.subscriptions import ACTIVE, hand_on
from tidings_services.events.ingest.waiting import keep_waiting, stop_waiting, waiting_behind

# Round trips are most of what a lone event costs, so this does three things.
_INSERT = f"""
with placed as (insert into event (
    id, stream, command_key, fact_key, content_key, position, tag, emitted_at, name, event_type,
    audience, tenant_id, owner_id, command_id, source_type, source_id, source_revision,
    resource_type, resource_id, payload, visible_at, mail_cap, traceparent
)
select * from unnest(
    $1::uuid[], $2::uuid[], $3::uuid[], $4::uuid[], $5::uuid[], $6::bigint[], $7::bigint[],
    $8::timestamptz[], $9::text[], $10::text[], $11::text[], $12::text[], $13::text[], $14::text[],
    $15::text[], $16::text[], $17::text[], $18::text[], $19::text[], $20::text[],
    $21::timestamptz[], $22::smallint[], $23::text[]
) returning stream, position, tag), advanced as ({ADVANCE})
{ACTIVE}
"""
_DUPLICATES = """
insert into duplicate select * from unnest($1::uuid[], $2::uuid[]) on conflict do nothing
"""

_LATENCY = Histogram(
    "tidings_commit_to_store_seconds",
    "From `emit` until the store has committed the event",
    buckets=[0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10, 60, 600],
)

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
            sequences = await Sequences.lock(connection, [candidate.stream for candidate in batch])
            known, any_waiting = await look_up(connection, batch)
            waiting = []
            if any_waiting and with_waiting:
                ids = [candidate.envelope.id for candidate in batch]
                waiting = await waiting_behind(connection, ids, [*sequences.heads])
                known += (await look_up(connection, waiting))[0]
            everyone = [*batch, *waiting]
            fates, fresh = sift(known, everyone)
            settled = {
                c.envelope.id for c, f in zip(everyone, fates, strict=True) if f is not EARLY
            }
            fates = fates[: len(batch)]
            early = [c for c, fate in zip(batch, fates, strict=True) if fate is EARLY]
            await keep_waiting(connection, early)
            await stop_waiting(connection, settled & {c.envelope.id for c in waiting})
            handed_on = False
            if fresh:
                rows = [_row(candidate, sequences) for candidate in fresh]
                subscriptions = await connection.fetch(_INSERT, *zip(*rows, strict=True))
                await sequences.queue_deliveries(connection)
                handed_on = await hand_on(connection, subscriptions, fresh)
            if len(fresh) < len(batch):
                await _note_duplicates(connection, batch, fates)
        now = time.time()
        for candidate in fresh:
            _LATENCY.observe(max(now - candidate.envelope.emitted_at.timestamp(), 0))
        sequences.announce(self._signals)
        if handed_on:
            self._signals.send_to_any(OUTBOX_SIGNAL)
        return fates


async def _note_duplicates(
    connection: Queries, batch: Sequence[Candidate], fates: Sequence[Stored | Refusal]
) -> None:
    stored_as = {
        candidate.envelope.id: fate.id
        for candidate, fate in zip(batch, fates, strict=True)
        if isinstance(fate, Stored) and fate.id not in (None, candidate.envelope.id)
    }
    if stored_as:
        await connection.execute(_DUPLICATES, [*stored_as], [*stored_as.values()])


def _row(candidate: Candidate, sequences: Sequences) -> tuple[Any, ...]:
    envelope = candidate.envelope
    visible_at = max(envelope.visible_at or sequences.now, sequences.now)
    shown = candidate.audience is not Audience.INTERNAL and visible_at == sequences.now
    return (
        envelope.id,
        candidate.stream,
        candidate.command_key,
        candidate.fact_key,
        candidate.content_key,
        *(sequences.next(candidate.stream) if shown else (None, None)),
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
        visible_at,
        candidate.mail_cap,
        candidate.traceparent,
    )
