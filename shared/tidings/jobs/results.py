"""Turns the way an attempt ended into the job's next state."""

import asyncpg

from tidings.errors import Unavailable
from tidings.events.credentials import redact
from tidings.jobs.kinds import Policy
from tidings.jobs.outcomes import Discard, JobState, Outcome, Retry, Snooze
from tidings.jobs.table import Claimed, Result

_LONGEST_ERROR = 1000
_LONGEST_DELAY = 366 * 24 * 3600
_OUTAGE_SECONDS = 2
_OUR_FAULTS = (
    Unavailable,
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
    asyncpg.CrashShutdownError,
    asyncpg.DeadlockDetectedError,
)


def succeeded(job: Claimed) -> Result:
    return Result(job.id, job.attempt, JobState.COMPLETED, Outcome.SUCCEEDED)


def handed_back(job: Claimed, delay: float = 0, error: str | None = None) -> Result:
    return Result(job.id, job.attempt, JobState.PENDING, Outcome.HANDED_BACK, delay, error)


def lost(job: Claimed, policy: Policy) -> Result:
    return _failed(job, policy, Outcome.LOST, "The worker stopped renewing its lease.", 0)


def timed_out(job: Claimed, policy: Policy) -> Result:
    reason = f"No result after {policy.timeout:g} s."
    return _failed(job, policy, Outcome.TIMED_OUT, reason, policy.backoff.delay(job.failures + 1))


def raised(job: Claimed, policy: Policy, error: BaseException) -> Result:
    said = _scrubbed(error)
    if isinstance(error, Snooze):
        delay = _bounded(error.seconds)
        return Result(job.id, job.attempt, JobState.PENDING, Outcome.SNOOZED, delay, said or None)
    if isinstance(error, Discard):
        return Result(job.id, job.attempt, JobState.DISCARDED, Outcome.DISCARDED, 0, said)
    # Nothing is claimed during a real outage. A job that keeps meeting one is causing it, as by
    # leaving its transaction idle.
    if isinstance(error, _OUR_FAULTS) and not job.keeps_coming_back:
        return handed_back(job, _OUTAGE_SECONDS, said)
    delay = policy.backoff.delay(job.failures + 1)
    if isinstance(error, Retry):
        return _failed(job, policy, Outcome.FAILED, said, max(delay, _bounded(error.after)))
    return _failed(job, policy, Outcome.FAILED, f"{type(error).__name__}: {said}", delay)


def _failed(job: Claimed, policy: Policy, outcome: Outcome, error: str, delay: float) -> Result:
    state = JobState.RETRYABLE if job.failures + 1 < policy.attempts else JobState.DISCARDED
    return Result(job.id, job.attempt, state, outcome, delay, error)


def _bounded(seconds: float) -> float:
    return min(seconds, _LONGEST_DELAY) if seconds > 0 else 0


def _scrubbed(error: BaseException) -> str:
    """Without secrets, and without what PostgreSQL would refuse, which would fail a whole batch."""
    # PostgreSQL's DETAIL line quotes the whole failing row.
    text = str(error).partition("\nDETAIL:")[0]
    text = redact(text[: 4 * _LONGEST_ERROR])[:_LONGEST_ERROR]
    return text.replace("\0", "").encode(errors="replace").decode()
