"""Query parameters that the operations routes share."""

from datetime import datetime
from typing import Annotated

from litestar.params import QueryParameter

from tidings.http import Problem

Name = Annotated[
    str | None,
    QueryParameter(pattern=r"^[a-z0-9_.*-]+$", max_length=200, description="`*` is any text."),
]
Word = Annotated[str | None, QueryParameter(max_length=256)]
Since = Annotated[datetime | None, QueryParameter(description="RFC 3339, with a zone.")]


def like(pattern: str | None) -> str:
    return (pattern or "*").replace("_", r"\_").replace("*", "%")


def zoned(since: datetime | None) -> datetime | None:
    if since and (since.utcoffset() is None or not 1 < since.year < 9999):
        raise Problem(400, "invalid_request", "`since` needs a zone, as in 2026-01-31T09:00:00Z.")
    return since
