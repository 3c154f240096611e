"""The revealer: gives a scheduled event its place in the owner's sequence when its time comes."""

from tidings import Loop
from tidings.database.pool import Database
from tidings.database.signals import Signals
from tidings_services.events.ingest.sequences import ADVANCE, Sequences

_DUE = """
select id, replace(stream::text, '-', '') as stream from event
where position is null and audience <> 'internal' and visible_at <= now()
order by visible_at, id limit $1
"""
_PLACE = f"""
with placed as (
    update event set position = new.position, tag = new.tag, visible_at = $4
    from unnest($1::uuid[], $2::bigint[], $3::bigint[]) as new (id, position, tag)
    where event.id = new.id returning stream, new.position, new.tag
)
{ADVANCE}
"""
_BATCH = 500


class Revealer:
    def __init__(self, database: Database, signals: Signals) -> None:
        self._database = database
        self._signals = signals
        self.loop = Loop("revealer", self.run_once, interval=1)

    async def run_once(self) -> bool:
        if not await self._database.fetch(_DUE, 1):
            return False
        async with self._database.transaction() as connection:
            due = await connection.fetch(f"{_DUE} for update skip locked", _BATCH)
            if not due:
                return False
            sequences = await Sequences.lock(connection, [row["stream"] for row in due])
            places = [(row["id"], *sequences.next(row["stream"])) for row in due]
            await connection.execute(_PLACE, *zip(*places, strict=True), sequences.now)
            await sequences.queue_deliveries(connection)
        sequences.announce(self._signals)
        return len(due) == _BATCH
