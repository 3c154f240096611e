"""Limits of so many uses in any hour, counted in PostgreSQL."""

from datetime import datetime, timedelta
from typing import NamedTuple

from tidings.database.pool import Queries
from tidings.keys import digest

CONFIRMATIONS_AN_HOUR = 5

_HOUR = timedelta(hours=1)

_LOCK = """
insert into mail_allowance (key) values ($1) on conflict (key) do update set used_at = now()
returning uses, now()
"""
_SET = "update mail_allowance set uses = $2 where key = $1"
_GIVE_BACK = "update mail_allowance set uses = array_remove(uses, $2) where key = $1"


class Allowance(NamedTuple):
    key: str
    most: int


class Exhausted(Exception):
    def __init__(self, until: datetime, now: datetime) -> None:
        self.until = until
        self.seconds = (until - now).total_seconds()


def allowance(most: int, *names: str) -> Allowance:
    return Allowance(digest(*names), most)


async def use(tx: Queries, *allowances: Allowance) -> datetime:
    """Counts one use of each, and returns its time. Let `Exhausted` end the transaction."""
    for each in allowances:
        [[uses, now]] = await tx.fetch(_LOCK, each.key)
        recent = sorted(time for time in uses if time > now - _HOUR)
        if len(recent) >= each.most:
            raise Exhausted(recent[-each.most] + _HOUR, now)
        await tx.execute(_SET, each.key, [*recent, now])
    used_at: datetime = now
    return used_at


async def give_back(database: Queries, used_at: datetime, *allowances: Allowance) -> None:
    for each in allowances:
        await database.execute(_GIVE_BACK, each.key, used_at)
