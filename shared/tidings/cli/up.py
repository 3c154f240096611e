"""`tidings up`."""

from typing import Annotated

import typer

from tidings.cli.options import DEFAULT_DATA_DIR, DataDir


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
