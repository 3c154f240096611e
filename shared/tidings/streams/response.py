"""One stream's HTTP response: find where it starts, then send what the hub hands over."""

import asyncio
import random
import time
from typing import Annotated

from litestar.openapi import ResponseSpec
from litestar.params import HeaderParameter, QueryParameter
from litestar.types import ASGIApp, Receive, Scope, Send

from tidings.auth.caller import Caller
from tidings.http.problems import Problem, problems
from tidings.streams.cursors import BEGINNING, Position, read_cursor
from tidings.streams.frames import opening_frames
from tidings.streams.history import History, Reset
from tidings.streams.hub import Follower, Hub

LastEventId = Annotated[
    str | None,
    HeaderParameter(name="Last-Event-ID", description="Resume after it. Wins over `cursor`."),
]
Cursor = Annotated[
    str | None, QueryParameter(description="Resume after it, or `start` for all that is retained.")
]
Ticket = Annotated[str | None, QueryParameter(description="In place of the Authorization header.")]

STREAM_RESPONSES = {
    200: ResponseSpec(
        str, media_type="text/event-stream", description="The stream", generate_examples=False
    ),
    **problems(429),
}

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]
_NOWHERE = Position(-1, 0)
_RETRY_MS = (1000, 3000)  # Spread, so that a restart's clients do not all come back at once.


def stream_response(
    hub: Hub, stream: str, caller: Caller, cursor: str | None, *, wrapped: bool = False
) -> ASGIApp:
    async def respond(_scope: Scope, receive: Receive, send: Send) -> None:
        _check_room(hub, caller)
        position, reset = await _locate(hub.history, stream, cursor)
        _check_room(hub, caller)  # Others may have opened meanwhile.
        follower = Follower(stream, position, wrapped)
        follower.give(opening_frames(stream, position, reset, random.randint(*_RETRY_MS)))
        with hub.following(follower, caller.owner):
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(_end_when_over(follower, receive, caller.expires_at))
                while chunk := await hub.next_chunk(follower):
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                watcher.cancel()
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    return respond


def _check_room(hub: Hub, caller: Caller) -> None:
    limit = hub.settings.max_streams_per_user
    if hub.open_by_owner[caller.owner] >= limit:
        detail = f"A user may have {limit} streams open. Close one first."
        raise Problem(429, "too_many_streams", detail, {"Retry-After": "5"})


async def _locate(
    history: History, stream: str, cursor: str | None
) -> tuple[Position, Reset | None]:
    position = read_cursor(stream, cursor) if cursor else None
    excerpt = (await history.read([(stream, position or _NOWHERE)], 1)).get(0)
    if excerpt is None:
        return position or BEGINNING, None
    if position:
        reset = excerpt.reset_for(position)
        return excerpt.head if reset else position, reset
    if cursor == "start":
        return excerpt.floor, None
    return excerpt.head, Reset.INVALID if cursor else None


async def _end_when_over(follower: Follower, receive: Receive, expires_at: float) -> None:
    """Ends the stream when the client leaves or its token expires."""
    try:
        async with asyncio.timeout(expires_at - time.time()):
            while (await receive())["type"] != "http.disconnect":
                pass
    except TimeoutError:
        pass
    follower.end()
