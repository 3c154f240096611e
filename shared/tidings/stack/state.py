"""`stack.json`: where a running stack's processes are, and how to reach them."""

from pathlib import Path

import msgspec

from tidings.errors import SetupError
from tidings.stack.files import write_private

FILE_NAME = "stack.json"


class NatsState(msgspec.Struct):
    url: str
    pid: int
    store_dir: str
    monitor_url: str


class PostgresState(msgspec.Struct):
    pid: int


class ServiceState(msgspec.Struct):
    url: str
    pid: int
    database_url: str | None
    nats_url: str | None


class StackState(msgspec.Struct):
    nats: NatsState
    postgres: PostgresState
    services: dict[str, ServiceState]


def read_state(data_dir: Path) -> StackState:
    path = data_dir / FILE_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=StackState)
    except FileNotFoundError:
        raise SetupError(
            f"No stack is running in {data_dir}. Start one with `tidings up`, or name its "
            "directory with --data-dir."
        ) from None
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from error


def write_state(data_dir: Path, state: StackState) -> None:
    text = msgspec.json.format(msgspec.json.encode(state)).decode()
    write_private(data_dir / FILE_NAME, text + "\n")


def remove_state(data_dir: Path) -> None:
    (data_dir / FILE_NAME).unlink(missing_ok=True)
