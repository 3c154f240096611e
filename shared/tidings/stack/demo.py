"""The demo: an admin recalls an asset, and its publisher hears of it. All over HTTP."""

import asyncio
import json
import shlex
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from tidings.errors import SetupError
from tidings.stack import samples
from tidings.stack.keys import mint_token
from tidings.stack.state import StackState

_TENANT = "demo"
_SOURCE_NAME = "Handbook"
_TOKEN_SECONDS = 24 * 3600
_PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class _Call:
    """A request that can be sent or shown, so that what is shown is what works."""

    url: str
    token: str
    body: dict[str, object] | None = None
    extra_headers: dict[str, str] = field(default_factory=dict)

    @property
    def headers(self) -> dict[str, str]:
        return {**self.extra_headers, "Authorization": f"Bearer {self.token}"}

    async def send(self, http: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        method = "GET" if self.body is None else "POST"
        response = await http.request(method, self.url, json=self.body, headers=self.headers)
        if not response.ok:
            answer = f"{response.status} {await response.text()}"
            raise SetupError(f"The demo failed: {method} {self.url} answered {answer}")
        return response

    async def create(self, http: aiohttp.ClientSession) -> object:
        """Send it, and return the id of what it made."""
        response = await self.send(http)
        return (await response.json())["id"]

    def as_curl(self) -> str:
        words = ["curl", "-sSN", self.url]
        if self.body is not None:
            words += ["-H", "Content-Type: application/json", "-d", json.dumps(self.body)]
        for name, value in self.headers.items():
            words += ["-H", f"{name}: {value}"]
        return shlex.join(words)


async def run_demo(state: StackState, private_key_pem: str, say: Callable[[str], None]) -> None:
    def token(user: str, *roles: str) -> str:
        return mint_token(
            private_key_pem, tenant=_TENANT, user=user, roles=roles, ttl=_TOKEN_SECONDS
        )

    publisher, admin = token("publisher"), token("admin", "admin")
    stream_url = f"{state.services['events'].url}/app-api/muse/events"
    assets_url = f"{state.services['market'].url}/api/v1/market/assets"
    knowledge_url = f"{state.services['knowledge'].url}/api/v1"
    publish = _Call(assets_url, publisher, {"name": "Demo asset"})
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS), aiohttp.ClientSession() as http:
            async with await _Call(stream_url, publisher).send(http) as stream:
                await _next_frame(stream, "ready")
                asset = await publish.create(http)
                say(f"\nA publisher opened their stream and published asset {asset}.")
                recall = await _prepare_recall(http, f"{assets_url}/{asset}", admin)
                await (await recall.send(http)).read()
                say("An admin recalled it. The publisher's stream received:\n")
                say(await _next_frame(stream, "notification"))
            spare = await publish.create(http)
            next_recall = await _prepare_recall(http, f"{assets_url}/{spare}", admin)
            source = await _sample_source(http, knowledge_url, token("publisher", "operator"))
    except TimeoutError:
        raise SetupError(
            f"The demo's notification did not arrive within {_PATIENCE_SECONDS} s. Check that "
            "TIDINGS_RELAY_ENABLED is not turned off, and see the services' logs."
        ) from None
    except aiohttp.ClientError as error:
        raise SetupError(f"The demo failed: {error}. See the services' logs.") from error
    for purpose, call in {
        "Replay the publisher's stream, then follow it": _Call(
            f"{stream_url}?cursor=start", publisher
        ),
        f"In another terminal, recall asset {spare} as the admin, and watch it arrive": next_recall,
        "List the assets": _Call(assets_url, publisher),
        "Scan the sample folder": _Call(f"{source}/scan", publisher, {}),
        "Then search it": _Call(f"{knowledge_url}/knowledge/search?q=recall", publisher),
    }.items():
        say(f"# {purpose}:\n{call.as_curl()}\n")


async def _prepare_recall(http: aiohttp.ClientSession, asset_url: str, admin: str) -> _Call:
    preview = _Call(f"{asset_url}/governance-previews", admin, {"action": "recall"})
    body = {"preview_id": await preview.create(http), "reason": "Only admins can read this."}
    return _Call(f"{asset_url}/recall", admin, body, {"Idempotency-Key": str(uuid.uuid4())})


async def _sample_source(http: aiohttp.ClientSession, api_url: str, operator: str) -> str:
    """The URL of the sample folder's connection, which the first run makes."""
    url = f"{api_url}/source-connections"
    known = (await (await _Call(url, operator).send(http)).json())["items"]
    if ids := [each["id"] for each in known if each["name"] == _SOURCE_NAME]:
        return f"{url}/{ids[0]}"
    body = {"name": _SOURCE_NAME, "kind": "folder", "path": samples.FOLDER, "auto_apply": True}
    return f"{url}/{await _Call(url, operator, body).create(http)}"


async def _next_frame(stream: aiohttp.ClientResponse, event: str) -> str:
    """The next frame of that type, as it came over the wire."""
    frame: list[str] = []
    async for raw in stream.content:
        if line := raw.decode().rstrip("\r\n"):
            frame.append(line)
        elif f"event: {event}" in frame:
            return "\n".join(frame) + "\n"
        else:
            frame.clear()
    raise SetupError(f"The demo failed: the stream ended before a `{event}` frame came.")
