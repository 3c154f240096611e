"""Receipts: what a receiver tells a sender once it has committed."""

from enum import StrEnum
from uuid import UUID

import msgspec


class Outcome(StrEnum):
    ACCEPTED = "accepted"
    DUPLICATE = "duplicate"
    REJECTED = "rejected"
    BLOCKED = "blocked"
    EARLY = "early"
    """Its predecessor is not stored yet: send it again after that one."""
    UNKNOWN_CATALOG = "unknown_catalog"
    """Announce the catalog that it names, and send it again."""


class Receipt(msgspec.Struct, omit_defaults=True, gc=False):
    id: UUID
    attempt: int
    outcome: Outcome
    reason: str | None = None


class CatalogReceipt(msgspec.Struct, omit_defaults=True):
    hash: str
    unmatched: list[str] = []
    """Its patterns that match no event that the store knows."""


class Receipts(msgspec.Struct, omit_defaults=True):
    """The body of one message on a receipts subject."""

    events: list[Receipt] = []
    catalogs: list[CatalogReceipt] = []


def message_id(event_id: UUID, attempt: int, receiver: str) -> str:
    """New for each attempt, or the broker would drop a resend inside its duplicate window."""
    return f"{event_id}:{attempt}:{receiver}"


def read_message_id(text: str) -> tuple[UUID, int] | None:
    """The event and attempt that a message carries, if a relay sent it."""
    try:
        event_id, attempt, _ = text.split(":")
        return msgspec.convert(event_id, UUID), int(attempt[:9])
    except (ValueError, msgspec.ValidationError):
        return None
