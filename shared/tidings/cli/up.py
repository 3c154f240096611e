"""`tidings up`."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_DATA_DIR = Path(".tidings")
DataDir = Annotated[Path, typer.Option(help="Where the local stack keeps its data and secrets.")]


def up(
    data_dir: DataDir = DEFAULT_DATA_DIR,
    port: Annotated[
        int, typer.Option(min=1024, max=65526, help="The first of ten loopback ports.")
    ] = 8700,
    demo: Annotated[
        bool, typer.Option("--demo", help="Recall an asset and show what its publisher receives.")
    ] = False,
) -> None:
    """Run PostgreSQL, NATS and every service on this machine, until Ctrl-C."""
    import asyncio

    from tidings.runtime.registry import installed_services
    from tidings.stack.run import run_stack

    asyncio.run(run_stack(data_dir.expanduser().resolve(), port, installed_services(), demo=demo))
