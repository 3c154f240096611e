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
_NEXT = """
insert into resource values ($1, $2, 1)
on conflict (owner, id) do update set number = resource.number + 1 returning number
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
        for change in sorted(data.changes, key=lambda each: (each.owner, each.resource)):
            number = await tx.fetchval(_NEXT, change.owner, change.resource)
            values = f"shop:{change.key}", change.owner, change.resource, number, bool(change.note)
            await tx.execute("insert into change values ($1, $2, $3, $4, $5)", *values)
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
