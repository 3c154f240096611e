"""Source connections and their scans.

The views here are the page's own allowlist: an answer is decoded into them, and any other field
is gone before a template could show it.
"""

import asyncio
from datetime import datetime
from typing import Any, Literal, TypeVar

from litestar import Router, get, post
from msgspec import Struct

from tidings.http import Id, OffsetPage, Page
from tidings_services.console.site.visit import Answer, CurrentVisit, Visit

View = TypeVar("View")

_SERVICE = "knowledge"
_HISTORY = 20


class Scan(Struct):
    id: int
    state: Literal["pending", "running", "completed", "failed"]
    observed: int
    unchanged: int
    added: int
    updated: int
    over_limit: int
    missing: int
    skipped: int
    planned_uploads: int
    error_code: str | None
    error_reason: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    applied_at: datetime | None


class Change(Struct):
    id: int
    source_item_id: int | None
    change_type: Literal["added", "updated", "unavailable"]
    observed_size_bytes: int | None
    created_at: datetime


class ScanWithChanges(Scan):
    changes: OffsetPage[Change]


class Connection(Struct):
    id: int
    name: str
    kind: str
    auto_apply: bool
    disabled: bool
    blocked: bool
    scannable: bool
    scan_every_seconds: int | None
    health: Literal["unknown", "ok", "failing"]
    active_scan_id: int | None
    last_scan: Scan | None


async def _call(visit: Visit, method: str, path: str, view: type[View], **query: Any) -> View:
    path = f"/api/v1/source-connections{path}"
    return await visit.api.call(_SERVICE, method, path, view, **query)


@get("/")
async def list_sources(visit: CurrentVisit) -> Answer:
    if _SERVICE not in visit.api.urls:
        return visit.page("sources.html", found=None)
    found = await _call(visit, "GET", "", Page[Connection], before=visit.query.get("before"))
    if len(found.items) == 1 and "before" not in visit.query:
        return await _source_page(visit, found.items[0].id, None, alone=True)
    return visit.page("sources.html", found=found)


@get("/{source_id:int}")
async def show_source(visit: CurrentVisit, source_id: Id) -> Answer:
    return await _source_page(visit, source_id, None)


@get("/{source_id:int}/scans/{scan_id:int}")
async def show_scan(visit: CurrentVisit, source_id: Id, scan_id: Id) -> Answer:
    return await _source_page(visit, source_id, scan_id)


async def _source_page(
    visit: Visit, source_id: int, scan_id: int | None, *, alone: bool = False
) -> Answer:
    """With the chosen scan, or else the newest."""
    source, history = await asyncio.gather(
        _call(visit, "GET", f"/{source_id}", Connection),
        _call(visit, "GET", f"/{source_id}/scans", OffsetPage[Scan], limit=_HISTORY),
    )
    scans, scan = history.items[:_HISTORY], None
    if scan_id is None and scans:
        scan_id = scans[0].id
    if scan_id is not None:
        path, offset = f"/{source_id}/scans/{scan_id}", visit.query.get("offset")
        scan = await _call(visit, "GET", path, ScanWithChanges, limit=25, offset=offset)
    newest = next((each.id for each in scans if each.state == "completed"), None)
    return visit.page(
        "source.html", source=source, scans=scans, scan=scan, newest=newest, alone=alone
    )


@post("/{source_id:int}/scan")
async def start_scan(visit: CurrentVisit, source_id: Id) -> Answer:
    call = _call(visit, "POST", f"/{source_id}/scan", Scan)
    return await visit.act(call, "The scan has started.", f"/sources/{source_id}")


@post("/{source_id:int}/scans/{scan_id:int}/apply")
async def apply_scan(visit: CurrentVisit, source_id: Id, scan_id: Id) -> Answer:
    call = _call(visit, "POST", f"/{source_id}/scans/{scan_id}/apply", Scan)
    return await visit.act(call, f"Applied scan {scan_id}.")


router = Router(
    "/sources", route_handlers=[list_sources, show_source, show_scan, start_scan, apply_scan]
)
