"""uvicorn's HTTP protocol, with what long-lived streams need of it."""

import asyncio
from collections.abc import Callable
from typing import Any

import structlog
from litestar.types import Scope
from prometheus_client import Counter
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = structlog.get_logger()

_WRITE_NOW = "tidings.write_now"
_DROPPED = Counter("tidings_clients_dropped", "Clients dropped because they stopped reading")


def write_now_of(scope: Scope) -> Callable[[bytes], bool] | None:
    """Adds to a response that has begun, unless that would have to wait, and says whether it did.

    It saves waking the response's task and passing every middleware, which is half of what a
    frame costs.
    """
    write_now: Any = (scope.get("extensions") or {}).get(_WRITE_NOW)
    return write_now  # type: ignore[no-any-return]


def protocol_for(stalled_seconds: float) -> type[HttpToolsProtocol]:
    """uvicorn would wait for ever on a client that has stopped reading, even to close it."""

    class Protocol(HttpToolsProtocol):
        _drop: asyncio.TimerHandle | None = None

        def on_message_begin(self) -> None:
            super().on_message_begin()
            extension: Any = self._write_now
            self.scope.setdefault("extensions", {})[_WRITE_NOW] = extension

        def pause_writing(self) -> None:
            super().pause_writing()
            self._drop = self.loop.call_later(stalled_seconds, self._drop_client)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._keep_client()

        def connection_lost(self, exc: Any) -> None:
            super().connection_lost(exc)
            self._keep_client()

        def shutdown(self) -> None:
            super().shutdown()
            if self._drop:
                self.transport.abort()

        def _write_now(self, chunk: bytes) -> bool:
            if self._drop or not self.cycle.chunked_encoding or self.transport.is_closing():
                return False
            self.transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            return True

        def _keep_client(self) -> None:
            if self._drop:
                self._drop.cancel()
                self._drop = None

        def _drop_client(self) -> None:
            _DROPPED.inc()
            log.info("dropped a client that stopped reading")
            self.transport.abort()

    return Protocol
