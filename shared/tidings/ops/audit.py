"""Who changed what, and when. Each entry commits with its change."""

from tidings.database.pool import Queries
from tidings.http import Caller, Page, page_of
from tidings.ops.views import AuditEntry

_ADD = """
insert into tidings_audit (tenant_id, user_id, action, target, changed) values ($1, $2, $3, $4, $5)
"""
_LIST = "select * from tidings_audit where id < $1 order by id desc limit $2 + 1"


async def record(tx: Queries, caller: Caller, action: str, target: str, changed: int = 1) -> None:
    if changed:
        await tx.execute(_ADD, *caller.owner, action, target, changed)


async def browse(database: Queries, before: int, limit: int) -> Page[AuditEntry]:
    return page_of(AuditEntry, await database.fetch(_LIST, before, limit), limit)
