"""Counts the outbox and the jobs by state, reading a bounded number of rows however many exist."""

import msgspec

from tidings.database.pool import Queries
from tidings.jobs.outcomes import FINISHED, JobState
from tidings.ops.views import JobSummary, OutboxSummary, Receiver
from tidings.outbox.parts import DEAD, DUE, HELD, SETTLED, UNCONFIRMED
from tidings.outbox.repair import OWING

EXACT_UP_TO = 10_000

_WAITING_JOB = "state in ('pending', 'retryable')"

_WAITING = f"""
select state, count(*), min(seq), extract(epoch from now() - min(since))::float8 as age from (
    (select state, seq, coalesce(replayed_at, created_at) as since from tidings_outbox
     where {DUE} order by seq limit $1)
    union all
    (select state, null, coalesce(replayed_at, created_at) from tidings_outbox
     where {HELD} limit $1)
) as first group by state
"""
# Not max(), which under stale statistics reads the whole backlog.
_LAST_DUE = f"select seq from tidings_outbox where {DUE} order by seq desc limit 1"
_OWING = f"""
{OWING}
select receiver, extract(epoch from now() - published_at)::float8 from owing
"""
_WAITING_JOBS = f"""
select state, count(*) from (
    select state from tidings_job where {_WAITING_JOB} order by kind, lane limit $1
) as first group by state
"""
_OLDEST_JOB = f"""
with recursive first as (
    (select kind, lane, run_at from tidings_job where {_WAITING_JOB}
     order by kind, lane, run_at limit 1)
    union all
    select next.* from first, lateral (
        select kind, lane, run_at from tidings_job
        where {_WAITING_JOB} and (kind, lane, run_at) > (first.kind, first.lane, 'infinity')
        order by kind, lane, run_at limit 1
    ) as next
)
select extract(epoch from now() - run_at)::float8, kind from first
where lane <> 'parked' and run_at <= now() order by run_at limit 1
"""
_TOTAL = "select coalesce(pg_sequence_last_value(pg_get_serial_sequence($1, $2)::regclass), 0)"


async def outbox_summary(database: Queries) -> OutboxSummary:
    states = dict.fromkeys(["queued", "running", "retryable"], 0)
    first = await database.fetch(_WAITING, EXACT_UP_TO + 1)
    states |= {row["state"]: row["count"] for row in first}
    if sum(states.values()) > EXACT_UP_TO and (starts := [r["min"] for r in first if r["min"]]):
        # Rows leave in the order in which they came, so the span of a backlog is near its size.
        span = (await database.fetchval(_LAST_DUE) or 0) - min(starts) + 1
        states["queued"] += max(span - sum(states.values()), 0)
    waiting = sum(states.values())
    unconfirmed = await _count(database, "tidings_outbox", UNCONFIRMED, "receiver")
    confirmed = await _count(database, "tidings_outbox", SETTLED, "confirmed_at")
    states["published"] = unconfirmed + confirmed
    states["dead_letter"] = await _count(database, "tidings_outbox", DEAD, "seq")
    owing = [Receiver(*row) for row in await database.fetch(_OWING)]
    return OutboxSummary(
        states,
        waiting,
        unconfirmed,
        max((row["age"] for row in first), default=None),
        max((receiver.oldest_unconfirmed_seconds for receiver in owing), default=None),
        owing,
        await database.fetchval(_TOTAL, "tidings_outbox", "seq"),
    )


async def job_summary(database: Queries) -> JobSummary:
    states: dict[str, int] = dict.fromkeys(JobState, 0)
    states |= {row[0]: row[1] for row in await database.fetch(_WAITING_JOBS, EXACT_UP_TO + 1)}
    if sum(states.values()) > EXACT_UP_TO:
        # Only the states seen: the planner never estimates none, and would make some up.
        for state in [state for state, count in states.items() if count]:
            estimate = await _estimate(database, "tidings_job", f"state = '{state}'")
            states[state] = max(states[state], estimate)
    states["running"] = await _count(database, "tidings_job", "state = 'running'", "kind")
    for state in FINISHED:
        condition = f"state = '{state}' and finished_at is not null"
        states[state] = await _count(database, "tidings_job", condition, "finished_at")
    age, kind = await database.fetchrow(_OLDEST_JOB) or (None, None)
    return JobSummary(states, age, kind, await database.fetchval(_TOTAL, "tidings_job", "id"))


async def _count(database: Queries, table: str, condition: str, index_order: str) -> int:
    rows = f"select from {table} where {condition} order by {index_order} limit $1"
    count: int = await database.fetchval(f"select count(*) from ({rows}) as r", EXACT_UP_TO + 1)
    return (
        count if count <= EXACT_UP_TO else max(count, await _estimate(database, table, condition))
    )


async def _estimate(database: Queries, table: str, condition: str) -> int:
    plan = await database.fetchval(f"explain (format json) select from {table} where {condition}")
    return int(msgspec.json.decode(plan)[0]["Plan"]["Plan Rows"])
