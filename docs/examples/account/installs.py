"""A projection: this service's own copy of what its users have installed from the market.

Its sync state is its own business: which event each row came from, and when. That is no outbox.
Nothing is sent from it, and Tidings' tables say nothing about how current it is.
"""

from datetime import datetime

from litestar import get
from msgspec import Struct

from tidings import Subscriber, Transaction
from tidings.http import NEWEST, Before, CurrentCaller, CurrentRuntime, Limit, Page, page_of

# Keyed by the market's own id, so neither a repeat nor a late event can make it wrong.
_PROJECT = """
insert into install (id, asset_id, tenant_id, user_id, installed_at, synced_from)
values ($1, $2, $3, $4, $5, $6) on conflict do nothing
"""
_LIST = """
select * from install where tenant_id = $1 and user_id = $2 and id < $3
order by id desc limit $4 + 1
"""


class Install(Struct):
    id: int
    asset_id: int
    installed_at: datetime
    synced_at: datetime


class ProjectInstall(Subscriber, name="account.project_install", events=["market.asset.installed"]):
    async def handle(self, tx: Transaction) -> None:
        event = self.event
        ids = [int(str(event.payload_summary[key])) for key in ("installId", "assetId")]
        await tx.execute(_PROJECT, *ids, *event.owner, event.emitted_at, event.id)


@get("/api/v1/account/installs", summary="List your installs")
async def list_installs(
    runtime: CurrentRuntime, caller: CurrentCaller, before: Before = NEWEST, limit: Limit = 50
) -> Page[Install]:
    return page_of(
        Install, await runtime.database.fetch(_LIST, *caller.owner, before, limit), limit
    )
