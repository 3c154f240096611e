"""`tidings.testing`: each assertion can fail."""

import pytest

from tests.harness import jobs
from tests.harness.jobs import Scripted, enqueue, notes
from tests.harness.shop import ALICE, ExportDone, OrderChanged, emit
from tidings import Owner


async def test_jobs_run_only_when_asked_and_until_none_is_due(start_service):
    shop = await start_service(jobs.service)
    job = Scripted(script=["snooze", "ok"])
    await enqueue(shop.runtime, job)
    await enqueue(shop.runtime, Scripted(script=["discard"]), delay=3600)
    await shop.assert_enqueued(job)
    await shop.run_jobs()
    await shop.assert_emitted(ExportDone, owner=ALICE, rows=2)
    with pytest.raises(AssertionError, match="is not waiting"):
        await shop.assert_enqueued(job)
    with pytest.raises(AssertionError, match=r"shop\.scripted: hopeless"):
        await shop.run_jobs(scheduled=True)
    assert await notes(shop.runtime.database) == ["done 2", "ended discarded"]

    for wrong in ({"rows": 3}, {"owner": Owner("acme", "bob")}, {"times": 2}):
        with pytest.raises(AssertionError, match="of ExportDone match"):
            await shop.assert_emitted(ExportDone, **wrong)
    with pytest.raises(AssertionError, match="no subscriber"):
        await shop.deliver(OrderChanged(), owner=ALICE)
    await emit(shop.runtime, OrderChanged(note="password=hunter2hunter2"))
    with pytest.raises(AssertionError, match="`note` looks like a credential"):
        await shop.emitted()
