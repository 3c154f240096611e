"""One POST to an endpoint, bounded in time and bytes."""

import asyncio
import errno
import math
import socket
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError

from tidings import Snooze
from tidings.jobs.outcomes import retry_after_seconds
from tidings_services.events.webhooks.guard import AddressRefused, Guard
from tidings_services.events.webhooks.settings import WebhookSettings
from tidings_services.events.webhooks.views import Fault

_OUR_ERRORS = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
_OUR_ERROR_SECONDS = 5
_NO_SUCH_NAME = {socket.EAI_NONAME, socket.EAI_NODATA}
_MOST_BYTES = 32 * 1024


class Reply(NamedTuple):
    status: int | None
    error: Fault | None
    duration_ms: int
    retry_after: float = 0
    in_doubt_for: float = 0
    """If the failure may be of our own DNS or network: the seconds since both were seen to work."""

    @property
    def succeeded(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


class _CappedHandler(ResponseHandler):
    """aiohttp bounds one answer's head, but parses any number of them, even while idle."""

    _bytes_left = _MOST_BYTES

    def set_response_params(self, **params: Any) -> None:
        self._bytes_left = _MOST_BYTES  # A new request.
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        taken = data[: self._bytes_left]
        self._bytes_left -= len(taken)
        super().data_received(taken)
        if len(taken) < len(data) and self.transport:
            self.set_exception(HttpProcessingError())  # A head that was parsed still comes first.
            self.transport.abort()


class _Connector(aiohttp.TCPConnector):
    def __init__(self, guard: Guard) -> None:
        super().__init__(limit=0, resolver=guard, socket_factory=guard.open_socket)
        handler: type[ResponseHandler] = _CappedHandler
        self._factory = partial(handler, loop=self._loop)


class Sender:
    def __init__(self, settings: WebhookSettings) -> None:
        self.guard = Guard(settings.allowed_networks())
        self._seconds = settings.webhook_timeout_seconds
        self._worked_at = -math.inf
        self._session = aiohttp.ClientSession(
            connector=_Connector(self.guard),
            # Ends first, which tells a server that was never reached from one that hangs.
            timeout=aiohttp.ClientTimeout(connect=self._seconds * 2 / 3),
            headers={"content-type": "application/json", "user-agent": "Tidings"},
            cookie_jar=aiohttp.DummyCookieJar(),  # Two owners may use the same host.
            trust_env=False,
            auto_decompress=False,
        )

    async def post(self, url: str, headers: Mapping[str, str], body: str) -> Reply:
        """The answer's body is not waited for."""
        started = time.monotonic()
        status, error, retry_after, in_doubt_for = None, None, 0.0, 0.0
        try:
            async with (
                asyncio.timeout(self._seconds),
                self._session.post(
                    url, data=body.encode(), headers=headers, allow_redirects=False
                ) as response,
            ):
                status = response.status
                # Not now: a numeric host, or a connection that is kept open, needs no DNS.
                self._worked_at = self.guard.resolved_at
                retry_after = retry_after_seconds(response.headers.get("retry-after", ""))
        except (aiohttp.ClientError, OSError) as failure:
            if isinstance(failure, OSError) and failure.errno in _OUR_ERRORS:
                raise Snooze(_OUR_ERROR_SECONDS, "This host has no socket to spare.") from None
            error = _fault(failure)
            if _may_be_ours(failure):
                in_doubt_for = time.monotonic() - self._worked_at
        duration_ms = round((time.monotonic() - started) * 1000)
        return Reply(status, error, duration_ms, retry_after, in_doubt_for)

    async def close(self) -> None:
        await self._session.close()
        await self.guard.close()


def _may_be_ours(failure: Exception) -> bool:
    """Nothing came back from the endpoint's side, not even a refusal or "no such name"."""
    if isinstance(failure, aiohttp.ClientConnectorDNSError):
        return failure.errno not in _NO_SUCH_NAME
    if isinstance(failure, aiohttp.ClientConnectorError) and _fault(failure) is Fault.CONNECTION:
        return not isinstance(failure.os_error, ConnectionError)
    return isinstance(failure, aiohttp.ConnectionTimeoutError)


def _fault(failure: Exception) -> Fault:
    """A fixed word: the exception's own text could tell an owner about our network."""
    match failure:
        case TimeoutError():
            return Fault.TIMEOUT
        case aiohttp.ClientConnectorDNSError():
            return Fault.DNS
        case aiohttp.ClientSSLError():
            return Fault.TLS
        case aiohttp.ClientConnectorError(os_error=AddressRefused()):
            return Fault.ADDRESS_NOT_PUBLIC
        case aiohttp.ClientResponseError():
            return Fault.INVALID_RESPONSE
    return Fault.CONNECTION
