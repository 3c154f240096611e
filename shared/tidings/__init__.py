"""Tidings gets what happens in a service to its owner: once, in order and without leaking."""

from tidings.errors import DeclarationError, SetupError
from tidings.events.catalog import Audience
from tidings.events.declarations import Done, Error, Event, Notification
from tidings.events.envelope import Envelope, Fact, Owner, Resource
from tidings.runtime.loops import Loop
from tidings.runtime.runtime import Runtime
from tidings.runtime.service import Service
from tidings.runtime.settings import Settings
from tidings.runtime.transaction import Transaction

__all__ = [
    "Audience",
    "DeclarationError",
    "Done",
    "Envelope",
    "Error",
    "Event",
    "Fact",
    "Loop",
    "Notification",
    "Owner",
    "Resource",
    "Runtime",
    "Service",
    "Settings",
    "SetupError",
    "Transaction",
]
