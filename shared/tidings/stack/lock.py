"""One stack at a time in a data directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tidings.errors import SetupError


@contextmanager
def lock_directory(data_dir: Path) -> Iterator[None]:
    """Make the directory and hold it. The kernel frees the lock however this process ends."""
    try:
        if not data_dir.exists():
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            (data_dir / ".gitignore").write_text("*\n")  # it will hold secrets
        file = (data_dir / "up.lock").open("a+")
    except OSError as error:
        raise SetupError(
            f"Cannot use {data_dir} as the data directory: {error.strerror}. "
            "Choose another with --data-dir."
        ) from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise SetupError(
                f"The data directory {data_dir} is in use by another `tidings up` (process "
                f"{file.read().strip()}). Stop that one, or choose another --data-dir."
            ) from None
        file.truncate(0)
        print(os.getpid(), file=file, flush=True)
        yield
