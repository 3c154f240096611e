"""One-time links to the local console. Each is a file with a token, which its first use removes."""

import secrets
from pathlib import Path

from tidings.keys import digest
from tidings.stack.files import write_private
from tidings.stack.keys import KeyPair, mint_token

FOLDER = "sign-in"
_SESSION_SECONDS = 24 * 3600


def sign_in_link(data_dir: Path, console_url: str, key: KeyPair) -> str:
    code = secrets.token_urlsafe(24)
    token = mint_token(
        key.private_pem,
        tenant="demo",
        user="publisher",
        roles=["operator", "admin"],
        ttl=_SESSION_SECONDS,
    )
    (data_dir / FOLDER).mkdir(mode=0o700, exist_ok=True)
    write_private(data_dir / FOLDER / digest(code), token)
    return f"{console_url}/sign-in?code={code}"


def redeem(folder: Path, code: str) -> str | None:
    """The link's token, for the first caller only."""
    path = folder / digest(code)
    try:
        token = path.read_text()
        path.unlink()
    except FileNotFoundError:
        return None
    return token
