"""JSON bodies, held to the limits before any route sees them."""

import re
from typing import Any

import msgspec
from litestar import Request
from litestar.exceptions import InternalServerException
from litestar.exceptions.http_exceptions import RequestEntityTooLarge

from tidings.errors import SetupError
from tidings.events.envelope import UNREADABLE
from tidings.http.problems import Problem
from tidings.runtime.settings import Count, Settings

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#@\s]+/?", re.IGNORECASE)


class RequestSettings(Settings, frozen=True):
    max_body_bytes: Count = 1024 * 1024
    max_json_depth: Count = 32
    cors_origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(map(_ORIGIN.fullmatch, self.cors_origins)):
            raise SetupError(
                "TIDINGS_CORS_ORIGINS must list origins, with commas between and no path:"
                " https://app.example.com,http://localhost:3000"
            )


class CheckedRequest(Request[Any, Any, Any]):
    __slots__ = ()

    async def body(self) -> bytes:
        try:
            return await super().body()
        except RequestEntityTooLarge:
            limit = self.route_handler.resolve_request_max_body_size()
            raise Problem(413, "too_large", f"A body may have at most {limit} bytes.") from None
        except InternalServerException:  # What Litestar makes of a client that hangs up.
            raise Problem(400, "invalid_request", "The body was cut short.") from None

    async def json(self) -> Any:
        limit = self.app.state.runtime.get(RequestSettings).max_json_depth
        too_deep = Problem(400, "invalid_request", f"JSON may nest at most {limit} levels deep.")
        try:
            document = msgspec.json.decode(await self.body() or b"null")
        except UNREADABLE as error:
            raise Problem(400, "invalid_request", f"The body is not JSON: {error}") from None
        except RecursionError:
            raise too_deep from None
        level = [document]
        for _ in range(limit):
            level = [
                inner
                for value in level
                if isinstance(value, dict | list)
                for inner in (value.values() if isinstance(value, dict) else value)
            ]
        if any(isinstance(value, dict | list) for value in level):
            raise too_deep
        return document
