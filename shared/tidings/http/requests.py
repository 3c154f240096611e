"""JSON bodies, held to the limits before any route sees them."""

from typing import Any

import msgspec
from litestar import Request

from tidings.events.envelope import UNREADABLE
from tidings.http.problems import Problem
from tidings.runtime.settings import Count, Settings


class RequestSettings(Settings, frozen=True):
    max_body_bytes: Count = 1024 * 1024
    max_json_depth: Count = 32
    cors_origins: tuple[str, ...] = ()


class CheckedRequest(Request[Any, Any, Any]):
    __slots__ = ()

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
