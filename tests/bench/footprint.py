"""What the whole stack costs at rest, and whether memory stays flat under load."""

import asyncio
import signal
import time

from tests.bench import source
from tests.bench.processes import cpu_seconds, mib, shared_out_mib
from tests.e2e.test_up import launcher
from tests.harness.ops import OPS, operator
from tests.harness.sse import follow

_IDLE_SECONDS = 30
_SOAK_MINUTES, _SOAK_RATE = 10, 100


def _at_rest(directory):
    result = {}
    with launcher(directory) as launch:
        for start in ("first_up_seconds", "up_seconds"):
            started = time.monotonic()
            up = launch().ready()
            result[start] = time.monotonic() - started
            if start == "up_seconds":
                time.sleep(5)
                before = cpu_seconds(up.process.pid)
                time.sleep(_IDLE_SECONDS)
                used = cpu_seconds(up.process.pid) - before
                result["percent_of_a_core"] = 100 * used / _IDLE_SECONDS
                result["mib"] = shared_out_mib(up.process.pid)
            up.assert_stops_cleanly(signal.SIGTERM)
    return result


async def at_rest(system):
    return await asyncio.to_thread(_at_rest, system.directory)


async def soak(system):
    """Everything is kept for a minute and pruned twice a minute, while clients come and go."""
    a_minute = 1 / 1440
    keep = {f"{what}_retention_days": a_minute for what in ("event", "outbox", "completed_job")}
    events = await source.spawn(system, "events", **keep)
    shop = await (await source.spawn(system, "shop", **keep)).connected()
    replicas, memory = {"events": events, "source": shop}, []

    async def read(client):
        while True:
            async with follow(client) as stream:
                await stream.take(20)

    async with asyncio.TaskGroup() as tasks:
        clients = [events.client(*source.owner(number)[::-1]) for number in range(50)]
        readers = [tasks.create_task(read(client)) for client in clients]
        writer, at_events, at_shop = shop.client(), operator(events), operator(shop)
        for _ in range(2 * _SOAK_MINUTES):
            await writer.post(f"/steady?rate={_SOAK_RATE}&seconds=30&owners=100", timeout=None)
            await at_events.post(f"{OPS}/periodic/events.prune/run")
            await at_shop.post(f"{OPS}/periodic/tidings.prune/run")
            memory.append({name: mib(replica.process.pid) for name, replica in replicas.items()})
        for reader in readers:
            reader.cancel()
    left = await (await system.database("events")).fetchval("select count(*) from event")
    return {
        **{f"{name}_mib_after_2_min": value for name, value in memory[3].items()},
        **{f"{name}_mib_at_the_end": value for name, value in memory[-1].items()},
        "events_left": left,
    }
