from typing import Annotated
from uuid import UUID

from litestar import Router, get, post
from litestar.di import NamedDependency, Provide
from litestar.params import FromPath, QueryParameter, SkipValidation

from tidings.broker.subjects import STORE
from tidings.http import NEWEST, Before, CurrentCaller, CurrentRuntime, Limit, Page, problems
from tidings.ops import outbox
from tidings.ops.outbox import Action, OutboxFilter
from tidings.ops.parameters import After, Name, Since, Through, Word, zoned
from tidings.ops.views import Changed, Matching, OutboxRow, OutboxStatus

Chosen = NamedDependency[SkipValidation[OutboxFilter]]
ReceiverName = Annotated[str, QueryParameter(max_length=63)]


def _filter(
    in_state: Annotated[OutboxStatus | None, QueryParameter(name="state")] = None,
    name: Name = None,
    receiver: Word = None,
    reason: Word = None,
    since: Since = None,
    only: Annotated[UUID | None, QueryParameter(name="event_id")] = None,
) -> OutboxFilter:
    return OutboxFilter(in_state, name, receiver, reason, zoned(since), only)


@get("/", summary="List outbox rows")
async def list_outbox(
    runtime: CurrentRuntime, chosen: Chosen, before: Before = NEWEST, limit: Limit = 50
) -> Page[OutboxRow]:
    return await outbox.browse(runtime.database, chosen, before, limit)


@get("/count", summary="Count the outbox rows that match")
async def count_outbox(runtime: CurrentRuntime, chosen: Chosen) -> Matching:
    return await outbox.count(runtime.database, chosen)


@post(
    "/all/{action:str}",
    summary="Replay or dismiss the rows that were counted",
    status_code=200,
    responses=problems(409),
)
async def change_outbox(
    runtime: CurrentRuntime,
    caller: CurrentCaller,
    action: FromPath[Action],
    chosen: Chosen,
    through: Through,
    after: After = 0,
) -> Changed:
    return await outbox.change_many(runtime, caller, action, chosen, after, through)


@get("/{event_id:uuid}", summary="Get an outbox row")
async def get_outbox_row(
    runtime: CurrentRuntime, event_id: FromPath[UUID], receiver: ReceiverName = STORE
) -> OutboxRow:
    return await outbox.find(runtime.database, event_id, receiver)


@post(
    "/{event_id:uuid}/{action:str}",
    summary="Replay or dismiss one row",
    status_code=200,
    responses=problems(409),
)
async def change_outbox_row(
    runtime: CurrentRuntime,
    caller: CurrentCaller,
    event_id: FromPath[UUID],
    action: FromPath[Action],
    receiver: ReceiverName = STORE,
) -> OutboxRow:
    return await outbox.change_one(runtime, caller, action, event_id, receiver)


router = Router(
    "/outbox",
    route_handlers=[list_outbox, count_outbox, change_outbox, get_outbox_row, change_outbox_row],
    dependencies={"chosen": Provide(_filter, sync_to_thread=False)},
)
