"""Restarting a process that dies."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from tidings.errors import SetupError

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 10.0
_STEADY_SECONDS = 10.0


class Restartable(Protocol):
    @property
    def pid(self) -> int: ...

    async def start(self) -> None: ...

    async def wait(self) -> str: ...


async def keep_running(
    name: str,
    process: Restartable,
    *,
    on_restart: Callable[[], None],
    say: Callable[[str], None],
) -> NoReturn:
    """Watch a started process until cancelled. One that keeps dying is restarted less often."""
    delay = _FIRST_DELAY
    while True:
        since = time.monotonic()
        say(f"{name} {await process.wait()}; restarting it.")
        if time.monotonic() - since > _STEADY_SECONDS:
            delay = _FIRST_DELAY
        while True:
            await asyncio.sleep(delay)
            delay = min(delay * 2, _LONGEST_DELAY)
            try:
                await process.start()
                on_restart()
            except (SetupError, OSError) as error:
                say(f"{name} did not restart; trying again in {delay:g} s. {error}")
            else:
                break
        say(f"{name} is back, as process {process.pid}.")
