"""Which schema this code needs, and whether a database has it. Loads no Alembic."""

from importlib.resources import files

import asyncpg

from tidings.database.pool import Queries
from tidings.errors import SetupError

LIBRARY_TABLES = files("tidings.database") / "tables"


def latest_library_step() -> int:
    return max(int(script.name[:4]) for script in LIBRARY_TABLES.iterdir())


def latest_revision(history: str) -> str:
    """Revisions are numbered `0001`, `0002`, ..., and each file starts with its number."""
    return max(file.name[:4] for file in files(history).iterdir() if file.name[:4].isdigit())


async def require_schema(database: Queries, service: str, history: str) -> None:
    """A newer schema is fine: during a rolling deploy, migrations run before old replicas end."""
    try:
        revision = await database.fetchval("select version_num from alembic_version")
        step = await database.fetchval("select max(step) from tidings_schema")
    except asyncpg.UndefinedTableError:
        revision = step = None
    needed = latest_revision(history)
    if revision is None or revision < needed:
        raise SetupError(
            f"The database of {service} is at revision {revision or 'none'}, and this version needs"
            f" {needed}. Run: tidings migrate {service}"
        )
    if step < latest_library_step():
        raise SetupError(
            f"The Tidings tables of {service} are at step {step}, and this version needs"
            f" {latest_library_step()}. Add a revision to {history} that calls"
            f" upgrade_library(to={latest_library_step()}), then run: tidings migrate {service}"
        )
