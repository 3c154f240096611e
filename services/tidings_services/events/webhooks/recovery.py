"""Sends again all that an endpoint failed to take, or missed, since a time."""

from datetime import datetime

from tidings import Attempt, Job
from tidings.jobs.table import JOBS_SIGNAL
from tidings_services.events.channels.patterns import wants
from tidings_services.events.webhooks.queueing import queue_deliveries

_BATCH = 500

_ENDPOINT = "select * from endpoint where id = $1 and disabled_reason is null"
_LAST_BEFORE = """
select position from event where stream = $1 and position is not null and visible_at < $2
order by position desc limit 1
"""
_NEXT = """
select id, name, traceparent, position, audience = 'webhooks' and payload is not null
    and not exists (
        select from delivery
        where event_id = event.id and endpoint_id = $2 and state in ('pending', 'succeeded')
    ) as owed
from event where stream = $1 and position > $3 order by position limit $4
"""


class RecoverDeliveries(Job, name="events.recover_deliveries", timeout=3600):
    endpoint_id: int
    since: datetime

    def slots(self) -> dict[str, int]:
        return {f"recovery:{self.endpoint_id}": 1}

    async def run(self, attempt: Attempt) -> None:
        database = attempt.runtime.queue_database
        after = None
        while endpoint := await database.fetchrow(_ENDPOINT, self.endpoint_id):
            stream = endpoint["stream"]
            if after is None:
                since = max(self.since, endpoint["created_at"])
                after = await database.fetchval(_LAST_BEFORE, stream, since) or 0
            events = await database.fetch(_NEXT, stream, self.endpoint_id, after, _BATCH)
            owed = [e for e in events if e["owed"] and wants(endpoint["patterns"], e["name"])]
            async with attempt.transaction() as tx:
                await queue_deliveries(tx, [(endpoint, event) for event in owed])
                tx.signal(JOBS_SIGNAL)
            if len(events) < _BATCH:
                return
            after = events[-1]["position"]
