import asyncio
import inspect
import time

PATIENCE = 45


async def eventually(check, timeout=PATIENCE):
    """Calls `check` until its result is true, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        result = check()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"never came true: {inspect.getsource(check).strip()}"
        await asyncio.sleep(0.02)
