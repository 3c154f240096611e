"""Owners' sequences. Positions are handed out under the owner's lock, and so in commit order."""

import random
from collections.abc import Iterable
from datetime import datetime

from tidings.database.pool import Queries
from tidings.streams.cursors import Position

# In sorted order, so that two replicas cannot deadlock. The lock also makes the look-ups that
# follow see whatever another replica was storing for the same owner.
_LOCK = """
insert into stream (key) select unnest($1::uuid[])
on conflict (key) do update set head = stream.head
returning replace(key::text, '-', ''), head, clock_timestamp()
"""
_ADVANCE = """
update stream set head = new.head, head_tag = new.tag
from unnest($1::uuid[], $2::bigint[], $3::bigint[]) as new (key, head, tag)
where stream.key = new.key
"""


class Sequences:
    def __init__(self, heads: dict[str, int], now: datetime) -> None:
        self.heads = heads
        self.now = now
        """Read with all the locks held, so that later positions never have earlier times."""
        self.grown: dict[str, Position] = {}

    @classmethod
    async def lock(cls, connection: Queries, streams: Iterable[str]) -> "Sequences":
        rows = await connection.fetch(_LOCK, sorted(set(streams)))
        return cls({key: head for key, head, _ in rows}, rows[-1][2])

    def next(self, stream: str) -> Position:
        self.heads[stream] += 1
        position = self.grown[stream] = Position(self.heads[stream], random.getrandbits(63))
        return position

    async def save(self, connection: Queries) -> None:
        if self.grown:
            await connection.execute(
                _ADVANCE, [*self.grown], *zip(*self.grown.values(), strict=True)
            )
