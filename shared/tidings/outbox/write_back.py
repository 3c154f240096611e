"""Writes back what became of each send, unless its receipt is about to."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import NamedTuple
from uuid import UUID

import structlog

from tidings.broker.receipts import Receipt
from tidings.database.pool import Database, Row
from tidings.runtime.loops import Loop

log = structlog.get_logger()

# The attempt fences out a stale relay, and the state one whose receipt came first.
_WRITE_BACK = """
update tidings_outbox as outbox
set state = result.state::tidings_outbox_state, reason = result.reason,
    published_at = case when result.state = 'published'
        then coalesce(published_at, now() - make_interval(secs => result.age)) end,
    failures = failures + (result.state = 'dead_letter')::integer,
    available_at = now() + make_interval(secs => $7)
from unnest($1::uuid[], $2::text[], $3::integer[], $4::text[], $5::text[], $6::float8[])
    as result (id, receiver, attempt, state, reason, age)
where (outbox.id, outbox.receiver) = (result.id, result.receiver)
    and outbox.attempt = result.attempt and outbox.state = 'running'
"""

_MOST_PATIENCE_SECONDS = 3
_AT_ONCE = 2000


class Result(NamedTuple):
    state: str
    reason: str | None = None


PUBLISHED = Result("published")

_Values = tuple[UUID, str, int, str, str | None, float]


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
        values: list[_Values] = []
        for row, result in results:
            send = row["id"], row["receiver"], row["attempt"]
            if result is PUBLISHED and now < self._answering_until[row["receiver"]]:
                self._unmarked[send] = now
            else:
                values.append((*send, *result, 0))
        await self._write(values, retry_seconds)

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
        for send, _ in taken:
            del self._unmarked[send]
        await self._write([(*send, *PUBLISHED, now - at) for send, at in taken], 0)
        return len(taken) == _AT_ONCE

    async def _finish(self) -> None:
        self._answering_until.clear()
        while await self.run_once():
            pass

    async def _write(self, values: list[_Values], retry_seconds: float) -> None:
        if not values:
            return
        # In id order, like the confirmer, which may be updating the same rows.
        values.sort(key=lambda value: value[0].bytes)
        await self._database.execute(_WRITE_BACK, *zip(*values, strict=True), retry_seconds)
        for event_id, _, _, state, reason, _ in values:
            if state == "dead_letter":
                log.warning("dead letter", event_id=str(event_id), reason=reason)
