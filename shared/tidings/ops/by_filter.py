"""An action by filter: the rows are counted first, and only those are changed, a batch at a time.

No id or time tells which rows a count saw: an older row may come to match later, and commits come
out of order. So a count gives its snapshot, and an action leaves alone each row that was written
by a transaction which that snapshot could not see.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple

from litestar import get, post
from litestar.di import NamedDependency
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, QueryParameter, SkipValidation
from msgspec import Struct, structs

from tidings.database.pool import Queries
from tidings.http import NEWEST, Caller, CurrentCaller, CurrentRuntime, problems
from tidings.ops import audit
from tidings.ops.views import Changed, Matching

AT_ONCE = 2000
"""The most rows that one request changes."""

Chosen = NamedDependency[SkipValidation[Any]]
"""The filter, which each table's router reads from the query."""
AsOf = Annotated[
    str, QueryParameter(pattern=r"^[0-9]{1,16}(-[0-9]{1,10})+$", description="From `count`.")
]
After = Annotated[int, QueryParameter(ge=0, le=NEWEST, description="The last `next_after`.")]

# The time, the first transaction that had not begun, and those under way. A row's xmin has only
# 32 bits, and goes round.
COUNT = """
select count(*), array_to_string(array[
    (extract(epoch from now()) * 1e6)::bigint,
    pg_snapshot_xmax(pg_current_snapshot())::xid::text::bigint
] || array(select pg_snapshot_xip(pg_current_snapshot())::xid::text::bigint), '-')
"""


def unchanged_since(as_of: str) -> str:
    """The condition, given the placeholder of a batch's `as_of`."""
    return f"""(
        (xmin::text::bigint - ({as_of}::bigint[])[2]) & 4294967295 > 1 << 30
        and xmin::text::bigint <> all({as_of}[3:])
    )"""


def time_of(as_of: str) -> str:
    return f"to_timestamp(({as_of}::bigint[])[1] / 1e6)"


class Batch(NamedTuple):
    caller: Caller
    action: str
    as_of: list[int]
    after: int
    most: int

    async def record(
        self, tx: Queries, noun: str, chosen: Struct, keys: list[int], changed: int
    ) -> Changed:
        """It took the rows with these keys, and changed that many of them."""
        terms = [f"{name}={value}" for name, value in structs.asdict(chosen).items() if value]
        target = " ".join(terms) or "all"
        await audit.record(tx, self.caller, f"{noun}.{self.action}", target, changed)
        return Changed(changed, max(keys) if len(keys) == self.most else None)


def routes(
    actions: Any,
    count: Callable[[Queries, Any], Awaitable[Matching]],
    change: Callable[[CurrentRuntime, Any, Batch], Awaitable[Changed]],
) -> list[HTTPRouteHandler]:
    """For one table, with the `Literal` of its actions."""

    @get("/count", summary="Count the rows that match")
    async def count_rows(runtime: CurrentRuntime, chosen: Chosen) -> Matching:
        return await count(runtime.database, chosen)

    @post(
        "/all/{action:str}",
        summary="Act on the rows that were counted",
        status_code=200,
        responses=problems(409),
    )
    async def change_rows(
        runtime: CurrentRuntime,
        caller: CurrentCaller,
        action: FromPath[actions],
        chosen: Chosen,
        as_of: AsOf,
        after: After = 0,
    ) -> Changed:
        batch = Batch(caller, action, [*map(int, as_of.split("-"))], after, AT_ONCE)
        return await change(runtime, chosen, batch)

    return [count_rows, change_rows]
