"""The Alembic history of every installed service."""

import asyncio
from importlib.resources import files
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

from tests.harness.system import run_tidings, services_with_databases
from tests.harness.waiting import eventually
from tidings.database.migrations import migrate
from tidings.database.schema import latest_revision, require_schema
from tidings.runtime.registry import load_service

each_service = pytest.mark.parametrize("service", services_with_databases())

_OBJECTS = """
select concat_ws(' ', 'column', table_name, column_name, udt_name, is_nullable, column_default)
    from information_schema.columns where table_schema = 'public'
union select indexdef from pg_indexes where schemaname = 'public'
union select 'relation ' || relname from pg_class where relnamespace = 'public'::regnamespace
union select 'type ' || typname from pg_type where typnamespace = 'public'::regnamespace
union select 'function ' || proname from pg_proc where pronamespace = 'public'::regnamespace
union select 'extension ' || extname from pg_extension where extname <> 'plpgsql'
"""


async def objects(database):
    return {row[0] for row in await database.fetch(_OBJECTS) if "alembic_version" not in row[0]}


@each_service
async def test_down_leaves_nothing_and_up_again_gives_the_same_schema(system, service):
    url = await system.database_url(service, migrated=False)
    database, history = await system.database(service), load_service(service).migrations
    assert await migrate(url, history) == latest_revision(history)
    schema = await objects(database)
    assert "relation tidings_outbox" in schema

    down = await run_tidings(
        ["migrate", service, "--down-to", "base"], {"TIDINGS_DATABASE_URL": url}
    )
    assert down == (0, f"The database of {service} is at revision base.\n")
    assert await objects(database) == set()

    await migrate(url, history)
    assert await objects(database) == schema
    await require_schema(database, service, history)


async def test_replicas_may_migrate_at_once(system):
    service = "events"
    environment = {"TIDINGS_DATABASE_URL": await system.database_url(service, migrated=False)}
    database = await system.database(service)
    waiting = """
        select count(*) = 3 from pg_stat_activity
        where datname = current_database() and wait_event_type = 'Lock'
    """
    # An uncommitted table of the name that Alembic makes first lines them up.
    async with database.acquire() as gate:
        await gate.execute("begin; create table alembic_version ()")
        runs = asyncio.gather(*(run_tidings(["migrate", service], environment) for _ in range(3)))
        await eventually(lambda: database.fetchval(waiting))
        await gate.execute("rollback")

    head = latest_revision(load_service(service).migrations)
    assert await runs == [(0, f"The database of {service} is at revision {head}.\n")] * 3


@each_service
def test_file_names_number_the_revisions_as_alembic_orders_them(service):
    history = load_service(service).migrations
    folder = str(files(history))
    scripts = ScriptDirectory(folder, version_locations=[folder])
    assert scripts.get_heads() == [latest_revision(history)]
    for number, script in enumerate(reversed(list(scripts.walk_revisions())), 1):
        assert script.revision == Path(script.path).name[:4] == f"{number:04}"
