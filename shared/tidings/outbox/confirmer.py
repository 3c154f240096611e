"""The confirmer: applies receipts to the outbox, and frees the rows that waited for them.

Receipts arrive on a plain queue subscription. One that is lost costs a resend and no more, so
they need no consumer of their own.
"""

from collections import defaultdict, deque
from uuid import UUID

import msgspec
import structlog

from tidings.broker import subjects
from tidings.broker.client import BatchClient
from tidings.broker.connection import Broker
from tidings.broker.receipts import Outcome, Receipt, Receipts
from tidings.database.pool import Database
from tidings.events.envelope import UNREADABLE
from tidings.outbox.announcer import Announcer
from tidings.outbox.relay import Relay
from tidings.runtime.loops import Loop
from tidings.runtime.settings import RuntimeSettings

log = structlog.get_logger()

_NOTE_ANSWER = """
insert into tidings_receiver as receiver (name, answered_at, answered_through)
select $1, now(), coalesce(max(answered_send), '-infinity') from answered
on conflict (name) do update set answered_at = now(), probes = 0,
    answered_through = greatest(receiver.answered_through, excluded.answered_through)
"""

# Once stored is stored, whichever attempt got there, unless the row has been replayed since.
_CONFIRM = f"""
with answered as (
    update tidings_outbox
    set state = 'published', confirmed_at = now(), held = false, reason = null,
        published_at = coalesce(published_at, claimed_at)
    where receiver = $1 and id = any($2::uuid[]) and confirmed_at is null and $3 > stale_through
    returning case when attempt = $3 then claimed_at end as answered_send
)
{_NOTE_ANSWER}
"""

_SEND_BACK = f"""
with answered as (
    update tidings_outbox
    set state = case when $4 then 'dead_letter' else 'retryable' end::tidings_outbox_state,
        failures = failures + $4::integer,
        reason = $5,
        held = $5 = 'early' and order_key is not null,
        published_at = null,
        available_at = now() + interval '0.5 seconds'
    where receiver = $1 and id = any($2::uuid[]) and attempt = $3
        and confirmed_at is null and state in ('running', 'published')
    returning claimed_at as answered_send, reason, catalog
), asked as (
    update tidings_catalog set confirmed = false, announcements = 0, announce_at = now()
    where confirmed and hash in (select catalog from answered where reason = 'unknown_catalog')
)
{_NOTE_ANSWER}
"""

# Visits each resource that has held rows once, however many it has. A resource with nothing
# unconfirmed before them gets one batch back in the queue.
_RELEASE = """
with recursive waiting as (
    (select order_key, seq from tidings_outbox where held order by order_key, seq limit 1)
    union all
    select next.* from waiting, lateral (
        select order_key, seq from tidings_outbox
        where held and order_key > waiting.order_key order by order_key, seq limit 1
    ) as next
), unblocked as materialized (
    select order_key from waiting where (
        select earlier.seq from tidings_outbox as earlier
        where earlier.order_key = waiting.order_key
            and earlier.confirmed_at is null and earlier.state <> 'dead_letter'
        order by earlier.seq limit 1
    ) >= waiting.seq
)
update tidings_outbox set held = false, available_at = now()
where ctid = any(array(
    select run.ctid from unblocked, lateral (
        select ctid from tidings_outbox where held and order_key = unblocked.order_key
        order by seq limit $1 for update skip locked
    ) as run
))
"""

_STORED = (Outcome.ACCEPTED, Outcome.DUPLICATE)
_REFUSED = (Outcome.REJECTED, Outcome.BLOCKED)
_MOST_MESSAGES = 10_000

_decode = msgspec.json.Decoder(Receipts).decode


class Confirmer:
    def __init__(
        self,
        database: Database,
        broker: Broker,
        relay: Relay,
        announcer: Announcer,
        settings: RuntimeSettings,
    ) -> None:
        self._database = database
        self._service = broker.service
        self._relay = relay
        self._announcer = announcer
        self._batch_size = settings.batch_size
        self._arrived: deque[tuple[str, bytes]] = deque(maxlen=_MOST_MESSAGES)
        self.loop = Loop("confirmer", self.run_once, interval=settings.repair_seconds, pause=0.02)
        broker.on_connect(self._subscribe)

    async def run_once(self) -> bool:
        by_receiver: dict[str, list[Receipt]] = defaultdict(list)
        taken = 0
        while self._arrived and taken < 4 * self._batch_size:
            subject, body = self._arrived.popleft()
            try:
                receipts = _decode(body)
            except UNREADABLE:
                log.warning("unreadable receipt", subject=subject)
                continue
            by_receiver[subject.rpartition(".")[2]] += receipts.events
            taken += len(receipts.events)
            if receipts.catalogs:
                await self._announcer.confirm(receipts.catalogs)
        for receiver, events in by_receiver.items():
            await self.apply(receiver, events)
        if await self._database.execute(_RELEASE, self._batch_size) != "UPDATE 0":
            self._relay.loop.wake()
        return bool(self._arrived)

    async def apply(self, receiver: str, receipts: list[Receipt]) -> None:
        stored: dict[int, list[UUID]] = defaultdict(list)
        others: dict[tuple[int, bool, str], list[UUID]] = defaultdict(list)
        for r in receipts:
            if r.outcome in _STORED:
                stored[r.attempt].append(r.id)
            else:
                others[r.attempt, r.outcome in _REFUSED, r.reason or r.outcome].append(r.id)
        for attempt, ids in stored.items():
            await self._database.execute(_CONFIRM, receiver, ids, attempt)
        for (attempt, refused, reason), ids in others.items():
            await self._database.execute(_SEND_BACK, receiver, ids, attempt, refused, reason)
            self._announcer.loop.wake()
            for event_id in ids if refused else ():
                log.warning("dead letter", event_id=str(event_id), reason=reason)
        if receipts:
            self._relay.write_back.answered(receiver, receipts)

    async def _subscribe(self, client: BatchClient) -> None:
        await client.handle(subjects.receipts(self._service, "*"), self._received, self._service)

    def _received(self, subject: bytes, _reply: bytes, _headers: bytes, body: bytes) -> None:
        self._arrived.append((subject.decode(errors="replace"), body))
        self.loop.wake()
