"""The definition of a service."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from tidings.errors import DeclarationError
from tidings.events.declarations import Declaration, Event
from tidings.events.source import Source
from tidings.jobs.kinds import Job
from tidings.jobs.periodic import Periodic
from tidings.subscribers.subscriber import subscriptions_of

if TYPE_CHECKING:
    from tidings.runtime.runtime import Runtime


@dataclass(frozen=True)
class Service:
    name: str
    _: KW_ONLY
    migrations: str | None = None
    """The package of its Alembic revisions. Without one, only the library's tables are migrated."""
    events: Sequence[type[Event] | Declaration] = ()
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
    loaded_as: str = ""
    """What the command line calls it, if not by its name."""

    def __post_init__(self) -> None:
        for name in ("events", "jobs", "periodic", "unsubscribe", "routes"):
            value = getattr(self, name)
            if isinstance(value, str) or not isinstance(value, Collection):
                raise DeclarationError(f"{self.name}: `{name}` takes a list: {name}=[...]")

    def source(self, locale: str, kinds: Iterable[type[Job]] = ()) -> Source:
        return Source(
            self.name,
            self.events,
            locale=locale,
            subscriptions=subscriptions_of(kinds),
            unsubscribe=self.unsubscribe,
        )
