"""Periodic jobs: their runs, and running one now."""

from tidings.http import Caller, Problem, view_of
from tidings.ops import audit
from tidings.ops.jobs import described
from tidings.ops.views import Schedule
from tidings.runtime.runtime import Runtime

_SCHEDULES = "select * from tidings_schedule where kind = any($1::text[]) order by kind"
_JOBS = "select * from tidings_job where id = any($1::bigint[]) order by id desc"
_REQUEST = "update tidings_schedule set requested = true where kind = $1"


async def browse(runtime: Runtime) -> list[Schedule]:
    database = runtime.database
    schedules = []
    for row in await database.fetch(_SCHEDULES, [*runtime.jobs.periodic]):
        recent = [described(job) for job in await database.fetch(_JOBS, row["recent_job_ids"])]
        schedules.append(view_of(Schedule, {**row, "recent": recent}))
    return schedules


async def run_now(runtime: Runtime, caller: Caller, kind: str) -> Schedule:
    """If a run is under way, the next starts when that has ended."""
    async with runtime.transaction() as tx:
        if kind not in runtime.jobs.periodic or await tx.execute(_REQUEST, kind) == "UPDATE 0":
            raise Problem.not_found("periodic job")
        await audit.record(tx, caller, "periodic.run", kind)
    schedule = next(schedule for schedule in await browse(runtime) if schedule.kind == kind)
    runtime.jobs.scheduler.loop.wake()
    return schedule
