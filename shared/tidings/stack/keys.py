"""The local stack's signing key, and the tokens that it signs."""

import time
from collections.abc import Iterable

import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from tidings.auth.settings import OWN_ISSUER


class KeyPair(msgspec.Struct, frozen=True):
    private_pem: str
    public_pem: str


def generate_key_pair() -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return KeyPair(private.decode(), public.decode())


def mint_token(
    private_key_pem: str, *, tenant: str, user: str, roles: Iterable[str] = (), ttl: int = 3600
) -> str:
    now = int(time.time())
    claims = {
        "iss": OWN_ISSUER,
        "sub": user,
        "tenant": tenant,
        "roles": list(roles),
        "iat": now,
        "exp": now + ttl,
    }
    return jwt.encode(claims, private_key_pem, algorithm="ES256")
