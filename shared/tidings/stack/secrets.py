"""A stack's secrets: generated at its first start, and kept."""

import hmac
import secrets
from pathlib import Path

import msgspec

from tidings.errors import SetupError
from tidings.stack.files import write_private
from tidings.stack.keys import KeyPair, generate_key_pair

FILE_NAME = "secrets.json"


class Secrets(msgspec.Struct, frozen=True):
    signing_key: KeyPair
    seed: str

    def derive(self, purpose: str) -> str:
        """A secret for one purpose, so that a service added later needs no change to the file."""
        return hmac.digest(self.seed.encode(), purpose.encode(), "sha256").hex()


def read_secrets(data_dir: Path) -> Secrets:
    path = data_dir / FILE_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=Secrets)
    except FileNotFoundError:
        raise SetupError(
            f"No stack has been started in {data_dir}. Run `tidings up` once, or name the "
            "stack's directory with --data-dir."
        ) from None
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from error


def ensure_secrets(data_dir: Path) -> Secrets:
    """Read the secrets, generating them if need be. The caller holds the directory's lock."""
    path = data_dir / FILE_NAME
    if not path.exists():
        fresh = Secrets(signing_key=generate_key_pair(), seed=secrets.token_hex(32))
        write_private(path, msgspec.json.encode(fresh).decode())
    return read_secrets(data_dir)
