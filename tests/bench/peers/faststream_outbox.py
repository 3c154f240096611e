"""Arguments: database URL, NATS URL, rows, event, and then batch size and workers."""

import asyncio
import json
import sys

import uvloop
from faststream.nats import JStream, NatsBroker
from faststream_outbox import OutboxBroker, make_outbox_table
from sqlalchemy import MetaData, text
from sqlalchemy.ext.asyncio import create_async_engine


async def main(database_url, nats_url, count, body, batch=500, workers=32):
    url = database_url.replace("postgresql:", "postgresql+asyncpg:")
    engine, metadata = create_async_engine(url, pool_size=int(workers) + 4), MetaData()
    outbox = OutboxBroker(engine, outbox_table=make_outbox_table(metadata), logger=None)
    broker = NatsBroker(nats_url, logger=None)
    stream = JStream("TIDINGS_EVENTS", declare=False)

    @broker.publisher("tidings.events.shop.made", stream=stream)
    @outbox.subscriber(
        "out",
        max_workers=int(workers),
        fetch_batch_size=int(batch),
        terminal_flush_batch_size=100,
        min_fetch_interval=0.001,
    )
    async def relay(message: dict) -> dict:
        return message

    async with engine.begin() as connection:
        await connection.run_sync(metadata.create_all)
        for _ in range(int(count) // 1000):
            await outbox.publish_batch(*[json.loads(body)] * 1000, queue="out", session=connection)
        await connection.execute(text("analyze"))
    await broker.start()
    await outbox.start()
    await asyncio.Event().wait()


uvloop.run(main(*sys.argv[1:]))
