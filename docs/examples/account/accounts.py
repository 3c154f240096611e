from tidings import Owner, Resource, Transaction
from tidings.database.pool import Row

_LOCK = """
insert into account (tenant_id, user_id) values ($1, $2)
on conflict (tenant_id, user_id) do update set revision = account.revision + 1 returning *
"""


async def lock_account(tx: Transaction, owner: Owner) -> tuple[Row, Resource]:
    """Locking the row before each `emit` is what keeps an account's events in order."""
    [account] = await tx.fetch(_LOCK, *owner)
    return account, Resource("account", account["id"])
