"""Opens one item's file, as warily as a scan does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from tidings_services.knowledge.sources.locations import failure, locate, open_source
from tidings_services.knowledge.sources.paths import absolute, below, flaw
from tidings_services.knowledge.sources.readings import ErrorCode, Location, SourceError
from tidings_services.knowledge.sources.tree import Refused


@contextmanager
def open_item(root: str, location: Location, path: str) -> Iterator[BinaryIO]:
    """Leaving raises `SourceError` if the file changed, so trust what was read only after that."""
    place = locate(root, location)
    if flaw(path) or not (inside := below(place.folder, absolute(place.folder, path))):
        raise SourceError(
            ErrorCode.SOURCE_OUTSIDE_ROOT, "The item's file is not inside the connection's path."
        )
    with open_source(location.kind, place) as tree:
        try:
            with tree.open(inside) as (file, _):
                yield file
        except Refused as refused:
            raise failure(location.kind, "item's file", refused.fault) from None
