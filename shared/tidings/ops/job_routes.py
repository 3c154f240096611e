from typing import Annotated
from uuid import UUID

from litestar import Router, get, post
from litestar.di import NamedDependency, Provide
from litestar.params import FromPath, FromQuery, QueryParameter, SkipValidation

from tidings.http import NEWEST, Before, CurrentCaller, CurrentRuntime, Id, Limit, Page, problems
from tidings.jobs.outcomes import JobState
from tidings.ops import jobs
from tidings.ops.jobs import Action, JobFilter
from tidings.ops.parameters import After, Name, Since, Through, zoned
from tidings.ops.views import Changed, JobRow, Matching

Chosen = NamedDependency[SkipValidation[JobFilter]]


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


@get("/count", summary="Count the jobs that match")
async def count_jobs(runtime: CurrentRuntime, chosen: Chosen) -> Matching:
    return await jobs.count(runtime.database, chosen)


@post(
    "/all/{action:str}",
    summary="Retry, cancel or dismiss the jobs that were counted",
    status_code=200,
    responses=problems(409),
)
async def change_jobs(
    runtime: CurrentRuntime,
    caller: CurrentCaller,
    action: FromPath[Action],
    chosen: Chosen,
    through: Through,
    after: After = 0,
) -> Changed:
    return await jobs.change_many(runtime, caller, action, chosen, after, through)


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
    route_handlers=[list_jobs, count_jobs, change_jobs, get_job, change_job],
    dependencies={"chosen": Provide(_filter, sync_to_thread=False)},
)
