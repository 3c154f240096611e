"""Insert and NOTIFY, publish, fetch, insert: no claim, no check, no receipt, and no client.

Arguments: `send` or `receive`, database URL, NATS URL, events, rate, event.
"""

import asyncio
import json
import sys
import time

import asyncpg
import nats
import uvloop

_WRITE = (
    "with row as (insert into sent (body) values ($1)) select pg_notify('out', $2 || ' ' || $1)"
)


async def send(database_url, jetstream, count, rate, body):
    writer, listener = [await asyncpg.connect(database_url) for _ in range(2)]
    await writer.execute("create table sent (id serial primary key, body text)")
    await listener.add_listener("out", _publisher(jetstream))
    started = time.monotonic()
    for number in range(count):
        await asyncio.sleep(started + number / rate - time.monotonic())
        at = str(time.time())
        async with writer.transaction():
            await writer.execute(_WRITE, body, at)
    await asyncio.Event().wait()


def _publisher(jetstream):
    async def publish(_connection, _pid, _channel, payload):
        await jetstream.publish("bare", payload.encode())

    return publish


async def receive(database_url, jetstream, count, _rate, _body):
    store, delays = await asyncpg.connect(database_url), []
    await store.execute("create table stored (id serial primary key, body text)")
    await jetstream.add_stream(name="bare", subjects=["bare"])
    subscription = await jetstream.pull_subscribe("bare", "store")
    print(flush=True)
    while len(delays) < count:
        [message] = await subscription.fetch(1, timeout=30)
        at, body = message.data.decode().split(" ", 1)
        await store.execute("insert into stored (body) values ($1)", body)
        delays.append(time.time() - float(at))
        await message.ack()
    print(json.dumps(delays), flush=True)


async def main(half, database_url, nats_url, count, rate, body):
    jetstream = (await nats.connect(nats_url)).jetstream()
    await {"send": send, "receive": receive}[half](
        database_url, jetstream, int(count), int(rate), body
    )


uvloop.run(main(*sys.argv[1:]))
