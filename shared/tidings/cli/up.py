"""`tidings up`."""

from pathlib import Path
from typing import Annotated

import typer

from tidings.cli.options import DEFAULT_DATA_DIR, DataDir
from tidings.errors import SetupError


def up(
    data_dir: DataDir = DEFAULT_DATA_DIR,
    port: Annotated[
        int, typer.Option(min=1024, max=65526, help="The first of ten loopback ports.")
    ] = 8700,
    demo: Annotated[
        bool, typer.Option("--demo", help="Recall an asset and show what its publisher receives.")
    ] = False,
    own: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="MODULE", help="Also run your module or catalog file."),
    ] = None,
) -> None:
    """Run PostgreSQL, NATS and every service on this machine, until Ctrl-C."""
    import asyncio

    from tidings.runtime.registry import installed_services, load_service
    from tidings.stack.run import run_stack

    targets = {name: name for name in installed_services()}
    for target in own or []:
        if target in installed_services() and any(Path().glob(f"{target}.py")):
            raise SetupError(f"{target} is an installed service. For yours: --with {target}.py")
        name = load_service(target).name
        if targets.setdefault(name, target) != target:
            raise SetupError(f"Both {targets[name]} and {target} call their service {name}.")
    asyncio.run(run_stack(data_dir.expanduser().resolve(), port, targets, demo=demo))
