"""The front page: the pipeline, its alerts, and its last hour."""

import asyncio

from litestar import get

from tidings.broker.subjects import STORE
from tidings.ops.client import OPS
from tidings.ops.views import Items, Overview, Sample
from tidings_services.console.operations.charts import chart_of
from tidings_services.console.operations.flows import Flow
from tidings_services.console.site.visit import Answer, CurrentVisit, go_to


@get("/")
async def show_overview(visit: CurrentVisit) -> Answer:
    if not visit.is_operator:
        return go_to("/notifications")
    (overviews, failures), (histories, _) = await asyncio.gather(
        visit.api.ask_all(f"{OPS}/overview", Overview),
        visit.api.ask_all(f"{OPS}/history", Items[Sample]),
    )
    flows = {
        name: Flow.of(now, histories[name].items if name in histories else [])
        for name, now in overviews.items()
    }
    return visit.page(
        "overview.html",
        flows=flows,
        failures=failures,
        sources=[name for name in visit.api.urls if name != STORE],
        store=flows.get(STORE),
        cut_off=[name for name, now in overviews.items() if now.broker != "connected"],
        backlog=chart_of({name: flow.backlog() for name, flow in flows.items()}),
        throughput=chart_of({name: flow.throughput() for name, flow in flows.items()}),
    )
