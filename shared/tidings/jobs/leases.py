"""The renewer keeps this process's leases. The rescuer takes up jobs whose lease has ended."""

from collections.abc import Mapping, Sequence

import structlog

from tidings.database.pool import Database
from tidings.jobs import results, table
from tidings.jobs.kinds import Job, policy_of
from tidings.jobs.recorder import Recorder
from tidings.jobs.table import Claimed
from tidings.jobs.worker import Worker
from tidings.runtime.loops import Loop

log = structlog.get_logger()

_RESCUES_AT_ONCE = 500


class Leases:
    def __init__(
        self,
        database: Database,
        kinds: Mapping[str, type[Job]],
        workers: Sequence[Worker],
        recorder: Recorder,
        lease: float,
    ) -> None:
        self._database = database
        self._kinds = kinds
        self._workers = workers
        self._recorder = recorder
        self._lease = lease
        self.renewer = Loop("job-renewer", self.renew_once, interval=lease / 5)
        self.rescuer = Loop("job-rescuer", self.rescue_once, interval=lease / 15)

    async def renew_once(self) -> None:
        """Also stops the handlers whose job has been cancelled or taken over."""
        running = [attempt for worker in self._workers for attempt in worker.running]
        if held := self._held():
            ours = await table.renew(self._database, held, self._lease)
            for attempt in running:
                claimed = attempt.claimed
                stale = (claimed.id, claimed.attempt) not in ours and not attempt.completing
                if stale and attempt.task:
                    attempt.task.cancel()

    async def rescue_once(self) -> bool:
        # After a database outage our own leases have ended too, but those jobs are not lost.
        alive = [job.id for job in self._held()]
        expired = await table.take_expired(
            self._database, self._kinds, alive, _RESCUES_AT_ONCE, self._lease
        )
        for job in expired:
            result = results.lost(job, policy_of(self._kinds[job.kind]))
            log.warning("job lost its worker", job_id=job.id, kind=job.kind, state=result.state)
            self._recorder.add(job, result)
        return len(expired) == _RESCUES_AT_ONCE

    def _held(self) -> list[Claimed]:
        running = [attempt.claimed for worker in self._workers for attempt in worker.running]
        return running + [job for job, _ in self._recorder.unrecorded.values()]
