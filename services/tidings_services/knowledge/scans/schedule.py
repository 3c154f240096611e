"""Starts the scans of connections that have a schedule."""

from datetime import timedelta

from tidings import Attempt, Job, Periodic
from tidings_services.knowledge.scans.actions import start_scan

_TAKE_DUE = """
update connection set next_scan_at = now() + make_interval(secs => scan_every_seconds)
where id in (
    select id from connection where next_scan_at <= now() and not disabled and not blocked
    order by next_scan_at limit 100 for no key update skip locked
)
returning id
"""


class StartDueScans(Job, name="knowledge.start_due_scans", attempts=1):
    async def run(self, attempt: Attempt) -> None:
        while True:
            async with attempt.transaction() as tx:
                due = await tx.fetch(_TAKE_DUE)
                for [connection_id] in due:
                    await start_scan(tx, connection_id, scheduled=True)
            if not due:
                return


SCHEDULE = Periodic(StartDueScans(), every=timedelta(seconds=15))
