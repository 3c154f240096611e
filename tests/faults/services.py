"""Two services as a user would write them: a busy source, and a subscriber."""

import asyncio

import msgspec
from litestar import post
from litestar.params import JSONBody
from msgspec import Struct

from tests.harness import shop as harness_shop
from tidings import Audience, Notification, Owner, Resource, Service, Subscriber
from tidings.http import PUBLIC, CurrentRuntime, Problem

NAMES = ["shop.*", "market.asset.*listed", "market.asset.recalled", "ai.*", "knowledge.scan.*"]
TABLES = """
create table resource (owner text, id int, number int, primary key (owner, id));
create table change (key text, owner text, resource int, number int, poisoned boolean);
create table seen (key text, owner text, id text);
"""
# Locks the resources, in sorted order, and numbers each one's changes in the order given.
_CHANGE = """
with new as (
    select *, row_number() over (partition by owner, id order by place) as nth,
        count(*) over (partition by owner, id) as many
    from unnest($1::text[], $2::int[], $3::text[], $4::text[])
        with ordinality as new (owner, id, key, note, place)
), locked as (
    insert into resource select distinct owner, id, many from new order by owner, id
    on conflict (owner, id) do update set number = resource.number + excluded.number returning *
)
insert into change select 'shop:' || key, owner, id, number - many + nth, note <> ''
from new join locked using (owner, id)
"""


def key_of(name, revision, payload):
    """What the event reports, in the words of its source's own tables."""
    source = name.partition(".")[0]
    if source == "market":
        return f"market:{payload['resourceRef']['resourceId']}:{revision}"
    return f"{source}:{payload[{'shop': 'key', 'ai': 'taskId', 'knowledge': 'scanId'}[source]]}"


class Changed(Notification, name="shop.changed", audience=Audience.WEBHOOKS):
    key: str
    note: str = ""


class Change(Struct, array_like=True):
    owner: str
    resource: int
    key: str
    note: str


class Write(Struct):
    changes: list[Change]
    linger: float
    roll_back: bool


@post("/writes", opt=PUBLIC)
async def write(runtime: CurrentRuntime, data: JSONBody[Write]) -> None:
    async with runtime.transaction() as tx:
        await tx.execute(_CHANGE, *zip(*map(msgspec.structs.astuple, data.changes), strict=True))
        for change in data.changes:
            await tx.emit(
                Changed(key=change.key, note=change.note),
                owner=Owner(*change.owner.split("/")),
                about=Resource("thing", change.resource),
            )
        await asyncio.sleep(data.linger)  # So that commits come out of the outbox's order.
        if data.roll_back:
            raise Problem(409, "rolled_back", "As asked.")


class Record(Subscriber, name="audit.record", events=NAMES):
    async def handle(self, tx):
        event = self.event
        payload = msgspec.to_builtins(event.payload_summary)
        key = key_of(event.name, event.source_revision, payload)
        await tx.execute(
            "insert into seen values ($1, $2, $3)", key, "/".join(event.owner), str(event.id)
        )


_HISTORY = harness_shop.service.migrations
shop = Service("shop", migrations=_HISTORY, events=[Changed], routes=[write])
audit = Service("audit", migrations=_HISTORY, jobs=[Record])
