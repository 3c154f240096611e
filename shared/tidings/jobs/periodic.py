"""Periodic jobs, declared as data."""

from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from tidings.errors import DeclarationError
from tidings.jobs.kinds import Job, policy_of


@dataclass(frozen=True)
class Periodic:
    """Enqueues `job` every so often, or by a cron expression in a time zone."""

    job: Job
    _: KW_ONLY
    every: timedelta | None = None
    cron: str | None = None
    zone: str = "UTC"
    at_start: bool = False

    def __post_init__(self) -> None:
        if (self.every is None) == (self.cron is None):
            raise DeclarationError(f"{self.kind}: give either `every` or `cron`")
        if self.every is not None and self.every <= timedelta(0):
            raise DeclarationError(f"{self.kind}: `every` must be above zero")
        now = datetime.now(UTC)
        try:
            self.next_run(now, now)
        except (CronSimError, ZoneInfoNotFoundError, ValueError, StopIteration) as error:
            cause = str(error) or "it never comes"
            raise DeclarationError(f"{self.kind}: cannot use {self.rule!r}: {cause}") from None

    @property
    def kind(self) -> str:
        return policy_of(type(self.job)).name

    @property
    def rule(self) -> str:
        if self.every:
            return f"every {self.every.total_seconds():g} s"
        return f"{self.cron} in {self.zone}"

    def next_run(self, due: datetime, now: datetime) -> datetime:
        """The first tick after `now`, given that there was one at `due`. Both are in UTC."""
        if self.every:
            return due + ((now - due) // self.every + 1) * self.every
        ticks = CronSim(self.cron or "", now.astimezone(ZoneInfo(self.zone)))
        # In the hour that repeats, the next wall-clock time may have passed the first time round.
        return next(tick for tick in (t.astimezone(UTC) for t in ticks) if tick > now)
