"""The unread count is kept on the owner's row, so neither it nor "read all" visits the events."""

from uuid import UUID

import msgspec

from tidings.database.pool import Database, Queries, Row
from tidings.http import Caller, Problem, page_of
from tidings.ops.parameters import like
from tidings.streams.cursors import BEGINNING, Position, read_cursor, write_cursor
from tidings_services.events.feed.views import Feed, FeedEntry, Unread
from tidings_services.events.ingest.judging import stream_key

_UNREAD = "head - greatest(floor, read_through) - read_above as unread"
_STREAM = f"select head, head_tag, read_through, {_UNREAD} from stream where key = $1"
_LOCK = f"{_STREAM} for no key update"
_PAGE = """
select id, position, name, event_type, source_revision, payload, visible_at,
    read or position <= $2 as read
from event
where stream = $1 and position > $3 and position < $4 and payload is not null and name like $5
    and ($6::boolean is null or $6 <> (read or position <= $2))
order by position desc limit $7 + 1
"""
_FIND = """
select position, read from event
where id = $2 and stream = $1 and position is not null and payload is not null
"""
# A tombstone keeps its keys and position: the event cannot come back, and no cursor breaks.
_MARK = """
with marked as (
    update event set read = true, payload = case when not $3 then payload end where id = $2
)
update stream set read_above = read_above + $4 where key = $1 returning
"""
# Ingest waits for this lock, so it counts only the events marked singly, and each only once.
_MARK_THROUGH = f"""
update stream set read_through = $2, read_above = read_above - (
    select count(*) from event
    where stream = $1 and position > read_through and position <= $2 and read
)
where key = $1 returning {_UNREAD}
"""


async def browse(
    database: Queries, caller: Caller, before: int, limit: int, name: str, unread: bool | None
) -> Feed:
    key = stream_key(*caller.owner)
    stream = await database.fetchrow(_STREAM, key)
    if stream is None:
        return Feed([], None, 0, write_cursor(key, BEGINNING).decode())
    head, read_through = Position(stream["head"], stream["head_tag"]), stream["read_through"]
    above, below = read_through if unread else 0, min(before, head.number + 1)
    names = like(name.lower())
    rows = await database.fetch(_PAGE, key, read_through, above, below, names, unread, limit)
    page = page_of(FeedEntry, [_decoded(row) for row in rows], limit, "position")
    return Feed(page.items, page.next_before, stream["unread"], write_cursor(key, head).decode())


async def mark(database: Database, caller: Caller, event_id: UUID, *, delete: bool) -> Unread:
    key = stream_key(*caller.owner)
    async with database.transaction() as tx:
        stream = await tx.fetchrow(_LOCK, key)
        event = await tx.fetchrow(_FIND, key, event_id)
        if stream is None or event is None:
            raise Problem.not_found("event")
        was_unread = not event["read"] and event["position"] > stream["read_through"]
        return Unread(await tx.fetchval(_MARK + _UNREAD, key, event_id, delete, int(was_unread)))


async def mark_all(database: Database, caller: Caller, cursor: str | None) -> Unread:
    key = stream_key(*caller.owner)
    seen = read_cursor(key, cursor) if cursor else None
    if cursor and seen is None:
        raise Problem(400, "invalid_request", "`through` is not a cursor of your stream.")
    async with database.transaction() as tx:
        stream = await tx.fetchrow(_LOCK, key)
        if stream is None:
            return Unread(0)
        through = min(seen.number, stream["head"]) if seen else stream["head"]
        if through <= stream["read_through"]:
            return Unread(stream["unread"])
        return Unread(await tx.fetchval(_MARK_THROUGH, key, through))


def _decoded(row: Row) -> dict[str, object]:
    return {**row, **{key: msgspec.json.decode(row[key]) for key in ("payload", "source_revision")}}
