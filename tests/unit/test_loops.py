import asyncio

from structlog.testing import capture_logs

from tests.harness.waiting import eventually
from tidings.runtime.loops import Loop, running


async def test_a_failing_loop_says_so_and_carries_on():
    passes = []

    async def run_once():
        passes.append(1)
        if len(passes) < 3:
            raise ValueError("broken")

    loop = Loop("flaky", run_once, interval=60)
    with capture_logs() as logs:
        async with running([loop], grace=1):
            await eventually(lambda: len(passes) == 3)
    assert [entry["event"] for entry in logs] == ["loop failed", "loop recovered"]


async def test_a_wake_up_during_a_pass_is_not_lost():
    passes = []

    async def run_once():
        passes.append(1)
        if len(passes) == 1:
            loop.wake()

    loop = Loop("woken", run_once, interval=600)
    async with running([loop], grace=1):
        await eventually(lambda: len(passes) == 2)


async def test_shutdown_lets_a_pass_finish_and_cancels_one_that_does_not():
    ends = []

    async def work(seconds):
        ends.append("started")
        await asyncio.sleep(seconds)
        ends.append(seconds)

    loops = [Loop(str(s), lambda s=s: work(s), interval=600) for s in (0.05, 600)]
    async with running(loops, grace=1):
        await eventually(lambda: len(ends) >= 2)
    assert ends == ["started", "started", 0.05]
