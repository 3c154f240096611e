from typing import Annotated
from uuid import UUID

from litestar import Router, get, post
from litestar.di import Provide
from litestar.params import FromPath, QueryParameter

from tidings.broker.subjects import STORE
from tidings.http import NEWEST, Before, CurrentCaller, CurrentRuntime, Limit, Page, problems
from tidings.ops import by_filter, outbox
from tidings.ops.by_filter import Chosen
from tidings.ops.outbox import Action, OutboxFilter
from tidings.ops.parameters import Name, Since, Word, zoned
from tidings.ops.views import OutboxRow, OutboxStatus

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
    route_handlers=[
        list_outbox,
        get_outbox_row,
        change_outbox_row,
        *by_filter.routes(Action, outbox.count, outbox.change_many),
    ],
    dependencies={"chosen": Provide(_filter, sync_to_thread=False)},
)
