"""Retention of stored events. It counts from visibility, and removes a prefix of each sequence."""

from datetime import timedelta

from tidings import Attempt, Job, Periodic
from tidings.database.pool import Database
from tidings.retention import PRUNE_BATCH, PRUNE_EVERY, RetentionSettings, prune
from tidings_services.events.ingest.sequences import Sequences

_EXPIRED = """
select replace(stream::text, '-', ''), max(position) from (
    select stream, position from event
    where position is not null and visible_at < now() - $1::interval
    order by visible_at limit $2
) as oldest group by stream
"""
_CUT = """
with gone as (
    delete from event using unnest($1::uuid[], $2::bigint[]) as cut (key, through)
    where stream = cut.key and position <= cut.through returning stream, position, tag, through
)
update stream set floor = gone.position, floor_tag = gone.tag
from gone where stream.key = gone.stream and gone.position = gone.through
"""
_INTERNAL = """
delete from event where ctid = any(array(
    select ctid from event
    where position is null and audience = 'internal' and visible_at < now() - $1::interval
    order by visible_at limit $2
))
"""
# Only a shortcut: the sender of an early event holds it, and sends it again.
_WAITING = """
delete from waiting_event where ctid = any(array(
    select ctid from waiting_event where kept_at < now() - $1::interval
    limit $2 for update skip locked
))
"""
_WAITING_DAYS = 1


class PruneEvents(Job, name="events.prune", queue="retention", attempts=3, timeout=3600):
    async def run(self, attempt: Attempt) -> None:
        database = attempt.runtime.queue_database
        days = attempt.runtime.get(RetentionSettings).event_retention_days
        while expired := await database.fetch(_EXPIRED, timedelta(days=days), PRUNE_BATCH):
            await _cut(database, *zip(*expired, strict=True))
        await prune(database, _INTERNAL, days)
        await prune(database, _WAITING, _WAITING_DAYS)


async def _cut(database: Database, streams: tuple[str, ...], through: tuple[int, ...]) -> None:
    async with database.transaction() as connection:
        await Sequences.lock(connection, streams)
        await connection.execute(_CUT, streams, through)


RETENTION = Periodic(PruneEvents(), every=PRUNE_EVERY)
