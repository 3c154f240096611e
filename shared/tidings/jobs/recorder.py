"""The recorder: writes the results of attempts, in batches."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import prometheus_client

from tidings.database.pool import OUTAGES, Database
from tidings.database.signals import Signals
from tidings.jobs import table
from tidings.jobs.kinds import Job, has_finaliser, has_slots, policy_of
from tidings.jobs.outcomes import FINISHED, Ending, JobState
from tidings.jobs.table import JOBS_SIGNAL, Claimed, Result
from tidings.jobs.waiters import FINISHED_SIGNAL
from tidings.runtime.loops import Loop

_ATTEMPTS = prometheus_client.Counter("tidings_job_attempts", "Attempts", ["kind", "outcome"])


class Recorder:
    def __init__(
        self, database: Database, signals: Signals, kinds: Mapping[str, type[Job]]
    ) -> None:
        self._database = database
        self._signals = signals
        self._kinds = kinds
        self.unrecorded: dict[tuple[int, int], tuple[Claimed, Result]] = {}
        self._writing = asyncio.Lock()
        self.loop = Loop("job-recorder", self.run_once, interval=60)

    def add(self, job: Claimed, result: Result) -> None:
        kind = self._kinds[job.kind]
        if job.ending:  # Its finaliser has not committed, and is tried until it does.
            delay = min(policy_of(kind).backoff.delay(job.failures + 1), 60)
            result = result._replace(state=JobState.RETRYABLE, delay=delay)
        elif result.state is JobState.DISCARDED and has_finaliser(kind):
            # The finaliser is the user's code, so it runs as a claim of its own, and not here.
            ending = msgspec.json.encode(Ending(result.outcome, result.error or "")).decode()
            result = result._replace(state=JobState.PENDING, delay=0, ending=ending)
        self.unrecorded[job.id, job.attempt] = job, result
        self.loop.wake()

    async def flush(self) -> None:
        """For shutdown. What cannot be written now is left to the end of its lease."""
        with suppress(*OUTAGES):
            async with asyncio.timeout(2):
                await self.run_once()

    async def run_once(self) -> None:
        async with self._writing:
            results = [result for _, result in self.unrecorded.values()]
            frees_slots = any(has_slots(self._kinds[j.kind]) for j, _ in self.unrecorded.values())
            if not results:
                return
            await table.record(self._database, results)
            ended = Counter((self.unrecorded.pop(r[:2])[0].kind, r.outcome) for r in results)
        for labels, count in ended.items():
            _ATTEMPTS.labels(*labels).inc(count)
        if finished := [str(result.id) for result in results if result.state in FINISHED]:
            self._signals.send(FINISHED_SIGNAL, finished)
        if any(result.state not in FINISHED and not result.delay for result in results):
            self._signals.send(JOBS_SIGNAL)
        elif frees_slots:
            self._signals.send_to_any(JOBS_SIGNAL)
