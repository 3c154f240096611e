"""The SQL function, and catalog files."""

import json
from datetime import UTC, datetime, timedelta
from uuid import UUID

import asyncpg
import pytest

from tests.harness import shop
from tests.harness.contract import check_envelope
from tests.harness.sse import follow
from tests.harness.system import ROOT, run_tidings
from tidings import DeclarationError, Service
from tidings.events.catalog_file import read_catalog_file
from tidings.events.envelope import decode_envelope
from tidings.events.source import Source
from tidings.keys import digest

BILLING = (ROOT / "docs/examples/billing.toml").read_text().replace("billing", "shop")
PAID = {"cents": 1, "paidAt": "2026-01-01T08:00:00+08:00"}


def service_from(text):
    name, declarations = read_catalog_file(text.encode())
    return Service(name, migrations=shop.service.migrations, events=declarations)


async def emit(database, payload=PAID, more="", name="shop.invoice.paid"):
    query = f"select tidings_emit($1, 'acme', 'alice', $2 {more})"
    return await database.fetchval(query, name, json.dumps(payload))


async def test_the_function_writes_what_the_library_would(system):
    runtime = await system.open(service_from(BILLING), locale="zh-CN")
    more = ", '账单', 9007199254740993, 3, 'payment', 'p:1'"
    event_id = await emit(runtime.database, PAID | {"cents": 2**60, "note": "a\nb"}, more)
    row = await runtime.database.fetchrow("select * from tidings_outbox")
    check_envelope(json.loads(row["body"]), json.loads(runtime.source.catalog.encode()))
    envelope = decode_envelope(row["body"])
    assert (envelope.id, event_id.version) == (event_id, 7)
    assert envelope.command_id == f"shop_evt:{envelope.fact_key()}"
    assert row["order_key"] == UUID(digest("acme", "alice", "账单", 2**53 + 1))
    assert envelope.resource_id == str(2**53 + 1)
    payload = envelope.payload_summary
    assert (payload["message"], payload["cents"]) == ("账单已支付", str(2**60))
    assert payload["paidAt"] == "2026-01-01T00:00:00.000000Z"


async def test_a_mistake_is_named_and_a_value_fails_no_write(system):
    database = (await system.open(service_from(BILLING))).database
    for payload, words in [
        (PAID | {"card": "4111"}, "shop.invoice.paid: `card` is not a declared field"),
        (PAID | {"cents": 1.5}, "`cents` must be of type integer"),
        (PAID | {"note": {"a": 1}}, "`note` must be of type string"),
        (PAID | {"paidAt": "2026-01-01 08:00"}, "`paidAt` must be of type time"),
        ({"cents": 1}, "`paidAt` must be"),
        (PAID | {"message": "Mine"}, "`message` is not a declared field"),
        ([], "must be a JSON object"),
    ]:
        with pytest.raises(asyncpg.InvalidParameterValueError, match=words):
            await emit(database, payload)
    with pytest.raises(asyncpg.InvalidParameterValueError, match=r"shop\.refund: no such event"):
        await emit(database, name="shop.refund")
    assert await emit(database, PAID | {"note": "password=hunter2hunter2" * 1000})


async def test_the_promises_hold_for_events_written_before_the_sidecar_ever_ran(system, events):
    file = system.directory / "shop.toml"
    file.write_text(BILLING)
    url = await system.database_url(service_from(BILLING), migrated=False)
    migrated = await run_tidings(["migrate", str(file)], {"TIDINGS_DATABASE_URL": url})
    assert migrated == (0, "The database of shop is at revision 0003.\n")
    database = await system.database("shop")
    soon = datetime.now(UTC) + timedelta(seconds=4)
    await emit(database, PAID | {"cents": 99}, f", visible_at => '{soon}'")
    await emit(database, PAID | {"note": "password=hunter2hunter2"}, ", 'invoice', '7'")
    for cents in [0, 1, 1, 2]:
        await emit(database, PAID | {"cents": cents}, f", 'invoice', '7', 1, 'payment', '{cents}'")
    async with database.acquire() as connection:
        await connection.execute("begin")
        await emit(connection)
        await connection.execute("rollback")

    async with follow(events.client()) as stream:
        await system.spawn("shop", command="relay", target=str(file))
        seen = await stream.values("cents", 4)
    assert ([cents for cents in seen if cents != 99], datetime.now(UTC) > soon) == ([0, 1, 2], True)
    await system.drained("shop")
    assert await database.fetchval("select count(*) from tidings_outbox where failures > 0") == 1


async def test_an_earlier_catalog_is_accepted_only_while_it_is_in_use(system):
    old = await system.open(service_from(BILLING))
    new = await system.open(service_from(BILLING.replace("cents", "amount")))
    renamed = {"amount": 1, "paidAt": PAID["paidAt"]}
    await emit(new.database, PAID)
    await emit(new.database, renamed)
    used = await new.database.fetch("select catalog from tidings_outbox order by seq")
    assert [row[0] for row in used] == [old.source.catalog_hash, new.source.catalog_hash]

    await new.database.execute("update tidings_catalog set seen_at = now() - interval '3 min'")
    await new.announcer.note_in_use()
    with pytest.raises(asyncpg.InvalidParameterValueError, match="amount"):
        await emit(new.database, PAID)


def test_a_file_reads_the_same_however_it_was_saved():
    typed = BILLING.replace('"webhooks"', '"Webhooks"').replace('"string?"', '" String? "')
    saved = f"\ufeff\n{typed}\n\n".replace("\n", "\r\n").encode()
    hashes = {Source(*read_catalog_file(text)).catalog_hash for text in (saved, BILLING.encode())}
    assert len(hashes) == 1


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"integer"', '"int"', "shop.invoice.paid: the field `cents` is 'int', and must be one of"),
        ("cents =", "timestamp =", "shop.invoice.paid: Tidings fills in `timestamp`"),
        ('"integer"', '{ a = "string" }', "shop.invoice.paid: the field `cents`"),
        ('"owner"', '"all"', "shop.export.done: `audience` is 'all'"),
        ("mail_cap", "mailcap", "shop.export.done: .* unknown field `mailcap`"),
        ('name = "shop.export.done"', "", "Event 2: .* `name`"),
        ("shop.export.done", "shop.invoice.paid", "shop.invoice.paid is declared twice"),
        ("shop.export.done", "other.done", "other.done must start with `shop.`"),
        ("[[event]]", "[[events]]", "unknown field `events`"),
        ('"done"', "done", "not TOML.*line 12"),
    ],
)
def test_a_mistake_in_the_file_is_reported_with_its_place(old, new, words):
    with pytest.raises(DeclarationError, match=words):
        Source(*read_catalog_file(BILLING.replace(old, new).encode()))
