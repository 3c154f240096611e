"""The announcer: sends the service's catalogs to the store until it has confirmed them."""

from collections.abc import Sequence

import structlog

from tidings.broker import subjects
from tidings.broker.connection import Broker
from tidings.broker.publisher import Outgoing, Publisher, Sent
from tidings.broker.receipts import CatalogReceipt
from tidings.database.pool import Database
from tidings.errors import Unavailable
from tidings.events.source import Source
from tidings.keys import new_id
from tidings.outbox import catalogs
from tidings.runtime.loops import Loop

log = structlog.get_logger()

_IN_USE_SECONDS = 30

# An earlier catalog goes out only while the store lacks it. The current one is repeated every
# few minutes, which gives a store that was restored from a backup its subscriptions back.
_DUE = """
select hash, body from tidings_catalog where announce_at <= now() and (hash = $1 or not confirmed)
"""
_ANNOUNCED = """
update tidings_catalog set announcements = announcements + 1,
    announce_at = now() + make_interval(secs => 2 ^ least(announcements, 4))
where hash = $1 and announce_at <= now()
"""
# A subscription that matches nothing is asked about again soon: its source may just be starting.
_CONFIRM = """
update tidings_catalog as catalog set confirmed = true, unmatched = $2,
    announce_at = now() + make_interval(secs => case when $2 = '{}'::text[] then 300 else 15 end)
from tidings_catalog as before where catalog.hash = $1 and before.hash = $1
returning before.unmatched <> $2
"""
_IS_CONFIRMED = "select confirmed from tidings_catalog where hash = $1"


class Announcer:
    def __init__(self, database: Database, broker: Broker, source: Source) -> None:
        self._database = database
        self._broker = broker
        self._publisher = Publisher(broker)
        self._source = source
        self.loop = Loop("announcer", self.run_once, interval=2)
        self.keeper = Loop("catalog-keeper", self.note_in_use, interval=_IN_USE_SECONDS)
        broker.wake_on_connect(self.loop)

    async def register(self) -> None:
        """Keeps the current catalog, which must happen before any event names it."""
        await catalogs.register(self._database, self._source)

    async def note_in_use(self) -> None:
        await catalogs.note_in_use(self._database, self._source)

    async def run_once(self) -> None:
        if not self._broker.connected:
            return
        subject = subjects.catalog(self._source.name)
        for catalog, body in await self._database.fetch(_DUE, self._source.catalog_hash):
            headers = {subjects.MESSAGE_ID_HEADER: str(new_id()), subjects.CATALOG_HEADER: catalog}
            [sent] = await self._publisher.publish([Outgoing(subject, headers, body.encode())])
            if sent is not Sent.STORED:
                raise Unavailable(f"JetStream: {sent}")
            await self._database.execute(_ANNOUNCED, catalog)

    async def confirm(self, receipts: Sequence[CatalogReceipt]) -> None:
        for receipt in receipts:
            changed = await self._database.fetchval(_CONFIRM, receipt.hash, receipt.unmatched)
            if changed and receipt.unmatched:
                log.warning("a subscription matches no known event", patterns=receipt.unmatched)

    async def is_confirmed(self) -> bool:
        return bool(await self._database.fetchval(_IS_CONFIRMED, self._source.catalog_hash))
