"""`tidings token` and `tidings sign-in`."""

from typing import Annotated

import typer

from tidings.cli.options import DEFAULT_DATA_DIR, DataDir


def token(
    tenant: Annotated[str, typer.Option(help="The user's tenant.")],
    user: Annotated[str, typer.Option(help="The user's id; with the role `service`, a source.")],
    role: Annotated[
        list[str] | None, typer.Option(help="admin, operator or service. May be repeated.")
    ] = None,
    ttl: Annotated[int, typer.Option(help="Seconds until it expires.")] = 3600,
    data_dir: DataDir = DEFAULT_DATA_DIR,
) -> None:
    """Print a bearer token, signed with the key that `up` or `secrets` put in --data-dir."""
    from tidings.stack.keys import mint_token
    from tidings.stack.secrets import read_secrets

    key = read_secrets(data_dir.expanduser()).signing_key
    print(mint_token(key.private_pem, tenant=tenant, user=user, roles=role or (), ttl=ttl))


def sign_in(data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Print a new one-time link to the local stack's console."""
    from tidings.stack.ports import CONSOLE
    from tidings.stack.secrets import read_secrets
    from tidings.stack.sign_in import sign_in_link
    from tidings.stack.state import read_state

    data_dir = data_dir.expanduser()
    url = read_state(data_dir).services[CONSOLE].url
    print(sign_in_link(data_dir, url, read_secrets(data_dir).signing_key))
