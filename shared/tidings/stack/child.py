"""One child process: started, waited for and stopped."""

import asyncio
import ctypes
import os
import pwd
import signal
import subprocess
import sys
import textwrap
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from tidings.errors import SetupError
from tidings.stack.log import Log

_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


class Child:
    """Built on `Popen`, so that spawning cannot be cancelled half-way and any loop can stop it."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        *,
        log: Log,
        env: Mapping[str, str],
        cwd: str | None = None,
        user: pwd.struct_passwd | None = None,
        pass_fds: Sequence[int] = (),
        orphan_signal: signal.Signals = signal.SIGKILL,
    ) -> None:
        self._name = name
        self._log = log
        with log.begin_run() as output:
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=env,
                    cwd=cwd,
                    user=user.pw_uid if user else None,
                    group=user.pw_gid if user else None,
                    extra_groups=[] if user else None,
                    pass_fds=pass_fds,
                    # Ctrl-C must reach only the parent, which stops its children in order.
                    start_new_session=True,
                    preexec_fn=_die_with_parent(orphan_signal),
                )
            except OSError as error:
                account = f" as user {user.pw_name}" if user else ""
                raise SetupError(f"Cannot run {command[0]}{account}: {error.strerror}.") from error

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    async def wait(self) -> str:
        """Wait for the end, and say how it came."""
        while (status := self._process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"

    async def finish(self) -> None:
        """Run a one-off command to its end, which must be a success."""
        try:
            ending = await self.wait()
        finally:
            await self.stop(signal.SIGKILL)
        if self._process.returncode != 0:
            raise self._failure(ending)

    async def until_ready(self, probe: Callable[[], Awaitable[bool]], timeout: float) -> None:
        """Return once `probe` holds. On any other outcome the child is gone."""
        try:
            async with asyncio.timeout(timeout):
                while not await probe():
                    if not self.running:
                        raise self._failure(await self.wait())
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            failure = self._failure(f"was not ready after {timeout:g} s")
            await self.stop(signal.SIGQUIT, grace=6)
            raise failure from None

    async def stop(self, how: signal.Signals = signal.SIGTERM, grace: float = 20) -> None:
        try:
            self._signal(how)
            self._signal(signal.SIGCONT)  # a frozen process handles no other signal
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), grace)
        finally:
            self._signal(signal.SIGKILL)
            self._process.wait()

    def _signal(self, number: signal.Signals) -> None:
        # Once the child has been reaped, its id may be somebody else's.
        if self.running:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses for a zombie
                os.killpg(self.pid, number)

    def _failure(self, what: str) -> SetupError:
        tail = textwrap.indent(self._log.tail() or "(nothing)", "  ")
        return SetupError(f"{self._name} {what}. The end of {self._log.path}:\n{tail}")


def _die_with_parent(number: signal.Signals) -> Callable[[], None] | None:
    if sys.platform != "linux":
        return None
    # Looked up before the fork: afterwards the loader's lock may be held by a lost thread.
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def arm() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
        if os.getppid() != parent:
            os._exit(1)

    return arm
