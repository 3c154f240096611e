"""The events service against its OpenAPI document and its catalog."""

from tests.harness.contract import Contract, declared, problem
from tests.harness.sse import STREAM, follow

TICKETS = "/api/v1/stream-tickets"


async def test_every_operation_is_as_documented_and_no_event_is_declared(events):
    contract = await Contract.of(events)
    alice, nobody = contract.client(), contract.client_with()
    for path in ("/healthz", "/readyz", "/metrics", "/tidings.js"):
        await nobody.get(path)
    issued = await alice.post(TICKETS)
    assert (issued.status_code, issued.headers["cache-control"]) == (201, "no-store")
    async with follow(nobody, ticket=issued.json()["ticket"], format="envelope") as stream:
        assert stream.response.headers["cache-control"] == "no-store"
        assert stream.response.headers["x-accel-buffering"] == "no"

    contract.assert_walked()
    assert contract.operations["GET", STREAM]["security"] == [{"token": []}, {"ticket": []}]
    assert declared(events.runtime) == {}


async def test_refusals_are_documented_problems(system):
    contract = await Contract.of(await system.start("events", max_streams_per_user=1))
    alice, nobody = contract.client(), contract.client_with()
    service = contract.client("shop", roles=["service"])
    for method, path in [("GET", STREAM), ("POST", TICKETS)]:
        assert problem(await nobody.request(method, path)) == (401, "unauthenticated")
        assert problem(await service.request(method, path)) == (403, "forbidden")
    assert problem(await alice.get(STREAM, params={"format": "xml"})) == (400, "invalid_request")
    async with follow(alice):
        refused = await alice.get(STREAM)
    assert problem(refused) == (429, "too_many_streams")
    assert refused.headers["retry-after"] == "5"
