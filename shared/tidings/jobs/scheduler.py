"""The scheduler: enqueues each periodic job once per tick, across all replicas."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tidings.jobs.periodic import Periodic
from tidings.runtime.loops import Loop

if TYPE_CHECKING:
    from tidings.runtime.runtime import Runtime

_IS_ACTIVE = """(
    exists (select from tidings_job where kind = $1 and state in ('pending', 'retryable'))
    or exists (select from tidings_job where kind = $1 and state = 'running')
)"""

# A tick that is already due survives a change of rule.
_REGISTER = f"""
insert into tidings_schedule as known (kind, rule, next_run_at, requested) values ($1, $2, $3, $4)
on conflict (kind) do update set rule = $2,
    next_run_at = case when known.rule = $2 or known.next_run_at <= now()
        then known.next_run_at else $3 end,
    requested = known.requested or ($4 and not {_IS_ACTIVE})
"""

_IS_DUE = "(requested or next_run_at <= now())"
_DUE = f"select kind from tidings_schedule where kind = any($1::text[]) and {_IS_DUE}"
_LOCK = f"""
select next_run_at, now() from tidings_schedule where kind = $1 and {_IS_DUE}
for update skip locked
"""
_ADVANCE = """
update tidings_schedule set next_run_at = $2, requested = false, last_run_at = now() where kind = $1
"""


class Scheduler:
    def __init__(self, runtime: "Runtime", periodic: Mapping[str, Periodic]) -> None:
        self._runtime = runtime
        self._periodic = periodic
        self.loop = Loop("scheduler", self.run_once, interval=1)

    async def register(self) -> None:
        database = self._runtime.queue_database
        now = await database.fetchval("select now()")
        for kind, periodic in self._periodic.items():
            first = periodic.next_run(now, now)
            await database.execute(_REGISTER, kind, periodic.rule, first, periodic.at_start)

    async def run_once(self) -> None:
        for [kind] in await self._runtime.queue_database.fetch(_DUE, [*self._periodic]):
            await self._tick(self._periodic[kind])

    async def _tick(self, periodic: Periodic) -> None:
        async with self._runtime.transaction() as tx:
            schedule = await tx.fetchrow(_LOCK, periodic.kind)
            # While the last run goes on the tick stays due, and so is late rather than skipped.
            if schedule is None or await tx.fetchval(f"select {_IS_ACTIVE}", periodic.kind):
                return
            due, now = schedule
            await tx.enqueue(periodic.job)
            await tx.execute(
                _ADVANCE, periodic.kind, periodic.next_run(due, now) if due <= now else due
            )
