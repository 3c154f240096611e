"""A child's log file."""

import os
import shutil
from pathlib import Path
from typing import BinaryIO

MAX_BYTES = 10 * 1024 * 1024
_TAIL_BYTES = 8192
_TAIL_LINES = 20


class Log:
    """Children append to the file directly, so none can block on a pipe that nobody reads."""

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self.path = path
        self._max_bytes = max_bytes
        self._run_start = 0

    def begin_run(self) -> BinaryIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._run_start = os.fstat(descriptor).st_size
        return os.fdopen(descriptor, "ab")

    def tail(self) -> str:
        """The last lines of the latest run. Those of earlier runs would name the wrong cause."""
        try:
            with self.path.open("rb") as file:
                file.seek(max(self._run_start, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                lines = file.read().decode(errors="replace").splitlines()
        except FileNotFoundError:
            return ""
        return "\n".join(lines[-_TAIL_LINES:])

    def rotate_if_full(self) -> None:
        if self.path.exists() and self.path.stat().st_size > self._max_bytes:
            # The child holds the file open, so it would follow a rename.
            shutil.copy(self.path, self.path.with_name(f"{self.path.name}.1"))
            os.truncate(self.path, 0)
            self._run_start = 0
