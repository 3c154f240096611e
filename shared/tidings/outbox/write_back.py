"""Writes back what became of each send, unless its receipt is about to."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from math import floor
from typing import NamedTuple
from uuid import UUID

import structlog

from tidings.broker.receipts import Receipt
from tidings.database.pool import Database, Row
from tidings.runtime.loops import Loop

log = structlog.get_logger()

# The attempt fences out a stale relay, and the state one whose receipt came first.
_WRITE_BACK = """
update tidings_outbox
set state = $4::text::tidings_outbox_state, reason = $5,
    published_at = case when $4 = 'published'
        then coalesce(published_at, now() - make_interval(secs => $6)) end,
    failures = failures + ($4 = 'dead_letter')::integer,
    available_at = now() + make_interval(secs => $7)
where id = any($1::uuid[]) and receiver = $2 and attempt = $3 and state = 'running'
"""

_MOST_PATIENCE_SECONDS = 3
_AT_ONCE = 2000


class Result(NamedTuple):
    state: str
    reason: str | None = None


PUBLISHED = Result("published")

_Alike = dict[tuple[str, int, Result, float], list[UUID]]
"""Rows by their receiver, attempt and result, and by the seconds since they were sent."""


class WriteBack:
    """A receipt takes a row straight from `running` to confirmed. So while a receiver is
    answering, marking its rows `published` waits a little, and nearly always proves needless."""

    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._patience = min(lease_seconds / 5, _MOST_PATIENCE_SECONDS)
        self._answering_until: dict[str, float] = defaultdict(float)
        self._unmarked: dict[tuple[UUID, str, int], float] = {}
        self.loop = Loop(
            "write-back", self.run_once, interval=self._patience / 3, finish=self._finish
        )

    async def record(self, results: Iterable[tuple[Row, Result]], retry_seconds: float) -> None:
        now = time.monotonic()
        # When marking falls behind, the relay waits for it, or the leases would run out.
        keeping_up = now - next(iter(self._unmarked.values()), now) < 2 * self._patience
        alike: _Alike = defaultdict(list)
        for row, result in results:
            send = event_id, receiver, attempt = row["id"], row["receiver"], row["attempt"]
            if result is PUBLISHED and keeping_up and now < self._answering_until[receiver]:
                self._unmarked[send] = now
            else:
                alike[receiver, attempt, result, 0].append(event_id)
        await self._write(alike, retry_seconds)

    def answered(self, receiver: str, receipts: Sequence[Receipt]) -> None:
        """Call it once the receipts are applied."""
        if not self.loop.stopping:
            self._answering_until[receiver] = time.monotonic() + self._patience
        for receipt in receipts:
            self._unmarked.pop((receipt.id, receiver, receipt.attempt), None)

    async def run_once(self) -> bool:
        """Should this fail, the rows are sent again when their leases end."""
        now = time.monotonic()
        before = now if self.loop.stopping else now - self._patience
        overdue = takewhile(lambda item: item[1] <= before, self._unmarked.items())
        taken = list(islice(overdue, _AT_ONCE))
        alike: _Alike = defaultdict(list)
        for (event_id, receiver, attempt), at in taken:
            del self._unmarked[event_id, receiver, attempt]
            alike[receiver, attempt, PUBLISHED, floor((now - at) * 10) / 10].append(event_id)
        await self._write(alike, 0)
        return len(taken) == _AT_ONCE

    async def _finish(self) -> None:
        self._answering_until.clear()
        while await self.run_once():
            pass

    async def _write(self, alike: _Alike, retry_seconds: float) -> None:
        for (receiver, attempt, result, age), ids in alike.items():
            await self._database.execute(
                _WRITE_BACK, ids, receiver, attempt, *result, age, retry_seconds
            )
            for event_id in ids if result.state == "dead_letter" else ():
                log.warning("dead letter", event_id=str(event_id), reason=result.reason)
