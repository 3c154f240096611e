"""What every service with a stream has: a hub, tickets and the browser module."""

from importlib.resources import files

import msgspec
from litestar import Response, Router, get, post

from tidings.auth.tickets import Tickets, TicketSettings
from tidings.http.access import PUBLIC, CurrentCaller, CurrentRuntime
from tidings.runtime.runtime import Runtime
from tidings.streams.history import History
from tidings.streams.hub import Hub, StreamSettings

STREAM_SIGNAL = "stream"
"""Send it after a commit, with the keys of the streams that have grown."""

_MODULE = files("tidings.streams") / "static" / "tidings.js"


def set_up_streams(runtime: Runtime, history: History) -> None:
    runtime.provide(Tickets(runtime.configure(TicketSettings)))
    hub = runtime.provide(Hub(history, runtime.configure(StreamSettings)))
    runtime.loops += hub.loops
    runtime.signals.listen(STREAM_SIGNAL, hub.hint)
    runtime.on_stopping(hub.close)


class IssuedTicket(msgspec.Struct):
    ticket: str


@post("/api/v1/stream-tickets", summary="Get a short-lived ticket for `?ticket=` on a stream")
async def issue_ticket(runtime: CurrentRuntime, caller: CurrentCaller) -> Response[IssuedTicket]:
    ticket = IssuedTicket(runtime.get(Tickets).issue(caller))
    return Response(ticket, headers={"cache-control": "no-store"})


@get(
    "/tidings.js",
    summary="The browser module",
    opt=PUBLIC,
    media_type="text/javascript",
    sync_to_thread=False,
)
def browser_module() -> str:
    return _MODULE.read_text(encoding="utf-8")


router = Router("/", route_handlers=[issue_ticket, browser_module], tags=["streams"])
