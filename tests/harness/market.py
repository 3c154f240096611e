"""What a user and an admin do in the market."""

import uuid

ASSETS = "/api/v1/market/assets"


async def publish(client, name="Weather skill"):
    response = await client.post(ASSETS, json={"name": name})
    assert response.status_code == 201, response.text
    return response.json()["id"]


async def preview(admin, asset, action):
    response = await admin.post(f"{ASSETS}/{asset}/governance-previews", json={"action": action})
    assert response.status_code == 201, response.text
    return response.json()["id"]


async def act(admin, asset, action, preview_id, *, key=None, reason="Policy"):
    return await admin.post(
        f"{ASSETS}/{asset}/{action}",
        json={"preview_id": preview_id, "reason": reason},
        headers={"Idempotency-Key": key or str(uuid.uuid4())},
    )


async def govern(admin, asset, action, **options):
    response = await act(admin, asset, action, await preview(admin, asset, action), **options)
    assert response.status_code == 200, response.text
    return response.json()


async def state_of(client, asset):
    found = (await client.get(f"{ASSETS}/{asset}")).json()
    return found["status"], found["revision"]


async def audit_trail(admin, asset):
    return (await admin.get(f"{ASSETS}/{asset}/governance-actions")).json()["items"]
