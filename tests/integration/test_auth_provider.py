"""Tokens from an outside provider, whose keys come from a local JWKS server."""

import asyncio
import time

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from tests.harness.contract import problem
from tests.harness.market import ASSETS, publish
from tests.harness.ports import free_port
from tests.harness.system import KEYS
from tests.harness.waiting import eventually

ISSUER = "https://login.example/"
PRIVATE = {name: rsa.generate_private_key(65537, 2048) for name in ("old", "new")}


def claims(**changes):
    usual = {"iss": ISSUER, "aud": "app", "sub": "alice", "tenant": "acme"}
    usual["exp"] = int(time.time()) + 600
    return {name: value for name, value in (usual | changes).items() if value is not None}


def issued(key="old", **changes):
    return jwt.encode(claims(**changes), PRIVATE[key], "RS256", {"kid": key})


async def status(market, bearer, path=ASSETS):
    return (await market.client_with(bearer).get(path)).status_code


class Provider:
    def __init__(self, system):
        self._system = system
        self._port = free_port()
        self._runner = None
        self.listed = ["old"]
        self.garbage = None
        self.fetches = 0

    async def start(self):
        app = web.Application()
        app.router.add_get("/jwks", self._keys)
        self._runner = web.AppRunner(app)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    async def stop(self):
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()

    async def market(self, **settings):
        usual = {"jwt_public_key": None, "jwt_issuer": ISSUER, "jwt_audience": "app"}
        url = f"http://127.0.0.1:{self._port}/jwks"
        return await self._system.start("market", jwks_url=url, **usual | settings)

    async def _keys(self, _request):
        self.fetches += 1
        if self.garbage is not None:
            return web.Response(text=self.garbage)
        keys = [
            RSAAlgorithm.to_jwk(PRIVATE[name].public_key(), as_dict=True) | {"kid": name}
            for name in self.listed
        ]
        return web.json_response({"keys": [*keys, {"kty": "from-the-future", "kid": "next"}]})


@pytest.fixture
async def provider(system):
    provider = Provider(system)
    await provider.start()
    yield provider
    await provider.stop()


async def test_a_new_key_works_at_once(provider):
    market = await provider.market()
    assert await status(market, issued("old")) == 200
    assert await status(market, issued("new")) == 401
    provider.listed = ["old", "new"]
    assert await status(market, issued("new")) == await status(market, issued("old")) == 200


async def test_a_withdrawn_key_stops_working_at_the_next_refresh(provider):
    market = await provider.market(jwks_refresh_seconds=0.1)
    assert await status(market, issued("old")) == 200
    provider.listed = ["new"]

    async def refused():
        return await status(market, issued("old")) == 401

    await eventually(refused)


async def test_known_keys_outlast_an_outage_and_an_unknown_one_is_told_to_retry(
    provider, monkeypatch
):
    monkeypatch.setattr("tidings.auth.jwks._SPACING_SECONDS", 0)
    market = await provider.market()
    assert await status(market, issued("old")) == 200
    provider.listed = ["old", "new"]
    await provider.stop()
    assert problem(await market.client_with(issued("new")).get(ASSETS)) == (503, "unavailable")
    assert await status(market, issued("old")) == 200

    await provider.start()
    for provider.garbage in (
        "<html>Maintenance</html>",
        '{"keys": ["x"]}',
        '{"keys": [{"kty": "RSA", "n": 1, "e": 1}]}',
    ):
        assert await status(market, issued("new")) == 503, provider.garbage
        assert await status(market, issued("old")) == 200
    provider.garbage = None
    assert await status(market, issued("new")) == 200


async def test_a_service_starts_while_its_provider_is_down(provider):
    await provider.stop()
    market = await provider.market(jwt_public_key=KEYS.public_pem)
    assert await status(market, issued()) == 503
    assert (await market.client().get(ASSETS)).is_success
    await provider.start()
    assert await status(market, issued()) == 200


async def test_unknown_keys_share_their_fetches_and_known_keys_need_none(provider):
    market = await provider.market()
    assert await status(market, issued("new")) == 401  # After this no fetch is under way.
    before = provider.fetches
    assert {await status(market, issued()) for _ in range(5)} == {200}
    assert provider.fetches == before
    bearer = issued("new")
    assert set(await asyncio.gather(*(status(market, bearer) for _ in range(30)))) == {401}
    assert provider.fetches - before < 20


async def test_issuer_audience_and_key_must_all_match(provider):
    market = await provider.market()
    assert await status(market, issued(aud=["other", "app"])) == 200
    assert await status(market, jwt.encode(claims(), PRIVATE["old"], "RS256")) == 200  # No kid.
    for bearer in [
        issued(iss="https://other.example/"),
        issued(iss="tidings", aud=None),
        issued(iss=None, aud=None),
        issued(aud="other"),
        issued(aud=None),
        issued(exp=1),
        jwt.encode(claims(), PRIVATE["new"], "RS256", {"kid": "old"}),
        jwt.encode(claims(), None, "none", {"kid": "old"}),
        jwt.encode(claims(), "s" * 32, "HS256", {"kid": "old"}),
    ]:
        assert await status(market, bearer) == 401


async def test_claims_are_found_by_path_and_roles_count_only_when_mapped(provider):
    market = await provider.market(
        jwt_user_claim="user.id",
        jwt_tenant_claim="https://app.example/org.id",
        jwt_roles_claim="realm_access.roles",
        jwt_role_map="moderators=admin, robots=Service",
        jwt_public_key=KEYS.public_pem,
    )

    def bearer(*roles):
        organisation = {"https://app": {}, "https://app.example/org": {"id": 7}}
        return issued(
            user={"id": "auth0|a.b"}, realm_access={"roles": roles}, roles=["admin"], **organisation
        )

    path = f"{ASSETS}/{await publish(market.client_with(bearer()))}"
    assert (await market.client("bob", "7").get(path)).json()["publisher_id"] == "auth0|a.b"
    assert await status(market, bearer("admin"), f"{path}/governance-actions") == 403
    assert await status(market, bearer("moderators"), f"{path}/governance-actions") == 200
    assert await status(market, bearer("robots"), path) == 403
    assert await status(market, issued()) == 401


async def test_a_fixed_tenant_overrides_the_claim_and_no_role_counts_by_default(provider):
    market = await provider.market(jwt_fixed_tenant="only")
    path = f"{ASSETS}/{await publish(market.client_with(issued(tenant=None)))}"
    assert await status(market, issued(tenant="zeta"), path) == 200
    assert await status(market, issued(roles=["admin"]), f"{path}/governance-actions") == 403


async def test_a_providers_key_may_be_given_in_place_of_a_jwks_url(system):
    market = await system.start("market", jwt_issuer=ISSUER, jwt_audience="app")
    for changes, expected in [
        ({}, 200),
        ({"aud": "other"}, 401),
        ({"iss": None, "aud": None}, 401),
    ]:
        bearer = jwt.encode(claims(**changes), KEYS.private_pem, "ES256")
        assert await status(market, bearer) == expected
