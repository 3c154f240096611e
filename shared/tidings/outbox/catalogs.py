"""Keeps a source's catalog in its own database, where the announcer and `tidings_emit` find it."""

import msgspec

from tidings.database.pool import Queries
from tidings.events.catalog import Audience
from tidings.events.source import Source

_REGISTER = """
insert into tidings_catalog (hash, body, declarations, registered_at, seen_at)
values ($1, $2, $3, now(), now())
on conflict (hash) do update set confirmed = false, announcements = 0, announce_at = now(),
    unmatched = '{}', declarations = $3, registered_at = now(), seen_at = now()
"""
_KEEP = "insert into tidings_catalog (hash, body) values ($1, $2) on conflict do nothing"
_IS_KEPT = "select true from tidings_catalog where hash = $1"
_STILL_IN_USE = "update tidings_catalog set seen_at = now() where hash = $1"


async def register(database: Queries, source: Source) -> None:
    """Makes it the current one, and has it announced."""
    declarations = {
        name: {
            "eventType": each.declared.event_type,
            "shown": each.declared.audience is not Audience.INTERNAL,
            "fields": each.own_fields,
            "fixed": each.fixed_values(source.locale),
        }
        for name, each in source.declarations.items()
    }
    body, encoded = source.catalog.encode().decode(), msgspec.json.encode(declarations).decode()
    await database.execute(_REGISTER, source.catalog_hash, body, encoded)


async def keep(connection: Queries, source: Source) -> None:
    """For an application that is ahead of its relay. It locks nothing once the catalog is there."""
    if not await connection.fetchval(_IS_KEPT, source.catalog_hash):
        await connection.execute(_KEEP, source.catalog_hash, source.catalog.encode().decode())


async def note_in_use(database: Queries, source: Source) -> None:
    await database.execute(_STILL_IN_USE, source.catalog_hash)
