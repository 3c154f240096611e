"""Which services want which events, and the outbox rows that hand those events on."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from tidings.database.pool import Queries
from tidings.events.catalog import Catalog
from tidings.events.patterns import matches
from tidings_services.events.ingest.judging import Candidate

SUBSCRIPTIONS_SIGNAL = "subscriptions"

# Added to, never replaced: the old version of a rolling deploy must not end a new subscription.
_SEEN = "(select first_seen_at from catalog where source = $1 and hash = $2)"
_END = f"""
update subscription set active = false
where service = $1 and subscriber = any($3::text[]) and declared_at < {_SEEN}
"""
_ADD = f"""
insert into subscription as known (service, declared_at, subscriber, pattern)
select $1, {_SEEN}, * from unnest($3::text[], $4::text[])
on conflict (service, subscriber, pattern) do update
set active = true, declared_at = greatest(known.declared_at, excluded.declared_at)
"""
ACTIVE = "array(select (service, subscriber, pattern) from subscription where active)"
_SERVICES = "select distinct service from subscription"

_HAND_ON = """
insert into tidings_outbox (id, receiver, name, subscribers, body, traceparent)
select * from unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[])
on conflict do nothing
"""


async def apply_subscriptions(connection: Queries, catalog: Catalog, its_hash: str) -> None:
    if catalog.unsubscribe:
        await connection.execute(_END, catalog.source, its_hash, catalog.unsubscribe)
    pairs = {(name, p) for name, patterns in catalog.subscriptions.items() for p in patterns}
    if pairs:
        await connection.execute(_ADD, catalog.source, its_hash, *zip(*sorted(pairs), strict=True))


async def subscribing_services(database: Queries) -> list[str]:
    """Those that have unsubscribed too, since deliveries to them may still be unconfirmed."""
    return [row[0] for row in await database.fetch(_SERVICES)]


async def hand_on(
    connection: Queries,
    subscriptions: Sequence[tuple[str, str, str]],
    accepted: Sequence[Candidate],
) -> bool:
    """Adds one outbox row per event and subscribing service. Returns whether there was any."""
    if not subscriptions:
        return False
    wanted: dict[str, dict[str, set[str]]] = {}
    for name in {candidate.envelope.name for candidate in accepted}:
        wanted[name] = defaultdict(set)
        for service, subscriber, pattern in subscriptions:
            if matches(name, pattern):
                wanted[name][service].add(subscriber)
    rows = [
        (e.id, service, e.name, ",".join(sorted(names)), msgspec.json.encode(e).decode(), parent)
        for e, parent in ((candidate.envelope, candidate.traceparent) for candidate in accepted)
        for service, names in wanted[e.name].items()
    ]
    if rows:
        await connection.execute(_HAND_ON, *zip(*rows, strict=True))
    return bool(rows)
