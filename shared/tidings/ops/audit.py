"""Who changed what, and when. Each entry commits with its change."""

from msgspec import Struct, structs

from tidings.database.pool import Queries
from tidings.http import Caller, Page, page_of
from tidings.ops.views import AuditEntry, Changed

AT_ONCE = 2000
"""The most rows that one request by filter changes."""

_ADD = """
insert into tidings_audit (tenant_id, user_id, action, target, changed) values ($1, $2, $3, $4, $5)
"""
_LIST = "select * from tidings_audit where id < $1 order by id desc limit $2 + 1"


async def record(tx: Queries, caller: Caller, action: str, target: str, changed: int = 1) -> None:
    if changed:
        await tx.execute(_ADD, *caller.owner, action, target, changed)


async def record_batch(
    tx: Queries,
    caller: Caller,
    action: str,
    chosen: Struct,
    keys: list[int],
    most: int = 0,
    changed: int | None = None,
) -> Changed:
    """For one request by filter, which took the rows with these keys and changed that many."""
    changed = len(keys) if changed is None else changed
    terms = [f"{name}={value}" for name, value in structs.asdict(chosen).items() if value]
    await record(tx, caller, action, " ".join(terms) or "all", changed)
    return Changed(changed, max(keys) if len(keys) == (most or AT_ONCE) else None)


async def browse(database: Queries, before: int, limit: int) -> Page[AuditEntry]:
    return page_of(AuditEntry, await database.fetch(_LIST, before, limit), limit)
