"""The definition of a service."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from tidings.events.declarations import Event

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
    routes: Sequence[Any] = ()
    """Litestar handlers or routers. They can ask for `runtime` and `caller`."""
    setup: "Callable[[Runtime], None] | None" = None
    """Called before anything connects, to read settings and add parts and loops."""
