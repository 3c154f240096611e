"""What a service's routes need: who is calling, who may, errors, and paged lists."""

from tidings.auth.caller import Caller, Role
from tidings.http.access import PUBLIC, CurrentCaller, CurrentRuntime, needs
from tidings.http.problems import Problem, problems
from tidings.http.views import (
    NEWEST,
    Before,
    Id,
    Limit,
    Offset,
    OffsetPage,
    Page,
    offset_page_of,
    page_of,
    view_of,
)

__all__ = [
    "NEWEST",
    "PUBLIC",
    "Before",
    "Caller",
    "CurrentCaller",
    "CurrentRuntime",
    "Id",
    "Limit",
    "Offset",
    "OffsetPage",
    "Page",
    "Problem",
    "Role",
    "needs",
    "offset_page_of",
    "page_of",
    "problems",
    "view_of",
]
