"""Changes an owner's endpoints or address."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tidings import Runtime, Transaction

_LOCK = "insert into stream (key) values ($1) on conflict (key) do update set head = stream.head"
_NOTE = """
update stream set has_channels = exists (select from endpoint where stream = $1)
    or exists (select from mailbox where stream = $1)
where key = $1
"""


@asynccontextmanager
async def changing_channels(runtime: Runtime, stream: str) -> AsyncIterator[Transaction]:
    """Under the stream's lock, so that each event sees the channels before or after the change."""
    async with runtime.transaction() as tx:
        await tx.execute(_LOCK, stream)
        yield tx
        await tx.execute(_NOTE, stream)
