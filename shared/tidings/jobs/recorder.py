"""The recorder: writes the results of attempts in batches, and endings with their finaliser."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
import structlog

from tidings.database.pool import OUTAGES
from tidings.jobs import results, table
from tidings.jobs.kinds import Job, has_finaliser
from tidings.jobs.outcomes import FINISHED, Ending, JobState, Retry
from tidings.jobs.table import JOBS_SIGNAL, Claimed, Result
from tidings.jobs.waiters import FINISHED_SIGNAL
from tidings.runtime.loops import Loop
from tidings.runtime.transaction import Transaction

if TYPE_CHECKING:
    from tidings.runtime.runtime import Runtime

log = structlog.get_logger()

CANCELLED_SIGNAL = "cancelled"


class UnknownKind(LookupError):
    """Only a version that knows a job's kind can end it, since it may have a finaliser."""


class Recorder:
    def __init__(self, runtime: "Runtime", kinds: Mapping[str, type[Job]]) -> None:
        self._runtime = runtime
        self._kinds = kinds
        self.unrecorded: dict[tuple[int, int], tuple[Claimed, Result]] = {}
        self._writing = asyncio.Lock()
        self.loop = Loop("job-recorder", self.run_once, interval=60)

    def add(self, job: Claimed, result: Result) -> None:
        self.unrecorded[job.id, job.attempt] = job, result
        self.loop.wake()

    async def flush(self) -> None:
        """For shutdown. What cannot be written now is left to the end of its lease."""
        with suppress(*OUTAGES):
            async with asyncio.timeout(2):
                await self.run_once()

    async def run_once(self) -> None:
        async with self._writing:
            await self._write()

    async def _write(self) -> None:
        plain, endings = [], []
        for job, result in self.unrecorded.values():
            if result.state is JobState.DISCARDED and has_finaliser(self._kinds[job.kind]):
                endings.append((job, result))
            else:
                plain.append(result)
        if plain:
            await table.record(self._runtime.queue_database, plain)
            for result in plain:
                del self.unrecorded[result.id, result.attempt]
            if finished := [str(result.id) for result in plain if result.state in FINISHED]:
                self._runtime.signals.send(FINISHED_SIGNAL, finished)
            if any(result.state not in FINISHED and not result.delay for result in plain):
                self._runtime.signals.send(JOBS_SIGNAL)
        for job, result in endings:
            await self._discard(job, result)
            del self.unrecorded[job.id, job.attempt]

    async def cancel(self, tx: Transaction, job_id: int) -> bool:
        job = await table.lock_unfinished(tx, job_id)
        if job is None:
            return False
        if job.kind not in self._kinds:
            raise UnknownKind(job.kind)
        await self._end(tx, job, results.cancelled(job))
        tx.signal(CANCELLED_SIGNAL, str(job_id))
        return True

    async def _discard(self, job: Claimed, result: Result) -> None:
        try:
            async with self._runtime.transaction() as tx:
                if await table.lock_unfinished(tx, job.id):
                    await self._end(tx, job, result)
        except OUTAGES:
            raise
        except Exception:
            # The job stays running until its lease ends, and the rescuer then tries again.
            log.exception("finaliser failed", job_id=job.id, kind=job.kind)

    async def _end(self, tx: Transaction, job: Claimed, result: Result) -> None:
        if not await table.record(tx, [result]):
            return
        tx.signal(FINISHED_SIGNAL, str(job.id))
        try:
            typed = msgspec.json.decode(job.args, type=self._kinds[job.kind])
        except (msgspec.DecodeError, Retry):
            log.error("no finaliser for unreadable arguments", job_id=job.id, kind=job.kind)
        else:
            await typed.finalise(tx, Ending(result.outcome, result.error or ""))
