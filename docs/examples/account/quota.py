"""A daily quota: one notification when it runs out, and a refill each night."""

from typing import Annotated

from litestar import post
from litestar.params import JSONBody
from msgspec import Meta, Struct

from account.accounts import lock_account
from account.events import QuotaExhausted
from tidings import Attempt, Job, Periodic
from tidings.http import CurrentCaller, CurrentRuntime, Problem, problems

DAILY_UNITS = 100

_USE = "update account set used = used + $2 where id = $1"
# Each account says which day it was last refilled on, so a repeated run refills nobody twice.
_REFILL = """
update account set used = 0, refilled_on = current_date where id in (
    select id from account where refilled_on < current_date order by id limit 1000
)
"""


class Usage(Struct, forbid_unknown_fields=True):
    units: Annotated[int, Meta(ge=1)]


class Quota(Struct):
    remaining: int


@post("/api/v1/account/usage", summary="Use some quota", status_code=200, responses=problems(429))
async def use_quota(runtime: CurrentRuntime, caller: CurrentCaller, data: JSONBody[Usage]) -> Quota:
    async with runtime.transaction() as tx:
        account, about = await lock_account(tx, caller.owner)
        remaining = DAILY_UNITS - account["used"] - data.units
        if remaining < 0:
            raise Problem(429, "quota_exhausted", "That is more than is left today.")
        await tx.execute(_USE, account["id"], data.units)
        if remaining == 0:
            event = QuotaExhausted(plan=account["plan"])
            await tx.emit(event, owner=caller.owner, about=about, revision=account["revision"])
    return Quota(remaining)


class RefillQuotas(Job, name="account.refill_quotas", timeout=3600):
    async def run(self, attempt: Attempt) -> None:
        while await attempt.database.execute(_REFILL) != "UPDATE 0":
            pass


REFILL = Periodic(RefillQuotas(), cron="0 0 * * *")
