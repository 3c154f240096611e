"""What ends a reading early."""

import threading
from typing import NamedTuple

from tidings_services.knowledge.sources.readings import ErrorCode, SourceError


class Bounds(NamedTuple):
    max_items: int
    max_file_bytes: int
    stop: threading.Event

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise SourceError(ErrorCode.SCAN_CANCELLED, "The scan was stopped.")

    def check_count(self, count: int, things: str) -> None:
        if count > self.max_items:
            raise SourceError(
                ErrorCode.SOURCE_TOO_LARGE,
                f"The source has more than {self.max_items} {things} (TIDINGS_SCAN_MAX_ITEMS).",
            )
