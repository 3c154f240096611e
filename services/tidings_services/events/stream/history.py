"""Reads owners' sequences from the store."""

from collections.abc import Sequence

from tidings.database.pool import Database
from tidings.streams.cursors import Position
from tidings.streams.history import Entry, Excerpt

_READ = """
with moved as materialized (
    select wanted.index - 1 as index, wanted.key, wanted.number,
        coalesce(floor, 0) as floor, coalesce(floor_tag, 0) as floor_tag,
        coalesce(head, 0) as head, coalesce(head_tag, 0) as head_tag
    from unnest($1::uuid[], $2::bigint[], $3::bigint[])
        with ordinality as wanted (key, number, tag, index)
    left join stream using (key)
    where (coalesce(head, 0), coalesce(head_tag, 0)) <> (wanted.number, wanted.tag)
)
select index, floor, floor_tag, head, head_tag, entry.* from moved left join lateral (
    select position, tag, case when payload is not null then event_type end, payload,
        concat('"id":"', id, '","name":"', name, '","sourceRevision":', source_revision, ',')
    from event where stream = moved.key and position >= moved.number
    order by position limit $4
) as entry on true
order by index, position
"""


class StoredEvents:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def read(self, wanted: Sequence[tuple[str, Position]], limit: int) -> dict[int, Excerpt]:
        rows = await self._database.fetch(
            _READ,
            [key for key, _ in wanted],
            [position.number for _, position in wanted],
            [position.tag for _, position in wanted],
            limit,
        )
        excerpts: dict[int, Excerpt] = {}
        for index, floor, floor_tag, head, head_tag, number, tag, event, data, wrapper in rows:
            if index not in excerpts:
                excerpts[index] = Excerpt(Position(floor, floor_tag), Position(head, head_tag), [])
            if number is not None:
                excerpts[index].entries.append(Entry(Position(number, tag), event, data, wrapper))
        return excerpts
