"""Kinds of job, as typed classes with a stable name."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

import msgspec

from tidings.errors import DeclarationError
from tidings.events.catalog import EVENT_NAME
from tidings.jobs.outcomes import Ending

if TYPE_CHECKING:
    from tidings.jobs.attempt import Attempt
    from tidings.runtime.transaction import Transaction


@dataclass(frozen=True)
class Backoff:
    """Waits `first` seconds, then `factor` times as long each time, up to `longest`."""

    first: float = 2
    factor: float = 3
    longest: float = 3600

    def delay(self, failures: int) -> float:
        """Within a fifth either way, so that jobs that failed together come back apart."""
        wait = min(self.first * float(self.factor) ** min(failures - 1, 64), self.longest)
        return wait * random.uniform(0.8, 1.2)


@dataclass(frozen=True)
class Policy:
    name: str
    queue: str = "default"
    attempts: int = 10
    timeout: float = 60
    backoff: Backoff = Backoff()
    events: tuple[str, ...] = ()
    """A subscriber's event names and globs."""


class _JobMeta(msgspec.StructMeta):
    def __new__(
        cls, class_name: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **policy: Any
    ) -> "_JobMeta":
        kind: Any = super().__new__(cls, class_name, bases, namespace, kw_only=True, frozen=True)
        # A class without keywords is a base for others, and inherits no policy.
        kind.__policy__ = _policy(class_name, policy) if policy else None
        return kind  # type: ignore[no-any-return]


@dataclass_transform(kw_only_default=True)
class _Declarable(msgspec.Struct, metaclass=_JobMeta):
    __policy__: ClassVar[Policy | None]


class Job(_Declarable):
    """Subclass it with `name=...`, fields for its arguments, and `run`.

    Other class keywords: `queue`, `attempts` (failures until it is discarded), `timeout`
    (seconds per attempt) and `backoff`.
    """

    async def run(self, attempt: "Attempt") -> None:
        """Returns to succeed. Raises `Snooze`, `Discard`, or anything else to be retried."""
        raise NotImplementedError

    async def finalise(self, tx: "Transaction", ending: Ending) -> None:
        """Commits together with every discard or cancel, whatever caused it."""

    def slots(self) -> Mapping[str, int]:
        """Names, each with a limit: at most that many of the queue's jobs run with it at a time."""
        return {}


def policy_of(kind: type[object]) -> Policy:
    policy: Policy | None = getattr(kind, "__policy__", None)
    if policy is None:
        raise DeclarationError(f"{kind.__name__} is not a job: subclass Job with name=...")
    return policy


def has_finaliser(kind: type[Job]) -> bool:
    return kind.finalise is not Job.finalise


def has_slots(kind: type[Job]) -> bool:
    return kind.slots is not Job.slots


def _policy(class_name: str, keywords: dict[str, Any]) -> Policy:
    events = keywords.get("events", ())
    keywords["events"] = (events,) if isinstance(events, str) else tuple(events)
    try:
        policy = Policy(**keywords)
    except TypeError as error:
        raise DeclarationError(f"{class_name}: {error}") from None
    if not re.match(EVENT_NAME, policy.name):
        raise DeclarationError(
            f"{policy.name!r} is not a job name: use dotted words of a-z, 0-9, _ and -"
        )
    if policy.attempts < 1 or policy.timeout <= 0:
        raise DeclarationError(f"{policy.name}: attempts and timeout must be above zero")
    return policy
