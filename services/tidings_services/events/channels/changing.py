"""Changes an owner's endpoints or address."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tidings import Runtime, Transaction
from tidings_services.events.ingest.sequences import lock_sequences

_NOTE = """
update stream set has_channels = exists (select from endpoint where stream = $1)
    or exists (select from mailbox where stream = $1)
where key = $1
"""


@asynccontextmanager
async def changing_channels(runtime: Runtime, stream: str) -> AsyncIterator[Transaction]:
    """Under the stream's lock, so that each event is stored wholly before or after the change."""
    async with runtime.transaction() as tx:
        await lock_sequences(tx, [stream])
        yield tx
        await tx.execute(_NOTE, stream)
