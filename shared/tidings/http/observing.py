"""Logs and counts requests by route. The query string, which may hold a ticket, stays out."""

import time
from http import HTTPMethod

import structlog
from litestar.types import ASGIApp, Message, Receive, Scope, Send
from prometheus_client import Histogram

log = structlog.get_logger()

_DURATION = Histogram(
    "tidings_http_response_seconds",
    "Time until a response starts",
    ["method", "route", "status"],
    buckets=[0.005, 0.025, 0.1, 0.5, 2.5, 10],
)
_QUIET = {"/healthz", "/readyz", "/metrics"}


def observe(app: ASGIApp) -> ASGIApp:
    async def observed(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def send_observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                _record(scope, message["status"], time.perf_counter() - started)
            await send(message)

        await app(scope, receive, send_observed)

    return observed


def _record(scope: Scope, status: int, seconds: float) -> None:
    route, method = scope.get("path_template") or "unknown", scope.get("method")
    if method not in HTTPMethod.__members__:
        method = "other"
    _DURATION.labels(method, route, status).observe(seconds)
    if route not in _QUIET:
        log.info("request", method=method, route=route, status=status, ms=round(seconds * 1000, 1))
