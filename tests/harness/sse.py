"""Reads a stream with an independent SSE parser."""

import asyncio
from contextlib import asynccontextmanager

from httpx_sse import aconnect_sse

from tests.harness.waiting import PATIENCE

STREAM = "/app-api/muse/events"


class Frames:
    def __init__(self, source):
        self.response = source.response
        self._frames = source.aiter_sse()
        self.ready = None

    async def next(self):
        """None once the stream has ended."""
        async with asyncio.timeout(PATIENCE):
            async for frame in self._frames:
                if frame.data:  # httpx-sse also yields a heartbeat, as a frame without data.
                    return frame
        return None

    async def take(self, count):
        frames = [await self.next() for _ in range(count)]
        assert None not in frames, "the stream ended early"
        return frames

    async def values(self, field, count):
        return [frame.json()[field] for frame in await self.take(count)]

    async def rest(self):
        frames = []
        while frame := await self.next():
            frames.append(frame)
        return frames


@asynccontextmanager
async def follow(client, path=STREAM, *, last_event_id=None, **params):
    headers = {"Last-Event-ID": last_event_id} if last_event_id else {}
    async with aconnect_sse(client, "GET", path, params=params, headers=headers) as source:
        assert source.response.status_code == 200, await source.response.aread()
        frames = Frames(source)
        frames.ready = await frames.next()
        assert frames.ready.event == "ready"
        yield frames
