"""One service's part of a trace: what its own tables say about some events."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol
from uuid import UUID

import msgspec

from tidings.broker.subjects import STORE
from tidings.database.pool import Row
from tidings.http import view_of
from tidings.jobs.outcomes import JobState
from tidings.ops import jobs, outbox
from tidings.ops.alerts import why_unconfirmed, why_waiting
from tidings.ops.views import JobRow, OutboxRow, Progress, Stage, Step, Trace
from tidings.outbox.parts import DEAD, DUE, HELD, SETTLED, UNCONFIRMED
from tidings.runtime.runtime import Runtime

MOST_EVENTS = 20
_SEARCHED = 50_000

# The outbox has no index by resource, as every write would pay for it. The store has one, so it
# is enough to search what may not be there: the unsettled rows, and a few more in case it is down.
_NEWEST = "order by seq desc limit"
_SEARCH = " union all ".join(
    f"""
    select count(*) > $4, (array_agg(id order by seq desc) filter (
        where strpos(body, $1) > 0 or strpos(body, $2) > 0 or strpos(body, $3) > 0
    ))[:{MOST_EVENTS}]
    from (select * from tidings_outbox where {part}) as part where receiver = '{STORE}'
    """
    for part in (
        *(f"{DUE} {_NEWEST} $4 + 1", f"{DEAD} {_NEWEST} $4 + 1"),
        *(f"{HELD} limit $4 + 1", f"{UNCONFIRMED} limit $4 + 1"),
        f"{SETTLED} {_NEWEST} least($4, 20000)",
    )
)
_ROWS = "select * from tidings_outbox where id = any($1::uuid[])"
_JOBS = "select * from tidings_job where event_id = any($1::uuid[]) order by id limit 1000"


class Trail(Protocol):
    async def find(self, text: str) -> list[UUID]:
        """The newest events with that command id, or about that `type:id`."""
        ...

    async def steps(self, ids: Sequence[UUID]) -> list[Step]: ...


async def trace(runtime: Runtime, text: str | None, ids: Sequence[UUID]) -> Trace:
    own, wanted, partial = _OwnTables(runtime), {*ids}, False
    if text:
        with suppress(ValueError):
            wanted.add(UUID(text))
        found, partial = await own.search(text)
        wanted.update(found)
        for trail in runtime.trails:
            wanted.update(await trail.find(text))
    steps = await own.steps([*wanted])
    steps += [step for trail in runtime.trails for step in await trail.steps([*wanted])]
    for step in steps:
        step.service = runtime.service.name
    # A service's own trail may tell of its jobs in better words.
    told = {step.event_id for step in steps if step.stage in (Stage.WEBHOOK, Stage.MAIL)}
    return Trace([s for s in steps if s.stage is not Stage.JOB or s.event_id not in told], partial)


class _OwnTables:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def search(self, text: str) -> tuple[list[UUID], bool]:
        """What it found, and whether it had to leave some of the backlog out."""
        if ":" not in text:
            return [], False
        kind, _, key = text.partition(":")
        about = f'"resourceType":{_json(kind)},"resourceId":'
        texts = f'"commandId":{_json(text)}', f"{about}{_json(key)},", f"{about}{key},"
        parts = await self._runtime.database.fetch(_SEARCH, *texts, _SEARCHED)
        return [each for _, ids in parts for each in ids or []], any(cut for cut, _ in parts)

    async def steps(self, ids: Sequence[UUID]) -> list[Step]:
        database = self._runtime.database
        steps = [_job_step(self._runtime, row) for row in await database.fetch(_JOBS, ids)]
        for found in await database.fetch(_ROWS, ids):
            row = view_of(OutboxRow, outbox.described(found))
            hop = [*self._hop(row)]
            if row.receiver != STORE:
                last = hop[-1]
                detail = f"To {row.receiver}. {last.detail}"
                hop = [msgspec.structs.replace(last, stage=Stage.HANDED_ON, detail=detail)]
            steps += hop
        return steps

    def _hop(self, row: OutboxRow) -> Iterator[Step]:
        runtime = self._runtime
        owner = f"{row.owner_id} in {row.tenant_id}" if row.owner_id else "an unreadable owner"
        detail = f"For {owner}, about {row.resource or 'no resource'}."
        yield Step(row.id, Stage.COMMITTED, Progress.DONE, row.created_at, detail, row.name)
        if row.claimed_at:
            yield Step(
                row.id, Stage.CLAIMED, Progress.DONE, row.claimed_at, f"Attempt {row.attempt}."
            )
        if row.state == "dead_letter":
            label = "Dismissed dead letter" if row.dismissed else "Dead letter"
            detail = f"{label} ({row.reason}). {row.explanation or ''}".strip()
            yield Step(row.id, Stage.CONFIRMED, Progress.FAILED, None, detail)
        elif row.state != "published":
            cause = row.explanation if row.state == "retryable" else None
            if not (cause and runtime.broker.connected and runtime.settings.relay_enabled):
                cause = f"In the outbox: {why_waiting(runtime)}"
            yield Step(row.id, Stage.PUBLISHED, Progress.WAITING, None, cause)
        else:
            yield Step(
                row.id, Stage.PUBLISHED, Progress.DONE, row.published_at, "JetStream has it."
            )
            if row.confirmed_at:
                yield Step(
                    row.id, Stage.CONFIRMED, Progress.DONE, row.confirmed_at, "Its receipt came."
                )
            else:
                cause = why_unconfirmed(runtime, row.receiver)
                detail = f"No receipt yet: {cause} It is resent if lost."
                yield Step(row.id, Stage.CONFIRMED, Progress.WAITING, None, detail)


def _job_step(runtime: Runtime, row: Row) -> Step:
    job = view_of(JobRow, jobs.described(row))
    detail = f"{job.kind} (job {job.id}) is {job.state}." + (f" {job.error}" if job.error else "")
    progress = Progress.FAILED if job.finished_at else Progress.WAITING
    if job.state is JobState.COMPLETED:
        progress = Progress.DONE
    elif job.run_at and job.kind not in runtime.jobs.kinds:
        detail += " This replica lacks its kind."
    elif job.run_at:
        detail += f" It is due at {job.run_at:%F %T} UTC."
    return Step(row["event_id"], Stage.JOB, progress, job.finished_at, detail)


def _json(text: str) -> str:
    return msgspec.json.encode(text).decode()
