"""A service's credentials open what is its own, and nothing of another's."""

from urllib.parse import urlsplit

import asyncpg
import pytest

from tests.harness.waiting import eventually


async def test_a_nats_user_cannot_publish_confirm_or_read_as_another(system, events):
    denials = []

    async def denied(error):
        denials.append(str(error))

    shop = await system.nats("shop", error_cb=denied, inbox_prefix="_INBOX_shop")
    await shop.jetstream().publish("tidings.events.shop.order.changed", b"{}")
    forbidden_to_publish = [
        "tidings.events.market.asset.recalled",
        "tidings.catalogs.market",
        "tidings.deliveries.market.shop.order.changed",
        "tidings.receipts.market.events",
        "tidings.receipts.shop.events",
        "tidings.receipts.events.market",
        "$JS.API.CONSUMER.MSG.NEXT.TIDINGS_EVENTS.events",
        "$JS.API.CONSUMER.MSG.NEXT.TIDINGS_DELIVERIES.market",
        "$JS.ACK.TIDINGS_EVENTS.events.1.1.1.1.0",
        "$JS.ACK.TIDINGS_DELIVERIES.market.1.1.1.1.0",
        "$JS.API.STREAM.MSG.GET.TIDINGS_EVENTS",
        "$JS.API.STREAM.DELETE.TIDINGS_EVENTS",
        "$JS.API.CONSUMER.CREATE.TIDINGS_EVENTS",
        "_INBOX_events.reply",
    ]
    forbidden_to_read = [
        ">",
        "tidings.events.>",
        "tidings.deliveries.market.>",
        "tidings.receipts.market.events",
        "_INBOX_events.>",
    ]
    for subject in forbidden_to_publish:
        await shop.publish(subject, b"{}")
    for subject in forbidden_to_read:
        await shop.subscribe(subject)

    expected = [f'publish to "{s}"' for s in forbidden_to_publish]
    expected += [f'subscription to "{s}"' for s in forbidden_to_read]
    await eventually(lambda: len(denials) == len(expected))
    assert [denial.partition(" for ")[2] for denial in denials] == [e.lower() for e in expected]


async def test_a_database_role_cannot_open_anothers_database(system):
    market, store = await system.database_url("market"), await system.database_url("events")
    await (await asyncpg.connect(market)).close()
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await asyncpg.connect(market, database=urlsplit(store).path[1:])
