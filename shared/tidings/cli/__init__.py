"""The `tidings` command."""

import sys

import typer

from tidings.cli.serve import migrate, serve
from tidings.cli.token import token
from tidings.cli.up import up
from tidings.errors import SetupError

app = typer.Typer(
    help="Gets what happens in a service to its owner: once, in order and without leaking.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (up, token, serve, migrate):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tidings")
    except SetupError as error:
        sys.exit(str(error))
