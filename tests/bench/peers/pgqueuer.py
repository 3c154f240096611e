"""Arguments: database URL, jobs, and then batch size. Prints the seconds that they took."""

import sys
import time

import asyncpg
import uvloop
from pgqueuer import Queries, QueueManager
from pgqueuer.types import QueueExecutionMode


async def main(database_url, count, batch=2000):
    connection = await asyncpg.connect(database_url)
    queries, count, times = Queries.from_asyncpg_connection(connection), int(count), []
    await queries.install()
    await queries.enqueue(["nothing"] * count, [None] * count, [0] * count)
    await connection.execute("analyze")
    manager = QueueManager(queries)

    @manager.entrypoint("nothing")
    async def nothing(_job):
        times.append(time.monotonic())

    await manager.run(batch_size=int(batch), mode=QueueExecutionMode.drain)
    assert len(times) == count
    print(times[-1] - times[0], flush=True)  # Its last results are written off the clock.


uvloop.run(main(*sys.argv[1:]))
