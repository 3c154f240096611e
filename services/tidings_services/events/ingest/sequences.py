"""Owners' sequences. Positions are handed out under the owner's lock, and so in commit order."""

import random
from collections.abc import Iterable
from datetime import datetime

from tidings.database.pool import Queries
from tidings.database.signals import Signals
from tidings.jobs.table import JOBS_SIGNAL
from tidings.streams.cursors import Position
from tidings.streams.routes import STREAM_SIGNAL
from tidings_services.events.channels.fan_out import fan_out

# In sorted order, so that two replicas cannot deadlock. The lock also makes the look-ups that
# follow see whatever another replica was storing for the same owner.
_LOCK = """
insert into stream (key) select unnest($1::uuid[])
on conflict (key) do update set head = stream.head
returning replace(key::text, '-', ''), head, has_channels, clock_timestamp()
"""
ADVANCE = """
update stream set head = last.position, head_tag = last.tag from (
    select distinct on (stream) * from placed where position is not null
    order by stream, position desc
) as last where key = last.stream
"""
"""Goes in the statement that gives out the positions, which returns them as `placed`."""


class Sequences:
    def __init__(self, heads: dict[str, int], with_channels: set[str], now: datetime) -> None:
        self.heads = heads
        self._fan_out_after = {key: heads[key] for key in with_channels}
        self._enqueued = False
        self.now = now
        """Read with all the locks held, so that later positions never have earlier times."""
        self.grown: set[str] = set()

    @classmethod
    async def lock(cls, connection: Queries, streams: Iterable[str]) -> "Sequences":
        rows = await connection.fetch(_LOCK, sorted(set(streams)))
        return cls({r[0]: r[1] for r in rows}, {r[0] for r in rows if r[2]}, rows[-1][3])

    def next(self, stream: str) -> Position:
        self.heads[stream] += 1
        self.grown.add(stream)
        return Position(self.heads[stream], random.getrandbits(63))

    async def queue_deliveries(self, connection: Queries) -> None:
        """Call it once the events have their positions."""
        if after := {key: head for key, head in self._fan_out_after.items() if key in self.grown}:
            self._enqueued = await fan_out(connection, after)

    def announce(self, signals: Signals) -> None:
        """Call it after the commit."""
        if self.grown:
            signals.send(STREAM_SIGNAL, self.grown)
        if self._enqueued:
            signals.send_to_any(JOBS_SIGNAL)
