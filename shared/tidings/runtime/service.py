"""The definition of a service."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from tidings.events.declarations import Event
from tidings.jobs.kinds import Job
from tidings.jobs.periodic import Periodic

if TYPE_CHECKING:
    from tidings.runtime.runtime import Runtime


@dataclass(frozen=True)
class Service:
    name: str
    _: KW_ONLY
    migrations: str
    """The package that holds the service's Alembic revisions."""
    events: Sequence[type[Event]] = ()
    """All that it may emit."""
    jobs: Sequence[type[Job]] = ()
    """The kinds of job that it runs, subscribers included."""
    periodic: Sequence[Periodic] = ()
    queues: Mapping[str, int] = field(default_factory=dict)
    """How many jobs of a queue one replica runs at a time, where that is not 100."""
    unsubscribe: Sequence[str] = ()
    """Names of subscribers that were removed or narrowed. Only this ends a subscription."""
    routes: Sequence[Any] = ()
    """Litestar handlers or routers. They can ask for `runtime` and `caller`."""
    setup: "Callable[[Runtime], None] | None" = None
    """Called before anything connects, to read settings and add parts, jobs and loops."""
