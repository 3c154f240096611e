from tests.harness.contract import emitted, problem
from tests.harness.market import ASSETS, act, govern, preview, publish, state_of


async def test_any_user_publishes_and_the_tenant_browses_newest_first(market, contract, alice):
    name = "天气 '); drop table asset; -- <b>"
    created = await alice.post(ASSETS, json={"name": name})
    asset = created.json()
    assert created.status_code == 201
    assert (asset["name"], asset["publisher_id"]) == (name, "alice")
    assert (asset["status"], asset["revision"]) == ("published", 1)

    bob = contract.client("bob")
    assert (await bob.get(f"{ASSETS}/{asset['id']}")).json() == asset
    ids = [asset["id"]] + [await publish(bob) for _ in range(3)]
    first = (await bob.get(ASSETS, params={"limit": 2})).json()
    await publish(alice)  # Shifts no later page.
    last = (await bob.get(ASSETS, params={"limit": 2, "before": first["next_before"]})).json()
    assert [item["id"] for item in first["items"] + last["items"]] == ids[::-1]
    assert last["next_before"] is None
    assert await emitted(market.runtime) == []


async def test_bad_names_and_pages_are_refused_by_name(alice):
    for body in ({}, {"name": ""}, {"name": " \n"}, {"name": "x" * 201}, {"name": None}):
        response = await alice.post(ASSETS, json=body)
        assert problem(response) == (400, "invalid_request")
        assert "name" in response.json()["detail"]
    for name, value in [("limit", 0), ("limit", 201), ("limit", "many"), ("before", 2**63)]:
        response = await alice.get(ASSETS, params={name: value})
        assert problem(response) == (400, "invalid_request")
        assert name in response.json()["detail"]
    assert (await alice.get(ASSETS)).json() == {"items": [], "next_before": None}


async def test_another_tenants_asset_looks_like_none_at_all(market, contract, alice, admin):
    asset = await publish(alice)
    previewed = await preview(admin, asset, "recall")
    stranger = contract.client("alice", "zeta", ["admin"])

    async def answers(asset):
        return [
            await stranger.get(f"{ASSETS}/{asset}"),
            await stranger.post(f"{ASSETS}/{asset}/installs"),
            await stranger.post(f"{ASSETS}/{asset}/governance-previews", json={"action": "recall"}),
            await stranger.get(f"{ASSETS}/{asset}/governance-actions"),
            *[await act(stranger, asset, a, previewed) for a in ("delist", "recall", "relist")],
        ]

    for hidden, missing in zip(await answers(asset), await answers(asset + 1), strict=True):
        assert problem(hidden) == (404, "not_found")
        assert hidden.json() == missing.json()
    assert (await stranger.get(ASSETS)).json()["items"] == []
    assert await state_of(alice, asset) == ("published", 1)
    assert await emitted(market.runtime) == []


async def test_an_install_emits_ids_only_and_needs_a_published_asset(
    market, contract, alice, admin
):
    asset, bob = await publish(alice), contract.client("bob")
    installs = f"{ASSETS}/{asset}/installs"
    install = await bob.post(installs)
    assert install.status_code == 201
    [event] = await emitted(market.runtime)
    payload = event["payloadSummary"]
    assert (event["name"], event["ownerUserId"]) == ("market.asset.installed", "bob")
    assert (payload["assetId"], payload["installId"]) == (asset, install.json()["id"])
    assert await state_of(bob, asset) == ("published", 1)

    await govern(admin, asset, "delist")
    assert problem(await bob.post(installs)) == (409, "not_installable")
    await govern(admin, asset, "relist")
    assert (await bob.post(installs)).status_code == 201
    await govern(admin, asset, "recall")
    assert problem(await bob.post(installs)) == (409, "not_installable")
    names = [event["name"] for event in await emitted(market.runtime)]
    assert names.count("market.asset.installed") == 2
