"""`tidings up` from start to signal."""

import asyncio
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tidings.errors import SetupError
from tidings.stack.demo import run_demo
from tidings.stack.lock import lock_directory
from tidings.stack.ports import CONSOLE, HOST, assign_ports
from tidings.stack.samples import sample_settings
from tidings.stack.secrets import ensure_secrets
from tidings.stack.sign_in import sign_in_link
from tidings.stack.stack import Stack


async def run_stack(
    data_dir: Path, first_port: int, targets: Mapping[str, str], *, demo: bool
) -> None:
    """`targets` has what to give `tidings serve`, by service."""
    ports = assign_ports(first_port, targets)
    interrupted = _catch_signals()
    with lock_directory(data_dir):
        defaults = sample_settings(data_dir) if demo else {}
        stack = Stack(data_dir, ports, ensure_secrets(data_dir), defaults, targets)
        try:
            async with asyncio.TaskGroup() as group:
                running = group.create_task(_run(stack, demo=demo))
                await interrupted.wait()
                _say("Stopping.")
                running.cancel()
        except ExceptionGroup as failures:
            # Not `except*`, which in Debian 12's Python wraps whatever it raises in a new group.
            expected, unexpected = failures.split(SetupError)
            if unexpected or not expected:
                raise
            raise _first(expected) from None
        finally:
            await stack.stop()


async def _run(stack: Stack, *, demo: bool) -> None:
    _say(f"Starting Tidings in {stack.data_dir}")
    state = await stack.start()
    addresses = {name: service.url for name, service in state.services.items()}
    addresses["NATS"] = f"{HOST}:{stack.nats.port}"
    addresses["PostgreSQL"] = f"{HOST}:{stack.postgres.port}"
    addresses["logs"] = str(stack.data_dir / "logs")
    _say("\n".join(f"  {name:<11} {address}" for name, address in addresses.items()))
    async with asyncio.TaskGroup() as group:
        group.create_task(stack.supervise(state, _say))
        if demo:
            await run_demo(state, stack.secrets.signing_key.private_pem, _say)
        if console := state.services.get(CONSOLE):
            link = sign_in_link(stack.data_dir, console.url, stack.secrets.signing_key)
            _say(f"Open the console with this link, which works once:\n  {link}")
        _say("Tidings is ready. Ctrl-C stops it.")


def _catch_signals() -> asyncio.Event:
    """Signals only set a flag, so a second Ctrl-C cannot cut the clean-up short."""
    interrupted = asyncio.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
    return interrupted


def _first(failure: BaseException) -> BaseException:
    return _first(failure.exceptions[0]) if isinstance(failure, BaseExceptionGroup) else failure


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal or pipe may be gone, with children still to stop
        print(text, flush=True)
