from typing import Annotated
from uuid import UUID

from litestar import Router, get, post
from litestar.di import Provide
from litestar.params import FromPath, FromQuery, QueryParameter

from tidings.http import NEWEST, Before, CurrentCaller, CurrentRuntime, Id, Limit, Page, problems
from tidings.jobs.outcomes import JobState
from tidings.ops import by_filter, jobs
from tidings.ops.by_filter import Chosen
from tidings.ops.jobs import Action, JobFilter
from tidings.ops.parameters import Name, Since, zoned
from tidings.ops.views import JobRow


def _filter(
    in_state: Annotated[JobState | None, QueryParameter(name="state")] = None,
    kind: Name = None,
    event_id: FromQuery[UUID | None] = None,
    dead_letter: FromQuery[bool] = False,
    since: Since = None,
) -> JobFilter:
    return JobFilter(in_state, kind, event_id, dead_letter, zoned(since))


@get("/", summary="List jobs")
async def list_jobs(
    runtime: CurrentRuntime, chosen: Chosen, before: Before = NEWEST, limit: Limit = 50
) -> Page[JobRow]:
    return await jobs.browse(runtime.database, chosen, before, limit)


@get("/{job_id:int}", summary="Get a job")
async def get_job(runtime: CurrentRuntime, job_id: Id) -> JobRow:
    return await jobs.find(runtime.database, job_id)


@post(
    "/{job_id:int}/{action:str}",
    summary="Retry, cancel or dismiss one job",
    status_code=200,
    responses=problems(409),
)
async def change_job(
    runtime: CurrentRuntime, caller: CurrentCaller, job_id: Id, action: FromPath[Action]
) -> JobRow:
    return await jobs.change_one(runtime, caller, action, job_id)


router = Router(
    "/jobs",
    route_handlers=[
        list_jobs,
        get_job,
        change_job,
        *by_filter.routes(Action, jobs.count, jobs.change_many),
    ],
    dependencies={"chosen": Provide(_filter, sync_to_thread=False)},
)
