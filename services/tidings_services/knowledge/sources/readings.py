"""Where a source is, and what reading it gives."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    FOLDER = "folder"
    SNAPSHOT = "snapshot"


class Location(NamedTuple):
    kind: Kind
    path: str
    """Absolute, or from the scan root."""
    manifest: str
    ledger: str


class Observed(NamedTuple):
    external_id: str
    """A manifest's `id`, or a file's path in its folder."""
    title: str
    revision: str
    """A manifest's `revision`, or the SHA-256 of a folder's file."""
    path: str
    """From the connection's path."""
    size_bytes: int | None
    over_limit: bool
    stamp: str = ""
    """Of a folder's file: changes whenever its content may have."""


class Reading(NamedTuple):
    observed: list[Observed]
    skipped: list[str]
    """A folder's entries that cannot be trusted or read. Whatever lies under one is unknown."""
    snapshot_hash: str
    """Equal for two readings of an unchanged source."""


class ErrorCode(StrEnum):
    SOURCE_UNAVAILABLE = "source_unavailable"
    SOURCE_OUTSIDE_ROOT = "source_outside_root"
    SOURCE_TOO_LARGE = "source_too_large"
    SNAPSHOT_INVALID = "snapshot_invalid"
    SCAN_CANCELLED = "scan_cancelled"
    SCAN_ABANDONED = "scan_abandoned"


class SourceError(Exception):
    """The reason is shown to the owner, so it holds no path, URL, id or other content."""

    def __init__(self, code: ErrorCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code
