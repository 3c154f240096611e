"""Arguments: database URL, NATS URL, rows, event, and then batch size and relays in the process."""

import asyncio
import json
import sys
import uuid

import nats
import uvloop
from nats_outbox.core.models import OutboxEvent, create_tables
from nats_outbox.publishers.nats_publisher import NatsPublisher
from nats_outbox.relay.polling import PollingRelay
from nats_outbox.settings import OutboxSettings
from sqlalchemy import insert, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine


async def main(database_url, nats_url, count, body, batch=500, relays=4):
    url = database_url.replace("postgresql:", "postgresql+asyncpg:")
    engine = create_async_engine(url, pool_size=int(relays))
    await create_tables(engine)
    row = {"subject": "tidings.events.shop.made", "payload": json.loads(body)}
    async with engine.begin() as connection:
        rows = [row | {"event_id": uuid.uuid4()} for _ in range(int(count))]
        await connection.execute(insert(OutboxEvent), rows)
        await connection.execute(text("analyze"))
    publisher = NatsPublisher((await nats.connect(nats_url)).jetstream())
    settings = OutboxSettings(database_url=url, batch_size=int(batch))
    sessions = async_sessionmaker(engine, expire_on_commit=False)
    await asyncio.gather(
        *(PollingRelay(sessions, publisher, settings).start() for _ in range(int(relays)))
    )


uvloop.run(main(*sys.argv[1:]))
