"""Which process listens where."""

import errno
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from tidings.errors import SetupError

HOST = "127.0.0.1"
CONSOLE = "console"
_BUILT_IN = ("events", "market", "ai", "knowledge", CONSOLE)
_NATS_OFFSET = 8
_POSTGRES_OFFSET = 9


@dataclass(frozen=True)
class Ports:
    services: dict[str, int]
    nats: int
    postgres: int


def assign_ports(first: int, services: Iterable[str]) -> Ports:
    names = set(services)
    others = sorted(names.difference(_BUILT_IN))
    room = _NATS_OFFSET - len(_BUILT_IN)
    if len(others) > room:
        raise SetupError(
            f"The local stack has ports for {room} services of your own, and was given "
            f"{len(others)}: {', '.join(others)}. Leave some out, or run them with `tidings serve`."
        )
    slots = enumerate([*_BUILT_IN, *others], start=first)
    return Ports(
        services={name: port for port, name in slots if name in names},
        nats=first + _NATS_OFFSET,
        postgres=first + _POSTGRES_OFFSET,
    )


def require_free(port: int, wanted_by: str) -> None:
    with socket.socket() as probe:
        # As the servers do: connections left in TIME_WAIT by the last run are no obstacle.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            cause = "is already in use" if taken else f"cannot be used ({error.strerror})"
            raise SetupError(
                f"Port {port}, needed for {wanted_by}, {cause}. "
                "Free it, or choose another range of ten with --port."
            ) from error
