"""A webhook receiver on loopback, and what an owner does with endpoints."""

import asyncio
import json
from typing import NamedTuple

from aiohttp import web

from tests.harness.waiting import eventually
from tidings import Backoff
from tidings.jobs.table import JOBS_SIGNAL

WEBHOOKS = "/api/v1/webhooks"
LOOPBACK = {"webhook_allow_networks": "127.0.0.1/32"}
HANG = "hang"
SLOWER = 1000


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """Answers from `script`, then with `default`: a status, a status and headers, or `HANG`."""

    @classmethod
    async def start(cls, system, *script, default=204):
        self = cls()
        self.script, self.default = list(script), default
        self.requests = []
        self.open = self.most_open = 0
        self.released = asyncio.Event()
        runner = web.ServerRunner(
            web.Server(self._answer, handler_cancellation=True), shutdown_timeout=0.01
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        system.exits.push_async_callback(runner.cleanup)
        self.port = runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/"
        return self

    async def received(self, count):
        await eventually(lambda: len(self.requests) >= count)
        return self.requests

    async def _answer(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.requests.append(Request(request.path, headers, await request.read()))
        answer = self.script.pop(0) if self.script else self.default
        if answer == HANG:
            self.open += 1
            self.most_open = max(self.most_open, self.open)
            try:
                await self.released.wait()
            finally:
                self.open -= 1
            answer = 204
        status, headers = answer if isinstance(answer, tuple) else (answer, {})
        return web.Response(status=status, headers=headers)


async def add_webhook(client, url, events=("shop.*",)):
    response = await client.post(WEBHOOKS, json={"url": url, "events": list(events)})
    assert response.status_code == 201, response.text
    return response.json()


async def deliveries(client, path, state, *, count=1, attempts=0):
    """Waits until an endpoint's log has so many deliveries in the state, and returns them."""

    async def listed():
        response = await client.get(f"{path}/deliveries", params={"state": state, "limit": 200})
        items = [d for d in response.json()["items"] if len(d["attempts"]) >= attempts]
        return len(items) >= count and items

    return await eventually(listed)


def hold_retries(monkeypatch):
    """So that, however slow the machine, no retry comes before `skip_waits`."""
    delay = Backoff.delay
    monkeypatch.setattr(Backoff, "delay", lambda self, failures: SLOWER * delay(self, failures))


async def skip_waits(database):
    """Moves time on to the next attempt of each job, once there is one to wait for."""
    due = "update tidings_job set run_at = now() where finished_at is null and state <> 'running'"
    await database.execute("update endpoint set cool_until = null")

    async def moved():
        return await database.execute(f"{due} and run_at > now()") != "UPDATE 0"

    await eventually(moved)
    await database.execute(f"notify tidings, 'test {JOBS_SIGNAL}'")
