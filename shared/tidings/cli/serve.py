"""`tidings serve` and `tidings migrate`: what a container runs."""

import os
from typing import Annotated

import typer
import uvloop

from tidings.runtime.registry import load_service
from tidings.runtime.settings import DatabaseSettings, read_settings
from tidings.runtime.site import Site

ServiceName = Annotated[str, typer.Argument(metavar="SERVICE", show_default=False)]


def serve(name: ServiceName) -> None:
    """Run one service, configured by TIDINGS_* variables."""
    from tidings.http.server import serve_until_signalled

    uvloop.run(serve_until_signalled(load_service(name), os.environ))


def migrate(
    name: ServiceName,
    down_to: Annotated[
        str | None,
        typer.Option(help="Go back to this revision (or `base`), dropping what came after it."),
    ] = None,
) -> None:
    """Bring a service's database up to date. Replicas may run it at the same time."""
    from tidings.database import migrations

    service = load_service(name)
    if isinstance(service, Site):
        print(f"{name} has no database.")
        return
    history = service.migrations
    url = read_settings(DatabaseSettings, os.environ).database_url
    revision = uvloop.run(migrations.migrate(url, history, down_to=down_to))
    print(f"The database of {name} is at revision {revision or 'base'}.")
