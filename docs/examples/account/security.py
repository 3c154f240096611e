"""Security notifications."""

from ipaddress import ip_address, ip_network
from typing import Annotated

from litestar import post, put
from litestar.params import JSONBody
from msgspec import Meta, Struct

from account.accounts import lock_account
from account.events import AddressChanged, NewSignIn
from tidings.http import CurrentCaller, CurrentRuntime, Problem

_ADD_DEVICE = "insert into device values ($1, $2) on conflict do nothing returning true"
_SET_ADDRESS = "update account set address = $2 where id = $1"


class SignIn(Struct, forbid_unknown_fields=True):
    device: Annotated[str, Meta(min_length=1, max_length=200)]
    ip: str


class Address(Struct, forbid_unknown_fields=True):
    address: Annotated[str, Meta(pattern=r"^[^@\s]+@[^@\s]+$", max_length=254)]


@post("/api/v1/account/sign-ins", summary="Record a sign-in", status_code=204)
async def record_sign_in(
    runtime: CurrentRuntime, caller: CurrentCaller, data: JSONBody[SignIn]
) -> None:
    network = _masked_ip(data.ip)
    async with runtime.transaction() as tx:
        account, about = await lock_account(tx, caller.owner)
        if await tx.fetchval(_ADD_DEVICE, account["id"], data.device):
            event = NewSignIn(network=network)
            await tx.emit(event, owner=caller.owner, about=about, revision=account["revision"])


@put("/api/v1/account/address", summary="Change your mail address", status_code=204)
async def change_address(
    runtime: CurrentRuntime, caller: CurrentCaller, data: JSONBody[Address]
) -> None:
    async with runtime.transaction() as tx:
        account, about = await lock_account(tx, caller.owner)
        if (old := account["address"]) != data.address:
            await tx.execute(_SET_ADDRESS, account["id"], data.address)
            event = AddressChanged(previous=old and _masked(old), current=_masked(data.address))
            await tx.emit(event, owner=caller.owner, about=about, revision=account["revision"])


def _masked(address: str) -> str:
    name, _, domain = address.partition("@")
    return f"{name[0] if len(name) > 2 else ''}***@{domain}"


def _masked_ip(text: str) -> str:
    try:
        ip = ip_address(text)
    except ValueError:
        raise Problem(400, "invalid_request", "`ip` must be an IP address.") from None
    return str(ip_network((ip.packed, 16 if ip.version == 4 else 32), strict=False))
